"""Backfill: which pods may use the room that is reserved for a waiting pod or gang.

The reservation has placeholders on nodes, and an expected start if the pods in its way have deadlines. Until then its
room is lent. A pod may take it if the pod will have ended by the start, or has the right of way. Any other pod must fit
in the *spare* room: what the node will still have at the start, once the placeholders are there.

Example: a node has 8 GPUs, of which a pod uses 4 until noon, and a gang has reserved 6 from noon. 4 GPUs are free now
and 2 are spare. A pod that ends at 11 may take 4; a pod with no deadline may take 2.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from berthd.decide.filters.base import Filter
from berthd.decide.filters.counting import in_domain
from berthd.decide.filters.terms import term_matches
from berthd.decide.gangs.members import gang_of, is_missing_member
from berthd.decide.placeholders import reservations_for
from berthd.decide.queues.membership import membership
from berthd.decide.queues.order import standing
from berthd.decide.queues.shares import LimitKind, shares_of
from berthd.decide.queues.usage import QueueAmounts, usage_of
from berthd.decide.refusal import Refusal
from berthd.model.formats.quantity import MAX_AMOUNT
from berthd.model.formats.times import format_time
from berthd.model.groups import group_named_by
from berthd.model.jobs import JOBS, JobLimits, latest_end, may_have_deadline
from berthd.model.kinds import Change
from berthd.model.node import NAMESPACES
from berthd.model.pod import Pod, requires_its_node
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.snapshot import LentRoom
from berthd.state.table import Mask
from berthd.state.views import PodIndex, View

START_SECONDS = 5.0
"""How long a pod is taken to need from being placed until the kubelet starts its clock."""


class RoomReserved(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.POD_LEFT | Change.TOPOLOGY
    beneficiary: str
    starts_at: float | None

    @property
    def resolvable_by_preemption(self) -> bool:
        return True

    def summary(self) -> str:
        return "the room that it would fit is set aside for a pod that has waited longer"

    def figures(self) -> str:
        if self.starts_at is None:
            return self.beneficiary
        return f"{self.beneficiary}; only a pod that ends by {format_time(self.starts_at)} may use it"


class _PodsWithDeadlines(PodIndex):
    def __init__(self) -> None:
        super().__init__()
        self.pods: dict[str, Pod] = {}

    def count(self, pod: Pod, times: int) -> None:
        if times < 0:
            self.pods.pop(pod.uid, None)
        elif may_have_deadline(pod) and not (pod.reserved_for or pod.leaving):
            self.pods[pod.uid] = pod


def pods_ending_by(session: Session, time: float) -> list[tuple[float, Pod]]:
    """Return the pods on nodes that will have ended by then, each with its latest end. Leaving pods are left out."""
    jobs, starts_at = session.snapshot.objects(JOBS), session.now + START_SECONDS
    pods = session.view(_PodsWithDeadlines, _PodsWithDeadlines).pods.values()
    return [(ends_at, pod) for pod in pods if (ends_at := latest_end(pod, jobs, starts_at)) <= time]


class _Spare(View):
    """One resource's spare room. It is unlimited on the nodes that the reservation does not ask it of."""

    def __init__(self, lent: LentRoom, resource: str, is_hopeful: bool) -> None:
        self._is_hopeful = is_hopeful
        self._starts_at, self._resource = lent.starts_at, resource
        self._reserved: dict[str, int] = {}
        for pod in lent.placeholders:
            if amount := pod.shape.requests.get(resource):
                self._reserved[pod.node] = self._reserved.get(pod.node, 0) + amount
        self.jobs: Mapping[str, JobLimits] = {}
        self.now = 0.0
        self.values = np.zeros(0, np.int64)

    def rebuild(self, states: Sequence[NodeState]) -> None:
        self.values = np.zeros(len(states), np.int64)
        self.update(range(len(states)), states)

    def update(self, rows: Iterable[int], states: Sequence[NodeState]) -> None:
        for row in rows:
            state, spare = states[row], MAX_AMOUNT
            if reserved := self._reserved.get(state.node.name):
                ending = filter(self._will_have_left, state.pods.values())
                freed = sum(pod.shape.requests.get(self._resource, 0) for pod in ending)
                spare = max(state.free(self._resource) + freed - reserved, -MAX_AMOUNT)
            self.values[row] = spare

    def _will_have_left(self, pod: Pod) -> bool:
        if pod.leaving or pod.reserved_for or self._starts_at is None:
            return pod.frees_room
        return latest_end(pod, self.jobs, 0.0 if self._is_hopeful else self.now + START_SECONDS) <= self._starts_at


