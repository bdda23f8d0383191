"""The reclaim rules as numpy columns, so that one preemptor rules out thousands of queues without a loop over them.

`Claimant` decides about each pod that the search then meets. A property test holds the two to the same answers.
"""

from collections.abc import Callable, Sequence
from math import inf, nan

import numpy as np
from numpy.typing import NDArray

from berthd.decide.queues.demand import QueueTable
from berthd.decide.queues.reclaim import Claimant
from berthd.decide.queues.shares import Shares
from berthd.decide.queues.usage import Usage, usage_of
from berthd.model.queues.tree import Queue
from berthd.state.session import Session

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


class Borrowers:
    """Columns over every queue that has or had pods. Arrays of two dimensions are by leaf, and by depth from root."""

    def __init__(self, usage: Usage, leaves: Sequence[Queue]) -> None:
        self._usage, self._leaves, self._leaf_count = usage, leaves, len(leaves)
        self._queues = list({queue: None for leaf in leaves for queue in leaf.lineage})
        self._ids = {queue: number for number, queue in enumerate(self._queues)}
        depth = max((len(leaf.lineage) for leaf in leaves), default=1)
        # The last entry of each column stands for the levels below a leaf.
        self._ancestors = np.full((len(leaves), depth), len(self._queues), np.intp)
        self._offsets, self._fenced = np.zeros((len(leaves), depth)), np.zeros((len(leaves), depth), np.bool_)
        for number, leaf in enumerate(leaves):
            offset, is_fenced = 0, False
            for level, queue in zip(range(len(leaf.lineage) - 1, -1, -1), leaf.lineage, strict=True):
                self._ancestors[number, level] = self._ids[queue]
                if offset or is_fenced:
                    self._offsets[number, level], self._fenced[number, level] = offset, is_fenced
                offset, is_fenced = queue.priority_from_above(offset), is_fenced or queue.settings.priority_fenced
        self._is_reclaimable = np.array([leaf.is_reclaimable for leaf in leaves], np.bool_)
        self._has_entitlement = self._column(lambda queue: len(queue.entitlement), 0) > 0
        self._used: dict[str, Floats] = {}
        self._fixed: dict[str, tuple[Floats, Floats]] = {}
        self._table_rows: tuple[QueueTable | None, NDArray[np.intp]] = None, np.zeros(0, np.intp)
        self._judged: tuple[Shares | None, Flags] = None, self._fenced

    def is_of(self, usage: Usage, leaves: Sequence[Queue]) -> bool:
        return usage is self._usage and leaves is self._leaves and len(leaves) == self._leaf_count

    def sync(self) -> None:
        staying, changed = self._usage.staying, self._usage.changed_leaves
        for queue in {queue for leaf in changed.values() for queue in leaf.lineage if queue in self._ids}:
            for resource, column in self._used.items():
                column[self._ids[queue]] = staying.of(queue, resource)
        changed.clear()

    def below(self, queue: Queue) -> Flags:
        """Return, by leaf, whether it is the queue or lies below it."""
        level = len(queue.lineage) - 1
        if queue not in self._ids:
            return np.zeros(self._leaf_count, np.bool_)
        is_below: Flags = self._ancestors[:, level] == self._ids[queue]
        return is_below

    def highest_priorities(self, claimant: Claimant, reach: dict[Queue, float]) -> Floats:
        """Return, by leaf, the highest priority of a pod that the claimant may reclaim there; -inf for none."""
        highest = np.full(self._leaf_count, -inf)
        for queue, priority in reversed(reach.items()):  # the nearest common ancestor has the last word
            if queue in self._ids:
                level = len(queue.lineage) - 1
                room = priority - self._offsets[:, level]
                seen = np.where(self._fenced[:, level], np.where(room >= 0, inf, -inf), room)
                highest = np.where(self.below(queue), seen, highest)
        judged = self._judged_for(claimant)
        is_over = np.zeros(len(self._queues) + 1, np.bool_)
        for resource in claimant.requests:
            is_over |= self._use(resource) > self._share(claimant.shares, resource)
        is_above = (judged & is_over[self._ancestors]).any(axis=1) | ~judged.any(axis=1)
        return np.where(is_above & self._is_reclaimable & ~self.below(claimant.leaf), highest, -inf)

    def most_to_lose(self, claimant: Claimant, resource: str) -> Floats:
        """Return, by leaf, how much of the resource its guarantees let go. The claimant's own leaf has no bound."""
        spare = np.maximum(self._use(resource) - self._floor_and_entitlement(resource)[0], 0)
        spare[np.isnan(spare)] = inf
        spare[[self._ids[queue] for queue in claimant.leaf.lineage if queue in self._ids]] += claimant.requests[
            resource
        ]
        most = spare[self._ancestors].min(axis=1)
        if resource in claimant.rounded:
            surplus = np.maximum(self._use(resource) - self._share(claimant.shares, resource), 0)[self._ancestors]
            judged = self._judged_for(claimant)
            is_judged_once = judged.sum(axis=1) == 1
            most = np.where(is_judged_once, np.fmin(most, np.where(judged, surplus, 0).sum(axis=1)), most)
        return np.where(self.below(claimant.leaf), inf, most)

    def _column(self, value_of: Callable[[Queue], float], below_leaves: float) -> Floats:
        return np.array([*map(value_of, self._queues), below_leaves], np.float64)

    def _use(self, resource: str) -> Floats:
        if resource not in self._used:
            self._used[resource] = self._column(lambda queue: self._usage.staying.of(queue, resource), 0)
        return self._used[resource]

    def _floor_and_entitlement(self, resource: str) -> tuple[Floats, Floats]:
        if resource not in self._fixed:
            floor = self._column(lambda queue: queue.settings.guaranteed.get(resource) or nan, nan)
            self._fixed[resource] = floor, self._column(lambda queue: queue.entitlement.get(resource, nan), nan)
        return self._fixed[resource]

    def _share(self, shares: Shares, resource: str) -> Floats:
        """Return each queue's share, or NaN where the resource is not judged."""
        fixed = self._floor_and_entitlement(resource)[1]
        if shares.table is None or resource not in shares.table.columns:
            return fixed
        weighted = shares.weighted_matrix[self._rows_in(shares.table), shares.table.columns[resource]]
        return np.where(np.isnan(weighted), fixed, weighted)

    def _rows_in(self, table: QueueTable) -> NDArray[np.intp]:
        """A queue that the table lacks gets root's row, which has no weighted share."""
        if self._table_rows[0] is not table:
            self._table_rows = table, self._column(lambda queue: table.rows.get(queue.path, 0), 0).astype(np.intp)
        return self._table_rows[1]

    def _judged_for(self, claimant: Claimant) -> Flags:
        is_judged = np.ones(len(self._queues) + 1, np.bool_)
        is_judged[[self._ids[queue] for queue in claimant.unjudged if queue in self._ids]] = False
        return self._judged_levels(claimant.shares) & is_judged[self._ancestors]

    def _judged_levels(self, shares: Shares) -> Flags:
        """Return the levels that have a share, from each leaf up to its first weighted queue."""
        if self._judged[0] is not shares:
            is_weighted = np.zeros(len(self._queues) + 1, np.bool_)
            if shares.table:
                is_weighted = np.isfinite(shares.weighted_matrix[self._rows_in(shares.table)]).sum(axis=1) > 0
            weighted = is_weighted[self._ancestors]
            weighted_below = weighted[:, ::-1].cumsum(axis=1)[:, ::-1] > weighted
            self._judged = shares, (self._has_entitlement | is_weighted)[self._ancestors] & ~weighted_below
        return self._judged[1]


def borrowers_of(session: Session, leaves: Sequence[Queue]) -> Borrowers:
    """Return the columns for these leaves, a list that only ever grows. They hold until the session next changes."""
    usage = usage_of(session)
    if not session.memo.get(Borrowers, lambda: Borrowers(usage, leaves)).is_of(usage, leaves):
        session.memo.discard(Borrowers)
    borrowers = session.memo.get(Borrowers, lambda: Borrowers(usage, leaves))
    borrowers.sync()
    return borrowers
