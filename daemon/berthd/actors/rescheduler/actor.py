"""The rescheduler runs each policy when it is triggered, resumes an earlier leader's Movements, and prunes old ones."""

import logging
import math
import signal
import threading
import time
from collections.abc import Mapping
from itertools import count
from typing import assert_never

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct

from berthd.actors.hub import Hub
from berthd.actors.messages import (
    QUEUED_RUNS,
    RESCHEDULER,
    RUNS,
    WRITER,
    PolicyChanged,
    RunRequested,
    SnapshotChanged,
    StatusPart,
    TermChanged,
    Write,
    first_few,
)
from berthd.actors.rescheduler.execution import Execution
from berthd.actors.rescheduler.mover import Mover
from berthd.cluster.port import Verb, request
from berthd.decide.moves.history import expired
from berthd.decide.placement.recovery import unfinished_movements
from berthd.model.formats.times import format_time
from berthd.model.movement import MOVEMENTS
from berthd.model.policy.rescheduling import MovePolicy
from berthd.model.replies.plans import Run
from berthd.state.views import Memo

log = logging.getLogger(__name__)


_TICK_SECONDS = 0.25
_PRUNE_SECONDS = 60.0


async def run_rescheduler(hub: Hub) -> None:
    async with anyio.create_task_group() as tasks:
        rescheduler = _Rescheduler(hub, tasks)
        async for messages in hub.inbox(RESCHEDULER).batches(_TICK_SECONDS):
            for message in messages:
                match message:
                    case RunRequested(policy):
                        rescheduler.enqueue(policy, "request")
                    case TermChanged():
                        rescheduler.reset()
                    case SnapshotChanged() | PolicyChanged():
                        pass
                    case _:
                        assert_never(message)
            await rescheduler.reconcile()


class _Rescheduler:
    def __init__(self, hub: Hub, tasks: TaskGroup) -> None:
        self._hub, self._tasks = hub, tasks
        self._mover = Mover(hub)
        self._queue: dict[str, str] = {}
        """From policy to trigger. Asking for one that is already waiting changes nothing."""
        self._clocks: dict[str, tuple[MovePolicy, float]] = {}
        """By policy, with the time at which it is next due."""
        self._signals: set[str] = set()
        self._faults: dict[str, str] = {}
        self._numbers = count(1)
        self._working: anyio.CancelScope | None = None
        self._is_new_term = True
        self._pruned_at = -math.inf
        self._publish_runs, self._publish_queued = hub.own(RUNS), hub.own(QUEUED_RUNS)
        self._publish_status = hub.own_status("rescheduling")

    def enqueue(self, policy: str, trigger: str) -> None:
        self._queue.setdefault(policy, trigger)

    def reset(self) -> None:
        """Stop the run under way. Whoever leads next finds its Movements."""
        self._is_new_term = True
        if self._working:
            self._working.cancel()

    async def reconcile(self) -> None:
        hub = self._hub
        self._mover.wake()
        self._sync_triggers(time.time())
        if not hub.leading:
            self._queue.clear()
        elif not self._working and (self._queue or self._is_new_term):
            self._working = anyio.CancelScope()
            self._tasks.start_soon(self._work, self._working, self._is_new_term)
            self._is_new_term = False
        self._publish()
        if hub.leading and not hub.gate.dry_run and time.monotonic() > self._pruned_at + _PRUNE_SECONDS:
            self._pruned_at = time.monotonic()
            for movement in expired(hub.session(Memo())) if hub.snapshot.objects(MOVEMENTS) else ():
                await hub.inbox(WRITER).send(Write("old Movements", request(Verb.DELETE, MOVEMENTS, movement.name)))

    def _sync_triggers(self, now: float) -> None:
        clocks = {}
        for policy in self._hub.policy.rescheduling.policies:
            known, due_at = self._clocks.get(policy.name, (None, math.inf))
            if known is None or (known.every, known.at) != (policy.every, policy.at):
                due_at = policy.next_run(now)
            elif due_at <= now:
                self.enqueue(policy.name, "clock")
                due_at = policy.next_run(now)
            clocks[policy.name] = policy, due_at
            if policy.signal and policy.signal not in self._signals:
                self._signals.add(policy.signal)
                if threading.current_thread() is threading.main_thread():
                    self._tasks.start_soon(self._listen, signal.Signals[policy.signal])
        self._clocks = clocks

    async def _listen(self, number: signal.Signals) -> None:
        """Listen for good, since the signal would end the process if a reload took its handler away."""
        with anyio.open_signal_receiver(number) as received:
            async for _ in received:
                for policy in self._hub.policy.rescheduling.policies:
                    if policy.signal == number.name:
                        self.enqueue(policy.name, number.name)
                self._hub.inbox(RESCHEDULER).wake()

    async def _work(self, scope: anyio.CancelScope, is_new_term: bool) -> None:
        """Resume unfinished Movements, then run the next policy. One such task runs at a time."""
        hub = self._hub
        with scope:
            # Outside a new term, these are Movements whose end could not be written.
            if not hub.gate.dry_run and (found := unfinished_movements(hub.session(Memo()))):
                log.info("resuming %d Movements", len(found))
                await self._mover.resume(found)
                for movement in found if is_new_term else ():
                    self.enqueue(movement.spec.policy, "restart")
            if name := next(iter(self._queue), None):
                trigger = self._queue.pop(name)
                if policy := hub.policy.rescheduling.named(name):
                    run = Run(next(self._numbers), name, trigger, format_time(time.time()))
                    execution = Execution(hub, self._mover, policy, run, self._publish_run)
                    await execution.run()
                    self._faults[name] = execution.fault
        self._working = None
        self._publish()
        hub.inbox(RESCHEDULER).wake()

    def _publish_run(self, run: Run) -> None:
        section = self._hub.policy.rescheduling
        others = (other for other in self._hub.read(RUNS) if other.policy != run.policy and section.named(other.policy))
        self._publish_runs((*others, run))
        self._publish()

    def _publish(self) -> None:
        self._publish_queued(tuple(self._queue))
        faults = {name: fault for name in self._clocks if (fault := self._faults.get(name))}
        self._publish_status(_ReschedulingStatus(self._clocks, tuple(self._queue), self._hub.read(RUNS), faults))


class _ReschedulingStatus(Struct, frozen=True):
    clocks: Mapping[str, tuple[MovePolicy, float]]
    queued: tuple[str, ...]
    runs: tuple[Run, ...]
    faults: Mapping[str, str]

    def render(self) -> StatusPart:
        runs = {run.policy: run for run in self.runs}
        policies = [
            {
                "name": name,
                "strategy": policy.strategy,
                "queued": name in self.queued,
                "nextRunAt": format_time(due_at) if due_at < math.inf else None,
                "lastRun": _brief(runs[name]) if name in runs else None,
            }
            for name, (policy, due_at) in self.clocks.items()
        ]
        faults = (f"rescheduling policy {name}: {fault}" for name, fault in self.faults.items())
        return StatusPart({"policies": policies} if policies else None, tuple(faults))


def _brief(run: Run) -> dict[str, object]:
    """Summarise a run for the status. `/v1/moves` has the whole of it."""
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
