"""Reads Pods, and keeps only what decisions need."""

import sys
from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from berthd.model.annotations import MIRROR, PodAnnotations, declared_annotations
from berthd.model.assignments import Assignment
from berthd.model.devices.claims import EXTENDED_RESOURCES, DeviceAssignment, PodResourceClaim
from berthd.model.disks import Disk
from berthd.model.formats.selectors import (
    REMEMBERED_WORKLOADS,
    SIGNATURE_BITS,
    Labels,
    intern_labels,
    namespace_signature,
    signature_of,
)
from berthd.model.formats.times import parse_time
from berthd.model.formats.wire import ObjectMeta, Wire, decode
from berthd.model.kinds import Kind
from berthd.model.pod_json import PodJson, SpecJson, StatusJson
from berthd.model.shape import Shape, shape_of, with_device_requests

A = TypeVar("A", bound=Assignment)

HAS_TERMS, HAS_CLAIMS, HAS_DEVICES, IS_EVICTING, IS_UNREADABLE, IS_TERMINATING = (
    1 << SIGNATURE_BITS + mark for mark in range(6)
)
"""Marks in a signature, so that a search for such pods skips the nodes that have none."""

_CRASH_LOOP_RESTARTS = 3
RESERVED_CONDITION = "v1.berthd.io/Reserved"
"""True on the pending pod that has the reservation against starvation. The type carries the record's version."""

_SYSTEM_PRIORITY = 2_000_000_000
_SYSTEM_CLASSES = ("system-cluster-critical", "system-node-critical")


class Owner(Struct, frozen=True, gc=False):
    """A pod's controller."""

    kind: str
    name: str
    uid: str


class PodVolumeClaim(Struct, frozen=True, gc=False):
    name: str
    ephemeral: bool
    """Made for this pod from a template, so usable only if the pod owns it."""


class Pod(Struct, frozen=True, gc=False):
    key: str
    """`namespace/name`."""
    uid: str
    """The key, for a pod that has no uid."""
    namespace: str
    labels: Labels
    annotations: PodAnnotations
    shape: Shape
    signature: int
    """Bloom bits of its namespace, labels, affinity terms and host ports, and the marks above."""
    node: str = ""
    phase: str = "Pending"
    created_at: float = 0.0
    started_at: float | None = None
    """When the kubelet took it up."""
    ready: bool = False
    starting_since: float | None = None
    """Since when it has been on a node without being ready. None if it is ready, or crashes over and over."""
    deleted_at: float | None = None
    """Its `deletionTimestamp`: when its grace period ends."""
    owner: Owner | None = None
    claims: tuple[PodVolumeClaim, ...] = ()
    resource_claims: tuple[PodResourceClaim, ...] = ()
    has_local_storage: bool = False
    disks: tuple[Disk, ...] = ()
    nominated_node: str = ""
    status_reason: str = ""
    unscheduled: tuple[str, str] | None = None
    """The reason and message of a false `PodScheduled` condition."""
    has_reservation: bool = False
    """Its `RESERVED_CONDITION` is true."""
    resource_version: str = ""
    """Kept only while the pod is unbound."""
    unreadable: str = ""
    """Why the object could not be read; its shape is then empty."""

    # The allocator and sessions set the fields below; no observed pod has them.
    binding: bool = False
    """Granted to its node, and not yet seen bound."""
    assignments: tuple[Assignment, ...] = ()
    evicting: bool = False
    """Its eviction is granted, and not yet seen."""
    overdue: bool = False
    """It is still there long after `deleted_at`, held by a finalizer or a stuck kubelet."""
    reserved_for: str = ""
    """Not a real pod but room held for one: the uid of the pod, or of the owner whose next pod may use it."""

    @property
    def name(self) -> str:
        return self.key[len(self.namespace) + 1 :]

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def terminating(self) -> bool:
        return self.deleted_at is not None

    @property
    def leaving(self) -> bool:
        return self.deleted_at is not None or self.evicting

    @property
    def frees_room(self) -> bool:
        """Whether plans may count on the pod's room coming free."""
        return self.leaving and not self.overdue

    @property
    def equivalence_key(self) -> Hashable:
        """A key that is equal for pods that every filter and score treats alike."""
        alone: Hashable = self.uid if self.claims or self.unreadable else ""
        if self.resource_claims and not alone:
            alone = tuple([entry.equivalence_key(self.uid) for entry in self.resource_claims])
        return self.shape, self.labels, self.annotations, self.owner, self.disks, alone

    def placed_on(self, node: str, assignments: tuple[Assignment, ...] = ()) -> "Pod":
        """Return the pod as its node is charged for it until the watch shows it bound."""
        placed = replace(self, node=node, assignments=assignments, binding=True)
        if assignments and (devices := placed.assignment(DeviceAssignment)):
            shape = with_device_requests(self.shape, devices.charges)
            return replace(placed, shape=shape, signature=self.signature | HAS_DEVICES)
        return placed

    def assignment(self, kind: type[A]) -> A | None:
        for assignment in self.assignments:
            if isinstance(assignment, kind):
                return assignment
        return None

    def marked_evicting(self) -> "Pod":
        return replace(self, evicting=True, signature=self.signature | IS_EVICTING)


