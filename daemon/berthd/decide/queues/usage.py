"""What each queue uses. A parent's figure is the sum of its leaves', and held room counts as used."""

from collections import defaultdict
from collections.abc import Iterable

from berthd.decide.queues.membership import Membership, QueueIndex, asks_alike, queue_index
from berthd.model.formats.quantity import POD_COUNT, Resources
from berthd.model.pod import Pod
from berthd.model.queues.tree import Queue
from berthd.model.shape import Shape
from berthd.state.session import Session


class QueueAmounts(defaultdict[tuple[str, str], int]):
    """Amounts by queue path and resource. What is added to a leaf is added to its ancestors too."""

    def __init__(self) -> None:
        super().__init__(int)

    def add(self, leaf: Queue | None, requests: Resources, times: int = 1) -> None:
        for queue in leaf.lineage if leaf else ():
            path = queue.path
            for resource, amount in requests.items():
                self[path, resource] += times * amount

    def add_pods(self, members: Membership, pods: Iterable[Pod], times: int = 1) -> None:
        for pod in pods:
            self.add(members.of(pod), pod.shape.requests, times)

    def of(self, queue: Queue, resource: str) -> int:
        return self.get((queue.path, resource), 0)

    def by_path(self) -> dict[str, dict[str, int]]:
        """Return the amounts that are not zero, grouped by queue."""
        grouped: dict[str, dict[str, int]] = {}
        for (path, resource), amount in self.items():
            if amount:
                grouped.setdefault(path, {})[resource] = amount
        return {path: dict(sorted(amounts.items())) for path, amounts in grouped.items()}


class Usage(QueueIndex):
    def __init__(self, members: Membership) -> None:
        super().__init__(members)
        self.charged = QueueAmounts()
        self.staying = QueueAmounts()
        """Like `charged`, without the pods that are terminating or being evicted."""
        self.leaves: dict[str, Queue] = {}
        """By path, the leaves that have pods."""
        self.changed_leaves: dict[str, Queue] = {}
        """The leaves whose use has changed since `Borrowers` last read it."""
        self._unsummed: defaultdict[tuple[str, Shape, bool], int] = defaultdict(int)
        self._unsummed_leaves: dict[str, Queue] = {}
        """By path, which is quicker to hash than a queue."""

    def count_in(self, members: Membership, pod: Pod, times: int) -> None:
        if queue := members.of(pod):
            self._unsummed[queue.path, pod.shape, pod.frees_room] += times
            self._unsummed_leaves[queue.path] = queue

    def counts_alike(self, pod: Pod, other: Pod) -> bool:
        return asks_alike(pod, other) and pod.frees_room == other.frees_room

    def sum_up(self) -> None:
        """Apply the counted changes. Replicas are added together."""
        for (path, shape, leaving), times in self._unsummed.items():
            if times:
                queue = self._unsummed_leaves[path]
                self.charged.add(queue, shape.requests, times)
                if not leaving:
                    self.staying.add(queue, shape.requests, times)
                self.changed_leaves[path] = queue
                if self.charged[path, POD_COUNT]:
                    self.leaves[path] = queue
                else:
                    self.leaves.pop(path, None)
        self._unsummed.clear()
        self._unsummed_leaves.clear()


def usage_of(session: Session) -> Usage:
    """Return every queue's use. It is up to date until the session next changes."""
    usage = queue_index(session, Usage)
    usage.sum_up()
    return usage


def broken_guarantee(
    leaf: Queue, used: QueueAmounts, change: QueueAmounts, resources: Iterable[str]
) -> tuple[Queue, str] | None:
    """Return the first queue, from the leaf up, that the change would take below its guarantee, or further below."""
    for queue in leaf.lineage:
        for resource, guaranteed in queue.settings.guaranteed.items():
            difference = change.of(queue, resource)
            if difference < 0 and resource in resources and used.of(queue, resource) + difference < guaranteed:
                return queue, resource
    return None
