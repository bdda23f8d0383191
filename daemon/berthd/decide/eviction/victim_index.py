"""Keeps every pod that is on a node as a slot in numpy columns, so that all nodes can be bounded and ranked at once."""

from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from berthd.decide.eviction.protections import Spared, protections_of
from berthd.decide.eviction.subsets import Subset
from berthd.decide.queues.membership import Membership, QueueIndex, queue_index
from berthd.model.batch.colocation_node import is_batch_pod
from berthd.model.groups import ALLOW_PREEMPTION
from berthd.model.pod import Pod
from berthd.model.queues.tree import Queue, application_of
from berthd.state.session import Session
from berthd.state.table import NodeTable

_PODS_PER_STEP = 200
_SUBSETS_KEPT = 6

_Application = tuple[str, str]
"""Its namespace and its name."""


class VictimClass(NamedTuple):
    """Pods that victim selection cannot tell apart, but for their size, age and application."""

    protections: tuple[Spared, ...]
    queue: Queue | None = None
    priority: int = 0
    priority_class: str = ""
    allows_preemption: str = ""
    is_batch: bool = False


class VictimTraits(NamedTuple):
    """A victim class, with its queue's rank in place of the queue. Thousands of classes have only a few of these."""

    protections: tuple[Spared, ...]
    queue_rank: int
    priority: int
    priority_class: str
    allows_preemption: str
    is_batch: bool


