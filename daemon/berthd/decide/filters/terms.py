"""Matches pods against pod affinity terms, at a cost that does not grow with the terms that cannot match.

Terms are filed in *buckets*, under a namespace and a label that a matching pod must have. A bucket remembers its answer
for each *projection* of a pod's labels: the keys and values that its terms mention, and no others. So 5,000 terms that
ask for labels which no pod has are evaluated once, and not once for each pod.

A *group* is the terms with one topology key that are counted in one column.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from msgspec import Struct

from berthd.model.node import Namespace
from berthd.model.pausing import checkpoint, shared_checkpoint
from berthd.model.pod import Pod
from berthd.model.shape import PodTerm

S = TypeVar("S")

_MAX_SEPARATE_TERMS = 8
"""So few terms get a column each, which Bloom signatures make cheaper to fill than a common one."""
_REMEMBERED_PROJECTIONS = 4096

_Anchor = tuple[str, str | None] | None
"""A label's key and value, or only its key, that a pod must have to match a term. None if there is no such label."""


def _namespace_labels(pod: Pod, namespaces: Mapping[str, Namespace]) -> Mapping[str, str]:
    namespace = namespaces.get(pod.namespace)
    return namespace.labels if namespace else {"kubernetes.io/metadata.name": pod.namespace}


def term_matches(term: PodTerm, pod: Pod, namespaces: Mapping[str, Namespace]) -> bool:
    checkpoint()
    if not term.selector.matches(pod.labels):
        return False
    if pod.namespace in term.namespaces or term.namespace_selector is None:
        return pod.namespace in term.namespaces
    return term.namespace_selector.matches(_namespace_labels(pod, namespaces))


def forbids(term: PodTerm) -> bool:
    """Return whether this is a required anti-affinity term."""
    return term.repels and not term.weight


def weight_of(term: PodTerm) -> int:
    """Return what one match adds to a column. A placed pod's required affinity attracts a little."""
    return -term.weight if term.repels and term.weight else term.weight or 1


class TermGroup(Struct, frozen=True, gc=False, cache_hash=True):
    """Terms with one topology key, of which either all forbid or none does."""

    terms: tuple[PodTerm, ...]

    @property
    def topology_key(self) -> str:
        return self.terms[0].topology_key

    @property
    def forbids(self) -> bool:
        return forbids(self.terms[0])


def grouped(terms: Sequence[PodTerm]) -> list[TermGroup]:
    if len(terms) <= _MAX_SEPARATE_TERMS:
        return [TermGroup((term,)) for term in terms]
    groups: defaultdict[tuple[str, bool], list[PodTerm]] = defaultdict(list)
    for term in terms:
        groups[term.topology_key, forbids(term)].append(term)
    return [TermGroup(tuple(group)) for group in groups.values()]


def _anchors(term: PodTerm) -> set[_Anchor]:
    """Return labels of which every matching pod has exactly one."""
    requirements = term.selector.requirements
    if listing := [requirement for requirement in requirements if requirement.operator == "In"]:
        narrowest = min(listing, key=lambda requirement: len(requirement.values))
        return {(narrowest.key, value) for value in narrowest.values}
    return {next(((requirement.key, None) for requirement in requirements if requirement.operator == "Exists"), None)}


class _Bucket(Generic[S]):
    def __init__(self) -> None:
        self.terms: dict[PodTerm, None] = {}
        self._mentioned: dict[str, set[str]] | None = None
        self._answers: dict[Hashable, S] = {}

    def changed(self) -> None:
        self._mentioned, self._answers = None, {}

    def answer(self, pod: Pod, namespaces: Mapping[str, Namespace], summarise: Callable[[list[PodTerm]], S]) -> S:
        mentioned = self._mentioned = self._mentions() if self._mentioned is None else self._mentioned
        labels = [
            (key, value if value in mentioned[key] else None) for key, value in pod.labels.items() if key in mentioned
        ]
        projection = pod.namespace, frozenset(_namespace_labels(pod, namespaces).items()), frozenset(labels)
        if projection not in self._answers:
            answer = summarise([term for term in self.terms if term_matches(term, pod, namespaces)])
            if len(self._answers) >= _REMEMBERED_PROJECTIONS:
                self._answers.clear()
            self._answers[projection] = answer
        return self._answers[projection]

    def _mentions(self) -> dict[str, set[str]]:
        mentioned: dict[str, set[str]] = {}
        for term in self.terms:
            checkpoint()
            for requirement in term.selector.requirements:
                mentioned.setdefault(requirement.key, set()).update(requirement.values)
        return mentioned


class TermIndex(Generic[S]):
    """A set of terms. `summarise` turns those of one bucket that match a pod into the answer that is remembered."""

    def __init__(self, summarise: Callable[[list[PodTerm]], S], terms: Iterable[PodTerm] = ()) -> None:
        self._summarise = summarise
        self._buckets: dict[tuple[str | None, _Anchor], _Bucket[S]] = {}
        for term in terms:
            self.add(term)

    def add(self, term: PodTerm) -> None:
        for place in self._places(term):
            bucket = self._buckets.setdefault(place, _Bucket())
            bucket.terms[term] = None
            bucket.changed()

    def remove(self, term: PodTerm) -> None:
        for place in self._places(term):
            bucket = self._buckets[place]
            del bucket.terms[term]
            bucket.changed()
            if not bucket.terms:
                del self._buckets[place]

    def answers(self, pod: Pod, namespaces: Mapping[str, Namespace]) -> list[S]:
        """Return one summary for each bucket that could match the pod. No term is in two of them."""
        if not self._buckets:
            return []
        anchors: list[_Anchor] = [None, *pod.labels.items(), *((key, None) for key in pod.labels)]
        found = (self._buckets.get((namespace, anchor)) for namespace in (pod.namespace, None) for anchor in anchors)
        return [bucket.answer(pod, namespaces, self._summarise) for bucket in list(filter(None, found))]

    @staticmethod
    def _places(term: PodTerm) -> Iterator[tuple[str | None, _Anchor]]:
        has_one_namespace = len(term.namespaces) == 1 and term.namespace_selector is None
        for anchor in _anchors(term):
            shared_checkpoint()
            yield min(term.namespaces) if has_one_namespace else None, anchor
