"""Plans the evictions and reservations that make room for a pending pod, or for all that its gang needs."""

from collections.abc import Collection, Container, Generator
from itertools import islice

import numpy as np
from msgspec import Struct

from berthd.decide.eviction.protections import preemption_cause
from berthd.decide.eviction.victim_index import victim_index_of
from berthd.decide.fit import NoFit, fit_for
from berthd.decide.gangs.members import Gang, gang_of
from berthd.decide.gangs.refusals import GangDoesNotFit
from berthd.decide.granting import grant
from berthd.decide.placeholders import reservations_for
from berthd.decide.placement.gang import Quorum, domains, largest_first, place_member, unplaceable
from berthd.decide.preemption.search import Choice, Search, refusal_without
from berthd.decide.preemption.selection import Unit
from berthd.decide.preemption.verdicts import (
    FITS,
    INCURABLE,
    NEVER,
    NOBODY_LOWER,
    SWITCHED_OFF,
    UNSETTLED,
    NoVictims,
    PreemptionPlan,
    RoomIsHeld,
    TooYoung,
)
from berthd.decide.preemption.victim_policy import victim_policy_for
from berthd.decide.queues.membership import membership, queue_of
from berthd.decide.queues.quota import quota_refusal, shortfall
from berthd.decide.queues.usage import QueueAmounts
from berthd.decide.refusal import Refusal
from berthd.decide.steps import Cause, Evict, Preempted, Release, Reserve, Transaction
from berthd.model.formats.quantity import Resources, added
from berthd.model.pod import Pod, is_system_critical, requires_its_node
from berthd.model.queues.tree import ROOT, application_of
from berthd.model.replies.plans import SparedPod
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.table import Mask

_DOMAINS_TRIED = 32
_UNSETTLED = "TopologyUnsettled"


class Restraints(Struct, frozen=True):
    """What earlier attempts have taught."""

    barred: Container[Pod] = ()
    """The pods whose eviction was refused, or is likely to be."""
    avoided: Collection[str] = ()
    """Nodes where room was held in vain."""


def not_worth_trying(refusal: Refusal) -> Refusal | None:
    """Given why a pod waits, return why preemption is not even considered."""
    cause = refusal.refusal if isinstance(refusal, GangDoesNotFit) else refusal
    if isinstance(cause, NoFit) and any(nodes.example.condition_reason == _UNSETTLED for nodes in cause.refused):
        return UNSETTLED
    return None if refusal.resolvable_by_preemption else INCURABLE


def own_hold(session: Session, pod: Pod) -> Pod | None:
    return next((held for held in reservations_for(session, pod) if held.reserved_for == pod.uid), None)


def companions(session: Session, pod: Pod) -> list[Pod]:
    """Return the pending pods that share the pod's fate: itself alone, unless its gang is incomplete."""
    gang = gang_of(session, pod)
    return gang.pending(session) if gang and not gang.is_complete(session) else [pod]


def holding(session: Session, pod: Pod) -> RoomIsHeld | None:
    """Return whether the room held for the pod, or for its gang, will be enough once the leaving pods are gone."""
    holders = [(member, held) for member in companions(session, pod) if (held := own_hold(session, member))]
    pods, gang = [member for member, _ in holders], gang_of(session, pod)
    if not holders or (gang and gang.group.members_short(gang.counted(session) + pods) > 0):
        return None
    if quota_refusal(session, pods, victims=()):
        return None
    for member, held in holders:
        refusal = refusal_without(session, member, session.table.rows[held.node], [held])
        if refusal and refusal.condition_reason != _UNSETTLED:
            return None
    node = next((held.node for member, held in holders if member.uid == pod.uid), holders[0][1].node)
    return RoomIsHeld(
        node, sum(1 for other in session.states[session.table.rows[node]].pods.values() if other.frees_room)
    )


def _has_lower_priority(session: Session, priority: int) -> bool:
    def lowest(state: NodeState) -> float:
        return min((pod.shape.priority for pod in state.pods.values()), default=np.inf)

    return bool(session.column(_has_lower_priority, lowest, np.float64).min(initial=np.inf) < priority)


