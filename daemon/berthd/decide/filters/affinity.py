"""Pod affinity and anti-affinity, the pod's own and that of the pods already placed."""

from typing import ClassVar

import numpy as np

from berthd.decide.filters.base import TOP_SCORE, Filter, Scorer, Scores, stretched
from berthd.decide.filters.counting import Counts, holding, in_domain, matching_all, term_matches, terms_aimed_at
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
        self._session, self._terms, self._companions = session, terms, matching_all(session, terms)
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
        self._own = [(term, matching_all(session, (term,))) for term in terms]

    def _repelling(self) -> list[tuple[PodTerm, Counts, bool]]:
        session = self._session
        found = [(term, counts(), True) for term, counts in self._own]
        for term in terms_aimed_at(session, self._pod):
            if term.repels and not term.weight:
                found.append((term, holding(session, term), False))
        return [(term, in_domain(session, term.topology_key, counts), own) for term, counts, own in found]

    def mask(self) -> Mask:
        mask = self._session.table.all_rows
        for _, counts, _ in self._repelling():
            mask = mask & (counts == 0)
        return mask

    def check(self, row: int) -> Refusal | None:
        for term, counts, own in self._repelling():
            if counts[row]:
                return Repelled(term, int(counts[row]), own)
        return None


def affinity_filters(session: Session, pod: Pod) -> list[Filter]:
    required = [term for term in pod.shape.pod_terms if not term.weight]
    attracting = tuple(term for term in required if not term.repels)
    filters: list[Filter] = [_Affinity(session, pod, attracting)] if attracting else []
    # Always there: a pod placed later in the session may bring a term that is aimed at this one.
    return [*filters, _AntiAffinity(session, pod, [term for term in required if term.repels])]


def affinity_score(session: Session, pod: Pod) -> Scorer:
    own = [(term, matching_all(session, (term,))) for term in pod.shape.pod_terms if term.weight]

    def score(candidates: Mask) -> Scores | None:
        aimed = [term for term in terms_aimed_at(session, pod) if term.weight or not term.repels]
        if not own and not aimed:
            return None
        pulls = [(term, counts()) for term, counts in own] + [(term, holding(session, term)) for term in aimed]
        raw = np.zeros(len(candidates))
        for term, counts in pulls:
            weight = term.weight or 1  # a placed pod's required affinity pulls a little
            raw += in_domain(session, term.topology_key, counts) * (-weight if term.repels else weight)
        return stretched(raw, candidates, TOP_SCORE * _WEIGHT)

    return score