def spare_at_start(session: Session, lent: LentRoom, resource: str, is_hopeful: bool = False) -> NDArray[np.int64]:
    """Return each node's spare room. `is_hopeful` counts on the pods that have a deadline but have yet to start."""
    key = _Spare, lent, resource, is_hopeful
    view = session.memo.get(key, lambda: _Spare(lent, resource, is_hopeful))
    view.jobs, view.now = session.snapshot.objects(JOBS), session.now
    return session.view(key, lambda: view).values


def spare_room(session: Session, pods: Sequence[Pod], resource: str) -> NDArray[np.int64] | None:
    """Return the spare room to which all these pods must keep, or None if one of them need not."""
    lent = session.lent
    if lent is None or not all(_must_yield(session, lent, pod) for pod in pods):
        return None
    return spare_at_start(session, lent, resource)


def is_beneficiary(session: Session, lent: LentRoom, pod: Pod) -> bool:
    if (is_beneficiary, lent) not in session.scratch:
        gang = gang_of(session, lent.placeholders[0])
        session.scratch[is_beneficiary, lent] = gang.names if gang and not gang.is_complete(session) else []
    return pod.uid in lent.beneficiaries or group_named_by(pod) in session.scratch[is_beneficiary, lent]


def _is_exempt(session: Session, lent: LentRoom, pod: Pod) -> bool:
    if is_beneficiary(session, lent, pod) or requires_its_node(pod):
        return True
    return pod.uid in session.snapshot.reservations or bool(reservations_for(session, pod))


def _must_yield(session: Session, lent: LentRoom, pod: Pod) -> bool:
    return not _is_exempt(session, lent, pod) and _lacks_right_of_way(session, lent, pod)


def _lacks_right_of_way(session: Session, lent: LentRoom, pod: Pod) -> bool:
    # This is judged once in a session for equal pods, since a reservation must not slow every placement.
    verdicts: dict[Hashable, bool] = session.scratch.setdefault((_must_yield, lent), {})
    key = pod.equivalence_key, pod.started_at
    if key not in verdicts:
        ends_at = latest_end(pod, session.snapshot.objects(JOBS), session.now + START_SECONDS)
        ends_in_time = lent.starts_at is not None and ends_at <= lent.starts_at and not pod.reserved_for
        is_harmless = ends_in_time or _waits_under_another_maximum(session, lent, pod)
        verdicts[key] = not (is_harmless or has_right_of_way(session, pod, lent.placeholders[0]))
    return verdicts[key]


def _waits_under_another_maximum(session: Session, lent: LentRoom, pod: Pod) -> bool:
    """Whether the beneficiary waits, for an unknown time, under a queue's maximum that does not apply to the pod.

    It could not use idle nodes, so they stay open to other queues until its own has room.
    """
    members = membership(session)
    if lent.starts_at is not None or not (other := members.of(lent.placeholders[0])):
        return False
    queue, change = members.of(pod), QueueAmounts()
    change.add(other, lent.requests)
    excesses = shares_of(session).excesses(other, usage_of(session).staying, change, lent.requests)
    full = {limit.queue for limit, _ in excesses if limit.kind is LimitKind.MAXIMUM}
    return bool(full) and full.isdisjoint(queue.lineage if queue else ())


