"""Gangs that each hold part of what the other needs.

Placement never makes such gangs, but a failed bind, a lost node or a deletion can. The most urgent one gets the room
of less urgent ones, which are evicted whole, and only if that completes it.
"""

from collections.abc import Generator

from berthd.decide.eviction.victim_index import protection
from berthd.decide.gangs.members import Gang, gang_named
from berthd.decide.granting import grant
from berthd.decide.placement.gang import place_gang
from berthd.decide.queues.order import urgency
from berthd.decide.refusal import Refusal
from berthd.decide.steps import Displaced, Evict, Reserve, Transaction
from berthd.model.groups import POD_GROUP_KINDS
from berthd.model.pod import Pod
from berthd.state.session import Session


def broken_gangs(session: Session) -> Generator[None, None, list[Gang]]:
    broken = []
    for kind in POD_GROUP_KINDS:
        for group in session.snapshot.objects(kind).values():
            gang = gang_named(session, (kind, group.key)) if group.binds_together else None
            if gang and gang.is_broken(session) and all(map(session.policy.schedules, gang.placed)):
                broken.append(gang)
            yield
    return broken


def break_deadlock(session: Session, stuck: list[Gang]) -> Generator[None, None, Transaction | None]:
    """`stuck` are broken gangs whose missing members do not fit."""
    ranked = sorted(stuck, key=lambda gang: min(map(urgency, gang.placed)))
    for position, winner in enumerate(ranked):
        losers = [gang for gang in ranked[position + 1 :] if not any(map(protection, gang.placed))]
        members = (yield from _placed_without(session, winner, losers)) if losers else None
        if members is None:
            continue
        for loser in list(losers):
            fewer = [gang for gang in losers if gang is not loser]
            if (placed := (yield from _placed_without(session, winner, fewer))) is not None:
                losers, members = fewer, placed
        expires_at = session.now + session.policy.preemption.hold
        group: Transaction = (
            *(Evict(pod.key, pod.uid, _cause(loser, winner)) for loser in losers for pod in loser.placed),
            *(Reserve(pod.key, pod.uid, pod.node, expires_at, nominate=True) for pod in members),
        )
        if losers and not isinstance(grant(session.fork(), group), Refusal):
            return group
    return None


def _placed_without(session: Session, winner: Gang, losers: list[Gang]) -> Generator[None, None, list[Pod] | None]:
    trial = session.fork()
    for loser in losers:
        for pod in loser.placed:
            trial.remove(pod)
    verdict = yield from place_gang(trial, winner, winner.pending(trial))
    return None if isinstance(verdict, Refusal) else verdict


def _cause(loser: Gang, winner: Gang) -> Displaced:
    note = f"Gangs {loser.group.key} and {winner.group.key} were both incomplete, and blocked each other"
    return Displaced("GangDeadlock", note)
