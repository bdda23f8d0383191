"""Whose turn it is: the queue furthest below its guarantee, and otherwise the most urgent pod."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from berthd.decide.queues.membership import membership
from berthd.decide.queues.usage import guarantee_share, usage_of
from berthd.model.pod import Pod
from berthd.model.queues.tree import Queue
from berthd.state.session import Session

Lanes = Mapping[Queue | None, Iterable[Pod]]
"""Each queue's pending pods, in order of `urgency`."""


def urgency(pod: Pod) -> tuple[int, float, str]:
    """Sorts by priority, then age."""
    return -pod.shape.priority, pod.created_at, pod.key


def lanes_of(session: Session, pods: Iterable[Pod]) -> Lanes:
    if session.queues is None:
        return {None: pods}
    members, lanes = membership(session), defaultdict(list)
    for pod in pods:
        lanes[members.of(pod)].append(pod)
    return lanes


def standing(session: Session, queue: Queue | None, pod: Pod) -> tuple[float, int]:
    """Lower goes first: the share of its guarantee that the queue uses, up to 1; then priority as root sees it."""
    share, priority = 1.0, pod.shape.priority
    if queue:
        if queue.guarantor:
            share = min(share, guarantee_share(queue, usage_of(session).staying, pod.shape.requests))
        for each in queue.lineage:
            priority = each.priority_from_above(priority)
    return share, -priority


def in_turn(session: Session, lanes: Lanes) -> Iterator[Pod]:
    """Merge the lanes lazily. What the caller charges to the session between two pods counts for the next."""
    if len(lanes) == 1:
        return iter(next(iter(lanes.values())))
    return _merged(session, lanes)


def _merged(session: Session, lanes: Lanes) -> Iterator[Pod]:
    heap: list[tuple[tuple[float, int], float, str, Pod, Queue | None, Iterator[Pod]]] = []

    def advance(queue: Queue | None, pods: Iterator[Pod]) -> None:
        if pod := next(pods, None):
            heapq.heappush(heap, (standing(session, queue, pod), pod.created_at, pod.uid, pod, queue, pods))

    for queue, pods in lanes.items():
        advance(queue, iter(pods))
    while heap:
        known, created_at, uid, pod, queue, rest = heapq.heappop(heap)
        # A sibling may have used up a guarantee that they share.
        if queue and queue.guarantor is not queue and (fresh := standing(session, queue, pod)) > known:
            heapq.heappush(heap, (fresh, created_at, uid, pod, queue, rest))
            continue
        yield pod
        advance(queue, rest)
