"""The scheduling queue: which pending pods are due to be tried, and which wait for a change that could help them."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from typing import ClassVar

from berthd.actors.pacing import DutyCycle, working_clock
from berthd.decide.gangs.members import is_missing_member
from berthd.decide.placement.cycle import Waiting, is_still_too_large
from berthd.decide.queues.order import Lanes, PendingLane, lane_of, urgency
from berthd.decide.refusal import Refusal
from berthd.model.kinds import Change
from berthd.model.pausing import checkpoint
from berthd.model.pod import Pod
from berthd.model.policy.root import Policy
from berthd.model.queues.tree import QueueTree
from berthd.state.session import Session
from berthd.state.snapshot import Snapshot
from berthd.state.store import Store

_REST_PER_RETRY_SECOND = 30
"""Retries get about one part in this many of the time, so pods that never fit cannot slow the others."""
_LONGEST_REST_SECONDS = 10.0
_REST_PER_HOLDER_SECONDS = 0.001
"""A gang of thousands would otherwise be tried again, whole, as each of its victims leaves."""
_TIME_PASSES_SECONDS = 1.0
_EVERYTHING_AGAIN_SECONDS = 300.0
"""A safety net: a refusal that names too few changes must not strand its pod."""
_REFUSALS_BEFORE_PAUSE = 5
_LONG_QUEUE_PODS = 512
_LATECOMERS_PER_SESSION = 64

_Entry = tuple[tuple[int, float, str], int, Pod, PendingLane]


class NotGranted(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.TIME
    why: str

    @property
    def condition_reason(self) -> str:
        return "Contended"

    def summary(self) -> str:
        return "the chosen node changed before the pod could be bound"

    def figures(self) -> str:
        return self.why


class SchedulingQueue:
    def __init__(self) -> None:
        self.waiting: Store[Waiting] = Store()
        """By uid: the last refusal of each pod that is still pending."""
        self._snapshot = Snapshot()
        self._table = self._snapshot.table
        """As at the last retry."""
        self._policy: Policy | None = None
        self._queues: QueueTree | None = None
        self._due: dict[str, _Entry] = {}
        self._lanes: defaultdict[PendingLane, list[_Entry]] = defaultdict(list)
        """Heaps. An entry that is not the one in `_due` is dropped when it comes up."""
        self._drawn: list[_Entry] = []
        self._serials = count()
        self._latecomers: dict[str, None] = {}
        """The uids of the untried pods that arrived behind a long queue, oldest first."""
        self._missing_members: dict[str, Pod] = {}
        self._unschedulable: defaultdict[Change, set[str]] = defaultdict(set)
        self._requeue_events: dict[str, Change] = {}
        self._refusals: dict[str, int] = {}
        self._changes = Change.NOTHING
        self.retries = DutyCycle(_REST_PER_RETRY_SECOND, _LONGEST_REST_SECONDS)
        self._time_passed_at = self._everything_at = self._holders_retry_at = 0.0
        self._holders_have_news = False

    def sync(self, session: Session) -> None:
        """Take in the pods that came and went since the last session, and requeue those that a change could help."""
        snapshot, now = session.snapshot, session.now
        before, self._snapshot = self._snapshot, snapshot
        changes = snapshot.changes_since(before)
        arrivals: list[str] = []
        has_new_rules = session.policy is not self._policy or session.queues is not self._queues
        if has_new_rules or now - self._everything_at > _EVERYTHING_AGAIN_SECONDS:
            self._policy, self._queues, self._everything_at = session.policy, session.queues, now
            self._lanes.clear()
            self._drawn.clear()
            for uid in {*before.unplaced, *snapshot.unplaced}:
                self._update(uid, session, again=True)
        else:
            arrivals = snapshot.unplaced.changed_since(before.unplaced)
        if now - self._time_passed_at >= _TIME_PASSES_SECONDS:
            self._time_passed_at = now
            changes |= Change.TIME
        self._changes |= changes
        self._holders_have_news |= bool(changes)
        if self._holders_have_news and now >= self._holders_retry_at:
            # Room is being held for these, or by their gangs, so they do not wait behind the pause.
            holders = [uid for uid in (*snapshot.reservations, *self._missing_members) if uid in self._requeue_events]
            self._holders_have_news, self._holders_retry_at = False, now + len(holders) * _REST_PER_HOLDER_SECONDS
            self.activate(holders, session)
        if self._changes and not self.retries.rest_seconds:
            self._retry(session)
        is_long = len(self._due) >= _LONG_QUEUE_PODS
        for uid in arrivals:
            self._update(uid, session, again=False)
            if is_long and uid in self._due and not self.waiting.get(uid):
                self._latecomers[uid] = None

    def _retry(self, session: Session) -> None:
        started_at = working_clock()
        # Other nodes, labels or taints change the reasons that a pod is given, even if they do not help it.
        has_same_nodes, self._table = session.table is self._table, session.table
        for uid in [uid for wanted, uids in self._unschedulable.items() if wanted & self._changes for uid in uids]:
            checkpoint()
            if not (has_same_nodes and (known := self.waiting.get(uid)) and is_still_too_large(session, known)):
                self._update(uid, session, again=True)
        self._changes = Change.NOTHING
        self.retries.start_round()
        self.retries.charge(working_clock() - started_at)

    def requeue_on(self, changes: Change) -> None:
        """Requeue the pods that wait for these changes, as if they had happened."""
        self._changes |= changes

    @property
    def has_due(self) -> bool:
        return bool(self._due)

    def is_retry(self, uid: str) -> bool:
        return uid in self._due and self.waiting.get(uid) is not None

    def missing_members(self) -> list[Pod]:
        """Return the pending members of broken gangs, which every session tries first, due or not."""
        return sorted(self._missing_members.values(), key=urgency)

    def lanes(self) -> Lanes:
        """Return the pods to try now. A lane costs only as far as it is read, and lasts until the next call."""
        for entry in self._drawn:
            if self._due.get(entry[2].uid) is entry:
                heapq.heappush(self._lanes[entry[3]], entry)
        self._drawn.clear()
        for lane in [lane for lane, heap in self._lanes.items() if not heap]:
            del self._lanes[lane]
        return {lane: self._draw(heap) for lane, heap in self._lanes.items()}

    def latecomers(self) -> list[Pod]:
        """Take the newest few of the pods that arrived behind a long queue, in order of urgency."""
        uids = [self._latecomers.popitem()[0] for _ in range(min(len(self._latecomers), _LATECOMERS_PER_SESSION))]
        return sorted((self._due[uid][2] for uid in uids), key=urgency)

    def _draw(self, heap: list[_Entry]) -> Iterator[Pod]:
        while heap:
            entry = heapq.heappop(heap)
            if self._due.get(entry[2].uid) is entry:
                self._drawn.append(entry)
                yield entry[2]

    def mark_unschedulable(self, waiting: Waiting) -> None:
        uid, changes = waiting.pod.uid, waiting.refusal.retry_on()
        self._unlist(uid)
        self._requeue_events[uid] = changes
        self._unschedulable[changes].add(uid)
        self.waiting.put(uid, waiting)

    def defer(self, uid: str) -> None:
        """Leave a pod out of the sessions until it changes or is activated."""
        self._unlist(uid)

    def activate(self, uids: Iterable[str], session: Session) -> None:
        for uid in uids:
            self._update(uid, session, again=True)

    def record_outcome(self, uids: list[str], refused: str) -> None:
        """Let a pod that the allocator refused be tried again at once, but not over and over."""
        for uid in uids:
            refusals = self._refusals.pop(uid, 0) + 1
            if refused and refusals < _REFUSALS_BEFORE_PAUSE:
                self._refusals[uid] = refusals
            if (
                refused
                and (pod := self._snapshot.unplaced.get(uid))
                and not (uid in self._refusals and uid in self._due)
            ):
                self.mark_unschedulable(Waiting(pod, NotGranted(refused)))

    def _update(self, uid: str, session: Session, again: bool) -> None:
        checkpoint()
        pod = self._snapshot.unplaced.get(uid)
        if pod is None or not session.policy.schedules(pod):
            self._unlist(uid)
            self.waiting.put(uid, None)
            self._refusals.pop(uid, None)
            self._missing_members.pop(uid, None)
            return
        if is_missing_member(session, pod):
            self._missing_members[uid] = pod
        else:
            self._missing_members.pop(uid, None)
        known = self.waiting.get(uid) if not again and uid in self._requeue_events else None
        if known and known.pod.equivalence_key == pod.equivalence_key:
            self.waiting.put(uid, Waiting(pod, known.refusal))  # only its status changed, as by berthd's own write
        else:
            self._unlist(uid)
            lane = lane_of(session, pod)
            entry = self._due[uid] = lane.order_of(pod), next(self._serials), pod, lane
            heapq.heappush(self._lanes[lane], entry)

    def _unlist(self, uid: str) -> None:
        self._due.pop(uid, None)
        self._latecomers.pop(uid, None)
        if (changes := self._requeue_events.pop(uid, None)) is not None:
            self._unschedulable[changes].discard(uid)
