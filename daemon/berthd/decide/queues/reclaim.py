"""The rules by which a queue below its share takes room back from queues above theirs.

A queue is *judged* on each level of its lineage that has a share, from its leaf up to the first weighted queue:
weighted shares already add up to their parent's. If the claimant's leaf has a share of its own, the ancestors that it
shares with a victim are not judged, so a parent neither shields a sibling nor blocks the claimant.

The claimant must be within its share once it is placed, and a victim's queue must be above its share before it loses
the pod. So a victim's replacement can never preempt in turn, and steady demand settles.

A weighted share is rarely a whole number of pods, and two rules keep the fractions from adding up against one queue:

- A victim's queue may end below its share, but only by less than the claimant's queue lacked. With ten equal queues on
  21 CPUs the share is 2.1, so a queue that runs 3 pods goes down to 2 for one that runs 1, and not for one that runs 2.
- A claimant that is below its share may *round up*: take the one pod that carries it over, from queues that stay at or
  above theirs. With three equal queues on 8 GPUs the share is 2.67, so 4, 2 and 2 become 3, 3 and 2.
"""

from collections.abc import Collection, Iterable
from functools import cached_property
from math import inf

from berthd.decide.queues.membership import Membership
from berthd.decide.queues.shares import LimitKind, QueueLimit, shares_of
from berthd.decide.queues.usage import QueueAmounts, broken_guarantee, usage_of
from berthd.model.formats.quantity import Resources
from berthd.model.pod import Pod
from berthd.model.queues.tree import Queue
from berthd.state.session import Session


class Claimant:
    """A leaf that wants room for some requests. `change` is always what they and the victims do to the queues' use."""

    def __init__(self, session: Session, leaf: Queue, requests: Resources) -> None:
        self.leaf, self.requests = leaf, requests
        self.shares, self.used = shares_of(session), usage_of(session).staying
        self.arriving = QueueAmounts()
        self.arriving.add(leaf, requests)
        self.unjudged = frozenset(leaf.lineage[1:] if self.shares.of(leaf) else ())
        self.rounded: Collection[str] = ()
        """The resources in which it rounds up."""

    def resources_to_round_up(self) -> list[str]:
        """Return those in which the requests would carry it over a weighted share, if it is below in all of them."""
        over = [resource for resource, left in self.room_left(self.arriving).items() if left < 0]
        weighted = self.shares.weighted(self.leaf)
        return over if all(resource in weighted and self._lacked[resource] > 0 for resource in over) else []

    def excesses(self, change: QueueAmounts) -> list[tuple[QueueLimit, int]]:
        """Return the limits that victims have yet to make room under, and by how much."""
        excesses = self.shares.excesses(self.leaf, self.used, change, self.requests)
        return [(limit, over) for limit, over in excesses if not (self.rounded and limit.kind is LimitKind.SHARE)]

    def reach(self, priority: int) -> dict[Queue, float]:
        """Return the highest priority that it may take below each queue, from its leaf up to its fence.

        A queue that is at a limit is a fence too, since victims outside it would make no room in it.
        """
        full = {limit.queue for limit, _ in self.excesses(self.arriving)}
        reach: dict[Queue, float] = {}
        for queue in self.leaf.lineage:
            priority = queue.priority_from_above(priority)
            reach[queue] = inf if self.leaf.settings.reclaims_any_priority else priority
            if queue.settings.fenced or queue in full:
                break
        return reach

    def room_left(self, change: QueueAmounts) -> dict[str, int]:
        """Return what is left of its own share, in the requested resources that are judged; negative if it is over."""
        return self._left(self.leaf, change, without_arrivals=False) or {}

    def is_above_share(self, queue: Queue) -> bool:
        """Return whether a victim's queue uses more than its share of a requested resource, or has no share at all."""
        left = self._left(queue, self.arriving, without_arrivals=True)
        return left is None or any(amount < 0 for amount in left.values())

    def keeps_share(self, queue: Queue, victim: Pod, change: QueueAmounts) -> bool:
        """Return whether the queue can lose the victim, which `change` includes, in a resource where it was over."""
        left = self._left(queue, change, without_arrivals=True)
        if left is None:
            return True
        if self.rounded:
            given = [amount for name, amount in left.items() if name in self.rounded and name in victim.shape.requests]
            return bool(given) and max(given) <= 0
        lacked = self._lacked if queue.guarantor and self.shares.weighted(queue.guarantor) else {}
        return any(
            amount - victim.shape.requests.get(resource, 0) < 0 and (amount <= 0 or amount < lacked.get(resource, 0))
            for resource, amount in left.items()
        )

    def keeps_guarantee(self, queue: Queue, change: QueueAmounts, short: Collection[str]) -> bool:
        return broken_guarantee(queue, self.used, change, short) is None

    @cached_property
    def _lacked(self) -> dict[str, int]:
        return self.room_left(QueueAmounts())

    def _left(self, queue: Queue, change: QueueAmounts, without_arrivals: bool) -> dict[str, int] | None:
        """Return the least that is left of a share on any judged level, by requested resource; None without one."""
        least: dict[str, int] | None = None
        for level in queue.lineage:
            if level in self.unjudged:
                break
            if share := self.shares.of(level):
                least = least or {}
                for resource in (resource for resource in share if resource in self.requests):
                    left = share[resource] - self.used.of(level, resource) - change.of(level, resource)
                    left += self.arriving.of(level, resource) if without_arrivals else 0
                    least[resource] = min(left, least.get(resource, left))
                if self.shares.weighted(level):
                    break
        return least


def priority_seen_from(ancestor: Queue, leaf: Queue, priority: int) -> int:
    """Return a pod's priority after the offsets and fences of the queues between its leaf and the ancestor."""
    for queue in leaf.lineage[: leaf.lineage.index(ancestor)]:
        priority = queue.priority_from_above(priority)
    return priority


def is_within_min_runtime(members: Membership, pod: Pod, now: float) -> bool:
    """Return whether the pod has yet to run for as long as its queue, or else the policy, promises."""
    queue = members.of(pod)
    own = queue.min_runtime_seconds if queue else None
    seconds = members.policy.queues.min_runtime if own is None else own
    if not seconds:
        return False
    # A pod that its kubelet has not started yet may have been pending for long, but it has not run.
    started_at = pod.started_at or (now if pod.phase == "Pending" else pod.created_at)
    return now - started_at < seconds


def summed_requests(pods: Iterable[Pod]) -> Resources:
    total: dict[str, int] = {}
    for pod in pods:
        for resource, amount in pod.shape.requests.items():
            total[resource] = total.get(resource, 0) + amount
    return total
