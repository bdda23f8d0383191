"""The scheduler actor: places due pods in a session, and submits the placements as one plan."""

from collections import Counter as Tally
from collections.abc import Generator
from dataclasses import dataclass, field
from time import perf_counter

from prometheus_client import Counter

from berthd.actors.hub import Hub, Published, StatusPart
from berthd.actors.mailbox import Address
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
from berthd.state.store import EMPTY, Version
from berthd.state.views import Memo

SCHEDULER: Address[None] = Address("scheduler")
WAITING: Published[Version[Waiting]] = Published(EMPTY)
"""By uid: berthd's pending pods that were tried, with the last refusal of each. Empty on a standby."""

_TICK_SECONDS = 0.1
_DECISIONS_PER_SESSION = 256
"""A more urgent pod that arrives in a burst waits for at most this many others."""


@dataclass(slots=True)
class _Decisions:
    groups: list[Transaction] = field(default_factory=list)
    placed: list[Pod] = field(default_factory=list)
    refused: list[Waiting] = field(default_factory=list)
    refusing_seconds: float = 0.0


async def run_scheduler(hub: Hub) -> None:
    backlog, memo, conditions, queue_waits = SchedulingQueue(), Memo(), Conditions(hub), QueueWaits(hub.events)
    starvation = Starvation(backlog)
    counter = Counter("berthd_decisions", "Attempts to place a pod, by result.", ["result"], registry=hub.registry)
    hub.status["pending"] = lambda: _status(hub, starvation.claim)
    inbox = hub.follow(SCHEDULER, promptly=True)
    async for _ in inbox.batches(_TICK_SECONDS):
        if not hub.leading:
            backlog = SchedulingQueue()
            starvation = Starvation(backlog)
            hub.post(WAITING, EMPTY)
            continue
        session = hub.session(memo)
        if starvation.follow(session):
            await hub.pacer.run(starvation.look(session), placement=True)
        backlog.follow(session)
        decisions = _Decisions()
        if backlog.has_due:
            await hub.pacer.run(_decide(session, backlog, starvation.claim, decisions), placement=True)
            started_at = perf_counter()
            starvation.note_placed(session, decisions.placed)
            queue_waits.note_placed(decisions.placed)
            for waiting in decisions.refused:
                backlog.mark_unschedulable(waiting)
                conditions.note(waiting)
                starvation.note_waiting(session, waiting)
                queue_waits.note_waiting(waiting, session)
            if decisions.refused:
                backlog.note_refusing_time(decisions.refusing_seconds + perf_counter() - started_at)
            counter.labels("placed").inc(len(decisions.placed))
            counter.labels("refused").inc(len(decisions.refused))
            inbox.wake()  # for the pods that this session did not reach, and those that the allocator refuses
        hub.post(WAITING, backlog.waiting.publish())
        if decisions.groups:
            outcomes = await hub.submit(decisions.groups)
            for group, outcome in zip(decisions.groups, outcomes, strict=True):
                backlog.note_outcome([step.uid for step in group if isinstance(step, Bind)], outcome.refused)
        await conditions.write_due(hub.read(WAITING), session.now)


def _decide(
    session: Session, backlog: SchedulingQueue, claim: Reservation | None, made: _Decisions
) -> Generator[None, None, None]:
    missing_members = backlog.missing_members()
    # A session must get past the menders, who are there each time, to the pods that are due.
    allowed = _DECISIONS_PER_SESSION + len(missing_members)
    started_at, working_seconds = perf_counter(), 0.0
    previous: object = None
    for decision in schedule_lanes(session, missing_members, backlog.lanes(), claim):
        working_seconds += perf_counter() - started_at
        if isinstance(decision, Placed):
            made.groups.append(tuple(Bind(pod.key, pod.uid, pod.node) for pod in decision.pods))
            made.placed += decision.pods
        elif decision:
            made.refused.append(decision)
            # A first refusal is no retry, and may have paid for views that all later pods use.
            if backlog.waiting.get(decision.pod.uid) and backlog.is_due(decision.pod.uid):
                made.refusing_seconds += working_seconds
        if decision:
            # A gang's members share one verdict and count as one, or each session would start on the gang again.
            verdict = decision.refusal if isinstance(decision, Waiting) else decision
            allowed -= not (verdict is previous and isinstance(verdict, GangDoesNotFit | TooFewMembers))
            working_seconds, previous = 0.0, verdict
        if allowed <= 0:
            return
        yield
        started_at = perf_counter()


def _status(hub: Hub, claim: Reservation | None) -> StatusPart:
    waiting = hub.read(WAITING)
    reasons = Tally(each.refusal.summary() for each in waiting.values())
    details: dict[str, object] = {"pods": len(waiting), "reasons": dict(reasons.most_common(20))}
    if claim:
        details["starving"] = {"pod": claim.pod.key, "node": claim.node}
    return StatusPart(details)
