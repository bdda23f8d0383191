"""How many pods of some description each node has, kept up to date as a column."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from berthd.model.formats.selectors import Labels, Selector, signature_of
from berthd.model.kinds import Change
from berthd.model.node import NAMESPACES, Namespace
from berthd.model.pod import HAS_TERMS, Pod
from berthd.model.shape import PodTerm
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.views import PodIndex

Counts = NDArray[Any]

_REMEMBERED_VERDICTS = 4096


def term_matches(term: PodTerm, pod: Pod, namespaces: Mapping[str, Namespace]) -> bool:
    if not term.selector.matches(pod.labels):
        return False
    if pod.namespace in term.namespaces or term.namespace_selector is None:
        return pod.namespace in term.namespaces
    namespace = namespaces.get(pod.namespace)
    labels = namespace.labels if namespace else {"kubernetes.io/metadata.name": pod.namespace}
    return term.namespace_selector.matches(labels)


def _counter(matches: Callable[[Pod], bool], signature: int, with_terminating: bool) -> Callable[[NodeState], int]:
    """`matches` may look only at a pod's namespace and labels."""
    verdicts: dict[tuple[str, Labels], bool] = {}

    def count(state: NodeState) -> int:
        if len(verdicts) > _REMEMBERED_VERDICTS:
            verdicts.clear()
        found = 0
        for pod in state.pods.values():
            if pod.signature & signature == signature and (with_terminating or not pod.terminating):
                key = pod.namespace, pod.labels
                verdict = verdicts.get(key)
                if verdict is None:
                    verdict = verdicts[key] = matches(pod)
                found += verdict
        return found

    return count


def matching_all(session: Session, terms: tuple[PodTerm, ...]) -> Callable[[], Counts]:
    """The pods that match every one of the terms."""
    namespaces = session.snapshot.objects(NAMESPACES)
    signature = 0
    for term in terms:
        signature |= term.selector.signature
    count = _counter(lambda pod: all(term_matches(term, pod, namespaces) for term in terms), signature, True)
    reads_namespaces = any(term.namespace_selector is not None for term in terms)
    key = "matching", terms, reads_namespaces and session.snapshot.epochs.get(Change.NAMESPACES)
    return lambda: session.column(key, count, np.float64, signature)


def selected(session: Session, namespace: str, selector: Selector) -> Callable[[], Counts]:
    """The pods that a spread constraint counts: none that is terminating, and none for an empty selector."""
    signature = selector.signature

    def matches(pod: Pod) -> bool:
        return bool(selector.requirements) and pod.namespace == namespace and selector.matches(pod.labels)

    count = _counter(matches, signature, False)
    return lambda: session.column(("selected", namespace, selector), count, np.float64, signature)


def holding(session: Session, term: PodTerm) -> Counts:
    """The pods that have this term themselves."""

    def count(state: NodeState) -> int:
        return sum([pod.shape.pod_terms.count(term) for pod in state.pods.values()])

    return session.column(("holding", term), count, np.float64, signature_of(term))


class _HeldTerms(PodIndex):
    """The distinct terms of placed pods, filed under one label pair that a pod must have to match them."""

    signature = HAS_TERMS

    def __init__(self) -> None:
        super().__init__()
        self.by_pair: dict[tuple[str, str] | None, Counter[PodTerm]] = {}

    def count(self, pod: Pod, times: int) -> None:
        for term in pod.shape.pod_terms:
            pair = min(term.selector.pairs, default=None)
            terms = self.by_pair.setdefault(pair, Counter())
            terms[term] += times
            if not terms[term]:
                del terms[term]
            if not terms:
                del self.by_pair[pair]


def terms_aimed_at(session: Session, pod: Pod) -> list[PodTerm]:
    """The terms of placed pods that this pod matches."""
    by_pair = session.view(_HeldTerms, _HeldTerms).by_pair
    if not by_pair:
        return []
    namespaces = session.snapshot.objects(NAMESPACES)
    candidates = [term for pair in (None, *pod.labels.items()) for term in by_pair.get(pair, ())]
    return [term for term in candidates if term_matches(term, pod, namespaces)]


def in_domain(session: Session, topology_key: str, counts: Counts) -> Counts:
    """For each node, the count over its whole domain; 0 for a node without the label."""
    domains = session.table.domains(topology_key)
    if len(domains.values) > len(counts):
        return counts  # every node is a domain of its own
    totals: Counts = domains.totals(counts)[domains.codes]
    return totals
