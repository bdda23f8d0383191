"""Finds the pods that one preemptor may evict, and the nodes where they might be enough, best first."""

from collections.abc import Container, Iterator
from functools import cached_property
from math import inf

import numpy as np
from numpy.typing import NDArray

from berthd.decide.eviction.drivers import driver_keys
from berthd.decide.eviction.protections import Spared, first_honoured, must_spare_services, why_too_young
from berthd.decide.eviction.subsets import Evictable, Subset
from berthd.decide.eviction.victim_index import VictimClass, VictimIndex
from berthd.decide.filters.room import room
from berthd.decide.filters.terms import term_matches
from berthd.decide.preemption.victim_policy import VictimPolicy, VictimRank
from berthd.decide.steps import Cause
from berthd.model.groups import PRIORITY_CLASSES, group_named_by
from berthd.model.node import NAMESPACES
from berthd.model.pod import Pod
from berthd.model.queues.tree import Queue, application_named_by
from berthd.state.session import Session
from berthd.state.table import Mask

_CLOSED = np.iinfo(np.int64).max
_ROUNDING = 1 + 1e-9
_FIRST_BATCH = 64


def opts_out(session: Session, annotation: str, priority_class: str) -> bool:
    if annotation in ("true", "false"):
        return annotation == "false"
    found = session.snapshot.objects(PRIORITY_CLASSES).get(priority_class) if priority_class else None
    return found is not None and found.opts_out


