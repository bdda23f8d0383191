"""Refuses a pod that no node can take, because it is gated or berthd cannot evaluate it."""

from typing import ClassVar

from berthd.decide.refusal import Refusal, Unsupported
from berthd.model.kinds import Change
from berthd.model.pod import Pod
from berthd.state.session import Session

_VOLCANO_GATE = "scheduling.volcano.sh/queue-allocation-gate"


class Gated(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NOTHING
    gates: tuple[str, ...]
    is_abandoned: bool
    """Whether berthd has replaced the scheduler that would remove one of them."""

    @property
    def condition_reason(self) -> str:
        return "SchedulingGated"

    def summary(self) -> str:
        if self.is_abandoned:
            return f"nobody will remove its gate {_VOLCANO_GATE}, which only Volcano's own scheduler does"
        return "waiting for its scheduling gates to be removed"

    def figures(self) -> str:
        if self.is_abandoned:
            return "remove it, and drop the annotation of that name from the pod's template"
        return ", ".join(self.gates)


def pod_filter(session: Session, pod: Pod) -> Refusal | None:
    if pod.unreadable:
        return Unsupported(f"this pod's spec: {pod.unreadable}")
    gates = pod.shape.gates
    return Gated(gates, _VOLCANO_GATE in gates and session.policy.schedules(pod)) if gates else None
