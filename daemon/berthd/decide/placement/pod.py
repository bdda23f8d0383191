"""Choosing one pod's node."""

from berthd.decide.fit import fit_for
from berthd.decide.placeholders import reservations_for, take_over_reservation
from berthd.decide.refusal import Refusal
from berthd.model.pod import Pod
from berthd.state.session import Session
from berthd.state.table import Mask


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
