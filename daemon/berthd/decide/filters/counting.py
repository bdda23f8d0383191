"""Counts the pods of some description on each node, in columns that are kept up to date."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import lru_cache, reduce
from operator import and_, or_
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from berthd.decide.filters.terms import TermGroup, TermIndex, grouped, weight_of
from berthd.model.formats.selectors import Labels, Selector, namespace_signature, signature_of
from berthd.model.kinds import Change
from berthd.model.node import NAMESPACES
from berthd.model.pausing import checkpoint, shared_checkpoint
from berthd.model.pod import HAS_TERMS, Pod
from berthd.model.shape import PodTerm, Shape
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.views import Column, PodIndex

T = TypeVar("T")
Counts = NDArray[Any]

_REMEMBERED_WEIGHTS = 4096
_REMEMBERED_SHAPES = 64


def _counter(weigh: Callable[[Pod], int], signature: int, with_terminating: bool) -> Callable[[NodeState], int]:
    """Return a function that sums `weigh` over a node's pods. `weigh` may read only a pod's namespace and labels."""
    weights: dict[tuple[str, Labels], int] = {}

    def count(state: NodeState) -> int:
        if len(weights) > _REMEMBERED_WEIGHTS:
            weights.clear()
        total = 0
        for pod in state.pods.values():
            if pod.signature & signature == signature and (with_terminating or not pod.terminating):
                key = pod.namespace, pod.labels
                weight = weights.get(key)
                if weight is None:
                    checkpoint()
                    weight = weights[key] = weigh(pod)
                total += weight
        return total

    return count


def _signature_of_matches(term: PodTerm) -> int:
    """Return the Bloom bits that every pod which matches the term has."""
    shared_checkpoint()
    if len(term.namespaces) == 1 and term.namespace_selector is None:
        return term.selector.signature | namespace_signature(*term.namespaces)
    return term.selector.signature


def _column(
    session: Session, key: Hashable, terms: tuple[PodTerm, ...], make: Callable[[], Column]
) -> Callable[[], Counts]:
    reads_namespaces = any(term.namespace_selector is not None for term in terms)
    full_key = key, reads_namespaces and session.snapshot.epochs.get(Change.NAMESPACES)
    return lambda: session.view(full_key, make).values


def matching_all(session: Session, terms: tuple[PodTerm, ...]) -> Callable[[], Counts]:
    """Count the pods that match every one of the terms."""
    namespaces = session.snapshot.objects(NAMESPACES)

    def make() -> Column:
        distinct = dict.fromkeys(terms)
        index = TermIndex(len, distinct)

        def weigh(pod: Pod) -> int:
            return 1 if sum(index.answers(pod, namespaces)) == len(distinct) else 0

        signature = reduce(or_, map(_signature_of_matches, terms))
        return Column(_counter(weigh, signature, True), np.float64, signature, ignores_use=True)

    return _column(session, (matching_all, terms), terms, make)


def matching_any(session: Session, group: TermGroup) -> Callable[[], Counts]:
    """Count the pods that match a term of a forbidding group, or sum the weights of all matches of any other group."""
    namespaces = session.snapshot.objects(NAMESPACES)

    def make() -> Column:
        copies = Counter(group.terms)
        index = TermIndex(lambda terms: sum(weight_of(term) * copies[term] for term in terms), copies)

        def weigh(pod: Pod) -> int:
            total = sum(index.answers(pod, namespaces))
            return min(total, 1) if group.forbids else total

        signature = reduce(and_, map(_signature_of_matches, copies))
        return Column(_counter(weigh, signature, True), np.float64, signature, ignores_use=True)

    return _column(session, (matching_any, group), group.terms, make)


def selected(session: Session, namespace: str, selector: Selector) -> Callable[[], Counts]:
    """Count the pods that a spread constraint does: none that is terminating, and none for an empty selector."""
    signature = selector.signature | namespace_signature(namespace)

    def weigh(pod: Pod) -> int:
        return 1 if selector.requirements and pod.namespace == namespace and selector.matches(pod.labels) else 0

    count = _counter(weigh, signature, False)
    return lambda: session.column(("selected", namespace, selector), count, np.float64, signature, ignores_use=True)


def holding(session: Session, group: TermGroup) -> Counts:
    """Count the pods that have a term of a forbidding group themselves, or sum the weights of any other group's."""

    def make() -> Column:
        members = frozenset(group.terms)

        @lru_cache(maxsize=_REMEMBERED_SHAPES)
        def weigh(shape: Shape) -> int:
            total = sum(weight_of(term) for term in shape.pod_terms if term in members)
            return min(total, 1) if group.forbids else total

        def count(state: NodeState) -> int:
            return sum([weigh(pod.shape) for pod in state.pods.values() if pod.shape.pod_terms])

        return Column(count, np.float64, reduce(and_, map(signature_of, members)) | HAS_TERMS, ignores_use=True)

    return session.view((holding, group), make).values


class _PlacedTerms(PodIndex):
    """The distinct terms of the pods that are on nodes."""

    signature = HAS_TERMS

    def __init__(self) -> None:
        super().__init__()
        self._index = TermIndex(grouped)
        self._asked: Hashable = None
        self._aimed: list[TermGroup] = []
        """The answer to the last question, which each of a pod's checks and each of its replicas asks again."""
        self._shapes: Counter[Shape] = Counter()
        self._terms: Counter[PodTerm] = Counter()

    def count(self, pod: Pod, times: int) -> None:
        if pod.shape.pod_terms and _is_first_or_last(self._shapes, pod.shape, times):
            for term in pod.shape.pod_terms:
                if _is_first_or_last(self._terms, term, times):
                    (self._index.add if times > 0 else self._index.remove)(term)
                    self._asked = None

    def aimed_at(self, session: Session, pod: Pod) -> list[TermGroup]:
        if not self._terms:
            return []
        asked = pod.namespace, pod.labels, session.table, session.snapshot.epochs.get(Change.NAMESPACES)
        if asked != self._asked:
            answers = self._index.answers(pod, session.snapshot.objects(NAMESPACES))
            groups = [group for groups in answers for group in groups if group.topology_key in session.table.label_keys]
            self._asked, self._aimed = asked, groups
        return self._aimed


def _is_first_or_last(counts: Counter[T], key: T, times: int) -> bool:
    """Count the key, and return whether it has just come or gone."""
    counts[key] += times
    if not counts[key]:
        del counts[key]
        return True
    return counts[key] == times


def terms_aimed_at(session: Session, pod: Pod) -> list[TermGroup]:
    """Return the terms of placed pods that this pod matches, but for those over a label that no node has."""
    return session.view(_PlacedTerms, _PlacedTerms).aimed_at(session, pod)


def in_domain(session: Session, topology_key: str, counts: Counts) -> Counts:
    """Return for each node the count over its whole domain; 0 for a node without the label."""
    checkpoint()
    domains = session.table.domains(topology_key)
    if len(domains.values) > len(counts):
        return counts  # every node is a domain of its own
    totals: Counts = domains.totals(counts)[domains.codes]
    return totals