def has_right_of_way(session: Session, pod: Pod, beneficiary: Pod) -> bool:
    """Whether the pod goes first: for a broken gang, for a queue below its guarantee, or by a higher priority."""
    if is_missing_member(session, pod):
        return True
    members = membership(session)
    (share, rank), (other_share, other_rank) = (standing(session, members.of(one), one) for one in (pod, beneficiary))
    if (share < 1) != (other_share < 1):
        return share < 1
    return rank < other_rank


class _LeavesReservedRoom(Filter):
    def __init__(self, session: Session, lent: LentRoom, pod: Pod) -> None:
        self._session, self._lent, self._pod = session, lent, pod

    def mask(self) -> Mask:
        # Who has the right of way depends on every queue's use, so that is asked only where it makes a difference.
        spare = self._fits_spare_room()
        return spare if spare.all() or self._must_yield() else self._session.table.everywhere()

    def _must_yield(self) -> bool:
        return _lacks_right_of_way(self._session, self._lent, self._pod)

    def _fits_spare_room(self) -> Mask:
        session, lent = self._session, self._lent
        if self._takes_queue_headroom():
            return ~session.table.all_rows
        mask = ~self._conflicts()
        for resource, amount in self._pod.shape.requests.items():
            mask &= spare_at_start(session, lent, resource) >= amount
        return mask

    def check(self, row: int) -> Refusal | None:
        if self._fits_spare_room()[row] or not self._must_yield():
            return None
        return RoomReserved(self._lent.placeholders[0].key, self._lent.starts_at)

    def _conflicts(self) -> Mask:
        """Return the nodes on which the pod would keep a placeholder out by a host port or by anti-affinity."""
        session, pod = self._session, self._pod
        known: dict[Hashable, Mask] = session.scratch.setdefault((_LeavesReservedRoom, self._lent), {})
        if (key := pod.equivalence_key) not in known:
            mask, namespaces = ~session.table.all_rows, session.snapshot.objects(NAMESPACES)
            for other, nodes in self._lent.nodes_by_kind:
                pairs = [(term, other) for term in pod.shape.pod_terms] + [
                    (term, pod) for term in other.shape.pod_terms
                ]
                for term, target in pairs:
                    if term.repels and not term.weight and term_matches(term, target, namespaces):
                        mask |= in_domain(session, term.topology_key, session.table.named(nodes).astype(float)) > 0
                if any(port.collides_with(taken) for port in pod.shape.host_ports for taken in other.shape.host_ports):
                    mask |= session.table.named(nodes)
            known[key] = mask
        return known[key]

    def _takes_queue_headroom(self) -> bool:
        """Whether the pod would leave the beneficiary too little under a maximum that they share."""
        session, lent, members = self._session, self._lent, membership(self._session)
        queue, other = members.of(self._pod), members.of(lent.placeholders[0])
        if not (queue and other):
            return False
        shares = shares_of(session)
        if not any(limit.queue in other.lineage for limit in shares.limits(queue)):
            return False
        change, requests = QueueAmounts(), self._pod.shape.requests
        change.add(other, lent.requests)
        change.add(queue, requests)

        def is_over() -> bool:
            found = shares.excesses(queue, usage_of(session).staying, change, requests)
            return any(limit.queue in other.lineage and limit.resource in lent.requests for limit, _ in found)

        if lent.starts_at is not None and is_over():
            change.add_pods(members, (pod for _, pod in pods_ending_by(session, lent.starts_at)), -1)
        return is_over()


def reserved_filter(session: Session, pod: Pod) -> Filter | None:
    """Unlike other filters, this one is made for each pod, since equal pods differ in whose reservation it is."""
    lent = session.lent
    return _LeavesReservedRoom(session, lent, pod) if lent and not _is_exempt(session, lent, pod) else None
