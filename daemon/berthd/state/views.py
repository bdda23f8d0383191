"""Keeps columns and indexes over a session's nodes, at a cost that follows the changes and not the cluster's size.

A view is derived from the nodes' states alone, so keeping it between sessions changes no decision. Each actor keeps its
own views in a `Memo`. Read a view through the session after every change, and never write to it.
"""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from berthd.model.pausing import checkpoint, shared_checkpoint
from berthd.model.pod import Pod
from berthd.state.node_state import NodeState

T = TypeVar("T")

_PodsByNode = dict[str, Mapping[str, Pod]]

_REMEMBERED_VIEWS = 512
_ADOPTED_VIEWS = 128


class View(ABC):
    stamps: NDArray[np.int64] = np.zeros(0, np.int64)
    """Those of the states that it reflects."""
    journal: list[int] | None = None
    """The log of changed rows of the session that it last followed, which it has read up to `journal_read`."""
    journal_read = 0
    ignores_use = False
    """Set it if the view reads no `usage`, `recent_use` or `history`. Usage reports then cost it nothing."""

    @abstractmethod
    def rebuild(self, states: Sequence[NodeState]) -> None:
        """Recompute everything from these states, whose number has changed."""

    @abstractmethod
    def update(self, rows: Iterable[int], states: Sequence[NodeState]) -> None:
        """Recompute these rows from their states."""


class Column(View):
    """A number, or a fixed number of them, for each node. It is 0 on nodes that lack the bits of `signature`."""

    def __init__(
        self, value_of: Callable[[NodeState], Any], dtype: DTypeLike, signature: int, ignores_use: bool
    ) -> None:
        self._value_of, self._dtype, self._signature, self.ignores_use = value_of, dtype, signature, ignores_use
        self.values: NDArray[Any] = np.zeros(0, dtype)

    def rebuild(self, states: Sequence[NodeState]) -> None:
        self.values = np.zeros(len(states), self._dtype)
        self._fill(range(len(states)), states)

    def update(self, rows: Iterable[int], states: Sequence[NodeState]) -> None:
        if self._signature:
            rows = list(rows)
            self.values[rows] = 0
        self._fill(rows, states)

    def _fill(self, rows: Iterable[int], states: Sequence[NodeState]) -> None:
        values, value_of, wanted = self.values, self._value_of, self._signature
        for row in rows:
            if states[row].signature & wanted == wanted:
                checkpoint()
                values[row] = value_of(states[row])


class PodIndex(View):
    """An index that sums something over the pods on all nodes. Subclasses say what one pod adds."""

    signature = 0
    """Bits that every pod of interest has; `count` may still be given others."""
    ignores_use = True

    def __init__(self) -> None:
        self._names: list[str] = []
        self._counted: _PodsByNode = {}
        """Nodes are paired by name, as rows shift when one is added or removed."""

    @abstractmethod
    def count(self, pod: Pod, times: int) -> None:
        """Add the pod (1) or take it away (-1). A pod is taken away before its next version is added."""

    def counts_alike(self, pod: Pod, other: Pod) -> bool:
        """Return whether two versions of a pod on one node add the same, so that neither need be counted."""
        return False

    def rebuild(self, states: Sequence[NodeState]) -> None:
        before, self._counted = self._counted, self._of_interest(states)
        self._names = [state.node.name for state in states]
        self._count_changes(before, self._counted)

    def update(self, rows: Iterable[int], states: Sequence[NodeState]) -> None:
        before, changed, names, counted = {}, [], self._names, self._counted
        for row in rows:
            if names[row] in counted:
                before[names[row]] = counted.pop(names[row])
            changed.append(state := states[row])
            names[row] = state.node.name
        if (after := self._of_interest(changed)) or before:
            counted |= after
            self._count_changes(before, after)

    def _of_interest(self, states: Iterable[NodeState]) -> _PodsByNode:
        wanted = self.signature
        return {state.node.name: state.pods for state in states if state.signature & wanted == wanted}

    def _count_changes(self, old: _PodsByNode, new: _PodsByNode) -> None:
        for these, those, times in ((old, new, -1), (new, old, 1)):
            for name, pods in these.items():
                others = those.get(name, {})
                if pods is not others:
                    shared_checkpoint()
                    for uid, pod in pods.items():
                        other = others.get(uid)
                        if other is not pod and (other is None or not self.counts_alike(pod, other)):
                            self.count(pod, times)


class Memo:
    """One actor's views and other derived values; the least recently used go first."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        value: T | None = self._entries.get(key)
        if value is None:
            self.put(key, value := make())
        else:
            self._entries.move_to_end(key)
        return value

    def put(self, key: Hashable, value: object) -> None:
        self._entries[key] = value
        if len(self._entries) > _REMEMBERED_VIEWS:
            self._entries.popitem(last=False)

    def discard(self, key: Hashable) -> None:
        self._entries.pop(key, None)

    def adopt(self, other: "Memo") -> None:
        """Take over the newest values that this memo lacks from one that is no longer used."""
        for key, value in list(other._entries.items())[-_ADOPTED_VIEWS:]:
            if key not in self._entries:
                self.put(key, value)

    def clear(self) -> None:
        self._entries.clear()
