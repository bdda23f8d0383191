"""Makes a pod's shape: what its spec says about where it may run. Replicas share one, and so share decisions."""

from collections.abc import Mapping
from enum import Enum
from functools import lru_cache

import msgspec
from msgspec import Struct

from berthd.model import requests
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import CPU, MEMORY, POD_COUNT, Resources, added, nanos_to_amount, parse_resources
from berthd.model.formats.selectors import (
    REMEMBERED_WORKLOADS,
    NodeTerm,
    Requirement,
    Selector,
    read_selector,
    selector_for,
)
from berthd.model.pausing import shared_checkpoint
from berthd.model.pod_json import (
    AffinityJson,
    ContainerJson,
    ContainerStatusJson,
    PodJson,
    PodTermJson,
    PreferredNodeTerm,
    SpecJson,
    Toleration,
)

ANY_ADDRESS = "0.0.0.0"
EXTENDER_MARKER = "berthd.io/extender"
"""A resource that no node has. A pod asks for it only to have kube-scheduler call berthd."""


class Role(Enum):
    INIT = "init"
    SIDECAR = "sidecar"
    APP = "app"


class Container(Struct, frozen=True, gc=False):
    name: str
    role: Role
    requests: Resources
    limits: Resources


class HostPort(Struct, frozen=True, gc=False):
    address: str
    protocol: str
    port: int

    def collides_with(self, other: "HostPort") -> bool:
        same_address = self.address == other.address or ANY_ADDRESS in (self.address, other.address)
        return same_address and (self.port, self.protocol) == (other.port, other.protocol)


class PodTerm(Struct, frozen=True, gc=False, cache_hash=True):
    """A pod affinity or anti-affinity term."""

    topology_key: str
    selector: Selector
    namespaces: frozenset[str]
    namespace_selector: Selector | None
    repels: bool
    weight: int
    """0 for a required term."""


class Spread(Struct, frozen=True, gc=False):
    topology_key: str
    selector: Selector
    max_skew: int
    required: bool
    min_domains: int = 1
    honors_affinity: bool = True
    honors_taints: bool = False


class NodeRule(Struct, frozen=True, gc=False, cache_hash=True):
    """A node selector and, unless None, terms of which one must match too."""

    selector: Selector
    terms: tuple[NodeTerm, ...] | None

    def matches(self, node_name: str, labels: Mapping[str, str]) -> bool:
        return self.selector.matches(labels) and (
            self.terms is None or any(term.matches(node_name, labels) for term in self.terms)
        )


class Shape(Struct, frozen=True, gc=False, eq=False):
    """What a pod's spec says about where it may run. Equal shapes are one object, so they compare by identity."""

    requests: Resources
    """What the node is charged, `pods: 1` included and zeros left out."""
    declared_nanos: tuple[int, int]
    """The spec's CPU and memory, unrounded, for the batch arithmetic."""
    containers: tuple[Container, ...]
    """In the kubelet's order of admission."""
    qos: str
    pod_level_requests: Resources
    """From `spec.resources`."""
    scheduler: str
    priority: int
    priority_class: str
    may_preempt: bool
    node_rule: NodeRule
    preferred_nodes: tuple[PreferredNodeTerm, ...]
    tolerations: tuple[Toleration, ...]
    host_ports: tuple[HostPort, ...]
    pod_terms: tuple[PodTerm, ...]
    spreads: tuple[Spread, ...]
    gates: tuple[str, ...]
    scheduling_group: str
    workload_ref: tuple[str, ...]
    """The Workload, its pod group and the replica key; or empty."""
    grace_seconds: int
    active_deadline_seconds: int | None
    node_features: frozenset[str]
    """What a node must list in `status.declaredFeatures` to run the pod."""
    device_requests: Resources = {}
    """The part of `requests` that stands for the devices of its ResourceClaims."""

    __hash__ = object.__hash__


def with_device_requests(shape: Shape, device_requests: Resources) -> Shape:
    """Return the shape with these as the requests for its claims' devices, in place of any that it has."""
    if shape.device_requests == device_requests:
        return shape
    return _with_device_requests(shape, tuple(sorted(device_requests.items())))


@lru_cache(maxsize=REMEMBERED_WORKLOADS)
def _with_device_requests(shape: Shape, amounts: tuple[tuple[str, int], ...]) -> Shape:
    requests = added(added(shape.requests, shape.device_requests, -1), dict(amounts))
    return msgspec.structs.replace(shape, requests=requests, device_requests=dict(amounts))


class _Source(Struct, array_like=True, gc=False):
    """Everything that a shape is made from; its encoding is the interning key."""

    namespace: str
    spec: SpecJson
    qos: str
    pod_status: ContainerStatusJson
    statuses: tuple[ContainerStatusJson, ...]
    resize_infeasible: bool
    keyed_labels: dict[str, str]


_encode_source = msgspec.msgpack.Encoder().encode
_decode_source = msgspec.msgpack.Decoder(_Source).decode


def shape_of(pod: PodJson, resize_infeasible: bool) -> Shape:
    spec, status, labels = pod.spec, pod.status, pod.metadata.labels
    keyed = {key: labels[key] for key in _label_keys(spec) if key in labels}
    source = _Source(
        pod.metadata.namespace or "default",
        msgspec.structs.replace(spec, node_name="", volumes=(), resource_claims=()),
        status.qos_class,
        ContainerStatusJson(resources=status.resources, allocated_resources=status.allocated_resources),
        tuple(
            msgspec.structs.replace(container, restart_count=0) if container.restart_count else container
            for container in status.container_statuses + status.init_container_statuses
        ),
        resize_infeasible,
        keyed,
    )
    try:
        encoded = _encode_source(source)
    except OverflowError:
        raise BadInput("a whole number in this pod does not fit in 64 bits") from None
    return _interned_shape(encoded)


