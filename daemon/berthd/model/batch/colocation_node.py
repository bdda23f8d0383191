"""Reads what Koordinator's labels and annotations say about a node, its zones and its pods."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from msgspec import Struct

from berthd.model.annotations import pod_annotation
from berthd.model.batch.colocation import parse_ratio
from berthd.model.batch.usage import BATCH_CLASSES, SERVICE_CLASSES, Nanos
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.quantity import (
    BATCH_CPU,
    BATCH_MEMORY,
    CPU,
    MEMORY,
    MID_CPU,
    MID_MEMORY,
    Quantity,
    parse_nanos,
)
from berthd.model.formats.wire import Wire, decode
from berthd.model.node import RESERVATION_ANNOTATION, Node, NodeReservationJson
from berthd.model.pod import Pod

T = TypeVar("T")

RATIO_ANNOTATION = "node.koordinator.sh/cpu-normalization-ratio"
THIRD_PARTY_ANNOTATION = "node.koordinator.sh/thirdPartyAllocations"
RESOURCE_STATUS_ANNOTATION = pod_annotation("scheduling.koordinator.sh/resource-status")
QOS_LABEL = "koordinator.sh/qosClass"
CLASS_LABEL = "koordinator.sh/priority-class"

RECLAIMED_RESOURCES = (BATCH_CPU, BATCH_MEMORY, MID_CPU, MID_MEMORY)
QOS_CLASSES = ("LSE", "LSR", "LS", "BE", "SYSTEM")
_CLASS_BY_THOUSANDS = {9: "koord-prod", 7: "koord-mid", 5: "koord-batch", 3: "koord-free"}


def priority_class(pod: Pod, uses_priority_bands: bool) -> str:
    """Return the pod's class: `koord-prod`, `koord-mid`, `koord-batch` or `koord-free`.

    The class label decides. Without one, Koordinator goes by bands of priority and takes every BestEffort pod for
    batch, so that a busy service can count as idle. Outside its configuration only the requested resources tell.
    """
    named = pod.labels.get(CLASS_LABEL)
    if named is None and uses_priority_bands:
        named = _CLASS_BY_THOUSANDS.get(pod.shape.priority // 1000)
    if named is not None and (named in SERVICE_CLASSES or named in BATCH_CLASSES):
        return named
    if not uses_priority_bands:
        return "koord-mid" if asks_for_mid(pod) else "koord-batch" if asks_for_batch(pod) else "koord-prod"
    qos = pod.labels.get(QOS_LABEL)
    best_effort = qos == "BE" if qos in QOS_CLASSES else pod.shape.qos == "BestEffort"
    return "koord-batch" if best_effort else "koord-prod"


def asks_for_mid(pod: Pod) -> bool:
    return MID_CPU in pod.shape.requests or MID_MEMORY in pod.shape.requests


def asks_for_batch(pod: Pod) -> bool:
    """Return whether the pod runs on capacity that is reclaimed from services: batch resources, or Mid ones."""
    requests = pod.shape.requests
    return BATCH_CPU in requests or BATCH_MEMORY in requests or MID_CPU in requests or MID_MEMORY in requests


def is_batch_pod(pod: Pod) -> bool:
    """Return whether berthd may throttle the pod, or evict it under pressure."""
    return asks_for_batch(pod) and pod.labels.get(CLASS_LABEL) != "koord-prod"


def batch_requests(pod: Pod) -> tuple[int, int]:
    """Return the millicores and bytes that the pod requests as batch or Mid resources."""
    requested = pod.shape.requests.get
    return requested(BATCH_CPU, 0) + requested(MID_CPU, 0), requested(BATCH_MEMORY, 0) + requested(MID_MEMORY, 0)


class Adjustments(Struct, frozen=True, gc=False):
    """What a node's annotations do to its batch figures."""

    reserved: Nanos = (0, 0)
    cpu_ratio: float = 1.0
    third_party: Nanos = (0, 0)
    warnings: tuple[str, ...] = ()


class _Allocation(Wire):
    priority: str = ""
    resources: dict[str, Quantity] = {}


class _ThirdParty(Wire):
    allocations: tuple[_Allocation, ...] = ()


