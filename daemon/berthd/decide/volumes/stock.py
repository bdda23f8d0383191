"""Indexes over volumes, capacities and attachments, which follow the facts at the cost of what changed."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Generic, TypeVar

import numpy as np

from berthd.model.kinds import Kind
from berthd.model.node import HOSTNAME_LABEL, Node
from berthd.model.selectors import Requirement
from berthd.model.shape import NodeRule
from berthd.model.storage import ATTACHMENTS, CAPACITIES, VOLUMES, Attachment, Capacity, Volume
from berthd.state.session import Session
from berthd.state.store import EMPTY, Version
from berthd.state.table import Mask, NodeTable

T = TypeVar("T")
S = TypeVar("S", Volume, Capacity)

_EVERY_NODE = ("", "")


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

    def count(self, item: S, times: int) -> None:
        for label, value in _anchors(item.reach):
            by_value = self._filed.setdefault(label, {})
            if times > 0:
                by_value.setdefault(value, {})[item.name] = item
            else:
                _forget(by_value, value, item.name)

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

    def may_reach(self, table: NodeTable, wanted: Callable[[S], bool]) -> Mask:
        """At least the nodes that reach something wanted."""
        mask = ~table.everywhere()
        for label, by_value in self._filed.items():
            stocked = {value for value, items in by_value.items() if any(map(wanted, items.values()))}
            if label:
                domains = table.domains(label)
                mask |= np.array([value in stocked for value in domains.values])[domains.codes]
            elif stocked:
                return table.everywhere()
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
