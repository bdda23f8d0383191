"""Carries out one run of one policy, from planning to its last batch."""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Collection
from typing import Any

import anyio
from msgspec.structs import replace

from berthd.actors.hub import Hub, Publish
from berthd.actors.messages import WAITING
from berthd.actors.rescheduler.mover import Mover
from berthd.decide.moves.batches import next_batch
from berthd.decide.moves.planning import plan
from berthd.decide.moves.values import Goal, PlanInputs
from berthd.decide.steps import Reserve
from berthd.explain.moves import describe, situation_of
from berthd.model.backoff import backoff
from berthd.model.formats.times import format_duration, format_time
from berthd.model.movement import Phase
from berthd.model.policy.rescheduling import MovePolicy
from berthd.model.replies.plans import Run
from berthd.state.session import Session
from berthd.state.views import Memo

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.05
_LONGEST_RETRY_SECONDS = 5.0
_SCHEDULER_SECONDS = 5.0


class Execution:
    def __init__(self, hub: Hub, mover: Mover, policy: MovePolicy, run: Run, publish: Publish[Run]) -> None:
        self._hub, self._mover, self._policy = hub, mover, policy
        self._memo = Memo()
        self._plan_id = f"{policy.name}-{secrets.token_hex(4)}"
        self._run, self._publish = run, publish
        publish(run)
        self._goals: list[Goal] = []
        """With the moves that have yet to start."""
        self._begun: set[str] = set()
        self._results: Counter[Phase] = Counter()
        self.fault = ""
        """What an operator has to put right."""

    async def run(self) -> None:
        try:
            await self._plan()
            if self._hub.gate.dry_run:
                self._end(state="dry run")
            elif why := await self._carry_out():
                self._end(state="stopped", message=why)
            else:
                self._end(state="done")
        except anyio.get_cancelled_exc_class():
            self._end(state="stopped", message="this berthd is no longer the leader")
            raise
        except Exception as error:  # one odd pod or node must not stop placement
            log.exception("rescheduling policy %s failed", self._policy.name)
            self.fault = f"set aside after an internal error: {error!r}"
            self._end(state="stopped", message=self.fault)

    def _show(self, **changes: Any) -> None:
        self._run = replace(self._run, **changes)
        self._publish(self._run)

    def _end(self, **changes: Any) -> None:
        unmade = {
            move.pod.key: changes["message"] for goal in self._goals for move in goal.moves if "message" in changes
        }
        dropped = self._run.dropped | unmade | self._run.waiting
        self._show(finished_at=format_time(time.time()), waiting={}, dropped=dropped, **changes)
        if self._run.state == "stopped":
            log.warning("rescheduling policy %s stopped: %s", self._policy.name, self._run.message)

    def _pin(self) -> tuple[Session, PlanInputs]:
        session = self._hub.session(self._memo)
        waiting, pending = self._hub.read(WAITING).values(), session.snapshot.unplaced.values()
        return session, situation_of(session, waiting, pending, self._plan_id)

    async def _plan(self) -> None:
        hub = self._hub
        with anyio.move_on_after(_SCHEDULER_SECONDS):
            await hub.wait_for_scheduler()  # placement goes first, as it does in `berthd plan`
        session, situation = self._pin()
        made, _ = await hub.pacer.run(plan(session, self._policy, situation))
        described = await hub.pacer.run(describe(session, self._policy, made))
        self._goals = list(made.goals)
        self._show(state="moving", plan=described)
        if made.goals:
            log.info(
                "rescheduling policy %s: %s%s", self._policy.name, "dry run: " * hub.gate.dry_run, described.summary
            )

    async def _carry_out(self) -> str:
        """Make the plan's moves. Return why it stopped early, if it did."""
        hub, progress_at, idle_batches = self._hub, time.monotonic(), 0
        while self._goals:
            if hub.policy.rescheduling.named(self._policy.name) != self._policy:
                return "its policy was changed or removed"
            if await self._make_batch():
                progress_at, idle_batches = time.monotonic(), 0
            elif self._goals and not self.fault:
                if time.monotonic() - progress_at > (patience := hub.policy.rescheduling.patience):
                    return f"no move could start for {format_duration(patience)}"
                idle_batches += 1
                await self._mover.pause(backoff(idle_batches, _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS))
            failed, made = sum(n for phase, n in self._results.items() if phase.is_failure), self._results.total()
            if self.fault or failed > made * self._policy.max_failed_share:
                return self.fault or f"{failed} of {made} moves failed or went astray"
        return ""

    async def _make_batch(self) -> bool:
        """Make the next batch of moves, and return whether there was any."""
        session, situation = self._pin()
        batch = await self._hub.pacer.run(next_batch(session, self._policy, situation, self._goals, self._begun))
        self._forget(batch.dropped)
        self._show(waiting=batch.waiting, dropped=self._run.dropped | batch.dropped)
        if not batch.moves:
            return False
        started = await self._mover.start(self._policy, self._plan_id, batch.moves)
        self.fault = started.fault
        self._begun.update(each.spec.source for each in started.evicted)
        self._forget({each.spec.pod.key for each in (*started.evicted, *started.failed)})
        self._show(waiting=batch.waiting | started.put_off)
        await self._hold_opened_zones({goal.node: goal for goal, _ in batch.moves}.values())
        ended = [*started.failed, *await self._mover.await_end(started.evicted)]
        self._results.update(each.phase for each in ended)
        self._show(results={phase.value: count for phase, count in self._results.items()})
        return bool(ended)

    async def _hold_opened_zones(self, goals: Collection[Goal]) -> None:
        """Hold each opened zone for its pod. The allocator grants that once all the pods in the way are leaving."""
        until = time.time() + self._hub.policy.rescheduling.move_timeout
        helped = [(goal.makes_room_for, goal.node) for goal in goals if goal.makes_room_for]
        if helped:
            await self._hub.submit((Reserve(pod.key, pod.uid, node, until),) for pod, node in helped)

    def _forget(self, pod_keys: Collection[str]) -> None:
        if pod_keys:
            rest = (
                replace(goal, moves=tuple(m for m in goal.moves if m.pod.key not in pod_keys)) for goal in self._goals
            )
            self._goals = [goal for goal in rest if goal.moves]
