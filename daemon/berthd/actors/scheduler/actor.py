"""The scheduler places the pods that are due in one session, and submits the placements as one plan."""

from collections import Counter as Tally
from collections.abc import Generator
from dataclasses import dataclass, field
from time import perf_counter
from typing import assert_never

from msgspec import Struct
from prometheus_client import Counter

from berthd.actors.hub import Hub
from berthd.actors.messages import (
    PREEMPTOR,
    SCHEDULER,
    WAITING,
    Barrier,
    PolicyChanged,
    SnapshotChanged,
    StatusPart,
    TermChanged,
    Unschedulable,
)
from berthd.actors.scheduler.conditions import Conditions
from berthd.actors.scheduler.queue import SchedulingQueue
from berthd.actors.scheduler.queue_waits import QueueWaits
from berthd.actors.scheduler.starvation import Starvation
from berthd.decide.gangs.refusals import GangDoesNotFit, TooFewMembers
from berthd.decide.placement.cycle import Placed, Waiting, schedule_lanes
from berthd.decide.placement.reservations import Reservation
from berthd.decide.steps import Bind, Transaction
from berthd.model.pod import Pod
from berthd.state.session import Session
from berthd.state.store import Version
from berthd.state.views import Memo

_TICK_SECONDS = 0.1
_DECISIONS_PER_SESSION = 256
"""A more urgent pod that arrives in a burst waits for at most this many others."""


async def run_scheduler(hub: Hub) -> None:
    scheduler, inbox = _Scheduler(hub), hub.inbox(SCHEDULER)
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


@dataclass(slots=True)
class _Decisions:
    transactions: list[Transaction] = field(default_factory=list)
    placed: list[Pod] = field(default_factory=list)
    refused: list[Waiting] = field(default_factory=list)
    retrying_seconds: float = 0.0
    """The time spent on pods that had been refused before, and were refused again."""


class _PendingStatus(Struct, frozen=True):
    waiting: Version[Waiting]
    starving: Reservation | None

    def render(self) -> StatusPart:
        reasons = Tally(waiting.refusal.summary() for waiting in self.waiting.values())
        details: dict[str, object] = {"pods": len(self.waiting), "reasons": dict(reasons.most_common(20))}
        if self.starving:
            details["starving"] = {"pod": self.starving.pod.key, "node": self.starving.node}
        return StatusPart(details)


class _Scheduler:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._memo = hub, Memo()
        self._conditions, self._queue_waits = Conditions(hub), QueueWaits(hub.events)
        self._publish_waiting, self._publish_status = hub.own(WAITING), hub.own_status("pending")
        self._decisions = Counter(
            "berthd_decisions", "Attempts to place a pod, by result.", ["result"], registry=hub.registry
        )
        self.reset()

    def reset(self) -> None:
        self._queue = SchedulingQueue()
        self._starvation = Starvation(self._queue)
        self._publish()

    async def reconcile(self) -> bool:
        """Run one session. Return whether any pod was due."""
        hub, queue, starvation = self._hub, self._queue, self._starvation
        session = hub.session(self._memo)
        if starvation.sync(session):
            await hub.pacer.run(starvation.reconcile(session), placement=True)
        queue.sync(session)
        had_due, made = queue.has_due, _Decisions()
        if had_due:
            await hub.pacer.run(self._decide(session, made), placement=True)
            self._record(session, made)
        self._publish()
        if made.transactions:
            outcomes = await hub.submit(made.transactions)
            for transaction, outcome in zip(made.transactions, outcomes, strict=True):
                queue.record_outcome([step.uid for step in transaction if isinstance(step, Bind)], outcome.refused)
        await self._conditions.write_due(hub.read(WAITING), session.now)
        return had_due

    def _decide(self, session: Session, made: _Decisions) -> Generator[None, None, None]:
        queue = self._queue
        missing_members = queue.missing_members()
        # Broken gangs' missing members are tried in every session, which must get past them to the pods that are due.
        allowed = _DECISIONS_PER_SESSION + len(missing_members)
        started_at, working_seconds = perf_counter(), 0.0
        previous: object = None
        for decision in schedule_lanes(session, missing_members, queue.lanes(), self._starvation.reservation):
            working_seconds += perf_counter() - started_at
            if isinstance(decision, Placed):
                made.transactions.append(tuple(Bind(pod.key, pod.uid, pod.node) for pod in decision.pods))
                made.placed += decision.pods
            elif decision:
                made.refused.append(decision)
                # A first refusal is no retry, and may have paid for views that all later pods use.
                if queue.waiting.get(decision.pod.uid) and queue.is_due(decision.pod.uid):
                    made.retrying_seconds += working_seconds
            if decision:
                # A gang's members share one verdict and count as one, or each session would start on the gang again.
                verdict = decision.refusal if isinstance(decision, Waiting) else decision
                if not (verdict is previous and isinstance(verdict, GangDoesNotFit | TooFewMembers)):
                    allowed -= 1
                working_seconds, previous = 0.0, verdict
            if allowed <= 0:
                return
            yield
            started_at = perf_counter()

    def _record(self, session: Session, made: _Decisions) -> None:
        started_at = perf_counter()
        self._starvation.record_placed(session, made.placed)
        self._queue_waits.record_placed(made.placed)
        for waiting in made.refused:
            self._queue.mark_unschedulable(waiting)
            self._conditions.record(waiting)
            self._starvation.record_waiting(session, waiting)
            self._queue_waits.record_waiting(waiting, session)
        if made.refused:
            self._queue.retries.charge(made.retrying_seconds + perf_counter() - started_at)
        self._decisions.labels("placed").inc(len(made.placed))
        self._decisions.labels("refused").inc(len(made.refused))

    def _publish(self) -> None:
        """Publish the waiting pods, and tell the preemptor which of them have a new kind of refusal."""
        before, waiting = self._hub.read(WAITING), self._queue.waiting.publish()
        self._publish_waiting(waiting)
        self._publish_status(_PendingStatus(waiting, self._starvation.reservation))
        changed = ((uid, before.get(uid), waiting.get(uid)) for uid in waiting.changed_since(before))
        uids = tuple(uid for uid, old, new in changed if new and not (old and type(old.refusal) is type(new.refusal)))
        if uids:
            self._hub.inbox(PREEMPTOR).offer(Unschedulable(uids))
