"""Victim selection: which of the unprotected pods a preemptor may evict, and in what order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from math import inf

from berthd.decide.eviction.protections import Spared, preemption_cause
from berthd.decide.eviction.victim_index import VictimClass
from berthd.decide.preemption.verdicts import AboveGuarantee, NoGuarantee
from berthd.decide.queues.membership import membership
from berthd.decide.queues.usage import QueueAmounts, broken_guarantee, excesses, usage_of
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

    def rank(self, victim_class: VictimClass, opts_out: bool, is_originator: bool) -> VictimRank:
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
        """Return the maximums that victims have yet to make room under."""
        return []

    def objection(self, victim: Pod, change: QueueAmounts, short: Collection[str]) -> Spared | None:
        """Return why the victim may not be added. `change` includes it, and `short` has the lacking resources."""
        return None

    def most_to_lose(self, queue: Queue | None, resource: str) -> float:
        """Return an upper bound on what the leaf can give of a resource that the preemptor lacks."""
        return inf

    def unentitled(self, change: QueueAmounts) -> Refusal | None:
        """Return why the preemptor's own queue has no right to the room."""
        return None


class PriorityVictimPolicy(VictimPolicy):
    """Follows Kubernetes: lower priorities give way, the lowest and the latest started first."""

    def why_out_of_reach(self, queue: Queue | None, priority: int) -> Spared | None:
        return Spared.PRIORITY if priority >= self.preemptor.shape.priority else None

    def rank(self, victim_class: VictimClass, opts_out: bool, is_originator: bool) -> VictimRank:
        # Only a system-critical pod gets past these protections, and then as its last resort.
        protections = victim_class.protections
        is_promised = Spared.DISABLED in protections or Spared.NOT_PREEMPTIBLE in protections
        return Spared.DAEMON_SET in protections, is_promised, victim_class.priority, opts_out

    def order(self, pod: Pod) -> tuple[float, ...]:
        return (-(pod.started_at or pod.created_at),)


class RequiredNodeVictimPolicy(VictimPolicy):
    """Makes room for a DaemonSet's pod where there are queues. Guarantees, fences and the delay do not apply."""

    def why_out_of_reach(self, queue: Queue | None, priority: int) -> Spared | None:
        return Spared.PRIORITY if priority > self.preemptor.shape.priority else None

    def rank(self, victim_class: VictimClass, opts_out: bool, is_originator: bool) -> VictimRank:
        return is_originator, opts_out and not is_originator

    def order(self, pod: Pod) -> tuple[float, ...]:
        size = sum(pod.shape.requests.get(name, 0) / amount for name, amount in self.preemptor.shape.requests.items())
        return pod.shape.priority, -pod.created_at, size


class QueueVictimPolicy(VictimPolicy):
    """Follows YuniKorn: a queue below its guarantee takes from queues above theirs."""

    leaf: Queue

    def __init__(self, session: Session, preemptor: Pod, cause: Cause) -> None:
        super().__init__(session, preemptor, cause)
        self._used, self._requests, self._arriving = (
            usage_of(session).staying,
            preemptor.shape.requests,
            self.no_change(),
        )
        full = {queue for queue, _, _ in self.excess(self._arriving)}
        self._verdicts: dict[str, tuple[float, Spared | None]] = {}
        self._reach: dict[Queue, int] = {}
        """The preemptor's priority at each queue from its leaf up to its fence."""
        priority = preemptor.shape.priority
        for queue in self.leaf.lineage:
            priority = self._reach[queue] = queue.priority_from_above(priority)
            if queue.settings.fenced or queue in full:
                break

    def why_out_of_reach(self, queue: Queue | None, priority: int) -> Spared | None:
        assert queue
        if queue.path not in self._verdicts:
            self._verdicts[queue.path] = self._verdict_on(queue)
        highest, why = self._verdicts[queue.path]
        return Spared.PRIORITY if priority > highest else why

    def _verdict_on(self, queue: Queue) -> tuple[float, Spared | None]:
        """Return the highest priority that the preemptor reaches in the queue, and the verdict on pods up to it."""
        if queue == self.leaf:
            return inf, Spared.SAME_QUEUE
        meeting = next((level for level, ancestor in enumerate(queue.lineage) if ancestor in self._reach), None)
        if meeting is None:
            return inf, Spared.OUTSIDE_FENCE
        highest: float = self._reach[queue.lineage[meeting]]
        for ancestor in reversed(queue.lineage[:meeting]):
            if ancestor.settings.priority_fenced:
                highest = -inf if ancestor.settings.priority_offset > highest else inf
            else:
                highest -= ancestor.settings.priority_offset
        remaining = self._remaining(queue, self._arriving, with_preemptor=False)
        is_above = remaining is None or any(remaining.get(resource, 0) < 0 for resource in self._requests)
        return highest, None if is_above else Spared.WITHIN_GUARANTEE

    def excess(self, change: QueueAmounts) -> list[tuple[Queue, str, int]]:
        return list(excesses(self.leaf, self._used, change, self._requests))

    def objection(self, victim: Pod, change: QueueAmounts, short: Collection[str]) -> Spared | None:
        queue = self.members.of(victim)
        assert queue
        after = self._remaining(queue, change, with_preemptor=False)
        if after is not None and not any(
            left <= 0 and left - victim.shape.requests.get(resource, 0) < 0
            for resource, left in after.items()
            if resource in self._requests
        ):
            return Spared.GUARANTEE
        return Spared.GUARANTEE if broken_guarantee(queue, self._used, change, short) else None

    def most_to_lose(self, queue: Queue | None, resource: str) -> float:
        assert queue
        return min(
            (
                max(0, self._used.of(ancestor, resource) - guaranteed) + self._arriving.of(ancestor, resource)
                for ancestor in queue.lineage
                if (guaranteed := ancestor.settings.guaranteed.get(resource))
            ),
            default=inf,
        )

    def unentitled(self, change: QueueAmounts) -> Refusal | None:
        remaining = self._remaining(self.leaf, change, with_preemptor=True) or {}
        named = [(left, resource) for resource, left in remaining.items() if resource in self._requests]
        if not named:
            return NoGuarantee(self.leaf.path)
        guarantor = self.leaf.guarantor or self.leaf
        return next((AboveGuarantee(guarantor.path, resource, -left) for left, resource in named if left < 0), None)

    def _remaining(self, queue: Queue, change: QueueAmounts, with_preemptor: bool) -> dict[str, int] | None:
        """Return what is left of the guarantees on the queue, negative when it is over; None if it has none."""
        remaining: dict[str, int] | None = None
        for ancestor in reversed(queue.lineage):
            guaranteed = ancestor.entitlement
            if not guaranteed:
                continue
            if self.leaf.entitlement and ancestor != self.leaf and ancestor in self.leaf.lineage:
                remaining = None  # a shared parent neither shields a sibling nor blocks the preemptor
                continue
            remaining = remaining or {}
            for resource, amount in guaranteed.items():
                left = amount - self._used.of(ancestor, resource) - change.of(ancestor, resource)
                left += 0 if with_preemptor else self._arriving.of(ancestor, resource)
                remaining[resource] = min(left, remaining.get(resource, left))
        return remaining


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
