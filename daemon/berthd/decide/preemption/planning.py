"""Plans the evictions and reservations that make room for a pending pod, or for all that its gang needs."""

from collections.abc import Collection, Container, Generator, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from berthd.decide.eviction.protections import preemption_cause
from berthd.decide.eviction.victim_index import victim_index_of
from berthd.decide.fit import NoFit, fit_for
from berthd.decide.gangs.demand import Demand, companions, demands_for, has_topology, held_slots
from berthd.decide.gangs.members import Gang, gang_of
from berthd.decide.gangs.refusals import GangDoesNotFit
from berthd.decide.granting import grant
from berthd.decide.placeholders import reservations_for
from berthd.decide.placement.gang import give_up_held_room, member_domains, reserve_step
from berthd.decide.placement.nominees import outranked_placeholders
from berthd.decide.placement.space import Space
from berthd.decide.preemption.gang import victims_for_gang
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
from berthd.decide.queues.membership import queue_of
from berthd.decide.queues.quota import quota_refusal
from berthd.decide.refusal import Refusal
from berthd.decide.steps import Cause, Evict, Preempted, Release, Transaction
from berthd.model.groups import PodGroup
from berthd.model.pausing import checkpoint
from berthd.model.pod import Pod, is_system_critical, requires_its_node
from berthd.model.queues.tree import ROOT, application_of
from berthd.model.replies.plans import SparedPod
from berthd.state.node_state import NodeState
from berthd.state.session import Session


class Restraints(Struct, frozen=True):
    """What earlier attempts have taught."""

    barred: Container[Pod] = ()
    """The pods whose eviction was refused, or is likely to be."""
    avoided: Collection[str] = ()
    """Nodes where room was held in vain."""


def not_worth_trying(refusal: Refusal) -> Refusal | None:
    """Given why a pod waits, return why preemption is not even considered."""
    cause = refusal.refusal if isinstance(refusal, GangDoesNotFit) else refusal
    if isinstance(cause, NoFit) and any(nodes.example.is_transient for nodes in cause.refused):
        return UNSETTLED
    return None if refusal.resolvable_by_preemption else INCURABLE


def own_hold(session: Session, pod: Pod) -> Pod | None:
    return next((held for held in reservations_for(session, pod) if held.reserved_for == pod.uid), None)


def sharing_its_fate(session: Session, pod: Pod) -> list[Pod]:
    """Return the pending pods that preempt together with the pod: itself alone, unless its gang is incomplete."""
    gang = gang_of(session, pod)
    return (companions(session, gang, pod) if gang else None) or [pod]


def holding(session: Session, pod: Pod) -> RoomIsHeld | None:
    """Return whether the room held for the pod, or for its gang, will be enough once the leaving pods are gone."""
    holders = [(member, held) for member in sharing_its_fate(session, pod) if (held := own_hold(session, member))]
    pods, gang = [member for member, _ in holders], gang_of(session, pod)
    if not holders:
        return None
    if gang and gang.group.members_short([*gang.counted(session), *pods, *held_slots(session, gang.group)]) > 0:
        return None
    if quota_refusal(session, pods, victims=()):
        return None
    for member, held in holders:
        checkpoint()
        refusal = refusal_without(session, member, session.table.rows[held.node], [held])
        if refusal and not refusal.is_transient:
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
    if session.queues and queue_of(session, pod) is None and not is_system_critical(pod):
        return INCURABLE
    gang = gang_of(session, pod)
    if gang and (pending := companions(session, gang, pod)):
        demands = demands_for(session, gang, pending)
        if isinstance(demands, Refusal):
            return demands
        return (yield from _preempt_for_gang(session, gang, demands[-1], restraints, nodes_explained))
    return (yield from _preempt_for_pod(session, gang, pod, restraints, nodes_explained))


