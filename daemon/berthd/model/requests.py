"""What a pod takes from its node. Sums are made in billionths and rounded once, at the end."""

from collections.abc import Callable, Mapping

from berthd.model.formats.quantity import CPU, MEMORY, Quantity, added, parse_resource_nanos
from berthd.model.pod_json import ContainerJson, ContainerStatusJson, Requirements, SpecJson

Nanos = dict[str, int]


def _nanos(quantities: Mapping[str, Quantity]) -> Nanos:
    return {resource: parse_resource_nanos(resource, quantity) for resource, quantity in quantities.items()}


def _largest(*each: Nanos) -> Nanos:
    return {resource: max(other.get(resource, 0) for other in each) for one in each for resource in one}


def asked(resources: Requirements) -> dict[str, Quantity]:
    """The requests, with a lone limit copied in as the API server does."""
    return {**resources.limits, **resources.requests}


def _pod_total(spec: SpecJson, of_container: Callable[[ContainerJson], Nanos]) -> Nanos:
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
    return added(total, _nanos(spec.overhead))


def declared_nanos(spec: SpecJson) -> Nanos:
    """What the spec alone asks for."""
    return _pod_total(spec, lambda container: _nanos(asked(container.resources)))


def effective_nanos(spec: SpecJson, statuses: tuple[ContainerStatusJson, ...], resize_infeasible: bool) -> Nanos:
    """What kube-scheduler charges: during a resize, the larger of what is asked for and what is still held."""
    by_name = {status.name: status for status in statuses}

    def of_container(container: ContainerJson) -> Nanos:
        wanted = _nanos(asked(container.resources))
        status = by_name.get(container.name)
        if status is None or status.resources is None:
            return wanted
        held = _largest(_nanos(status.resources.requests), _nanos(status.allocated_resources))
        return held if resize_infeasible else _largest(held, wanted)

    return _pod_total(spec, of_container)


def qos_class(spec: SpecJson) -> str:
    """Kubernetes' rule, for a pod whose status does not say."""
    if spec.resources and asked(spec.resources):
        parts = [spec.resources]
    else:
        parts = [container.resources for container in spec.init_containers + spec.containers]
    pairs = [
        (_nanos(asked(part)).get(resource, 0), _nanos(part.limits).get(resource, 0))
        for part in parts
        for resource in (CPU, MEMORY)
    ]
    if not any(request or limit for request, limit in pairs):
        return "BestEffort"
    return "Guaranteed" if all(request == limit > 0 for request, limit in pairs) else "Burstable"
