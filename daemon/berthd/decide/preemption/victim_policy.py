"""Victim selection: which of the unprotected pods a preemptor may evict, and in what order.

An application's oldest pod comes after its other pods. A queue reclaims from others before it preempts its own pods.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from math import inf

import numpy as np

from berthd.decide.eviction.protections import Spared, preemption_cause
from berthd.decide.eviction.victim_index import VictimIndex, VictimTraits
from berthd.decide.fit import fit_for
from berthd.decide.gangs.members import gang_of
from berthd.decide.preemption.verdicts import AboveGuarantee, NoGuarantee, NoVictims
from berthd.decide.queues.borrowers import Flags, Floats, borrowers_of
from berthd.decide.queues.membership import membership
from berthd.decide.queues.reclaim import Claimant, priority_seen_from
from berthd.decide.queues.usage import QueueAmounts
from berthd.decide.refusal import Refusal
from berthd.decide.steps import Cause
from berthd.model.pod import Pod
from berthd.model.queues.tree import Queue
from berthd.state.session import Session

VictimRank = tuple[int, ...]
"""Victims of a lower rank go first, and a node that needs only those is better."""


class VictimPolicy(ABC):
    """The rules for one preemptor. `change` is always what it and the victims so far do to the queues' usage."""

    def __init__(self, session: Session, preemptor: Pod, cause: Cause) -> None:
        self.preemptor, self.cause, self.members = preemptor, cause, membership(session)
        self.leaf = self.members.of(preemptor)

    @abstractmethod
    def why_out_of_reach(self, queue: Queue | None, priority: int) -> Spared | None:
        """Return why the preemptor has no right to a pod of that queue and priority, whoever else is evicted."""

    def classes_in_reach(self, index: VictimIndex) -> Flags:
        """Return, by victim class, whether `why_out_of_reach` has nothing against it. Here queues do not matter."""
        by_traits = [False, *(self.why_out_of_reach(None, traits.priority) is None for traits in index.traits)]
        return np.array(by_traits, np.bool_)[index.class_traits]

    def classes_below(self, index: VictimIndex, queue: Queue) -> Flags:
        """Return, by victim class, whether its pods are in the queue or below it."""
        return np.zeros(len(index.class_sizes), np.bool_)

    def last_resort(self, index: VictimIndex) -> Flags | None:
        """Return the victim classes that go after all others, whatever their rank."""
        return None

    def rank(self, traits: VictimTraits, opts_out: bool, is_originator: bool) -> VictimRank:
        return opts_out, is_originator

    def order(self, pod: Pod) -> tuple[float, ...]:
        """Return the sort key among victims of one rank."""
        return (-pod.created_at,)

    def no_change(self) -> QueueAmounts:
        """Return the `change` before any victim is chosen."""
        change = QueueAmounts()
        change.add(self.leaf, self.preemptor.shape.requests)
        return change

    def excess(self, change: QueueAmounts) -> list[tuple[Queue, str, int]]:
        """Return the limits that victims have yet to make room under."""
        return []

    def objection(self, victim: Pod, change: QueueAmounts, short: Collection[str]) -> Spared | None:
        """Return why the victim may not be added. `change` includes it, and `short` has the lacking resources."""
        return None

    def most_to_lose(self, index: VictimIndex, resource: str) -> Floats | None:
        """Return, for each of the index's leaves, an upper bound on what it can give of a lacking resource."""
        return None

    def unentitled(self, change: QueueAmounts) -> Refusal | None:
        """Return why the preemptor's own queue has no right to the room."""
        return None

    def why_no_candidates(self) -> Refusal:
        return NoVictims()


class PriorityVictimPolicy(VictimPolicy):
    """Follows Kubernetes: lower priorities give way, the lowest and the latest started first."""

    def why_out_of_reach(self, queue: Queue | None, priority: int) -> Spared | None:
        return Spared.PRIORITY if priority >= self.preemptor.shape.priority else None

    def rank(self, traits: VictimTraits, opts_out: bool, is_originator: bool) -> VictimRank:
        # Only a system-critical pod gets past these protections, and then as its last resort.
        protections = traits.protections
        is_promised = Spared.DISABLED in protections or Spared.NOT_PREEMPTIBLE in protections
        return Spared.DAEMON_SET in protections, is_promised, traits.priority, opts_out

    def order(self, pod: Pod) -> tuple[float, ...]:
        return (-(pod.started_at or pod.created_at),)


class RequiredNodeVictimPolicy(VictimPolicy):
    """Makes room for a DaemonSet's pod where there are queues. Guarantees, fences and the delay do not apply."""

    def why_out_of_reach(self, queue: Queue | None, priority: int) -> Spared | None:
        return Spared.PRIORITY if priority > self.preemptor.shape.priority else None

    def rank(self, traits: VictimTraits, opts_out: bool, is_originator: bool) -> VictimRank:
        return is_originator, opts_out and not is_originator

    def order(self, pod: Pod) -> tuple[float, ...]:
        size = sum(pod.shape.requests.get(name, 0) / amount for name, amount in self.preemptor.shape.requests.items())
        return pod.shape.priority, -pod.created_at, size


