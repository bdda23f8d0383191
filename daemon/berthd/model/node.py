"""Nodes and Namespaces."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import CPU, MAX_AMOUNT, MEMORY, Quantity, Resources, parse_nanos, parse_resources
from berthd.model.formats.wire import Condition, ObjectMeta, Wire, decode
from berthd.model.kinds import Change, Kind

HOSTNAME_LABEL = "kubernetes.io/hostname"
ZONE_LABEL = "topology.kubernetes.io/zone"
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

    @property
    def advertised(self) -> Resources:
        """`status.allocatable`, which is what the kubelet admits pods against."""
        return {**self.allocatable, **self.padded}


class OfferedJson(Wire):
    """The annotation with the true figures of resources that a Node advertises more of. Null means withdrawn."""

    version: Literal[1]
    resources: dict[str, Annotated[int, Meta(ge=0, le=MAX_AMOUNT)] | None]


class _Spec(Wire):
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False


class _Status(Wire):
    capacity: dict[str, Quantity] = {}
    allocatable: dict[str, Quantity] = {}
    conditions: tuple[Condition, ...] = ()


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


def node_from(wire: NodeJson) -> Node:
    capacity = wire.status.capacity
    allocatable = wire.status.allocatable or capacity  # the API server's own default
    offered, padded = _split_allocatable(
        parse_resources(allocatable), wire.metadata.annotations.get(OFFERED_ANNOTATION)
    )
    return Node(
        name=wire.metadata.name,
        uid=wire.metadata.uid,
        labels=wire.metadata.labels,
        annotations=wire.metadata.annotations,
        taints=wire.spec.taints,
        unschedulable=wire.spec.unschedulable,
        ready=all(each.status == "True" for each in wire.status.conditions if each.type == "Ready"),
        capacity=parse_resources(capacity),
        allocatable=offered,
        capacity_nanos=(parse_nanos(capacity.get(CPU, 0)), parse_nanos(capacity.get(MEMORY, 0))),
        allocatable_nanos=(parse_nanos(allocatable.get(CPU, 0)), parse_nanos(allocatable.get(MEMORY, 0))),
        padded=padded,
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
