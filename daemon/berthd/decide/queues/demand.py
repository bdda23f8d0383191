"""The inputs of the share function: what each queue demands, what it sets, and what the cluster has."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from math import inf, nan

import numpy as np

from berthd.decide.queues.division import Matrix, QueueTerms
from berthd.decide.queues.membership import Membership, QueueIndex, asks_alike, remembered_index
from berthd.model.formats.errors import quoted
from berthd.model.formats.quantity import Resources, added
from berthd.model.groups import volcano_group_of
from berthd.model.pausing import shared_checkpoint
from berthd.model.pod import PODS, Pod
from berthd.model.queues.tree import ANY_RESOURCE, Queue, QueueTree
from berthd.model.shape import Shape
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.store import EMPTY, Version
from berthd.state.views import View

_NEARLY_THE_SAME = 0.85


class QueueTable:
    """The settings of a tree's queues as arrays, with a row for each queue and a column for each resource."""

    def __init__(self, tree: QueueTree, created_leaves: Iterable[Queue], resources: tuple[str, ...]) -> None:
        queues = dict(tree.queues)
        for leaf in sorted(created_leaves, key=lambda queue: queue.path):
            queues.update((queue.path, queue) for queue in leaf.lineage)
        self.queues, self.resources = list(queues.values()), resources
        self.rows = {path: row for row, path in enumerate(queues)}
        self.columns = {resource: column for column, resource in enumerate(resources)}
        settings = [queue.settings for queue in self.queues]
        depths = np.array([queue.path.count(".") for queue in self.queues])
        floor, base = (
            self.matrix((own.guaranteed for own in settings), nan),
            self.matrix((own.base for own in settings), nan),
        )
        weight = self.matrix((own.weights for own in settings), nan)
        any_weight = np.array([own.weights.get(ANY_RESOURCE, nan) for own in settings], np.float64)
        lends = np.array([own.lends for own in settings])
        self.terms = QueueTerms(
            parents=np.array([self.rows[queue.parent.path] if queue.parent else 0 for queue in self.queues], np.intp),
            levels=[(depths == depth).nonzero()[0] for depth in range(1, depths.max() + 1)],
            floor=np.nan_to_num(floor),
            base=np.nan_to_num(base),
            weight=np.where(np.isnan(weight), any_weight[:, None], weight),
            maximum=self.matrix((own.maximum for own in settings), inf),
            kept=np.where(lends[:, None], 0.0, np.nan_to_num(floor)),
            has_fixed_share=~(np.isnan(floor) & np.isnan(base)),
        )

    def matrix(self, amounts_by_row: Iterable[Mapping[str, float]], absent: float) -> Matrix:
        matrix, columns = np.full((len(self.queues), len(self.resources)), absent), self.columns
        for row, amounts in enumerate(amounts_by_row):
            for resource, amount in amounts.items():
                if resource in columns:
                    matrix[row, columns[resource]] = amount
        return matrix


