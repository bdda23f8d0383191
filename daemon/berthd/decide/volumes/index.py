"""Indexes over volumes, capacities and attachments, which follow the facts at the cost of what changed."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

import numpy as np

from berthd.model.formats.selectors import Requirement
from berthd.model.kinds import Kind
from berthd.model.node import HOSTNAME_LABEL, Node
from berthd.model.shape import NodeRule
from berthd.model.storage import ATTACHMENTS, CAPACITIES, VOLUMES, Attachment, Capacity, Need, Volume
from berthd.state.session import Session
from berthd.state.store import EMPTY, Version
from berthd.state.table import Mask, NodeTable

T = TypeVar("T")
S = TypeVar("S", Volume, Capacity)

_EVERY_NODE = ("", "")
_REMEMBERED_NEEDS = 64


def _anchors(rule: NodeRule) -> set[tuple[str, str]]:
    """Label pairs, of which every node that the rule matches has one."""
    alternatives: list[tuple[Requirement, ...]] = [rule.selector.requirements]
    if rule.terms is not None:
        alternatives = [term.match_expressions for term in rule.terms if term.match_expressions]
    anchors: set[tuple[str, str]] = set()
    for requirements in alternatives:
        listing = [each for each in requirements if each.operator == "In"]
        if not listing:
            return {_EVERY_NODE}
        narrowest = min(listing, key=lambda each: each.key != HOSTNAME_LABEL)
        anchors.update((narrowest.key, value) for value in narrowest.values)
    return anchors


class Shelf(Generic[S]):
    """Things that only some nodes reach, filed by label so that a node's own are found without looking at the rest."""

    def __init__(self) -> None:
        self._filed: dict[str, dict[str, dict[str, S]]] = {}
        self._stocked: dict[Need, set[tuple[str, str]]] = {}
        """For the needs that were asked about lately: the label pairs under which something suits them."""

    def count(self, item: S, times: int) -> None:
        for label, value in _anchors(item.reach):
            by_value = self._filed.setdefault(label, {})
            if times > 0:
                by_value.setdefault(value, {})[item.name] = item
            else:
                _forget(by_value, value, item.name)
            for need, stocked in self._stocked.items():
                if item.suits(need):
                    remains = times > 0 or any(each.suits(need) for each in by_value.get(value, {}).values())
                    (stocked.add if remains else stocked.discard)((label, value))

    def reached_from(self, node: Node) -> Iterator[S]:
        """Perhaps with repeats."""
        for item in self._near(node.labels):
            if item.reach.matches(node.name, node.labels):
                yield item

    def _near(self, labels: Mapping[str, str]) -> Iterator[S]:
        for label, by_value in self._filed.items():
            value = labels.get(label) if label else ""
            if value in by_value:
                yield from by_value[value].values()

    def may_reach(self, table: NodeTable, need: Need) -> Mask:
        """At least the nodes that reach something that suits the need."""
        if need not in self._stocked:
            if len(self._stocked) >= _REMEMBERED_NEEDS:
                del self._stocked[next(iter(self._stocked))]
            self._stocked[need] = {
                (label, value)
                for label, by_value in self._filed.items()
                for value, items in by_value.items()
                if any(each.suits(need) for each in items.values())
            }
        stocked, mask = self._stocked[need], ~table.everywhere()
        if _EVERY_NODE in stocked:
            return table.everywhere()
        for label in filter(None, self._filed) if stocked else ():
            domains = table.domains(label)
            mask |= np.array([(label, value) in stocked for value in domains.values])[domains.codes]
        return mask


def _forget(groups: dict[str, dict[str, T]], group: str, name: str) -> None:
    del groups[group][name]
    if not groups[group]:
        del groups[group]


class _Index(ABC, Generic[T]):
    _seen: Version[T] = EMPTY

    @abstractmethod
    def count(self, item: T, times: int) -> None:
        """Add the object (1), or take away one that was added (-1)."""

    def follow(self, session: Session, kind: Kind[T]) -> None:
        before, self._seen = self._seen, session.snapshot.objects(kind)
        for key in self._seen.changed_since(before):
            for item, times in ((before.get(key), -1), (self._seen.get(key), 1)):
                if item is not None:
                    self.count(item, times)


class Volumes(_Index[Volume]):
    def __init__(self) -> None:
        self.free: defaultdict[str, Shelf[Volume]] = defaultdict(Shelf)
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
        self.by_class: defaultdict[str, Shelf[Capacity]] = defaultdict(Shelf)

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
    index.follow(session, VOLUMES)
    return index


def capacities(session: Session) -> Capacities:
    index = session.memo.get(Capacities, Capacities)
    index.follow(session, CAPACITIES)
    return index


def attachments(session: Session) -> Attachments:
    index = session.memo.get(Attachments, Attachments)
    index.follow(session, ATTACHMENTS)
    return index