def _all_nanos(quantities: dict[str, Quantity]) -> dict[str, int]:
    """Parse every quantity, because one bad one makes Koordinator drop the annotation."""
    return {resource: parse_nanos(quantity) for resource, quantity in quantities.items()}


def _reserved(text: str) -> Nanos:
    nanos = decode(text, NodeReservationJson).nanos()
    return nanos.get(CPU, 0), nanos.get(MEMORY, 0)


def _cpu_ratio(text: str) -> float:
    if not (ratio := parse_ratio(text)):
        raise BadInput(f"{quoted(text)} is not a ratio (such as 1.25)")
    return ratio


def _third_party(text: str) -> Nanos:
    cpu = memory = 0
    for allocation in decode(text, _ThirdParty).allocations:
        nanos = _all_nanos(allocation.resources)
        if allocation.priority == "koord-batch":
            cpu += nanos.get(BATCH_CPU, 0) // 1000  # batch-cpu counts millicores
            memory += nanos.get(BATCH_MEMORY, 0)
    return cpu, memory


@lru_cache(maxsize=8192)
def _adjustments(reservation: str | None, ratio: str | None, third_party: str | None) -> Adjustments:
    warnings = []

    def read(annotation: str, text: str | None, parse: Callable[[str], T], otherwise: T) -> T:
        try:
            return parse(text) if text else otherwise
        except BadInput as error:
            warnings.append(f"annotation {annotation} is ignored: {error}")
            return otherwise

    return Adjustments(
        read(RESERVATION_ANNOTATION, reservation, _reserved, (0, 0)),
        read(RATIO_ANNOTATION, ratio, _cpu_ratio, 1.0),
        read(THIRD_PARTY_ANNOTATION, third_party, _third_party, (0, 0)),
        tuple(warnings),
    )


def adjustments_of(node: Node) -> Adjustments:
    get = node.annotations.get
    return _adjustments(get(RESERVATION_ANNOTATION), get(RATIO_ANNOTATION), get(THIRD_PARTY_ANNOTATION))


class _NumaNode(Wire):
    node: int = 0
    resources: dict[str, Quantity] = {}


class _ResourceStatus(Wire):
    cpuset: str = ""
    numa_node_resources: tuple[_NumaNode, ...] = ()


@lru_cache(maxsize=8192)
def zone_positions(resource_status: str) -> tuple[int, ...] | None:
    """Return the zones that a pod's resource-status annotation names, with repeats. None if it is malformed."""
    try:
        entries = decode(resource_status, _ResourceStatus).numa_node_resources
        for entry in entries:
            _all_nanos(entry.resources)
    except BadInput:
        return None
    return tuple(entry.node for entry in entries)


class TopologyZone(Struct, frozen=True, gc=False):
    name: str
    allocatable: Nanos
    lists_cpu_or_memory: bool
    batch: dict[str, int]
    """The batch figures that it carries now, in billionths of their unit."""
    available_cpu_milli: int
    """The CPUs that are pinned to no pod."""


class _ZoneResource(Wire):
    name: str = ""
    allocatable: Quantity = 0
    available: Quantity | None = None


class _Zone(Wire):
    name: str = ""
    resources: tuple[_ZoneResource, ...] = ()


class _Topology(Wire):
    zones: tuple[_Zone, ...] = ()


@lru_cache(maxsize=8192)
def topology_zones(raw: bytes) -> tuple[TopologyZone, ...]:
    """Read the zones of a NodeResourceTopology's JSON, in its order."""
    zones = []
    for zone in decode(raw, _Topology).zones:
        wanted = (CPU, MEMORY, BATCH_CPU, BATCH_MEMORY)
        nanos = {entry.name: parse_nanos(entry.allocatable) for entry in zone.resources if entry.name in wanted}
        batch = {name: nanos[name] for name in (BATCH_CPU, BATCH_MEMORY) if name in nanos}
        listed = CPU in nanos or MEMORY in nanos
        allocatable = nanos.get(CPU, 0), nanos.get(MEMORY, 0)
        stated = (entry.available for entry in zone.resources if entry.name == CPU and entry.available is not None)
        available_milli = max(next(map(parse_nanos, stated), allocatable[0]) // 10**6, 0)
        zones.append(TopologyZone(zone.name, allocatable, listed, batch, available_milli))
    return tuple(zones)
