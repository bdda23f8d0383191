"""Nodes and Namespaces."""

from msgspec import Struct, field

from berthd.model.formats.quantity import CPU, MEMORY, Quantity, Resources, parse_nanos, parse_resources
from berthd.model.formats.wire import Condition, ObjectMeta, Wire, decode
from berthd.model.kinds import Change, Kind

HOSTNAME_LABEL = "kubernetes.io/hostname"
ZONE_LABEL = "topology.kubernetes.io/zone"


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
    capacity_nanos: tuple[int, int]
    """CPU and memory, unrounded, for the batch arithmetic."""
    allocatable_nanos: tuple[int, int]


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


def node_from(wire: NodeJson) -> Node:
    capacity = wire.status.capacity
    allocatable = wire.status.allocatable or capacity  # the API server's own default
    return Node(
        name=wire.metadata.name,
        uid=wire.metadata.uid,
        labels=wire.metadata.labels,
        annotations=wire.metadata.annotations,
        taints=wire.spec.taints,
        unschedulable=wire.spec.unschedulable,
        ready=all(each.status == "True" for each in wire.status.conditions if each.type == "Ready"),
        capacity=parse_resources(capacity),
        allocatable=parse_resources(allocatable),
        capacity_nanos=(parse_nanos(capacity.get(CPU, 0)), parse_nanos(capacity.get(MEMORY, 0))),
        allocatable_nanos=(parse_nanos(allocatable.get(CPU, 0)), parse_nanos(allocatable.get(MEMORY, 0))),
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
