"""Finds nodes for a gang's members, or proves that there are none, within a budget of work.

The search nests four choices, and backtracks through each:

1. a topology domain for the gang, and one inside it for each subgroup (`domains.py`);
2. which members to place, if the gang needs fewer than it has (`member_classes.py`);
3. how many members of each class go on each node, by arithmetic (`gangs/packing.py`);
4. where the fit check refuses that packing, as for affinity or NUMA, a node for one member after another.

Every member passes the one fit check on its node. The arithmetic allows all that the fit check does, so when it finds
no packing there is none. A small gang first tries the nodes that score best, as lone pods would.
"""

from collections.abc import Generator, Iterator
from hashlib import blake2b

import numpy as np

from berthd.decide.gangs import packing
from berthd.decide.gangs.demand import Demand
from berthd.decide.gangs.packing import Counts, Problem, SearchSteps
from berthd.decide.placement.domains import Levels, domains, levels_for
from berthd.decide.placement.member_classes import MemberClass, MemberClasses, affinity_topology
from berthd.decide.placement.space import Space
from berthd.decide.refusal import Refusal
from berthd.model.groups import PodGroup
from berthd.model.pod import Pod
from berthd.state.table import Mask

Found = Generator[None, None, list[Pod] | None]

SEARCH_STEPS = 100_000
"""About a second of CPU. Each member adds `_STEPS_PER_MEMBER`."""
_STEPS_PER_MEMBER = 100
_STEPS_PER_PUT = 10
_STEPS_PER_PACKING = 40
_MOST_MEMBERS_BY_SCORE = 32
_MOST_MATRIX_CELLS = 2_000_000


def _fingerprint(index: int, row: int) -> int:
    """Return a number for one placement, such that a sum of them identifies a set of placements in any order."""
    return int.from_bytes(blake2b(b"%d/%d" % (index, row), digest_size=12).digest())


