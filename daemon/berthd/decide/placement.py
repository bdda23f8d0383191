"""Choosing one pod's node."""

from berthd.decide.fit import fit_for
from berthd.decide.refusal import Refusal
from berthd.model.pod import Pod
from berthd.state.session import Session
from berthd.state.table import Mask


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


def place(session: Session, pod: Pod, within: Mask | None = None) -> Pod | Refusal:
    """Charge the best node that fits and return the pod as placed there, or change nothing and say why none fits.

    Room that is held for the pod comes before any score.
    """
    fit, mark = fit_for(session, pod), session.mark()
    held_nodes = [held.node for held in reservations_for(session, pod)]
    for node in held_nodes:
        take_over_reservation(session, pod, node)
        row = session.table.rows[node]
        if (within is None or within[row]) and fit.check(row) is None:
            return _charge(session, pod, node, fit.annotations(row))
        session.undo(mark)
    if held_nodes:
        take_over_reservation(session, pod, "")
    for row in fit.ranked(within):
        return _charge(session, pod, session.table.names[row], fit.annotations(row))
    refusal = fit.why_not()
    session.undo(mark)
    return refusal


def _charge(session: Session, pod: Pod, node: str, annotations: dict[str, str]) -> Pod:
    placed = pod.placed_on(node, annotations)
    session.add(placed)
    return placed
