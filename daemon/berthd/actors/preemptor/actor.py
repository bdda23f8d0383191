"""The preemptor actor: evicts for the pods that the scheduler could not place, and holds the room for them."""

import heapq
import logging
import time
from collections import Counter as Tally
from collections import deque
from collections.abc import Generator, Hashable
from dataclasses import dataclass, field

from msgspec import Struct
from prometheus_client import Counter

from berthd.actors.hub import Hub, Published, StatusPart
from berthd.actors.mailbox import Address
from berthd.actors.messages import WRITER, Outcome, Write
from berthd.actors.notices import KubeEvent, about
from berthd.actors.pacing import Allowance, Stopwatch
from berthd.actors.preemptor.attempts import Attempts, GaveUp
from berthd.actors.scheduler.actor import WAITING
from berthd.cluster.port import Verb, request
from berthd.decide.placement.cycle import Waiting
from berthd.decide.preemption.rounds import preemption_round
from berthd.decide.preemption.verdicts import FITS, Declined, NoVictims, PreemptionPlan, RoomIsHeld, TooYoung
from berthd.decide.queues.membership import queue_of
from berthd.decide.queues.order import urgency
from berthd.decide.refusal import Refusal
from berthd.decide.steps import Release, Transaction
from berthd.model.pod import PODS, Pod, requires_its_node
from berthd.model.queues.tree import ROOT, application_of
from berthd.state.session import Session
from berthd.state.store import EMPTY, Store, Version
from berthd.state.views import Memo

log = logging.getLogger(__name__)


class PreemptionRecord(Struct, frozen=True, rename="camel"):
    at: float
    pod: str
    uid: str
    queue: str
    application: str
    node: str
    victims: tuple[str, ...]
    dry_run: bool


PREEMPTOR: Address[None] = Address("preemptor")
PREEMPTIONS: Published[tuple[PreemptionRecord, ...]] = Published(())
"""The latest, oldest first."""
DECLINED: Published[Version[Refusal]] = Published(EMPTY)
"""By uid: why a waiting pod preempted nobody when it was last considered."""

_TICK_SECONDS = 0.1
_RECORDS_KEPT = 1000
_PREEMPTIONS_PER_PLAN = 32
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 5.0
_PODS_PER_REVIEW, _LIKENESSES_PER_REVIEW = 512, 16
"""Declined pods are considered again a few at a time, so that a new pod never waits behind all of them."""
_PAUSE_PER_WORKING_SECOND = 80
"""Pods that were declined are considered again so seldom that they take one part in this many of the time."""


async def run_preemptor(hub: Hub) -> None:
    counter = Counter("berthd_preemptions", "Plans to preempt, by result.", ["result"], registry=hub.registry)
    records: deque[PreemptionRecord] = deque(maxlen=_RECORDS_KEPT)
    preemptor = _Preemptor(hub, counter, records)
    hub.status["preemption"] = lambda: _status(hub)
    async for _ in hub.inbox(PREEMPTOR).batches(_TICK_SECONDS):
        if preemptor.term != hub.gate.term or not hub.leading:
            preemptor = _Preemptor(hub, counter, records)
            hub.post(DECLINED, EMPTY)
        if hub.leading:
            await preemptor.look()


@dataclass(slots=True)
class _Round:
    preemptions: list[PreemptionPlan] = field(default_factory=list)
    abandoned: list[Pod] = field(default_factory=list)
    """Pods that hold room or a nomination, and have no use for it."""


