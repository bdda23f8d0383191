"""The allocator checks each plan again on the newest state. It is the only part of berthd that promises room.

It alone changes the holds, and it publishes the snapshot that shows them before it answers, so no planner is answered
from a state that lacks a grant. Its only blocking send is to the writer, which drains its inbox without waiting
on anything, so the two cannot block each other.
"""

import time
from collections import Counter as Tally
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import assert_never

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup
from msgspec import Struct
from msgspec.structs import replace
from prometheus_client import Counter

from berthd.actors.hub import Hub
from berthd.actors.messages import (
    ALLOCATOR,
    FACTS,
    IN_BURST,
    MAX_WRITES_IN_FLIGHT,
    SNAPSHOT,
    TERM,
    WRITER,
    WRITES_IN_FLIGHT,
    Barrier,
    Binding,
    FactsChanged,
    GateChanged,
    Outcome,
    PlanRequest,
    StatusPart,
    ToAllocator,
    WriteBatch,
    WriteBatches,
    WriteResult,
    WritesDelayed,
)
from berthd.actors.pacing import one_step
from berthd.decide.granting import Granted, grant
from berthd.decide.placement.recovery import standing_reservations
from berthd.decide.refusal import Refusal, SetAside
from berthd.decide.reservation_objects import reservation_steps
from berthd.decide.steps import Bind, Evict, Release, Reserve, Transaction
from berthd.model.assignments import VolumeAssignment, annotations_of
from berthd.model.batch.reservations import RESERVATIONS
from berthd.model.devices.claims import DeviceAssignment
from berthd.state.holds import Holds
from berthd.state.session import Session
from berthd.state.snapshot import HOLD_KINDS, Hold, Snapshot, kind_of_hold
from berthd.state.views import Memo

_EXPIRY_CHECK_SECONDS = 0.25
_BURST_ABOVE_WRITES = 64
_NOT_LEADING = Outcome("this berthd is not the leader")


async def run_allocator(hub: Hub) -> None:
    async with anyio.create_task_group() as tasks:
        allocator = _Allocator(hub, tasks)
        async for messages in hub.inbox(ALLOCATOR).batches(_EXPIRY_CHECK_SECONDS):
            batches, ready = await hub.pacer.call(allocator.handle, messages)
            if batches:
                await hub.inbox(WRITER).send(WriteBatches(tuple(batches)))
                await anyio.lowlevel.checkpoint()  # a bind leaves before its planner does its bookkeeping
            for finished in ready:
                hub.answer(finished.ticket, tuple(finished.outcomes))
            await hub.ease_off()


@dataclass(slots=True)
class _Unanswered:
    ticket: int
    outcomes: list[Outcome]
    unwritten: int = 0


class _HoldsStatus(Struct, frozen=True):
    holds: Mapping[str, Hold]

    def render(self) -> StatusPart:
        kinds = Tally(kind_of_hold(hold) for hold in self.holds.values())
        return StatusPart({f"{kind}s": kinds[kind] for kind in HOLD_KINDS})


