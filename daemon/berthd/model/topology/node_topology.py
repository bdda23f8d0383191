"""Defines berthd's own report, `NodeTopology`. The node agent encodes these Structs and the daemon decodes them."""

from msgspec import field
from msgspec.structs import replace

from berthd.model.formats.cpuset import bits_of, format_cpuset
from berthd.model.formats.quantity import CPU, Quantity
from berthd.model.formats.times import parse_time
from berthd.model.formats.wire import ObjectMeta, Wire, decode
from berthd.model.topology import reading
from berthd.model.topology.reading import Contradiction, choice, cpus_within, whole
from berthd.model.topology.report import (
    OWN_KIND,
    Cpu,
    KubeletSettings,
    PodResources,
    Report,
    ReportedResources,
    Supply,
    is_device,
    is_memory,
)

_MEMORY_POLICIES = {"None": False, "none": False, "Static": True}


class KubeletJson(Wire):
    topology_policy: str = ""
    topology_scope: str = ""
    cpu_policy: str = ""
    memory_policy: str = ""
    options: tuple[str, ...] | None = None
    """The CPU and topology manager options that are on, by name."""


class AmountJson(Wire):
    allocatable: Quantity
    free: Quantity


class ZoneJson(Wire):
    id: int
    memory_group: tuple[int, ...] = ()
    resources: dict[str, AmountJson] = {}
    distances: tuple[int, ...] = ()
    """To every zone, in order of id."""


class HeldJson(Wire):
    id: int
    resources: dict[str, Quantity] = {}


class PodAllocationJson(Wire):
    """All that one pod holds, its init containers' leftovers included."""

    uid: str
    cpus: str = ""
    zones: tuple[HeldJson, ...] = ()


class NodeTopologySpec(Wire):
    kubelet: KubeletJson = field(default_factory=KubeletJson)
    cpus: tuple[Cpu, ...] = ()
    reserved_cpus: str | None = None
    free_cpus: str = ""
    zones: tuple[ZoneJson, ...] = ()
    pod_uids: tuple[str, ...] | None = None
    pod_allocations: tuple[PodAllocationJson, ...] | None = None
    observed_at: str | None = None
    """When the figures were read."""


class NodeTopologyJson(Wire):
    metadata: ObjectMeta
    spec: NodeTopologySpec
    api_version: str = ""
    kind: str = ""


def node_topology(node: str, spec: NodeTopologySpec) -> NodeTopologyJson:
    """Return a whole NodeTopology object, ready to be encoded."""
    return NodeTopologyJson(ObjectMeta(name=node), spec, NODE_TOPOLOGIES.api_version, OWN_KIND)


def _settings(kubelet: KubeletJson) -> KubeletSettings:
    # An option may be written as the kubelet's configuration has it, `name=true`.
    options = [option.removesuffix("=true") for option in kubelet.options or () if not option.endswith("=false")]
    return KubeletSettings(
        choice("topologyPolicy", kubelet.topology_policy, reading.POLICIES),
        choice("topologyScope", kubelet.topology_scope, reading.SCOPES),
        choice("cpuPolicy", kubelet.cpu_policy, reading.CPU_POLICIES),
        bool(choice("memoryPolicy", kubelet.memory_policy, _MEMORY_POLICIES)),
        None if kubelet.options is None else tuple(sorted(options)),
    )


def _figures(spec: NodeTopologySpec, cpus: tuple[Cpu, ...], machine_cpus: int) -> ReportedResources:
    zones = reading.distinct_zones(zone.id for zone in spec.zones) | bits_of({cpu.zone for cpu in cpus})
    settings = _settings(spec.kubelet)
    if settings.pins_cpus and not cpus:
        raise Contradiction("cpuPolicy is static but no CPU is listed")
    reserved = None if spec.reserved_cpus is None else cpus_within("reservedCpus", spec.reserved_cpus, machine_cpus)
    free = cpus_within("freeCpus", spec.free_cpus, machine_cpus)
    if both := free & (reserved or 0):
        raise Contradiction(f"CPUs {format_cpuset(both)} are both free and reserved")
    supplies: dict[str, dict[int, Supply]] = {}
    groups, distances = {}, {}
    zone_ids = [zone for zone in range(zones.bit_length()) if zones >> zone & 1]
    for zone in spec.zones:
        for resource, amount in zone.resources.items():
            place = f"zone {zone.id}: {resource}"
            total, left = whole(f"{place}: allocatable", amount.allocatable), whole(f"{place}: free", amount.free)
            if is_memory(resource) or is_device(resource):
                reading.add_supply(supplies, resource, zone.id, Supply(total, total, left))
        if group := bits_of(map(reading.zone_id, zone.memory_group)):
            if group & ~zones or not group >> zone.id & 1:
                raise Contradiction(f"the memoryGroup of zone {zone.id} must hold that zone, and only zones that exist")
            groups[zone.id] = group
        if len(zone.distances) == len(zone_ids):
            distances[zone.id] = dict(zip(zone_ids, map(reading.distance, zone.distances), strict=True))
    return ReportedResources(settings, zones, cpus, reserved, 0, free, supplies, groups, distances)


def _holding(allocation: PodAllocationJson, figures: ReportedResources, machine_cpus: int) -> PodResources:
    place = f"the allocation of pod {allocation.uid}"
    cpus = cpus_within(place, allocation.cpus, machine_cpus)
    if cpus & figures.free_cpus:
        raise Contradiction(f"{place} has CPUs that are free: {format_cpuset(cpus & figures.free_cpus)}")
    amounts = [
        (resource, reading.zone_id(zone.id), whole(f"{place}: {resource}", quantity))
        for zone in allocation.zones
        for resource, quantity in zone.resources.items()
        if resource != CPU and zone.id in figures.supplies.get(resource, ())
    ]
    return PodResources(cpus, tuple(sorted(amounts)))


def _fill(report: Report, raw: bytes) -> Report:
    spec = decode(raw, NodeTopologyJson).spec
    written_at = parse_time(spec.observed_at) if spec.observed_at else report.written_at
    cpus = reading.checked_cpus(spec.cpus)
    machine_cpus = reading.ids_of_cpus(cpus)
    figures = _figures(spec, cpus, machine_cpus)
    holdings = {
        allocation.uid: _holding(allocation, figures, machine_cpus) for allocation in spec.pod_allocations or ()
    }
    silent = spec.pod_uids is None and spec.pod_allocations is None
    listed = None if silent else frozenset((*(spec.pod_uids or ()), *holdings))
    return replace(report, written_at=written_at, figures=figures, listed=listed, holdings=holdings)


NODE_TOPOLOGIES = reading.report_kind(OWN_KIND, "berthd.io", ("v1alpha1",), "nodetopologies", _fill)
