"""Gives the first pod or gang that has been blocked for `starvation_after` a reservation, one at a time.

A reservation moves if its nodes go or are taken, or if others will be free sooner. After a lapse, the next one prefers
other nodes.
"""

from collections.abc import Generator, Hashable
from dataclasses import dataclass, field

from berthd.decide.filters.reserved import has_right_of_way
from berthd.decide.gangs.members import gang_of
from berthd.decide.gangs.refusals import GangDoesNotFit
from berthd.decide.placement.cycle import Waiting
from berthd.decide.placement.reservations import Patience, can_come_true, loan_of, plan_reservation
from berthd.decide.queues.order import urgency
from berthd.decide.steps import Release, Transaction
from berthd.model.backoff import backoff
from berthd.model.groups import group_named_by
from berthd.model.kinds import Change
from berthd.model.pod import Pod
from berthd.state.session import Session
from berthd.state.snapshot import LENT_ROOM, LentRoom

Planning = Generator[None, None, Transaction | None]

_PLANS_PER_PASS = 4
_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2.0, 60.0
_IMPROVE_SECONDS = 10.0
"""How often a reservation is planned again, since pods may end before their deadlines."""
_LONGEST_HOLD_FACTOR = 1024


@dataclass(slots=True)
class _Wait:
    pod: Pod
    """For a gang, one of its members."""
    refused_at: float
    departures: int
    """How many pods had left nodes when it was first refused, or when its last reservation lapsed."""
    was_reserved: bool = False
    """An earlier leader had given it the reservation."""
    lapses: int = 0
    rests_until: float = 0.0
    lapsed_nodes: set[str] = field(default_factory=set)
    failures: int = 0
    failed_with: Patience = Patience.DEADLINES
    retry_at: float = 0.0


