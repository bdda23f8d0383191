"""Keeps pods away from nodes that have just refused their like: at the kubelet, or when the Binding was admitted."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from berthd.decide.filters.base import TOP_SCORE, Filter, Scorer, Scores
from berthd.decide.refusal import Refusal
from berthd.model.backoff import backoff
from berthd.model.formats.times import format_time
from berthd.model.kinds import Change
from berthd.model.pod import Pod, names_its_node
from berthd.state.rejections import KubeletRejection, rejection_key
from berthd.state.session import Session
from berthd.state.table import Mask

_AVOIDED_POINTS = TOP_SCORE * 1_000_000
"""More than all other scores can add up to, since they are what chose the node that refused."""
_FIRST_REFUSAL_SECONDS = 10.0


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


def _rejections_of(session: Session, pod: Pod) -> Mapping[str, KubeletRejection]:
    """Return the workload's rejections by node. A pod that names its node has no other, so it has none."""
    rejections = session.snapshot.facts.rejections
    return rejections.get(rejection_key(pod)) or {} if rejections and not names_its_node(pod) else {}


def rejection_filter(session: Session, pod: Pod) -> Filter | None:
    """Refuse the nodes whose kubelet has just rejected the pod's workload: briefly, but longer with each repeat."""
    refusals = {}
    for node, rejection in _rejections_of(session, pod).items():
        longest_seconds = session.policy.numa.backoff_seconds(rejection.count)
        until = rejection.at + backoff(rejection.count, _FIRST_REFUSAL_SECONDS, longest_seconds)
        if session.now < until:
            refusals[node] = KubeletRefuses(rejection, until)
    return _NotRejected(session, refusals) if refusals else None


def rejection_score(session: Session, pod: Pod) -> Scorer | None:
    """Put those nodes last for the rest of `numa.rejection_backoff`."""
    rejections, section = _rejections_of(session, pod).items(), session.policy.numa
    avoided = [node for node, last in rejections if session.now < last.at + section.backoff_seconds(last.count)]
    if not avoided:
        return None
    points = np.where(session.table.named(avoided), -_AVOIDED_POINTS, 0.0)
    return lambda candidates: points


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
        session.scratch[key][oldest_first] = -_AVOIDED_POINTS * np.arange(1, len(oldest_first) + 1)
    points: Scores = session.scratch[key]
    return lambda candidates: points
