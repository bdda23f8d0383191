"""Plans a gang's members and their victims together.

It runs the gang search of `placement/` in a space that includes the room of the pods that may be evicted, so sizes,
selectors and topology domains are handled as for free room. That space grows in *stages* until the gang fits: for each
victim rank from the lowest, first lone pods and members above their gang's minimum, then whole gangs too. A member
evicts only what its node still lacks, so one large victim can make room for several. At the end each victim that turns
out to be needless is put back.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from berthd.decide.eviction.drivers import driver_keys
from berthd.decide.eviction.victim_index import VictimIndex, victim_index_of
from berthd.decide.filters.room import room
from berthd.decide.fit import fit_for
from berthd.decide.gangs.demand import Demand, Quorum
from berthd.decide.gangs.members import Gang, placed_members
from berthd.decide.gangs.packing import Counts, slots
from berthd.decide.numa.refusals import NotAdmitted
from berthd.decide.placement.domains import Floats
from berthd.decide.placement.gang import SHORT_SEARCH_STEPS
from berthd.decide.placement.gang_search import SEARCH_STEPS, GangSearch
from berthd.decide.placement.space import VacatedSpace
from berthd.decide.preemption.search import Search
from berthd.decide.preemption.selection import Reach, Unit
from berthd.decide.preemption.verdicts import NoVictims
from berthd.decide.preemption.victim_policy import victim_policy_for
from berthd.decide.queues.quota import quota_refusal
from berthd.decide.refusal import Refusal
from berthd.model.formats.quantity import added
from berthd.model.pod import Pod
from berthd.model.replies.plans import SparedPod
from berthd.state.session import Session
from berthd.state.table import Mask
from berthd.state.views import Memo

_PODS_PER_STEP = 200


class Stage(NamedTuple):
    tier: int
    """The highest victim rank that may be evicted; -1 counts only on the pods that are leaving anyway."""
    reach: Reach


class GangVictims(NamedTuple):
    members: list[Pod]
    """Each with its node."""
    units: list[Unit]
    all_units: list[Unit]
    """With the victims that were put back, in case a rule that spans nodes needs one of them gone."""
    spared: list[SparedPod]


def as_one_pod(members: Sequence[Pod]) -> Pod:
    """Return a pod that asks for all that the members do, at the lowest of their priorities."""
    requests: dict[str, int] = {}
    for pod in members:
        requests = added(requests, pod.shape.requests)
    lowest = min(members, key=lambda pod: (pod.shape.priority, bool(pod.reserved_for)))
    return replace(lowest, shape=replace(lowest.shape, requests=requests))


class _GangMembers:
    """The candidates that belong to gangs, as columns, since a gang's minimum can keep them from being victims."""

    def __init__(self) -> None:
        self.pods: list[Pod] = []
        self.columns = np.zeros((0, 5), np.int64)
        """By pod: its row, its rank, its gang's highest rank, its gang's size, and 1 if the gang has a surplus."""

    def read(self, session: Session, search: Search) -> Generator[None, None, None]:
        candidates, columns = search.candidates, []
        for members in [list(members.values()) for members in placed_members(session).values()]:
            if gang := search.selection.gang_of(members[0]):
                ranks = [candidates.rank(pod) for pod in gang.placed]
                facts = max(ranks), len(ranks), int(len(ranks) > gang.group.min_member)
                self.pods += members
                columns += [(session.table.rows[pod.node], candidates.rank(pod), *facts) for pod in members]
            if len(columns) % _PODS_PER_STEP < len(members):
                yield
        self.columns = np.array(columns, np.int64).reshape(-1, 5)

    def needed(self, stage: Stage, resource: str, nodes: int) -> Floats:
        """Return by row what the members of a low enough rank use, but that their gangs cannot lose in this stage."""
        rows, rank, gang_rank, _, has_surplus = self.columns.T
        goes_whole = (gang_rank <= stage.tier) & (stage.reach >= Reach.WHOLE_GANGS)
        amounts = np.array([pod.shape.requests.get(resource, 0) for pod in self.pods], np.float64)
        stays = (rank <= stage.tier) & ~goes_whole & (has_surplus == 0)
        return np.bincount(rows, amounts * stays, nodes).astype(np.float64)

    def largest_gang(self, stage: Stage, nodes: int) -> Counts:
        """Return by row the size of the largest gang that would go whole."""
        rows, _, gang_rank, size, _ = self.columns.T
        largest = np.zeros(nodes, np.int64)
        np.maximum.at(largest, rows, size * (gang_rank <= stage.tier))
        return largest


