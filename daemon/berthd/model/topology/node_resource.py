"""Reads `NodeResourceTopology`, v1alpha1 and v1alpha2: counts for each zone, and a fingerprint of the pods counted."""

import re
from collections.abc import Iterable
from functools import lru_cache

from msgspec import field
from msgspec.structs import replace
from xxhash import xxh64_hexdigest, xxh64_intdigest

from berthd.model.formats.errors import quoted
from berthd.model.formats.quantity import CPU, Quantity
from berthd.model.formats.wire import Wire, decode
from berthd.model.topology import reading
from berthd.model.topology.reading import Contradiction, choice, whole
from berthd.model.topology.report import (
    NODE_RESOURCE_KIND,
    KubeletSettings,
    Report,
    ReportedResources,
    Supply,
    is_device,
    is_memory,
)

_ZONE_NAME = re.compile(r"node-([0-9]{1,9})")


class _Attribute(Wire):
    name: str = ""
    value: str = ""


class _Cost(Wire):
    name: str = ""
    value: int = 0


class _Resource(Wire):
    name: str = ""
    capacity: Quantity | None = None
    allocatable: Quantity | None = None
    available: Quantity = 0


class _Zone(Wire):
    name: str = ""
    type: str = ""
    costs: tuple[_Cost, ...] = ()
    resources: tuple[_Resource, ...] = ()


class _Meta(Wire):
    annotations: dict[str, str] = {}


class _NodeResourceTopology(Wire):
    metadata: _Meta = field(default_factory=_Meta)
    zones: tuple[_Zone, ...] = ()
    attributes: tuple[_Attribute, ...] = ()
    topology_policies: tuple[str, ...] = ()


@lru_cache(maxsize=16384)
def _pod_hash(key: str) -> int:
    namespace, _, name = key.partition("/")
    return xxh64_intdigest(name.encode(), seed=xxh64_intdigest(namespace.encode()))


def fingerprint_of(pod_keys: Iterable[str]) -> str:
    """Return the exporter's digest of a set of `namespace/name`."""
    hashes = sorted(map(_pod_hash, pod_keys))
    return "pfp0v001" + xxh64_hexdigest(b"".join(digest.to_bytes(8, "little") for digest in hashes))


def _settings(attributes: dict[str, str], legacy: tuple[str, ...]) -> KubeletSettings:
    policy = choice("topologyManagerPolicy", attributes.get("topologyManagerPolicy", ""), reading.POLICIES)
    pod_scope = choice("topologyManagerScope", attributes.get("topologyManagerScope", ""), reading.SCOPES)
    if legacy and policy is None:
        choice("topologyPolicies", legacy[0], reading.LEGACY_SETTINGS)
    old_policy, old_scope = reading.LEGACY_SETTINGS.get(legacy[0] if legacy else "", (None, None))
    return KubeletSettings(policy or old_policy, old_scope if pod_scope is None else pod_scope)


def _zone_id(name: str) -> int:
    if match := _ZONE_NAME.fullmatch(name):
        return reading.zone_id(int(match[1]))
    raise Contradiction(f"a zone of type Node is named {quoted(name)}, not node-N")


def _supply(zone: int, resource: _Resource) -> Supply:
    place = f"zone {zone}: {resource.name}"
    free = whole(f"{place}: available", resource.available)
    stated = [
        whole(f"{place}: {name}", quantity)
        for name, quantity in (("capacity", resource.capacity), ("allocatable", resource.allocatable))
        if quantity is not None
    ] or [free]
    capacity, allocatable = stated[0], stated[-1]
    return Supply(allocatable if is_memory(resource.name) else capacity, allocatable, free)


def _fill(report: Report, raw: bytes) -> Report:
    wire = decode(raw, _NodeResourceTopology)
    attributes = {attribute.name: attribute.value for attribute in wire.attributes}
    zones = [(_zone_id(zone.name), zone) for zone in wire.zones if zone.type == "Node"]
    all_zones = reading.distinct_zones(number for number, _ in zones)
    ids = {zone.name: number for number, zone in zones}
    supplies: dict[str, dict[int, Supply]] = {}
    distances = {}
    for number, zone in zones:
        for resource in zone.resources:
            if resource.name == CPU or is_memory(resource.name) or is_device(resource.name):
                reading.add_supply(supplies, resource.name, number, _supply(number, resource))
        costs = {ids[cost.name]: reading.distance(cost.value) for cost in zone.costs if cost.name in ids}
        if len(costs) == len(ids):
            distances[number] = costs
    return replace(
        report,
        figures=ReportedResources(
            _settings(attributes, wire.topology_policies), all_zones, supplies=supplies, distances=distances
        ),
        fingerprint=attributes.get("nodeTopologyPodsFingerprint")
        or wire.metadata.annotations.get("topology.node.k8s.io/fingerprint", ""),
        fingerprints_all_pods=attributes.get("nodeTopologyPodsFingerprintMethod") != "with-exclusive-resources",
    )


NODE_RESOURCE_TOPOLOGIES = reading.report_kind(
    NODE_RESOURCE_KIND, "topology.node.k8s.io", ("v1alpha2", "v1alpha1"), "noderesourcetopologies", _fill
)
