"""Reads Nodes and Namespaces."""

import sys
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from berthd.model.formats.cpuset import parse_cpuset
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import (
    BATCH_CPU,
    BATCH_MEMORY,
    CPU,
    MAX_AMOUNT,
    MEMORY,
    NANOS,
    Quantity,
    Resources,
    nanos_to_amount,
    parse_nanos,
    parse_resources,
)
from berthd.model.formats.wire import Condition, ObjectMeta, Wire, decode
from berthd.model.kinds import Change, Kind

HOSTNAME_LABEL = "kubernetes.io/hostname"
ZONE_LABEL = "topology.kubernetes.io/zone"
RESERVATION_ANNOTATION = "node.koordinator.sh/reservation"
OFFERED_ANNOTATION = "berthd.io/offered"


class Taint(Struct, frozen=True, gc=False):
    key: str = ""
    value: str = ""
    effect: str = ""

    def __str__(self) -> str:
        return f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"


class Node(Struct, frozen=True, gc=False):
    """A node without its heartbeats, so that two versions that schedule alike are equal."""

    name: str
    uid: str
    labels: dict[str, str]
    annotations: dict[str, str]
    taints: tuple[Taint, ...]
    unschedulable: bool
    ready: bool
    capacity: Resources
    allocatable: Resources
    """What pods may be fitted against. It leaves out what the Node advertises only to keep running pods admitted."""
    capacity_nanos: tuple[int, int]
    """CPU and memory, unrounded, for the batch arithmetic."""
    allocatable_nanos: tuple[int, int]
    padded: Resources = {}
    """The amounts in `status.allocatable` of the resources that `allocatable` has less of, or none."""
    reserved: Resources = {}
    """What Koordinator's node reservation takes out of `allocatable`, for programs on the host."""
    features: tuple[str, ...] = ()
    """What its kubelet lists in `status.declaredFeatures`."""
    from_devices: frozenset[str] = frozenset()
    """The resources in `allocatable` that the cache has counted from ResourceSlices."""

    @property
    def huge_pages_bytes(self) -> int:
        """The memory that the kernel keeps as huge pages, of all sizes. It is part of capacity, and not allocatable."""
        return sum(amount for resource, amount in self.capacity.items() if resource.startswith("hugepages-"))

    @property
    def advertised(self) -> Resources:
        """The Node's `status.allocatable`, which is what the kubelet admits pods against."""
        if not (self.reserved or self.padded):
            return self.allocatable
        return {name: amount + self.reserved.get(name, 0) for name, amount in self.allocatable.items()} | dict(
            self.padded
        )


class OfferedJson(Wire):
    """The annotation with the true figures of resources that a Node advertises more of. Null means withdrawn."""

    version: Literal[1]
    resources: dict[str, Annotated[int, Meta(ge=0, le=MAX_AMOUNT)] | None]


class NodeReservationJson(Wire):
    """Koordinator's annotation for the resources that programs on the host need."""

    resources: dict[str, Quantity] = {}
    reserved_cpus: str = field(default="", name="reservedCPUs")
    apply_policy: str = ""

    def nanos(self) -> dict[str, int]:
        nanos = {resource: parse_nanos(quantity) for resource, quantity in self.resources.items()}
        return nanos | {CPU: parse_cpuset(self.reserved_cpus).bit_count() * NANOS} if self.reserved_cpus else nanos


class _Spec(Wire):
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False


class _Status(Wire):
    capacity: dict[str, Quantity] = {}
    allocatable: dict[str, Quantity] = {}
    conditions: tuple[Condition, ...] = ()
    declared_features: tuple[str, ...] = ()


class NodeJson(Wire):
    metadata: ObjectMeta
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)


def _split_allocatable(advertised: Resources, annotation: str | None) -> tuple[Resources, Resources]:
    """Return a Node's `allocatable` and `padded`. An annotation that cannot be read is ignored, and so rewritten."""
    try:
        offered = decode(annotation, OfferedJson).resources if annotation else {}
    except BadInput:
        offered = {}
    allocatable, padded = dict(advertised), {}
    for name in offered.keys() & advertised.keys():
        if (amount := offered[name]) is None:
            padded[name] = allocatable.pop(name)
        elif amount < advertised[name]:
            padded[name], allocatable[name] = advertised[name], amount
    return allocatable, padded


def _reserved(allocatable: Resources, annotation: str | None) -> Resources:
    """Return how much of `allocatable` a reservation takes. Like Koordinator, ignore one that cannot be read."""
    try:
        reservation = decode(annotation or "{}", NodeReservationJson)
        nanos = reservation.nanos() if reservation.apply_policy in ("", "Default") else {}
    except BadInput:
        return {}
    # The batch figures are net of the reservation already.
    names = nanos.keys() & allocatable.keys() - {BATCH_CPU, BATCH_MEMORY}
    return {name: min(nanos_to_amount(name, nanos[name]), allocatable[name]) for name in names if nanos[name] > 0}


def node_from(wire: NodeJson) -> Node:
    capacity = wire.status.capacity
    allocatable = wire.status.allocatable or capacity  # the API server's own default
    offered, padded = _split_allocatable(
        parse_resources(allocatable), wire.metadata.annotations.get(OFFERED_ANNOTATION)
    )
    reserved = _reserved(offered, wire.metadata.annotations.get(RESERVATION_ANNOTATION))
    return Node(
        name=wire.metadata.name,
        uid=wire.metadata.uid,
        labels=wire.metadata.labels,
        annotations=wire.metadata.annotations,
        taints=wire.spec.taints,
        unschedulable=wire.spec.unschedulable,
        ready=all(condition.status == "True" for condition in wire.status.conditions if condition.type == "Ready"),
        capacity=parse_resources(capacity),
        allocatable={name: amount - reserved.get(name, 0) for name, amount in offered.items()},
        capacity_nanos=(parse_nanos(capacity.get(CPU, 0)), parse_nanos(capacity.get(MEMORY, 0))),
        allocatable_nanos=(parse_nanos(allocatable.get(CPU, 0)), parse_nanos(allocatable.get(MEMORY, 0))),
        padded=padded,
        features=tuple(map(sys.intern, wire.status.declared_features)),
        reserved=reserved,
    )


def read_node(raw: bytes) -> Node:
    return node_from(decode(raw, NodeJson))


class Namespace(Struct, frozen=True, gc=False):
    name: str
    labels: dict[str, str]
    annotations: dict[str, str]


class _NamespaceJson(Wire):
    metadata: ObjectMeta


def read_namespace(raw: bytes) -> Namespace:
    meta = decode(raw, _NamespaceJson).metadata
    return Namespace(meta.name, {"kubernetes.io/metadata.name": meta.name, **meta.labels}, meta.annotations)


NODES = Kind("Node", "", ("v1",), "nodes", False, read_node)
NAMESPACES = Kind("Namespace", "", ("v1",), "namespaces", False, read_namespace, Change.NAMESPACES)
