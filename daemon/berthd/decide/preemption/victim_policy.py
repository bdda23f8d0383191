"""Whom a pending pod, the ask, may take, and in which order. One of three sets of laws applies to each ask."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from math import inf

from berthd.decide.eviction.protections import Spared
from berthd.decide.preemption.verdicts import AboveGuarantee, NoGuarantee
from berthd.decide.queues.membership import membership
from berthd.decide.queues.usage import QueueAmounts, broken_guarantee, excesses, usage_of
from berthd.decide.refusal import Refusal
from berthd.model.pod import Pod, requires_its_node
from berthd.model.queues.tree import Queue
from berthd.state.session import Session


class VictimPolicy(ABC):
    """`change` is always what the victims so far and the ask do to the queues."""

    def __init__(self, session: Session, preemptor: Pod) -> None:
        self.preemptor, self.members = preemptor, membership(session)
        self.leaf = self.members.of(preemptor)

    @abstractmethod
    def why_protected(self, queue: Queue | None, priority: int) -> Spared | None:
        """The verdict on a pod of that queue and priority, before anybody is taken."""

    def rank(self, priority: int, opts_out: bool, is_originator: bool) -> int:
        """Victims of a lower rank go first, and a node that needs only those is better."""
        return 2 * opts_out + is_originator

    def order(self, pod: Pod) -> tuple[float, ...]:
        """The order within a rank."""
        return (-pod.created_at,)

    def no_change(self) -> QueueAmounts:
        """The `change` before any victim."""
        change = QueueAmounts()
        change.add(self.leaf, self.preemptor.shape.requests)
        return change

    def excess(self, change: QueueAmounts) -> list[tuple[Queue, str, int]]:
        """The maximums that victims have yet to make room under."""
        return []

    def objection(self, victim: Pod, change: QueueAmounts, short: Collection[str]) -> Spared | None:
        """Why the victim may not be added; `change` includes it. `short` has the resources that the ask lacks."""
        return None

    def most_to_lose(self, queue: Queue | None, resource: str) -> float:
        """A bound on what the leaf can give of a resource that the ask lacks."""
        return inf

    def unentitled(self, change: QueueAmounts) -> Refusal | None:
        return None


class PriorityVictimPolicy(VictimPolicy):
    """Kubernetes' own: lower priorities give way, lowest and latest first."""

    def why_protected(self, queue: Queue | None, priority: int) -> Spared | None:
        return Spared.PRIORITY if priority >= self.preemptor.shape.priority else None

    def rank(self, priority: int, opts_out: bool, is_originator: bool) -> int:
        return (opts_out << 33) + min(max(priority + 2**31, 0), 2**32)

    def order(self, pod: Pod) -> tuple[float, ...]:
        return (-(pod.started_at or pod.created_at),)


class RequiredNodeVictimPolicy(VictimPolicy):
    """For a DaemonSet's pod. Guarantees, fences and the delay do not apply."""

    def why_protected(self, queue: Queue | None, priority: int) -> Spared | None:
        return Spared.PRIORITY if priority > self.preemptor.shape.priority else None

    def rank(self, priority: int, opts_out: bool, is_originator: bool) -> int:
        return 2 if is_originator else opts_out

    def order(self, pod: Pod) -> tuple[float, ...]:
        size = sum(pod.shape.requests.get(name, 0) / amount for name, amount in self.preemptor.shape.requests.items())
        return pod.shape.priority, -pod.created_at, size


