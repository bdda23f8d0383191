"""The order in which pending pods are tried.

Pending pods wait in *lanes*: one for each leaf, or for each job in a leaf that sorts fairly. The lanes form a tree like
the queues', and each parent picks among its children by, in this order:

1. the higher rank;
2. the smaller part of its share in use, for a queue that is below its share;
3. the higher priority of its next pod, as the parent sees it;
4. the smaller use relative to its share, and then relative to the cluster;
5. the older next pod.

Each pod that the caller places counts before the next is picked, so equal queues take turns.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from berthd.decide.queues.accounts import job_of, job_use
from berthd.decide.queues.membership import membership
from berthd.decide.queues.shares import Shares, shares_of
from berthd.decide.queues.usage import QueueAmounts, usage_of
from berthd.model.pausing import shared_checkpoint
from berthd.model.pod import Pod, is_system_critical, requires_its_node
from berthd.model.queues.tree import Queue
from berthd.state.session import Session

_ALMOST_AT_SHARE = 1 - 1e-9
_ABOVE_EVERY_RANK = 2**63


class PendingLane(NamedTuple):
    queue: Queue | None = None
    job: str = ""

    def order_of(self, pod: Pod) -> tuple[int, float, str]:
        """Return the pod's sort key in this lane."""
        return urgency(pod) if self.queue is None or self.queue.sorts_by_priority else (0, pod.created_at, pod.key)


Lanes = Mapping[PendingLane, Iterable[Pod]]
"""Each lane's pending pods, in the lane's order."""

_NO_QUEUE = PendingLane()


def urgency(pod: Pod) -> tuple[int, float, str]:
    """Return the key that sorts pods by priority, and then by age. A pod that has only one node counts as oldest."""
    return -pod.shape.priority, -math.inf if requires_its_node(pod) else pod.created_at, pod.key


def lane_of(session: Session, pod: Pod) -> PendingLane:
    """Return the pod's lane. System-critical pods wait outside the queues, and go before all others."""
    queue = None if session.queues is None or is_system_critical(pod) else membership(session).of(pod)
    return PendingLane(queue, job_of(pod) if queue.sorts_fairly else "") if queue else _NO_QUEUE


def lanes_of(session: Session, pods: Iterable[Pod]) -> Lanes:
    """Sort pods, given in order of `urgency`, into their lanes."""
    if session.queues is None:
        return {_NO_QUEUE: pods}
    lanes: defaultdict[PendingLane, list[Pod]] = defaultdict(list)
    for pod in pods:
        lanes[lane_of(session, pod)].append(pod)
    for lane, waiting in lanes.items():
        if lane.queue and not lane.queue.sorts_by_priority:
            waiting.sort(key=lane.order_of)
    return lanes


def standing(session: Session, queue: Queue | None, pod: Pod) -> tuple[float, int]:
    """Return the part of its share that the queue uses, up to 1, and the pod's negated priority as root sees it."""
    part, priority = 1.0, pod.shape.priority
    if is_system_critical(pod):
        return -1.0, -priority
    if queue:
        if queue.guarantor:
            part = min(part, shares_of(session).part_used(queue, usage_of(session).staying, pod.shape.requests))
        for ancestor in queue.lineage:
            priority = ancestor.priority_from_above(priority)
    return part, -priority


def in_turn(session: Session, lanes: Lanes) -> Iterator[Pod]:
    """Merge the lanes lazily. What the caller charges to the session between two pods counts for the next."""
    if len(lanes) == 1:
        return iter(next(iter(lanes.values())))
    return _Turns(session).merged(lanes)


class _Branch:
    """A queue or a job that has pending pods. It has either `pods` of its own, or `children` in a heap."""

    __slots__ = ("below_share", "children", "job", "next_pod", "pods", "priority", "queue")

    def __init__(self, queue: Queue | None, job: str = "") -> None:
        self.queue, self.job = queue, job
        self.pods: Iterator[Pod] | None = None
        self.children: list[_Entry] = []
        self.next_pod: Pod
        self.below_share: float | None = None
        """The part of its share that the next pod's guarantor uses, up to 1; None if that is further up."""
        self.priority = 0


