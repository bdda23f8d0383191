"""The NUMA allocator actor: the only part of berthd that promises room.

It never waits between reading its holds and publishing the snapshot that shows them, so no planner can be answered
from a state that lacks a grant. Its only blocking send is to the writer, which drains its inbox without waiting
on anything, so the two cannot block each other.
"""

import logging
import time
from collections import deque
from dataclasses import dataclass
from itertools import count
from typing import assert_never

from prometheus_client import Counter

from berthd.actors.hub import Hub, StatusPart
from berthd.actors.messages import (
    ALLOCATOR,
    WRITER,
    WRITES_IN_FLIGHT,
    Barrier,
    Binding,
    Outcome,
    PlanReply,
    PlanRequest,
    WriteBatch,
    WriteBatches,
    WriteResult,
)
from berthd.decide.granting import Granted, grant
from berthd.decide.placement.recovery import standing_reservations
from berthd.decide.refusal import Refusal, SetAside
from berthd.decide.steps import Bind, Evict, Release, Reserve, Transaction
from berthd.state.holds import Holds
from berthd.state.session import Session
from berthd.state.views import Memo

log = logging.getLogger(__name__)

_EXPIRY_CHECK_SECONDS = 0.25
_NOT_LEADING = Outcome("this berthd is not the leader")


async def run_allocator(hub: Hub) -> None:
    allocator = _Allocator(hub)
    hub.status["holds"] = allocator.status
    async for waiting in hub.inbox(ALLOCATOR).batches(_EXPIRY_CHECK_SECONDS):
        if jobs := allocator.take(waiting):
            await hub.inbox(WRITER).send(WriteBatches(tuple(jobs)))
        await hub.ease_off()


@dataclass(slots=True)
class _Unanswered:
    ticket: int
    outcomes: list[Outcome]
    unwritten: int = 0


class _Allocator:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._holds, self._memo = hub, Holds(), Memo()
        self._plans: deque[PlanRequest] = deque()
        self._in_flight: dict[int, tuple[_Unanswered | None, int]] = {}
        """By job number: who waits for the write, if anybody, and the group's place in the plan."""
        self._job_numbers = count()
        self._was_leading = False
        groups = Counter("berthd_plan_groups", "Groups of plans, by verdict.", ["verdict"], registry=hub.registry)
        self._granted, self._refused = groups.labels("granted"), groups.labels("refused")

    def take(self, messages: list[PlanRequest | WriteResult | Barrier]) -> list[WriteBatch]:
        ready: list[_Unanswered] = []
        for message in messages:
            match message:
                case PlanRequest():
                    self._plans.append(message)
                case WriteResult():
                    ready += self._end_job(message)
                case Barrier(ticket):
                    ready.append(_Unanswered(ticket, []))
                case _:
                    assert_never(message)
        self._publish()
        self._follow_gate()
        jobs: list[WriteBatch] = []
        session = None
        while self._plans and (len(self._in_flight) < WRITES_IN_FLIGHT or not self._hub.leading):
            session = session or self._hub.session(self._memo)
            unanswered = self._decide(session, self._plans.popleft(), jobs)
            if not unanswered.unwritten:
                ready.append(unanswered)
        if session:
            self._publish()
        self._hub.writes_in_flight = len(self._in_flight)
        for each in ready:
            self._hub.answer(each.ticket, PlanReply(tuple(each.outcomes)))
        return jobs

    def _publish(self) -> None:
        hub = self._hub
        if hub.facts is None:
            return
        snapshot = self._holds.publish(hub.facts, time.time())
        if snapshot is not hub.snapshot:
            hub.snapshot = snapshot
            hub.synced.set()
            hub.wake_followers()

    def _follow_gate(self) -> None:
        """A new term starts from what the API server has: no holds but those that it records."""
        hub = self._hub
        starts_term = hub.granting_term != hub.gate.term and hub.gate.is_open() and hub.synced.is_set()
        if starts_term or (self._was_leading and not hub.gate.is_open()):
            self._holds.release_all()
            self._publish()
            hub.wake_followers()
        if starts_term:
            hub.granting_term = hub.gate.term
            session = hub.session(self._memo)
            for group in standing_reservations(session):
                self._grant(session, group)
            self._publish()
        self._was_leading = hub.gate.is_open()

    def _decide(self, session: Session, plan: PlanRequest, jobs: list[WriteBatch]) -> _Unanswered:
        if not self._hub.leading:
            return _Unanswered(plan.ticket, [_NOT_LEADING] * len(plan.groups))
        unanswered = _Unanswered(plan.ticket, [Outcome()] * len(plan.groups))
        for position, group in enumerate(plan.groups):
            verdict = self._grant(session, group)
            if isinstance(verdict, Refusal):
                unanswered.outcomes[position] = Outcome(str(verdict))
                self._refused.inc()
                continue
            self._granted.inc()
            if job := self._job(group, verdict):
                jobs.append(job)
                self._in_flight[job.number] = (unanswered if plan.until_written else None), position
                unanswered.unwritten += plan.until_written
        return unanswered

    def _grant(self, session: Session, group: Transaction) -> Granted | Refusal:
        mark = session.mark()
        try:
            verdict = grant(session, group)
        except Exception as error:  # one odd pod must not stop the others
            log.exception("granting %s failed", group)
            session.undo(mark)
            self._memo.clear()
            return SetAside(repr(error))
        if isinstance(verdict, Granted):
            for step in group:
                if isinstance(step, Release):
                    self._holds.release_reservation(step.hold_id)
            for hold in verdict.holds:
                self._holds.take(hold)
        return verdict

    def _job(self, group: Transaction, granted: Granted) -> WriteBatch | None:
        nominations, evictions, bindings = [], [], []
        for step, hold in zip([step for step in group if not isinstance(step, Release)], granted.holds, strict=True):
            if isinstance(step, Bind):
                ours = {key: value for key, value in hold.pod.annotations.items() if key.startswith("berthd.io/")}
                bindings.append(Binding(step.pod, step.uid, step.node, ours, not step.for_extender))
            elif isinstance(step, Evict):
                evictions.append(step)
            elif isinstance(step, Reserve) and step.nominate:
                nominations.append(step)
        if not (nominations or evictions or bindings):
            return None
        return WriteBatch(
            next(self._job_numbers), self._hub.gate.term, tuple(nominations), tuple(evictions), tuple(bindings)
        )

    def _end_job(self, result: WriteResult) -> list[_Unanswered]:
        if result.term == self._hub.granting_term:
            for failure in result.failures:
                self._holds.fail(failure.uid, failure.why, time.time())
        unanswered, position = self._in_flight.pop(result.number, (None, 0))
        if unanswered is None:
            return []
        unanswered.outcomes[position] = Outcome(failures=result.failures, unconfirmed=result.unconfirmed)
        unanswered.unwritten -= 1
        return [] if unanswered.unwritten else [unanswered]

    def status(self) -> StatusPart:
        held = [hold.pod for hold in self._hub.snapshot.holds.values()]
        return StatusPart(
            {
                "binds": sum(pod.binding for pod in held),
                "evictions": sum(pod.evicting for pod in held),
                "reservations": sum(bool(pod.reserved_for) for pod in held),
            }
        )
