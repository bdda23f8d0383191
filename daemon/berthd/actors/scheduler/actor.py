"""The scheduler places the pods that are due in one session, and submits the placements as one plan."""

from collections import Counter as Tally
from collections.abc import Generator, Sequence
from typing import assert_never

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct
from prometheus_client import Counter

from berthd.actors.hub import Hub
from berthd.actors.messages import (
    PREEMPTOR,
    SCHEDULER,
    WAITING,
    Barrier,
    Outcome,
    PolicyChanged,
    SnapshotChanged,
    StatusPart,
    TermChanged,
    Unschedulable,
)
from berthd.actors.pacing import working_clock
from berthd.actors.scheduler.conditions import Conditions
from berthd.actors.scheduler.decisions import Decisions
from berthd.actors.scheduler.queue import SchedulingQueue
from berthd.actors.scheduler.queue_waits import QueueWaits
from berthd.actors.scheduler.reservations import Reservations
from berthd.actors.scheduler.slow_lane import SlowLane, SlowRound
from berthd.actors.scheduler.wait_metrics import WaitMetrics
from berthd.decide.gangs.refusals import GangDoesNotFit, TooFewMembers
from berthd.decide.placement.cycle import Deferred, Waiting, schedule_lanes
from berthd.decide.queues.order import Lanes, lanes_of
from berthd.decide.steps import Bind
from berthd.model.pausing import checkpoint
from berthd.state.session import Session
from berthd.state.snapshot import LentRoom
from berthd.state.store import Version
from berthd.state.views import Memo

_TICK_SECONDS = 0.1
_DECISIONS_PER_SESSION, _SECONDS_PER_SESSION = 256, 0.25
"""A more urgent pod that arrives in a burst waits for at most this many others, or about this long."""
_DECISIONS_WHILE_REFUSING = 64


async def run_scheduler(hub: Hub) -> None:
    async with anyio.create_task_group() as tasks:
        scheduler, inbox = _Scheduler(hub, tasks), hub.inbox(SCHEDULER)
        barriers: list[Barrier] = []
        async for messages in inbox.batches(_TICK_SECONDS):
            for message in messages:
                match message:
                    case TermChanged():
                        scheduler.reset()
                    case Barrier():
                        barriers.append(message)
                    case SnapshotChanged() | PolicyChanged():
                        pass  # the queue finds what changed by comparing with its last session
                    case _:
                        assert_never(message)
            if hub.leading and await scheduler.reconcile():
                inbox.wake()  # for the pods that this session did not reach, and those that the allocator refused
                continue
            while barriers:
                hub.answer(barriers.pop().ticket)


class _PendingStatus(Struct, frozen=True):
    waiting: Version[Waiting]
    starving: LentRoom | None
    slow_pods: tuple[str, ...]

    def render(self) -> StatusPart:
        reasons = Tally(waiting.refusal.summary() for waiting in self.waiting.values())
        details: dict[str, object] = {"pods": len(self.waiting), "reasons": dict(reasons.most_common(20))}
        if self.starving:
            first = self.starving.placeholders[0]
            details["starving"] = {"pod": first.key, "node": first.node, "nodes": len(self.starving.nodes)}
        if self.slow_pods:
            details["slowToEvaluate"] = self.slow_pods
        return StatusPart(details)


