"""Makes one pass over the pending pods, and decides for each whether it is placed or waits."""

import math
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import ClassVar

from msgspec import Struct

from berthd.decide.filters.reserved import is_beneficiary
from berthd.decide.filters.room import Insufficient, extremes
from berthd.decide.fit import NoFit
from berthd.decide.gangs.demand import companions
from berthd.decide.gangs.members import Gang, gang_named, is_missing_member
from berthd.decide.gangs.refusals import NoPodGroup
from berthd.decide.placeholders import reservations_for
from berthd.decide.placement.gang import place_extra, place_gang, reserve_step
from berthd.decide.placement.nominees import outranked_placeholders, passing_nominees
from berthd.decide.placement.pod import place
from berthd.decide.queues.order import Lanes, in_turn, lanes_of
from berthd.decide.queues.quota import quota_refusal
from berthd.decide.refusal import Refusal, SetAside
from berthd.decide.steps import Bind, Release, Reserve, Transaction
from berthd.model.groups import GroupName, group_named_by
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
    other_steps: tuple[Release | Reserve, ...] = ()
    """They end the held room that the pods outrank or do not use, and hold slots for members that do not exist yet."""
    left_out: tuple[Pod, ...] = ()
    """The gang's other pending members, which can now be placed one by one."""

    @property
    def transaction(self) -> Transaction:
        return (*self.other_steps, *(Bind(pod.key, pod.uid, pod.node) for pod in self.pods))


class Waiting(Struct, frozen=True, gc=False):
    pod: Pod
    refusal: Refusal


class Deferred(Struct, frozen=True, gc=False):
    """A pod that is too costly to decide about now. Nothing was done for it or its gang."""

    pod: Pod


PauseLimit = Callable[[Pod], float | None]
"""How often one step of a pod's decision may be paused before it is deferred. None defers it at once."""


def is_still_too_large(session: Session, waiting: Waiting) -> bool:
    """Whether it is quick to prove that another try would place nothing, and tell the preemptor nothing new."""
    refusal = waiting.refusal
    if not isinstance(refusal, NoFit) or reservations_for(session, waiting.pod):
        return False
    if outranked_placeholders(session, waiting.pod):
        return False
    for nodes in refusal.refused:
        if isinstance(short := nodes.example, Insufficient):
            most_free, largest = extremes(session, short.resource)
            if short.wanted > (most_free if refusal.resolvable_by_preemption else largest):
                return True
    return False


def schedule(session: Session, pods: Iterable[Pod]) -> Iterator[Placed | Waiting]:
    """Decide about the pods, given in order of `urgency`, charging the session. The caller may stop early.

    A gang is decided whole, so the other members that it needs get a decision too.
    """
    pods = list(pods)
    missing_members = [pod for pod in pods if is_missing_member(session, pod)]
    decisions = schedule_lanes(session, missing_members, lanes_of(session, pods))
    return (decision for decision in decisions if isinstance(decision, Placed | Waiting))


def schedule_lanes(
    session: Session,
    missing_members: Iterable[Pod],
    lanes: Lanes,
    pause_limit: PauseLimit = lambda pod: math.inf,
) -> Iterator[Placed | Waiting | Deferred | None]:
    """Like `schedule`, for pods already sorted into lanes. None is a chance to pause inside a large gang."""
    return _Pass(session).decide(chain(missing_members, in_turn(session, lanes)), pause_limit)