class GangSearch:
    """One search. When `run` finds nodes, the space is charged for the members; otherwise it is left as it was."""

    def __init__(self, space: Space, group: PodGroup, demand: Demand, steps: int = SEARCH_STEPS) -> None:
        self._space, self._group, self._demand = space, group, demand
        whole, table = demand.flattened(), space.session.table
        self._budget = SearchSteps(steps + _STEPS_PER_MEMBER * whole.count)
        self.whole = MemberClasses(space, group, whole)
        self.levels = levels_for(space.session, demand.topology & affinity_topology(space.session, whole.pods))
        self.allowed = table.matching(group.node_rule) if group.node_rule else table.all_rows
        self.queue_refusal: Refusal | None = None
        self._is_exhaustive = True

    @property
    def gave_up_after(self) -> int:
        """The steps that a search took that ended with neither nodes nor a proof; otherwise 0."""
        budget = self._budget
        return 0 if self._is_exhaustive and not budget.is_spent else max(1, budget.allowed - budget.left)

    def run(self) -> Found:
        demand = self._demand
        if self.whole.demand.count == len(self.whole.demand.pods):
            self.queue_refusal = self._space.admit(self.whole.demand.pods)
            if self.queue_refusal:
                return None
        for placed in self._placements(demand, self.whole, self.levels, self.allowed):
            if placed is not None:
                return placed
            yield
        return None

    def _placements(
        self, demand: Demand, classes: MemberClasses, levels: Levels, within: Mask
    ) -> Iterator[list[Pod] | None]:
        """Yield a placement in each domain that holds the demand, and undo it on resuming. None is a pause."""
        space = self._space
        for domain in domains(space.session.table, levels, demand.placed, classes.ranking(within), within):
            if self._budget.is_spent:
                return
            mark = space.mark()
            found = yield from (self._subgroups(demand, domain) if demand.subgroups else self._select(classes, domain))
            yield found
            space.undo(mark)

    def _subgroups(self, demand: Demand, within: Mask) -> Found:
        """Give each subgroup a domain, and then place the members that are in none."""
        space, parts = self._space, list(demand.subgroups)
        if demand.count:
            parts.append(Demand(demand.name, demand.pods, demand.count, demand.tasks))
        # Equal subgroups of equal members take the same room wherever they go, so other domains would not help.
        are_equal = len(self.whole.classes) == 1 and len({(part.count, part.topology) for part in parts}) == 1
        backtracks, mark = not are_equal or self.whole.depends_on_order, space.mark()
        options: list[Iterator[list[Pod] | None]] = []
        chosen: list[list[Pod]] = []
        while len(chosen) < len(parts):
            if len(options) == len(chosen):
                part = parts[len(chosen)]
                levels = levels_for(space.session, part.topology)
                options.append(self._placements(part, MemberClasses(space, self._group, part), levels, within))
                self._budget.left -= _STEPS_PER_PACKING
            for found in options[-1]:
                if found is not None:
                    chosen.append(found)
                    break
                yield
            else:
                if not (backtracks and chosen):
                    space.undo(mark)
                    return None
                # Only one packing of a subgroup is tried in each domain, which covers all cases for equal members only.
                self._is_exhaustive &= len(self.whole.classes) == 1
                options.pop()
                chosen.pop()
            yield
        return [pod for pods in chosen for pod in pods]

    def _select(self, classes: MemberClasses, within: Mask) -> Found:
        """Try each choice of members in one domain."""
        fitting = [int(per_node.sum()) for per_node in classes.slots(classes.layers()[-1], within)]
        most = np.minimum(fitting, classes.available).tolist()
        # The class with the least room for each member goes first.
        order = sorted(range(len(most)), key=lambda index: (classes.classes[index].depends_on_order, fitting[index]))
        is_checked = self.whole.demand.count == len(self.whole.demand.pods)
        for counts in classes.selections(most):
            self._budget.left -= _STEPS_PER_PACKING + len(counts)
            wanted = {index: classes.classes[index].pods[: counts[index]] for index in order if counts[index]}
            refusal = None if is_checked else self._space.admit([pod for pods in wanted.values() for pod in pods])
            if refusal:
                self.queue_refusal = refusal
            elif (placed := (yield from self._place(classes, wanted, within))) is not None:
                return placed
            if self._budget.is_spent:
                break
            yield
        return None

    def _place(self, classes: MemberClasses, wanted: dict[int, list[Pod]], within: Mask) -> Found:
        """Place exactly these members, given by class."""
        members = [pod for pods in wanted.values() for pod in pods]
        if (placed := (yield from self._on_held_nodes(members, within))) is not None:
            return placed
        queues = [(classes.classes[index], pods) for index, pods in wanted.items()]
        # Equal members that each rule out a node or a domain of one label fit in any order if they fit at all.
        is_counting = len(wanted) == 1 and not classes.depends_on_order and len(classes.spanning_terms) <= 1
        is_coupled = classes.depends_on_order or bool(classes.spanning_terms)
        has_preferences = any(pods[0].shape.pod_terms or pods[0].shape.spreads for pods in wanted.values())
        is_too_varied = len(classes.classes) * np.count_nonzero(within) > _MOST_MATRIX_CELLS
        is_by_score = self._space.is_free and (has_preferences or len(members) <= _MOST_MEMBERS_BY_SCORE)
        if is_by_score or is_too_varied or (is_counting and is_coupled):
            placed = yield from self._one_by_one(queues, within, backtracks=False)
            if placed is not None or is_counting:
                return placed
        if not is_too_varied:
            placed, is_impossible = yield from self._by_arithmetic(classes, wanted, within, is_coupled)
            if placed is not None or is_impossible or is_counting:
                return placed
        return (yield from self._one_by_one(queues, within, backtracks=True))

    def _put(self, pod: Pod, row: int) -> Pod | None:
        self._budget.left -= _STEPS_PER_PUT
        return self._space.put(pod, row)

    def _on_held_nodes(self, members: list[Pod], within: Mask) -> Found:
        space, placed = self._space, list[Pod]()
        rows, mark = [space.held_rows.get(pod.uid) for pod in members], space.mark()
        for pod, row in zip(members, rows, strict=True):
            if row is None or not within[row] or (charged := self._put(pod, row)) is None:
                space.undo(mark)
                return None
            placed.append(charged)
            yield
        return placed

    def _by_arithmetic(
        self, classes: MemberClasses, wanted: dict[int, list[Pod]], within: Mask, is_coupled: bool
    ) -> Generator[None, None, tuple[list[Pod] | None, bool]]:
        """Pack, confirm, and pack again the members that the fit check refused. Also says if no packing was found."""
        space, mark, placed = self._space, self._space.mark(), list[Pod]()
        waiting = [list(reversed(pods)) for pods in wanted.values()]
        sizes, is_first_round = classes.sizes[list(wanted)], True
        rows = (within & np.logical_or.reduce([classes.classes[index].eligible for index in wanted])).nonzero()[0]
        limits = np.column_stack([classes.classes[index].eligible[rows] * len(wanted[index]) for index in wanted])
        used = np.zeros((len(rows), sizes.shape[1]), np.int64)
        while any(waiting) and not self._budget.is_spent:
            self._budget.left -= _STEPS_PER_PACKING + len(rows) // 32
            commonest = max(waiting, key=len)
            costs = space.costs(commonest[-1], len(commonest), space.session.table.at(rows))[rows]
            order = np.argsort(costs, kind="stable")
            layers = [layer[rows[order]] for layer in classes.layers()]
            for layer in layers:  # the space does not know the resources that stand for exclusive rules
                layer[:, len(classes.resources) :] -= used[order, len(classes.resources) :]
            problem = Problem(sizes, np.array([len(pods) for pods in waiting]), layers[-1], limits[order])
            packed = yield from self._pack(problem, layers)
            if packed is None:
                break
            is_first_round, windfalls = False, space.windfalls
            for column, position in zip(*packed.T.nonzero(), strict=True):
                node = order[position]
                for _ in range(packed[position, column]):
                    if (charged := self._put(waiting[column][-1], int(rows[node]))) is None:
                        limits[node, column] = 0
                        break
                    placed.append(charged)
                    waiting[column].pop()
                    used[node] += sizes[column]
                    yield
                if space.windfalls != windfalls:
                    break
            if is_coupled and space.windfalls == windfalls:
                break
        if any(waiting):
            space.undo(mark)
            return None, is_first_round
        return placed, False

    def _pack(self, problem: Problem, layers: list[Counts]) -> Generator[None, None, Counts | None]:
        packed = packing.fill(problem, layers)
        if packed is not None or np.count_nonzero(problem.counts) == 1:
            return packed
        # Half is kept back, so that one hard domain does not use up the budget of all the others.
        has_others = len(self.levels.widest.domain_names) > 2 or self.levels.preferred
        share = SearchSteps(self._budget.left // 2 if has_others else self._budget.left)
        packed = yield from packing.search(problem, share)
        self._budget.left -= share.allowed - share.left
        self._is_exhaustive &= packed is not None or not share.is_spent
        return packed

    def _one_by_one(self, queues: list[tuple[MemberClass, list[Pod]]], within: Mask, backtracks: bool) -> Found:
        """Place each member on its best node, going back to other nodes if allowed. Dead ends are remembered."""
        space, total = self._space, sum(len(pods) for _, pods in queues)
        start, done = space.mark(), [0] * len(queues)
        path: list[tuple[int, int, Pod, int]] = []
        """For each member placed: its class, the mark before it, the pod, and a hash of the placements up to it."""
        options, dead_ends = [self._next_steps(queues, done, within)], set[int]()
        while len(path) < total and not self._budget.is_spent:
            state = path[-1][3] if path else 0
            if (step := next(options[-1], None)) is None:
                if not (backtracks and path):
                    break
                dead_ends.add(state)
                options.pop()
                index, mark, _, _ = path.pop()
                done[index] -= 1
                space.undo(mark)
            elif (after := state + _fingerprint(*step)) not in dead_ends:
                (index, row), mark = step, space.mark()
                self._budget.left -= _STEPS_PER_PUT
                if charged := self._put(queues[index][1][done[index]], row):
                    path.append((index, mark, charged, after))
                    done[index] += 1
                    options.append(self._next_steps(queues, done, within))
                yield
        if len(path) < total:
            space.undo(start)
            return None
        return [pod for _, _, pod, _ in path]

    def _next_steps(
        self, queues: list[tuple[MemberClass, list[Pod]]], done: list[int], within: Mask
    ) -> Iterator[tuple[int, int]]:
        """Yield the class and node of each way to place one more member."""
        unfinished = [index for index, (_, pods) in enumerate(queues) if done[index] < len(pods)]
        order_matters = any(members.depends_on_order for members, _ in queues)
        for index in unfinished if order_matters else unfinished[:1]:
            members, pods = queues[index]
            has_node = False
            for row in self._space.choices(pods[done[index]], within):
                has_node = True
                yield index, row
            if not has_node and not members.depends_on_order:
                return  # no other member can make room for this one