def _preempt_for_pod(
    session: Session, gang: Gang | None, pod: Pod, restraints: Restraints, nodes_explained: int
) -> Generator[None, None, PreemptionPlan | Refusal]:
    trial, given_up = session.fork(), list(filter(None, [own_hold(session, pod)]))
    outranked = outranked_placeholders(session, pod)
    for held in given_up + outranked:
        trial.remove(held)
    within = member_domains(trial, gang, pod) if gang and has_topology(gang, pod) else None
    if not quota_refusal(trial, [pod]) and next(fit_for(trial, pod).ranked(within), None) is not None:
        return FITS
    if restraints.avoided:
        within = ~trial.table.named(restraints.avoided) & (trial.table.all_rows if within is None else within)
    search = Search(trial, victim_policy_for(trial, pod), (yield from victim_index_of(trial)), restraints.barred)
    verdict = yield from search.run(within)
    if not isinstance(verdict, Choice):
        explains = nodes_explained and isinstance(verdict, NoVictims)
        return NoVictims(tuple(search.spared((), (), nodes_explained))) if explains else verdict
    spared = search.spared([verdict.row], verdict.units, nodes_explained) if nodes_explained else []
    placed = replace(pod, node=trial.table.names[verdict.row])
    given_up += _in_the_way(outranked, [placed])
    return _checked_plan(session, PodGroup(pod.key), [placed], verdict.units, given_up, spared)


def _preempt_for_gang(
    session: Session, gang: Gang, demand: Demand, restraints: Restraints, nodes_explained: int
) -> Generator[None, None, PreemptionPlan | Refusal]:
    base = session.fork()
    given_up = list(give_up_held_room(Space(base), demand.flattened().pods).values())
    outranked = outranked_placeholders(session, min(demand.flattened().pods, key=lambda pod: pod.shape.priority))
    for held in outranked:
        base.remove(held)
    found = yield from victims_for_gang(base, gang, demand, restraints.barred, restraints.avoided, nodes_explained)
    if isinstance(found, Refusal):
        return found
    given_up += _in_the_way(outranked, found.members)
    if not found.units and not quota_refusal(base, found.members):
        space = Space(base)
        if all(space.put(replace(pod, node="", binding=False), base.table.rows[pod.node]) for pod in found.members):
            return FITS
    plan = _checked_plan(session, gang.group, found.members, found.units, given_up, found.spared)
    if isinstance(plan, Refusal) and len(found.all_units) > len(found.units):
        return _checked_plan(session, gang.group, found.members, found.all_units, given_up, found.spared)
    return plan


def _in_the_way(placeholders: list[Pod], members: list[Pod]) -> list[Pod]:
    nodes = {member.node for member in members}
    return [held for held in placeholders if held.node in nodes]


def _checked_plan(
    session: Session,
    group: PodGroup,
    members: list[Pod],
    units: Sequence[Unit],
    given_up: list[Pod],
    spared: list[SparedPod],
) -> PreemptionPlan | Refusal:
    """Return the plan that evicts the units for the members, each of which has its node, if it would be granted."""
    unplaced = session.snapshot.unplaced
    preemptors = [(unplaced.get(pod.uid) or pod, pod.node) for pod in members if not pod.reserved_for]
    on_node = {node: pod for pod, node in reversed(preemptors)}
    victims = [(victim, on_node.get(victim.node, preemptors[0][0])) for unit in units for victim in unit]
    cause, expires_at = preemption_cause(session, preemptors[0][0]), session.now + session.policy.preemption.hold
    transaction: Transaction = (
        *(Release(held.uid) for held in given_up),
        *(eviction_step(session, cause, victim, preemptor) for victim, preemptor in victims),
        *(reserve_step(group, member, expires_at, nominate=True) for member in members),
    )
    if isinstance(verdict := grant(session.fork(), transaction), Refusal):
        return verdict
    gone = {victim.key for victim, _ in victims}
    staying = tuple(entry for entry in spared if entry.pod not in gone)
    return PreemptionPlan(cause, tuple(preemptors), tuple(victims), transaction, staying)


def eviction_step(session: Session, cause: Cause, victim: Pod, preemptor: Pod) -> Evict:
    queue = queue_of(session, preemptor)
    record = Preempted(preemptor.uid, application_of(preemptor), queue.path if queue else ROOT, application_of(victim))
    return Evict(victim.key, victim.uid, cause, record)
