"""Works out which of a pod's resources the kubelet would align to NUMA zones."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from berthd.kubelet.machine import Machine
from berthd.model.formats.quantity import CPU, MEMORY, Resources
from berthd.model.formats.selectors import REMEMBERED_WORKLOADS
from berthd.model.shape import Container, Role, Shape
from berthd.model.topology.report import is_device, is_memory

POD_LEVEL_MANAGERS = "PodLevelResourceManagers"
"""The kubelet's feature gate that aligns pods with `spec.resources` too. Reports list it among the options."""

Amounts = tuple[tuple[str, int], ...]


class AlignmentRequest(Struct, frozen=True, gc=False, cache_hash=True):
    """What one container asks to have aligned, or the whole pod under the scope `pod`."""

    role: Role
    cpus: int = 0
    memory: Amounts = ()
    """Hugepages too."""
    devices: Amounts = ()

    @property
    def amounts(self) -> Amounts:
        return (((CPU, self.cpus),) if self.cpus else ()) + self.memory + self.devices


class AlignmentDemand(Struct, frozen=True, gc=False, cache_hash=True):
    """What a pod asks to have aligned. It is equal for pods that the kubelet's resource managers treat alike."""

    requests: tuple[AlignmentRequest, ...]
    """One for each of the shape's containers."""
    peak: AlignmentRequest
    """The most that is in use at once."""
    lasting: Amounts
    """What sidecars and apps hold: the least that the pod keeps."""
    most: Amounts
    """The most that it can keep, which is when nothing is reused from its init containers."""
    pod_level: "tuple[AlignmentDemand | None, AlignmentDemand | None] | None" = None
    """For a Guaranteed pod with `spec.resources`: its demands under `POD_LEVEL_MANAGERS`, in either scope."""

    @property
    def has_init(self) -> bool:
        return self.lasting != self.most


def _request(role: Role, amounts: Mapping[str, int]) -> AlignmentRequest:
    asked = sorted(item for item in amounts.items() if item[1])
    memory = tuple(item for item in asked if is_memory(item[0]))
    return AlignmentRequest(role, amounts.get(CPU, 0), memory, tuple(item for item in asked if is_device(item[0])))


@lru_cache(maxsize=REMEMBERED_WORKLOADS)
def _demand(requests: tuple[AlignmentRequest, ...]) -> AlignmentDemand | None:
    lasting, init_peak, most = Counter[str](), Counter[str](), Counter[str]()
    for request in requests:
        amounts = Counter(dict(request.amounts))
        most += amounts
        if request.role is Role.INIT:
            init_peak |= lasting + amounts
        else:
            lasting += amounts
    if not most:
        return None
    of_apps = {name for request in requests if request.role is Role.APP for name, _ in request.memory}
    peak = {name: amount for name, amount in (lasting | init_peak).items() if name in of_apps or not is_memory(name)}
    return AlignmentDemand(
        requests, _request(Role.APP, peak), tuple(sorted(lasting.items())), tuple(sorted(most.items()))
    )


@lru_cache(maxsize=REMEMBERED_WORKLOADS)
def demand_of(shape: Shape) -> AlignmentDemand | None:
    """Return what a node that aligns everything would align for the pod, or None if that is nothing."""
    if shape.qos != "Guaranteed":
        has_devices = any(is_device(name) for container in shape.containers for name in container.limits)
        return _demand_with(shape, lambda container: {}) if has_devices else None
    if not shape.pod_level_requests:
        return _demand_with(shape, lambda container: container.requests)
    # Under the pod scope the containers share one pool, which is charged here to the first app container.
    first_app = next((container for container in shape.containers if container.role is Role.APP), None)
    by_scope = (
        _demand_with(shape, lambda container: container.requests if _is_guaranteed(container) else {}),
        _demand_with(shape, lambda container: shape.pod_level_requests if container is first_app else {}),
    )
    devices_only = _demand_with(shape, lambda container: {}) or AlignmentDemand((), AlignmentRequest(Role.APP), (), ())
    return replace(devices_only, pod_level=by_scope)


def _is_guaranteed(container: Container) -> bool:
    return all(0 < container.requests.get(name, 0) == container.limits.get(name) for name in (CPU, MEMORY))


def _demand_with(shape: Shape, pinned: Callable[[Container], Resources]) -> AlignmentDemand | None:
    """Return the demand for each container's devices, and for the memory and whole CPUs in what `pinned` gives."""
    requests = []
    for container in shape.containers:
        amounts = {name: amount for name, amount in container.limits.items() if is_device(name)}
        amounts |= {name: amount for name, amount in pinned(container).items() if is_memory(name)}
        cpus, fraction = divmod(pinned(container).get(CPU, 0), 1000)
        amounts[CPU] = 0 if fraction else cpus
        requests.append(_request(container.role, amounts))
    return _demand(tuple(requests))


def aligned_on(machine: Machine, demand: AlignmentDemand | None) -> AlignmentDemand | None:
    """Return the part of a demand that this machine's kubelet aligns."""
    if demand and demand.pod_level and POD_LEVEL_MANAGERS in machine.options:
        demand = demand.pod_level[1 if machine.pod_scope else 0]
    return narrowed(demand, machine.aligned) if demand else None


@lru_cache(maxsize=REMEMBERED_WORKLOADS)
def narrowed(demand: AlignmentDemand, aligned: frozenset[str]) -> AlignmentDemand | None:
    """Return the part of a demand that is for these resources."""
    return _demand(
        tuple(
            _request(request.role, {name: amount for name, amount in request.amounts if name in aligned})
            for request in demand.requests
        )
    )
