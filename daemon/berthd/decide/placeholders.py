"""Held room is a placeholder pod on its node. These functions make, find and use up placeholders."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from berthd.decide.reservation_objects import remainder_after, reservation_keys
from berthd.model.devices.claims import EXTENDED_RESOURCES, PodResourceClaim, ResourceClaim
from berthd.model.groups.yunikorn import slot_key
from berthd.model.pod import Pod
from berthd.state.session import Session


def beneficiaries_of(session: Session, pod: Pod) -> list[str]:
    """Return the keys under which room may be held for the pod, in the order in which it uses that room."""
    return [
        key for key in (pod.uid, pod.owner and pod.owner.uid, slot_key(pod), *reservation_keys(session, pod)) if key
    ]


def _usable_placeholders(session: Session, pod: Pod) -> Iterator[Pod]:
    reservations = session.snapshot.reservations
    for key in beneficiaries_of(session, pod) if reservations else ():
        for held in reservations.get(key, ()):
            if (charged := session.charged(held)) and charged.reserved_for:
                yield held


def reservations_for(session: Session, pod: Pod) -> list[Pod]:
    """Return the held room that the pod may use and that nobody in this session has used, its own first."""
    return list(_usable_placeholders(session, pod)) if session.snapshot.reservations else []


def held_room_of(session: Session, pods: Iterable[Pod]) -> dict[str, Pod]:
    """Return by uid the placeholder that each pod would use. No two pods get the same one."""
    found, taken = {}, set()
    for pod in pods if session.snapshot.reservations else ():
        if held := next((held for held in _usable_placeholders(session, pod) if held.uid not in taken), None):
            found[pod.uid] = held
            taken.add(held.uid)
    return found


def take_over_reservation(session: Session, pod: Pod, node: str) -> Pod | None:
    """Remove from the session the held room that the pod gives up or uses by going to this node."""
    for held in _usable_placeholders(session, pod):
        if held.reserved_for == pod.uid or held.node == node:
            remainder = remainder_after(session, session.charged(held) or held, pod)
            session.remove(held)
            if remainder:
                session.add(remainder)
            return held
    return None


def placeholder_for(pod: Pod, hold_id: str, beneficiary: str) -> Pod:
    """Return a pod like this one that has yet to be placed, to stand for held room."""
    return replace(
        pod,
        uid=hold_id,
        reserved_for=beneficiary,
        node="",
        phase="Pending",
        started_at=None,
        ready=False,
        deleted_at=None,
        overdue=False,
        assignments=(),
        resource_claims=pod.resource_claims if hold_id == pod.uid else unallocated_copies(pod, hold_id),
        evicting=False,
    )


def unallocated_copies(pod: Pod, uid: str) -> tuple[PodResourceClaim, ...]:
    """Return the claims that a new pod with this uid would have: its own from templates, and the same named ones."""
    entries = []
    for entry in pod.resource_claims:
        if entry.template and entry.claim:
            claim = ResourceClaim(f"{pod.namespace}/{uid}/{entry.name}", uid, entry.claim.spec, owner_uid=uid)
            entries.append(replace(entry, key=claim.key, claim=claim))
        elif entry.name != EXTENDED_RESOURCES:
            entries.append(entry)
    return tuple(entries)
