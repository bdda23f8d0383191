"""The rescheduler's actor: triggers, the turn of each policy, Movements left by an earlier term, and their pruning."""

import logging
import math
import signal
import threading
import time
from contextlib import suppress
from itertools import count

import anyio
from anyio.abc import TaskGroup

from berthd.actors.hub import Hub, StatusPart, first_few
from berthd.actors.mailbox import Address
from berthd.actors.messages import WRITER, Message, Write
from berthd.actors.rescheduler.execution import Execution
from berthd.actors.rescheduler.mover import Deposed, Mover
from berthd.actors.rescheduler.readings import Readings
from berthd.actors.rescheduler.runs import QUEUED, RUNS, Run
from berthd.cluster.port import Verb, request
from berthd.decide.moves.history import expired
from berthd.decide.placement.recovery import unfinished_movements
from berthd.model.formats.times import format_time
from berthd.model.movement import MOVEMENTS
from berthd.model.policy.rescheduling import MovePolicy
from berthd.state.views import Memo

log = logging.getLogger(__name__)


class Requested(Message, frozen=True):
    policy: str


RESCHEDULER: Address[Requested] = Address("rescheduler", Requested, 64)

_TICK_SECONDS = 0.25
_PRUNE_SECONDS = 60.0


async def run_rescheduler(hub: Hub) -> None:
    async with anyio.create_task_group() as tasks:
        rescheduler = _Rescheduler(hub, tasks)
        hub.status["rescheduling"] = rescheduler.status
        async for requests in hub.follow(RESCHEDULER).batches(_TICK_SECONDS):
            await rescheduler.take(requests)


class _Rescheduler:
    def __init__(self, hub: Hub, tasks: TaskGroup) -> None:
        self._hub, self._tasks = hub, tasks
        self._mover, self._readings = Mover(hub), Readings(hub)
        self._queue: dict[str, str] = {}
        """From policy to trigger. Asking for one that is already waiting changes nothing."""
        self._clocks: dict[str, tuple[MovePolicy, float]] = {}
        """By policy, with the time at which it is next due."""
        self._signals: set[str] = set()
        self._faults: dict[str, str] = {}
        self._numbers = count(1)
        self._is_busy = False
        self._pruned_at = -math.inf

    async def take(self, requests: list[Requested]) -> None:
        hub = self._hub
        self._mover.poke()
        self._readings.follow()
        self._follow_triggers(time.time())
        for each in requests:
            self._queue.setdefault(each.policy, "request")
        if not hub.leading:
            self._queue.clear()
        elif not self._is_busy and (self._queue or self._mover.term != hub.gate.term):
            self._is_busy = True
            self._tasks.start_soon(self._work)
        hub.post(QUEUED, tuple(self._queue))
        if hub.leading and not hub.gate.dry_run and time.monotonic() > self._pruned_at + _PRUNE_SECONDS:
            self._pruned_at = time.monotonic()
            for movement in expired(hub.session(Memo())) if hub.snapshot.objects(MOVEMENTS) else ():
                await hub.inbox(WRITER).send(Write("old Movements", request(Verb.DELETE, MOVEMENTS, movement.name)))

    def _follow_triggers(self, now: float) -> None:
        clocks = {}
        for policy in self._hub.policy.rescheduling.policies:
            known, due_at = self._clocks.get(policy.name, (None, math.inf))
            if known is None or (known.every, known.at) != (policy.every, policy.at):
                due_at = policy.next_run(now)
            elif due_at <= now:
                self._queue.setdefault(policy.name, "clock")
                due_at = policy.next_run(now)
            clocks[policy.name] = policy, due_at
            if policy.signal and policy.signal not in self._signals:
                self._signals.add(policy.signal)
                if threading.current_thread() is threading.main_thread():
                    self._tasks.start_soon(self._listen, signal.Signals[policy.signal])
        self._clocks = clocks

    async def _listen(self, number: signal.Signals) -> None:
        """For good, since the signal would end the process if a reload took its handler away."""
        with anyio.open_signal_receiver(number) as received:
            async for _ in received:
                for policy in self._hub.policy.rescheduling.policies:
                    if policy.signal == number.name:
                        self._queue.setdefault(policy.name, number.name)
                self._hub.inbox(RESCHEDULER).wake()

    async def _work(self) -> None:
        """The only task that plans or moves, so one plan runs at a time."""
        hub = self._hub
        with suppress(Deposed):
            is_new_term, self._mover.term = self._mover.term != hub.gate.term, hub.gate.term
            # Outside a new term, these are Movements whose end could not be written.
            if not hub.gate.dry_run and (found := unfinished_movements(hub.session(Memo()))):
                log.info("resuming %d Movements", len(found))
                await self._mover.resume(found)
                for movement in found if is_new_term else ():
                    self._queue.setdefault(movement.spec.policy, "restart")
            if name := next(iter(self._queue), None):
                trigger = self._queue.pop(name)
                if policy := hub.policy.rescheduling.named(name):
                    execution = Execution(hub, self._mover, policy, next(self._numbers), trigger)
                    hub.post(QUEUED, tuple(self._queue))
                    await execution.run()
                    self._faults[name] = execution.fault
        self._is_busy = False
        hub.inbox(RESCHEDULER).wake()

    def status(self) -> StatusPart:
        runs = {run.policy: run for run in self._hub.read(RUNS)}
        policies = [
            {
                "name": name,
                "strategy": policy.strategy,
                "queued": name in self._queue,
                "nextRunAt": format_time(due_at) if due_at < math.inf else None,
                "lastRun": _brief(runs[name]) if name in runs else None,
            }
            for name, (policy, due_at) in self._clocks.items()
        ]
        faults = (f"rescheduling policy {name}: {fault}" for name in self._clocks if (fault := self._faults.get(name)))
        return StatusPart({"policies": policies} if policies else None, tuple(faults))


def _brief(run: Run) -> dict[str, object]:
    """`/v1/moves` has the whole of it."""
    moves = run.plan.moves if run.plan else []
    return {
        "trigger": run.trigger,
        "state": run.state,
        "message": run.message,
        "startedAt": run.started_at,
        "finishedAt": run.finished_at,
        "summary": run.plan.summary if run.plan else "",
        "moves": first_few([f"{move.pod} from {move.source} to {move.to}" for move in moves], "moves"),
        "results": run.results,
        "waiting": first_few([f"{pod}: {why}" for pod, why in run.waiting.items()], "waiting moves"),
    }
