"""Reads Katalyst's `CustomNodeResource`: a tree of zones, each with what it has and who holds it."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec import field
from msgspec.structs import replace

from berthd.model.formats.errors import quoted
from berthd.model.formats.quantity import CPU, Quantity
from berthd.model.formats.wire import Wire, decode
from berthd.model.topology import reading
from berthd.model.topology.reading import Contradiction, choice, whole
from berthd.model.topology.report import (
    KubeletSettings,
    PodResources,
    Report,
    ReportedResources,
    Supply,
    TopologyPolicy,
    is_device,
    is_memory,
)

_MAX_DEPTH = 8

# `none` is the CRD's default. Katalyst's own `numeric` policy admits only aligned placements, as `restricted` does.
_SETTINGS: dict[str, tuple[TopologyPolicy | None, bool | None]] = {
    **reading.LEGACY_SETTINGS,
    "none": (None, None),
    "NumericContainerLevel": (TopologyPolicy.RESTRICTED, False),
    "NumericPodLevel": (TopologyPolicy.RESTRICTED, True),
}


class _Resources(Wire):
    allocatable: dict[str, Quantity] = {}
    capacity: dict[str, Quantity] = {}


class _Allocation(Wire):
    consumer: str = ""
    """`namespace/name/uid`."""
    requests: dict[str, Quantity] = {}


class _Zone(Wire):
    type: str = ""
    name: str = ""
    resources: _Resources = field(default_factory=_Resources)
    allocations: tuple[_Allocation, ...] = ()
    children: "tuple[_Zone, ...]" = ()


class _Status(Wire):
    topology_policy: str = ""
    topology_zone: tuple[_Zone, ...] = ()


class _CustomNodeResource(Wire):
    status: _Status = field(default_factory=_Status)


def _walk(zones: tuple[_Zone, ...], depth: int = 0) -> Iterator[_Zone]:
    if zones and depth > _MAX_DEPTH:
        raise Contradiction(f"its zones are nested more than {_MAX_DEPTH} deep")
    for zone in zones:
        yield zone
        yield from _walk(zone.children, depth + 1)


def _zone_id(name: str) -> int:
    if not (name.isascii() and name.isdigit() and len(name) < 10):
        raise Contradiction(f"a zone of type Numa is named {quoted(name)}, not by its number")
    return reading.zone_id(int(name))


def _parts(numa: _Zone) -> Iterator[tuple[str, list[_Zone]]]:
    """Return each aligned resource with the zones that count it: the NUMA zone itself, or the devices under it."""
    own = [name for name in numa.resources.allocatable if name == CPU or is_memory(name) or is_device(name)]
    yield from ((name, [numa]) for name in own)
    below = defaultdict(list)
    for child in _walk(numa.children):
        for name in child.resources.allocatable:
            # Katalyst's own resources, such as bandwidth, are handed out by its agent and not by the kubelet.
            if is_device(name) and name not in own and "katalyst.kubewharf.io/" not in name:
                below[name].append(child)
    yield from below.items()


def _consumer(text: str) -> str:
    key, _, uid = text.rpartition("/")
    return (uid or key) if "/" in key else text


def _fill(report: Report, raw: bytes) -> Report:
    status = decode(raw, _CustomNodeResource).status
    policy, pod_scope = choice("topologyPolicy", status.topology_policy, _SETTINGS) or (None, None)
    zones = [(_zone_id(zone.name), zone) for zone in _walk(status.topology_zone) if zone.type == "Numa"]
    all_zones = reading.distinct_zones(number for number, _ in zones)
    supplies: dict[str, dict[int, Supply]] = {}
    held: dict[str, Counter[tuple[str, int]]] = defaultdict(Counter)
    for number, zone in zones:
        for resource, parts in _parts(zone):
            place, allocatable, capacity, used = f"zone {number}: {resource}", 0, 0, 0
            for part in parts:
                stated = part.resources.allocatable[resource]
                allocatable += whole(place, stated)
                capacity += whole(place, part.resources.capacity.get(resource, stated))
                for allocation in part.allocations:
                    if amount := whole(place, allocation.requests.get(resource, 0), round_up=True):
                        held[_consumer(allocation.consumer)][resource, number] += amount
                        used += amount
            total = allocatable if is_memory(resource) else capacity
            reading.add_supply(supplies, resource, number, Supply(total, allocatable, max(0, allocatable - used)))
    holdings = {
        pod: PodResources(amounts=tuple(sorted((*where, amount) for where, amount in amounts.items())))
        for pod, amounts in held.items()
    }
    figures = ReportedResources(KubeletSettings(policy, pod_scope), all_zones, supplies=supplies)
    return replace(report, figures=figures, listed=frozenset(holdings), holdings=holdings)


CUSTOM_NODE_RESOURCES = reading.report_kind(
    "CustomNodeResource", "node.katalyst.kubewharf.io", ("v1alpha1",), "customnoderesources", _fill
)
