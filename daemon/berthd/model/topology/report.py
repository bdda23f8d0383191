"""Defines what a report says about its node, whatever its format. None means that the report does not say."""

from collections.abc import Mapping
from enum import Enum

from msgspec import Struct

from berthd.model.formats.quantity import MEMORY

MAX_ZONES = 64
"""Zone ids are below this, as in the kubelet's masks."""

OWN_KIND = "NodeTopology"
NODE_RESOURCE_KIND = "NodeResourceTopology"
KINDS_BY_RANK = (OWN_KIND, "Numatopology", NODE_RESOURCE_KIND, "CustomNodeResource")


class TopologyPolicy(Enum):
    NONE = "none"
    BEST_EFFORT = "best-effort"
    RESTRICTED = "restricted"
    SINGLE_NUMA_NODE = "single-numa-node"


def is_memory(resource: str) -> bool:
    return resource == MEMORY or resource.startswith("hugepages-")


def is_device(resource: str) -> bool:
    """Return whether a device plugin could offer the resource. `kubernetes.io` names are reserved."""
    return "/" in resource and "kubernetes.io/" not in resource


class Cpu(Struct, frozen=True, gc=False):
    id: int = 0
    core: int = 0
    """Unique within its socket at least."""
    socket: int = 0
    zone: int = 0


class Supply(Struct, frozen=True, gc=False):
    """One resource in one zone, in whole CPUs, bytes or devices."""

    total: int
    """What the kubelet judges a request's least width by."""
    allocatable: int
    free: int


class PodResources(Struct, frozen=True, gc=False, cache_hash=True):
    """What one pod holds."""

    cpus: int = 0
    amounts: tuple[tuple[str, int, int], ...] = ()
    """Sorted (resource, zone, amount). CPUs are here where their ids are unknown."""
    memory_groups: tuple[int, ...] = ()


class KubeletSettings(Struct, frozen=True, gc=False):
    """The kubelet's configuration."""

    policy: TopologyPolicy | None = None
    pod_scope: bool | None = None
    pins_cpus: bool | None = None
    pins_memory: bool | None = None
    options: tuple[str, ...] | None = None


class ReportedResources(Struct, frozen=True, gc=False):
    """The machine, and how much of it is free."""

    settings: KubeletSettings = KubeletSettings()
    zones: int = 0
    cpus: tuple[Cpu, ...] = ()
    """Empty where there are only counts, which are then in `supplies`."""
    reserved_cpus: int | None = None
    reserved_cpu_count: int = 0
    free_cpus: int = 0
    """May include reserved ones."""
    supplies: Mapping[str, Mapping[int, Supply]] = {}
    """By resource and zone."""
    memory_groups: Mapping[int, int] | None = None
    distances: Mapping[int, Mapping[int, int]] = {}


class Report(Struct, frozen=True, gc=False):
    node: str
    kind: str
    written_at: float | None = None
    figures: ReportedResources = ReportedResources()
    listed: frozenset[str] | None = None
    """The pods that the figures include, each by uid or else as `namespace/name`."""
    holdings: Mapping[str, PodResources] = {}
    """Keyed like `listed`."""
    fingerprint: str = ""
    fingerprints_all_pods: bool = True
    problem: str = ""
    """Why the figures cannot be used."""
    raw: bytes = b""
    """A NodeResourceTopology's JSON."""
