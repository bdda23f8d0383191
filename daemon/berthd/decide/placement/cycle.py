"""One pass over pending pods: in which order they are tried, and what becomes of each."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain
from typing import ClassVar

from msgspec import Struct

from berthd.decide.filters.room import Insufficient, extremes
from berthd.decide.fit import NoFit
from berthd.decide.gangs.members import Gang, gang_named, gang_of
from berthd.decide.gangs.refusals import NoPodGroup
from berthd.decide.placeholders import reservations_for
from berthd.decide.placement.gang import place_extra, place_gang
from berthd.decide.placement.pod import place
from berthd.decide.placement.reservations import BehindStarvingPod, Reservation
from berthd.decide.queues.order import Lanes, in_turn, lanes_of
from berthd.decide.queues.quota import quota_refusal
from berthd.decide.refusal import Refusal, SetAside
from berthd.model.groups import POD_GROUP_KINDS, GroupName, group_named_by
from berthd.model.kinds import Change
from berthd.model.pausing import TooCostly, limited
from berthd.model.pod import Pod
from berthd.state.session import Session
from berthd.state.snapshot import BindFailure


class BindFailed(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.TIME
    failure: BindFailure

    @property
    def condition_reason(self) -> str:
        return "SchedulerError"

    def summary(self) -> str:
        return "binding failed, and will be tried again"

    def figures(self) -> str:
        return f"attempt {self.failure.attempts}, to {self.failure.node}: {self.failure.message}"


class Placed(Struct, frozen=True, gc=False):
    """Pods that are to be bound together or not at all, each with its `node`."""

    pods: tuple[Pod, ...]


class Waiting(Struct, frozen=True, gc=False):
    pod: Pod
    refusal: Refusal


class Deferred(Struct, frozen=True, gc=False):
    """A pod that is too costly to decide about now. Nothing was done for it or its gang."""

    pod: Pod


PauseLimit = Callable[[Pod], float | None]
"""How often one step of a pod's decision may be paused before it is deferred. None defers it at once."""


def is_missing_member(session: Session, pod: Pod) -> bool:
    """Whether the pod's gang holds room that is of no use until more members are placed. Such pods go first."""
    name = group_named_by(pod)
    if name is None:
        return False
    broken: dict[GroupName, bool] = session.scratch.setdefault((is_missing_member, session.version), {})
    if name not in broken:
        gang = gang_named(session, name)
        broken[name] = gang is not None and gang.is_broken(session)
    return broken[name]


def is_still_too_large(session: Session, waiting: Waiting) -> bool:
    """A quick proof that another try would place nothing, and would tell the preemptor nothing new."""
    refusal = waiting.refusal
    if not isinstance(refusal, NoFit) or reservations_for(session, waiting.pod):
        return False
    for each in refusal.refused:
        if isinstance(short := each.example, Insufficient):
            most_free, largest = extremes(session, short.resource)
            if short.wanted > (most_free if refusal.resolvable_by_preemption else largest):
                return True
    return False


def schedule(session: Session, pods: Iterable[Pod]) -> Iterator[Placed | Waiting]:
    """Decide about the pods, given in order of `urgency`, charging the session. The caller may stop early.

    A gang is decided whole, so its other pending members get a decision too.
    """
    missing_members = []
    if any(session.snapshot.objects(kind) for kind in POD_GROUP_KINDS):
        pods = list(pods)
        missing_members = [pod for pod in pods if is_missing_member(session, pod)]
    decisions = schedule_lanes(session, missing_members, lanes_of(session, pods))
    return (decision for decision in decisions if isinstance(decision, Placed | Waiting))


def schedule_lanes(
    session: Session,
    missing_members: Iterable[Pod],
    lanes: Lanes,
    claim: Reservation | None = None,
    pause_limit: PauseLimit = lambda pod: math.inf,
) -> Iterator[Placed | Waiting | Deferred | None]:
    """Like `schedule`, for pods already sorted into lanes. None is a chance to pause inside a large gang."""
    return _Pass(session, claim).decide(chain(missing_members, in_turn(session, lanes)), pause_limit)


