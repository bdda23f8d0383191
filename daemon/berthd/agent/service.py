"""The running agent: one task watches the node and enforces, and one per address pushes."""

import logging
import signal
import time
from collections.abc import Sequence
from itertools import cycle

import anyio
from msgspec.structs import replace
from yarl import URL

from berthd.agent.enforce import Enforcer
from berthd.agent.node import UNTIL_TOLD, LocalNode
from berthd.agent.push import push_to_server
from berthd.model.batch.push import NodeOrders
from berthd.model.formats.credentials import ClientCredentials
from berthd.model.formats.errors import printable

log = logging.getLogger(__name__)

LOOK_EVERY_SECONDS = 1.0
SAMPLE_EVERY_SECONDS = 5.0
MIN_INTERVAL_SECONDS = 0.2
MAX_WINDOW_SECONDS = 86400.0
_CLOCK_JUMP_SECONDS = 5.0


def wall_offset_seconds() -> float:
    return time.time() - time.monotonic()


class Agent:
    """Every method runs to its end without awaiting, so the senders never see the node half read."""

    def __init__(self, node: LocalNode, enforcer: Enforcer | None) -> None:
        self._node = node
        self._enforcer = enforcer
        self._orders: NodeOrders | None = None
        self._sampled_at = float("-inf")
        self._with_memory = cycle((True, False))
        self._wall_offset_seconds = wall_offset_seconds()
        self._said: set[str] = set()
        self._changed: anyio.Event | None = None

    @property
    def interval_seconds(self) -> float:
        return (self._orders or UNTIL_TOLD).report_interval_seconds

    @property
    def changed(self) -> anyio.Event:
        self._changed = self._changed or anyio.Event()
        return self._changed

    @property
    def step_seconds(self) -> float:
        return min(LOOK_EVERY_SECONDS, self.interval_seconds / 2)

    def body(self, with_usage: bool) -> bytes:
        return self._node.report(with_usage, wall_offset_seconds())

    def obey(self, orders: NodeOrders) -> None:
        interval_seconds = min(max(orders.report_interval_seconds, MIN_INTERVAL_SECONDS), MAX_WINDOW_SECONDS)
        window_seconds = min(max(orders.window_seconds, MIN_INTERVAL_SECONDS), MAX_WINDOW_SECONDS)
        orders = replace(orders, report_interval_seconds=interval_seconds, window_seconds=window_seconds)
        if orders != self._orders:
            self._orders = orders
            self._enforce()

    def step(self, now: float) -> None:
        known = self._node.pods or {}
        changed = self._node.look(now)
        sample_seconds = min(SAMPLE_EVERY_SECONDS, self.interval_seconds / 2)
        due = self._node.latest is None or now - self._sampled_at > sample_seconds - self.step_seconds / 2
        if due:
            self._sampled_at = now
            self._node.measure(now, self._orders or UNTIL_TOLD, next(self._with_memory))
        arrived = (self._node.pods or {}).keys() - known.keys() if changed else set()
        if due or (arrived and self._orders and any(pod.uid in arrived for pod in self._orders.batch_pods)):
            self._enforce()
        if changed and self._changed:
            self._changed.set()
            self._changed = None
        self._say()

    def stop(self) -> None:
        """Pods keep their own limits. Suppression ends, since nobody would lift it when the node is idle again."""
        if self._orders:
            self.obey(replace(self._orders, suppress_cpu_percent=None))
            self._say()

    def _enforce(self) -> None:
        """Until the first orders arrive, the limits that an earlier agent set stay as they are."""
        node = self._node
        if self._enforcer and self._orders and node.pods is not None:
            outcome = self._enforcer.enforce(node.kubelet.cgroups, node.pods, self._orders, node.latest)
            node.failed_limits = outcome.failures

    def _say(self) -> None:
        lacks = set(self._node.lacks)
        for lack in sorted(lacks - self._said):
            log.warning("lacking %s", printable(lack))
        if self._said and not lacks:
            log.info("nothing is lacking any more")
        self._said = lacks
        offset_seconds = wall_offset_seconds()
        if abs(jump_seconds := offset_seconds - self._wall_offset_seconds) > _CLOCK_JUMP_SECONDS:
            log.warning(
                "the clock jumped by %+.0fs; reports carry the new time, and rates are unaffected", jump_seconds
            )
        self._wall_offset_seconds = offset_seconds


async def serve(agent: Agent, servers: Sequence[URL], credentials: ClientCredentials) -> None:
    """Until SIGTERM or SIGINT."""

    async def watch() -> None:
        agent.step(time.monotonic())
        waiting = list(servers)
        while True:
            await anyio.sleep(agent.step_seconds)
            agent.step(time.monotonic())
            while waiting:  # only now are there two samples, and so a rate to report
                tasks.start_soon(push_to_server, waiting.pop(), credentials, agent)

    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            await anext(signals)
            tasks.cancel_scope.cancel()
        agent.stop()
