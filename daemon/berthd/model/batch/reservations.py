"""Reads Koordinator's Reservation objects: room on a node that is kept for certain pods."""

from math import inf

import msgspec
from msgspec import Raw, Struct, field

from berthd.model.annotations import pod_annotation
from berthd.model.assignments import Assignment
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import POD_COUNT, Quantity, Resources, parse_resources
from berthd.model.formats.selectors import EVERYTHING, LabelSelector, Selector, read_selector
from berthd.model.formats.times import parse_duration, parse_time
from berthd.model.formats.wire import ObjectMeta, Wire, decode
from berthd.model.kinds import Change, Kind
from berthd.model.pod import Pod

RESERVATION_ALLOCATED = pod_annotation("scheduling.koordinator.sh/reservation-allocated")
"""On a pod that uses a Reservation: its name and uid, as JSON."""


class ObjectName(Struct, frozen=True, gc=False, omit_defaults=True):
    """Names an object by any of these fields. One that is empty matches anything."""

    kind: str = ""
    namespace: str = ""
    name: str = ""
    uid: str = ""

    def matches(self, kind: str, namespace: str, name: str, uid: str) -> bool:
        pairs = (self.kind, kind), (self.namespace, namespace), (self.name, name), (self.uid, uid)
        return all(wanted in ("", given) for wanted, given in pairs)


class ReservationOwner(Struct, frozen=True, gc=False):
    """Conditions that a pod must all meet."""

    pod: ObjectName
    controller: ObjectName | None
    selector: Selector

    def matches(self, pod: Pod) -> bool:
        owner = pod.owner
        if self.controller and not (
            owner and self.controller.matches(owner.kind, pod.namespace, owner.name, owner.uid)
        ):
            return False
        return self.pod.matches("Pod", pod.namespace, pod.name, pod.uid) and self.selector.matches(pod.labels)


class ReservationObject(Struct, frozen=True, gc=False):
    name: str
    uid: str
    phase: str
    scheduler: str
    template: bytes
    """The JSON of the pod template that says how much room to hold, and where."""
    resource_version: str
    node: str
    unallocated: Resources
    """What its status shows as left."""
    allocated_to: frozenset[str]
    """The uids of the pods that its status has taken account of."""
    owners: tuple[ReservationOwner, ...]
    expires_at: float
    allocate_once: bool
    is_restricted: bool
    """Whether a pod may use it only if it fits inside."""
    is_closed: bool
    """Whether it keeps its room but admits no further pod."""


class _OwnerJson(Wire):
    object: ObjectName = ObjectName()
    controller: ObjectName | None = None
    label_selector: LabelSelector | None = None


class _TemplateSpec(Wire):
    scheduler_name: str = ""


class _TemplateJson(Wire):
    spec: _TemplateSpec = field(default_factory=_TemplateSpec)


class _ReservationSpec(Wire):
    template: Raw = Raw(b"{}")
    owners: tuple[_OwnerJson, ...] = ()
    ttl: str = "24h"
    expires: str = ""
    allocate_once: bool = True
    allocate_policy: str = ""
    unschedulable: bool = False


class _ReservationStatus(Wire):
    phase: str = "Pending"
    node_name: str = ""
    allocatable: dict[str, Quantity] = {}
    allocated: dict[str, Quantity] = {}
    current_owners: tuple[ObjectName, ...] = ()


class _ReservationJson(Wire):
    metadata: ObjectMeta
    spec: _ReservationSpec = field(default_factory=_ReservationSpec)
    status: _ReservationStatus = field(default_factory=_ReservationStatus)


def _expires_at(wire: _ReservationJson) -> float:
    """Return when the Reservation lapses. `expires` comes before `ttl`, and a `ttl` of 0 means never."""
    try:
        if wire.spec.expires:
            return parse_time(wire.spec.expires)
        ttl_seconds = parse_duration(wire.spec.ttl)
    except BadInput as error:
        raise BadInput(f"spec.{'expires' if wire.spec.expires else 'ttl'}: {error}") from None
    return wire.metadata.created_at + ttl_seconds if ttl_seconds and wire.metadata.created_at else inf


def read_reservation(raw: bytes) -> ReservationObject:
    wire = decode(raw, _ReservationJson)
    spec, status = wire.spec, wire.status
    allocated = parse_resources(status.allocated)
    template = b"{}" if bytes(spec.template) == b"null" else bytes(spec.template)
    left = {name: amount - allocated.get(name, 0) for name, amount in parse_resources(status.allocatable).items()}
    return ReservationObject(
        name=wire.metadata.name,
        uid=wire.metadata.uid or wire.metadata.name,
        phase=status.phase,
        scheduler=decode(template, _TemplateJson).spec.scheduler_name or "default-scheduler",
        template=template,
        resource_version=wire.metadata.resource_version,
        node=status.node_name,
        unallocated={name: amount for name, amount in left.items() if amount > 0 and name != POD_COUNT},
        allocated_to=frozenset(owner.uid or f"{owner.namespace}/{owner.name}" for owner in status.current_owners),
        owners=tuple(
            ReservationOwner(
                owner.object,
                owner.controller,
                EVERYTHING if owner.label_selector is None else read_selector(owner.label_selector),
            )
            for owner in spec.owners
        ),
        expires_at=_expires_at(wire),
        allocate_once=spec.allocate_once,
        is_restricted=spec.allocate_policy == "Restricted",
        is_closed=spec.unschedulable or wire.metadata.deletion_timestamp is not None,
    )


RESERVATIONS = Kind(
    "Reservation",
    "scheduling.koordinator.sh",
    ("v1alpha1",),
    "reservations",
    False,
    read_reservation,
    Change.GROUPS,
    custom=True,
)


class ReservationAssignment(Assignment, frozen=True):
    """The Reservation whose room a pod uses."""

    name: str
    uid: str

    def annotations(self) -> dict[str, str]:
        return {RESERVATION_ALLOCATED: msgspec.json.encode(ObjectName(name=self.name, uid=self.uid)).decode()}
