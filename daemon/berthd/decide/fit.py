"""Decides which nodes fit a pod, and ranks them. Placement, granting, the extenders, preemption and moves all ask here.

Each filter first gives a mask over all nodes, from numpy columns. For most filters the mask is the verdict. For an
*inexact* one, such as NUMA alignment, it only rules nodes out, and the costly exact check then runs on the remaining
nodes, best score first, until one passes.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np
from msgspec import Struct

from berthd.decide.filters.affinity import affinity_filters, affinity_score
from berthd.decide.filters.base import Filter, FilterMaker, Scorer, ScorerMaker, Scores
from berthd.decide.filters.batch import batch_filter
from berthd.decide.filters.crowding import crowding_filter, crowding_score
from berthd.decide.filters.devices import device_filter
from berthd.decide.filters.emptied import emptied_score
from berthd.decide.filters.gpus import gpu_score
from berthd.decide.filters.load import load_filter, load_score
from berthd.decide.filters.nodes import node_affinity_score, node_filters, pool_filter, taint_score
from berthd.decide.filters.numa import numa_filter, numa_score
from berthd.decide.filters.pod_itself import pod_filter
from berthd.decide.filters.refusing_nodes import denied_bind_score, rejection_filter, rejection_score
from berthd.decide.filters.reserved import reserved_filter
from berthd.decide.filters.resource_quota import resource_quota_filter
from berthd.decide.filters.room import fullness_score, room_filters
from berthd.decide.filters.spread import spread_filters, spread_score
from berthd.decide.filters.volumes import volume_filter, volume_score
from berthd.decide.refusal import UNSCHEDULABLE, Refusal, SetAside
from berthd.model.assignments import Assignment
from berthd.model.kinds import Change
from berthd.model.pausing import checkpoint
from berthd.model.pod import Pod, names_its_node
from berthd.state.session import Session
from berthd.state.table import Mask

log = logging.getLogger(__name__)

FILTERS: tuple[FilterMaker, ...] = (
    pod_filter,
    pool_filter,
    node_filters,
    rejection_filter,
    volume_filter,
    resource_quota_filter,
    batch_filter,
    room_filters,
    crowding_filter,
    load_filter,
    spread_filters,
    affinity_filters,
    numa_filter,
    device_filter,
)
"""A node is reported under the first filter that refuses it."""

EXTENDER_FILTERS = tuple(make for make in FILTERS if make not in (device_filter, pool_filter, volume_filter))
"""For another scheduler's pod: it judges volumes and resource claims itself, and is not confined to berthd's pool."""

SCORES: dict[str, ScorerMaker] = {
    "fullness": fullness_score,
    "gpus": gpu_score,
    "taints": taint_score,
    "node affinity": node_affinity_score,
    "pod affinity": affinity_score,
    "spread": spread_score,
    "crowding": crowding_score,
    "load": load_score,
    "emptied": emptied_score,
    "volumes": volume_score,
    "numa": numa_score,
    "kubelet rejections": rejection_score,
    "denied binds": denied_bind_score,
}

EXTENDER_SCORES = ("load", "emptied", "numa")
"""The scores that other schedulers do not have themselves."""

_REMEMBERED_EQUIVALENCE_KEYS = 1024


class RefusedNodes(Struct, frozen=True, gc=False):
    """The nodes that one filter refused first, and one of them as an example."""

    nodes: int
    example_node: str
    example: Refusal


class NoFit(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES
    refused: tuple[RefusedNodes, ...]
    pinned: bool
    """The pod names its node, so no other node would help."""

    @property
    def resolvable_by_preemption(self) -> bool:
        return any(nodes.example.resolvable_by_preemption for nodes in self.refused)

    @property
    def condition_reason(self) -> str:
        reasons = (nodes.example.condition_reason for nodes in self.refused)
        other = next((reason for reason in reasons if reason != UNSCHEDULABLE), None)
        return other or ("NodeUnavailable" if self.pinned else UNSCHEDULABLE)

    def retry_on(self) -> Change:
        changes = self.requeue_events
        for nodes in self.refused:
            changes |= nodes.example.retry_on()
        return changes

    def summary(self) -> str:
        reasons = sorted({nodes.example.summary() for nodes in self.refused})
        return f"no node fits: {'; '.join(reasons)}" if reasons else "the cluster has no nodes"

    def __str__(self) -> str:
        parts = []
        for nodes in reversed(self.refused):  # the nodes that came nearest to fitting say most
            figures = nodes.example.figures()
            example = f" ({nodes.example_node}: {figures})" if figures else ""
            parts.append(f"{nodes.nodes} {'node' if nodes.nodes == 1 else 'nodes'}: {nodes.example.summary()}{example}")
        total = sum(nodes.nodes for nodes in self.refused)
        return f"0/{total} nodes are available. {'; '.join(parts)}" if parts else self.summary()


class _Rules:
    """The filters and scores for pods with one equivalence key. The session keeps them, so they refer to it weakly."""

    def __init__(self, session: Session, pod: Pod, makers: Sequence[FilterMaker]) -> None:
        self._session, self._pod = session.weakly(), pod
        self._score_names = EXTENDER_SCORES if makers is EXTENDER_FILTERS else tuple(SCORES)
        self.filters: list[Filter] = []
        self.blocked: Refusal | None = None
        for make in makers:
            made = make(self._session, pod)
            if isinstance(made, Refusal):
                self.blocked = made
                break
            if made is not None:
                self.filters += made if isinstance(made, list) else [made]
        self.inexact = [rule for rule in self.filters if not rule.exact]

    @cached_property
    def scorers(self) -> dict[str, Scorer]:
        return {name: scorer for name in self._score_names if (scorer := SCORES[name](self._session, self._pod))}


class Fit:
    """The fit check for one pod, on a session as it is at each call. Get one from `fit_for`."""

    def __init__(self, session: Session, pod: Pod, rules: _Rules) -> None:
        self._session, self._pod, self._rules = session, pod, rules
        self._filters, self._inexact = rules.filters, rules.inexact
        if session.lent and (leaves_reserved_room := reserved_filter(session, pod)):
            self._filters = [*rules.filters, leaves_reserved_room]
        self.blocked = rules.blocked
        """What keeps the pod off every node, whatever the node."""

    def check(self, row: int) -> Refusal | None:
        """Return the first reason why the node does not fit, or None if it does."""
        return self.blocked or self._first_refusal(self._filters, row)

    def refusals(self, row: int) -> list[Refusal]:
        """Return every reason why the node does not fit."""
        first = self.check(row)
        if first is None or self.blocked:
            return [first] if first else []
        return [refusal for rule in self._filters if (refusal := self._first_refusal([rule], row))]

    def candidates(self) -> Mask:
        """Return a fresh mask that has every node that fits, and perhaps some that `check` would refuse."""
        if self.blocked:
            return ~self._session.table.all_rows
        everywhere = self._session.table.all_rows
        mask = everywhere.copy()
        for rule in self._filters:
            checkpoint()
            if (passing := rule.mask()) is not everywhere:
                mask &= passing
        return mask

    def sure(self) -> Mask:
        """Return a fresh mask of nodes that fit, which may lack some that `check` would pass."""
        mask = self.candidates()
        for rule in self._inexact:
            mask &= np.logical_not(rule.unsure())
        return mask

    def fitting(self) -> list[int]:
        """Return the rows of all nodes that fit."""
        rows: list[int] = self.candidates().nonzero()[0].tolist()
        sure = self.sure().tolist()
        return [row for row in rows if sure[row] or self._first_refusal(self._inexact, row) is None]

    def scores(self, candidates: Mask) -> dict[str, Scores]:
        """Return each score's points for every row. There must be a candidate."""
        scorers = self._rules.scorers.items()
        return {name: points for name, scorer in scorers if (points := scorer(candidates)) is not None}

    def ranked(self, within: Mask | None = None) -> Iterator[int]:
        """Yield the rows that fit, best first. The exact checks run only as far as the caller reads."""
        candidates = self.candidates()
        if within is not None:
            candidates &= within
        if not np.count_nonzero(candidates):
            return
        first, *others = self.scores(candidates).values() or [0.0]
        totals = np.where(candidates, sum(others, first), -np.inf)
        while totals[row := int(totals.argmax())] > -np.inf:
            totals[row] = -np.inf
            if self._first_refusal(self._inexact, row) is None:
                yield row

    def placed(self, row: int, equivalent: Pod | None = None) -> Pod:
        """Return the pod, or one equivalent to it, on a node that fits and with all that the filters assign there."""
        pod, assignments = equivalent or self._pod, list[Assignment]()
        for rule in self._filters:
            if assignment := rule.assign(pod, row, assignments):
                assignments.append(assignment)
        return pod.placed_on(self._session.table.names[row], tuple(assignments))

    def why_not(self) -> Refusal:
        """Return why no node fits, given that none does."""
        if self.blocked:
            return self.blocked
        names, remaining = self._session.table.names, self._session.table.everywhere()
        alike: dict[tuple[type, str], RefusedNodes] = {}

        def record(count: int, row: int, refusal: Refusal | None) -> None:
            if refusal is None:
                return
            key = type(refusal), refusal.summary()
            known = alike.get(key, RefusedNodes(0, names[row], refusal))
            if refusal.resolvable_by_preemption and not known.example.resolvable_by_preemption:
                known = RefusedNodes(known.nodes, names[row], refusal)
            alike[key] = RefusedNodes(known.nodes + count, known.example_node, known.example)

        for rule in self._filters:
            checkpoint()
            stopped = remaining & ~rule.mask()
            if count := int(np.count_nonzero(stopped)):
                remaining &= ~stopped
                row = rule.nearest(stopped)
                record(count, row, self._first_refusal([rule], row))
        for row in remaining.nonzero()[0].tolist():
            record(1, row, self._first_refusal(self._inexact, row))
        return NoFit(tuple(alike.values()), names_its_node(self._pod))

    def _first_refusal(self, filters: list[Filter], row: int) -> Refusal | None:
        try:
            for rule in filters:
                checkpoint()
                if refusal := rule.check(row):
                    return refusal
        except Exception as error:  # one odd node must not stop placement on the others
            log.exception("checking %s on node %s failed", self._pod.key, self._session.table.names[row])
            return SetAside(repr(error))
        return None


def fit_for(session: Session, pod: Pod, makers: tuple[FilterMaker, ...] = FILTERS) -> Fit:
    """Return the fit check for a pod. If the pod is charged to a node in the session, remove it first."""
    known: dict[object, _Rules] = session.scratch.setdefault(makers, {})
    equivalence_key = pod.equivalence_key
    rules = known.get(equivalence_key)
    if rules is None:
        if len(known) >= _REMEMBERED_EQUIVALENCE_KEYS:
            known.clear()
        rules = known[equivalence_key] = _Rules(session, pod, makers)
    return Fit(session, pod, rules)