class _Pass:
    def __init__(self, session: Session, claim: Reservation | None) -> None:
        self._session = session
        self._claim = claim if claim and claim.node in session.table.rows else None
        self._stand_in = claim.placeholder() if claim else None
        self._refused: dict[Hashable, Refusal] = {}  # holds only until the next placement
        self._decided: set[str] = set()

    def decide(self, pods: Iterable[Pod], pause_limit: PauseLimit) -> Iterator[Placed | Waiting | Deferred | None]:
        session = self._session
        for pod in pods:
            if (max_pauses := pause_limit(pod)) is None:
                yield Deferred(pod)
                continue
            mark = session.mark()
            try:
                with session.isolated("placing", pod.key) as isolation:
                    yield from limited(self._decide(pod), max_pauses)
                if isolation.fault:
                    yield Waiting(pod, SetAside(isolation.fault))
            except TooCostly:
                session.undo(mark)
                yield Deferred(pod)

    def _decide(self, pod: Pod) -> Iterator[Placed | Waiting | None]:
        if name := group_named_by(pod):
            yield from self._decide_member(pod, name)
        else:
            yield self._decide_alone(pod, None)

    def _decide_alone(self, pod: Pod, gang: Gang | None) -> Placed | Waiting:
        session = self._session
        if session.snapshot.bind_failures and (paused := self._paused(pod)):
            return Waiting(pod, paused)
        is_claimant = self._claim is not None and self._claim.pod.uid == pod.uid
        known = self._refused.get(pod.equivalence_key) if self._refused else None
        if known and not is_claimant and not reservations_for(session, pod):
            return Waiting(pod, known)
        is_held_back = self._claim is not None and self._heed_claim(pod)
        verdict = self._place(pod, gang)
        if isinstance(verdict, Pod):
            self._refused.clear()
            if is_claimant:
                self._claim = None
            return Placed((verdict,))
        if is_held_back and self._claim and self._stand_in:
            with session.trial():
                session.remove(self._stand_in)
                if isinstance(self._place(pod, gang), Pod):
                    verdict = BehindStarvingPod(self._claim.pod.key, self._claim.node)
        self._refused[pod.equivalence_key] = verdict
        return Waiting(pod, verdict)

    def _place(self, pod: Pod, gang: Gang | None) -> Pod | Refusal:
        if gang:
            return place_extra(self._session, gang, pod)
        return quota_refusal(self._session, (pod,)) or place(self._session, pod)

    def _paused(self, pod: Pod) -> BindFailed | None:
        failure = self._session.snapshot.bind_failures.get(pod.uid)
        return BindFailed(failure) if failure and self._session.now < failure.retry_at else None

    def _heed_claim(self, pod: Pod, passes: bool = False) -> bool:
        """Have the claim in the session if it stops this pod, and out of it if not."""
        if self._claim is None or self._stand_in is None:
            return False
        if passes or not self._claim.stops(self._session, pod):
            self._session.remove(self._stand_in)
            return False
        if not self._session.charged(self._stand_in):
            self._session.add(self._stand_in)
        return True

    def _decide_member(self, pod: Pod, name: GroupName) -> Iterator[Placed | Waiting | None]:
        session = self._session
        if pod.uid in self._decided:
            return
        self._decided.add(pod.uid)
        gang = gang_named(session, name)
        if gang is None:
            yield Waiting(pod, NoPodGroup(name[1], name[0].group))
            return
        if not gang.group.unsupported and gang.is_complete(session):
            yield self._decide_alone(pod, gang)
            return
        pending = gang.pending(session)
        pending = pending if any(each.uid == pod.uid for each in pending) else [*pending, pod]
        self._decided.update(each.uid for each in pending)
        self._heed_claim(pod, passes=bool(gang.placed))
        verdict = yield from place_gang(session, gang, pending)
        self._refused.clear()
        # While a failed bind waits for its retry, the gang's room stays charged so that no later pod takes it.
        refusal = verdict if isinstance(verdict, Refusal) else next(filter(None, map(self._paused, verdict)), None)
        if isinstance(verdict, Refusal) or refusal:
            yield from (Waiting(each, refusal) for each in pending if refusal)
            return
        placed, gang = {each.uid for each in verdict}, gang_of(session, pod)
        extras = [self._decide_alone(each, gang) for each in pending if each.uid not in placed]
        yield Placed(tuple(verdict))
        yield from extras