class QueueVictimPolicy(VictimPolicy):
    """YuniKorn's: a queue below its guarantee takes from queues above theirs."""

    leaf: Queue

    def __init__(self, session: Session, preemptor: Pod) -> None:
        super().__init__(session, preemptor)
        self._used, self._requests, self._asked = usage_of(session).staying, preemptor.shape.requests, self.no_change()
        full = {queue for queue, _, _ in self.excess(self._asked)}
        self._verdicts: dict[str, tuple[float, Spared | None]] = {}
        self._reach: dict[Queue, int] = {}
        """The ask's priority at each queue from its leaf up to its fence."""
        priority = preemptor.shape.priority
        for queue in self.leaf.lineage:
            priority = self._reach[queue] = queue.priority_from_above(priority)
            if queue.settings.fenced or queue in full:
                break

    def why_protected(self, queue: Queue | None, priority: int) -> Spared | None:
        assert queue
        if queue.path not in self._verdicts:
            self._verdicts[queue.path] = self._verdict_on(queue)
        highest, why = self._verdicts[queue.path]
        return Spared.PRIORITY if priority > highest else why

    def _verdict_on(self, queue: Queue) -> tuple[float, Spared | None]:
        """The highest priority that the ask reaches there, and the verdict on pods up to it."""
        if queue == self.leaf:
            return inf, Spared.SAME_QUEUE
        meeting = next((level for level, each in enumerate(queue.lineage) if each in self._reach), None)
        if meeting is None:
            return inf, Spared.OUTSIDE_FENCE
        if queue.is_shielded:
            return inf, Spared.DISABLED
        highest: float = self._reach[queue.lineage[meeting]]
        for each in reversed(queue.lineage[:meeting]):
            if each.settings.priority_fenced:
                highest = -inf if each.settings.priority_offset > highest else inf
            else:
                highest -= each.settings.priority_offset
        remaining = self._remaining(queue, self._asked, with_ask=False)
        is_above = remaining is None or any(remaining.get(resource, 0) < 0 for resource in self._requests)
        return highest, None if is_above else Spared.WITHIN_GUARANTEE

    def excess(self, change: QueueAmounts) -> list[tuple[Queue, str, int]]:
        return list(excesses(self.leaf, self._used, change, self._requests))

    def objection(self, victim: Pod, change: QueueAmounts, short: Collection[str]) -> Spared | None:
        queue = self.members.of(victim)
        assert queue
        after = self._remaining(queue, change, with_ask=False)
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
                max(0, self._used.of(each, resource) - guaranteed) + self._asked.of(each, resource)
                for each in queue.lineage
                if (guaranteed := each.settings.guaranteed.get(resource))
            ),
            default=inf,
        )

    def unentitled(self, change: QueueAmounts) -> Refusal | None:
        remaining = self._remaining(self.leaf, change, with_ask=True) or {}
        named = [(left, resource) for resource, left in remaining.items() if resource in self._requests]
        if not named:
            return NoGuarantee(self.leaf.path)
        guarantor = self.leaf.guarantor or self.leaf
        return next((AboveGuarantee(guarantor.path, resource, -left) for left, resource in named if left < 0), None)

    def _remaining(self, queue: Queue, change: QueueAmounts, with_ask: bool) -> dict[str, int] | None:
        """What is left of the guarantees that bear on the queue, negative when it is over; None if none does."""
        remaining: dict[str, int] | None = None
        for each in reversed(queue.lineage):
            guaranteed = each.entitlement
            if not guaranteed:
                continue
            if self.leaf.entitlement and each != self.leaf and each in self.leaf.lineage:
                remaining = None  # a shared parent neither shields a sibling nor blocks the ask
                continue
            remaining = remaining or {}
            for resource, amount in guaranteed.items():
                left = amount - self._used.of(each, resource) - change.of(each, resource)
                left += 0 if with_ask else self._asked.of(each, resource)
                remaining[resource] = min(left, remaining.get(resource, left))
        return remaining


def victim_policy_for(session: Session, preemptor: Pod) -> VictimPolicy:
    """With a queues file, the ask must have a queue."""
    if session.queues is None:
        return PriorityVictimPolicy(session, preemptor)
    return (
        RequiredNodeVictimPolicy(session, preemptor)
        if requires_its_node(preemptor)
        else QueueVictimPolicy(session, preemptor)
    )
