"""Nodes that were just emptied score last."""

from berthd.decide.filters.base import Scorer
from berthd.model.pod import Pod
from berthd.state.session import Session


def emptied_score(session: Session, pod: Pod) -> Scorer | None:
    return None
