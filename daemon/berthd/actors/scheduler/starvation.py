"""Notices a pod that later ones keep overtaking, and gives one such pod at a time a claim on a node."""

from collections.abc import Generator
from dataclasses import dataclass, field

from berthd.actors.scheduler.queue import SchedulingQueue
from berthd.decide.gangs.members import gang_of
from berthd.decide.placement.cycle import Waiting
from berthd.decide.placement.reservations import Reservation, choose_reservation
from berthd.decide.queues.order import urgency
from berthd.model.kinds import Change
from berthd.model.pod import Pod
from berthd.model.shape import Shape
from berthd.state.session import Session

_LOOK_SECONDS = 1.0
_PODS_TRIED_PER_LOOK = 4
_MAX_DOUBLINGS = 10


@dataclass(slots=True)
class _Wait:
    pod: Pod
    departures: int
    """How many pods had left nodes when it was first refused."""
    claims: int = 0
    rests_until: float = 0.0
    nodes: set[str] = field(default_factory=set)


class Starvation:
    def __init__(self, backlog: SchedulingQueue) -> None:
        self.claim: Reservation | None = None
        self._backlog = backlog
        self._waits: dict[str, _Wait] = {}
        self._overtakers: dict[int, tuple[float, int]] = {}
        """By priority: when the newest pod placed was created, and the count of departures at the last placement."""
        self._has_news = False
        self._claim_ends_at = self._looked_at = 0.0

    def note_waiting(self, session: Session, waiting: Waiting) -> None:
        if waiting.pod.uid not in self._waits and waiting.refusal.resolvable_by_preemption:
            self._waits[waiting.pod.uid] = _Wait(waiting.pod, _departures(session))

    def note_placed(self, session: Session, pods: list[Pod]) -> None:
        if self._waits:
            for pod in pods:
                self._waits.pop(pod.uid, None)
                newest = self._overtakers.get(pod.shape.priority, (pod.created_at, 0))[0]
                self._overtakers[pod.shape.priority] = max(newest, pod.created_at), _departures(session)
            self._has_news = True

    def follow(self, session: Session) -> bool:
        """End a claim that has served or lapsed. Returns whether it is time to `look` for the next."""
        if self.claim:
            wait = self._waits.get(self.claim.pod.uid)
            is_waiting = self.claim.pod.uid in session.snapshot.unplaced and self.claim.node in session.table.rows
            has_held_room = self.claim.pod.uid in session.snapshot.reservations
            if wait and is_waiting and not has_held_room and session.now < self._claim_ends_at:
                return False
            self.claim = None
            self._backlog.requeue_on(Change.POD_LEFT)
        return bool(self._waits) and session.now - self._looked_at >= _LOOK_SECONDS

    def look(self, session: Session) -> Generator[None, None, None]:
        section, snapshot = session.policy.queues, session.snapshot
        self._looked_at = session.now
        if len(self._waits) > 2 * len(snapshot.unplaced):
            self._waits = {uid: wait for uid, wait in self._waits.items() if uid in snapshot.unplaced}
        if not (self._has_news and section.starvation_hold):
            return
        self._has_news, starving = False, []
        for wait in self._waits.values():
            pod = wait.pod
            if session.now >= max(wait.rests_until, pod.created_at + section.starvation_after):
                overtakers = (each for priority, each in self._overtakers.items() if priority <= pod.shape.priority)
                is_overtaken = any(at >= pod.created_at and left > wait.departures for at, left in overtakers)
                if is_overtaken and pod.uid in snapshot.unplaced and pod.uid not in snapshot.reservations:
                    starving.append(wait)
            yield
        starving.sort(key=lambda wait: (wait.claims, urgency(wait.pod)))
        tried: set[Shape] = set()
        for wait in starving:
            pod = snapshot.unplaced[wait.pod.uid]
            hold_seconds = section.starvation_hold * 2 ** min(wait.claims, _MAX_DOUBLINGS)
            gang = gang_of(session, pod)
            if pod.shape not in tried and not (gang and gang.group.binds_together):
                if len(tried) == _PODS_TRIED_PER_LOOK:
                    self._has_news = True
                    return
                tried.add(pod.shape)
                self.claim = yield from choose_reservation(session, pod, wait.nodes)
            wait.departures, wait.rests_until = _departures(session), session.now + hold_seconds
            if self.claim:
                # It rests for as long as it claimed, so that a node that never drains is not lost to the others.
                wait.claims, wait.rests_until = wait.claims + 1, session.now + 2 * hold_seconds
                wait.nodes.add(self.claim.node)
                self._claim_ends_at = session.now + hold_seconds
                return


def _departures(session: Session) -> int:
    return session.snapshot.facts.epochs.get(Change.POD_LEFT, 0)
