"""Reads claims, volumes, and the objects that limit where volumes can be made and attached."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from msgspec import Struct, field

from berthd.model.disks import MIGRATED_DRIVERS, DiskSourcesJson
from berthd.model.formats.quantity import MAX_AMOUNT, Quantity, parse_amount
from berthd.model.formats.selectors import (
    EVERYTHING,
    LabelSelector,
    NodeSelector,
    NodeTerm,
    Requirement,
    Selector,
    read_selector,
)
from berthd.model.formats.wire import ObjectMeta, Wire, decode
from berthd.model.kinds import Change, Kind
from berthd.model.namespace_limits import LIMIT_RANGES, QUOTAS
from berthd.model.shape import NodeRule

T = TypeVar("T")

SELECTED_NODE = "volume.kubernetes.io/selected-node"
BOUND_BY_CONTROLLER = "pv.kubernetes.io/bound-by-controller"
BIND_COMPLETED = "pv.kubernetes.io/bind-completed"
_CLASS_ANNOTATION = "volume.beta.kubernetes.io/storage-class"
_NO_PROVISIONER = "kubernetes.io/no-provisioner"

ZONE_LABELS = {
    "topology.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region": "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region": "topology.kubernetes.io/region",
}
"""From each label that can tie a volume to a place, to its present name."""

ANYWHERE = NodeRule(EVERYTHING, None)


class Need(Struct, frozen=True, gc=False, cache_hash=True):
    """What a claim requests of a volume. It is equal for the claims of a StatefulSet's replicas."""

    storage_class: str
    size_bytes: int
    access_modes: frozenset[str]
    volume_mode: str
    attributes_class: str
    selector: Selector


class VolumeClaim(Struct, frozen=True, gc=False):
    key: str
    uid: str
    resource_version: str
    need: Need
    volume: str
    """The volume that it names; the binding may not be complete yet."""
    bound: bool
    lost: bool
    terminating: bool
    selected_node: str | None
    """Where a scheduler has asked for its volume to be made."""
    owner_uid: str

    @property
    def name(self) -> str:
        return self.key.partition("/")[2]


class Attachable(Struct, frozen=True, gc=False):
    """What takes one of a node's attachment slots."""

    driver: str
    handle: str


class Volume(Struct, frozen=True, gc=False):
    name: str
    resource_version: str
    labels: dict[str, str]
    storage_class: str
    size_bytes: int
    access_modes: frozenset[str]
    volume_mode: str
    attributes_class: str
    reach: NodeRule
    available: bool
    terminating: bool
    claim_key: str
    """The claim that it is bound or reserved to."""
    claim_uid: str
    attachable: Attachable | None

    def is_for(self, claim: VolumeClaim) -> bool:
        return self.claim_key == claim.key and self.claim_uid in ("", claim.uid)

    def could_hold(self, need: Need) -> bool:
        """Return whether class, mode and size fit. That is required even of a volume that is reserved for the claim."""
        offered = (self.storage_class, self.volume_mode, self.attributes_class)
        wanted = (need.storage_class, need.volume_mode, need.attributes_class)
        return offered == wanted and self.size_bytes >= need.size_bytes and not self.terminating

    def suits(self, need: Need) -> bool:
        return self.could_hold(need) and need.access_modes <= self.access_modes and need.selector.matches(self.labels)

    def zones(self) -> list[Requirement]:
        """Return what its zone and region labels require. `a__b` lists several; a malformed value is skipped."""
        listed = {key: self.labels[key].split("__") for key in ZONE_LABELS if key in self.labels}
        return [Requirement(key, "In", tuple(values)) for key, values in listed.items() if all(values)]


class StorageClass(Struct, frozen=True, gc=False):
    name: str
    provisioner: str
    """Empty if its volumes are made by hand."""
    waits_for_pod: bool
    reach: NodeRule


class Capacity(Struct, frozen=True, gc=False):
    """A CSIStorageCapacity."""

    name: str
    storage_class: str
    size_bytes: int
    """Of the largest volume that can be made; -1 if it does not say."""
    reach: NodeRule

    def suits(self, need: Need) -> bool:
        return self.size_bytes >= need.size_bytes


class Attachment(Struct, frozen=True, gc=False):
    """A VolumeAttachment."""

    name: str
    node: str
    driver: str
    volume: str


class _Amounts(Wire):
    requests: dict[str, Quantity] = {}


class _Phase(Wire):
    phase: str = ""


