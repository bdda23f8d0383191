"""Keeps pods away from nodes that have just refused their like: at the kubelet, or when the Binding was admitted."""

from typing import ClassVar

import numpy as np

from berthd.decide.filters.base import TOP_SCORE, Filter, Scorer, Scores
from berthd.decide.refusal import Refusal
from berthd.model.formats.times import format_time
from berthd.model.kinds import Change
from berthd.model.pod import Pod
from berthd.state.rejections import KubeletRejection, rejection_key
from berthd.state.session import Session
from berthd.state.table import Mask

_DENIED_POINTS = TOP_SCORE * 1_000_000
"""More than all other scores can add up to, since they are what chose the node that refused."""


class KubeletRefuses(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.TIME
    rejection: KubeletRejection
    until: float

    def summary(self) -> str:
        return f"the kubelet rejected a pod of this workload with {self.rejection.reason}"

    def figures(self) -> str:
        times = "once" if self.rejection.count == 1 else f"{self.rejection.count} times"
        return f"{times}; the workload stays off the node until {format_time(self.until)}"


class _NotRejected(Filter):
    def __init__(self, session: Session, refusals: dict[str, KubeletRefuses]) -> None:
        self._names, self._refusals, self._passing = session.table.names, refusals, ~session.table.named(refusals)

    def mask(self) -> Mask:
        return self._passing

    def check(self, row: int) -> Refusal | None:
        return self._refusals.get(self._names[row])


def rejection_filter(session: Session, pod: Pod) -> Filter | None:
    """Refuse the nodes whose kubelet has lately rejected the pod's workload, for longer with each repeat."""
    rejections = session.snapshot.facts.rejections
    by_node = rejections.get(rejection_key(pod)) if rejections else None
    refusals = {
        node: KubeletRefuses(rejection, until)
        for node, rejection in (by_node or {}).items()
        if session.now < (until := rejection.at + session.policy.numa.backoff_seconds(rejection.count))
    }
    return _NotRejected(session, refusals) if refusals else None


def denied_bind_score(session: Session, pod: Pod) -> Scorer | None:
    """Put last the nodes to which the pod's namespace was lately denied a bind, and the latest of them last of all.

    They are not refused, since the API server does not say whether the node or the pod was the cause.
    """
    denied_at = session.snapshot.denied_binds.get(pod.namespace)
    if not denied_at:
        return None
    key = denied_bind_score, pod.namespace
    if key not in session.scratch:
        rows = session.table.rows
        oldest_first = [rows[node] for node in denied_at if node in rows]
        session.scratch[key] = np.zeros(len(rows))
        session.scratch[key][oldest_first] = -_DENIED_POINTS * np.arange(1, len(oldest_first) + 1)
    points: Scores = session.scratch[key]
    return lambda candidates: points