@lru_cache(maxsize=REMEMBERED_WORKLOADS)
def _signature(namespace: str, labels: Labels, shape: Shape) -> int:
    bits = namespace_signature(namespace) | (HAS_TERMS if shape.pod_terms else 0)
    for item in (*labels.items(), *shape.pod_terms, *(port.port for port in shape.host_ports)):
        bits |= signature_of(item)
    return bits


_interned_owner = lru_cache(maxsize=REMEMBERED_WORKLOADS)(Owner)


def _owner(meta: ObjectMeta) -> Owner | None:
    for owner in meta.owner_references:
        if owner.controller:
            return _interned_owner(owner.kind, owner.name, owner.uid or f"{owner.kind}/{meta.namespace}/{owner.name}")
    return None


def _starting_since(wire: PodJson, ready_changed: str | None) -> float | None:
    status = wire.status
    containers = (*status.init_container_statuses, *status.container_statuses)
    if any(container.restart_count >= _CRASH_LOOP_RESTARTS for container in containers):
        return None
    since = ready_changed or status.start_time
    return parse_time(since) if since else wire.metadata.created_at


def _resource_claims(wire: PodJson, namespace: str) -> Iterator[PodResourceClaim]:
    generated = {entry.name: entry.resource_claim_name for entry in wire.status.resource_claim_statuses}
    for entry in wire.spec.resource_claims:
        name = entry.resource_claim_name or generated.get(entry.name)
        if name != "":  # a status without a claim's name says that none is needed
            yield PodResourceClaim(
                entry.name, f"{namespace}/{name}" if name else "", entry.resource_claim_template_name
            )
    if extended := wire.status.extended_resource_claim_status:
        yield PodResourceClaim(EXTENDED_RESOURCES, f"{namespace}/{extended.resource_claim_name}")


