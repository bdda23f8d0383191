"""Ends deadlocks between broken gangs, once they have lasted for `gang_deadlock_after`."""

from collections.abc import Generator

from berthd.actors.hub import Hub
from berthd.actors.pacing import DutyCycle
from berthd.decide.gangs.refusals import GangDoesNotFit
from berthd.decide.placement.cycle import Waiting
from berthd.decide.preemption.deadlock import break_deadlock, broken_gangs
from berthd.decide.steps import Transaction
from berthd.model.groups import GroupName
from berthd.state.session import Session
from berthd.state.store import Version
from berthd.state.views import Memo

_REST_PER_WORKING_SECOND = 20
_SHORTEST_REST_SECONDS, _LONGEST_REST_SECONDS = 1.0, 5.0


class DeadlockBreaker:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._memo = hub, Memo()
        self._checks = DutyCycle(_REST_PER_WORKING_SECOND, _LONGEST_REST_SECONDS, _SHORTEST_REST_SECONDS)
        self._broken_since: dict[GroupName, float] = {}

    async def reconcile(self, waiting: Version[Waiting]) -> None:
        hub = self._hub
        if not (waiting and hub.policy.preemption.enable):
            self._broken_since.clear()
        elif not self._checks.rest_seconds:
            search = self._checks.round(self._find_deadlock(hub.session(self._memo), waiting))
            if transaction := await hub.pacer.run(search):
                self._broken_since.clear()
                await hub.submit([transaction], until_written=True)

    def _find_deadlock(self, session: Session, waiting: Version[Waiting]) -> Generator[None, None, Transaction | None]:
        broken = yield from broken_gangs(session)
        self._broken_since = {gang.name: self._broken_since.get(gang.name, session.now) for gang in broken}
        stuck = []
        for gang in broken:
            pending = gang.pending(session)
            refusals = (known.refusal for pod in pending if (known := waiting.get(pod.uid)))
            has_no_room = any(isinstance(refusal, GangDoesNotFit) for refusal in refusals)
            has_held_room = any(pod.uid in session.snapshot.reservations for pod in pending)
            has_lasted = session.now - self._broken_since[gang.name] >= session.policy.queues.gang_deadlock_after
            if has_no_room and has_lasted and not has_held_room:
                stuck.append(gang)
        return (yield from break_deadlock(session, stuck))
