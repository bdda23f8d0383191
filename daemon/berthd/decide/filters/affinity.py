"""Applies pod affinity and anti-affinity: the pod's own, and that of the pods already placed."""

from collections.abc import Callable, Iterator
from typing import ClassVar

import numpy as np

from berthd.decide.filters.base import TOP_SCORE, Filter, Scorer, Scores, stretched
from berthd.decide.filters.counting import Counts, holding, in_domain, matching_all, matching_any, terms_aimed_at
from berthd.decide.filters.terms import TermGroup, grouped, term_matches
from berthd.decide.refusal import Refusal
from berthd.model.kinds import Change
from berthd.model.node import NAMESPACES
from berthd.model.pod import Pod
from berthd.model.shape import PodTerm
from berthd.state.session import Session
from berthd.state.table import Mask

_WEIGHT = 2
_ANY_POD_CHANGE = Change.NODES | Change.POD_LEFT | Change.POD_ARRIVED | Change.NAMESPACES


class NoCompanion(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = _ANY_POD_CHANGE
    term: PodTerm

    def summary(self) -> str:
        return "didn't match pod affinity rules"

    def figures(self) -> str:
        return f"0 pods with {self.term.selector} in this {self.term.topology_key}"


class Repelled(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.POD_LEFT | Change.NAMESPACES
    term: PodTerm
    pods: int
    by_own_term: bool

    @property
    def resolvable_by_preemption(self) -> bool:
        return True

    def summary(self) -> str:
        if self.by_own_term:
            return "didn't match pod anti-affinity rules"
        return "didn't satisfy existing pods anti-affinity rules"

    def figures(self) -> str:
        relation = "with" if self.by_own_term else "with anti-affinity to"
        pods = "1 pod" if self.pods == 1 else f"{self.pods} pods"
        return f"{pods} {relation} {self.term.selector} in this {self.term.topology_key}"


class _Affinity(Filter):
    def __init__(self, session: Session, pod: Pod, terms: tuple[PodTerm, ...]) -> None:
        self._session, self._companions = session, matching_all(session, terms)
        self._terms = list({term.topology_key: term for term in reversed(terms)}.values())[::-1]
        """The first for each topology key. All are met by the same pods, so the others add nothing."""
        self._matches_itself = all(term_matches(term, pod, session.snapshot.objects(NAMESPACES)) for term in terms)

    def _met(self) -> list[Mask]:
        counts = self._companions()
        met = [in_domain(self._session, term.topology_key, counts) > 0 for term in self._terms]
        if self._matches_itself and not any(mask.any() for mask in met):
            # The first pod of a group that wants to be together may start it anywhere.
            return [self._session.table.domains(term.topology_key).labelled for term in self._terms]
        return met

    def mask(self) -> Mask:
        mask: Mask = np.logical_and.reduce(self._met())
        return mask

    def check(self, row: int) -> Refusal | None:
        return next(
            (NoCompanion(term) for term, met in zip(self._terms, self._met(), strict=True) if not met[row]), None
        )


class _AntiAffinity(Filter):
    def __init__(self, session: Session, pod: Pod, terms: list[PodTerm]) -> None:
        self._session, self._pod = session, pod
        self._own = _with_counts(session, terms)

    def _repelling(self) -> Iterator[tuple[TermGroup, Counts, bool]]:
        """Yield each forbidding group, the offending pods on each node, and whether the group is the pod's own."""
        for group, counts in self._own:
            yield group, counts(), True
        for group in terms_aimed_at(self._session, self._pod):
            if group.forbids:
                yield group, holding(self._session, group), False

    def mask(self) -> Mask:
        mask = self._session.table.all_rows
        for group, counts, _ in self._repelling():
            mask = mask & (in_domain(self._session, group.topology_key, counts) == 0)
        return mask

    def check(self, row: int) -> Refusal | None:
        for group, counts, is_own in self._repelling():
            if pods := int(in_domain(self._session, group.topology_key, counts)[row]):
                return Repelled(self._example(group, counts, row, is_own), pods, is_own)
        return None

    def _example(self, group: TermGroup, counts: Counts, row: int, is_own: bool) -> PodTerm:
        """Return a term of the group that keeps the pod out of this node's domain."""
        if len(group.terms) == 1:
            return group.terms[0]
        session, codes = self._session, self._session.table.domains(group.topology_key).codes
        pods = session.states[int(((codes == codes[row]) & (counts > 0)).argmax())].pods.values()
        if is_own:
            namespaces = session.snapshot.objects(NAMESPACES)
            return next(term for term in group.terms for pod in pods if term_matches(term, pod, namespaces))
        held = {term for pod in pods for term in pod.shape.pod_terms}
        return next(term for term in group.terms if term in held)


def _with_counts(session: Session, terms: list[PodTerm]) -> list[tuple[TermGroup, Callable[[], Counts]]]:
    """Group a pod's own terms, leaving out those over a label that no node has."""
    groups = grouped([term for term in terms if term.topology_key in session.table.label_keys])
    return [(group, matching_any(session, group)) for group in groups]


def affinity_filters(session: Session, pod: Pod) -> list[Filter]:
    required = [term for term in pod.shape.pod_terms if not term.weight]
    attracting = tuple(term for term in required if not term.repels)
    filters: list[Filter] = [_Affinity(session, pod, attracting)] if attracting else []
    # Always there: a pod placed later in the session may bring a term that is aimed at this one.
    return [*filters, _AntiAffinity(session, pod, [term for term in required if term.repels])]


def affinity_score(session: Session, pod: Pod) -> Scorer:
    own = _with_counts(session, [term for term in pod.shape.pod_terms if term.weight])

    def score(candidates: Mask) -> Scores | None:
        aimed = [group for group in terms_aimed_at(session, pod) if not group.forbids]
        if not own and not aimed:
            return None
        raw = np.zeros(len(candidates))
        for group, weights in own:
            raw += in_domain(session, group.topology_key, weights())
        for group in aimed:
            raw += in_domain(session, group.topology_key, holding(session, group))
        return stretched(raw, candidates, TOP_SCORE * _WEIGHT)

    return score