def _label_keys(spec: SpecJson) -> list[str]:
    keys = [key for spread in spec.topology_spread_constraints for key in spread.match_label_keys]
    if spec.affinity:
        for term, _, _ in _pod_terms(spec.affinity):
            keys += term.match_label_keys + term.mismatch_label_keys
    return keys


def _pod_terms(affinity: AffinityJson) -> list[tuple[PodTermJson, bool, int]]:
    terms = []
    for side, repels in ((affinity.pod_affinity, False), (affinity.pod_anti_affinity, True)):
        terms += [(term, repels, 0) for term in side.required]
        terms += [(term.pod_affinity_term, repels, term.weight) for term in side.preferred if term.weight]
    return terms


def _keyed(keys: tuple[str, ...], operator: str, labels: Mapping[str, str]) -> Selector:
    return Selector(tuple(Requirement(key, operator, (labels[key],)) for key in keys if key in labels))


def _pod_term(term: PodTermJson, repels: bool, weight: int, source: _Source) -> PodTerm:
    shared_checkpoint()
    names_namespaces = bool(term.namespaces) or term.namespace_selector is not None
    return PodTerm(
        term.topology_key,
        read_selector(term.label_selector)
        & _keyed(term.match_label_keys, "In", source.keyed_labels)
        & _keyed(term.mismatch_label_keys, "NotIn", source.keyed_labels),
        frozenset(term.namespaces if names_namespaces else [source.namespace]),
        None if term.namespace_selector is None else read_selector(term.namespace_selector),
        repels,
        weight,
    )


def _containers(spec: SpecJson) -> list[tuple[ContainerJson, Role]]:
    first = [
        (container, Role.SIDECAR if container.restart_policy == "Always" else Role.INIT)
        for container in spec.init_containers
    ]
    return first + [(container, Role.APP) for container in spec.containers]


def _node_features(spec: SpecJson) -> frozenset[str]:
    containers = spec.init_containers + spec.containers
    rules = (rule for container in containers for rule in container.restart_policy_rules)
    mounts = (mount for container in containers for mount in container.volume_mounts)
    is_needed = {
        "RestartAllContainersOnContainerExits": any(rule.action == "RestartAllContainers" for rule in rules),
        "UserNamespacesHostNetworkSupport": spec.host_network and not spec.host_users,
        "VolumeBindMountOptions": any(mount.bind_mount_options for mount in mounts),
    }
    return frozenset(feature for feature, needed in is_needed.items() if needed)


def _host_ports(spec: SpecJson) -> tuple[HostPort, ...]:
    return tuple(
        HostPort(port.host_ip or ANY_ADDRESS, port.protocol or "TCP", number)
        for container, role in _containers(spec)
        if role is not Role.INIT
        for port in container.ports
        if (number := port.host_port or (port.container_port if spec.host_network else 0)) > 0
    )


@lru_cache(maxsize=REMEMBERED_WORKLOADS)
def _interned_shape(encoded: bytes) -> Shape:
    source = _decode_source(encoded)
    spec = source.spec
    affinity = spec.affinity or AffinityJson()
    required_nodes = affinity.node_affinity.required
    effective = requests.effective_nanos(spec, source.pod_status, source.statuses, source.resize_infeasible)
    effective.pop(EXTENDER_MARKER, None)
    declared = requests.declared_nanos(spec)
    for preferred in affinity.node_affinity.preferred:
        preferred.preference.checked()
    return Shape(
        requests={name: nanos_to_amount(name, nanos) for name, nanos in effective.items() if nanos} | {POD_COUNT: 1},
        declared_nanos=(declared.get(CPU, 0), declared.get(MEMORY, 0)),
        containers=tuple(
            Container(
                container.name,
                role,
                parse_resources(requests.requests_or_limits(container.resources)),
                parse_resources(container.resources.limits),
            )
            for container, role in _containers(spec)
        ),
        qos=source.qos or requests.qos_class(spec),
        pod_level_requests=parse_resources(requests.requests_or_limits(spec.resources)) if spec.resources else {},
        scheduler=spec.scheduler_name or "default-scheduler",
        priority=spec.priority,
        priority_class=spec.priority_class_name,
        may_preempt=spec.preemption_policy != "Never",
        node_rule=NodeRule(selector_for(spec.node_selector), required_nodes.terms() if required_nodes else None),
        preferred_nodes=affinity.node_affinity.preferred,
        tolerations=spec.tolerations,
        host_ports=_host_ports(spec),
        pod_terms=tuple(_pod_term(term, repels, weight, source) for term, repels, weight in _pod_terms(affinity)),
        spreads=tuple(
            Spread(
                spread.topology_key,
                read_selector(spread.label_selector) & _keyed(spread.match_label_keys, "In", source.keyed_labels),
                spread.max_skew,
                spread.when_unsatisfiable != "ScheduleAnyway",
                spread.min_domains,
                spread.node_affinity_policy != "Ignore",
                spread.node_taints_policy == "Honor",
            )
            for spread in spec.topology_spread_constraints
        ),
        node_features=_node_features(spec),
        scheduling_group=spec.scheduling_group.pod_group_name if spec.scheduling_group else "",
        workload_ref=(ref.name, ref.pod_group, ref.pod_group_replica_key) if (ref := spec.workload_ref) else (),
        grace_seconds=spec.termination_grace_period_seconds,
        active_deadline_seconds=spec.active_deadline_seconds,
        gates=tuple(gate.name for gate in spec.scheduling_gates),
    )
