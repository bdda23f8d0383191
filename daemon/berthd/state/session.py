"""Gives a planner a private view: one pinned snapshot, one policy, one time, and an overlay of its own changes."""

import logging
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from berthd.model.kinds import Kind
from berthd.model.pod import Pod
from berthd.model.policy.root import Policy
from berthd.model.queues.sources import OBJECT_SOURCES
from berthd.model.queues.tree import QueueTree
from berthd.state.node_state import USE_BITS, NodeState
from berthd.state.queue_trees import WatchedTree
from berthd.state.snapshot import Snapshot
from berthd.state.store import Version
from berthd.state.views import Column, Memo, View

T = TypeVar("T")
D = TypeVar("D")
V = TypeVar("V", bound=View)

_JOURNAL_WORTH_READING = 16

log = logging.getLogger(__name__)


class Isolation:
    """The context of `Session.isolated`."""

    fault = ""
    """The exception that ended the block, if any."""

    def __init__(self, session: "Session", action: str, subject: object) -> None:
        self._session, self._action, self._subject, self._mark = session, action, subject, session.mark()

    def __enter__(self) -> "Isolation":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        log.error("%s %s failed", self._action, self._subject, exc_info=error)
        self._session.undo(self._mark)
        self._session.memo.clear()  # a view may be half updated
        self.fault = repr(error)
        return True


class Session:
    def __init__(self, snapshot: Snapshot, policy: Policy, now: float, memo: Memo | None = None) -> None:
        self.snapshot, self.policy, self.now = snapshot, policy, now
        self.memo = memo or Memo()
        self.table = snapshot.table
        self.lent = snapshot.lent
        """The reservation whose room is lent. `undo` does not take back a change to it."""
        self.states = list(snapshot.states)
        """By row. Change them only through the methods below."""
        self.scratch: dict[Hashable, Any] = {}
        """For values that are worth computing once in a session, and that its changes do not affect."""
        self._stamps = snapshot.stamps.copy()
        self._journal: list[int] = []
        self._replaced: list[tuple[int, NodeState]] = []

    @cached_property
    def queues(self) -> QueueTree | None:
        """The queue tree, from the policy's file or from watched objects; None if there are no queues."""
        policy = self.policy
        source = OBJECT_SOURCES.get(policy.queues.objects or "")
        if source is None:
            return policy.queue_file
        watched = self.memo.get((WatchedTree, source, policy.volcano), lambda: WatchedTree(source, policy.volcano))
        return watched.tree_of(self.snapshot.objects(source.kind))

    def fork(self) -> "Session":
        """Return another overlay, which starts as this one is now."""
        fork = Session(self.snapshot, self.policy, self.now, self.memo)
        fork.states, fork._stamps = list(self.states), self._stamps.copy()
        fork.lent = self.lent
        return fork

    def weakly(self) -> "Session":
        """Return a weak proxy for use in `scratch`. A cycle would keep the snapshot until a full collection."""
        proxy: Session = weakref.proxy(self)
        return proxy

    def state(self, node: str) -> NodeState | None:
        row = self.table.rows.get(node)
        return None if row is None else self.states[row]

    def charged(self, pod: Pod) -> Pod | None:
        """Return the pod as its node is charged for it in this session, or None if it is not."""
        state = self.state(pod.node)
        return state.pods.get(pod.uid) if state else None

    @property
    def version(self) -> int:
        """Return a number that rises with every change, undoing included."""
        return len(self._journal)

    def add(self, pod: Pod) -> None:
        """Charge `pod.node` for the pod, in place of an earlier version of it there."""
        row = self.table.rows[pod.node]
        self.put(row, self.states[row].with_pod(pod))

    def remove(self, pod: Pod) -> None:
        row = self.table.rows.get(pod.node)
        if row is not None and pod.uid in self.states[row].pods:
            self.put(row, self.states[row].without_pod(pod.uid))

    def put(self, row: int, state: NodeState) -> None:
        """Replace a node's state. Its labels, taints and cordon must stay as they are."""
        self._replaced.append((row, self.states[row]))
        self._set(row, state)

    def mark(self) -> int:
        """Return a position that `undo` can go back to."""
        return len(self._replaced)

    def undo(self, mark: int) -> None:
        """Take back every change since the mark. Doing so twice is harmless."""
        while len(self._replaced) > mark:
            self._set(*self._replaced.pop())

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Take back, on leaving the block, every change that was made inside it."""
        mark = self.mark()
        try:
            yield
        finally:
            self.undo(mark)

    def isolated(self, action: str, subject: object) -> Isolation:
        """Keep one odd pod or node from stopping the others: log an exception in the block, and undo its changes."""
        return Isolation(self, action, subject)

    def view(self, key: Hashable, make: Callable[[], V]) -> V:
        """Return the view with that key, up to date with this session. It is made at its first use.

        The key must name everything that the view depends on besides the nodes' states: a selector, say, or the policy.
        """
        view, journal = self.memo.get(key, make), self._journal
        unread = len(journal) - view.journal_read
        if view.journal is journal and not unread:
            return view
        self.memo.discard(key)  # the update may be paused or abandoned, and nobody must find it half done
        shift = USE_BITS if view.ignores_use else 0
        if view.journal is journal and unread <= _JOURNAL_WORTH_READING:
            rows = journal[-1:] if unread == 1 else list(dict.fromkeys(journal[-unread:]))
            view.update(rows, self.states)
            for row in rows:
                view.stamps[row] = self.states[row].stamp >> shift
        else:
            stamps = self._stamps >> shift
            if len(view.stamps) == len(stamps):
                view.update((view.stamps != stamps).nonzero()[0].tolist(), self.states)
            else:
                view.rebuild(self.states)
            view.stamps = stamps
        view.journal, view.journal_read = journal, len(journal)
        self.memo.put(key, view)
        return view

    def column(
        self,
        key: Hashable,
        value_of: Callable[[NodeState], Any],
        dtype: DTypeLike = np.int64,
        signature: int = 0,
        ignores_use: bool = False,
    ) -> NDArray[Any]:
        """Return `value_of` for every node, as an array that is recomputed only for the nodes that changed."""
        return self.view(key, lambda: Column(value_of, dtype, signature, ignores_use)).values

    def derived(self, kind: Kind[T], make: Callable[[Version[T]], D]) -> D:
        """Return `make(objects of the kind)`, computed again only when they change. `make` must be module-level."""
        objects = self.snapshot.objects(kind)
        slot: list[Any] = self.memo.get((kind, make), lambda: [None, None])
        if slot[0] is not objects:
            slot[:] = objects, make(objects)
        value: D = slot[1]
        return value

    def _set(self, row: int, state: NodeState) -> None:
        self.states[row], self._stamps[row] = state, state.stamp
        self._journal.append(row)
