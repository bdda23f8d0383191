"""The preemptor evicts for the pods that the scheduler could not place, and holds the room for them."""

import heapq
import logging
import time
from collections import Counter as Tally
from collections.abc import Generator, Hashable, Iterable
from dataclasses import dataclass, field
from typing import assert_never

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct
from prometheus_client import Counter

from berthd.actors.hub import Hub
from berthd.actors.messages import (
    DECLINED,
    PREEMPTOR,
    WAITING,
    WRITER,
    KubeEvent,
    Outcome,
    StatusPart,
    TermChanged,
    Unschedulable,
    Write,
    about,
    allocation_event,
)
from berthd.actors.pacing import Allowance, DutyCycle
from berthd.actors.preemptor.attempts import Attempts, GaveUp
from berthd.cluster.port import Verb, request
from berthd.decide.placement.cycle import Waiting
from berthd.decide.preemption.catching_up import caught_up
from berthd.decide.preemption.rounds import preemption_round
from berthd.decide.preemption.verdicts import FITS, Declined, NoVictims, PreemptionPlan, RoomIsHeld, TooYoung
from berthd.decide.queues.membership import queue_of
from berthd.decide.queues.order import urgency
from berthd.decide.refusal import Refusal
from berthd.decide.steps import Release
from berthd.model.formats.times import format_micro_time
from berthd.model.pod import PODS, Pod, requires_its_node
from berthd.model.queues.tree import ROOT
from berthd.model.replies.events import Preemption
from berthd.state.session import Session
from berthd.state.store import EMPTY, Store, Version
from berthd.state.views import Memo

log = logging.getLogger(__name__)


_REVIEW_SECONDS = 0.25
_MAX_RECENT = 1000
_CATCH_UP_ROUNDS = 4
_PREEMPTIONS_PER_PLAN = 32
_RECHECK_SECONDS = 1.0
_EVICTION_WAIT_SECONDS = 1.0
_PODS_PER_REVIEW, _EQUIVALENCE_KEYS_PER_REVIEW = 1024, 32
"""Declined pods are considered again a few at a time, so that a new pod never waits behind all of them."""
_REST_PER_WORKING_SECOND, _LONGEST_REST_SECONDS = 80, 5.0
"""Pods that were declined are considered again so seldom that they take one part in this many of the time."""


async def run_preemptor(hub: Hub) -> None:
    async with anyio.create_task_group() as tasks:
        inbox, preemptor = hub.inbox(PREEMPTOR), _Preemptor(hub, tasks)
        async for messages in inbox.batches(_REVIEW_SECONDS):
            for message in messages:
                match message:
                    case Unschedulable(uids):
                        preemptor.enqueue(uids)
                    case TermChanged():
                        preemptor.reset()
                    case _:
                        assert_never(message)
            # The scheduler never waits for room in this inbox, so the periodic review picks up what was dropped.
            if hub.leading and await preemptor.reconcile():
                inbox.wake()


@dataclass(slots=True)
class _Round:
    preemptions: list[PreemptionPlan] = field(default_factory=list)
    abandoned: list[Pod] = field(default_factory=list)
    """Pods that hold room or a nomination, and have no use for it."""