class Starvation:
    def __init__(self) -> None:
        self._waits: dict[Hashable, _Wait] = {}
        """By gang, or by the uid of a pod that is placed alone."""
        self._overtakers: dict[int, tuple[float, int]] = {}
        """By priority: when the newest pod placed was created, and the count of departures at the last placement."""
        self._holder: _Wait | None = None
        self._patience = Patience.DEADLINES
        self._lent: LentRoom | None = None
        self._improved_at = 0.0
        self._has_recovered = False

    def record_waiting(self, session: Session, waiting: Waiting) -> None:
        pod, refusal = waiting.pod, waiting.refusal
        key = group_named_by(pod) if isinstance(refusal, GangDoesNotFit) else pod.uid
        if not refusal.resolvable_by_preemption:
            self._waits.pop(key, None)
        elif (wait := self._waits.get(key)) is None:
            self._waits[key] = _Wait(pod, session.now, _departures(session))
        elif urgency(pod) < urgency(wait.pod) or wait.pod.uid not in session.snapshot.unplaced:
            wait.pod = pod

    def record_placed(self, session: Session, pods: list[Pod]) -> None:
        for pod in pods if self._waits else ():
            self._waits.pop(pod.uid, None)
            self._waits.pop(group_named_by(pod), None)
            newest = self._overtakers.get(pod.shape.priority, (pod.created_at, 0))[0]
            self._overtakers[pod.shape.priority] = max(newest, pod.created_at), _departures(session)

    def is_urgent(self, session: Session) -> bool:
        """Whether `reconcile` must run before the next placement, which could take the room of the next in line."""
        return not self._has_recovered or (self._holder is not None and session.lent is None)

    def reconcile(self, session: Session) -> Planning:
        """Return the steps that make, replace or end the reservation, if it should change."""
        lent, unplaced, holder = session.lent, session.snapshot.unplaced, self._holder
        if not self._has_recovered:
            yield from self._recover(session)
        if holder and lent is None:
            self._lapse(session, holder, has_expired=self._lent is not None and self._lent.expires_at <= session.now)
        self._lent, starving = lent, []
        for key, wait in list(self._waits.items()):
            if wait.pod.uid not in unplaced:
                del self._waits[key]
            elif self._is_starving(session, wait):
                starving.append(wait)
            yield
        starving.sort(key=lambda wait: (not wait.was_reserved, wait.lapses, urgency(wait.pod)))
        if lent is None:
            return (yield from self._reserve_for_first(session, starving))
        if holder is None or not any(wait is holder for wait in starving):
            self._holder = None
            return (yield from self._reserve_for_first(session, starving)) or (Release(LENT_ROOM),)
        ahead = [wait for wait in starving[:_PLANS_PER_PASS] if has_right_of_way(session, wait.pod, holder.pod)]
        ahead = [wait for wait in ahead if wait is not holder and not has_right_of_way(session, holder.pod, wait.pod)]
        return (yield from self._reserve_for_first(session, ahead)) or (yield from self._review(session, holder, lent))

    def _recover(self, session: Session) -> Generator[None, None, None]:
        self._has_recovered = True
        for pod in session.snapshot.unplaced.values():
            if pod.has_reservation and session.policy.schedules(pod):
                gang = gang_of(session, pod)
                key = group_named_by(pod) if gang and not gang.is_complete(session) else pod.uid
                self._waits[key] = _Wait(pod, session.now, _departures(session), was_reserved=True)
            yield

    def _is_starving(self, session: Session, wait: _Wait) -> bool:
        section = session.policy.queues
        if not section.starvation_hold or wait.pod.uid in session.snapshot.reservations:
            return False
        return session.now >= max(wait.rests_until, wait.pod.created_at + section.starvation_after)

    def _patience_of(self, session: Session, wait: _Wait) -> Patience:
        """Waiting for pods that may never end costs others their room, so it takes more evidence of starvation."""
        pod = wait.pod
        overtakers = (found for priority, found in self._overtakers.items() if priority <= pod.shape.priority)
        if wait.was_reserved or any(at >= pod.created_at and left > wait.departures for at, left in overtakers):
            return Patience.SERVICES
        has_waited = session.now >= wait.refused_at + session.policy.queues.starvation_after
        return Patience.JOBS if has_waited else Patience.DEADLINES

    def _reserve_for_first(self, session: Session, starving: list[_Wait]) -> Planning:
        failed: set[Hashable] = set()
        for wait in starving:
            patience = self._patience_of(session, wait)
            if session.now < wait.retry_at and patience <= wait.failed_with:
                continue
            if (kind := (wait.pod.shape, group_named_by(wait.pod), patience)) not in failed:
                if len(failed) == _PLANS_PER_PASS:
                    break
                if transaction := (yield from self._plan(session, wait, patience)):
                    self._holder, self._patience, self._improved_at, self._lent = wait, patience, session.now, None
                    return transaction
                failed.add(kind)
            wait.failures, wait.failed_with, wait.was_reserved = wait.failures + 1, patience, False
            wait.retry_at = session.now + backoff(wait.failures, _RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
            yield
        return None

    def _review(self, session: Session, holder: _Wait, lent: LentRoom) -> Planning:
        """Move a reservation that cannot come true where it is, or that could start sooner elsewhere."""
        if not can_come_true(session, lent):
            transaction = yield from self._plan(session, holder, self._patience)
            if transaction is None:
                self._holder = None
            return transaction or (Release(LENT_ROOM),)
        if session.now < self._improved_at + _IMPROVE_SECONDS:
            return None
        self._improved_at = session.now
        transaction = yield from self._plan(session, holder, Patience.DEADLINES)
        starts_at = loan_of(transaction).starts_at if transaction else None
        is_sooner = starts_at is not None and (lent.starts_at is None or starts_at < lent.starts_at - 1)
        return transaction if is_sooner else None

    def _plan(self, session: Session, wait: _Wait, patience: Patience) -> Planning:
        pod = session.snapshot.unplaced[wait.pod.uid]
        return plan_reservation(session, pod, patience, _hold_seconds(session, wait), wait.lapsed_nodes)

    def _lapse(self, session: Session, wait: _Wait, has_expired: bool) -> None:
        self._holder = None
        if has_expired and self._lent:
            # It rests for as long as it reserved, so that nodes that never drain are not lost to the others.
            wait.rests_until, wait.departures = session.now + _hold_seconds(session, wait), _departures(session)
            wait.lapses, wait.was_reserved = wait.lapses + 1, False
            wait.lapsed_nodes.update(pod.node for pod in self._lent.placeholders)


def _hold_seconds(session: Session, wait: _Wait) -> float:
    first = session.policy.queues.starvation_hold
    return backoff(wait.lapses + 1, first, first * _LONGEST_HOLD_FACTOR)


def _departures(session: Session) -> int:
    return session.snapshot.facts.epochs.get(Change.POD_LEFT, 0)
