"""Keeps the scheduler's reservations up to date, and records who has one so that the next leader restores it."""

from time import perf_counter

from berthd.actors.hub import Hub
from berthd.actors.messages import WRITER, KubeEvent, Write, about
from berthd.actors.scheduler.starvation import Starvation
from berthd.cluster.port import Verb, request
from berthd.decide.placement.recovery import orphaned_slots
from berthd.decide.placement.reservations import describe
from berthd.model.formats.times import format_time
from berthd.model.pod import PODS, RESERVED_CONDITION, Pod
from berthd.state.session import Session
from berthd.state.snapshot import LentRoom

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 10.0
_PAUSE_PER_WORKING_SECOND = 50


class Reservations:
    def __init__(self, hub: Hub) -> None:
        self._hub, self.starvation = hub, Starvation()
        self._due_at = 0.0
        self._recorded: LentRoom | None = None
        self._marked: list[Pod] | None = None
        """The pods whose condition says that they have the reservation."""

    async def reconcile(self, session: Session) -> bool:
        """Return whether the reservations changed, which outdates the session."""
        if session.now < self._due_at and not self.starvation.is_urgent(session):
            return False
        hub, started_at = self._hub, perf_counter()
        planned = await hub.pacer.run(self.starvation.reconcile(session), placement=True)
        transactions = [*filter(None, (planned, orphaned_slots(session)))]
        pause = (perf_counter() - started_at) * _PAUSE_PER_WORKING_SECOND
        self._due_at = session.now + min(max(pause, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        if transactions:
            await hub.submit(transactions)
        await self._record(session)
        return bool(transactions)

    async def _record(self, session: Session) -> None:
        snapshot = self._hub.snapshot
        if self._marked is None:
            pending = snapshot.unplaced.values()
            self._marked = [pod for pod in pending if pod.has_reservation and session.policy.schedules(pod)]
        elif snapshot.lent is self._recorded:
            return
        lent = self._recorded = snapshot.lent
        holder = snapshot.unplaced.get(lent.placeholders[0].reserved_for) if lent else None
        for pod in self._marked:
            if not (holder and holder.uid == pod.uid) and snapshot.pod(pod.key, pod.uid):
                await self._write(pod, "False", "Ended", "", session.now)
        self._marked = [holder] if holder else []
        if holder and lent:
            self._hub.send_event(KubeEvent(about(holder), "Reserved", describe(lent)))
            await self._write(holder, "True", "Starving", describe(lent), session.now)

    async def _write(self, pod: Pod, status: str, reason: str, message: str, now: float) -> None:
        condition = {"type": RESERVED_CONDITION, "status": status, "reason": reason, "message": message}
        condition["lastTransitionTime"] = format_time(now)
        patch = {"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}}
        call = request(Verb.STRATEGIC_PATCH, PODS, pod.key, patch, "status")
        await self._hub.inbox(WRITER).send(Write("condition", call))
