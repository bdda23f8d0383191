"""The crowding rule."""

from berthd.decide.filters.base import Filter, Scorer
from berthd.model.pod import Pod
from berthd.state.session import Session


def crowding_filter(session: Session, pod: Pod) -> Filter | None:
    return None


def crowding_score(session: Session, pod: Pod) -> Scorer | None:
    return None
