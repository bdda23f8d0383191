"""Numbers the nodes as rows, and keeps columns for what seldom changes: labels, taints, cordons and features."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from berthd.model.formats.selectors import NodeTerm, Requirement, Selector
from berthd.model.node import Node, Taint
from berthd.model.pausing import checkpoint, shared_checkpoint
from berthd.model.shape import NodeRule

T = TypeVar("T")
Mask = NDArray[np.bool_]
"""One flag for each row."""

_REMEMBERED_COLUMNS = 2048


@dataclass(frozen=True, slots=True)
class Domains:
    """The values of one node label, such as the zones of `topology.kubernetes.io/zone`."""

    codes: NDArray[np.intp]
    """For each row, the code of its value."""
    values: dict[str | None, int]
    """From each value to its code, in order of code. Code 0 stands for nodes without the label."""
    labelled: Mask

    def meeting(self, requirement: Requirement) -> Mask:
        if requirement.operator in ("Exists", "DoesNotExist"):
            return self.labelled if requirement.operator == "Exists" else ~self.labelled
        if requirement.operator not in ("In", "NotIn"):
            return np.array([requirement.accepts(value) for value in self.values], np.bool_)[self.codes]
        listed = np.zeros(len(self.values), np.bool_)  # without a look at each of perhaps 5,000 host names
        listed[[self.values[value] for value in requirement.values if value in self.values]] = True
        return (listed if requirement.operator == "In" else ~listed)[self.codes]

    def totals(self, counts: NDArray[Any]) -> NDArray[Any]:
        """Sum the rows' counts for each value. Nodes without the label count for nothing."""
        totals = np.bincount(self.codes, counts, len(self.values))
        totals[0] = 0
        return totals


_tabled = attrgetter("labels", "taints", "unschedulable", "features")


def same_row(old: Node, new: Node) -> bool:
    """Return whether a table that was made for one version of a node still holds for the other."""
    return old is new or _tabled(old) == _tabled(new)


class NodeTable:
    """The nodes in name order, so that ties break alike whatever the order of arrival. Never write to a result."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        self.names = tuple(node.name for node in nodes)
        self.rows = {name: row for row, name in enumerate(self.names)}
        self.all_rows = self.everywhere()
        self._remembered: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.names)

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """Cache a value that depends only on the key and on the nodes' names, labels, taints, cordons and features."""
        if key not in self._remembered:
            checkpoint()
            made = make()
            if len(self._remembered) >= _REMEMBERED_COLUMNS:
                self._remembered.clear()
            self._remembered[key] = made
        value: T = self._remembered[key]
        return value

    def everywhere(self) -> Mask:
        """Return a fresh mask with every row set, which the caller may write to."""
        return np.ones(len(self), np.bool_)

    def named(self, names: Iterable[str]) -> Mask:
        """Return a fresh mask of those of the named nodes that the table has."""
        return self.at(self.rows_of(names))

    def rows_of(self, names: Iterable[str]) -> NDArray[np.intp]:
        """Return each name's row, or the row past the last if the table lacks it."""
        return np.fromiter(map(self.rows.get, names, repeat(len(self))), np.intp)

    def at(self, rows: NDArray[np.intp]) -> Mask:
        """Return a fresh mask of the rows that `rows_of` found."""
        mask = np.zeros(len(self) + 1, np.bool_)
        mask[rows] = True
        return mask[:-1]

    @cached_property
    def label_keys(self) -> set[str]:
        """The keys that at least one node has."""
        return set[str]().union(*(node.labels for node in self._nodes))

    def domains(self, label: str) -> Domains:
        def make() -> Domains:
            positions: dict[str | None, int] = {None: 0}
            found = (positions.setdefault(node.labels.get(label), len(positions)) for node in self._nodes)
            codes = np.fromiter(found, np.intp, len(self))
            return Domains(codes, positions, codes > 0)

        return self.remember(("domains", label if label in self.label_keys else None), make)

    def tainted(self) -> dict[Taint, Mask]:
        def make() -> dict[Taint, Mask]:
            masks: dict[Taint, Mask] = {}
            for row, node in enumerate(self._nodes):
                for taint in node.taints:
                    shared_checkpoint()
                    if taint not in masks:
                        masks[taint] = ~self.everywhere()
                    masks[taint][row] = True
            return masks

        return self.remember("tainted", make)

    def declaring(self, features: frozenset[str]) -> Mask:
        """Return the nodes whose kubelets declare all these features."""
        declared = (features.issubset(node.features) for node in self._nodes)
        return self.remember(("declaring", features), lambda: np.fromiter(declared, np.bool_, len(self)))

    def cordoned(self) -> Mask:
        return self.remember("cordoned", lambda: np.array([node.unschedulable for node in self._nodes], np.bool_))

    def selected(self, selector: Selector) -> Mask:
        def make() -> Mask:
            mask = self.everywhere()
            for requirement in selector.requirements:
                checkpoint()
                mask &= self.domains(requirement.key).meeting(requirement)
            return mask

        return self.remember(selector, make)

    def matching_term(self, term: NodeTerm) -> Mask:
        checkpoint()
        if not (term.match_expressions or term.match_fields):
            return ~self.everywhere()
        mask = self.selected(Selector(term.match_expressions))
        for requirement in term.match_fields:
            checkpoint()
            mask = mask & self._matching_field(requirement)
        return mask

    def matching(self, rule: NodeRule) -> Mask:
        def make() -> Mask:
            any_term = self.everywhere() if rule.terms is None else ~self.everywhere()
            for term in rule.terms or ():
                any_term |= self.matching_term(term)
            return any_term & self.selected(rule.selector)

        return self.remember(rule, make)

    def _matching_field(self, requirement: Requirement) -> Mask:
        if requirement.key != "metadata.name" or requirement.operator not in ("In", "NotIn"):
            return np.array([NodeTerm((), (requirement,)).matches(name, {}) for name in self.names], np.bool_)
        listed = self.named(requirement.values)
        return listed if requirement.operator == "In" else ~listed
