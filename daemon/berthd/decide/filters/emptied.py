"""Scores nodes that were just emptied last, so that new pods do not undo the moves before an autoscaler acts."""

import numpy as np

from berthd.decide.filters.base import TOP_SCORE, Scorer, Scores
from berthd.model.movement import MOVEMENTS, Movement, Phase
from berthd.model.pod import Pod
from berthd.state.session import Session
from berthd.state.store import Version

_POINTS = TOP_SCORE * 100_000
"""More than all other scores can add up to, at their highest weights."""


def _emptied_at(movements: Version[Movement]) -> dict[str, float]:
    latest: dict[str, float] = {}
    for movement in movements.values():
        if movement.spec.empties_source and movement.phase is not Phase.CANCELLED:
            source = movement.spec.source
            latest[source] = max(latest.get(source, 0.0), movement.finished_at or movement.started_at)
    return latest


def emptied_points(session: Session) -> Scores | None:
    """Return 0 for each emptied node and the full points for the others, or None if there is no emptied node."""
    if "emptied" not in session.scratch:
        since, rows = session.now - session.policy.rescheduling.emptied_for, session.table.rows
        recent = [
            rows[name] for name, at in session.derived(MOVEMENTS, _emptied_at).items() if at > since and name in rows
        ]
        points = np.full(len(rows), _POINTS)
        points[recent] = 0.0
        session.scratch["emptied"] = points if recent else None
    found: Scores | None = session.scratch["emptied"]
    return found


def emptied_score(session: Session, pod: Pod) -> Scorer | None:
    points = emptied_points(session)
    return None if points is None else lambda candidates: points
