"""Health and metrics, which the routes and systemd's watchdog read: whether each actor makes progress, and gauges."""

import logging
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

import anyio
from prometheus_client import Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.registry import Collector

from berthd import __version__
from berthd.actors.hub import Hub
from berthd.actors.messages import ALLOCATOR, CACHE, RELOADS, STUCK, WAITING, WRITER, WRITES_IN_FLIGHT, StatusPart
from berthd.explain.gauges import MAX_QUEUES, NO_QUEUE
from berthd.model.pod import PODS
from berthd.model.queues.tree import Queue
from berthd.state.snapshot import HOLD_KINDS, kind_of_hold

M = TypeVar("M", bound=MetricWrapperBase)

log = logging.getLogger(__name__)

_CORE = frozenset(address.name for address in (CACHE, ALLOCATOR, WRITER))
_CORE_SECONDS = 60.0
"""These wait for neither the pacer nor the API server."""
_PLANNER_SECONDS = 900.0
"""A plan for a whole cluster gets a tenth of the time while pods are being placed."""
_TICK_SECONDS = 0.25
_OTHER_QUEUES, _SERIES_UNUSED_SECONDS = "other", 300.0
_LAG_BUCKETS_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class Progress:
    """Finds stuck actors. It counts only the time that it has seen pass, so a frozen process is not blamed on them."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._stalled_seconds: dict[str, float] = defaultdict(float)
        self._busy_seconds: dict[str, float] = {}

    def stuck_actors(self, passed_seconds: float) -> tuple[str, ...]:
        """Return a sentence for each actor that has been at one batch of messages for too long."""
        # A restart would not bring the API server back, and would throw the caches away.
        in_outage = any(watch.problem and watch.served_version for watch in self._hub.cluster.health().values())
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
    publish_stuck, publish_status = hub.own(STUCK), hub.own_status("progress")
    while True:
        due_at = time.perf_counter() + _TICK_SECONDS
        await anyio.sleep(_TICK_SECONDS)
        lag.observe(max(0.0, time.perf_counter() - due_at))
        stuck = progress.stuck_actors(_TICK_SECONDS)
        for problem in set(stuck) - set(hub.read(STUCK)):
            log.error("%s", problem)
        publish_stuck(stuck)
        publish_status(StatusPart(problems=stuck))


class QueueSeries(Generic[M]):
    """A counter or histogram whose first label is a leaf queue.

    At the limit, a new series replaces one that has long been unused. If all are in use it is counted under `other`,
    since a series that ends before it is scraped would tell nothing.
    """

    def __init__(self, metric: M) -> None:
        self._metric = metric
        self._series: OrderedDict[tuple[str, ...], tuple[M, float]] = OrderedDict()
        """Each with the time of its last use, the longest unused first."""

    def of(self, leaf: Queue | None, *other_labels: str) -> M:
        labels, now = (leaf.path if leaf else NO_QUEUE, *other_labels), time.monotonic()
        if labels not in self._series and len(self._series) >= MAX_QUEUES - 1:
            oldest, (_, used_at) = next(iter(self._series.items()))
            if now - used_at < _SERIES_UNUSED_SECONDS:
                return self._metric.labels(_OTHER_QUEUES, *other_labels)
            del self._series[oldest]
            self._metric.remove(*oldest)
        known = self._series.pop(labels, None)
        series = known[0] if known else self._metric.labels(*labels)
        self._series[labels] = series, now
        return series


def _gauge(name: str, meaning: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"berthd_{name}", meaning, value)


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"berthd_{name}", meaning, labels=[label])
    for key, value in sorted(values.items()):
        family.add_metric([key], value)
    return family


class _HubCollector(Collector):
    """Reads gauges from the hub when Prometheus asks. None has a label for each node or pod."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    def collect(self) -> Iterator[Metric]:
        yield from self._role()
        yield from self._work()
        yield from self._inboxes()
        yield from self._watches()

    def _role(self) -> Iterator[Metric]:
        hub, reloads = self._hub, self._hub.read(RELOADS)
        lease = hub.policy.election.lease_key(hub.policy.cluster)
        yield _gauges("build_info", "Always 1.", "version", {__version__: 1})
        yield _gauge("ready", "1 once every kind has been listed, if this replica may lead.", not hub.why_not_ready)
        yield _gauges(
            "leader", "1 while this process may write.", "lease", {lease: hub.leading and not hub.gate.dry_run}
        )
        yield _gauge("dry_run", "1 in a dry run.", hub.gate.dry_run)
        yield _gauge("stuck_actors", "Actors that make no progress.", len(hub.read(STUCK)))
        yield _gauge("reload_failed", "1 if the last reload failed.", reloads.error is not None)
        yield _gauge("restart_needed", "Changed keys that wait for a restart.", len(reloads.needs_restart))

    def _work(self) -> Iterator[Metric]:
        hub, snapshot = self._hub, self._hub.snapshot
        holds = Counter(dict.fromkeys(HOLD_KINDS, 0))
        holds.update(map(kind_of_hold, snapshot.holds.values()))
        yield _gauge("nodes", "Nodes in the snapshot.", len(snapshot.table))
        yield _gauge(
            "unknown_nodes", "Nodes that are named by a report or pod only.", len(snapshot.facts.unknown_nodes)
        )
        yield _gauge("pods", "Pods in the snapshot.", len(snapshot.objects(PODS)))
        yield _gauge("pending_pods", "berthd's pods that were tried and wait.", len(hub.read(WAITING)))
        yield _gauges("holds", "Promises that the facts do not show yet.", "kind", holds)
        yield _gauge("writes_in_flight", "Transactions that wait for the API server.", hub.read(WRITES_IN_FLIGHT))

    def _inboxes(self) -> Iterator[Metric]:
        inboxes = self._hub.mailboxes.items()
        depths = {name: inbox.depth for name, inbox in inboxes}
        capacities = {name: inbox.address.capacity for name, inbox in inboxes}
        busy = {name: inbox.busy_seconds for name, inbox in inboxes}
        yield _gauges("inbox_depth", "Messages that wait for an actor.", "actor", depths)
        yield _gauges("inbox_capacity", "Messages that an inbox can hold.", "actor", capacities)
        yield _gauges("actor_busy_seconds", "How long an actor has been at its present batch.", "actor", busy)
        received = CounterMetricFamily("berthd_inbox_messages", "Messages that an actor has taken.", labels=["actor"])
        for name, inbox in sorted(inboxes):
            received.add_metric([name], inbox.received)
        yield received

    def _watches(self) -> Iterator[Metric]:
        watches, now = self._hub.cluster.health().items(), time.time()
        ages = {
            kind: max(0.0, now - watch.heard_at) for kind, watch in watches if watch.served_version and watch.heard_at
        }
        failing = {kind: bool(watch.problem) for kind, watch in watches}
        yield _gauges("watch_age_seconds", "Since the API server last answered a watch.", "kind", ages)
        yield _gauges("watch_failing", "1 while a kind cannot be watched.", "kind", failing)


def register_gauges(hub: Hub) -> None:
    hub.registry.register(_HubCollector(hub))
    ProcessCollector(registry=hub.registry)
