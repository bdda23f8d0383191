"""Filters and scores nodes by their own spec: the pool, cordons, taints, and node selectors and affinity."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from berthd.decide.filters.base import TOP_SCORE, Filter, Scorer, Scores
from berthd.decide.refusal import Refusal
from berthd.model.formats.selectors import selector_for
from berthd.model.kinds import Change
from berthd.model.node import Node, Taint
from berthd.model.pausing import checkpoint
from berthd.model.pod import IS_UNREADABLE, Pod
from berthd.model.pod_json import Toleration
from berthd.model.shape import NodeRule
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.table import Mask, NodeTable

_CORDON = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")
_BLOCKING_EFFECTS = ("NoSchedule", "NoExecute")
_SOFT_EFFECTS = ("PreferNoSchedule",)
_TAINT_WEIGHT = 3
_AFFINITY_WEIGHT = 2


class OutsidePool(Refusal, frozen=True):
    def summary(self) -> str:
        return "outside this berthd's node pool"


class Cordoned(Refusal, frozen=True):
    def summary(self) -> str:
        return "cordoned"


class Tainted(Refusal, frozen=True):
    taint: Taint

    def summary(self) -> str:
        return "untolerated taint"

    def figures(self) -> str:
        return str(self.taint)


class NotSelected(Refusal, frozen=True):
    rule: NodeRule

    def summary(self) -> str:
        return "didn't match Pod's node affinity/selector"

    def figures(self) -> str:
        terms = (",".join(map(str, term.match_expressions + term.match_fields)) for term in self.rule.terms or ())
        return "wants " + (" and ".join(filter(None, (str(self.rule.selector), " or ".join(terms)))) or "no node")


class FeaturesMissing(Refusal, frozen=True):
    features: frozenset[str]

    def summary(self) -> str:
        return "didn't match Pod's required features"

    def figures(self) -> str:
        return f"the kubelet does not declare {', '.join(sorted(self.features))}"


class Unaccounted(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.POD_LEFT
    pod: str
    why: str

    def summary(self) -> str:
        return "runs a pod that berthd cannot read"

    def figures(self) -> str:
        return f"{self.pod}: {self.why}"


class _Fixed(Filter):
    """A filter whose verdicts no placement changes."""

    def __init__(self, session: Session, passing: Mask, refusal_for: Callable[[Node], Refusal]) -> None:
        self._session, self._passing, self._refusal_for = session, passing, refusal_for

    def mask(self) -> Mask:
        return self._passing

    def check(self, row: int) -> Refusal | None:
        return None if self._passing[row] else self._refusal_for(self._session.states[row].node)


def _is_untolerated(
    taint: Taint, tolerations: tuple[Toleration, ...], effects: tuple[str, ...] = _BLOCKING_EFFECTS
) -> bool:
    checkpoint()
    return taint.effect in effects and not any(toleration.tolerates(taint) for toleration in tolerations)


def tolerated(table: NodeTable, tolerations: tuple[Toleration, ...]) -> Mask:
    def make() -> Mask:
        mask = table.everywhere()
        for taint, tainted in table.tainted().items():
            if _is_untolerated(taint, tolerations):
                mask &= ~tainted
        return mask

    return table.remember(("tolerated", tolerations), make)


def _unreadable_pod(state: NodeState) -> Pod | None:
    return next((pod for pod in state.pods.values() if pod.unreadable), None)


def _accounted_for(session: Session) -> list[Filter]:
    if "accounted" not in session.scratch:
        doubtful = session.column(
            "unreadable", lambda s: _unreadable_pod(s) is not None, np.bool_, IS_UNREADABLE, ignores_use=True
        )
        pods = {session.table.names[row]: _unreadable_pod(session.states[row]) for row in doubtful.nonzero()[0]}
        refusals = {name: Unaccounted(pod.key, pod.unreadable) for name, pod in pods.items() if pod}
        session.scratch["accounted"] = [_Fixed(session, ~doubtful, lambda n: refusals[n.name])] if refusals else []
    filters: list[Filter] = session.scratch["accounted"]
    return filters


def pool_filter(session: Session, pod: Pod) -> Filter | None:
    pool = session.policy.cluster.node_selector
    return _Fixed(session, session.table.selected(selector_for(pool)), lambda _: OutsidePool()) if pool else None


def node_filters(session: Session, pod: Pod) -> list[Filter]:
    table, rule, tolerations = session.table, pod.shape.node_rule, pod.shape.tolerations
    filters: list[Filter] = []
    if rule.selector.requirements or rule.terms is not None:
        filters.append(_Fixed(session, table.matching(rule), lambda _: NotSelected(rule)))
    if table.remember("any cordon", table.cordoned().any) and _is_untolerated(_CORDON, tolerations):
        filters.append(_Fixed(session, ~table.cordoned(), lambda _: Cordoned()))
    if needed := pod.shape.node_features:
        filters.append(_Fixed(session, table.declaring(needed), lambda n: FeaturesMissing(needed - set(n.features))))
    if table.tainted():

        def tainted(node: Node) -> Refusal:
            return Tainted(next(taint for taint in node.taints if _is_untolerated(taint, tolerations)))

        filters.append(_Fixed(session, tolerated(table, tolerations), tainted))
    return filters + _accounted_for(session)


def _share_of_highest(raw: Scores, candidates: Mask) -> Scores:
    return raw / max(float(raw[candidates].max()), 1.0)


def taint_score(session: Session, pod: Pod) -> Scorer | None:
    table, tolerations = session.table, pod.shape.tolerations

    def count_untolerated() -> Scores | None:
        avoided = [
            mask for taint, mask in table.tainted().items() if _is_untolerated(taint, tolerations, _SOFT_EFFECTS)
        ]
        counts = np.zeros(len(table))
        for mask in avoided:
            counts += mask
        return counts if avoided else None

    counts = table.remember((taint_score, tolerations), count_untolerated)
    if counts is None:
        return None
    return lambda candidates: (1 - _share_of_highest(counts, candidates)) * (TOP_SCORE * _TAINT_WEIGHT)


def node_affinity_score(session: Session, pod: Pod) -> Scorer | None:
    if not pod.shape.preferred_nodes:
        return None
    weights = np.zeros(len(session.table))
    for preferred in pod.shape.preferred_nodes:
        weights[session.table.matching_term(preferred.preference)] += preferred.weight
    return lambda candidates: _share_of_highest(weights, candidates) * (TOP_SCORE * _AFFINITY_WEIGHT)
