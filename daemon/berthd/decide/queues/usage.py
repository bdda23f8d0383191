"""What each queue uses. A parent's figure is the sum of its leaves', and held room counts as used."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from berthd.decide.queues.membership import Membership, QueueIndex, queue_index
from berthd.model.formats.quantity import Resources
from berthd.model.pod import Pod
from berthd.model.queues.tree import Queue
from berthd.model.shape import Shape
from berthd.state.session import Session


class QueueAmounts(defaultdict[tuple[str, str], int]):
    """By queue path and resource."""

    def __init__(self) -> None:
        super().__init__(int)

    def add(self, leaf: Queue | None, requests: Resources, times: int = 1) -> None:
        for queue in leaf.lineage if leaf else ():
            for resource, amount in requests.items():
                self[queue.path, resource] += times * amount

    def add_pods(self, members: Membership, pods: Iterable[Pod], times: int = 1) -> None:
        for pod in pods:
            self.add(members.of(pod), pod.shape.requests, times)

    def of(self, queue: Queue, resource: str) -> int:
        return self.get((queue.path, resource), 0)


class Usage(QueueIndex):
    def __init__(self, members: Membership) -> None:
        super().__init__(members)
        self.charged, self.staying = QueueAmounts(), QueueAmounts()
        """With and without the pods that are leaving."""
        self.leaves: Counter[Queue] = Counter()
        """The leaves that have pods, and how many."""
        self._unsummed: defaultdict[tuple[Queue, Shape, bool], int] = defaultdict(int)

    def count_in(self, members: Membership, pod: Pod, times: int) -> None:
        if queue := members.of(pod):
            self._unsummed[queue, pod.shape, pod.frees_room] += times

    def sum_up(self) -> None:
        """Replicas are added together, and a pod whose status alone changed cancels out."""
        for (queue, shape, leaving), times in self._unsummed.items():
            if times:
                self.charged.add(queue, shape.requests, times)
                if not leaving:
                    self.staying.add(queue, shape.requests, times)
                self.leaves[queue] += times
                if not self.leaves[queue]:
                    del self.leaves[queue]
        self._unsummed.clear()


def usage_of(session: Session) -> Usage:
    """Up to date until the session next changes."""
    usage = queue_index(session, Usage)
    usage.sum_up()
    return usage


def excesses(
    leaf: Queue, used: QueueAmounts, change: QueueAmounts, resources: Iterable[str]
) -> Iterator[tuple[Queue, str, int]]:
    """By how much the change would leave each queue from the leaf up over its maximum, in these resources."""
    for queue in leaf.limited:
        for resource, maximum in queue.settings.maximum.items():
            over = used.of(queue, resource) + change.of(queue, resource) - maximum
            if over > 0 and resource in resources:
                yield queue, resource, over


def broken_guarantee(
    leaf: Queue, used: QueueAmounts, change: QueueAmounts, resources: Iterable[str]
) -> tuple[Queue, str] | None:
    """A queue from the leaf up that the change would take below its guarantee, or further below it."""
    for queue in leaf.lineage:
        for resource, guaranteed in queue.settings.guaranteed.items():
            difference = change.of(queue, resource)
            if difference < 0 and resource in resources and used.of(queue, resource) + difference < guaranteed:
                return queue, resource
    return None


def guarantee_share(leaf: Queue, used: QueueAmounts, resources: Iterable[str]) -> float:
    """The largest share of its guarantee that the queue uses in these resources; 1 if it is guaranteed none of them."""
    queue = leaf.guarantor
    if queue is None:
        return 1.0
    named = (each for each in queue.settings.guaranteed.items() if each[0] in resources)
    return max((used.of(queue, resource) / amount if amount else 1.0 for resource, amount in named), default=1.0)