class _Scheduler:
    def __init__(self, hub: Hub, tasks: TaskGroup) -> None:
        self._hub, self._tasks, self._memo = hub, tasks, Memo()
        self._slow_lane = SlowLane(hub, tasks)
        self._conditions, self._queue_waits = Conditions(hub), QueueWaits(hub)
        self._wait_metrics = WaitMetrics(hub)
        self._publish_waiting, self._publish_status = hub.own(WAITING), hub.own_status("pending")
        self._decisions = Counter(
            "berthd_decisions", "Attempts to place a pod, by result.", ["result"], registry=hub.registry
        )
        self.reset()

    def reset(self) -> None:
        self._slow_lane.stop()
        self._queue, self._slow_lane = SchedulingQueue(), SlowLane(self._hub, self._tasks)
        self._is_mostly_refusing = self._served_latecomers = False
        self._reservations = Reservations(self._hub)
        self._publish()

    async def reconcile(self) -> bool:
        """Run one session. Return whether any pod was due."""
        hub, queue = self._hub, self._queue
        session, slow_rounds = hub.session(self._memo), self._slow_lane.take_finished()
        if await self._reservations.reconcile(session):
            session = hub.session(self._memo)
        await hub.pacer.call(self._sync, session, slow_rounds)
        had_due, made = queue.has_due, Decisions()
        if had_due:
            await hub.pacer.run(self._run_session(session, made), placement=True)
        self._publish()
        if made.transactions:
            outcomes = await hub.submit(made.transactions)
            self._record_outcomes(made, outcomes)
            await hub.pacer.call(self._wait_metrics.record, session, made, outcomes)
        await self._conditions.write_due(hub.read(WAITING), session.now)
        return had_due

    def _sync(self, session: Session, slow_rounds: list[SlowRound]) -> None:
        self._queue.sync(session)
        for finished in slow_rounds:
            self._take_back(session, finished)

    def _run_session(self, session: Session, made: Decisions) -> Generator[None, None, None]:
        # While the head of a long queue is only being refused, newcomers get every other session.
        latecomers = self._queue.latecomers() if self._is_mostly_refusing and not self._served_latecomers else []
        yield from self._decide(session, lanes_of(session, latecomers) if latecomers else self._queue.lanes(), made)
        self._served_latecomers = bool(latecomers)
        if not latecomers:
            self._is_mostly_refusing = len(made.refused) > len(made.placed)
        self._record(session, made)

    def _decide(self, session: Session, lanes: Lanes, made: Decisions) -> Generator[None, None, None]:
        queue, slow_lane = self._queue, self._slow_lane
        missing_members = queue.missing_members()
        # Putting the lanes in order costs something for each, so a session with many of them does more.
        limit = max(_DECISIONS_WHILE_REFUSING if self._is_mostly_refusing else _DECISIONS_PER_SESSION, len(lanes) // 2)
        # Broken gangs' missing members are tried in every session, which must get past them to the pods that are due.
        allowed = limit + len(missing_members)
        began_at = decided_at = working_clock()
        previous: object = None
        for decision in schedule_lanes(session, missing_members, lanes, slow_lane.pause_limit):
            if decision is not None:
                if isinstance(decision, Deferred):
                    queue.defer(decision.pod.uid)
                    slow_lane.add(decision.pod)
                else:
                    made.add(decision)
                # A first refusal is no retry, and may have paid for views that all later pods use.
                if isinstance(decision, Waiting) and queue.is_retry(decision.pod.uid):
                    made.retrying_seconds += working_clock() - decided_at
                # A gang's members share one verdict and count as one, or each session would start on the gang again.
                verdict = decision.refusal if isinstance(decision, Waiting) else decision
                is_gang_verdict = isinstance(verdict, GangDoesNotFit | TooFewMembers)
                if not (verdict is previous and is_gang_verdict):
                    allowed -= 1
                decided_at, previous = working_clock(), verdict
                is_overdue = decided_at - began_at > _SECONDS_PER_SESSION and allowed < limit
                if allowed <= 0 or (is_overdue and not is_gang_verdict):
                    return
            yield

    def _take_back(self, session: Session, finished: SlowRound) -> None:
        """Record what the slow lane has decided about the pods that have not changed since."""
        made, unplaced = finished.decisions, session.snapshot.unplaced
        self._memo.adopt(finished.session.memo)
        self._queue.activate(finished.returned, session)
        made.refused = [
            Waiting(pod, waiting.refusal)
            for waiting in made.refused
            if (pod := unplaced.get(waiting.pod.uid)) and pod.equivalence_key == waiting.pod.equivalence_key
        ]
        self._record(session, made)
        self._record_outcomes(made, finished.outcomes)
        self._wait_metrics.record(finished.session, made, finished.outcomes)
        if made.refused:
            self._queue.requeue_on(session.snapshot.changes_since(finished.session.snapshot))

    def _record(self, session: Session, made: Decisions) -> None:
        started_at = working_clock()
        self._reservations.starvation.record_placed(session, made.placed)
        self._queue_waits.record_placed(made.placed)
        self._queue.activate((pod.uid for pod in made.left_out), session)
        for waiting in made.refused:
            checkpoint()
            self._queue.mark_unschedulable(waiting)
            self._conditions.record(waiting)
            self._reservations.starvation.record_waiting(session, waiting)
            self._queue_waits.record_waiting(waiting, session)
        if made.refused:
            self._queue.retries.charge(made.retrying_seconds + working_clock() - started_at)
        self._decisions.labels("placed").inc(len(made.placed))
        self._decisions.labels("refused").inc(len(made.refused))

    def _record_outcomes(self, made: Decisions, outcomes: Sequence[Outcome]) -> None:
        for transaction, outcome in zip(made.transactions, outcomes, strict=True):
            self._queue.record_outcome([step.uid for step in transaction if isinstance(step, Bind)], outcome.refused)

    def _publish(self) -> None:
        """Publish the waiting pods, and tell the preemptor which of them have a new kind of refusal."""
        before, waiting = self._hub.read(WAITING), self._queue.waiting.publish()
        self._publish_waiting(waiting)
        self._publish_status(_PendingStatus(waiting, self._hub.snapshot.lent, self._slow_lane.examples()))
        changed = ((uid, before.get(uid), waiting.get(uid)) for uid in waiting.changed_since(before))
        uids = tuple(uid for uid, old, new in changed if new and not (old and type(old.refusal) is type(new.refusal)))
        if uids:
            self._hub.inbox(PREEMPTOR).offer(Unschedulable(uids))
