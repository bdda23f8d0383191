"""The scheduler's pending pods: which to try now, and which wait for something that could help them."""

from collections import defaultdict
from typing import ClassVar

from berthd.decide.refusal import Refusal
from berthd.decide.scheduling import Waiting, urgency
from berthd.model.kinds import Change
from berthd.model.pod import Pod
from berthd.model.policy.root import Policy
from berthd.state.snapshot import Snapshot
from berthd.state.store import Store

_PAUSE_PER_RETRIED_POD_SECONDS = 0.002
"""About twenty times what a retry costs, so that pods that never fit cannot slow the others however often nodes change."""
_LONGEST_PAUSE_SECONDS = 5.0
_TIME_PASSES_SECONDS = 1.0
_EVERYTHING_AGAIN_SECONDS = 300.0
"""A safety net: a refusal that names too few changes must not strand its pod."""
_REFUSALS_BEFORE_PAUSE = 5


class NotGranted(Refusal, frozen=True):
    wakes: ClassVar[Change] = Change.TIME
    why: str

    @property
    def condition_reason(self) -> str:
        return "Contended"

    def summary(self) -> str:
        return "the chosen node changed before the pod could be bound"

    def figures(self) -> str:
        return self.why


class Backlog:
    def __init__(self) -> None:
        self.waiting: Store[Waiting] = Store()
        """By uid: the last refusal of each pod that is still pending."""
        self._snapshot = Snapshot()
        self._policy: Policy | None = None
        self._due: dict[str, Pod] = {}
        self._is_sorted = True
        self._parked: defaultdict[Change, set[str]] = defaultdict(set)
        self._parked_on: dict[str, Change] = {}
        self._refusals: dict[str, int] = {}
        self._changes = Change.NOTHING
        self._retry_at = self._time_passed_at = self._everything_at = 0.0

    def follow(self, snapshot: Snapshot, policy: Policy, now: float) -> None:
        before, self._snapshot = self._snapshot, snapshot
        if policy is not self._policy or now - self._everything_at > _EVERYTHING_AGAIN_SECONDS:
            self._policy, self._everything_at = policy, now
            for uid in {*before.unplaced, *snapshot.unplaced}:
                self._update(uid, policy, again=True)
        for uid in snapshot.unplaced.changed_since(before.unplaced):
            self._update(uid, policy, again=False)
        self._changes |= snapshot.changes_since(before)
        if now - self._time_passed_at >= _TIME_PASSES_SECONDS:
            self._time_passed_at = now
            self._changes |= Change.TIME
        # Room is being held for these, so they do not wait behind the pause.
        for uid in snapshot.reservations if self._changes else ():
            if uid in self._parked_on and (uid not in before.reservations or snapshot.changes_since(before)):
                self._update(uid, policy, again=True)
        if now >= self._retry_at:
            stirred = [uid for changes, uids in self._parked.items() if changes & self._changes for uid in uids]
            for uid in stirred:
                self._update(uid, policy, again=True)
            self._changes = Change.NOTHING
            self._retry_at = now + min(len(stirred) * _PAUSE_PER_RETRIED_POD_SECONDS, _LONGEST_PAUSE_SECONDS)

    def due(self) -> list[Pod]:
        """The pods to try now, most urgent first."""
        if not self._is_sorted:
            self._due = {pod.uid: pod for pod in sorted(self._due.values(), key=urgency)}
            self._is_sorted = True
        return list(self._due.values())

    def park(self, waiting: Waiting) -> None:
        uid, changes = waiting.pod.uid, waiting.refusal.retry_on()
        self._unlist(uid)
        self._parked_on[uid] = changes
        self._parked[changes].add(uid)
        self.waiting.put(uid, waiting)

    def note_outcome(self, uids: list[str], refused: str) -> None:
        """A pod that the allocator refuses is tried again at once, but not over and over."""
        for uid in uids:
            refusals = self._refusals.pop(uid, 0) + 1
            if refused and refusals < _REFUSALS_BEFORE_PAUSE:
                self._refusals[uid] = refusals
            elif refused and (pod := self._due.get(uid)):
                self.park(Waiting(pod, NotGranted(refused)))

    def _update(self, uid: str, policy: Policy, again: bool) -> None:
        pod, known = self._snapshot.unplaced.get(uid), self.waiting.get(uid)
        if pod is None or not policy.schedules(pod):
            self._unlist(uid)
            self.waiting.put(uid, None)
            self._refusals.pop(uid, None)
        elif not again and known and uid in self._parked_on and known.pod.likeness == pod.likeness:
            self.waiting.put(uid, Waiting(pod, known.refusal))  # only its status changed, as by berthd's own write
        else:
            self._unlist(uid)
            self._due[uid], self._is_sorted = pod, False

    def _unlist(self, uid: str) -> None:
        self._due.pop(uid, None)
        if (changes := self._parked_on.pop(uid, None)) is not None:
            self._parked[changes].discard(uid)
