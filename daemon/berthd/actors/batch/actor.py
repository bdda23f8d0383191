"""The batch calculator keeps each Node's batch resources, and its zones', in line with the calculation.

It compares against what the watch shows, never against what it once wrote, so a lost write, a kubelet that resets the
figures and a new leader are all the same case.
"""

import math
import time
from collections.abc import Generator
from contextlib import suppress
from typing import assert_never

import anyio
import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace
from prometheus_client import Gauge

from berthd.actors.batch.pool_metrics import PoolCollector
from berthd.actors.batch.status import BatchStatus, NodeBatchWork
from berthd.actors.hub import Hub
from berthd.actors.messages import BATCH, WRITER, KubeEvent, PolicyChanged, SnapshotChanged, Subject, TermChanged, Write
from berthd.cluster.port import Verb, request
from berthd.decide.batch import Degraded, Figures, describe_degraded, figures, is_ours
from berthd.decide.batch.calculator import fresh_until, silent_after_seconds
from berthd.decide.batch.pressure import load_on
from berthd.decide.batch.sync import (
    BATCH_RESOURCES,
    OWNER_ANNOTATION,
    has_moved,
    held_by,
    is_urgent,
    node_patch,
    topology_patch,
)
from berthd.decide.batch.wording import describe_rewrites, describe_silence
from berthd.decide.refusal import SetAside
from berthd.model.backoff import backoff
from berthd.model.batch.colocation_node import RECLAIMED_RESOURCES, batch_requests, topology_zones
from berthd.model.batch.usage import NODE_METRICS, summed
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import BATCH_CPU, BATCH_MEMORY, format_amount
from berthd.model.node import NODES, Node
from berthd.model.policy.root import Policy
from berthd.model.topology import NODE_RESOURCE_TOPOLOGIES
from berthd.state.changes import changed_rows
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.snapshot import Snapshot
from berthd.state.store import Store

_TICK_SECONDS = 0.5
_PAUSE_SECONDS = 0.1
"""Between passes, so that a burst of changes to one node costs one calculation."""
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 60.0
_REWRITES_WORTH_TELLING, _REWRITES_REMEMBERED_SECONDS = 3, 900.0
"""A restarting kubelet resets the figures once or twice, and Koordinator writes at least every five minutes."""
_MOST_REWRITES_COUNTED = 99
_CURED_BY_A_REPORT = (Degraded.NO_REPORT, Degraded.NO_UPDATE_TIME, Degraded.STALE, Degraded.NO_NODE_FIGURES)


async def run_batch_calculator(hub: Hub) -> None:
    await hub.synced.wait()
    calculator = _Calculator(hub)
    async for messages in hub.inbox(BATCH).batches(_TICK_SECONDS):
        for message in messages:
            match message:
                case PolicyChanged() | TermChanged():
                    calculator.reset()
                case SnapshotChanged():
                    pass  # `due_rows` finds the nodes that changed
                case _:
                    assert_never(message)
        if rows := calculator.due_rows():
            await hub.pacer.run(calculator.review(rows))
        calculator.publish()
        if rows:
            await anyio.sleep(_PAUSE_SECONDS)


_Shown = tuple[int | None, ...]
"""The batch CPU and memory in a Node's `status.allocatable`."""


class _Pace(Struct, gc=False):
    """Spaces out repeats of one write, which the API server refuses or somebody else undoes."""

    sent_at: float = -math.inf
    sends: int = 0

    def allowed_at(self, repeat: bool) -> float:
        return self.sent_at + backoff(self.sends, _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS) if repeat else -math.inf

    def sent(self, repeat: bool, now: float) -> None:
        is_persistent = repeat and now - self.sent_at < 2 * _LONGEST_RETRY_SECONDS
        self.sent_at, self.sends = now, self.sends + 1 if is_persistent else 1