def pod_from(wire: PodJson) -> Pod:
    meta, spec, status = wire.metadata, wire.spec, wire.status
    ready, resize_infeasible, unscheduled = False, False, None
    ready_changed = None
    has_reservation = False
    for condition in status.conditions:
        if condition.type == "Ready":
            ready, ready_changed = condition.status == "True", condition.last_transition_time
        elif condition.type == "PodResizePending":
            resize_infeasible = condition.reason == "Infeasible"
        elif condition.type == RESERVED_CONDITION:
            has_reservation = condition.status == "True"
        elif condition.type == "PodScheduled" and condition.status == "False":
            unscheduled = (condition.reason, condition.message)
    claims, disks, has_local_storage = [], [], False
    for volume in spec.volumes:
        if volume.persistent_volume_claim:
            claims.append(PodVolumeClaim(volume.persistent_volume_claim.claim_name, ephemeral=False))
        elif volume.ephemeral:
            claims.append(PodVolumeClaim(f"{meta.name}-{volume.name}", ephemeral=True))
        elif volume.empty_dir or volume.host_path:
            has_local_storage = True
        elif disk := volume.disk():
            disks.append(disk)
    key, labels, shape = meta.key, intern_labels(meta.labels), shape_of(wire, resize_infeasible)
    marks = (HAS_CLAIMS if claims else 0) | (IS_TERMINATING if meta.deletion_timestamp else 0)
    namespace = sys.intern(meta.namespace or "default")
    resource_claims: tuple[PodResourceClaim, ...] = ()
    if spec.resource_claims or status.extended_resource_claim_status:
        resource_claims, marks = tuple(_resource_claims(wire, namespace)), marks | HAS_DEVICES
    signature = _signature(namespace, labels, shape)
    return Pod(
        key=key,
        uid=meta.uid or key,
        namespace=namespace,
        labels=labels,
        annotations=declared_annotations(meta.annotations),
        shape=shape,
        signature=signature | marks if marks else signature,
        node=sys.intern(spec.node_name),
        phase=sys.intern(status.phase or "Pending"),
        created_at=meta.created_at,
        started_at=parse_time(status.start_time) if status.start_time else None,
        ready=ready,
        starting_since=_starting_since(wire, ready_changed) if spec.node_name and not ready else None,
        deleted_at=parse_time(meta.deletion_timestamp) if meta.deletion_timestamp else None,
        owner=_owner(meta),
        claims=tuple(claims),
        resource_claims=resource_claims,
        has_local_storage=has_local_storage,
        disks=tuple(disks),
        nominated_node=status.nominated_node_name,
        status_reason=status.reason,
        unscheduled=unscheduled,
        has_reservation=has_reservation,
        resource_version="" if spec.node_name else meta.resource_version,
    )


def read_pod(raw: bytes) -> Pod:
    return pod_from(decode(raw, PodJson))


class _Outline(Wire):
    """The few fields that say whose problem an unreadable pod is."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    node_name: str = ""
    scheduler_name: str = ""
    phase: str = ""


class _OutlineJson(Wire):
    metadata: _Outline
    spec: _Outline = field(default_factory=_Outline)
    status: _Outline = field(default_factory=_Outline)


def salvage_pod(raw: bytes, why: str) -> Pod:
    outline = decode(raw, _OutlineJson)
    wire = PodJson(
        ObjectMeta(outline.metadata.name, outline.metadata.namespace, outline.metadata.uid),
        SpecJson(node_name=outline.spec.node_name, scheduler_name=outline.spec.scheduler_name),
        StatusJson(outline.status.phase),
    )
    return replace(pod_from(wire), unreadable=why, signature=IS_UNREADABLE)


PODS = Kind("Pod", "", ("v1",), "pods", True, read_pod, salvage=salvage_pod)


def names_its_node(pod: Pod) -> bool:
    terms = pod.shape.node_rule.terms
    return bool(terms) and all(any(rule.operator == "In" for rule in term.match_fields) for term in terms or ())


def requires_its_node(pod: Pod) -> bool:
    """Return whether this is a DaemonSet's pod that can run on one node only."""
    return is_daemon_set_pod(pod) and names_its_node(pod)


def is_daemon_set_pod(pod: Pod) -> bool:
    return pod.owner is not None and pod.owner.kind == "DaemonSet"


def is_static_pod(pod: Pod) -> bool:
    return MIRROR in pod.annotations or (pod.owner is not None and pod.owner.kind == "Node")


def belongs_to_node(pod: Pod) -> bool:
    """Return whether the pod exists for its node's sake, so that a node with only such pods is empty."""
    return is_daemon_set_pod(pod) or is_static_pod(pod)


def has_system_priority(pod: Pod) -> bool:
    return pod.shape.priority >= _SYSTEM_PRIORITY or pod.shape.priority_class in _SYSTEM_CLASSES


def is_system_critical(pod: Pod) -> bool:
    """Return whether the cluster depends on the pod. Any tenant can name a system class, so the namespace counts."""
    return pod.namespace == "kube-system" and has_system_priority(pod)
