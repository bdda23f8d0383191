"""Applies topology spread constraints, and the default spread of a workload over nodes and zones."""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import ClassVar

import numpy as np
from msgspec.structs import replace

from berthd.decide.filters.base import TOP_SCORE, Filter, Scorer, Scores
from berthd.decide.filters.counting import Counts, in_domain, selected
from berthd.decide.filters.nodes import tolerated
from berthd.decide.refusal import Refusal
from berthd.model.formats.selectors import EVERYTHING, Selector, selector_for
from berthd.model.kinds import Change
from berthd.model.node import HOSTNAME_LABEL, ZONE_LABEL
from berthd.model.pausing import checkpoint
from berthd.model.pod import Pod
from berthd.model.shape import Spread
from berthd.model.workloads import CONTROLLERS, SERVICES, Workload
from berthd.state.session import Session
from berthd.state.store import Version
from berthd.state.table import Mask

_WEIGHT = 2
_DEFAULT_SKEWS = {HOSTNAME_LABEL: 3, ZONE_LABEL: 5}
_PER_POD_LABELS = ("statefulset.kubernetes.io/pod-name", "apps.kubernetes.io/pod-index")


class NoTopologyLabel(Refusal, frozen=True):
    topology_key: str

    def summary(self) -> str:
        return f"didn't match pod topology spread constraints (missing required label {self.topology_key})"