class _Allocator:
    def __init__(self, hub: Hub, tasks: TaskGroup) -> None:
        self._hub, self._tasks, self._holds, self._memo = hub, tasks, Holds(), Memo()
        self._publish_snapshot, self._publish_term = hub.own(SNAPSHOT), hub.own(TERM)
        self._publish_in_flight, self._publish_status = hub.own(WRITES_IN_FLIGHT), hub.own_status("holds")
        self._publish_status(_HoldsStatus({}))
        self._term: int | None = None
        self._plans: deque[PlanRequest] = deque()
        self._in_flight: dict[int, tuple[_Unanswered | None, int]] = {}
        """By batch number: who waits for the write, if anybody, and the transaction's place in the plan."""
        self._delayed: set[int] = set()
        """Those of the batches in flight that a slow namespace holds up."""
        self._publish_in_burst = hub.own(IN_BURST)
        self._batch_numbers = count()
        verdicts = Counter("berthd_plan_groups", "Transactions, by verdict.", ["verdict"], registry=hub.registry)
        self._granted, self._refused = verdicts.labels("granted"), verdicts.labels("refused")

    def handle(self, messages: list[ToAllocator]) -> tuple[list[WriteBatch], list[_Unanswered]]:
        """Apply the messages, and grant the waiting plans. Return the granted writes, and the answers that are due."""
        ready: list[_Unanswered] = []
        for message in messages:
            match message:
                case PlanRequest(is_costly=True):
                    self._tasks.start_soon(self._prepare, message)
                case PlanRequest():
                    self._plans.append(message)
                case WriteResult():
                    ready += self._end_write(message)
                case WritesDelayed(numbers):
                    self._delayed.update(numbers)
                case Barrier(ticket):
                    ready.append(_Unanswered(ticket, []))
                case FactsChanged() | GateChanged():
                    pass  # both are read below, as holds and the Lease also end by the clock
                case _:
                    assert_never(message)
        before = self._hub.snapshot
        self._publish()
        self._sync_term()
        self._follow_reservation_objects(before)
        batches: list[WriteBatch] = []
        session = None
        while self._plans and (self._prompt_writes < MAX_WRITES_IN_FLIGHT or not self._hub.leading):
            session = session or self._hub.session(self._memo)
            unanswered = self._decide(session, self._plans.popleft(), batches)
            if not unanswered.unwritten:
                ready.append(unanswered)
        if session:
            self._publish()
        self._publish_in_flight(len(self._in_flight))
        self._publish_in_burst(self._prompt_writes > _BURST_ABOVE_WRITES)
        return batches, ready

    @property
    def _prompt_writes(self) -> int:
        return len(self._in_flight) - len(self._delayed)

    async def _prepare(self, plan: PlanRequest) -> None:
        """Compute the views that a plan needs by granting it on a throwaway session, and then queue it."""
        session = self._hub.session(Memo())
        for transaction in plan.transactions:
            with session.isolated("granting", transaction):
                await self._hub.pacer.run(one_step(grant, session, transaction))
        self._memo.adopt(session.memo)
        await self._hub.inbox(ALLOCATOR).send(replace(plan, is_costly=False))

    def _publish(self) -> None:
        if facts := self._hub.read(FACTS):
            snapshot = self._holds.publish(facts, time.time())
            self._publish_snapshot(snapshot)
            self._publish_status(_HoldsStatus(snapshot.holds))
            self._hub.synced.set()

    def _sync_term(self) -> None:
        """Start or end a term as the gate says. A new term has no holds but those that the API server records."""
        hub = self._hub
        term = hub.gate.term if hub.gate.is_open() and hub.synced.is_set() else None
        if term == self._term:
            return
        self._term = term
        self._holds.release_all()
        self._publish()
        if term is not None:
            session = hub.session(self._memo)
            for transaction in standing_reservations(session):
                self._grant(session, transaction)
            self._publish()
        self._publish_term(term)

    def _follow_reservation_objects(self, before: Snapshot) -> None:
        """Hold what Reservations keep before any plan is granted, so that no stranger takes a departed owner's room."""
        hub = self._hub
        if (
            hub.leading
            and hub.snapshot is not before
            and (hub.snapshot.objects(RESERVATIONS) or before.objects(RESERVATIONS))
        ):
            session = hub.session(self._memo)
            for transaction in reservation_steps(session, since=before):
                self._grant(session, transaction)
            self._publish()

    def _decide(self, session: Session, plan: PlanRequest, batches: list[WriteBatch]) -> _Unanswered:
        if not self._hub.leading:
            return _Unanswered(plan.ticket, [_NOT_LEADING] * len(plan.transactions))
        unanswered = _Unanswered(plan.ticket, [Outcome()] * len(plan.transactions))
        for position, transaction in enumerate(plan.transactions):
            verdict = self._grant(session, transaction)
            if isinstance(verdict, Refusal):
                unanswered.outcomes[position] = Outcome(str(verdict))
                self._refused.inc()
                continue
            self._granted.inc()
            if verdict.already_gone:
                unanswered.outcomes[position] = Outcome(already_gone=verdict.already_gone)
            if batch := self._writes_of(verdict):
                batches.append(batch)
                self._in_flight[batch.number] = (unanswered if plan.until_written else None), position
                if plan.until_written:
                    unanswered.unwritten += 1
        return unanswered

    def _grant(self, session: Session, transaction: Transaction) -> Granted | Refusal:
        with session.isolated("granting", transaction) as isolation:
            verdict = grant(session, transaction)
        if isolation.fault:
            return SetAside(isolation.fault)
        if isinstance(verdict, Granted):
            for step in transaction:
                if isinstance(step, Release):
                    self._holds.release_reservation(step.hold_id)
            for _, hold in verdict.holds:
                self._holds.take(hold)
        return verdict

    def _writes_of(self, granted: Granted) -> WriteBatch | None:
        nominations, evictions, bindings = [], [], []
        for step, hold in granted.holds:
            if isinstance(step, Bind):
                annotations = annotations_of(hold.pod.assignments)
                prebind = tuple(
                    chosen for chosen in hold.pod.assignments if isinstance(chosen, VolumeAssignment | DeviceAssignment)
                )
                bindings.append(Binding(step.pod, step.uid, step.node, annotations, prebind, not step.for_extender))
            elif isinstance(step, Evict):
                evictions.append(step)
            elif isinstance(step, Reserve) and step.nominate:
                nominations.append(step)
        if not (nominations or evictions or bindings):
            return None
        assert self._term is not None
        return WriteBatch(next(self._batch_numbers), self._term, tuple(nominations), tuple(evictions), tuple(bindings))

    def _end_write(self, result: WriteResult) -> list[_Unanswered]:
        if result.term == self._term:
            for failure in result.failures:
                self._holds.fail(failure.uid, failure.why, time.time(), failure.is_denial, failure.keeps_devices)
        self._delayed.discard(result.number)
        unanswered, position = self._in_flight.pop(result.number, (None, 0))
        if unanswered is None:
            return []
        unanswered.outcomes[position] = replace(
            unanswered.outcomes[position], failures=result.failures, unconfirmed=result.unconfirmed
        )
        unanswered.unwritten -= 1
        return [] if unanswered.unwritten else [unanswered]
