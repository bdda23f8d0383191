"""Held room is a placeholder pod on its node. These functions make, find and use up placeholders."""

from msgspec.structs import replace

from berthd.model.pod import Pod
from berthd.state.session import Session


def reservations_for(session: Session, pod: Pod) -> list[Pod]:
    """The held room that the pod may use and that nobody in this session has used: its own, then its owner's."""
    reservations = session.snapshot.reservations
    if not reservations:
        return []
    held = reservations.get(pod.uid, ()) + (reservations.get(pod.owner.uid, ()) if pod.owner else ())
    return [each for each in held if (charged := session.charged(each)) and charged.reserved_for]


def take_over_reservation(session: Session, pod: Pod, node: str) -> Pod | None:
    """Remove from the session the held room that the pod gives up or uses by going to this node."""
    for held in reservations_for(session, pod):
        if held.reserved_for == pod.uid or held.node == node:
            session.remove(held)
            return held
    return None


def placeholder_for(pod: Pod, hold_id: str, beneficiary: str) -> Pod:
    """A pod like this one that has yet to be placed, to stand for held room."""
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
        evicting=False,
    )
