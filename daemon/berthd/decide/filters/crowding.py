"""Keeps a pod that requests nothing off the nodes that already have many pods."""

from typing import ClassVar

from berthd.decide.filters.base import TOP_SCORE, Filter, Scorer
from berthd.decide.filters.counting import Counts
from berthd.decide.refusal import Refusal
from berthd.model.formats.quantity import POD_COUNT
from berthd.model.kinds import Change
from berthd.model.pod import Pod
from berthd.model.policy.extender import CrowdingSection
from berthd.state.session import Session
from berthd.state.table import Mask


class Crowded(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.POD_LEFT
    pods: int
    limit: int

    @property
    def resolvable_by_preemption(self) -> bool:
        return True

    def summary(self) -> str:
        return "Too many tasks on the node"

    def figures(self) -> str:
        return f"{self.pods}, above {self.limit}"


def crowded(pods: int, rule: CrowdingSection) -> Crowded | None:
    return Crowded(pods, rule.refuse_above) if pods > rule.refuse_above else None


def _pod_counts(session: Session) -> Counts:
    return session.column("pod count", lambda state: len(state.pods), ignores_use=True)


def _applies(session: Session, pod: Pod) -> bool:
    policy = session.policy
    return policy.crowding.scheduler and policy.schedules(pod) and pod.shape.requests.keys() == {POD_COUNT}


class _Uncrowded(Filter):
    def __init__(self, session: Session) -> None:
        self._session = session

    def mask(self) -> Mask:
        return _pod_counts(self._session) <= self._session.policy.crowding.refuse_above

    def check(self, row: int) -> Refusal | None:
        return crowded(len(self._session.states[row].pods), self._session.policy.crowding)


def crowding_filter(session: Session, pod: Pod) -> Filter | None:
    return _Uncrowded(session) if _applies(session, pod) else None


def crowding_score(session: Session, pod: Pod) -> Scorer | None:
    if not _applies(session, pod):
        return None
    return lambda _: (_pod_counts(session) <= session.policy.crowding.avoid_above).astype(float) * TOP_SCORE
