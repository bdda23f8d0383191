"""Counts each workload's ready pods, so that no move takes its last one."""

from collections import Counter

from berthd.model.pod import Pod
from berthd.model.policy.rescheduling import MovePolicy
from berthd.state.session import Session
from berthd.state.views import PodIndex


class _ReadyPods(PodIndex):
    def __init__(self) -> None:
        super().__init__()
        self.by_owner: Counter[str] = Counter()

    def count(self, pod: Pod, times: int) -> None:
        if pod.ready and pod.owner and not pod.leaving:
            self.by_owner[pod.owner.uid] += times
            if not self.by_owner[pod.owner.uid]:
                del self.by_owner[pod.owner.uid]


def ready_pods(session: Session) -> Counter[str]:
    """Return how many ready pods each controller has, by its uid."""
    return session.view(_ReadyPods, _ReadyPods).by_owner


def spare_replicas(session: Session, policy: MovePolicy, pod: Pod) -> int | None:
    """Return how many of the workload's ready pods may be down at once, or None if moving this pod needs no spare."""
    if policy.min_replicas == 1 or not pod.ready or pod.owner is None:
        return None
    return ready_pods(session)[pod.owner.uid] - 1
