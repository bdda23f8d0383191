"""Gauges that are read from the hub when Prometheus asks. None has a label for each node or pod."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from berthd import __version__
from berthd.actors.hub import Hub
from berthd.actors.progress import STUCK
from berthd.actors.reload import RELOAD
from berthd.actors.scheduler import WAITING
from berthd.model.pod import PODS


def _gauge(name: str, meaning: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"berthd_{name}", meaning, value)


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"berthd_{name}", meaning, labels=[label])
    for key, value in sorted(values.items()):
        family.add_metric([key], value)
    return family


class _HubCollector(Collector):
    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield from self._role()
        yield from self._work()
        yield from self._inboxes()
        yield from self._watches()

    def _role(self) -> Iterator[GaugeMetricFamily]:
        hub, reloads = self._hub, self._hub.read(RELOAD)
        lease = hub.policy.election.lease_key(hub.policy.cluster)
        yield _gauges("build_info", "Always 1.", "version", {__version__: 1})
        yield _gauge("ready", "1 once every kind has been listed.", hub.synced.is_set())
        yield _gauges("leader", "1 while this process may write.", "lease", {lease: hub.leading > hub.gate.dry_run})
        yield _gauge("dry_run", "1 in a dry run.", hub.gate.dry_run)
        yield _gauge("stuck_actors", "Actors that make no progress.", len(hub.read(STUCK)))
        yield _gauge("reload_failed", "1 if the last reload failed.", reloads.error is not None)
        yield _gauge("restart_needed", "Changed keys that wait for a restart.", len(reloads.needs_restart))

    def _work(self) -> Iterator[GaugeMetricFamily]:
        hub, snapshot = self._hub, self._hub.snapshot
        holds = Counter({"bind": 0, "eviction": 0, "reservation": 0})
        holds.update(
            "reservation" if hold.pod.reserved_for else "eviction" if hold.pod.evicting else "bind"
            for hold in snapshot.holds.values()
        )
        yield _gauge("nodes", "Nodes in the snapshot.", len(snapshot.table))
        yield _gauge("unknown_nodes", "Nodes that are named by a report or pod only.", len(snapshot.facts.ghosts))
        yield _gauge("pods", "Pods in the snapshot.", len(snapshot.objects(PODS)))
        yield _gauge("pending_pods", "berthd's pods that were tried and wait.", len(hub.read(WAITING)))
        yield _gauges("holds", "Promises that the facts do not show yet.", "kind", holds)
        yield _gauge("writes_in_flight", "Granted groups that wait for the API server.", hub.writes_in_flight)

    def _inboxes(self) -> Iterator[GaugeMetricFamily]:
        inboxes = self._hub.mailboxes.items()
        depths = {name: inbox.depth for name, inbox in inboxes}
        capacities = {name: inbox.address.capacity for name, inbox in inboxes}
        busy = {name: inbox.busy_seconds for name, inbox in inboxes}
        yield _gauges("inbox_depth", "Messages that wait for an actor.", "actor", depths)
        yield _gauges("inbox_capacity", "Messages that an inbox can hold.", "actor", capacities)
        yield _gauges("actor_busy_seconds", "How long an actor has been at its present batch.", "actor", busy)

    def _watches(self) -> Iterator[GaugeMetricFamily]:
        watches, now = self._hub.cluster.health().items(), time.time()
        ages = {kind: max(0.0, now - each.heard_at) for kind, each in watches if each.served_version and each.heard_at}
        failing = {kind: bool(each.problem) for kind, each in watches}
        yield _gauges("watch_age_seconds", "Since the API server last answered a watch.", "kind", ages)
        yield _gauges("watch_failing", "1 while a kind cannot be followed.", "kind", failing)


def register_gauges(hub: Hub) -> None:
    hub.registry.register(_HubCollector(hub))
    ProcessCollector(registry=hub.registry)
