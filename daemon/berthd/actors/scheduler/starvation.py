"""Notices a pod that later ones keep overtaking, and gives one such pod at a time a reservation on a node."""

from collections.abc import Generator
from dataclasses import dataclass, field

from berthd.actors.scheduler.queue import SchedulingQueue
from berthd.decide.gangs.members import gang_of
from berthd.decide.placement.cycle import Waiting
from berthd.decide.placement.reservations import Reservation, choose_reservation
from berthd.decide.queues.order import urgency
from berthd.model.backoff import backoff
from berthd.model.kinds import Change
from berthd.model.pod import Pod
from berthd.model.shape import Shape
from berthd.state.session import Session

_RECONCILE_SECONDS = 1.0
_PODS_TRIED_PER_PASS = 4
_LONGEST_HOLD_FACTOR = 1024


@dataclass(slots=True)
class _Wait:
    pod: Pod
    departures: int
    """How many pods had left nodes when it was first refused."""
    reservations: int = 0
    rests_until: float = 0.0
    nodes: set[str] = field(default_factory=set)


class Starvation:
    def __init__(self, queue: SchedulingQueue) -> None:
        self.reservation: Reservation | None = None
        self._queue = queue
        self._waits: dict[str, _Wait] = {}
        self._overtakers: dict[int, tuple[float, int]] = {}
        """By priority: when the newest pod placed was created, and the count of departures at the last placement."""
        self._has_news = False
        self._reservation_ends_at = self._reconciled_at = 0.0

    def record_waiting(self, session: Session, waiting: Waiting) -> None:
        if waiting.pod.uid not in self._waits and waiting.refusal.resolvable_by_preemption:
            self._waits[waiting.pod.uid] = _Wait(waiting.pod, _departures(session))

    def record_placed(self, session: Session, pods: list[Pod]) -> None:
        if self._waits:
            for pod in pods:
                self._waits.pop(pod.uid, None)
                newest = self._overtakers.get(pod.shape.priority, (pod.created_at, 0))[0]
                self._overtakers[pod.shape.priority] = max(newest, pod.created_at), _departures(session)
            self._has_news = True

    def sync(self, session: Session) -> bool:
        """End a reservation that has served or lapsed. Return whether it is time to `reconcile`."""
        if self.reservation:
            wait = self._waits.get(self.reservation.pod.uid)
            is_waiting = (
                self.reservation.pod.uid in session.snapshot.unplaced and self.reservation.node in session.table.rows
            )
            has_held_room = self.reservation.pod.uid in session.snapshot.reservations
            if wait and is_waiting and not has_held_room and session.now < self._reservation_ends_at:
                return False
            self.reservation = None
            self._queue.requeue_on(Change.POD_LEFT)
        return bool(self._waits) and session.now - self._reconciled_at >= _RECONCILE_SECONDS

    def reconcile(self, session: Session) -> Generator[None, None, None]:
        section, snapshot = session.policy.queues, session.snapshot
        self._reconciled_at = session.now
        if len(self._waits) > 2 * len(snapshot.unplaced):
            self._waits = {uid: wait for uid, wait in self._waits.items() if uid in snapshot.unplaced}
        if not (self._has_news and section.starvation_hold):
            return
        self._has_news, starving = False, []
        for wait in self._waits.values():
            pod = wait.pod
            if session.now >= max(wait.rests_until, pod.created_at + section.starvation_after):
                overtakers = (
                    overtaker for priority, overtaker in self._overtakers.items() if priority <= pod.shape.priority
                )
                is_overtaken = any(at >= pod.created_at and left > wait.departures for at, left in overtakers)
                if is_overtaken and pod.uid in snapshot.unplaced and pod.uid not in snapshot.reservations:
                    starving.append(wait)
            yield
        starving.sort(key=lambda wait: (wait.reservations, urgency(wait.pod)))
        tried: set[Shape] = set()
        for wait in starving:
            pod = snapshot.unplaced[wait.pod.uid]
            hold_seconds = backoff(
                wait.reservations + 1, section.starvation_hold, section.starvation_hold * _LONGEST_HOLD_FACTOR
            )
            gang = gang_of(session, pod)
            if pod.shape not in tried and not (gang and gang.group.binds_together):
                if len(tried) == _PODS_TRIED_PER_PASS:
                    self._has_news = True
                    return
                tried.add(pod.shape)
                self.reservation = yield from choose_reservation(session, pod, wait.nodes)
            wait.departures, wait.rests_until = _departures(session), session.now + hold_seconds
            if self.reservation:
                # It rests for as long as it reserved, so that a node that never drains is not lost to the others.
                wait.reservations, wait.rests_until = wait.reservations + 1, session.now + 2 * hold_seconds
                wait.nodes.add(self.reservation.node)
                self._reservation_ends_at = session.now + hold_seconds
                return


def _departures(session: Session) -> int:
    return session.snapshot.facts.epochs.get(Change.POD_LEFT, 0)
