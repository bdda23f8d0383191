"""Volumes."""

from berthd.decide.refusal import Refusal, Unsupported
from berthd.model.pod import Pod
from berthd.state.session import Session


def volume_filter(session: Session, pod: Pod) -> Refusal | None:
    return Unsupported("volumes") if pod.claims or pod.has_inline_disk else None