def too_young(session: Session, pod: Pod) -> TooYoung | None:
    queue = queue_of(session, pod)
    if queue and preemption_cause(session, pod) is Cause.QUEUE and session.now < pod.created_at + queue.delay_seconds:
        return TooYoung(queue.delay_seconds, pod.created_at + queue.delay_seconds)
    return None


def _barred(session: Session, pod: Pod) -> Refusal | None:
    tree, cause = session.queues, preemption_cause(session, pod)
    if not session.policy.preemption.enable or (tree and not tree.preempts and cause is Cause.QUEUE):
        return SWITCHED_OFF
    if tree is None and not _has_lower_priority(session, pod.shape.priority):
        return NOBODY_LOWER
    if not pod.shape.may_preempt:
        return NEVER
    refusal = quota_refusal(session, [pod], victims=()) or fit_for(session, pod).blocked
    if refusal and (requires_its_node(pod) or not refusal.resolvable_by_preemption):
        return INCURABLE
    return too_young(session, pod)


def preempt(
    session: Session, pod: Pod, restraints: Restraints, nodes_explained: int = 0
) -> Generator[None, None, PreemptionPlan | Refusal]:
    """Plan a preemption, without changing the session. The plan gives up any room that is held for the pod now."""
    if refusal := _barred(session, pod):
        return refusal
    gang, pending = gang_of(session, pod), companions(session, pod)
    if gang and (refusal := unplaceable(session, gang, pending)):
        return refusal
    first_refusal = None
    for within in islice(domains(session, gang, pending, to_preempt=True), _DOMAINS_TRIED) if gang else [None]:
        attempt = _Attempt(session, pending, restraints, nodes_explained)
        refusal = yield from attempt.run(gang, within)
        if refusal is None:
            return attempt.result()
        first_refusal = first_refusal or refusal
    return first_refusal or INCURABLE