class Candidates:
    def __init__(self, session: Session, policy: VictimPolicy, index: VictimIndex, barred: Container[Pod]) -> None:
        self._session, self._policy, self._index, self._barred = session, policy, index, barred
        preemptor = policy.preemptor
        self._application = application_named_by(preemptor) if policy.cause is Cause.QUEUE else ""
        self._group = group_named_by(preemptor)
        self._attracting = [term for term in preemptor.shape.pod_terms if not term.repels and not term.weight]
        self._spared: dict[int, Spared | None] = {}
        self._bounds: dict[str, tuple[NDArray[np.float64], float] | None] = {}
        self._spares_services = must_spare_services(policy.cause, preemptor)
        self._drivers = driver_keys(session)
        self.heeds_guarantees = True
        """Whether the bounds leave out the pods that are larger than what their queue can lose."""
        self._ranks = self._rank_classes()
        self._open = self._ranks[::2] != _CLOSED
        """By victim class, whether its pods may be evicted."""
        self.tiers: list[int] = np.bincount(self._ranks[self._ranks != _CLOSED]).nonzero()[0].tolist()
        """The distinct ranks, numbered from the first to go."""

    def _rank_classes(self) -> NDArray[np.int64]:
        """Return the tier of each code. The loop is over traits, so its length does not grow with the queues."""
        index, policy = self._index, self._policy
        in_reach = policy.classes_in_reach(index)
        present = np.bincount(index.class_traits[in_reach], minlength=len(index.traits) + 1).tolist()
        ranks: dict[int, VictimRank] = {}
        for traits, number in index.traits.items():
            if present[number] and not self._protection(traits.protections, traits.is_batch):
                is_opted_out = opts_out(self._session, traits.allows_preemption, traits.priority_class)
                ranks[2 * number] = policy.rank(traits, is_opted_out, is_originator=False)
                ranks[2 * number + 1] = policy.rank(traits, is_opted_out, is_originator=True)
        tier_of = {rank: tier for tier, rank in enumerate(sorted(set(ranks.values())))}
        by_traits = np.full(2 * len(present), -1, np.int64)
        by_traits[list(ranks)] = [tier_of[rank] for rank in ranks.values()]
        tiers = by_traits.reshape(-1, 2)[index.class_traits]
        is_open = in_reach & (tiers[:, 0] >= 0)
        if (last := policy.last_resort(index)) is not None:
            tiers[last] += len(tier_of)
        return np.where(is_open[:, None], tiers, _CLOSED).ravel()

    def _protection(self, protections: tuple[Spared, ...], is_batch: bool) -> Spared | None:
        protection = first_honoured(self._policy.cause, protections)
        return protection or (Spared.SERVICE if self._spares_services and not is_batch else None)

    def any_below(self, queue: Queue) -> bool:
        """Return whether any candidate is in the queue or below it."""
        return bool((self._open & self._policy.classes_below(self._index, queue)).any())

    def _why_class_is_spared(self, number: int) -> Spared | None:
        if number not in self._spared:
            found = self._index.class_of_number[number]
            protection = self._protection(found.protections, found.is_batch)
            self._spared[number] = protection or self._policy.why_out_of_reach(found.queue, found.priority)
        return self._spared[number]

    def _code(self, pod: Pod) -> int:
        return int(self._index.codes[self._index.slots[pod.uid, pod.node]])

    def rank(self, pod: Pod) -> int:
        return int(self._ranks[self._code(pod)])

    def has_opted_out(self, pod: Pod) -> bool:
        victim_class = self._index.class_of_number[self._code(pod) // 2]
        return opts_out(self._session, victim_class.allows_preemption, victim_class.priority_class)

    def is_driver(self, pod: Pod) -> bool:
        return pod.key in self._drivers

    def in_order(self, pods: list[Pod]) -> list[Pod]:
        pods = sorted(pods, key=lambda pod: pod.key, reverse=True)
        return sorted(pods, key=lambda pod: (self.rank(pod), self.is_driver(pod), self._policy.order(pod)))

    def why_protected(self, pod: Pod) -> Spared | None:
        """Return why the pod is no candidate."""
        if why := self._why_class_is_spared(self._code(pod) // 2) or why_too_young(
            self._session, self._policy.cause, pod
        ):
            return why
        same_namespace = pod.namespace == self._policy.preemptor.namespace
        if self._application and same_namespace and application_named_by(pod) == self._application:
            return Spared.SAME_APPLICATION
        if self._group and group_named_by(pod) == self._group:
            return Spared.SAME_APPLICATION
        if self._attracting:
            namespaces = self._session.snapshot.objects(NAMESPACES)
            if all(term_matches(term, pod, namespaces) for term in self._attracting):
                return Spared.COMPANION
        return Spared.REFUSED if pod in self._barred else None

    def anywhere(self, queue: Queue, resource: str) -> Iterator[Pod]:
        """Yield the candidates in or below the queue that use the resource, sorting only as far as they are read."""
        index, bound = self._index, self._most_to_lose(resource)
        wanted = np.where(self._open & self._policy.classes_below(index, queue), bound[0] if bound else inf, 0)
        amounts = index.requests(resource)
        slots = ((amounts > 0) & (amounts <= wanted[index.codes >> 1])).nonzero()[0]
        created_at = index.created_at[slots]
        keys = self._ranks[index.codes[slots]] * (np.ptp(created_at) + 1 if len(slots) else 0) - created_at
        batch = _FIRST_BATCH
        while len(slots):
            first = keys <= np.partition(keys, min(batch, len(keys)) - 1)[min(batch, len(keys)) - 1]
            pods = (index.pods[slot] for slot in slots[first].tolist())
            yield from self.in_order([pod for pod in pods if pod and not self.why_protected(pod)])
            slots, keys, batch = slots[~first], keys[~first], 4 * batch

    def nodes(self, tier: int, among: Mask) -> Iterator[tuple[int, int]]:
        """Yield the rows where candidates up to that tier could free enough, each with its fewest possible victims."""
        possible, fewest = self.promising(tier, among), np.zeros(len(among))
        found = possible.nonzero()[0]
        if not len(found):
            return iter(())
        for resource, short in self._shortfalls.items():
            fewest = np.maximum(fewest, np.ceil(short / self._evictable(tier, resource).largest / _ROUNDING))
        found = found[np.lexsort((-self._takeable(tier).newest[found], fewest[found]))]
        return ((int(row), int(fewest[row])) for row in found)

    def promising(self, tier: int, among: Mask) -> Mask:
        """Return the rows that `nodes` yields, as a mask."""
        possible = among.copy()
        for resource, short in self._shortfalls.items():
            if bound := self._most_to_lose(resource):
                possible &= short <= bound[1]
            if possible.any():
                possible &= short <= self._evictable(tier, resource).total * _ROUNDING
        return possible

    def evictable_total(self, tier: int, resource: str) -> NDArray[np.float64]:
        """Return by row what the candidates up to that tier use, whatever their queues' guarantees."""
        return self._takeable(tier).evictable(resource).total.astype(np.float64)

    def largest(self, tier: int, resource: str) -> NDArray[np.float64]:
        """Return by row the most that one candidate up to that tier uses, and at least 1."""
        return self._takeable(tier).evictable(resource).largest

    def leaving(self, resource: str) -> NDArray[np.float64]:
        """Return by row what the pods that are leaving use."""
        index, table = self._index, self._session.table
        if (number := index.victim_classes.get(VictimClass((Spared.LEAVING,)))) is None:
            return np.zeros(len(table))
        return (
            index.subset(np.arange(len(self._ranks)) >> 1 == number, table).evictable(resource).total.astype(np.float64)
        )

    def _takeable(self, tier: int) -> Subset:
        return self._index.subset(self._ranks <= tier, self._session.table)

    def _evictable(self, tier: int, resource: str) -> Evictable:
        bound = self._most_to_lose(resource)
        return self._takeable(tier).evictable(resource, bound[0] if bound else None)

    def _most_to_lose(self, resource: str) -> tuple[NDArray[np.float64], float] | None:
        """Return what guarantees let go, by victim class and in all; None if they set no bound."""
        if not self.heeds_guarantees:
            return None
        if resource not in self._bounds:
            self._bounds[resource] = None
            by_leaf, leaves = self._policy.most_to_lose(self._index, resource), self._index.class_leaves
            if by_leaf is not None and np.isfinite(by_leaf[leaves[self._open]]).any():
                is_open = np.zeros(len(by_leaf), np.bool_)
                is_open[leaves[self._open]] = True
                by_class = np.where(self._open, by_leaf[leaves] * _ROUNDING, 0)
                self._bounds[resource] = by_class, float(by_leaf[is_open].sum()) * _ROUNDING
        return self._bounds[resource]

    @cached_property
    def _shortfalls(self) -> dict[str, NDArray[np.float64]]:
        """What each node lacks, by resource, once the pods that are leaving have left."""
        shortfalls: dict[str, NDArray[np.float64]] = {}
        for resource, amount in self._policy.preemptor.shape.requests.items():
            short = amount - room(self._session, resource).free.astype(np.float64)
            if (short > 0).any():
                short -= self.leaving(resource)
            if (short > 0).any():
                shortfalls[resource] = short
        return shortfalls
