"""Works out what a pod takes from its node. Sums are made in billionths and rounded once, at the end."""

from collections.abc import Callable, Mapping

from berthd.model.formats.quantity import CPU, MEMORY, Quantity, added, parse_resource_nanos
from berthd.model.pod_json import ContainerJson, ContainerStatusJson, Requirements, SpecJson

Nanos = dict[str, int]


def _nanos(quantities: Mapping[str, Quantity]) -> Nanos:
    return {resource: parse_resource_nanos(resource, quantity) for resource, quantity in quantities.items()}


def _largest(first: Nanos, second: Nanos) -> Nanos:
    return {resource: max(first.get(resource, 0), second.get(resource, 0)) for resource in first | second}


def requests_or_limits(resources: Requirements) -> dict[str, Quantity]:
    """Return the requests, with a lone limit copied in as the API server does."""
    return {**resources.limits, **resources.requests}


def _pod_total(spec: SpecJson, of_container: Callable[[ContainerJson], Nanos]) -> Nanos:
    """Return the most that the containers need at any one time, or the pod-level requests where it has them."""
    running: Nanos = {}
    init_peak: Nanos = {}
    for container in spec.init_containers:
        with_this = added(running, of_container(container))
        if container.restart_policy == "Always":
            running = with_this
        else:
            init_peak = _largest(init_peak, with_this)
    for container in spec.containers:
        running = added(running, of_container(container))
    total = _largest(running, init_peak)
    if spec.resources:
        lone_limits = {resource: limit for resource, limit in spec.resources.limits.items() if resource not in total}
        for resource, nanos in _nanos({**lone_limits, **spec.resources.requests}).items():
            if resource in (CPU, MEMORY) or resource.startswith("hugepages-"):
                total[resource] = nanos
    return total


def declared_nanos(spec: SpecJson) -> Nanos:
    """Return what the spec alone requests."""
    total = _pod_total(spec, lambda container: _nanos(requests_or_limits(container.resources)))
    return added(total, _nanos(spec.overhead))


def effective_nanos(
    spec: SpecJson, pod_status: ContainerStatusJson, statuses: tuple[ContainerStatusJson, ...], resize_infeasible: bool
) -> Nanos:
    """Return what kube-scheduler charges.

    During a resize that is the largest of what the spec requests, what the kubelet has allocated, and what is in force.
    A resize that the kubelet has found infeasible does not count. `pod_status` has the figures of the pod as a whole.
    """
    by_name = {status.name: status for status in statuses}

    def held(status: ContainerStatusJson) -> Nanos:
        return _largest(
            _nanos(status.resources.requests if status.resources else {}), _nanos(status.allocated_resources)
        )

    def of_container(container: ContainerJson) -> Nanos:
        wanted, status = _nanos(requests_or_limits(container.resources)), by_name.get(container.name)
        if status is None or (status.resources is None and not status.allocated_resources):
            return wanted
        return held(status) if resize_infeasible else _largest(held(status), wanted)

    total = _pod_total(spec, of_container)
    total = total | held(pod_status) if resize_infeasible else _largest(total, held(pod_status))
    return added(total, _nanos(spec.overhead))


def qos_class(spec: SpecJson) -> str:
    """Return the QoS class by Kubernetes' rule, for a pod whose status does not give it."""
    if spec.resources and requests_or_limits(spec.resources):
        parts = [spec.resources]
    else:
        parts = [container.resources for container in spec.init_containers + spec.containers]
    pairs = [
        (_nanos(requests_or_limits(part)).get(resource, 0), _nanos(part.limits).get(resource, 0))
        for part in parts
        for resource in (CPU, MEMORY)
    ]
    if not any(request or limit for request, limit in pairs):
        return "BestEffort"
    return "Guaranteed" if all(request == limit > 0 for request, limit in pairs) else "Burstable"
