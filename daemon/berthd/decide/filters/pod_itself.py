"""Refuses a pod that no node can take, because it is gated or berthd cannot evaluate it."""

from typing import ClassVar

from berthd.decide.refusal import Refusal, Unsupported
from berthd.model.kinds import Change
from berthd.model.pod import Pod
from berthd.state.session import Session


class Gated(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NOTHING
    gates: tuple[str, ...]

    @property
    def condition_reason(self) -> str:
        return "SchedulingGated"

    def summary(self) -> str:
        return "waiting for its scheduling gates to be removed"

    def figures(self) -> str:
        return ", ".join(self.gates)


def pod_filter(session: Session, pod: Pod) -> Refusal | None:
    if pod.unreadable:
        return Unsupported(f"this pod's spec: {pod.unreadable}")
    return Gated(pod.shape.gates) if pod.shape.gates else None


def resource_claim_filter(session: Session, pod: Pod) -> Refusal | None:
    claims = pod.shape.resource_claims
    return Unsupported(f"resource claims ({', '.join(claims)})") if claims else None
