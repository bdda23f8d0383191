"""Works out what a pod takes from its node. Sums are made in billionths and rounded once, at the end."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from msgspec import Struct

from berthd.model.formats.quantity import CPU, MEMORY, Quantity, Resources, added, nanos_to_amount, parse_resource_nanos
from berthd.model.formats.selectors import REMEMBERED_WORKLOADS
from berthd.model.pod_json import ContainerStatusJson, Requirements, SpecJson

Nanos = Mapping[str, int]
_Quantities = Iterable[tuple[str, Quantity]]


class ParsedRequirements(Struct, frozen=True, gc=False):
    """A container's or a pod's `resources`. A lone limit is copied into the requests, as the API server does."""

    request_nanos: Nanos
    limit_nanos: Nanos
    requests: Resources
    limits: Resources


def _nanos(quantities: _Quantities) -> Nanos:
    return {resource: parse_resource_nanos(resource, quantity) for resource, quantity in quantities}


def _amounts(nanos: Nanos) -> Resources:
    return {resource: nanos_to_amount(resource, value) for resource, value in nanos.items()}


@lru_cache(maxsize=REMEMBERED_WORKLOADS)
def _parsed(requests: _Quantities, limits: _Quantities) -> ParsedRequirements:
    limit_nanos = _nanos(limits)
    request_nanos = {**limit_nanos, **_nanos(requests)}
    return ParsedRequirements(request_nanos, limit_nanos, _amounts(request_nanos), _amounts(limit_nanos))


def parsed(resources: Requirements) -> ParsedRequirements:
    """Parse the quantities. Unlike pods often have equal sidecars, which share the result."""
    return _parsed(tuple(resources.requests.items()), tuple(resources.limits.items()))


def _largest(first: Nanos, second: Nanos) -> Nanos:
    if not second:
        return first
    return {resource: max(first.get(resource, 0), second.get(resource, 0)) for resource in {**first, **second}}


def _pod_total(spec: SpecJson, by_container: Sequence[Nanos]) -> Nanos:
    """Return the most that the containers need at any one time, or the pod-level requests where it has them.

    `by_container` has the init containers first.
    """
    running: Nanos = {}
    init_peak: Nanos = {}
    for container, nanos in zip(spec.init_containers, by_container, strict=False):
        if container.restart_policy == "Always":
            running = added(running, nanos)
        else:
            init_peak = _largest(init_peak, added(running, nanos))
    for nanos in by_container[len(spec.init_containers) :]:
        running = added(running, nanos)
    total = _largest(running, init_peak)
    if not spec.resources:
        return total
    pod_level = {
        resource: nanos
        for resource, nanos in parsed(spec.resources).request_nanos.items()
        if (resource in (CPU, MEMORY) or resource.startswith("hugepages-"))
        and (resource in spec.resources.requests or resource not in total)
    }
    return {**total, **pod_level}


def _with_overhead(spec: SpecJson, total: Nanos) -> Nanos:
    return added(total, _nanos(spec.overhead.items())) if spec.overhead else total


def declared_nanos(spec: SpecJson, containers: Sequence[ParsedRequirements]) -> Nanos:
    """Return what the spec alone requests. `containers` has the init containers first."""
    return _with_overhead(spec, _pod_total(spec, [container.request_nanos for container in containers]))


def has_figures(status: ContainerStatusJson) -> bool:
    return status.resources is not None or bool(status.allocated_resources)


def _held(status: ContainerStatusJson) -> Nanos:
    in_force = _nanos(status.resources.requests.items()) if status.resources else {}
    return _largest(in_force, _nanos(status.allocated_resources.items()))


def effective_nanos(
    spec: SpecJson, pod_status: ContainerStatusJson, statuses: Iterable[ContainerStatusJson], resize_infeasible: bool
) -> Nanos:
    """Return what kube-scheduler charges. Where no status has figures, that is `declared_nanos`.

    During a resize it is the largest of what the spec requests, what the kubelet has allocated, and what is in force.
    A resize that the kubelet has found infeasible does not count. `pod_status` has the figures of the pod as a whole.
    """
    by_name, by_container = {status.name: status for status in statuses}, []
    for container in spec.init_containers + spec.containers:
        nanos, status = parsed(container.resources).request_nanos, by_name.get(container.name)
        if status and has_figures(status):
            nanos = _held(status) if resize_infeasible else _largest(_held(status), nanos)
        by_container.append(nanos)
    total = _pod_total(spec, by_container)
    total = {**total, **_held(pod_status)} if resize_infeasible else _largest(total, _held(pod_status))
    return _with_overhead(spec, total)


def qos_class(spec: SpecJson, containers: Sequence[ParsedRequirements]) -> str:
    """Return the QoS class by Kubernetes' rule, for a pod whose status does not give it."""
    parts = [pod_level] if spec.resources and (pod_level := parsed(spec.resources)).requests else containers
    pairs = [
        (part.request_nanos.get(resource, 0), part.limit_nanos.get(resource, 0))
        for part in parts
        for resource in (CPU, MEMORY)
    ]
    if not any(request or limit for request, limit in pairs):
        return "BestEffort"
    return "Guaranteed" if all(request == limit > 0 for request, limit in pairs) else "Burstable"