class _Preemptor:
    def __init__(self, hub: Hub, counter: Counter, records: deque[PreemptionRecord]) -> None:
        self.term = hub.gate.term
        self._hub, self._counter, self._records = hub, counter, records
        self._memo, self._attempts, self._allowance = Memo(), Attempts(), Allowance()
        self._waiting: Version[Waiting] = EMPTY
        self._declined: Store[Refusal] = Store()
        self._due: set[str] = set()
        self._coming_of_age: list[tuple[float, str]] = []
        self._unreviewed: list[Pod] = []
        """What is left of the present turn through all waiting pods, most urgent last."""
        self._turn_began_at = self._review_at = self._rests_until = self._holders_checked_at = 0.0

    async def look(self) -> None:
        hub = self._hub
        if not (self._waiting or hub.read(WAITING)) or time.time() < self._rests_until:
            return
        session = hub.session(self._memo)
        self._follow(session)
        unplaced, reviewed = session.snapshot.unplaced, self._next_to_review(session)
        self._due.update(reviewed)
        self._due = {uid for uid in self._due if uid in self._waiting and uid in unplaced}
        if self._due:
            made, stopwatch = _Round(), Stopwatch()
            await hub.pacer.run(stopwatch.timing(self._decide(session, made)))
            if reviewed and not made.preemptions:
                self._review_at = time.time() + min(
                    stopwatch.seconds * _PAUSE_PER_WORKING_SECOND, _LONGEST_PAUSE_SECONDS
                )
            await self._carry_out(session, made)
        hub.post(DECLINED, self._declined.publish())

    def _follow(self, session: Session) -> None:
        before, self._waiting, now = self._waiting, self._hub.read(WAITING), session.now
        for uid in self._waiting.changed_since(before):
            old, new = before.get(uid), self._waiting.get(uid)
            if new is None:
                self._declined.put(uid, None)
            elif old is None or type(old.refusal) is not type(new.refusal):
                self._due.add(uid)
        self._due.update(self._attempts.follow(session))
        while self._coming_of_age and self._coming_of_age[0][0] <= now:
            self._due.add(heapq.heappop(self._coming_of_age)[1])
        if now - self._holders_checked_at >= _SHORTEST_PAUSE_SECONDS:
            self._holders_checked_at = now
            self._due.update(session.snapshot.reservations)

    def _next_to_review(self, session: Session) -> list[str]:
        if session.now < self._review_at:
            return []
        if not self._unreviewed and session.now - self._turn_began_at >= _SHORTEST_PAUSE_SECONDS:
            self._turn_began_at = session.now
            self._unreviewed = sorted((each.pod for each in self._waiting.values()), key=urgency, reverse=True)
            self._attempts.forget_all_but(session.snapshot.facts.pending.values())
        uids, likenesses = list[str](), set[Hashable]()
        while self._unreviewed and len(uids) < _PODS_PER_REVIEW and len(likenesses) < _LIKENESSES_PER_REVIEW:
            pod = self._unreviewed.pop()
            if pod.uid in self._waiting:
                uids.append(pod.uid)
                likenesses.add(pod.equivalence_key)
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
                    self._rests_until = session.now + _SHORTEST_PAUSE_SECONDS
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
            heapq.heappush(self._coming_of_age, (refusal.until, pod.uid))
        elif isinstance(refusal, NoVictims) and requires_its_node(pod) and refusal != before:
            self._hub.events.send_no_victims(pod)
        elif isinstance(refusal, GaveUp) and refusal != before:
            self._hub.events.send(KubeEvent(about(pod), "PreemptionStopped", str(refusal), "Preempting", warning=True))
        has_claim = pod.nominated_node or pod.uid in session.snapshot.reservations
        if has_claim and not isinstance(refusal, RoomIsHeld) and refusal is not FITS:
            self._attempts.lose(pod.uid)
            made.abandoned.append(pod)

    async def _carry_out(self, session: Session, made: _Round) -> None:
        held = [pod for pod in made.abandoned if pod.uid in session.snapshot.reservations]
        groups: list[Transaction] = [each.group for each in made.preemptions] + [(Release(pod.uid),) for pod in held]
        outcomes = await self._hub.submit(groups, until_written=True) if groups else ()
        for preemption, outcome in zip(made.preemptions, outcomes, strict=False):
            self._note_outcome(session, preemption, outcome)
        for pod in made.abandoned:
            if pod.nominated_node:
                # The version keeps this write from undoing a later nomination.
                metadata = {"resourceVersion": pod.resource_version} if pod.resource_version else {}
                patch = {"metadata": metadata, "status": {"nominatedNodeName": None}}
                call = request(Verb.MERGE_PATCH, PODS, pod.key, patch, "status")
                await self._hub.inbox(WRITER).send(Write("nomination", call))

    def _note_outcome(self, session: Session, preemption: PreemptionPlan, outcome: Outcome) -> None:
        hub, undone = self._hub, {failure.uid for failure in outcome.failures}
        self._counter.labels("outdated" if outcome.refused else "interrupted" if undone else "done").inc()
        self._allowance.give_back(len(preemption.victims) if outcome.refused else len(undone))
        if not outcome.ok:
            why = outcome.refused or outcome.failures[0].why
            log.info("preempting for %s needs a new plan: %s", preemption.preemptors[0][0].key, why)
            self._due.update(pod.uid for pod, _ in preemption.preemptors)
        if outcome.refused:
            return
        self._attempts.note(preemption, len(undone), outcome.failures[0].uid if undone else "", time.time())
        for pod, node in preemption.preemptors:
            victims = [victim for victim, ask in preemption.victims if ask is pod and victim.uid not in undone]
            if victims:
                self._announce(session, pod, node, victims)
        hub.post(PREEMPTIONS, tuple(self._records))

    def _announce(self, session: Session, pod: Pod, node: str, victims: list[Pod]) -> None:
        """The record that each victim got before its eviction has keys alone; these Events have names, for people."""
        hub, queue, keys = self._hub, queue_of(session, pod), tuple(victim.key for victim in victims)
        path = queue.path if queue else ROOT
        self._records.append(
            PreemptionRecord(time.time(), pod.key, pod.uid, path, application_of(pod), node, keys, hub.gate.dry_run)
        )
        log.info("%s preempts %s for room on %s", pod.key, ", ".join(keys), node)
        hub.events.send(KubeEvent(about(pod), "Preempting", f"Making room on {node}: {', '.join(keys)}", "Preempting"))
        for victim in victims:
            hub.events.send(KubeEvent(about(victim), "Preempted", f"Evicted for pod {pod.key} on {node}", "Evicting"))


def _status(hub: Hub) -> StatusPart:
    declined = hub.read(DECLINED)
    reasons = Tally(
        each.summary() for each in declined.values() if not (isinstance(each, Declined) and each.is_routine)
    )
    stopped = sum(isinstance(each, GaveUp) for each in declined.values())
    problem = f"{stopped} pods have stopped preempting: the room that they freed was taken, or never came free"
    details = {"recent": len(hub.read(PREEMPTIONS)), "declined": dict(reasons.most_common(20))}
    return StatusPart(details, (problem,) if stopped else ())