_Entry = tuple[int, float, int, float, float, float, str, _Branch]


class _Turns:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._shares: Shares = shares_of(session)
        self._used: QueueAmounts | None = None
        """None once the caller may have changed the session."""

    def merged(self, lanes: Lanes) -> Iterator[Pod]:
        root = self._branches(lanes)
        while root.children:
            path = [root]
            while path[-1].children:
                path.append(path[-1].children[0][-1])
            yield path[-1].next_pod
            self._used = None
            while len(path) > 1:
                branch = path.pop()
                if entry := self._advance(branch):
                    heapq.heapreplace(path[-1].children, entry)
                else:
                    heapq.heappop(path[-1].children)

    def _branches(self, lanes: Lanes) -> _Branch:
        root = _Branch(None)
        by_path: dict[str, _Branch] = {}
        links: list[tuple[_Branch, _Branch]] = []

        def branch_of(queue: Queue) -> _Branch:
            if queue.parent is None:
                return root
            if queue.path not in by_path:
                by_path[queue.path] = _Branch(queue)
                links.append((branch_of(queue.parent), by_path[queue.path]))
            return by_path[queue.path]

        for (queue, job), pods in lanes.items():
            if queue and not job:
                branch = branch_of(queue)
            else:
                branch = _Branch(queue, job)
                links.append((branch_of(queue) if queue else root, branch))
            branch.pods = iter(pods)
        for parent, child in reversed(links):  # a parent's link comes before its children's
            shared_checkpoint()
            if entry := self._advance(child):
                heapq.heappush(parent.children, entry)
        return root

    def _advance(self, branch: _Branch) -> _Entry | None:
        """Move the branch on to its next pod, and return its place among its siblings; None if it has no more."""
        if branch.children:
            best = branch.children[0][-1]
            pod, below_share, priority = best.next_pod, best.below_share, best.priority
        elif branch.pods and (following := next(branch.pods, None)):
            pod, below_share, priority = following, None, following.shape.priority
        else:
            return None
        queue, rank, of_share, of_cluster = branch.queue, 0, 1.0, 0.0
        parent = queue
        if queue and branch.job:
            of_cluster = job_use(self._session, queue, branch.job, self._shares.total)
        elif queue:
            of_share, of_cluster, stays_within = self._use_of(queue, pod)
            if below_share is None and queue.guarantor is queue:
                # A pod that would take its queue above a weighted share waits for the pods that would not.
                may_lead = stays_within or not queue.settings.weights
                below_share = min(1.0, of_share if may_lead else max(of_share, _ALMOST_AT_SHARE))
            parent, rank, priority = queue.parent, queue.settings.rank, queue.priority_from_above(priority)
        elif is_system_critical(pod):
            rank = _ABOVE_EVERY_RANK
        branch.next_pod, branch.below_share, branch.priority = pod, below_share, priority
        by_priority = -priority if parent is None or parent.sorts_by_priority else 0
        by_share = 1.0 if below_share is None else below_share
        return -rank, by_share, by_priority, of_share, of_cluster, pod.created_at, pod.uid, branch

    def _use_of(self, queue: Queue, pod: Pod) -> tuple[float, float, bool]:
        """Return the queue's largest use relative to its share and to the cluster, in what the pod requests.

        The first is 1 if it has no share in them. The third value says whether the pod fits within the share.
        """
        if self._used is None:
            self._used = usage_of(self._session).staying
        used = self._used
        share, total, path = self._shares.of(queue), self._shares.total, queue.path
        of_share, of_cluster, stays_within = -1.0, 0.0, True
        for resource, amount in pod.shape.requests.items():
            in_use = used.get((path, resource), 0)
            if in_use and (part := in_use / (total.get(resource) or 1)) > of_cluster:
                of_cluster = part
            if (entitled := share.get(resource)) is not None:
                if (part := in_use / entitled if entitled else 1.0) > of_share:
                    of_share = part
                if in_use + amount > entitled:
                    stays_within = False
        return 1.0 if of_share < 0 else of_share, of_cluster, stays_within
