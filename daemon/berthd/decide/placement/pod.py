"""Chooses the node for one pod."""

from berthd.decide.fit import Fit, fit_for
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
    held_nodes = dict.fromkeys(held.node for held in reservations_for(session, pod))
    for node in held_nodes:
        take_over_reservation(session, pod, node)
        row = session.table.rows[node]
        if (within is None or within[row]) and fit.check(row) is None:
            return charge(session, pod, row, fit)
        session.undo(mark)
    if held_nodes:
        take_over_reservation(session, pod, "")
    for row in fit.ranked(within):
        return charge(session, pod, row, fit)
    refusal = fit.why_not()
    session.undo(mark)
    return refusal


def charge(session: Session, pod: Pod, row: int, fit: Fit) -> Pod:
    """Add the pod to a node that passes its fit check, and return it as placed there."""
    placed = fit.placed(row, pod)
    session.add(placed)
    return placed
