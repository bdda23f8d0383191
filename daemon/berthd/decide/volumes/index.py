"""Indexes PersistentVolumes, CSIStorageCapacities and VolumeAttachments, at the cost of what has changed."""

from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

import numpy as np

from berthd.model.formats.selectors import Requirement
from berthd.model.kinds import Kind
from berthd.model.node import HOSTNAME_LABEL, Node
from berthd.model.pausing import checkpoint, shared_checkpoint
from berthd.model.shape import NodeRule
from berthd.model.storage import ATTACHMENTS, CAPACITIES, VOLUMES, Attachment, Capacity, Need, Volume
from berthd.state.session import Session
from berthd.state.store import EMPTY, Version
from berthd.state.table import Mask, NodeTable

T = TypeVar("T")
K = TypeVar("K")
S = TypeVar("S", Volume, Capacity)

_EVERY_NODE = ("", "")
_REMEMBERED_NEEDS = 64


def _anchors(rule: NodeRule) -> set[tuple[str, str]]:
    """Return label pairs such that every node that the rule matches has at least one of them."""
    alternatives: list[tuple[Requirement, ...]] = [rule.selector.requirements]
    if rule.terms is not None:
        alternatives = [term.match_expressions for term in rule.terms if term.match_expressions]
    anchors: set[tuple[str, str]] = set()
    for requirements in alternatives:
        listing = [requirement for requirement in requirements if requirement.operator == "In"]
        if not listing:
            return {_EVERY_NODE}
        narrowest = min(listing, key=lambda requirement: requirement.key != HOSTNAME_LABEL)
        anchors.update((narrowest.key, value) for value in narrowest.values)
    return anchors


class TopologyIndex(Generic[S]):
    """Volumes or capacities by node label, so that those of one node are found without looking at the rest."""

    def __init__(self) -> None:
        self._by_label: dict[str, dict[str, dict[NodeRule, list[S]]]] = {}
        """By label, value and node affinity, smallest first."""
        self._labels_by_need: dict[Need, set[tuple[str, str]]] = {}
        """For the needs that were asked about lately: the label pairs under which something suits them."""

    def count(self, item: S, times: int) -> None:
        for label, value in _anchors(item.reach):
            by_value = self._by_label.setdefault(label, {})
            items = by_value.setdefault(value, {}).setdefault(item.reach, [])
            if times > 0:
                insort(items, item, key=by_size)
            else:
                del items[bisect_left(items, by_size(item), key=by_size)]
                if not items:
                    _forget(by_value, value, item.reach)
            for need, suitable_labels in self._labels_by_need.items():
                if item.suits(need):
                    if times > 0 or _any_suits(by_value.get(value, {}), need):
                        suitable_labels.add((label, value))
                    else:
                        suitable_labels.discard((label, value))

    def reached_from(self, node: Node) -> Iterator[list[S]]:
        """Yield the items whose node affinity matches the node, in lists that are sorted `by_size` and may overlap."""
        for label, by_value in self._by_label.items():
            value = node.labels.get(label) if label else ""
            if value in by_value:
                for rule, items in by_value[value].items():
                    checkpoint()
                    if rule.matches(node.name, node.labels):
                        yield items

    def may_reach(self, table: NodeTable, need: Need) -> Mask:
        """Return a mask with at least the nodes that can use some item that suits the need."""
        if need not in self._labels_by_need:
            if len(self._labels_by_need) >= _REMEMBERED_NEEDS:
                del self._labels_by_need[next(iter(self._labels_by_need))]
            self._labels_by_need[need] = {
                (label, value)
                for label, by_value in self._by_label.items()
                for value, by_rule in by_value.items()
                if _any_suits(by_rule, need)
            }
        suitable_labels, mask = self._labels_by_need[need], ~table.everywhere()
        if _EVERY_NODE in suitable_labels:
            return table.everywhere()
        for label in filter(None, self._by_label) if suitable_labels else ():
            domains = table.domains(label)
            mask |= np.array([(label, value) in suitable_labels for value in domains.values])[domains.codes]
        return mask


def by_size(item: Volume | Capacity) -> tuple[int, str]:
    return item.size_bytes, item.name


def _any_suits(by_rule: Mapping[NodeRule, list[S]], need: Need) -> bool:
    shared_checkpoint()
    return any(item.suits(need) for items in by_rule.values() for item in reversed(items))


def _forget(groups: dict[str, dict[K, T]], group: str, name: K) -> None:
    del groups[group][name]
    if not groups[group]:
        del groups[group]


class _Index(ABC, Generic[T]):
    _seen: Version[T] = EMPTY

    @abstractmethod
    def count(self, item: T, times: int) -> None:
        """Add the object (1), or take away one that was added (-1)."""

    def sync(self, session: Session, kind: Kind[T]) -> None:
        before, self._seen = self._seen, session.snapshot.objects(kind)
        for key in self._seen.changed_since(before):
            for item, times in ((before.get(key), -1), (self._seen.get(key), 1)):
                if item is not None:
                    shared_checkpoint()
                    self.count(item, times)


class Volumes(_Index[Volume]):
    def __init__(self) -> None:
        self.free: defaultdict[str, TopologyIndex[Volume]] = defaultdict(TopologyIndex)
        """By storage class."""
        self.taken: dict[str, dict[str, Volume]] = {}
        """By the key of the claim that they are bound or reserved to, then by name."""

    def count(self, item: Volume, times: int) -> None:
        if item.available:
            self.free[item.storage_class].count(item, times)
        elif times > 0:
            self.taken.setdefault(item.claim_key, {})[item.name] = item
        else:
            _forget(self.taken, item.claim_key, item.name)


class Capacities(_Index[Capacity]):
    def __init__(self) -> None:
        self.by_class: defaultdict[str, TopologyIndex[Capacity]] = defaultdict(TopologyIndex)

    def count(self, item: Capacity, times: int) -> None:
        self.by_class[item.storage_class].count(item, times)


class Attachments(_Index[Attachment]):
    def __init__(self) -> None:
        self.by_node: dict[str, dict[str, Attachment]] = {}

    def count(self, item: Attachment, times: int) -> None:
        if times > 0:
            self.by_node.setdefault(item.node, {})[item.name] = item
        else:
            _forget(self.by_node, item.node, item.name)


def volumes(session: Session) -> Volumes:
    index = session.memo.get(Volumes, Volumes)
    index.sync(session, VOLUMES)
    return index


def capacities(session: Session) -> Capacities:
    index = session.memo.get(Capacities, Capacities)
    index.sync(session, CAPACITIES)
    return index


def attachments(session: Session) -> Attachments:
    index = session.memo.get(Attachments, Attachments)
    index.sync(session, ATTACHMENTS)
    return index
