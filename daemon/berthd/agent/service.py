"""Runs the agent: one task watches the node and enforces limits, and one task for each address pushes reports.

A new batch pod gets its limits like this. The kubelet makes the pod's cgroup; inotify wakes the agent; it pushes the
changed topology; the reply lists the pod; the agent sets the limits. Meanwhile the kubelet is still mounting the pod's
volumes and starting its sandbox.
"""

import logging
import signal
import time
from collections.abc import Callable, Sequence
from itertools import cycle

import anyio
from msgspec.structs import replace
from yarl import URL

from berthd.agent.arrivals import CgroupWatch
from berthd.agent.batch_pods import KnownBatchPods
from berthd.agent.burst import Burster, quota_step
from berthd.agent.enforce import Enforcer
from berthd.agent.node import UNTIL_TOLD, LocalNode
from berthd.agent.push import push_to_server
from berthd.model.batch.push import NodeOrders
from berthd.model.formats.credentials import ClientCredentials
from berthd.model.formats.errors import BadInput, printable

log = logging.getLogger(__name__)

REFRESH_EVERY_SECONDS = 1.0
SAMPLE_EVERY_SECONDS = 5.0
MIN_INTERVAL_SECONDS = 0.2
MAX_WINDOW_SECONDS = 86400.0
_CLOCK_JUMP_SECONDS = 5.0
_SPIKE_GROWTH = 1.01
_NEW_CGROUP_SECONDS = 0.05
"""A new cgroup is read again after this long, since its controllers' files may appear after its directory."""


def wall_offset_seconds() -> float:
    return time.time() - time.monotonic()


class Agent:
    """The agent's state. No method awaits, so the senders never see the node half read."""

    def __init__(
        self,
        node: LocalNode,
        enforcer: Enforcer | None,
        known: KnownBatchPods | None = None,
        burster: Burster | None = None,
    ) -> None:
        self._node = node
        self._enforcer = enforcer
        self._known = known
        self._burster = burster
        self._spike_bytes: int | None = None
        """While memory use is above the ordered level: the use that was last reported."""
        node.enforces = False
        self._orders: NodeOrders | None = None
        self._sampled_at = float("-inf")
        self._with_memory = cycle((True, False))
        self._wall_offset_seconds = wall_offset_seconds()
        self._logged_lacks: set[str] = set()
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
        return min(REFRESH_EVERY_SECONDS, self.interval_seconds / 2)

    @property
    def pod_directories(self) -> list[str]:
        return self._node.kubelet.cgroups.pod_directories(self._node.kubelet.cgroup_root)

    def body(self, with_usage: bool) -> bytes:
        return self._node.report(with_usage or self._spike_bytes is not None, wall_offset_seconds())

    def apply_orders(self, orders: NodeOrders) -> None:
        interval_seconds = min(max(orders.report_interval_seconds, MIN_INTERVAL_SECONDS), MAX_WINDOW_SECONDS)
        window_seconds = min(max(orders.window_seconds, MIN_INTERVAL_SECONDS), MAX_WINDOW_SECONDS)
        orders = replace(orders, report_interval_seconds=interval_seconds, window_seconds=window_seconds)
        if orders != self._orders:
            self._orders = orders
            self._node.sends_newest_sample = orders.memory_spike_bytes is not None
            self._enforce()

    def step(self, now: float) -> None:
        changed = self._node.refresh(now)
        sample_seconds = min(SAMPLE_EVERY_SECONDS, self.interval_seconds / 2)
        due = self._node.latest is None or now - self._sampled_at > sample_seconds - self.step_seconds / 2
        is_spike = self._is_spike_to_report(due)
        if due := due or is_spike:
            self._sampled_at = now
            self._node.measure(now, self._orders or UNTIL_TOLD, next(self._with_memory) or is_spike)
            self._burst()
        if due or changed or self._node.failed_limits:
            self._enforce()
        if (changed or is_spike) and self._changed:
            self._changed.set()
            self._changed = None
        self._log_changes()

    def stop(self) -> None:
        """End suppression and bursts, since nobody would adjust them any more. Batch pods keep their own limits."""
        if self._orders:
            self.apply_orders(replace(self._orders, suppress_cpu_percent=None, burst_pods=()))
            self._burst()
            self._log_changes()

    def _is_spike_to_report(self, sample_is_due: bool) -> bool:
        """Return whether memory use has passed relief's threshold, or is above it and has grown or is due a sample."""
        level = self._orders.memory_spike_bytes if self._orders and self._orders.batch_pods else None
        in_use = None if level is None else self._node.memory_in_use()
        if level is None or in_use is None or in_use <= level:
            self._spike_bytes = None
            return False
        if sample_is_due or self._spike_bytes is None or in_use > self._spike_bytes * _SPIKE_GROWTH:
            self._spike_bytes = in_use
            return True
        return False

    def _burst(self) -> None:
        node, orders = self._node, self._orders
        if self._burster and orders and node.pods is not None:
            step = quota_step(node.latest, orders)
            node.failed_bursts = self._burster.apply(node.kubelet.cgroups, node.pods, orders.burst_pods, step)

    def _enforce(self) -> None:
        """Set the batch pods' limits. Until the first orders arrive, an earlier agent's stay as they are."""
        node, known, cgroups = self._node, self._known, self._node.kubelet.cgroups
        node.enforces = False
        if self._enforcer is None or node.pods is None:
            return
        if self._orders is None:
            result = self._enforcer.limit_untouched(cgroups, node.pods, known.pods if known else ())
        else:
            if known:
                known.update(self._orders.batch_pods, node.pods)
            orders = replace(self._orders, batch_pods=known.pods) if known else self._orders
            result = self._enforcer.enforce(cgroups, node.pods, orders, node.latest)
        node.failed_limits = result.failures
        try:
            cgroups.check_settable(node.kubelet.cgroup_root)
            node.enforces = True
            if known:
                known.save()
        except BadInput as error:
            node.failed_limits.append(str(error))

    def _log_changes(self) -> None:
        lacks = set(self._node.lacks)
        for lack in sorted(lacks - self._logged_lacks):
            log.warning("lacking %s", printable(lack))
        if self._logged_lacks and not lacks:
            log.info("nothing is lacking any more")
        self._logged_lacks = lacks
        offset_seconds = wall_offset_seconds()
        if abs(jump_seconds := offset_seconds - self._wall_offset_seconds) > _CLOCK_JUMP_SECONDS:
            log.warning(
                "the clock jumped by %+.0fs; reports carry the new time, and rates are unaffected", jump_seconds
            )
        self._wall_offset_seconds = offset_seconds


async def serve(
    agent: Agent, servers: Sequence[URL], credentials: ClientCredentials, say_ready: Callable[[], object]
) -> None:
    """Run the agent until SIGTERM or SIGINT. It is ready once it limits the batch pods that it knows."""

    async def watch() -> None:
        agent.step(time.monotonic())
        say_ready()
        waiting, cgroups, has_arrived = list(servers), CgroupWatch(), False
        while True:
            seconds = _NEW_CGROUP_SECONDS if has_arrived else agent.step_seconds
            has_arrived = await cgroups.wait(() if waiting else agent.pod_directories, seconds)
            agent.step(time.monotonic())
            while waiting:  # only now are there two samples, and so a rate to report
                tasks.start_soon(push_to_server, waiting.pop(), credentials, agent)

    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            await anext(signals)
            tasks.cancel_scope.cancel()
        agent.stop()