class VictimIndex(QueueIndex):
    def __init__(self, members: Membership) -> None:
        super().__init__(members)
        self.slots: dict[tuple[str, str], int] = {}
        """By uid and node."""
        self.pods: list[Pod | None] = []
        self.victim_classes: dict[VictimClass, int] = {}
        """The numbers of those that have pods. Number 0 is for empty slots."""
        self.class_sizes = [0]
        self.class_of_number: dict[int, VictimClass] = {}
        self.traits: dict[VictimTraits, int] = {}
        """Each with its number. Number 0 is for the classes that have no pods."""
        self.leaves = [queue for queue in members.tree.queues.values() if queue.is_leaf] if members.tree else []
        """The tree's leaves, and every created one that has had a pod."""
        self.class_traits, self.class_leaves = np.zeros(1, np.intp), np.full(1, -1, np.intp)
        """By class, the number of its traits, and its position in `leaves` or -1."""
        self.class_priorities = np.zeros(1)
        self.codes = np.zeros(0, np.intp)
        """Twice the number of the pod's class, plus one for an originator: its application's oldest pod."""
        self.created_at = np.zeros(0)
        self._requests: dict[str, NDArray[np.float64]] = {}
        self._node_numbers: dict[str, int] = {}
        self._nodes = np.zeros(0, np.intp)
        self._rows: tuple[NodeTable | None, NDArray[np.intp]] = None, self._nodes
        self._subsets: dict[bytes, Subset] = {}
        self._leaf_numbers = {leaf: number for number, leaf in enumerate(self.leaves)}
        self._free_slots: list[int] = []
        self._free_numbers: list[int] = []
        self._applications: dict[_Application, dict[int, tuple[float, str]]] = {}
        self._originators: dict[_Application, int] = {}
        self._stale_applications: set[_Application] = set()
        self._unindexed: dict[tuple[str, str], Pod | None] = {}

    def count_in(self, members: Membership, pod: Pod, times: int) -> None:
        self._unindexed[pod.uid, pod.node] = pod if times > 0 else None

    def requests(self, resource: str) -> NDArray[np.float64]:
        """Return each slot's request as a float, which is exact enough for bounds only."""
        if resource not in self._requests:
            self._requests[resource] = np.zeros(len(self.codes))
        return self._requests[resource]

    def subset(self, by_code: NDArray[np.bool_], table: NodeTable) -> Subset:
        """Return the pods whose code is marked."""
        if self._rows[0] is not table or len(self._rows[1]) != len(self._node_numbers):
            self._rows = table, np.array([table.rows.get(name, 0) for name in self._node_numbers], np.intp)
            self._subsets.clear()
        key = by_code.tobytes()
        if key not in self._subsets:
            if len(self._subsets) >= _SUBSETS_KEPT:
                del self._subsets[next(iter(self._subsets))]
            slots = by_code[self.codes].nonzero()[0]
            rows = self._rows[1][self._nodes[slots]]
            self._subsets[key] = Subset(slots, rows, len(table), self.codes, self.created_at, self.requests)
        return self._subsets[key]

    def sync(self) -> Generator[None, None, None]:
        """Bring the columns up to date, in steps: the first time there is a whole cluster to read."""
        while self._unindexed:
            self._subsets.clear()
            for _ in range(min(len(self._unindexed), _PODS_PER_STEP)):
                place, pod = self._unindexed.popitem()
                if (slot := self.slots.pop(place, None)) is not None:
                    self._vacate(slot)
                if pod:
                    self.slots[place] = self._occupy(pod)
            yield
        while self._stale_applications:
            self._subsets.clear()
            application = self._stale_applications.pop()
            if ages := self._applications.get(application):
                self._set_originator(application, min(ages, key=ages.__getitem__))
            yield

    def _class_of(self, pod: Pod) -> VictimClass:
        protections = protections_of(self.members, pod)
        if pod.leaving or pod.reserved_for or pod.binding:
            return VictimClass(protections)
        allows = pod.annotations.get(ALLOW_PREEMPTION, "").lower()
        allows = allows if allows in ("true", "false") else ""
        return VictimClass(
            protections, self.members.of(pod), pod.shape.priority, pod.shape.priority_class, allows, is_batch_pod(pod)
        )

    def _occupy(self, pod: Pod) -> int:
        if not self._free_slots:
            self._grow()
        slot, victim_class = self._free_slots.pop(), self._class_of(pod)
        number = self.victim_classes.get(victim_class)
        if number is None:
            number = self._add_class(victim_class)
        self.class_sizes[number] += 1
        self.pods[slot], self.codes[slot], self.created_at[slot] = pod, 2 * number, pod.created_at
        self._nodes[slot] = self._node_numbers.setdefault(pod.node, len(self._node_numbers))
        for resource, amount in pod.shape.requests.items():
            self.requests(resource)[slot] = amount
        if self._has_application(pod):
            application = pod.namespace, application_of(pod)
            ages = self._applications.setdefault(application, {})
            ages[slot] = pod.created_at, pod.key
            eldest = self._originators.get(application)
            if application not in self._stale_applications and (eldest is None or ages[slot] < ages[eldest]):
                self._set_originator(application, slot)
        return slot

    def _add_class(self, victim_class: VictimClass) -> int:
        if not self._free_numbers:
            size = len(self.class_sizes)
            more = size // 8 + 1
            self._free_numbers += range(size + more - 1, size - 1, -1)
            self.class_sizes += [0] * more
            self.class_traits, self.class_leaves, self.class_priorities = (
                np.pad(self.class_traits, (0, more)),
                np.pad(self.class_leaves, (0, more), constant_values=-1),
                np.pad(self.class_priorities, (0, more)),
            )
        number = self.victim_classes[victim_class] = self._free_numbers.pop()
        self.class_of_number[number] = victim_class
        protections, queue, priority, priority_class, allows_preemption, is_batch = victim_class
        if queue and queue not in self._leaf_numbers:
            self._leaf_numbers[queue] = len(self.leaves)
            self.leaves.append(queue)
        traits = VictimTraits(
            protections, queue.settings.rank if queue else 0, priority, priority_class, allows_preemption, is_batch
        )
        self.class_traits[number] = self.traits.setdefault(traits, len(self.traits) + 1)
        self.class_leaves[number] = self._leaf_numbers[queue] if queue else -1
        self.class_priorities[number] = priority
        return number

    def _vacate(self, slot: int) -> None:
        pod, number = self.pods[slot], int(self.codes[slot]) // 2
        assert pod
        self.class_sizes[number] -= 1
        if not self.class_sizes[number]:
            del self.victim_classes[self.class_of_number.pop(number)]
            self.class_traits[number] = 0
            self._free_numbers.append(number)
        self.pods[slot], self.codes[slot] = None, 0
        self._free_slots.append(slot)
        for resource in pod.shape.requests:
            self._requests[resource][slot] = 0
        if self._has_application(pod):
            application = pod.namespace, application_of(pod)
            del self._applications[application][slot]
            if not self._applications[application]:
                del self._applications[application]
            if self._originators.get(application) == slot:
                del self._originators[application]
                self._stale_applications.add(application)

    def _has_application(self, pod: Pod) -> bool:
        return self.members.tree is not None and not pod.reserved_for and self.members.policy.schedules(pod)

    def _set_originator(self, application: _Application, slot: int) -> None:
        if (former := self._originators.get(application)) is not None:
            self.codes[former] &= ~1
        self._originators[application] = slot
        self.codes[slot] |= 1

    def _grow(self) -> None:
        size = len(self.pods)
        more = max(len(self._unindexed) + 1, size // 8, 16)

        def grown(column: NDArray[Any]) -> NDArray[Any]:
            return np.concatenate((column, np.zeros(more, column.dtype)))

        self.codes, self.created_at, self._nodes = grown(self.codes), grown(self.created_at), grown(self._nodes)
        self._requests = {resource: grown(column) for resource, column in self._requests.items()}
        self.pods += [None] * more
        self._free_slots += range(size + more - 1, size - 1, -1)


def victim_index_of(session: Session) -> Generator[None, None, VictimIndex]:
    """Return the session's index, which stays up to date until it is next asked for."""
    index = queue_index(session, VictimIndex)
    yield from index.sync()
    return index