class _EvictingSpace(VacatedSpace):
    """The room once victims are gone. `base` stays as it is, and `session` shows the plan so far."""

    def __init__(self, base: Session, search: Search, gangs: _GangMembers, stages: list[Stage], allowed: Mask) -> None:
        session = base.fork()
        session.memo = base.memo.get(_EvictingSpace, Memo)  # the victim policy keeps reading the views of `base`
        super().__init__(session)
        self._base, self._search, self._gangs, self._stages, self._allowed = base, search, gangs, stages, allowed
        drivers = filter(None, map(base.snapshot.pod, driver_keys(base)))
        self._has_driver = base.table.named(driver.node for driver in drivers)
        self._room: dict[str, list[Counts]] = {}
        self._journal: list[tuple[int, list[Unit] | int, Pod, list[Pod]]] = []
        """For each member: the session's mark and the selection before it, the member, and its victims."""
        self._taken: dict[str, Counts] = defaultdict(lambda: np.zeros(len(base.table), np.int64))
        self._freed: dict[str, Counts] = defaultdict(lambda: np.zeros(len(base.table), np.int64))

    def _room_by_stage(self, resource: str) -> list[Counts]:
        if resource not in self._room:
            candidates, nodes = self._search.candidates, len(self._base.table)
            now = room(self._base, resource).free + candidates.leaving(resource).astype(np.int64)
            evictable = (
                candidates.evictable_total(stage.tier, resource) - self._gangs.needed(stage, resource, nodes)
                for stage in self._stages[1:]
            )
            self._room[resource] = [now, *(now + amounts.astype(np.int64) for amounts in evictable)]
        return self._room[resource]

    def layers(self, resources: Sequence[str], pods: Sequence[Pod]) -> list[Counts]:
        columns = []
        for resource in resources:
            by_stage, taken = self._room_by_stage(resource), self._taken[resource]
            freed = by_stage[0] + self._freed[resource]
            columns.append([np.maximum(amounts, freed) - taken for amounts in by_stage])
        return [np.column_stack(layer) for layer in zip(*columns, strict=True)]

    def eligible(self, pod: Pod) -> Mask:
        return super().eligible(pod) & self._allowed

    def costs(self, pod: Pod, count: int, among: Mask) -> Floats:
        """Return about how many victims each node needs for each member that it gains."""
        stage, resources = self._stages[-1], list(pod.shape.requests)
        size, layers = np.array(list(pod.shape.requests.values())), self.layers(resources, [pod])
        without_victims = slots(layers[0], size)
        gained = np.clip(slots(layers[-1], size) - without_victims, 1, count)
        short = (without_victims + gained)[:, None] * size.astype(np.float64) - layers[0]
        largest = np.column_stack([self._search.candidates.largest(stage.tier, resource) for resource in resources])
        costs: Floats = np.ceil(short / largest).max(axis=1) / gained
        if stage.reach >= Reach.WHOLE_GANGS:
            costs = np.maximum(costs, self._gangs.largest_gang(stage, len(among)) / count)
        costs[self._has_driver] += costs.max(initial=0) + 1
        return costs

    def choices(self, pod: Pod, within: Mask) -> Iterator[int]:
        requests = pod.shape.requests
        size = np.array(list(requests.values()))
        fitting = [slots(layer, size) > 0 for layer in self.layers(list(requests), [pod])]
        return iter(sorted(super().choices(pod, within), key=lambda row: -sum(int(fits[row]) for fits in fitting)))

    def admit(self, pods: Sequence[Pod]) -> Refusal | None:
        refusal = quota_refusal(self._base, pods, victims=())
        return None if refusal is None or refusal.resolvable_by_preemption else refusal

    def put(self, pod: Pod, row: int) -> Pod | None:
        session, selection = self.session, self._search.selection
        mark, before = session.mark(), len(selection.units)
        all_before = list(selection.units) if self._stages[-1].reach >= Reach.WHOLE_GANGS else before
        for other in session.states[row].pods.values():
            if other.frees_room:
                session.remove(other)
        victims = self._evict_for(pod, row)
        placed = super().put(pod, row)
        if placed is None:
            self._restore(mark, all_before)
            return None
        self._journal.append((mark, all_before, placed, victims))
        self._count(placed, victims, 1)
        self.windfalls += sum(1 for victim in victims if victim.node != placed.node)
        return placed

    def _evict_for(self, pod: Pod, row: int) -> list[Pod]:
        """Take victims off the node until the pod fits or none is left. Returns them."""
        session, search, fit = self.session, self._search, fit_for(self.session, pod)
        victims: list[Pod] = []
        refusal = fit.check(row)
        if not (refusal and refusal.resolvable_by_preemption and pod.shape.may_preempt):
            return victims
        node, tier = session.table.names[row], self._stages[-1].tier
        for unit in search.units(self._base.states[row].pods.values()):
            state, requests = session.states[row], pod.shape.requests
            lacking = {resource for resource, amount in requests.items() if state.free(resource) < amount}
            if isinstance(refusal, NotAdmitted):
                search.selection.short = {*search.selection.short, *(name for name, _ in refusal.rejected.asked)}
            search.selection.short = {*search.selection.short, *lacking}
            new = [victim for victim in unit if victim.uid not in search.selection.pods]
            helps = any(
                victim.node == node and (not lacking or lacking & victim.shape.requests.keys()) for victim in new
            )
            if helps and search.candidates.rank(unit[-1]) <= tier and search.add(unit):
                for victim in new:
                    session.remove(victim)
                victims += new
                if (refusal := fit.check(row)) is None or not refusal.resolvable_by_preemption:
                    break
        return victims

    def _count(self, member: Pod, victims: list[Pod], times: int) -> None:
        rows = self.session.table.rows
        for totals, pod in ((self._taken, member), *((self._freed, victim) for victim in victims)):
            for resource, amount in pod.shape.requests.items():
                totals[resource][rows[pod.node]] += times * amount

    def _restore(self, mark: int, units: list[Unit] | int) -> None:
        selection = self._search.selection
        self.session.undo(mark)
        if isinstance(units, int):
            while len(selection.units) > units:
                selection.put_back(len(selection.units) - 1)
        elif len(units) != len(selection.units) or (units and units[-1] is not selection.units[-1]):
            selection.reset(units)  # a whole gang may have replaced members of it that were chosen before

    def mark(self) -> int:
        return len(self._journal)

    def undo(self, mark: int) -> None:
        if len(self._journal) > mark:
            self._restore(*self._journal[mark][:2])
        while len(self._journal) > mark:
            self._count(*self._journal.pop()[2:], -1)