class QueueDemand(QueueIndex):
    """What the observed pods of each leaf request, placed or pending.

    It follows the facts and not a session's overlay. Placing a pod changes no demand, so shares stand still while a
    backlog is worked off.
    """

    def __init__(self, members: Membership) -> None:
        super().__init__(members)
        self.outside: Resources = {}
        """What is used by pods that take no part in the division, such as those of other schedulers."""
        self.version = 0
        """Rises when any demand changes."""
        self._pods: Version[Pod] = EMPTY
        self._unsummed: defaultdict[tuple[Queue | None, Shape], int] = defaultdict(int)
        self._by_leaf: dict[Queue, Resources] = {}
        self._stale: set[Queue] = set()
        self._table: QueueTable | None = None
        self._matrix: Matrix = np.zeros(0)

    def count_in(self, members: Membership, pod: Pod, times: int) -> None:
        if pod.finished or pod.terminating:
            return
        queue = members.of(pod)
        if queue is None or queue.is_outside_shares:
            if pod.node:
                self._unsummed[None, pod.shape] += times
        elif pod.node or not (pod.shape.gates or queue.closed_by):
            self._unsummed[queue, pod.shape] += times

    def counts_alike(self, pod: Pod, other: Pod) -> bool:
        """Binding a pod changes no demand, if it was pending in an open queue that takes part in the division."""
        if (
            not asks_alike(pod, other)
            or pod.uid != other.uid
            or pod.terminating != other.terminating
            or pod.finished != other.finished
        ):
            return False
        if pod.node == other.node:
            return True
        queue = None if pod.node or pod.shape.gates or volcano_group_of(pod) else self.members.of(pod)
        return queue is not None and not (queue.closed_by or queue.is_outside_shares)

    def sync(self, pods: Version[Pod]) -> None:
        before, self._pods = self._pods, pods
        for key in pods.changed_since(before) if pods is not before else ():
            shared_checkpoint()
            old, new = before.get(key), pods.get(key)
            if old and new and self.counts_alike(old, new):
                continue
            if old:
                self.count(old, -1)
            if new:
                self.count(new, 1)
        for (queue, shape), times in self._unsummed.items():
            if times and queue is None:
                self.outside = added(self.outside, shape.requests, times)
            elif times and queue:
                self._by_leaf[queue] = added(self._by_leaf.get(queue, {}), shape.requests, times)
                self._stale.add(queue)
                self.version += 1
        self._unsummed.clear()

    def arrays(self, tree: QueueTree, resources: tuple[str, ...]) -> tuple[QueueTable, Matrix]:
        """Return the table and each leaf's demand in it. The table is made again when a created queue comes or goes."""
        table = self._table
        for leaf in self._stale:
            has_left = not self._by_leaf[leaf]
            if has_left:
                del self._by_leaf[leaf]
            if table and leaf.is_dynamic and has_left == (leaf.path in table.rows):
                table = None
        if table is None or table.resources != resources:
            table = self._table = QueueTable(tree, (leaf for leaf in self._by_leaf if leaf.is_dynamic), resources)
            self._matrix = table.matrix((self._by_leaf.get(queue, {}) for queue in table.queues), 0.0)
        else:
            for leaf in self._stale:
                if leaf.path in table.rows:
                    requests = self._by_leaf.get(leaf, {})
                    self._matrix[table.rows[leaf.path]] = [requests.get(resource, 0) for resource in resources]
        self._stale.clear()
        return table, self._matrix


def demand_of(session: Session) -> QueueDemand:
    demand = remembered_index(session, QueueDemand)
    session.memo.discard(QueueDemand)  # the update may be paused or abandoned, and nobody must find it half done
    demand.sync(session.snapshot.objects(PODS))
    session.memo.put(QueueDemand, demand)
    return demand


class _Capacity(View):
    """The sum of the nodes' allocatable. A node that takes no new pods counts only for the pods that it has."""

    ignores_use = True

    def __init__(self) -> None:
        self.total: Counter[str] = Counter()
        self._counted: list[Resources] = []

    def rebuild(self, states: Sequence[NodeState]) -> None:
        self.total, self._counted = Counter(), [{}] * len(states)
        self.update(range(len(states)), states)

    def update(self, rows: Iterable[int], states: Sequence[NodeState]) -> None:
        for row in rows:
            node = states[row].node
            amounts = node.allocatable if node.ready and not node.unschedulable else states[row].requested
            if amounts is not self._counted[row]:
                shared_checkpoint()
                self.total.subtract(self._counted[row])
                self.total.update(amounts)
                self._counted[row] = amounts


def capacity_of(session: Session) -> Resources:
    total = session.view(_Capacity, _Capacity).total
    return {resource: amount for resource, amount in sorted(total.items()) if amount > 0}


def misspelt_resources(session: Session) -> list[str]:
    """Describe each resource in a queue that no node offers and that is close to one that they do: its quota is void.

    Any other resource that no node offers may belong to a node pool that is scaled to zero.
    """
    offered, queues = capacity_of(session), session.queues.queues if session.queues else {}
    named = {name: path for path, queue in queues.items() for name in (*queue.entitlement, *queue.settings.maximum)}
    return [
        f"queue {path} names the resource {quoted(name)}, which no node offers; did you mean {near[0]}?"
        for name, path in sorted(named.items())
        if name not in offered
        and not name.startswith("hugepages-")
        and (near := get_close_matches(name, offered, n=1, cutoff=_NEARLY_THE_SAME))
    ]
