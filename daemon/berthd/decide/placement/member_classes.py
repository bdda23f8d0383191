"""Groups a gang's members into classes of equal ones, and counts how many of each the nodes could hold."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from berthd.decide.filters.counting import matching_all
from berthd.decide.filters.terms import term_matches
from berthd.decide.gangs.demand import Demand
from berthd.decide.gangs.packing import Counts, slots
from berthd.decide.gangs.refusals import DomainShortage
from berthd.decide.placement.domains import DomainRanking, Floats, Level
from berthd.decide.placement.space import Space
from berthd.model.groups import PodGroup
from berthd.model.groups.pod_group import TopologyRule
from berthd.model.node import NAMESPACES
from berthd.model.pod import Pod
from berthd.model.shape import HostPort, PodTerm, Shape
from berthd.state.session import Session
from berthd.state.table import Mask

_UNLIMITED = 1 << 30
_DOMAINS_REPORTED = 8


@dataclass(eq=False, slots=True)
class MemberClass:
    task: str
    eligible: Mask
    matched: frozenset[PodTerm]
    """The members' required affinity and anti-affinity terms that match these pods."""
    pods: list[Pod] = field(default_factory=list)

    @property
    def shape(self) -> Shape:
        return self.pods[0].shape

    @property
    def depends_on_order(self) -> bool:
        """Whether placing another member can open a node to these."""
        return bool(_attracting(self.shape)) or any(spread.required for spread in self.shape.spreads)


def _attracting(shape: Shape) -> tuple[PodTerm, ...]:
    return tuple(term for term in shape.pod_terms if not term.weight and not term.repels)


def affinity_topology(session: Session, pods: Sequence[Pod]) -> TopologyRule:
    """Return the topology that the members' required pod affinity to each other amounts to."""
    namespaces, rule = session.snapshot.objects(NAMESPACES), TopologyRule()
    kinds = dict.fromkeys(_attracting(shape) for shape in dict.fromkeys(pod.shape for pod in pods))
    for terms in filter(None, kinds):
        matching = [pod for pod in pods if all(term_matches(term, pod, namespaces) for term in terms)]
        if not matching or matching_all(session, terms)().any():
            continue
        labels = tuple(term.topology_key for term in terms)
        # Only if each member needs another is one domain the only way. Otherwise it is the likeliest way.
        rule &= TopologyRule(labels) if len(kinds) == 1 and len(matching) == len(pods) else TopologyRule((), labels)
    return rule


