"""Ends a deadlock between broken gangs, each of which holds part of the room that another needs.

Placement never makes such gangs, but a failed bind, a lost node or a deletion can. The more urgent gang gets the room
of less urgent ones, which are evicted whole, and only if that completes it. This is a preemption like any other, so
the table of protections and `evictions_per_minute` apply.
"""

from collections.abc import Container, Generator

from berthd.decide.eviction.protections import Eviction, eviction_refusal
from berthd.decide.gangs.members import Gang, broken_gangs, gang_of
from berthd.decide.gangs.refusals import GangDoesNotFit
from berthd.decide.granting import grant
from berthd.decide.placement.gang import place_gang
from berthd.decide.preemption.verdicts import PreemptionPlan
from berthd.decide.refusal import Refusal
from berthd.decide.steps import Cause, Evict, Reserve, Transaction
from berthd.model.pod import Pod
from berthd.state.session import Session


def break_deadlock(session: Session, pod: Pod, barred: Container[Pod]) -> Generator[None, None, PreemptionPlan | None]:
    """Plan to complete the pod's gang by evicting less urgent gangs that are stuck too. The session is not changed.

    `barred` has the pods that must not be evicted.
    """
    winner, tree = gang_of(session, pod), session.queues
    if winner is None or not session.policy.preemption.enable or (tree and not tree.preempts):
        return None
    if not winner.is_broken(session) or not all(member.shape.may_preempt for member in winner.pending(session)):
        return None
    if not (yield from _is_stuck(session, winner)):
        return None
    losers: list[Gang] = []
    for gang in sorted((yield from broken_gangs(session)), key=_urgency_of):
        if _urgency_of(gang) <= _urgency_of(winner) or any(member in barred for member in gang.placed):
            continue
        if _may_evict(session, winner, [*losers, gang]) and (yield from _is_stuck(session, gang)):
            losers.append(gang)
    members = (yield from _placed_without(session, winner, losers)) if losers else None
    if not isinstance(members, list):
        return None
    for loser in list(losers):
        fewer = [gang for gang in losers if gang is not loser]
        if isinstance(placed := (yield from _placed_without(session, winner, fewer)), list):
            losers, members = fewer, placed
    plan = _plan(session, winner, members, losers)
    return None if isinstance(grant(session.fork(), plan.transaction), Refusal) else plan


def _urgency_of(gang: Gang) -> tuple[int, float, str]:
    return min((-pod.shape.priority, pod.created_at, pod.key) for pod in gang.placed)


def _is_stuck(session: Session, gang: Gang) -> Generator[None, None, bool]:
    """Return whether the gang's missing members do not fit, and none has come or started for `gang_deadlock_after`."""
    pending = gang.pending(session)
    changed_at = max(member.started_at or member.created_at for member in (*gang.placed, *pending))
    if session.now - changed_at < session.policy.queues.gang_deadlock_after:
        return False
    if any(member.uid in session.snapshot.reservations for member in pending):
        return False
    return isinstance((yield from _placed_without(session, gang, [])), GangDoesNotFit)


def _may_evict(session: Session, winner: Gang, losers: list[Gang]) -> bool:
    victims = [member for loser in losers for member in loser.placed]
    # The winner's nodes are not known yet, so guarantees are judged as if it went to any of the victims'.
    preemptors = [(member, victims[-1].node) for member in winner.pending(session)]
    return eviction_refusal(session, Eviction(Cause.GANG_DEADLOCK, victims, preemptors)) is None


def _placed_without(session: Session, gang: Gang, losers: list[Gang]) -> Generator[None, None, list[Pod] | Refusal]:
    trial = session.fork()
    for loser in losers:
        for pod in loser.placed:
            trial.remove(pod)
    verdict = yield from place_gang(trial, gang, gang.pending(trial))
    return verdict if isinstance(verdict, Refusal) else verdict.members


def _plan(session: Session, winner: Gang, placed: list[Pod], losers: list[Gang]) -> PreemptionPlan:
    preemptors = [(session.snapshot.unplaced[member.uid], member.node) for member in placed]
    on_node = {node: member for member, node in preemptors}
    victims, evictions = [], []
    for loser in losers:
        note = f"Gangs {loser.group.key} and {winner.group.key} were both incomplete, and blocked each other"
        victims += [(victim, on_node.get(victim.node, preemptors[0][0])) for victim in loser.placed]
        evictions += [Evict(victim.key, victim.uid, Cause.GANG_DEADLOCK, note) for victim in loser.placed]
    expires_at = session.now + session.policy.preemption.hold
    reserves = [Reserve(member.key, member.uid, node, expires_at, nominate=True) for member, node in preemptors]
    transaction: Transaction = (*evictions, *reserves)
    return PreemptionPlan(Cause.GANG_DEADLOCK, tuple(preemptors), tuple(victims), transaction, ())
