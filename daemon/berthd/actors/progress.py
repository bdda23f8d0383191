"""Whether the actors are getting anywhere. Liveness and systemd's watchdog both go by this."""

import logging
import time
from collections import defaultdict

import anyio
from prometheus_client import Histogram

from berthd.actors.hub import Board, Hub, StatusPart
from berthd.actors.messages import ALLOCATOR, CACHE, WRITER

log = logging.getLogger(__name__)

STUCK: Board[tuple[str, ...]] = Board(())
"""A sentence for each actor that is stuck."""

_CORE = frozenset(address.name for address in (CACHE, ALLOCATOR, WRITER))
_CORE_SECONDS = 60.0
"""These wait for neither the pacer nor the API server."""
_PLANNER_SECONDS = 900.0
"""A plan for a whole cluster gets a tenth of the time while pods are being placed."""
_TICK_SECONDS = 0.25
_LAG_BUCKETS_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class Progress:
    """Counts only the time that it has seen pass, so a process that was frozen does not wake up condemned."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._stalled_seconds: dict[str, float] = defaultdict(float)
        self._busy_seconds: dict[str, float] = {}

    def look(self, passed_seconds: float) -> tuple[str, ...]:
        # A restart would not bring the API server back, and would throw the caches away.
        in_outage = any(each.problem and each.served_version for each in self._hub.cluster.health().values())
        stuck = []
        for name, inbox in self._hub.mailboxes.items():
            busy_seconds, before_seconds = inbox.busy_seconds, self._busy_seconds.get(name, 0.0)
            self._busy_seconds[name] = busy_seconds
            is_same_batch = busy_seconds > before_seconds > 0 and busy_seconds >= _TICK_SECONDS
            if not is_same_batch or (in_outage and name not in _CORE):
                self._stalled_seconds[name] = 0.0
                continue
            self._stalled_seconds[name] += passed_seconds
            if self._stalled_seconds[name] > (limit := _CORE_SECONDS if name in _CORE else _PLANNER_SECONDS):
                stuck.append(f"the {name} actor is stuck: it has taken no message for over {limit:.0f}s")
        return tuple(stuck)


async def watch_progress(hub: Hub) -> None:
    lag = Histogram(
        "berthd_loop_lag_seconds", "How late a timer fires.", buckets=_LAG_BUCKETS_SECONDS, registry=hub.registry
    )
    progress = Progress(hub)
    hub.status["progress"] = lambda: StatusPart(problems=hub.read(STUCK))
    while True:
        due_at = time.perf_counter() + _TICK_SECONDS
        await anyio.sleep(_TICK_SECONDS)
        lag.observe(max(0.0, time.perf_counter() - due_at))
        stuck = progress.look(_TICK_SECONDS)
        for each in set(stuck) - set(hub.read(STUCK)):
            log.error("%s", each)
        hub.post(STUCK, stuck)
