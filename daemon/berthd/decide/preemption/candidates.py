"""Finds the pods that one preemptor may evict, and the nodes where they might be enough, best first."""

from collections.abc import Container, Iterator
from functools import cached_property
from math import inf

import numpy as np
from numpy.typing import NDArray

from berthd.decide.eviction.protections import Spared, first_honoured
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
    def __init__(self, session: Session, policy: VictimPolicy, index: VictimIndex, barred: Container[str]) -> None:
        self._session, self._policy, self._index, self._barred = session, policy, index, barred
        preemptor = policy.preemptor
        self._application = application_named_by(preemptor) if policy.cause is Cause.QUEUE else ""
        self._group = group_named_by(preemptor)
        self._attracting = [term for term in preemptor.shape.pod_terms if not term.repels and not term.weight]
        self._spared: dict[int, Spared] = {}
        self._opted_out: set[int] = set()
        self.open_queues: dict[Queue | None, list[int]] = {}
        """The numbers of the victim classes that may be evicted, by queue."""
        ranks: dict[int, VictimRank] = {}
        for victim_class, number in index.victim_classes.items():
            protection = first_honoured(policy.cause, victim_class.protections)
            if why := protection or policy.why_out_of_reach(victim_class.queue, victim_class.priority):
                self._spared[number] = why
                continue
            self.open_queues.setdefault(victim_class.queue, []).append(number)
            if is_opted_out := opts_out(session, victim_class.allows_preemption, victim_class.priority_class):
                self._opted_out.add(number)
            for is_originator in (False, True):
                ranks[2 * number + is_originator] = policy.rank(victim_class, is_opted_out, is_originator)
        tier_of = {rank: tier for tier, rank in enumerate(sorted(set(ranks.values())))}
        self.tiers = list(tier_of.values())
        """The distinct ranks, numbered from the first to go."""
        self._ranks = np.full(2 * len(index.class_sizes), _CLOSED, np.int64)
        self._ranks[list(ranks)] = [tier_of[rank] for rank in ranks.values()]
        self._bounds: dict[str, tuple[NDArray[np.float64], float] | None] = {}

    def _code(self, pod: Pod) -> int:
        return int(self._index.codes[self._index.slots[pod.uid, pod.node]])

    def rank(self, pod: Pod) -> int:
        return int(self._ranks[self._code(pod)])

    def has_opted_out(self, pod: Pod) -> bool:
        return self._code(pod) // 2 in self._opted_out

    def in_order(self, pods: list[Pod]) -> list[Pod]:
        pods = sorted(pods, key=lambda pod: pod.key, reverse=True)
        return sorted(pods, key=lambda pod: (self.rank(pod), self._policy.order(pod)))

    def why_protected(self, pod: Pod) -> Spared | None:
        """Return why the pod is no candidate."""
        if why := self._spared.get(self._code(pod) // 2):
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
        return Spared.REFUSED if pod.uid in self._barred else None

    def anywhere(self, queue: Queue, resource: str) -> Iterator[Pod]:
        """Yield the candidates in or below the queue that use the resource, sorting only as far as they are read."""
        index, wanted = self._index, np.zeros(len(self._index.class_sizes))
        for leaf, numbers in self.open_queues.items():
            if leaf and queue in leaf.lineage:
                wanted[numbers] = self._policy.most_to_lose(leaf, resource) * _ROUNDING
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

    def _takeable(self, tier: int) -> Subset:
        return self._index.subset(self._ranks <= tier, self._session.table)

    def _evictable(self, tier: int, resource: str) -> Evictable:
        bound = self._most_to_lose(resource)
        return self._takeable(tier).evictable(resource, bound[0] if bound else None)

    def _most_to_lose(self, resource: str) -> tuple[NDArray[np.float64], float] | None:
        """Return what guarantees let go, by victim class and in all; None if they set no bound."""
        if resource not in self._bounds:
            by_queue = {queue: self._policy.most_to_lose(queue, resource) * _ROUNDING for queue in self.open_queues}
            by_class = np.zeros(len(self._index.class_sizes))
            for queue, most in by_queue.items():
                by_class[self.open_queues[queue]] = most
            self._bounds[resource] = (
                (by_class, sum(by_queue.values())) if min(by_queue.values(), default=inf) < inf else None
            )
        return self._bounds[resource]

    @cached_property
    def _shortfalls(self) -> dict[str, NDArray[np.float64]]:
        """What each node lacks, by resource, once the pods that are leaving have left."""
        index, leaving = self._index, None
        shortfalls: dict[str, NDArray[np.float64]] = {}
        if (number := index.victim_classes.get(VictimClass((Spared.LEAVING,)))) is not None:
            leaving = index.subset(np.arange(len(self._ranks)) >> 1 == number, self._session.table)
        for resource, amount in self._policy.preemptor.shape.requests.items():
            short = amount - room(self._session, resource).free.astype(np.float64)
            if leaving and (short > 0).any():
                short -= leaving.evictable(resource).total
            if (short > 0).any():
                shortfalls[resource] = short
        return shortfalls