def _stages(search: Search, gangs: _GangMembers, has_guarantees: bool) -> list[Stage]:
    stages = [Stage(-1, Reach.SINGLE_PODS)]
    gang_ranks = set(gangs.columns[:, 2].tolist())
    for tier in search.candidates.tiers:
        stages.append(Stage(tier, Reach.SINGLE_PODS))
        if any(rank <= tier for rank in gang_ranks):
            stages.append(Stage(tier, Reach.WHOLE_GANGS))
    if has_guarantees and stages[-1].reach is Reach.WHOLE_GANGS:
        stages.append(Stage(stages[-1].tier, Reach.BORROWING_GANGS))
    return stages


def victims_for_gang(
    base: Session, gang: Gang, demand: Demand, barred: Container[Pod], avoided: Collection[str], nodes_explained: int
) -> Generator[None, None, GangVictims | Refusal]:
    """Find nodes and victims for the demand. `base` has none of the gang's held room, and is not changed."""
    index, whole = (yield from victim_index_of(base)), demand.flattened()
    quorum, fewest = Quorum(gang.group, whole.count, whole.tasks), []
    for pod in filter(quorum.wants, sorted(whole.pods, key=lambda pod: sorted(pod.shape.requests.items()))):
        quorum.add([pod])
        fewest.append(pod)
    search, gangs = Search(base, victim_policy_for(base, as_one_pod(fewest)), index, barred), _GangMembers()
    yield from gangs.read(base, search)
    refusal = search.hopeless()
    stages = _stages(search, gangs, base.queues is not None)[: 1 if refusal else None]
    for position, stage in enumerate(stages):
        search.selection.reach = stage.reach
        search.selection.restart(search.full)
        # The stages of lower ranks are the layers: a class uses up their room before it takes dearer victims.
        layers = [earlier for earlier in stages[:position] if earlier.reach <= stage.reach]
        space = _EvictingSpace(base, search, gangs, [*layers, stage], ~base.table.named(avoided))
        steps = SEARCH_STEPS if stage is stages[-1] else SHORT_SEARCH_STEPS
        members = yield from GangSearch(space, gang.group, demand, steps).run()
        if members is not None:
            finished = yield from _finish(base, space.session, index, barred, search, members, nodes_explained)
            if isinstance(finished, GangVictims):
                return finished
            refusal = refusal or finished
        yield
    if refusal and not isinstance(refusal, NoVictims):
        return refusal
    return NoVictims(tuple(search.spared((), (), nodes_explained)))