class MemberClasses:
    """A demand's pods as classes, with one request vector each.

    A rule that allows one member on a node, such as a host port, becomes one more resource of which each node has 1.
    """

    def __init__(self, space: Space, group: PodGroup, demand: Demand) -> None:
        self._space, self.demand = space, demand
        self.classes = self._classify(group)
        self.resources = sorted({resource for members in self.classes for resource in members.shape.requests})
        exclusive = self._exclusive_rules()
        self._exclusive_room = [room for _, room in exclusive.values()]
        self.sizes = np.array(
            [
                [members.shape.requests.get(resource, 0) for resource in self.resources]
                + [int(members in bound) for bound, _ in exclusive.values()]
                for members in self.classes
            ],
            np.int64,
        )
        self.available = np.array([len(members.pods) for members in self.classes], np.int64)
        self.depends_on_order = any(members.depends_on_order for members in self.classes)
        self.spanning_terms = {term for members in self.classes for term in members.matched if term.repels} - {
            *exclusive
        }
        """The anti-affinity among members that the arithmetic does not capture."""

    def _classify(self, group: PodGroup) -> list[MemberClass]:
        session, pods = self._space.session, self.demand.pods
        namespaces = session.snapshot.objects(NAMESPACES)
        shapes = dict.fromkeys(pod.shape for pod in pods)
        terms = {term for shape in shapes for term in shape.pod_terms if not term.weight}
        relaxed = {shape: self._relaxed(shape) for shape in shapes}
        classes: dict[Hashable, MemberClass] = {}
        known: dict[Hashable, MemberClass] = {}
        for pod in sorted(pods, key=lambda pod: pod.uid not in self._space.held_rows):
            members = known.get(pod.equivalence_key)
            if members is None:
                shape = relaxed[pod.shape]
                eligible = self._space.eligible(pod if shape is pod.shape else replace(pod, shape=shape))
                matched = frozenset(term for term in terms if term_matches(term, pod, namespaces))
                task = group.task_of(pod) if self.demand.tasks else ""
                key = pod.shape, task, matched, np.packbits(eligible).tobytes()
                members = known[pod.equivalence_key] = classes.setdefault(key, MemberClass(task, eligible, matched))
            members.pods.append(pod)
        return list(classes.values())

    def _relaxed(self, shape: Shape) -> Shape:
        """Return the shape without the rules that placing other members could satisfy."""
        namespaces, attracting = self._space.session.snapshot.objects(NAMESPACES), _attracting(shape)
        pods = self.demand.pods if attracting else []
        matches = [all(term_matches(term, pod, namespaces) for term in attracting) for pod in pods]
        # Members that all have the same terms and match them can open no node that the first of them may not take.
        may_follow = any(matches) and any(
            is_match != (_attracting(pod.shape) == attracting) for pod, is_match in zip(pods, matches, strict=True)
        )
        if not (may_follow or shape.spreads):
            return shape
        terms = tuple(term for term in shape.pod_terms if not (may_follow and term in attracting))
        return replace(shape, pod_terms=terms, spreads=())

    def _exclusive_rules(self) -> dict[HostPort | PodTerm, tuple[list[MemberClass], Counts]]:
        """Return each rule that allows one member on a node, with the classes that it binds and the nodes' room."""
        table, rules = self._space.session.table, dict[HostPort | PodTerm, tuple[list[MemberClass], Counts]]()
        for members in self.classes:
            for port in members.shape.host_ports:
                rules.setdefault(port, ([], np.ones(len(table), np.int64)))[0].append(members)
        for term in {term for members in self.classes for term in members.matched if term.repels}:
            matching = [members for members in self.classes if term in members.matched]
            domains = table.domains(term.topology_key)
            is_per_node = len(domains.values) > np.count_nonzero(domains.labelled)
            if is_per_node and matching == [members for members in self.classes if term in members.shape.pod_terms]:
                rules[term] = matching, np.where(domains.labelled, 1, _UNLIMITED)
        return rules

    def layers(self) -> list[Counts]:
        """Return the space's growing amounts of room, with a column for each column of `sizes`."""
        layers = self._space.layers(self.resources, [members.pods[0] for members in self.classes])
        return [np.column_stack([layer, *self._exclusive_room]) for layer in layers]

    def slots(self, free: Counts, within: Mask) -> Iterator[Counts]:
        """Yield for each class how many of its members each node could hold."""
        return (self.slots_of(index, free, within) for index in range(len(self.classes)))

    def slots_of(self, index: int, free: Counts, within: Mask) -> Counts:
        return np.minimum(slots(free, self.sizes[index]), _UNLIMITED) * (self.classes[index].eligible & within)

    def ranking(self, within: Mask) -> DomainRanking:
        layers = self.layers()
        held = (self._space.held_rows.get(pod.uid) for members in self.classes for pod in members.pods[:1])
        # The more of the gang a domain holds as it is, the fewer pods must make way.
        cost = None if self._space.is_free else -self._share(layers[0], within)
        return DomainRanking(
            lambda level: self._may_hold(level, layers[-1], within),
            self._share(layers[-1], within),
            cost,
            next((row for row in held if row is not None), None),
            self.demand.has_more,
        )

    def _share(self, free: Counts, within: Mask) -> Floats:
        """Return for each node the share of the gang that it could hold."""
        share, mean = np.zeros(len(within)), self.available @ self.sizes.astype(np.float64) / self.available.sum()
        for count, fitting in zip(self.available, self.slots(free, within), strict=True):
            share += fitting * (count / self.available.sum())
        by_resource = (np.maximum(free[:, mean > 0], 0) / mean[mean > 0]).min(axis=1)
        bounded: Floats = np.minimum(share, by_resource) / self.demand.count
        return bounded

    def _fitting(self, level: Level, free: Counts, within: Mask) -> Floats:
        """Return for each domain a bound on how many of the needed members it holds."""
        by_task: dict[str, Floats] = {}
        for members, fitting in zip(self.classes, self.slots(free, within), strict=True):
            by_task[members.task] = by_task.get(members.task, 0) + np.minimum(level.totals(fitting), len(members.pods))
        zero, demand = np.zeros(len(level.domain_names)), self.demand
        tasks_short = sum(
            (np.maximum(count - by_task.get(task, zero), 0) for task, count in demand.tasks.items()), zero
        )
        return np.minimum(sum(by_task.values(), zero), demand.count - tasks_short)

    def _least_requests(self) -> Floats:
        """Return for each resource the least that the needed members ask for together."""
        each_member = np.repeat(self.sizes, self.available, axis=0)
        least: Floats = np.sort(each_member, axis=0)[: self.demand.count].sum(axis=0, dtype=np.float64)
        return least

    def _lacking(self, level: Level, free: Counts, within: Mask) -> Floats:
        """Return by resource and domain how far the domain's total falls short."""
        usable = within & np.logical_or.reduce([members.eligible for members in self.classes])
        totals = np.array([level.totals(np.maximum(column, 0) * usable) for column in free.T])
        return self._least_requests()[:, None] - totals

    def _may_hold(self, level: Level, free: Counts, within: Mask) -> Mask:
        enough = self._fitting(level, free, within) >= self.demand.count
        if len(self.classes) > 1 and enough.any():
            enough &= (self._lacking(level, free, within) <= 0).all(axis=0)
        return enough

    def shortages(self, level: Level, codes: Counts, within: Mask) -> list[tuple[int, DomainShortage]]:
        """Return the domains among `codes` that come nearest to holding the members, each with its number."""
        free, least = self.layers()[-1], self._least_requests()
        fitting, found = self._fitting(level, free, within), []
        totals = np.array([level.totals(np.maximum(column, 0) * within) for column in free.T[: len(self.resources)]])
        covered = totals / np.maximum(least[: len(self.resources), None], 1)
        for code in codes[np.lexsort((-covered.min(axis=0)[codes], -fitting[codes]))][:_DOMAINS_REPORTED].tolist():
            scarcest = int(covered[:, code].argmin())
            lacking = int(least[scarcest] - totals[scarcest, code])
            resource = self.resources[scarcest] if lacking > 0 else ""
            count = min(int(fitting[code]), self.demand.count - 1)
            found.append((code, DomainShortage(level.domain_names[code], count, resource, max(lacking, 0))))
        return found

    def selections(self, most: list[int]) -> Iterator[tuple[int, ...]]:
        """Yield each choice of how many members of each class to place, given the most that could fit of each.

        The first prefers members with held room, of high priority and large. Then the smallest come first.
        """
        demand, held = self.demand, self._space.held_rows
        weights = (self.sizes / np.maximum(self.sizes.max(axis=0), 1)).sum(axis=1).tolist()
        smallest = sorted(range(len(most)), key=weights.__getitem__)
        preferred = sorted(
            range(len(most)),
            key=lambda index: (
                self.classes[index].pods[0].uid not in held,
                -self.classes[index].shape.priority,
                -weights[index],
            ),
        )
        counts, short = [0] * len(most), dict(demand.tasks)
        spare = demand.count - sum(short.values())
        for index in preferred:
            task = self.classes[index].task
            for_task = min(most[index], short.get(task, 0))
            counts[index] = for_task + min(most[index] - for_task, spare)
            short[task], spare = short.get(task, 0) - for_task, spare - (counts[index] - for_task)
        if sum(counts) < demand.count:
            return
        yield tuple(counts)
        if sum(most) > demand.count:
            yield from (other for other in self._all_selections(most, smallest) if other != tuple(counts))

    def _all_selections(self, most: list[int], order: list[int]) -> Iterator[tuple[int, ...]]:
        demand, stack = self.demand, [list[int]()]
        while stack:
            taken = stack.pop()
            left, rest = demand.count - sum(taken), order[len(taken) :]
            short, supply = dict(demand.tasks), dict.fromkeys(demand.tasks, 0)
            for index, count in zip(order, taken, strict=False):
                short[self.classes[index].task] = short.get(self.classes[index].task, 0) - count
            for index in rest:
                supply[self.classes[index].task] = supply.get(self.classes[index].task, 0) + most[index]
            if sum(max(count, 0) for count in short.values()) > left or any(short[t] > supply[t] for t in demand.tasks):
                continue
            if not rest:
                by_class = dict(zip(order, taken, strict=True))
                yield tuple(by_class[index] for index in range(len(most)))
                continue
            fewest = max(0, left - sum(most[index] for index in rest[1:]))
            stack += [[*taken, count] for count in range(fewest, min(most[rest[0]], left) + 1)]
