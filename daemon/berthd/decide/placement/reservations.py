"""Chooses the nodes that a blocked pod or gang reserves: those on which it can start soonest.

As in EASY backfill, the running pods are ended in the order of their deadlines until the gang fits, which gives its
expected start. Where deadlines do not free enough, it reserves the nodes that lack least, with no expected start.
Nobody is evicted for a reservation. `filters/reserved.py` says who may use its room meanwhile.
"""

from collections.abc import Callable, Collection, Generator, Sequence
from enum import IntEnum

import numpy as np
from msgspec.structs import replace

from berthd.decide.filters.reserved import pods_ending_by, spare_at_start
from berthd.decide.filters.room import room
from berthd.decide.fit import fit_for
from berthd.decide.gangs.demand import Demand, companions, demand_for_one, demands_for
from berthd.decide.gangs.members import gang_of
from berthd.decide.gangs.packing import Counts, slots
from berthd.decide.placement.domains import Floats
from berthd.decide.placement.gang import SHORT_SEARCH_STEPS, reserve_step
from berthd.decide.placement.gang_search import GangSearch
from berthd.decide.placement.space import VacatedSpace
from berthd.decide.queues.quota import quota_refusal
from berthd.decide.refusal import Refusal
from berthd.decide.steps import Release, Reserve, Transaction
from berthd.model.formats.times import format_time
from berthd.model.groups import PodGroup
from berthd.model.pod import Pod, belongs_to_node
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.snapshot import LENT_ROOM, LentRoom, Loan
from berthd.state.table import Mask

_HORIZON_SECONDS = 24 * 3600
"""A deadline further away than this says little about when its pod will end."""
_NODES_NAMED = 5
_SERVICE_OWNERS = ("ReplicaSet", "ReplicationController", "StatefulSet", "DaemonSet", "Node")


class Patience(IntEnum):
    """Which pods a reservation may wait for."""

    DEADLINES = 1
    JOBS = 2
    """Also those that have no deadline, but that no controller keeps running."""
    SERVICES = 3
    """All but those that belong to their node."""


def _is_job(pod: Pod) -> bool:
    return not pod.reserved_for and not (pod.owner and pod.owner.kind in _SERVICE_OWNERS)


def _is_movable(pod: Pod) -> bool:
    return not (pod.reserved_for or belongs_to_node(pod))


def _nobody(pod: Pod) -> bool:
    return False


def _will_go(pod: Pod, may_end: Callable[[Pod], bool]) -> bool:
    return pod.frees_room if pod.leaving else may_end(pod)


def _requested_by(session: Session, resource: str, is_counted: Callable[[Pod], bool]) -> Counts:
    def total(state: NodeState) -> int:
        pods = state.pods.values()
        return sum(pod.shape.requests.get(resource, 0) for pod in pods if _will_go(pod, is_counted))

    return session.column((_requested_by, resource, is_counted), total)


class _LaterSpace(VacatedSpace):
    """The room once the `ending` pods have ended, and those for which `may_end` holds."""

    def __init__(
        self, session: Session, ending: Sequence[Pod], may_end: Callable[[Pod], bool], avoided: Collection[str]
    ) -> None:
        super().__init__(session)
        self._ending, self._may_end, self._avoided = ending, may_end, session.table.named(avoided)
        self._ending_uids = {pod.uid for pod in ending}
        self._ending_rows = session.table.rows_of(pod.node for pod in ending)
        self._ending_requests: dict[str, Counts] = {}

    def layers(self, resources: Sequence[str], pods: Sequence[Pod]) -> list[Counts]:
        session = self.session
        free = np.column_stack([room(session, resource).free for resource in resources])
        now, later = (
            free + np.column_stack([_requested_by(session, resource, is_counted) for resource in resources])
            for is_counted in (_nobody, self._may_end)
        )
        if self._ending:
            # A node that has been given a member was cleared of these pods then.
            is_there = np.array([session.charged(pod) is not None for pod in self._ending])
            for column, resource in enumerate(resources):
                if resource not in self._ending_requests:
                    self._ending_requests[resource] = np.array(
                        [p.shape.requests.get(resource, 0) for p in self._ending]
                    )
                np.add.at(later[:, column], self._ending_rows, self._ending_requests[resource] * is_there)
        return [now, later]

    def costs(self, pod: Pod, count: int, among: Mask) -> Floats:
        """Return the share of one more member's requests that each node lacks. Nodes that were tried come last."""
        requests = pod.shape.requests
        size = np.array(list(requests.values()))
        free = np.column_stack([room(self.session, resource).free for resource in requests])
        lack: Floats = (1 - (free - slots(free, size)[:, None] * size) / size).max(axis=1)
        lack[self._avoided] += lack.max(initial=0) + 1
        return lack

    def admit(self, pods: Sequence[Pod]) -> Refusal | None:
        session = self.session
        refusal = quota_refusal(session, pods, [pod for pod in self._ending if session.charged(pod)])
        return None if refusal and refusal.resolvable_by_preemption and self._may_end is not _nobody else refusal

    def put(self, pod: Pod, row: int) -> Pod | None:
        session, mark = self.session, self.mark()
        refusal = fit_for(session, pod).check(row)
        if refusal and not refusal.resolvable_by_preemption:
            return None
        for other in session.states[row].pods.values() if refusal else ():
            if other.uid in self._ending_uids or _will_go(other, self._may_end):
                session.remove(other)
        placed = super().put(pod, row)
        if placed is None:
            self.undo(mark)
            return None
        session.add(replace(placed, reserved_for=placed.uid))  # so that it is not taken for a pod that may end
        return placed