def _finish(
    base: Session,
    planned: Session,
    index: VictimIndex,
    barred: Container[Pod],
    draft: Search,
    members: list[Pod],
    nodes_explained: int,
) -> Generator[None, None, GangVictims | Refusal]:
    """Add the victims that queues' maximums need, and put back whoever can be spared."""
    policy = victim_policy_for(base, as_one_pod(members))
    search = Search(base, policy, index, barred)
    selection = search.selection
    selection.reach = draft.selection.reach
    selection.restart({*draft.selection.short, *search.full})
    selection.reset(sorted(draft.selection.units, key=lambda unit: (search.candidates.rank(unit[-1]), len(unit))))
    if not (yield from search.make_headroom()):
        return NoVictims()
    if refusal := policy.unentitled(selection.change):
        return refusal
    on_node: dict[str, list[Pod]] = defaultdict(list)
    for member in members:
        on_node[member.node].append(member)
    for victim in selection.pods.values():
        planned.remove(victim)
    all_units = list(selection.units)
    for position in reversed(range(len(all_units))):
        unit, mark = all_units[position], planned.mark()
        if _fit_beside(planned, unit, on_node):
            selection.put_back(position)
            if policy.excess(selection.change) or policy.unentitled(selection.change):
                selection.add_again(position, unit)
                planned.undo(mark)
        yield
    rows, units = [base.table.rows[node] for node in on_node], list(selection.units)
    spared = search.spared(rows, units, nodes_explained) if nodes_explained else []
    return GangVictims(members, units, all_units, spared)


def _fit_beside(planned: Session, unit: Unit, members: dict[str, list[Pod]]) -> bool:
    """Put the victims back in the session if the members on their nodes still fit then."""
    mark, nodes = planned.mark(), {victim.node for victim in unit} & members.keys()
    for victim in unit:
        planned.add(victim)
    for node in nodes:
        row = planned.table.rows[node]
        for member in members[node]:
            state = planned.states[row]
            fits = all(state.free(resource) >= 0 for resource in member.shape.requests)
            if fits:
                with planned.trial():
                    planned.remove(member)
                    fits = fit_for(planned, replace(member, node="", binding=False)).check(row) is None
            if not fits:
                planned.undo(mark)
                return False
    return True
