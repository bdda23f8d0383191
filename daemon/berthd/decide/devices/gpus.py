"""Counts the free GPUs of every node, whether a device plugin advertises them or a DRA driver publishes them.

Amounts are thousandths of one GPU. They only rank nodes: the filters decide what fits. So they leave out the selectors
of single requests, the counters of partitions, and claims that no pod on the node holds.
"""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from berthd.decide.devices.holdings import equal_devices_on
from berthd.decide.devices.search import share_of
from berthd.model.devices.claims import EXTENDED_RESOURCES, ClaimSpec
from berthd.model.devices.classes import DEVICE_CLASSES, IMPLICIT_RESOURCE_PREFIX, DeviceClass, quota_resource
from berthd.model.devices.slices import Device, DeviceCapacity
from berthd.model.formats.quantity import CPU, MEMORY
from berthd.model.formats.selectors import REMEMBERED_WORKLOADS
from berthd.model.pausing import shared_checkpoint
from berthd.model.pod import Pod
from berthd.model.policy.devices import DevicesSection
from berthd.model.shape import Shape
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.views import View

WHOLE_GPU = 1000


class GpuKind(Struct, frozen=True, gc=False, cache_hash=True):
    """GPUs that pods ask for by the same name, and of which a request takes the same share."""

    resource: str
    """A device plugin's resource, or the name under which the devices of a class are counted."""
    device_class: DeviceClass | None = None
    driver: str = ""
    shared_capacity: tuple[tuple[str, DeviceCapacity], ...] = ()
    """Empty unless pods can share one."""


class GpuPodSize(NamedTuple):
    """What a pod asks of a node with one kind of GPU. `gpus` is 0 if it asks for none of that kind."""

    cpu_milli: int
    memory_bytes: int
    gpus: int
    thousandths: int
    """Of each of them."""


PodRequests = tuple[Shape, tuple[ClaimSpec, ...]]


def requests_of(pod: Pod) -> PodRequests:
    claims = (entry.claim for entry in pod.resource_claims if entry.name != EXTENDED_RESOURCES)
    return pod.shape, tuple(claim.spec for claim in claims if claim)


@lru_cache(maxsize=REMEMBERED_WORKLOADS)
def size_on(kind: GpuKind, requests: PodRequests) -> GpuPodSize:
    """Return the pod's size. Of alternatives the first counts, and of different shares the largest."""
    (shape, claims), device_class = requests, kind.device_class
    names = [kind.resource]
    if device_class:
        names = [device_class.extended_resource, IMPLICIT_RESOURCE_PREFIX + device_class.name]
    gpus = sum(shape.requests.get(name, 0) - shape.device_requests.get(name, 0) for name in names)
    thousandths = WHOLE_GPU if gpus else 0
    model = Device((kind.driver, "", ""), "", None, capacity=dict(kind.shared_capacity), is_shareable=True)
    for request in (alternatives[0] for spec in claims for alternatives in spec.requests):
        if device_class and request.device_class == device_class.name and not request.admin_access:
            share = share_of(model, request) if kind.shared_capacity else None
            gpus += request.count or 1
            thousandths = max(thousandths, 1, *(_thousandths(model, share) if share else [WHOLE_GPU]))
    return GpuPodSize(shape.requests.get(CPU, 0), shape.requests.get(MEMORY, 0), gpus, thousandths)