class _ClaimSpec(Wire):
    access_modes: tuple[str, ...] = ()
    resources: _Amounts = field(default_factory=_Amounts)
    selector: LabelSelector | None = None
    storage_class_name: str = ""
    volume_attributes_class_name: str = ""
    volume_mode: str = "Filesystem"
    volume_name: str = ""


class _ClaimJson(Wire):
    metadata: ObjectMeta
    spec: _ClaimSpec = field(default_factory=_ClaimSpec)
    status: _Phase = field(default_factory=_Phase)


def _size_bytes(amounts: Mapping[str, Quantity]) -> int:
    return parse_amount("storage", amounts.get("storage", 0))


def read_claim(raw: bytes) -> VolumeClaim:
    wire = decode(raw, _ClaimJson)
    meta, spec, phase = wire.metadata, wire.spec, wire.status.phase
    owners = (
        owner.uid or CLAIMS.key_of(meta.namespace, owner.name) for owner in meta.owner_references if owner.controller
    )
    return VolumeClaim(
        key=meta.key,
        uid=meta.uid,
        resource_version=meta.resource_version,
        need=Need(
            meta.annotations.get(_CLASS_ANNOTATION, spec.storage_class_name),
            _size_bytes(spec.resources.requests),
            frozenset(spec.access_modes),
            spec.volume_mode,
            spec.volume_attributes_class_name,
            EVERYTHING if spec.selector is None else read_selector(spec.selector),
        ),
        volume=spec.volume_name,
        # Only a claim that was written by hand has no phase.
        bound=bool(spec.volume_name) and (BIND_COMPLETED in meta.annotations or phase in ("Bound", "")),
        lost=phase == "Lost",
        terminating=meta.deletion_timestamp is not None,
        selected_node=meta.annotations.get(SELECTED_NODE),
        owner_uid=next(owners, ""),
    )


class _Reference(Wire):
    namespace: str = ""
    name: str = ""
    uid: str = ""


class _Csi(Wire):
    driver: str = ""
    volume_handle: str = ""


class _Affinity(Wire):
    required: NodeSelector | None = None


class _VolumeSpec(DiskSourcesJson):
    access_modes: tuple[str, ...] = ()
    capacity: dict[str, Quantity] = {}
    claim_ref: _Reference | None = None
    csi: _Csi | None = None
    node_affinity: _Affinity = field(default_factory=_Affinity)
    storage_class_name: str = ""
    volume_attributes_class_name: str = ""
    volume_mode: str = "Filesystem"


class _VolumeJson(Wire):
    metadata: ObjectMeta
    spec: _VolumeSpec = field(default_factory=_VolumeSpec)
    status: _Phase = field(default_factory=_Phase)


def _volume_reach(required: NodeSelector | None) -> NodeRule:
    """Return the nodes that can reach a volume. Kubernetes matches only labels here, so every `matchFields` holds."""
    terms = required.terms() if required else None
    if terms is None or any(term.match_fields and not term.match_expressions for term in terms):
        return ANYWHERE
    return NodeRule(EVERYTHING, tuple(NodeTerm(term.match_expressions) for term in terms))


def _attachable(spec: _VolumeSpec) -> Attachable | None:
    if spec.csi:
        return Attachable(spec.csi.driver, spec.csi.volume_handle)
    disk = spec.disk()
    return Attachable(MIGRATED_DRIVERS[disk.plugin], disk.name) if disk and disk.plugin in MIGRATED_DRIVERS else None


def read_volume(raw: bytes) -> Volume:
    wire = decode(raw, _VolumeJson)
    meta, spec, claim = wire.metadata, wire.spec, wire.spec.claim_ref
    return Volume(
        name=meta.name,
        resource_version=meta.resource_version,
        labels=meta.labels,
        storage_class=meta.annotations.get(_CLASS_ANNOTATION, spec.storage_class_name),
        size_bytes=_size_bytes(spec.capacity),
        access_modes=frozenset(spec.access_modes),
        volume_mode=spec.volume_mode,
        attributes_class=spec.volume_attributes_class_name,
        reach=_volume_reach(spec.node_affinity.required),
        available=claim is None and wire.status.phase in ("Available", ""),
        terminating=meta.deletion_timestamp is not None,
        claim_key=CLAIMS.key_of(claim.namespace, claim.name) if claim else "",
        claim_uid=claim.uid if claim else "",
        attachable=_attachable(spec),
    )


class _TopologyLabel(Wire):
    key: str
    values: tuple[str, ...] = ()


class _Topology(Wire):
    match_label_expressions: tuple[_TopologyLabel, ...] = ()