def _demand_of(session: Session, pod: Pod) -> tuple[PodGroup, Demand] | None:
    gang = gang_of(session, pod)
    if gang is None:
        return PodGroup(pod.key), Demand(pod.key, [pod], 1)
    pending = companions(session, gang, pod)
    demands = demands_for(session, gang, pending) if pending else [demand_for_one(session, gang, pod)]
    return None if isinstance(demands, Refusal) else (gang.group, demands[-1])


def plan_reservation(
    session: Session, pod: Pod, patience: Patience, hold_seconds: float, avoided: Collection[str] = ()
) -> Generator[None, None, Transaction | None]:
    """Return the steps that reserve nodes for the pod or its gang, in place of any other such reservation.

    It lapses `hold_seconds` after its expected start, or after now if it has none. None means that it could not come
    true by waiting.
    """
    if (found := _demand_of(session, pod)) is None:
        return None
    group, demand = found

    def search(ending: Sequence[Pod], may_end: Callable[[Pod], bool]) -> Generator[None, None, list[Pod] | None]:
        fork = session.fork()
        fork.lent = None
        return GangSearch(_LaterSpace(fork, ending, may_end, avoided), group, demand, SHORT_SEARCH_STEPS).run()

    ending = sorted(pods_ending_by(session, session.now + _HORIZON_SECONDS), key=lambda pair: (pair[0], pair[1].uid))
    yield
    members, starts_at, low, high = None, None, 0, len(ending)
    count = high  # the last deadline first: if that is not enough, none is
    while ending and low <= high:
        if placed := (yield from search([pod for _, pod in ending[:count]], _nobody)):
            members, high = placed, count - 1
            starts_at = max(session.now, ending[count - 1][0]) if count else session.now
        else:
            low = count + 1
        count = (low + high) // 2
    for least_patience, may_end in ((Patience.JOBS, _is_job), (Patience.SERVICES, _is_movable)):
        if members is None and patience >= least_patience:
            members = yield from search((), may_end)
    if members is None:
        return None
    expires_at, loan = (starts_at or session.now) + hold_seconds, Loan(starts_at)
    members.sort(key=lambda member: (bool(member.reserved_for), member.uid != pod.uid))
    return (Release(LENT_ROOM), *(replace(reserve_step(group, member, expires_at), loan=loan) for member in members))


def can_come_true(session: Session, lent: LentRoom) -> bool:
    """Whether the nodes are still open to the placeholders, and will have their room at the expected start."""
    space, table = VacatedSpace(session), session.table
    for pod, nodes in lent.nodes_by_kind:
        if not all(node in table.rows for node in nodes) or (table.named(nodes) & ~space.eligible(pod)).any():
            return False
    if lent.starts_at is None:
        return True
    # A pod that never starts would otherwise push the start back at each review, and the reservation would never lapse.
    return all((spare_at_start(session, lent, resource, is_hopeful=True) >= 0).all() for resource in lent.requests)


def loan_of(transaction: Transaction) -> Loan:
    return next(step.loan for step in transaction if isinstance(step, Reserve) and step.loan)


def describe(lent: LentRoom) -> str:
    """Return one sentence about a reservation, for Events and conditions."""
    nodes = lent.nodes
    named = ", ".join(nodes[:_NODES_NAMED]) + (f" and {len(nodes) - _NODES_NAMED} more" if nodes[_NODES_NAMED:] else "")
    if lent.starts_at is None:
        start = f"the pods there have no deadline, and it lapses at {format_time(lent.expires_at)}"
    else:
        start = f"expected to start by {format_time(lent.starts_at)}"
    pods = "1 pod" if len(lent.placeholders) == 1 else f"{len(lent.placeholders)} pods"
    return f"Room for {pods} is reserved on {named}; {start}"