class _Track(Struct, gc=False):
    verdict: Figures | None = None
    """None for a node whose figures are not this berthd's business."""
    has_reported: bool = False
    written_at: float = -math.inf
    written: Figures | None = None
    held_when_written: dict[str, int] = field(default_factory=dict)
    node_pace: _Pace = field(default_factory=_Pace)
    zones_written: int = 0
    """A hash of the last zones written."""
    zone_pace: _Pace = field(default_factory=_Pace)
    is_silent: bool = False
    expected: tuple[_Shown, ...] = ()
    """What the Node may show of berthd's own doing: the figures last seen there, and those written since."""
    last_sent: _Shown | None = None
    """Until the Node shows it."""
    node_when_written: Node | None = None
    rewritten_at: tuple[float, ...] = ()

    def recent_rewrites(self, now: float) -> int:
        count = sum(1 for at in self.rewritten_at if now - at < _REWRITES_REMEMBERED_SECONDS)
        return count if count >= _REWRITES_WORTH_TELLING else 0


class _Calculator:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._tracks: dict[str, _Track] = {}
        self._started_at = time.time()
        self._due_at = np.zeros(0)
        """By row: when to look at the node again although nothing has changed."""
        self._reports_at_start = {usage.node: usage.updated_at for usage in hub.snapshot.objects(NODE_METRICS).values()}
        self._snapshot = Snapshot()
        self._results: Store[Figures | SetAside] = Store()
        """By node."""
        self._work: Store[NodeBatchWork] = Store()
        self._publish_status = hub.own_status("batch")
        self.publish()
        hub.registry.register(PoolCollector(hub, lambda: self._status))
        for name, description, key in (
            ("berthd_batch_cpu_millicores", "Batch CPU calculated for all nodes.", "cpuMilli"),
            ("berthd_batch_memory_bytes", "Batch memory calculated for all nodes.", "memoryBytes"),
            ("berthd_batch_degraded_nodes", "Enabled nodes that offer nothing for want of an input.", "degraded"),
        ):
            gauge = Gauge(name, description, registry=hub.registry)
            gauge.set_function(lambda key=key: self._status.totals()[key])  # type: ignore[misc]

    def reset(self) -> None:
        """Make every node due, and let it be written at once."""
        self._due_at[:] = 0.0
        for track in self._tracks.values():
            track.written_at, track.last_sent = -math.inf, None
            track.expected = ()  # another leader may have written meanwhile

    def publish(self) -> None:
        self._status = BatchStatus(
            self._hub.policy.colocation.top.enable, self._results.publish(), self._work.publish()
        )
        self._publish_status(self._status)

    def due_rows(self) -> list[int]:
        """Pin the newest snapshot, and return the rows of the nodes that have changed or are due by the clock."""
        before = self._snapshot
        snapshot = self._snapshot = self._hub.snapshot
        if snapshot.table is not before.table:
            due_at = dict(zip(before.table.names, self._due_at.tolist(), strict=True))
            for name in self._tracks.keys() - snapshot.table.rows.keys():
                self._results.put(name, None)
                self._work.put(name, None)
            self._tracks = {name: self._tracks.get(name) or _Track() for name in snapshot.table.names}
            self._due_at = np.array([due_at.get(name, 0.0) for name in snapshot.table.names], np.float64)
        self._due_at[changed_rows(before, snapshot)] = 0.0
        rows: list[int] = (self._due_at <= time.time()).nonzero()[0].tolist()
        return rows

    def review(self, rows: list[int]) -> Generator[None, None, None]:
        session = Session(self._snapshot, self._hub.policy, time.time())
        for row in rows:
            state = session.states[row]
            name, self._due_at[row] = state.node.name, math.inf
            with session.isolated("calculating the batch figures of", name) as isolation:
                track, now = self._tracks[name], time.time()
                due_at = self._review_node(state, track, session.policy, now)
                self._due_at[row] = min(due_at, self._review_work(state, track, session.policy, now))
            self._results.put(name, SetAside(isolation.fault) if isolation.fault else self._tracks[name].verdict)
            yield

    def _review_node(self, state: NodeState, track: _Track, policy: Policy, now: float) -> float:
        """Calculate and write one node's figures, and return when it is next due."""
        node, usage, owner = state.node, state.usage, policy.election.lease_key(policy.cluster)
        if not (policy.manages(node) and is_ours(node, policy.colocation)):
            track.verdict = None
            marked_by = node.annotations.get(OWNER_ANNOTATION)
            if marked_by == owner or (track.zones_written and marked_by is None):  # it has left the pool or the policy
                return min(self._sync_node(state, track, owner, now), self._sync_zones(node, track, now))
            return math.inf
        verdict = track.verdict = figures(state, policy, now)
        strategy = verdict.strategy.strategy
        is_news = usage is not None and usage.updated_at != self._reports_at_start.get(node.name)
        track.has_reported |= is_news or not verdict.degraded
        grace_ends_at = self._started_at + strategy.metric_report_interval_seconds
        if verdict.cause in _CURED_BY_A_REPORT and not track.has_reported and now < grace_ends_at:
            return grace_ends_at
        expires_at = math.inf if verdict.degraded else fresh_until(verdict.reported_at or 0, strategy)
        return min(expires_at, self._sync_node(state, track, owner, now), self._sync_zones(node, track, now))

    def _review_work(self, state: NodeState, track: _Track, policy: Policy, now: float) -> float:
        """Sum up the node's batch pods, see whether its agent is silent, and return when that could next change."""
        node, usage = state.node, state.usage
        layered = track.verdict.strategy if track.verdict else policy.colocation.for_node(node)
        takes_batch = layered.strategy.enable or (usage is not None and BATCH_CPU in node.allocatable)
        reported_at = usage.updated_at if usage else None
        limit_seconds = silent_after_seconds(usage, layered.strategy)
        silent_at = math.inf
        if takes_batch and policy.manages(node):
            # Pushed reports do not outlive a restart, so a new daemon counts from its own start.
            silent_at = (self._started_at if reported_at is None else reported_at) + limit_seconds
        was_silent, track.is_silent = track.is_silent, now > silent_at
        if track.is_silent != was_silent and self._hub.leading and not self._hub.gate.dry_run:
            self._announce_silence(node, track.is_silent, now - (reported_at or self._started_at), limit_seconds)
        rewrites = track.recent_rewrites(now)
        work = NodeBatchWork(layered.pool, rewrites=rewrites)
        if track.is_silent:
            work = replace(work, silent_after_seconds=limit_seconds, reported_at=reported_at)
        if policy.manages(node) and not state.requested.keys().isdisjoint(RECLAIMED_RESOURCES):
            of_batch = (pod for pod in state.pods.values() if not pod.reserved_for)
            work = replace(work, requested=summed(map(batch_requests, of_batch)))
            if not track.is_silent and (load := load_on(state, policy)):
                allowed_milli = load.batch_allowed_milli
                withheld_milli = 0 if allowed_milli is None else max(load.batch_requested_milli - allowed_milli, 0)
                work = replace(work, used=load.batch, throttled_milli=withheld_milli)
        self._work.put(node.name, None if work == NodeBatchWork(layered.pool) else work)
        return min(math.inf if track.is_silent else silent_at, now + _LONGEST_RETRY_SECONDS if rewrites else math.inf)

    def _announce_silence(self, node: Node, is_silent: bool, age_seconds: float, limit_seconds: float) -> None:
        subject = Subject("Node", node.name, node.uid)
        if is_silent:
            note = f"The node takes no new batch pod: {describe_silence(age_seconds, limit_seconds)}"
            self._hub.send_event(KubeEvent(subject, "AgentSilent", note, "Offering", warning=True))
        else:
            self._hub.send_event(
                KubeEvent(subject, "AgentReporting", "The node's agent is no longer silent", "Offering")
            )

    def _count_rewrite(self, node: Node, track: _Track, now: float) -> None:
        was_told = track.recent_rewrites(now)
        track.rewritten_at = (*track.rewritten_at, now)[-_MOST_REWRITES_COUNTED:]
        if not was_told and (count := track.recent_rewrites(now)):
            subject, note = Subject("Node", node.name, node.uid), f"On this node, {describe_rewrites(count)}"
            self._hub.send_event(KubeEvent(subject, "BatchFiguresRewritten", note, "Offering", warning=True))

    def _sync_node(self, state: NodeState, track: _Track, owner: str, now: float) -> float:
        node, verdict = state.node, track.verdict
        if not self._hub.leading:
            return math.inf
        shown = tuple(map(node.advertised.get, BATCH_RESOURCES))
        is_foreign = bool(track.expected) and shown not in track.expected
        if is_foreign:
            self._count_rewrite(node, track, now)
        if is_foreign or shown == track.last_sent:
            track.expected, track.last_sent = (shown,), None
        held = held_by(state.pods.values())
        if verdict is not None and not is_urgent(node, verdict, owner, held):
            timed_write_at = track.written_at + verdict.strategy.strategy.update_time_threshold_seconds
            if now <= timed_write_at:
                return timed_write_at
        patch = node_patch(node, verdict, held, owner)
        if patch is None:
            track.written_at = now
            return math.inf
        is_same_verdict = track.node_pace.sent_at > -math.inf and not has_moved(track.written, verdict)
        repeat = is_same_verdict and held == track.held_when_written
        if now < (allowed_at := track.node_pace.allowed_at(repeat)):
            return allowed_at
        if not self._hub.inbox(WRITER).offer(
            Write("batch", request(Verb.MERGE_PATCH, NODES, node.name, patch, "status"))
        ):
            return now
        if verdict is not None and not is_same_verdict and not self._hub.gate.dry_run:
            self._announce(node, verdict, now)
        if "status" in patch and not self._hub.gate.dry_run:
            # A rival that answers at once undoes each write before this actor sees it.
            if repeat and track.last_sent is not None and node is not track.node_when_written:
                self._count_rewrite(node, track, now)
            quantities = patch["status"]["allocatable"]
            track.last_sent = tuple(quantities[name] and int(quantities[name]) for name in BATCH_RESOURCES)
            track.expected = tuple({*track.expected, shown, track.last_sent})
            track.node_when_written = node
        track.written, track.written_at, track.held_when_written = verdict, now, held
        track.node_pace.sent(repeat, now)
        return track.node_pace.allowed_at(True)

    def _sync_zones(self, node: Node, track: _Track, now: float) -> float:
        """Write the zones' figures to the node's NodeResourceTopology, unless that was only pushed."""
        report, patch = self._hub.snapshot.objects(NODE_RESOURCE_TOPOLOGIES).get(node.name), None
        if not self._hub.leading:
            return math.inf
        if report is not None:
            with suppress(BadInput):  # the verdict warns of it
                patch = topology_patch(report.raw, topology_zones(report.raw), track.verdict)
        if patch is None:
            track.zones_written = track.zones_written if track.verdict else 0
            return math.inf
        zones = hash(repr(patch["zones"]))
        repeat = zones == track.zones_written
        if now < (allowed_at := track.zone_pace.allowed_at(repeat)):
            return allowed_at
        write = Write("batch zones", request(Verb.MERGE_PATCH, NODE_RESOURCE_TOPOLOGIES, node.name, patch))
        if not self._hub.inbox(WRITER).offer(write):
            return now
        track.zones_written = zones
        track.zone_pace.sent(repeat, now)
        return track.zone_pace.allowed_at(True)

    def _announce(self, node: Node, verdict: Figures, now: float) -> None:
        subject, shown = Subject("Node", node.name, node.uid), BATCH_CPU in node.allocatable
        if verdict.degraded and shown:
            note = f"Batch capacity is withdrawn: {describe_degraded(verdict, now)}"
            self._hub.send_event(KubeEvent(subject, "BatchWithdrawn", note, "Offering", warning=True))
        elif not verdict.degraded and not shown and OWNER_ANNOTATION in node.annotations:
            cpu, memory = verdict.cpu_milli, format_amount(BATCH_MEMORY, verdict.memory_bytes or 0)
            note = f"Batch capacity is on offer: {cpu}m of cpu and {memory} of memory"
            self._hub.send_event(KubeEvent(subject, "BatchOffered", note, "Offering"))
