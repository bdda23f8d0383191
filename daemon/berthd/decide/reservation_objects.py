"""Turns Koordinator's Reservation objects into held room, and says which pods may use it.

An `Available` Reservation holds what its status shows as left, less the pods on its node that name it in an annotation
and that its status does not count yet. All of that is in the API server, so a new leader comes to the same amounts.
"""

from collections import defaultdict
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from berthd.decide.steps import Release, Reserve, Transaction
from berthd.model.batch.reservations import (
    RESERVATION_ALLOCATED,
    RESERVATIONS,
    ObjectName,
    ReservationAssignment,
    ReservationObject,
)
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import CPU, POD_COUNT, Resources
from berthd.model.formats.wire import decode
from berthd.model.pod import Pod
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.snapshot import Snapshot
from berthd.state.store import Version

_PREFIX = "reservation/"
"""Starts the key that is both the placeholder's uid and its beneficiary. The Reservation's name follows."""


def placeholder_key(reservation: ReservationObject) -> str:
    return _PREFIX + reservation.name


class _OwnerIndex:
    """Finds the open Reservations whose owners a pod could be, without a look at all of them."""

    def __init__(self, reservations: Version[ReservationObject]) -> None:
        self._by_trait: defaultdict[object, list[ReservationObject]] = defaultdict(list)
        for reservation in reservations.values():
            for owner in reservation.owners if reservation.phase == "Available" and not reservation.is_closed else ():
                controller = owner.controller.name if owner.controller else ""
                self._by_trait[min(owner.selector.pairs, default=owner.pod.name or controller)].append(reservation)

    def owned_by(self, pod: Pod) -> list[ReservationObject]:
        traits = ("", pod.name, pod.owner.name if pod.owner else "", *pod.labels.items())
        near = {found.name: found for trait in traits for found in self._by_trait.get(trait, ())}
        return [near[name] for name in sorted(near) if any(owner.matches(pod) for owner in near[name].owners)]


def _reservation_of(session: Session, held: Pod) -> ReservationObject | None:
    is_ours = held.reserved_for.startswith(_PREFIX)
    return session.snapshot.objects(RESERVATIONS).get(held.reserved_for.removeprefix(_PREFIX)) if is_ours else None


def _can_use(session: Session, reservation: ReservationObject, pod: Pod) -> bool:
    state = session.state(reservation.node)
    held = state.pods.get(placeholder_key(reservation)) if state else None
    if held is None:
        return False
    left = held.shape.requests
    wanted = {name: amount for name, amount in pod.shape.requests.items() if name in left and name != POD_COUNT}
    return bool(wanted) and not (reservation.is_restricted and any(wanted[name] > left[name] for name in wanted))


def reservation_keys(session: Session, pod: Pod) -> list[str]:
    """Return the beneficiary keys of the Reservations that the pod may use."""
    if not session.snapshot.objects(RESERVATIONS):
        return []
    owned = session.derived(RESERVATIONS, _OwnerIndex).owned_by(pod)
    return [placeholder_key(reservation) for reservation in owned if _can_use(session, reservation, pod)]


def _without(room: Resources, requests: Resources) -> dict[str, int]:
    left = {name: amount - requests.get(name, 0) for name, amount in room.items() if name != POD_COUNT}
    return {name: amount for name, amount in left.items() if amount > 0}


def remainder_after(session: Session, held: Pod, pod: Pod) -> Pod | None:
    """Return the placeholder for what stays held once the pod has used a Reservation that several pods may share."""
    reservation = _reservation_of(session, held)
    if (
        reservation is None
        or reservation.allocate_once
        or not (left := _without(held.shape.requests, pod.shape.requests))
    ):
        return None
    return replace(held, shape=replace(held.shape, requests={**left, POD_COUNT: 1}))


def reservation_assignment(session: Session, held: Pod) -> ReservationAssignment | None:
    """Return the record that a pod uses this held room, if that is a Reservation's."""
    reservation = _reservation_of(session, held)
    return ReservationAssignment(reservation.name, reservation.uid) if reservation else None