class QueueVictimPolicy(VictimPolicy):
    """Reclaims from queues above their share and then, where the queue allows it, takes its own lower priorities."""

    leaf: Queue

    def __init__(self, session: Session, preemptor: Pod, cause: Cause) -> None:
        super().__init__(session, preemptor, cause)
        assert session.queues
        self._session = session
        self._claimant = Claimant(session, self.leaf, preemptor.shape.requests)
        if session.queues.reclaims and (rounded := self._claimant.resources_to_round_up()) and self._may_round_up():
            self._claimant.rounded = rounded
        self._reach = self._claimant.reach(preemptor.shape.priority)
        self._preempts_within = self.leaf.settings.preempts_within
        self._why_not_reclaiming: Spared | None = None
        if not session.queues.reclaims:
            self._why_not_reclaiming = Spared.NOT_RECLAIMABLE
        elif self._preempts_within and self._beyond_share(self._claimant.arriving):
            self._why_not_reclaiming = Spared.NOT_ENTITLED

    def _may_round_up(self) -> bool:
        """A gang is more than one pod. And nobody is evicted for a pod that only its share keeps from free room."""
        gang = gang_of(self._session, self.preemptor)
        is_alone = gang is None or gang.is_complete(self._session) or not gang.group.binds_together
        return is_alone and next(fit_for(self._session, self.preemptor).ranked(None), None) is None

    def why_out_of_reach(self, queue: Queue | None, priority: int) -> Spared | None:
        assert queue
        if queue == self.leaf:
            if not self._preempts_within:
                return Spared.SAME_QUEUE
            return Spared.PRIORITY if priority >= self.preemptor.shape.priority else None
        common = next((ancestor for ancestor in queue.lineage if ancestor in self._reach), None)
        if self._why_not_reclaiming or not queue.is_reclaimable:
            return self._why_not_reclaiming or Spared.NOT_RECLAIMABLE
        if common is None:
            return Spared.OUTSIDE_FENCE
        if priority_seen_from(common, queue, priority) > self._reach[common]:
            return Spared.PRIORITY
        if self._claimant.is_above_share(queue):
            return None
        return Spared.WITHIN_GUARANTEE if self._share_is_guarantee(queue) else Spared.WITHIN_SHARE

    def classes_in_reach(self, index: VictimIndex) -> Flags:
        borrowers = borrowers_of(self._session, index.leaves)
        highest = np.full(len(index.leaves), -inf)
        if not self._why_not_reclaiming:
            highest = borrowers.highest_priorities(self._claimant, self._reach)
        if self._preempts_within:
            highest[borrowers.below(self.leaf)] = self.preemptor.shape.priority - 1
        return index.class_priorities <= np.append(highest, -inf)[index.class_leaves]

    def classes_below(self, index: VictimIndex, queue: Queue) -> Flags:
        return np.append(borrowers_of(self._session, index.leaves).below(queue), False)[index.class_leaves]

    def last_resort(self, index: VictimIndex) -> Flags | None:
        return self.classes_below(index, self.leaf) if self._preempts_within else None

    def rank(self, traits: VictimTraits, opts_out: bool, is_originator: bool) -> VictimRank:
        by_priority = self._preempts_within or self.leaf.settings.reclaims_any_priority
        return traits.queue_rank, traits.priority if by_priority else 0, opts_out, is_originator

    def excess(self, change: QueueAmounts) -> list[tuple[Queue, str, int]]:
        return [(limit.queue, limit.resource, over) for limit, over in self._claimant.excesses(change)]

    def objection(self, victim: Pod, change: QueueAmounts, short: Collection[str]) -> Spared | None:
        queue = self.members.of(victim)
        assert queue
        if queue == self.leaf:
            return None
        if not self._claimant.keeps_share(queue, victim, change):
            return Spared.GUARANTEE if self._share_is_guarantee(queue) else Spared.SHARE
        return None if self._claimant.keeps_guarantee(queue, change, short) else Spared.GUARANTEE

    def most_to_lose(self, index: VictimIndex, resource: str) -> Floats | None:
        return borrowers_of(self._session, index.leaves).most_to_lose(self._claimant, resource)

    def unentitled(self, change: QueueAmounts) -> Refusal | None:
        # A queue that preempts its own pods takes nothing from the others, so it needs no share for that.
        return None if self._preempts_within and self._why_not_reclaiming else self._beyond_share(change)

    def why_no_candidates(self) -> Refusal:
        is_unentitled = self._why_not_reclaiming is Spared.NOT_ENTITLED
        return (self._beyond_share(self._claimant.arriving) if is_unentitled else None) or NoVictims()

    def _beyond_share(self, change: QueueAmounts) -> Refusal | None:
        room_left = self._claimant.room_left(change)
        if not room_left:
            return NoGuarantee(self.leaf.path)
        if self._claimant.rounded:
            return None
        guarantor = self.leaf.guarantor or self.leaf
        word = "guarantee" if self._share_is_guarantee(guarantor) else "share"
        excesses = (AboveGuarantee(guarantor.path, name, -left, word) for name, left in room_left.items() if left < 0)
        return next(excesses, None)

    def _share_is_guarantee(self, queue: Queue) -> bool:
        guarantor = queue.guarantor or queue
        return self._claimant.shares.of(guarantor) == guarantor.settings.guaranteed


_POLICIES: dict[Cause, Callable[[Session, Pod, Cause], VictimPolicy]] = {
    Cause.PRIORITY: PriorityVictimPolicy,
    Cause.SYSTEM_CRITICAL: PriorityVictimPolicy,
    Cause.DAEMON_SET: RequiredNodeVictimPolicy,
    Cause.QUEUE: QueueVictimPolicy,
}


def victim_policy_for(session: Session, preemptor: Pod) -> VictimPolicy:
    """Return the policy that applies to the preemptor. Where there are queues, it must have one or be critical."""
    cause = preemption_cause(session, preemptor)
    return _POLICIES[cause](session, preemptor, cause)
