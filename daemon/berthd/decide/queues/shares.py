"""Each queue's share and limits in a session. Ordering, admission, preemption and `explain` all read them here."""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from berthd.decide.queues.demand import QueueTable, capacity_of, demand_of
from berthd.decide.queues.division import Division, Matrix, divide
from berthd.decide.queues.membership import membership
from berthd.decide.queues.usage import QueueAmounts
from berthd.model.formats.quantity import Resources
from berthd.model.queues.history import QUEUE_HISTORIES, QueueHistory
from berthd.model.queues.tree import Queue, QueueTree
from berthd.state.session import Session


class LimitKind(Enum):
    MAXIMUM = "maximum"
    SHARE = "share"
    """The weighted share of a capped queue."""
    CEILING = "ceiling"
    """What is left beside the guarantees that other queues do not lend."""


class QueueLimit(NamedTuple):
    queue: Queue
    resource: str
    amount: int
    kind: LimitKind


class Shares:
    """The shares for one tree, demand and cluster size. Figures become dictionaries only as they are asked for."""

    def __init__(self, total: Resources, table: QueueTable | None = None, division: Division | None = None) -> None:
        self.total = total
        """What the queues divide: the cluster, less what pods outside the queues use."""
        self.table, self.division = table, division
        self._shares: dict[str, Resources] = {}
        self._weighted: dict[str, Resources] = {}
        self._limits: dict[str, tuple[QueueLimit, ...]] = {}
        if table and division:
            self.weighted_matrix = _whole(division.share)
            self._ceilings = _whole(division.ceiling)
            # A cap that nobody else gains from would only hide the scheduler's own reason, or delay a rolling update.
            is_contested = (self.weighted_matrix < division.wanted) & (self.weighted_matrix < list(total.values()))
            self._caps = np.where(is_contested, self.weighted_matrix, np.inf)
            self._bounds_by_row = (np.isfinite(self._ceilings) | is_contested).sum(axis=1).tolist()

    def of(self, queue: Queue) -> Resources:
        """Return what the queue may preempt for and be preempted down to. A resource that it omits is not judged."""
        share = self._shares.get(queue.path)
        if share is None:
            weighted = self.weighted(queue)
            fixed = queue.entitlement
            share = self._shares[queue.path] = {**fixed, **weighted} if fixed and weighted else weighted or fixed
        return share

    def weighted(self, queue: Queue) -> Resources:
        """Return the part of the queue's share that weights decide."""
        if not (self.division and queue.settings.weights):
            return {}
        if queue.path not in self._weighted:
            self._weighted[queue.path] = self.row_of(queue, self.weighted_matrix)
        return self._weighted[queue.path]

    def limits(self, leaf: Queue) -> tuple[QueueLimit, ...]:
        """Return everything that bounds the use of the leaf or of an ancestor, from the leaf up."""
        limits = self._limits.get(leaf.path)
        if limits is None:
            bounds = [(LimitKind.MAXIMUM, leaf.settings.maximum)]
            if self.table and self._bounds_by_row[self.table.rows.get(leaf.path, 0)]:
                bounds.append((LimitKind.CEILING, self.row_of(leaf, self._ceilings)))
                if leaf.settings.capped and leaf.is_leaf:
                    bounds.append((LimitKind.SHARE, self.row_of(leaf, self._caps)))
            own = tuple(QueueLimit(leaf, *bound, kind) for kind, amounts in bounds for bound in amounts.items())
            limits = self._limits[leaf.path] = own + (self.limits(leaf.parent) if leaf.parent else ())
        return limits

    def excesses(
        self, leaf: Queue, used: QueueAmounts, change: QueueAmounts, resources: Iterable[str]
    ) -> Iterator[tuple[QueueLimit, int]]:
        """Yield each limit in these resources that the change would leave exceeded, and by how much."""
        for limit in self.limits(leaf):
            if limit.resource in resources:
                over = used.of(limit.queue, limit.resource) + change.of(limit.queue, limit.resource) - limit.amount
                if over > 0:
                    yield limit, over

    def part_used(self, leaf: Queue, used: QueueAmounts, resources: Iterable[str]) -> float:
        """Return the largest part of its share that the queue uses in these resources; 1 if it has none in them."""
        queue = leaf.guarantor
        if queue is None:
            return 1.0
        share, path = self.of(queue), queue.path
        parts = [used.get((path, name), 0) / share[name] if share[name] else 1.0 for name in resources if name in share]
        return max(parts, default=1.0)

    def row_of(self, queue: Queue, matrix: Matrix) -> dict[str, int]:
        """Return the queue's finite figures in one of the division's arrays, by resource."""
        row = self.table.rows.get(queue.path) if self.table else None
        if self.table is None or row is None:
            return {}
        figures = zip(self.table.resources, matrix[row].tolist(), strict=True)
        return {resource: int(figure) for resource, figure in figures if figure < np.inf}


def _whole(amounts: Matrix) -> Matrix:
    """Round down, except for the last bits that floating point loses."""
    rounded: Matrix = np.floor(amounts + np.minimum(amounts * 1e-12 + 1e-9, 0.5))
    return rounded


def history_name(session: Session) -> str:
    """Return the name of this berthd's QueueHistory, which is that of its Lease."""
    return session.policy.election.lease_key(session.policy.cluster).partition("/")[2]


def history_of(session: Session) -> QueueHistory | None:
    """Return the past use that lowers weights, if the policy asks for that."""
    if not session.policy.queues.usage_half_life:
        return None
    return session.snapshot.objects(QUEUE_HISTORIES).get(history_name(session))


def shares_of(session: Session) -> Shares:
    """Return the shares, which stay the same for the whole session. They are computed only when an input changes."""
    shares: Shares | None = session.scratch.get(Shares)
    if shares is None:
        shares = session.scratch[Shares] = _current_shares(session)
    return shares


def _current_shares(session: Session) -> Shares:
    tree, capacity = session.queues, capacity_of(session)
    inputs: tuple[Any, ...] = tree, capacity, membership(session).namespaces
    if tree and tree.has_dynamic_shares:
        demand = demand_of(session)
        inputs = demand, demand.version, capacity, demand.outside, history_of(session)
    remembered: list[Any] = session.memo.get(Shares, lambda: [None, None])
    if remembered[0] != inputs:
        remembered[:] = inputs, shares_with(session, tree, {}) if tree and tree.has_dynamic_shares else Shares(capacity)
    shares: Shares = remembered[1]
    return shares


def shares_with(session: Session, tree: QueueTree, extra_demand: Mapping[Queue, Resources]) -> Shares:
    """Compute the shares as they would be if these leaves demanded that much more."""
    demand, capacity, history = demand_of(session), capacity_of(session), history_of(session)
    total = {resource: max(0, amount - demand.outside.get(resource, 0)) for resource, amount in capacity.items()}
    table, leaf_demand = demand.arrays(tree, tuple(total))
    if extra_demand:
        known = dict(zip(table.queues, leaf_demand.tolist(), strict=True))
        table = QueueTable(tree, (queue for queue in (*known, *extra_demand) if queue.is_dynamic), table.resources)
        leaf_demand = table.matrix((extra_demand.get(queue, {}) for queue in table.queues), 0.0)
        leaf_demand[[table.rows[queue.path] for queue in known]] += list(known.values())
    past_use = table.matrix((history.average_use.get(path, {}) for path in table.rows), 0.0) if history else None
    return Shares(total, table, divide(table.terms, np.array(list(total.values()), np.float64), leaf_demand, past_use))