class _Pass:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._refused: dict[Hashable, Refusal] = {}  # holds only until the next placement
        self._decided: set[str] = set()
        self._undecided: list[Pod] = []
        """The pod whose turn it was, if its gang was placed without it. Other members wait for their own turns."""

    def decide(self, pods: Iterable[Pod], pause_limit: PauseLimit) -> Iterator[Placed | Waiting | Deferred | None]:
        session = self._session
        for pod in self._with_undecided(pods):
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

    def _with_undecided(self, pods: Iterable[Pod]) -> Iterator[Pod]:
        for pod in pods:
            yield pod
            while self._undecided:
                yield self._undecided.pop()

    def _decide(self, pod: Pod) -> Generator[Placed | Waiting | None, None, None]:
        if name := group_named_by(pod):
            yield from self._decide_member(pod, name)
        else:
            yield (yield from self._decide_alone(pod, None))

    def _decide_alone(self, pod: Pod, gang: Gang | None) -> Generator[None, None, Placed | Waiting]:
        session = self._session
        if session.snapshot.bind_failures and (paused := self._paused(pod)):
            return Waiting(pod, paused)
        is_reserved = session.lent is not None and is_beneficiary(session, session.lent, pod)
        known = self._refused.get(pod.equivalence_key) if self._refused else None
        if known and not is_reserved and not reservations_for(session, pod):
            return Waiting(pod, known)
        verdict = self._place(pod, gang)
        taken: tuple[Release, ...] = ()
        if isinstance(verdict, Refusal):

            def again() -> Generator[None, None, Pod | Refusal]:
                yield
                return self._place(pod, gang)

            verdict, taken = (yield from passing_nominees(session, pod, again, lambda it: [it.node])) or (verdict, ())
        if isinstance(verdict, Pod):
            self._record_placement(is_reserved)
            return Placed((verdict,), taken)
        self._refused[pod.equivalence_key] = verdict
        return Waiting(pod, verdict)

    def _record_placement(self, was_reserved: bool) -> None:
        self._refused.clear()
        if was_reserved:
            self._session.lent = None

    def _place(self, pod: Pod, gang: Gang | None) -> Pod | Refusal:
        if gang:
            return place_extra(self._session, gang, pod)
        return quota_refusal(self._session, (pod,)) or place(self._session, pod)

    def _paused(self, pod: Pod) -> BindFailed | None:
        failure = self._session.snapshot.bind_failures.get(pod.uid)
        return BindFailed(failure) if failure and self._session.now < failure.retry_at else None

    def _decide_member(self, pod: Pod, name: GroupName) -> Iterator[Placed | Waiting | None]:
        session = self._session
        if pod.uid in self._decided:
            return
        self._decided.add(pod.uid)
        gang = gang_named(session, name)
        if gang is None:
            yield Waiting(pod, NoPodGroup(name[1], name[0].group))
            return
        pending = companions(session, gang, pod)
        if pending is None:
            yield (yield from self._decide_alone(pod, gang))
            return
        self._decided.update(member.uid for member in pending)
        is_reserved = session.lent is not None and is_beneficiary(session, session.lent, pod)
        attempt = partial(place_gang, session, gang, pending)
        verdict = yield from attempt()
        taken: tuple[Release, ...] = ()
        if isinstance(verdict, Refusal):
            passed = yield from passing_nominees(session, pod, attempt, lambda it: (one.node for one in it.members))
            verdict, taken = passed or (verdict, ())
        if isinstance(verdict, Refusal):
            yield from (Waiting(member, verdict) for member in pending)
            return
        self._record_placement(is_reserved)
        # While a failed bind waits for its retry, the gang's room stays charged so that no later pod takes it.
        if paused := next(filter(None, map(self._paused, verdict.members)), None):
            yield from (Waiting(member, paused) for member in pending)
            return
        placed = {member.uid for member in verdict.members}
        left_out = tuple(member for member in pending if member.uid not in placed)
        self._decided.difference_update(member.uid for member in left_out)
        if pod.uid not in placed:
            self._undecided.append(pod)
        expires_at = session.now + gang.group.slot_seconds
        slots = (reserve_step(gang.group, member, expires_at) for member in verdict.members if member.reserved_for)
        steps: tuple[Release | Reserve, ...] = (*taken, *(Release(held.uid) for held in verdict.released), *slots)
        yield Placed(tuple(member for member in verdict.members if not member.reserved_for), steps, left_out)
