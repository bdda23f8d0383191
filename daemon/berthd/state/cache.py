"""Stores what berthd has observed. Objects arrive in any order; `publish` gives an immutable view of them.

Watches of different kinds race, so a node's entry exists as soon as anything refers to it. Without a Node it is a
*ghost*: it keeps its accounts, is listed nowhere, and goes when the last thing that refers to it does.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple, replace

from berthd.model.batch.history import UsageHistory
from berthd.model.batch.usage import NODE_METRICS, NodeUsage
from berthd.model.formats.quantity import added
from berthd.model.kinds import Change, Kind
from berthd.model.node import NODES, Node
from berthd.model.pausing import shared_checkpoint
from berthd.model.pod import PODS, Pod
from berthd.model.topology import REPORT_KINDS, Report
from berthd.state.devices import DeviceJoin, LooseClaim
from berthd.state.group_priorities import GroupPriorities
from berthd.state.node_state import NodeState, next_stamp, signature_of_pods
from berthd.state.numa.ledger import Ledger, advance
from berthd.state.recent_use import with_report
from berthd.state.rejections import KubeletRejection, KubeletRejections
from berthd.state.store import EMPTY, Store, Version

_ONLY_PODS = {Change.POD_ARRIVED, Change.POD_LEFT}


class Facts(Struct, frozen=True):
    nodes: Version[NodeState] = EMPTY
    pending: Version[Pod] = EMPTY
    """By uid: the unbound, unfinished pods of every scheduler."""
    objects: Mapping[str, Version[Any]] = {}
    """By `Resource.id`, then by key."""
    epochs: Mapping[Change, int] = {}
    """How often each sort of change has happened."""
    unknown_nodes: Version[Mapping[str, Report]] = EMPTY
    """By name, each with its topology reports."""
    rejections: Version[Mapping[str, KubeletRejection]] = EMPTY
    """By `rejection_key`, then by node."""
    loose_claims: Version[LooseClaim] = EMPTY


@dataclass(slots=True)
class _Entry:
    node: Node | None = None
    pods: dict[str, Pod] = field(default_factory=dict)
    requested: dict[str, int] = field(default_factory=dict)
    ended: list[Pod] = field(default_factory=list)
    pushed: dict[str, Any] = field(default_factory=dict)
    """By `Resource.id`: what came by HTTP and is newer than the object of that kind."""
    ledger: Ledger | None = None
    changed: set[Change] = field(default_factory=set)
    """Since its state was last made."""


def _written_at(value: Report | NodeUsage) -> float | None:
    return value.updated_at if isinstance(value, NodeUsage) else value.written_at


def _is_older(value: Report | NodeUsage, other: Report | NodeUsage) -> bool:
    """Return whether a report is older than another.

    Without two times to compare, the later arrival wins; but a NodeMetric that has no time says nothing.
    """
    written_at, other_written_at = _written_at(value), _written_at(other)
    if written_at is None or other_written_at is None:
        return isinstance(value, NodeUsage) and other_written_at is not None
    return written_at < other_written_at


def _charges_alike(old: Pod, new: Pod) -> bool:
    """Return whether two versions of a pod agree in all that could make room for another pod, or take it."""
    same_requests = old.shape is new.shape or old.shape.requests == new.shape.requests
    return same_requests and (old.labels, old.terminating) == (new.labels, new.terminating)


def _with_same_shape(old: Pod, new: Pod) -> Pod:
    """Keep a pending pod's shape object if it is unchanged, so that a write to its status causes no new attempt.

    Interning does that too, but not always for a shape that has its claims' devices or its group's priority in it.
    """
    is_copy = old.shape is not new.shape and astuple(old.shape) == astuple(new.shape)
    return replace(new, shape=old.shape) if is_copy else new


class Cache:
    def __init__(self, keeps_recent_use: bool = False) -> None:
        self._keeps_recent_use = keeps_recent_use
        self._objects: defaultdict[str, Store[Any]] = defaultdict(Store)
        self._pending: Store[Pod] = Store()
        self._states: Store[NodeState] = Store()
        self._unknown_nodes: Store[Mapping[str, Report]] = Store()
        self._entries: defaultdict[str, _Entry] = defaultdict(_Entry)
        self._rejections = KubeletRejections()
        self._dirty: set[str] = set()
        self._priorities = GroupPriorities(self._objects)
        self._devices = DeviceJoin(self._objects)
        self._epochs: Counter[Change] = Counter()

    def keys(self, kind: Kind[Any]) -> set[str]:
        return set(self._objects[kind.id].publish())

    def put(self, kind: Kind[Any], key: str, value: Any) -> None:
        """Add or update an object, or with None remove it."""
        store = self._objects[kind.id]
        old = store.get(key)
        if kind is PODS:
            value = self._priorities.record(key, old, value)
            if (old and old.resource_claims) or (value and value.resource_claims):
                value = self._devices.record_pod(key, old, value)
            if old and value and not value.node:
                value = _with_same_shape(old, value)
        if old == value:
            return
        store.put(key, value)
        if kind is PODS:
            self._put_pod(old, value)
        elif kind is NODES:
            self._put_node(key, old, value)
        elif kind is NODE_METRICS or kind in REPORT_KINDS:
            pushed = self._touch(key, kind.change).pushed
            if value is not None and kind.id in pushed and not _is_older(value, pushed[kind.id]):
                del pushed[kind.id]
        elif kind.change is Change.DEVICES:
            nodes = self._devices.record(kind, key, old, value)
            for name in list(self._entries) if nodes is None else nodes:
                self._touch(name, Change.DEVICES)
        elif kind.change is Change.GROUPS:
            for pod_key, pod in self._priorities.affected_by(kind, key, old, value):
                self.put(PODS, pod_key, pod)
        self._epochs[kind.change] += 1

    def push(self, kind: Kind[Any], value: Report | NodeUsage) -> None:
        """Take a node's usage or topology that came by HTTP, unless a newer one is known."""
        entry = self._touch(value.node, kind.change)
        known = self._about_node(kind, value.node, entry)
        if known is None or (known != value and not _is_older(value, known)):
            entry.pushed[kind.id] = value
            self._epochs[kind.change] += 1

    def put_history(self, node: str, history: UsageHistory | None) -> None:
        """Give a node the forecaster's history, or with None take it away."""
        if state := self._states.get(node):
            self._states.put(node, state.with_history(history))

    def publish(self, now: float) -> Facts:
        for pod in self._devices.changed_pods():
            self._put_pod(self._objects[PODS.id].put(pod.key, pod), pod)
        for name in sorted(self._dirty):
            shared_checkpoint()
            self._states.put(name, self._state_of(name, now))
        self._dirty.clear()
        nodes = self._states.publish()
        objects = {kind_id: store.publish() for kind_id, store in self._objects.items()}
        return Facts(
            nodes,
            self._pending.publish(),
            objects,
            dict(self._epochs),
            self._unknown_nodes.publish(),
            self._rejections.publish(now),
            self._devices.publish(),
        )

    def _touch(self, name: str, change: Change) -> _Entry:
        self._dirty.add(name)
        entry = self._entries[name]
        entry.changed.add(change)
        return entry

    def _put_node(self, name: str, old: Node | None, new: Node | None) -> None:
        entry = self._touch(name, Change.NODES)
        entry.node = new
        if old is None or new is None:
            self._devices.record_node(entry.pods)
        if old and (new is None or new.uid != old.uid):
            entry.pushed.clear()  # another machine may come under this name
        self._epochs[Change.NODES] += 1

    def _put_pod(self, old: Pod | None, new: Pod | None) -> None:
        was_charged = old if old and old.node and not old.finished else None
        is_charged = new if new and new.node and not new.finished else None
        if old and not old.node:
            self._pending.put(old.uid, None)
        if new and not new.node and not new.finished:
            self._pending.put(new.uid, new)
        stays = was_charged and is_charged and (was_charged.uid, was_charged.node) == (is_charged.uid, is_charged.node)
        if was_charged:
            entry = self._touch(was_charged.node, Change.POD_LEFT)
            if entry.pods.pop(was_charged.uid, None):
                entry.requested = added(entry.requested, was_charged.shape.requests, -1)
            if not stays and not (new and new.finished and new.uid == was_charged.uid):
                entry.ended.append(was_charged)
        if is_charged:
            entry = self._touch(is_charged.node, Change.POD_ARRIVED)
            entry.pods[is_charged.uid] = is_charged
            entry.requested = added(entry.requested, is_charged.shape.requests)
        elif new and new.node and not (old and old.finished and old.uid == new.uid):
            self._touch(new.node, Change.POD_LEFT).ended.append(new)
            self._rejections.record(new)
        if not (stays and was_charged and is_charged and _charges_alike(was_charged, is_charged)):
            if was_charged:
                self._epochs[Change.POD_LEFT] += 1
            if is_charged:
                self._epochs[Change.POD_ARRIVED] += 1

    def _about_node(self, kind: Kind[Any], name: str, entry: _Entry) -> Any:
        return entry.pushed.get(kind.id) or self._objects[kind.id].get(name)

    def _state_of(self, name: str, now: float) -> NodeState | None:
        entry, before = self._entries[name], self._states.get(name)
        changed, entry.changed = entry.changed, set()
        if before and changed <= _ONLY_PODS:
            usage, reports = before.usage, before.reports
        elif before and changed == {Change.USAGE}:
            usage = self._about_node(NODE_METRICS, name, entry)
            return before.with_usage(usage, self._recent_use(before, usage))
        else:
            usage, reports = self._about_node(NODE_METRICS, name, entry), self._reports(name, entry)
        pods = dict(entry.pods)
        if reports or entry.ledger or entry.ended:
            ledger = advance(entry.ledger, tuple(reports.values()), pods, entry.ended, now)
            if ledger is not entry.ledger:
                self._epochs[Change.TOPOLOGY] += 1
            entry.ledger, entry.ended = ledger, []
        is_ghost = entry.node is None and bool(pods or reports or usage)
        self._unknown_nodes.put(name, reports if is_ghost else None)
        node, devices = self._devices.with_devices(name, entry.node)
        if node is None:
            if not is_ghost:
                del self._entries[name]
            return None
        signature = signature_of_pods(pods)
        recent_use, history = self._recent_use(before, usage), before.history if before else None
        return NodeState(
            node,
            pods,
            entry.requested,
            signature,
            reports,
            entry.ledger,
            usage,
            next_stamp(),
            recent_use,
            history,
            devices,
        )

    def _recent_use(self, before: NodeState | None, usage: NodeUsage | None) -> bytes | None:
        if before and before.usage is usage:
            return before.recent_use
        return with_report((before and before.recent_use) or b"", usage) if self._keeps_recent_use else None

    def _reports(self, name: str, entry: _Entry) -> Mapping[str, Report]:
        return {kind.id: found for kind in REPORT_KINDS if (found := self._about_node(kind, name, entry))}