class _ClassJson(Wire):
    metadata: ObjectMeta
    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[_Topology, ...] = ()


def read_storage_class(raw: bytes) -> StorageClass:
    wire = decode(raw, _ClassJson)
    terms = tuple(
        NodeTerm(tuple(Requirement(label.key, "In", label.values) for label in topology.match_label_expressions))
        for topology in wire.allowed_topologies
    )
    return StorageClass(
        wire.metadata.name,
        "" if wire.provisioner == _NO_PROVISIONER else wire.provisioner,
        wire.volume_binding_mode == "WaitForFirstConsumer",
        NodeRule(EVERYTHING, terms or None),
    )


class _CapacityJson(Wire):
    metadata: ObjectMeta
    storage_class_name: str = ""
    node_topology: LabelSelector | None = None
    capacity: Quantity | None = None
    maximum_volume_size: Quantity | None = None


def read_capacity(raw: bytes) -> Capacity:
    wire = decode(raw, _CapacityJson)
    largest = wire.capacity if wire.maximum_volume_size is None else wire.maximum_volume_size
    size_bytes = -1 if largest is None else parse_amount("capacity", largest)
    return Capacity(
        wire.metadata.key, wire.storage_class_name, size_bytes, NodeRule(read_selector(wire.node_topology), None)
    )


class _Count(Wire):
    count: int | None = None


class _NodeDriver(Wire):
    name: str = ""
    allocatable: _Count = field(default_factory=_Count)


class _CsiSpec(Wire):
    """The spec of a CSINode, a CSIDriver or a VolumeAttachment."""

    drivers: tuple[_NodeDriver, ...] = ()
    storage_capacity: bool = False
    prevent_pod_scheduling_if_missing: bool = False
    attach_required: bool = True
    attacher: str = ""
    node_name: str = ""
    source: dict[str, Any] = {}


class _CsiJson(Wire):
    metadata: ObjectMeta
    spec: _CsiSpec = field(default_factory=_CsiSpec)


def read_attach_limits(raw: bytes) -> Mapping[str, int]:
    """Read a CSINode: for each driver that is installed, how many volumes the node can have attached."""
    counts = {driver.name: driver.allocatable.count for driver in decode(raw, _CsiJson).spec.drivers}
    return {driver: MAX_AMOUNT if count is None else count for driver, count in counts.items()}


class CsiDriver(Struct, frozen=True, gc=False):
    publishes_capacity: bool
    required_on_node: bool
    """Whether its volumes keep a pod off the nodes that it is not installed on."""
    attaches: bool


def read_driver(raw: bytes) -> CsiDriver:
    spec = decode(raw, _CsiJson).spec
    return CsiDriver(spec.storage_capacity, spec.prevent_pod_scheduling_if_missing, spec.attach_required)


def read_attachment(raw: bytes) -> Attachment:
    wire = decode(raw, _CsiJson)
    volume = str(wire.spec.source.get("persistentVolumeName") or "")
    return Attachment(wire.metadata.name, wire.spec.node_name, wire.spec.attacher, volume)


def _storage_kind(name: str, plural: str, read: Callable[[bytes], T], namespaced: bool = False) -> Kind[T]:
    return Kind(name, "storage.k8s.io", ("v1",), plural, namespaced, read, Change.STORAGE)


CLAIMS: Kind[VolumeClaim] = Kind(
    "PersistentVolumeClaim", "", ("v1",), "persistentvolumeclaims", True, read_claim, Change.STORAGE
)
VOLUMES = Kind("PersistentVolume", "", ("v1",), "persistentvolumes", False, read_volume, Change.STORAGE)
STORAGE_CLASSES = _storage_kind("StorageClass", "storageclasses", read_storage_class)
CAPACITIES = _storage_kind("CSIStorageCapacity", "csistoragecapacities", read_capacity, namespaced=True)
ATTACH_LIMITS = _storage_kind("CSINode", "csinodes", read_attach_limits)
DRIVERS = _storage_kind("CSIDriver", "csidrivers", read_driver)
ATTACHMENTS = _storage_kind("VolumeAttachment", "volumeattachments", read_attachment)

STORAGE_KINDS: tuple[Kind[Any], ...] = (
    CLAIMS,
    VOLUMES,
    STORAGE_CLASSES,
    CAPACITIES,
    ATTACH_LIMITS,
    DRIVERS,
    ATTACHMENTS,
    LIMIT_RANGES,
    QUOTAS,
)
