"""Makes a pod's shape: what its spec says about where it may run. Replicas share one, and so share decisions."""

from collections.abc import Mapping
from enum import Enum
from functools import lru_cache
from hashlib import blake2b
from weakref import WeakValueDictionary

import msgspec
from msgspec import Struct

from berthd.model import requests
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import CPU, MEMORY, POD_COUNT, Resources, added, nanos_to_amount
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


class Shape(Struct, frozen=True, eq=False, weakref=True):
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
    """Everything that a shape is made from; the digest of its encoding is the interning key."""

    namespace: str
    spec: SpecJson
    qos: str
    pod_status: ContainerStatusJson
    statuses: list[ContainerStatusJson]
    """Of the containers whose status has figures."""
    resize_infeasible: bool
    keyed_labels: dict[str, str]


_encode_source = msgspec.msgpack.Encoder().encode
_shapes: WeakValueDictionary[bytes, Shape] = WeakValueDictionary()
"""Every shape in use, so that a pod's later versions find its shape however many other pods came between."""
_NO_AFFINITY = AffinityJson()
_ANY_NODE = NodeRule(selector_for({}), None)
_NO_FEATURES = frozenset[str]()


def shape_of(pod: PodJson, resize_infeasible: bool) -> Shape:
    spec, status, labels = pod.spec, pod.status, pod.metadata.labels
    has_terms = spec.affinity or spec.topology_spread_constraints
    keyed = {key: labels[key] for key in _label_keys(spec) if key in labels} if has_terms else {}
    statuses = status.container_statuses + status.init_container_statuses
    source = _Source(
        pod.metadata.namespace or "default",
        msgspec.structs.replace(spec, node_name="", volumes=(), resource_claims=()),
        status.qos_class,
        ContainerStatusJson(resources=status.resources, allocated_resources=status.allocated_resources),
        [msgspec.structs.replace(each, restart_count=0) for each in statuses if requests.has_figures(each)],
        resize_infeasible,
        keyed,
    )
    try:
        key = blake2b(_encode_source(source), digest_size=16).digest()
    except OverflowError:
        raise BadInput("a whole number in this pod does not fit in 64 bits") from None
    return _shapes.get(key) or _shapes.setdefault(key, _shape_from(source))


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
    needed = ["UserNamespacesHostNetworkSupport"] if spec.host_network and not spec.host_users else []
    for container in spec.init_containers + spec.containers:
        for rule in container.restart_policy_rules:
            if rule.action == "RestartAllContainers":
                needed.append("RestartAllContainersOnContainerExits")
        for mount in container.volume_mounts:
            if mount.bind_mount_options:
                needed.append("VolumeBindMountOptions")
    return frozenset(needed) if needed else _NO_FEATURES


def _host_ports(spec: SpecJson, containers: list[tuple[ContainerJson, Role]]) -> tuple[HostPort, ...]:
    return tuple(
        HostPort(port.host_ip or ANY_ADDRESS, port.protocol or "TCP", number)
        for container, role in containers
        if role is not Role.INIT
        for port in container.ports
        if (number := port.host_port or (port.container_port if spec.host_network else 0)) > 0
    )


def _node_rule(spec: SpecJson, affinity: AffinityJson) -> NodeRule:
    required = affinity.node_affinity.required
    if not (required or spec.node_selector):
        return _ANY_NODE
    return NodeRule(selector_for(spec.node_selector), required.terms() if required else None)


def _shape_from(source: _Source) -> Shape:
    spec = source.spec
    affinity, containers = spec.affinity or _NO_AFFINITY, _containers(spec)
    parsed = [requests.parsed(container.resources) for container, _ in containers]
    effective = declared = requests.declared_nanos(spec, parsed)
    if source.statuses or requests.has_figures(source.pod_status):
        effective = requests.effective_nanos(spec, source.pod_status, source.statuses, source.resize_infeasible)
    charged = {name: nanos_to_amount(name, nanos) for name, nanos in effective.items() if nanos}
    charged.pop(EXTENDER_MARKER, None)
    for preferred in affinity.node_affinity.preferred:
        preferred.preference.checked()
    return Shape(
        requests=charged | {POD_COUNT: 1},
        declared_nanos=(declared.get(CPU, 0), declared.get(MEMORY, 0)),
        containers=tuple(
            Container(container.name, role, resources.requests, resources.limits)
            for (container, role), resources in zip(containers, parsed, strict=True)
        ),
        qos=source.qos or requests.qos_class(spec, parsed),
        pod_level_requests=requests.parsed(spec.resources).requests if spec.resources else {},
        scheduler=spec.scheduler_name or "default-scheduler",
        priority=spec.priority,
        priority_class=spec.priority_class_name,
        may_preempt=spec.preemption_policy != "Never",
        node_rule=_node_rule(spec, affinity),
        preferred_nodes=affinity.node_affinity.preferred,
        tolerations=spec.tolerations,
        host_ports=_host_ports(spec, containers),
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