class _Attempt:
    """Finds room for one member after another, each seeing the evictions and reservations of those before."""

    def __init__(self, session: Session, pending: list[Pod], restraints: Restraints, nodes_explained: int) -> None:
        self._session, self._pending = session, pending
        self._restraints, self._nodes_explained = restraints, nodes_explained
        self._given_up = [held for pod in pending if (held := own_hold(session, pod))]
        self._preemptors: list[tuple[Pod, str]] = []
        self._units: list[tuple[Unit, Pod]] = []
        self._spared: dict[str, SparedPod] = {}

    def _fork(self) -> Session:
        fork = self._session.fork()
        for held in self._given_up:
            fork.remove(held)
        return fork

    def run(self, gang: Gang | None, within: Mask | None) -> Generator[None, None, Refusal | None]:
        trial = self._fork()
        if gang is None or gang.is_complete(trial):
            pod = self._pending[0]
            if not quota_refusal(trial, [pod]) and next(fit_for(trial, pod).ranked(within), None) is not None:
                return FITS
            return (yield from self._make_room(trial, pod, within))
        quorum, unplaced = Quorum(gang.group, gang.counted(trial)), []
        for pod in filter(quorum.wants, largest_first(trial, self._pending)):
            with trial.trial():
                placed = place_member(trial, gang.group, pod, within)
            if isinstance(placed, Pod) and not self._settle(trial, pod, placed.node, ()):
                quorum.add(pod)
            else:
                unplaced.append(pod)
            yield
        refusal: Refusal | None = FITS
        for position, pod in enumerate(unplaced):
            if quorum.wants(pod) and (not position or len(unplaced) - position >= quorum.missing):
                refusal = (NEVER if not pod.shape.may_preempt else None) or (
                    yield from self._make_room(trial, pod, within)
                )
                if refusal is None:
                    quorum.add(pod)
        if quorum.missing > 0:
            return refusal or NoVictims()
        if refusal is FITS:
            return FITS
        return (yield from self._spare_what_the_gang_can())

    def _make_room(self, trial: Session, pod: Pod, within: Mask | None) -> Generator[None, None, Refusal | None]:
        if trial.queues and queue_of(trial, pod) is None and not is_system_critical(pod):
            return INCURABLE
        if avoided := [trial.table.rows[node] for node in self._restraints.avoided if node in trial.table.rows]:
            within = trial.table.everywhere() if within is None else within.copy()
            within[avoided] = False
        index = yield from victim_index_of(trial)
        search = Search(trial, victim_policy_for(trial, pod), index, self._restraints.barred)
        verdict = yield from search.run(within)
        if not isinstance(verdict, Choice):
            explains = self._nodes_explained and isinstance(verdict, NoVictims)
            return NoVictims(tuple(search.spared(None, self._nodes_explained))) if explains else verdict
        if self._nodes_explained:
            self._spared |= {each.pod: each for each in search.spared(verdict, self._nodes_explained)}
        return self._settle(trial, pod, trial.table.names[verdict.row], verdict.units)

    def _settle(self, trial: Session, pod: Pod, node: str, units: tuple[Unit, ...]) -> Refusal | None:
        taken = [(unit, pod) for unit in units]
        verdict = grant(trial, self._steps([(pod, node)], taken))
        if isinstance(verdict, Refusal):
            return verdict
        self._preemptors.append((pod, node))
        self._units += taken
        return None

    def _steps(self, preemptors: list[tuple[Pod, str]], units: list[tuple[Unit, Pod]]) -> Transaction:
        session, evictions = self._session, []
        for unit, preemptor in units:
            queue = queue_of(session, preemptor)
            for victim in unit:
                record = Preempted(
                    preemptor.uid, application_of(preemptor), queue.path if queue else ROOT, application_of(victim)
                )
                evictions.append(Evict(victim.key, victim.uid, preemption_cause(session, preemptor), record))
        expires_at = session.now + session.policy.preemption.hold
        return (*evictions, *(Reserve(pod.key, pod.uid, node, expires_at, nominate=True) for pod, node in preemptors))

    def _spare_what_the_gang_can(self) -> Generator[None, None, Refusal | None]:
        """Put back the victims that a later member's victims have made needless."""
        wanted: dict[str, Resources] = {}
        for pod, node in self._preemptors:
            wanted[node] = added(wanted.get(node, {}), pod.shape.requests)
        base = self._fork()
        lacking = {node: shortfall(base.states[base.table.rows[node]], each) for node, each in wanted.items()}
        for position in reversed(range(len(self._units))):
            others = self._units[:position] + self._units[position + 1 :]
            nodes = {pod.node for pod in self._units[position][0]} & lacking.keys()
            left = {node: lacking[node] for node in nodes}
            for pod in (pod for unit, _ in others for pod in unit if pod.node in nodes):
                left[pod.node] = added(left[pod.node], pod.shape.requests, -1)
            if all(amount <= 0 for each in left.values() for amount in each.values()) and not self._refusal_of(others):
                self._units = others
            yield
        return self._refusal_of(self._units)

    def _refusal_of(self, units: list[tuple[Unit, Pod]]) -> Refusal | None:
        trial, change = self._fork(), QueueAmounts()
        preemptors = [pod for pod, _ in self._preemptors]
        change.add_pods(membership(trial), preemptors)
        change.add_pods(membership(trial), (pod for unit, _ in units for pod in unit), -1)
        verdict = victim_policy_for(trial, preemptors[-1]).unentitled(change) or grant(
            trial, self._steps(self._preemptors, units)
        )
        return verdict if isinstance(verdict, Refusal) else None

    def result(self) -> PreemptionPlan:
        victims = tuple((victim, preemptor) for unit, preemptor in self._units for victim in unit)
        shown = {pod.key for pod, _ in (*victims, *self._preemptors)}
        transaction = (*(Release(held.uid) for held in self._given_up), *self._steps(self._preemptors, self._units))
        spared = tuple(each for key, each in self._spared.items() if key not in shown)
        return PreemptionPlan(
            preemption_cause(self._session, self._preemptors[0][0]),
            tuple(self._preemptors),
            victims,
            transaction,
            spared,
        )