@lru_cache(maxsize=4096)
def _allocated_uid(annotation: str) -> str:
    try:
        return decode(annotation, ObjectName).uid
    except BadInput:
        return ""


def _reservation_used_by(pod: Pod) -> str | None:
    if assigned := pod.assignment(ReservationAssignment):
        return assigned.uid
    annotation = pod.annotations.get(RESERVATION_ALLOCATED)
    return _allocated_uid(annotation) if annotation else None


def uncounted_users(state: NodeState, reservation: ReservationObject) -> list[Pod]:
    """Return the pods that use the Reservation, and that its status does not show. Only an owner's word counts."""
    return [
        pod
        for pod in state.pods.values()
        if _reservation_used_by(pod) == reservation.uid and pod.uid not in reservation.allocated_to
        if not pod.reserved_for and any(owner.matches(pod) for owner in reservation.owners)
    ]


def _room_to_hold(session: Session, reservation: ReservationObject) -> Resources:
    state = session.state(reservation.node)
    if state is None or reservation.phase != "Available" or reservation.expires_at <= session.now:
        return {}
    users, room = uncounted_users(state, reservation), reservation.unallocated
    if reservation.allocate_once and (users or reservation.allocated_to):
        return {}
    for user in users:
        room = _without(room, user.shape.requests)
    return room


def template_manifest(reservation: ReservationObject) -> bytes:
    """Return the JSON of the pod that a Reservation keeps room for, under the name and uid of its placeholder."""
    template = msgspec.json.decode(reservation.template)
    metadata = template.get("metadata") or {}
    if not isinstance(metadata, dict):
        raise BadInput("spec.template.metadata is not an object")
    spec = template.get("spec") or {}
    if node := spec.pop("nodeName", None):
        only = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [only]}}
        spec["affinity"] = {"nodeAffinity": required}
    key = placeholder_key(reservation)
    named = {"namespace": metadata.get("namespace"), "labels": metadata.get("labels"), "name": key, "uid": key}
    return msgspec.json.encode({"metadata": named, "spec": spec | {"schedulerName": key}})


def as_quantities(room: Resources) -> dict[str, str]:
    return {name: f"{amount}m" if name == CPU else str(amount) for name, amount in room.items() if name != POD_COUNT}


def _reserve(reservation: ReservationObject, room: Resources) -> Reserve:
    # The placeholder names a scheduler that is nobody's, so that it is in no queue.
    key, requests = placeholder_key(reservation), as_quantities(room)
    spec = {"schedulerName": key, "containers": [{"name": "room", "resources": {"requests": requests}}]}
    metadata = {"namespace": "Reservation", "name": reservation.name, "uid": key}
    manifest = msgspec.json.encode({"metadata": metadata, "spec": spec})
    name = f"Reservation/{reservation.name}"
    return Reserve(
        name, key, reservation.node, reservation.expires_at, manifest=manifest, beneficiary=key, checked=False
    )


def reservation_steps(session: Session, since: Snapshot | None = None) -> list[Transaction]:
    """Return the steps that bring held room in line with the Reservations, or with those affected `since` then."""
    snapshot, steps = session.snapshot, list[Transaction]()
    reservations = snapshot.objects(RESERVATIONS)
    changed = set(reservations.changed_since(since.objects(RESERVATIONS)) if since else reservations)
    if since:
        changed.update(
            one.name for one in reservations.values() if snapshot.state(one.node) is not since.state(one.node)
        )
    for name in sorted(changed):
        reservation, hold = reservations.get(name), snapshot.holds.get(_PREFIX + name)
        if reservation and (room := _room_to_hold(session, reservation)):
            held = hold and (hold.pod.node, hold.expires_at, hold.pod.shape.requests)
            if held != (reservation.node, reservation.expires_at, {**room, POD_COUNT: 1}):
                steps.append((_reserve(reservation, room),))
        elif hold and not (reservation and reservation.phase == "Pending"):  # it is being placed, and expires if not
            steps.append((Release(_PREFIX + name),))
    return steps
