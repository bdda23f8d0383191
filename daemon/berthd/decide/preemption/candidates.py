"""The pods that one ask may take, and the nodes where they might be enough, best first."""

from collections.abc import Container, Iterator
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from berthd.decide.filters.counting import term_matches
from berthd.decide.filters.room import room
from berthd.decide.preemption.laws import Laws, QueueLaws
from berthd.decide.preemption.tenants import Cohort, Tenants
from berthd.decide.preemption.verdicts import Spared
from berthd.model.groups import PRIORITY_CLASSES, group_named_by
from berthd.model.node import NAMESPACES
from berthd.model.pod import Pod
from berthd.model.queues import Queue, application_named_by
from berthd.state.session import Session
from berthd.state.table import Mask

_CLOSED = np.iinfo(np.int64).max
_ROUNDING = 1 + 1e-9
_FIRST_BATCH = 64


def opts_out(session: Session, annotation: str, priority_class: str) -> bool:
    if annotation in ("true", "false"):
        return annotation == "false"
    found = session.snapshot.objects(PRIORITY_CLASSES).get(priority_class)
    return found is not None and found.opts_out


class Candidates:
    def __init__(self, session: Session, laws: Laws, tenants: Tenants, barred: Container[str]) -> None:
        self._session, self._laws, self._tenants, self._barred = session, laws, tenants, barred
        ask = laws.ask
        self._application = application_named_by(ask) if isinstance(laws, QueueLaws) else ""
        self._group = group_named_by(ask)
        self._attracting = [term for term in ask.shape.pod_terms if not term.repels and not term.weight]
        self._spared: dict[int, Spared] = {}
        self._opted_out: set[int] = set()
        self.open_queues: dict[Queue | None, list[int]] = {}
        """The numbers of the cohorts that may be taken."""
        self._ranks = np.full(2 * len(tenants.cohort_sizes), _CLOSED)
        for cohort, number in tenants.cohorts.items():
            if why := cohort.immunity or laws.spares(cohort.queue, cohort.priority):
                self._spared[number] = why
                continue
            self.open_queues.setdefault(cohort.queue, []).append(number)
            if is_opted_out := opts_out(session, cohort.allows_preemption, cohort.priority_class):
                self._opted_out.add(number)
            for is_originator in (False, True):
                self._ranks[2 * number + is_originator] = laws.rank(cohort.priority, is_opted_out, is_originator)
        self.tiers: list[int] = sorted(set(self._ranks.tolist()) - {_CLOSED})
        self._columns: tuple[NDArray[np.intp], dict[str, NDArray[np.float64]]] | None = None

    def _code(self, pod: Pod) -> int:
        return int(self._tenants.codes[self._tenants.slots[pod.uid, pod.node]])

    def rank(self, pod: Pod) -> int:
        return int(self._ranks[self._code(pod)])

    def has_opted_out(self, pod: Pod) -> bool:
        return self._code(pod) // 2 in self._opted_out

    def in_order(self, pods: list[Pod]) -> list[Pod]:
        pods = sorted(pods, key=lambda pod: pod.key, reverse=True)
        return sorted(pods, key=lambda pod: (self.rank(pod), self._laws.order(pod)))

    def spares(self, pod: Pod) -> Spared | None:
        """Why the pod is no candidate."""
        if why := self._spared.get(self._code(pod) // 2):
            return why
        if self._application and application_named_by(pod) == self._application:
            return Spared.SAME_APPLICATION
        if self._group and group_named_by(pod) == self._group:
            return Spared.SAME_APPLICATION
        if self._attracting:
            namespaces = self._session.snapshot.objects(NAMESPACES)
            if all(term_matches(term, pod, namespaces) for term in self._attracting):
                return Spared.COMPANION
        return Spared.REFUSED if pod.uid in self._barred else None

    def anywhere(self, queue: Queue, resource: str) -> Iterator[Pod]:
        """Those in or below the queue that use the resource, in victim order, sorted only as far as they are read."""
        tenants, wanted = self._tenants, np.zeros(len(self._tenants.cohort_sizes))
        for leaf, numbers in self.open_queues.items():
            if leaf and queue in leaf.lineage:
                wanted[numbers] = self._laws.most_to_lose(leaf, resource) * _ROUNDING
        amounts = tenants.requests(resource)
        slots = ((amounts > 0) & (amounts <= wanted[tenants.codes >> 1])).nonzero()[0]
        created_at = tenants.created_at[slots]
        keys = self._ranks[tenants.codes[slots]] * (np.ptp(created_at) + 1 if len(slots) else 0) - created_at
        batch = _FIRST_BATCH
        while len(slots):
            first = keys <= np.partition(keys, min(batch, len(keys)) - 1)[min(batch, len(keys)) - 1]
            pods = (tenants.pods[slot] for slot in slots[first].tolist())
            yield from self.in_order([pod for pod in pods if pod and not self.spares(pod)])
            slots, keys, batch = slots[~first], keys[~first], 4 * batch

    def nodes(self, tier: int, among: Mask) -> list[tuple[int, int]]:
        """The rows where candidates up to that rank could free enough, each with the fewest victims it may need."""
        tenants, size = self._tenants, len(among)
        all_rows, shortfalls = self._columns = self._columns or self._shortfalls()
        slots = (self._ranks <= tier)[tenants.codes].nonzero()[0]
        rows, fewest, possible = all_rows[slots], np.zeros(size), among.copy()
        for resource, short in shortfalls.items():
            amounts, most = tenants.requests(resource)[slots], self._most_to_lose(resource)
            if most is not None:
                amounts = amounts * (amounts <= most[0][tenants.codes[slots] >> 1])
                possible &= short <= most[1]
            possible &= short <= np.bincount(rows, amounts, size) * _ROUNDING
            largest = np.ones(size)
            np.maximum.at(largest, rows, amounts)
            fewest = np.maximum(fewest, np.ceil(short / largest / _ROUNDING))
        newest = np.full(size, -inf)
        np.maximum.at(newest, rows, tenants.created_at[slots])
        found = possible.nonzero()[0]
        found = found[np.lexsort((-newest[found], fewest[found]))]
        return list(zip(found.tolist(), fewest[found].astype(np.int64).tolist(), strict=True))

    def _most_to_lose(self, resource: str) -> tuple[NDArray[Any], float] | None:
        """By cohort, and in all. None if guarantees set no bound."""
        by_queue = {queue: self._laws.most_to_lose(queue, resource) * _ROUNDING for queue in self.open_queues}
        if all(most == inf for most in by_queue.values()):
            return None
        by_cohort = np.zeros(len(self._tenants.cohort_sizes))
        for queue, most in by_queue.items():
            by_cohort[self.open_queues[queue]] = most
        return by_cohort, sum(by_queue.values())

    def _shortfalls(self) -> tuple[NDArray[np.intp], dict[str, NDArray[np.float64]]]:
        tenants, table = self._tenants, self._session.table
        rows, shortfalls = tenants.rows(table), dict[str, NDArray[Any]]()
        number = tenants.cohorts.get(Cohort(Spared.LEAVING))
        leaving = None if number is None else (tenants.codes >> 1 == number).nonzero()[0]
        for resource, amount in self._laws.ask.shape.requests.items():
            short = float(amount) - room(self._session, resource).free
            if leaving is not None:
                short -= np.bincount(rows[leaving], tenants.requests(resource)[leaving], len(table))
            if (short > 0).any():
                shortfalls[resource] = short
        return rows, shortfalls