class TooSkewed(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.POD_LEFT | Change.POD_ARRIVED
    spread: Spread
    pods_here: int
    """This pod included."""
    fewest: int

    @property
    def resolvable_by_preemption(self) -> bool:
        return True

    def summary(self) -> str:
        return f"didn't match pod topology spread constraints over {self.spread.topology_key}"

    def figures(self) -> str:
        return f"{self.pods_here} pods here against {self.fewest} in the emptiest; maxSkew is {self.spread.max_skew}"


class BreaksHeldSpread(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.POD_LEFT | Change.POD_ARRIVED
    pod: str
    node: str
    spread: Spread

    def summary(self) -> str:
        return "it would break the topology spread constraints of a pod that room is held for"

    def figures(self) -> str:
        return f"{self.pod} on {self.node}, with maxSkew {self.spread.max_skew} over {self.spread.topology_key}"


def _labelled(session: Session, spreads: list[Spread]) -> Mask:
    mask = session.table.everywhere()
    for spread in spreads:
        mask &= session.table.domains(spread.topology_key).labelled
    return mask


def _included(session: Session, pod: Pod, spread: Spread, labelled: Mask) -> Mask:
    """Return the nodes whose pods the constraint counts."""
    mask = labelled & session.table.matching(pod.shape.node_rule) if spread.honors_affinity else labelled
    return mask & tolerated(session.table, pod.shape.tolerations) if spread.honors_taints else mask


class _WithinSkew(Filter):
    def __init__(self, session: Session, pod: Pod, spread: Spread, labelled: Mask) -> None:
        self._spread, self._domains = spread, session.table.domains(spread.topology_key)
        self._included = _included(session, pod, spread, labelled)
        self._counted_domains = self._domains.totals(self._included).nonzero()[0]
        self._counts = selected(session, pod.namespace, spread.selector)
        self._itself = int(spread.selector.matches(pod.labels))

    def _by_domain(self) -> tuple[Counts, int]:
        totals = self._domains.totals(self._counts() * self._included)
        enough_domains = len(self._counted_domains) >= max(self._spread.min_domains, 1)
        return totals, int(totals[self._counted_domains].min()) if enough_domains else 0

    def mask(self) -> Mask:
        totals, fewest = self._by_domain()
        allowed: Mask = totals <= fewest + self._spread.max_skew - self._itself
        allowed[0] = False
        return allowed[self._domains.codes]

    def nearest(self, refused: Mask) -> int:
        """Return a node with the label if there is one, since only there can a pod's coming or going help."""
        labelled = refused & self._domains.labelled
        return int((labelled if labelled.any() else refused).argmax())

    def check(self, row: int) -> Refusal | None:
        if not self._domains.labelled[row]:
            return NoTopologyLabel(self._spread.topology_key)
        totals, fewest = self._by_domain()
        here = int(totals[self._domains.codes[row]]) + self._itself
        return TooSkewed(self._spread, here, fewest) if here - fewest > self._spread.max_skew else None


class _KeepsHeldRoomUsable(_WithinSkew):
    """Applies a placeholder's constraint to another pod that it counts, so that the held room can still be used."""

    def __init__(self, session: Session, held: Pod, spread: Spread) -> None:
        required = [other for other in held.shape.spreads if other.required]
        super().__init__(session, held, spread, _labelled(session, required))
        self._session, self._held = session, held
        self._same_domain = self._domains.codes == self._domains.codes[session.table.rows[held.node]]

    def mask(self) -> Mask:
        table = self._session.table
        totals, fewest = self._by_domain()  # the placeholder is among them
        here = totals[self._domains.codes[table.rows[self._held.node]]]
        if here + 1 - fewest <= self._spread.max_skew or not self._session.charged(self._held):
            return table.all_rows
        elsewhere: Mask = ~(self._same_domain & self._included)
        return elsewhere

    def nearest(self, refused: Mask) -> int:
        return int(refused.argmax())

    def check(self, row: int) -> Refusal | None:
        return None if self.mask()[row] else BreaksHeldSpread(self._held.key, self._held.node, self._spread)


def _held_room_filters(session: Session, pod: Pod) -> list[Filter]:
    """Return a filter for each required constraint of held room that counts the pod, and that it does not share."""
    if not session.snapshot.reservations:
        return []
    if _held_room_filters not in session.scratch:
        placeholders = (held for group in session.snapshot.reservations.values() for held in group)
        session.scratch[_held_room_filters] = [held for held in placeholders if held.shape.spreads]
    filters: dict[Hashable, Filter] = {}
    for held in session.scratch[_held_room_filters]:
        if held.namespace != pod.namespace or held.shape.priority < pod.shape.priority:
            continue
        for spread in held.shape.spreads if held.node in session.table.rows else ():
            checkpoint()
            key = held.shape, spread, session.table.domains(spread.topology_key).codes[session.table.rows[held.node]]
            is_new = spread.required and key not in filters and spread not in pod.shape.spreads
            if is_new and spread.selector.requirements and spread.selector.matches(pod.labels):
                filters[key] = _KeepsHeldRoomUsable(session, held, spread)
    return list(filters.values())


def spread_filters(session: Session, pod: Pod) -> list[Filter]:
    """Return a filter for each required constraint. One over a label that no node has makes the others needless."""
    required = [spread for spread in pod.shape.spreads if spread.required]
    if not required:
        return _held_room_filters(session, pod)
    required = [spread for spread in required if spread.topology_key not in session.table.label_keys][:1] or required
    labelled = _labelled(session, required)
    return [*(_WithinSkew(session, pod, spread, labelled) for spread in required), *_held_room_filters(session, pod)]


def _by_namespace(services: Version[Workload]) -> dict[str, list[Selector]]:
    selectors = defaultdict(list)
    for key in sorted(services):
        selectors[services[key].namespace].append(services[key].selector)
    return selectors


def _workload_selector(session: Session, pod: Pod) -> Selector:
    """Return what the pod's Services and its controller select."""
    selector = EVERYTHING
    for service in session.derived(SERVICES, _by_namespace).get(pod.namespace, ()):
        checkpoint()
        if service.matches(pod.labels):
            selector &= service
    if pod.owner is None or pod.owner.kind not in CONTROLLERS:
        return selector
    if owner := session.snapshot.objects(CONTROLLERS[pod.owner.kind]).get(f"{pod.namespace}/{pod.owner.name}"):
        return selector & owner.selector
    # The pod's watch can outrun its controller's, and a file may hold pods alone.
    return selector & selector_for({key: value for key, value in pod.labels.items() if key not in _PER_POD_LABELS})


def _weigh(session: Session, pod: Pod, spreads: list[Spread]) -> tuple[Mask, Scores, list[Scores]]:
    """Return the nodes that score at all, their crowding when empty, and what a pod adds under each constraint."""
    # The default also serves clusters without zones; a pod's own constraints give nothing to a node lacking a label.
    scored = _labelled(session, spreads if pod.shape.spreads else [])
    slack, weights = np.zeros(len(scored)), []
    for spread in spreads:
        domains, included = session.table.domains(spread.topology_key), _included(session, pod, spread, scored)
        # A pod weighs more where there are more domains to choose from.
        weights.append(included.astype(np.float64) * math.log(np.count_nonzero(domains.totals(included)) + 2))
        slack += domains.labelled * (spread.max_skew - 1)
    return scored, slack, weights


def spread_score(session: Session, pod: Pod) -> Scorer | None:
    spreads = [spread for spread in pod.shape.spreads if not spread.required]
    if any(spread.topology_key not in session.table.label_keys for spread in spreads):
        return None  # no node would score
    if not pod.shape.spreads and session.policy.scheduler.default_spread:
        selector = _workload_selector(session, pod)
        if selector.requirements:
            spreads = [Spread(key, selector, skew, required=False) for key, skew in _DEFAULT_SKEWS.items()]
    if not spreads:
        return None
    shape = pod.shape
    key = (
        _weigh,
        shape.node_rule,
        shape.tolerations,
        bool(shape.spreads),
        *(replace(spread, selector=EVERYTHING) for spread in spreads),
    )
    scored, slack, all_weights = session.table.remember(key, lambda: _weigh(session, pod, spreads))
    terms = [
        (spread.topology_key, selected(session, pod.namespace, spread.selector), weights)
        for spread, weights in zip(spreads, all_weights, strict=True)
    ]

    def score(candidates: Mask) -> Scores | None:
        crowding = sum((in_domain(session, key, counts() * weights) for key, counts, weights in terms), slack)
        among = crowding[candidates & scored]
        highest = among.max(initial=0.0)
        if not highest:
            return None if scored.all() else scored.astype(np.float64) * (TOP_SCORE * _WEIGHT)
        scores: Scores = (highest + among.min() - crowding) * (TOP_SCORE * _WEIGHT / highest) * scored
        return scores

    return score