class _Preemptor:
    def __init__(self, hub: Hub, tasks: TaskGroup) -> None:
        self._hub, self._tasks, self._memo = hub, tasks, Memo()
        self._counter = Counter("berthd_preemptions", "Plans to preempt, by result.", ["result"], registry=hub.registry)
        self._recent = 0
        self._publish_declined = hub.own(DECLINED)
        self._publish_status = hub.own_status("preemption")
        self.reset()

    def reset(self) -> None:
        self._attempts, self._allowance = Attempts(), Allowance()
        self._reviews = DutyCycle(_REST_PER_WORKING_SECOND, _LONGEST_REST_SECONDS)
        self._waiting: Version[Waiting] = EMPTY
        self._declined: Store[Refusal] = Store()
        self._due: set[str] = set()
        self._delayed: list[tuple[float, str]] = []
        """A heap of the times at which pods will have waited long enough to preempt, with their uids."""
        self._unreviewed: list[Pod] = []
        """What is left of the present turn through all waiting pods, most urgent last."""
        self._turn_began_at = self._rate_limited_until = self._holders_checked_at = 0.0
        self._publish()

    def enqueue(self, uids: Iterable[str]) -> None:
        self._due.update(uids)

    async def reconcile(self) -> bool:
        """Preempt for the pods that are due. Return whether the plan was full, so that more should follow at once."""
        hub, made = self._hub, _Round()
        if not (self._waiting or hub.read(WAITING)) or time.time() < self._rate_limited_until:
            return False
        session = hub.session(self._memo)
        self._sync(session)
        reviewed = self._next_to_review(session)
        self._due = {
            uid for uid in self._due.union(reviewed) if uid in self._waiting and uid in session.snapshot.unplaced
        }
        if self._due:
            work = self._decide(session, made)
            await hub.pacer.run(self._reviews.round(work) if reviewed else work)
            if reviewed and made.preemptions:
                self._reviews.skip_rest()
            made.preemptions = [await self._catch_up(session, plan) for plan in made.preemptions]
            # Evictions that hang in one namespace go on in the background, so that other pods can still preempt.
            self._tasks.start_soon(self._carry_out, session, made, done := anyio.Event())
            with anyio.move_on_after(_EVICTION_WAIT_SECONDS):
                await done.wait()
        self._publish()
        return len(made.preemptions) >= _PREEMPTIONS_PER_PLAN

    async def _catch_up(self, planned_in: Session, plan: PreemptionPlan) -> PreemptionPlan:
        """Update a gang's plan until the snapshot stands still for one update, or nearly."""
        hub, seen = self._hub, planned_in.snapshot
        for _ in range(_CATCH_UP_ROUNDS if len(plan.preemptors) > 1 else 0):
            if hub.snapshot is seen:
                break
            session = hub.session(self._memo)
            updated = await hub.pacer.run(caught_up(session, seen, plan, self._attempts.refused))
            self._allowance.charge(len(updated.victims) - len(plan.victims), session.now)
            plan, seen = updated, session.snapshot
        return plan

    def _publish(self) -> None:
        self._publish_declined(declined := self._declined.publish())
        self._publish_status(_PreemptionStatus(declined, self._recent))

    def _sync(self, session: Session) -> None:
        """Forget the pods that no longer wait, and enqueue those whose time has come."""
        before, self._waiting, now = self._waiting, self._hub.read(WAITING), session.now
        for uid in self._waiting.changed_since(before):
            if uid not in self._waiting:
                self._declined.put(uid, None)
        self._due.update(self._attempts.sync(session))
        while self._delayed and self._delayed[0][0] <= now:
            self._due.add(heapq.heappop(self._delayed)[1])
        if now - self._holders_checked_at >= _RECHECK_SECONDS:
            self._holders_checked_at = now
            self._due.update(session.snapshot.reservations)

    def _next_to_review(self, session: Session) -> list[str]:
        if self._reviews.rest_seconds:
            return []
        if not self._unreviewed and session.now - self._turn_began_at >= _RECHECK_SECONDS:
            self._turn_began_at = session.now
            self._unreviewed = sorted((waiting.pod for waiting in self._waiting.values()), key=urgency, reverse=True)
            self._attempts.forget_all_but(session.snapshot.facts.pending.values())
        uids, keys = list[str](), set[Hashable]()
        while self._unreviewed and len(uids) < _PODS_PER_REVIEW and len(keys) < _EQUIVALENCE_KEYS_PER_REVIEW:
            pod = self._unreviewed.pop()
            if pod.uid in self._waiting:
                uids.append(pod.uid)
                keys.add(pod.equivalence_key)
        return uids

    def _decide(self, session: Session, made: _Round) -> Generator[None, None, None]:
        section, unplaced, due = session.policy.preemption, session.snapshot.unplaced, []
        for uid in list(self._due):
            due.append(Waiting(unplaced[uid], self._waiting[uid].refusal))
            yield
        for verdict in preemption_round(session, due, lambda pod: self._attempts.restraints_for(pod, section.attempts)):
            yield
            if verdict is None:
                continue
            if isinstance(verdict.outcome, PreemptionPlan):
                if not self._allowance.take(len(verdict.outcome.victims), section.evictions_per_minute, session.now):
                    # Nobody overtakes it, or a large plan would never have its turn.
                    self._rate_limited_until = session.now + _RECHECK_SECONDS
                    self._counter.labels("rate limited").inc()
                    return
                made.preemptions.append(verdict.outcome)
            for pod in verdict.pods:
                self._due.discard(pod.uid)
                if isinstance(verdict.outcome, Refusal):
                    self._decline(session, pod, verdict.outcome, made)
                else:
                    self._declined.put(pod.uid, None)
            if len(made.preemptions) >= _PREEMPTIONS_PER_PLAN:
                return

    def _decline(self, session: Session, pod: Pod, refusal: Refusal, made: _Round) -> None:
        before = self._declined.put(pod.uid, refusal) if pod.uid in self._waiting else refusal
        if isinstance(refusal, TooYoung) and refusal != before:
            heapq.heappush(self._delayed, (refusal.until, pod.uid))
        elif isinstance(refusal, NoVictims) and requires_its_node(pod) and refusal != before:
            note = f"Request {pod.uid} needs one node, and no victims there would make room"
            self._hub.send_event(allocation_event(pod, note))
        elif isinstance(refusal, GaveUp) and refusal != before:
            self._hub.send_event(KubeEvent(about(pod), "PreemptionStopped", str(refusal), "Preempting", warning=True))
        holds_room = pod.nominated_node or pod.uid in session.snapshot.reservations
        if holds_room and not isinstance(refusal, RoomIsHeld) and refusal is not FITS:
            self._attempts.lose(pod.uid)
            made.abandoned.append(pod)

    async def _carry_out(self, session: Session, made: _Round, done: anyio.Event) -> None:
        held = [pod for pod in made.abandoned if pod.uid in session.snapshot.reservations]
        transactions = [preemption.transaction for preemption in made.preemptions]
        transactions += [(Release(pod.uid),) for pod in held]
        outcomes = await self._hub.submit(transactions, until_written=True) if transactions else ()
        for preemption, outcome in zip(made.preemptions, outcomes, strict=False):
            self._record_outcome(session, preemption, outcome)
        for pod in made.abandoned:
            if pod.nominated_node:
                # The version keeps this write from undoing a later nomination.
                metadata = {"resourceVersion": pod.resource_version} if pod.resource_version else {}
                patch = {"metadata": metadata, "status": {"nominatedNodeName": None}}
                call = request(Verb.MERGE_PATCH, PODS, pod.key, patch, "status")
                await self._hub.inbox(WRITER).send(Write("nomination", call))
        done.set()

    def _record_outcome(self, session: Session, preemption: PreemptionPlan, outcome: Outcome) -> None:
        undone = {failure.uid for failure in outcome.failures}
        self._counter.labels("outdated" if outcome.refused else "interrupted" if undone else "done").inc()
        not_evicted = undone.union(outcome.already_gone)
        self._allowance.give_back(len(preemption.victims) if outcome.refused else len(not_evicted))
        if not outcome.ok:
            why = outcome.refused or outcome.failures[0].why
            log.info("preempting for %s needs a new plan: %s", preemption.preemptors[0][0].key, why)
            self._due.update(pod.uid for pod, _ in preemption.preemptors)
        if outcome.refused:
            return
        self._attempts.record(preemption, outcome.failures, time.time())
        evicted: dict[str, list[Pod]] = {}
        for victim, preemptor in preemption.victims:
            if victim.uid not in not_evicted:
                evicted.setdefault(preemptor.uid, []).append(victim)
        for pod, node in preemption.preemptors:
            if pod.uid in evicted:
                self._announce(session, preemption, pod, node, evicted[pod.uid])

    def _announce(self, session: Session, plan: PreemptionPlan, pod: Pod, node: str, victims: list[Pod]) -> None:
        """Send Events that name the pods. The record that each victim got before its eviction has only their uids."""
        hub, queue, keys = self._hub, queue_of(session, pod), tuple(victim.key for victim in victims)
        at, path, reasons = format_micro_time(time.time()), queue.path if queue else ROOT, plan.reasons
        own_reasons = {key: reasons[key] for key in keys}
        entry = Preemption(at, pod.key, pod.uid, node, path, keys, hub.gate.dry_run, plan.cause.value, own_reasons)
        self._recent = min(self._recent + 1, _MAX_RECENT)
        log.info("%s preempts %s for room on %s", pod.key, ", ".join(keys), node)
        note = f"Making room on {node}: {', '.join(keys)}"
        hub.send_event(KubeEvent(about(pod), "Preempting", note, "Preempting", preemption=entry))
        for victim in victims:
            note = f"Evicted for pod {pod.key} on {node}, because {reasons[victim.key]}"
            hub.send_event(KubeEvent(about(victim), "Preempted", note, "Evicting", evicts=True))


class _PreemptionStatus(Struct, frozen=True):
    declined: Version[Refusal]
    recent: int

    def render(self) -> StatusPart:
        notable = [why for why in self.declined.values() if not (isinstance(why, Declined) and why.is_routine)]
        details = {"recent": self.recent, "declined": dict(Tally(why.summary() for why in notable).most_common(20))}
        stopped = sum(1 for why in notable if isinstance(why, GaveUp))
        problem = f"{stopped} pods have stopped preempting: the room that they freed was taken, or never came free"
        return StatusPart(details, (problem,) if stopped else ())