def _thousandths(device: Device, amounts: Mapping[str, int]) -> list[int]:
    capacity = device.capacity
    return [amount * WHOLE_GPU // total for name, amount in amounts.items() if (total := capacity[name].total)]


def free_thousandths(device: Device, left: Mapping[str, int] | None) -> int:
    """Return how much of a device is free, by its scarcest capacity."""
    return 0 if left is None else max(0, min(_thousandths(device, left), default=WHOLE_GPU))


class FreeGpus:
    """One kind's columns. They are 0 for the nodes without it."""

    def __init__(self, rows: int) -> None:
        self.total, self.idle, self.free = np.zeros((3, rows))
        """GPUs, in all, wholly free, and free with the parts of shared ones."""
        self.partly_free = np.zeros((rows, 0), np.intp)
        """The thousandths that are free on each GPU that is partly in use, padded with 0."""

    def put(self, row: int, total: int, idle: int, partly_free: Sequence[int] = ()) -> None:
        self.total[row], self.idle[row], self.free[row] = total, idle, idle + sum(partly_free) / WHOLE_GPU
        width = self.partly_free.shape[1]
        if len(partly_free) > width:
            self.partly_free = np.pad(self.partly_free, ((0, 0), (0, len(partly_free) - width)))
        self.partly_free[row] = [*partly_free, *[0] * (width - len(partly_free))]

    def has_part_for(self, thousandths: int) -> NDArray[np.bool_]:
        """Return the nodes where a GPU that is already in use has that much free."""
        found: NDArray[np.bool_] = self.partly_free.max(axis=1, initial=0) >= thousandths
        return found


@lru_cache(maxsize=1024)
def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


class Gpus(View):
    ignores_use = True

    def __init__(self, section: DevicesSection, classes: tuple[DeviceClass, ...]) -> None:
        self._section, self._classes = section, classes
        self.rebuild(())

    def rebuild(self, states: Sequence[NodeState]) -> None:
        self.kinds: dict[GpuKind, FreeGpus] = {}
        self.on_node: list[Mapping[GpuKind, tuple[Device, ...]]] = [{}] * len(states)
        """By row: the node's kinds, each with its devices unless it is a device plugin's."""
        self._read_from: list[tuple[object, object]] = [(None, None)] * len(states)
        self.update(range(len(states)), states)

    def update(self, rows: Iterable[int], states: Sequence[NodeState]) -> None:
        for row in rows:
            state, (node, devices) = states[row], self._read_from[row]
            if node is not state.node or devices is not state.devices:
                self._read_kinds(row, state)
            if self.on_node[row]:
                self._count(row, state)

    def _read_kinds(self, row: int, state: NodeState) -> None:
        shared_checkpoint()
        node, section = state.node, self._section
        found: dict[GpuKind, tuple[Device, ...]] = {
            GpuKind(name): ()
            for name, amount in node.allocatable.items()
            if "/" in name and amount and name not in node.from_devices and _matches(name, section.gpu_resources)
        }
        for device_class in self._classes:
            if state.devices and (resource := quota_resource(device_class.name)) in node.from_devices:
                matching = state.devices.matching(device_class.selectors).devices
                if gpus := tuple(one for one in matching if one.node and _matches(one.id[0], section.gpu_drivers)):
                    capacity = tuple(gpus[0].capacity.items()) if gpus[0].is_shareable else ()
                    found[GpuKind(resource, device_class, gpus[0].id[0], capacity)] = gpus
        for kind in self.on_node[row].keys() - found.keys():
            self.kinds[kind].put(row, 0, 0)
            if not self.kinds[kind].total.any():
                del self.kinds[kind]
        for kind in found.keys() - self.kinds.keys():
            self.kinds[kind] = FreeGpus(len(self.on_node))
        self.on_node[row], self._read_from[row] = found, (node, state.devices)

    def _count(self, row: int, state: NodeState) -> None:
        shared_checkpoint()
        for kind, devices in self.on_node[row].items():
            if devices:
                free = []
                for equal in equal_devices_on(state):
                    free += [free_thousandths(equal.example, equal.left)] * len(equal.devices.intersection(devices))
                partly_free = sorted(amount for amount in free if 0 < amount < WHOLE_GPU)
                self.kinds[kind].put(row, len(devices), free.count(WHOLE_GPU), partly_free)
            else:
                self.kinds[kind].put(row, state.node.allocatable[kind.resource], max(0, state.free(kind.resource)))


def _all_classes(classes: Mapping[str, DeviceClass]) -> tuple[DeviceClass, ...]:
    return tuple(classes.values())


def gpus_of(session: Session) -> Gpus:
    section, classes = session.policy.devices, session.derived(DEVICE_CLASSES, _all_classes)
    return session.view((Gpus, section, classes), lambda: Gpus(section, classes))


def gpu_kinds(session: Session) -> list[GpuKind]:
    """Return the kinds that the cluster has. Where it has none, this is all that a session spends on GPUs."""
    if gpu_kinds not in session.scratch:
        session.scratch[gpu_kinds] = sorted(gpus_of(session).kinds, key=repr)
    kinds: list[GpuKind] = session.scratch[gpu_kinds]
    return kinds


def gpu_sizes(session: Session, pod: Pod) -> dict[GpuKind, GpuPodSize]:
    """Return the pod's size for each kind of the cluster's GPUs that it asks for."""
    requests = requests_of(pod)
    return {kind: size for kind in gpu_kinds(session) if (size := size_on(kind, requests)).gpus}


def nodes_with_gpus(session: Session) -> NDArray[np.bool_]:
    if nodes_with_gpus not in session.scratch:
        session.scratch[nodes_with_gpus] = np.fromiter(map(bool, gpus_of(session).on_node), np.bool_)
    found: NDArray[np.bool_] = session.scratch[nodes_with_gpus]
    return found
