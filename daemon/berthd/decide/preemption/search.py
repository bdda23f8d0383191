"""Searches for the node and the victims that make room for one preemptor.

A *candidate* is a pod that the preemptor may evict. A *unit* is one candidate, or a whole gang. Candidates are sorted
into *tiers*, such as priorities, and a node is better if it needs only lower tiers, then no job's driver, and then
fewer victims. Within a tier, a whole gang is taken only if no node does without.

The invariant: with the chosen victims gone the preemptor passes the one fit check, and with any unit put back it
would not, or would exceed a queue's maximum or guarantee.

Sums by node rule out most nodes and rank the rest. The exact search then runs on the best ones until no other can be
better. On a node, victims are first chosen by arithmetic, and the fit check confirms them. Where it refuses, as for a
NUMA zone or a host port, all candidates are removed and then put back, last first, for as long as the pod still fits.

For example, a node is short of 3 CPUs, and its candidates use 1 and 3, in that order. Arithmetic takes both, since
the first is not enough. Putting back then spares the first, and the one victim is the pod of 3 CPUs.
"""

from collections import deque
from collections.abc import Collection, Container, Generator, Iterable, Sequence
from itertools import chain
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from berthd.decide.eviction.protections import Spared
from berthd.decide.eviction.victim_index import VictimIndex
from berthd.decide.filters.nodes import node_filters
from berthd.decide.fit import fit_for
from berthd.decide.gangs.members import placed_members
from berthd.decide.numa.refusals import NotAdmitted
from berthd.decide.preemption.candidates import Candidates
from berthd.decide.preemption.selection import Reach, Selection, Unit
from berthd.decide.preemption.verdicts import NoVictims
from berthd.decide.preemption.victim_policy import VictimPolicy
from berthd.decide.queues.quota import shortfall
from berthd.decide.refusal import Refusal
from berthd.model.formats.quantity import added
from berthd.model.groups import GroupName
from berthd.model.pod import Pod
from berthd.model.replies.plans import SparedPod
from berthd.state.node_state import next_stamp
from berthd.state.session import Session
from berthd.state.table import Mask

_NODES_COMPARED = 12
"""Once this many nodes would do, the best of them is taken."""
_NODES_COMPARED_FOR_TIES = 4
_NODES_COMPARED_FOR_DRIVERS = 100
_CHOSEN_NODES_EXPLAINED = 64
_HEADROOM_TRIES = 24
_SETS_TRIED_PER_NODE = 12


class Choice(Struct, frozen=True):
    row: int
    units: tuple[Unit, ...]
    cost: tuple[int, int, int, int]
    """Of the victims that the node itself needs: the highest rank, the drivers, all victims, and their ranks' sum."""


def refusal_without(session: Session, preemptor: Pod, row: int, victims: Iterable[Pod]) -> Refusal | None:
    """Run the fit check on one node, with the victims gone, and the pods that are leaving it too."""
    state = session.states[row]
    pods, requested = dict(state.pods), state.requested
    with session.trial():
        for pod in chain(victims, (other for other in state.pods.values() if other.frees_room)):
            if pod.node != state.node.name:
                session.remove(pod)
            elif pods.pop(pod.uid, None):
                requested = added(requested, pod.shape.requests, -1)
        session.put(row, replace(state, pods=pods, requested=requested, stamp=next_stamp()))
        return fit_for(session, preemptor).check(row)


class Search:
    def __init__(self, session: Session, policy: VictimPolicy, index: VictimIndex, barred: Container[Pod]) -> None:
        self._session, self._policy, self._preemptor = session, policy, policy.preemptor
        self.candidates, self.selection = (
            Candidates(session, policy, index, barred),
            Selection(session, policy),
        )
        self.full = {resource for _, resource, _ in policy.excess(policy.no_change())}
        self._objections: dict[str, Spared] = {}
        self._unentitled: Refusal | None = None
        self._suitable = session.table.everywhere()
        for node_filter in node_filters(session, policy.preemptor):
            self._suitable &= node_filter.mask()
        self._visited: list[int] = []
        self._gang_units: dict[GroupName, Unit] = {}
        self._lowest_gang_rank = inf
        """Of the gangs that the search has met."""
        self._headroom_failures = 0

    def hopeless(self) -> Refusal | None:
        """Return why no choice of victims can help, if that is plain without a search."""
        policy = self._policy
        if refusal := policy.unentitled(policy.no_change()):
            # Victims under the guarantee that the preemptor shares with them could still change that.
            guarantor = policy.leaf.guarantor if policy.leaf else None
            if guarantor is None or not self.candidates.any_below(guarantor):
                return refusal
        return None if self.candidates.tiers else policy.why_no_candidates()

    def run(self, within: Mask | None) -> Generator[None, None, Choice | Refusal]:
        if within is not None:
            self._suitable &= within
        if refusal := self.hopeless():
            return refusal
        best = yield from self._best(self._suitable)
        if self._lowest_gang_rank < (best.cost[0] if best else inf):
            self.selection.reach = Reach.WHOLE_GANGS
            with_gangs = yield from self._best(self._suitable)
            best = with_gangs if best is None or (with_gangs and with_gangs.cost[0] < best.cost[0]) else best
        if best is None and self._session.queues and (has_gang := self._nodes_with_gangs()).any():
            self.selection.reach, self.candidates.heeds_guarantees = Reach.BORROWING_GANGS, False
            best = yield from self._best(self._suitable if self.full else self._suitable & has_gang)
        return best or self._unentitled or NoVictims()

    def _nodes_with_gangs(self) -> Mask:
        session = self._session
        if Search not in session.scratch:
            gangs = (list(members.values()) for members in list(placed_members(session).values()))
            nodes = (pod.node for members in gangs if self.selection.gang_of(members[0]) for pod in members)
            session.scratch[Search] = session.table.named(nodes)
        mask: Mask = session.scratch[Search]
        return mask

    def _best(self, among: Mask) -> Generator[None, None, Choice | None]:
        tiers, untried = self.candidates.tiers, among.copy()
        best: Choice | None = None
        found = self._headroom_failures = 0
        # Victims may have left its nominated node already, so that one wins a tie.
        row = self._session.table.rows.get(self._preemptor.nominated_node)
        if row is not None and untried[row]:
            untried[row] = False
            self._visited.append(row)
            best = yield from self._on_node(row)
        for tier in tiers:
            for row, fewest in self.candidates.nodes(tier, untried):
                if best and best.cost[:3] <= (tier, 0, fewest) and (fewest <= 1 or found >= _NODES_COMPARED_FOR_TIES):
                    return best
                untried[row] = False
                self._visited.append(row)
                if choice := (yield from self._on_node(row)):
                    best, found = choice if best is None or choice.cost < best.cost else best, found + 1
                    if (
                        found >= (_NODES_COMPARED_FOR_DRIVERS if best.cost[1] else _NODES_COMPARED)
                        or not choice.cost[2]
                    ):
                        return best
                elif self._headroom_failures >= _HEADROOM_TRIES:
                    return best  # the node hardly matters to a maximum, and each try reads the whole cluster
                yield
            if best and best.cost[0] <= tier:
                break
            if tier == tiers[0] and not self.candidates.promising(tiers[-1], untried).any():
                break
            yield
        return best

    def units(self, pods: Iterable[Pod]) -> list[Unit]:
        """Return the candidates one by one, and their gangs after the single pods of the same rank."""
        singles = self.candidates.in_order([pod for pod in pods if not self.candidates.why_protected(pod)])
        units: list[Unit] = [(pod,) for pod in singles]
        gangs = self._whole_gangs(singles)
        return sorted(units + gangs, key=lambda unit: self.candidates.rank(unit[-1])) if gangs else units

    def _whole_gangs(self, pods: list[Pod]) -> list[Unit]:
        gangs = {gang.name: gang for pod in pods if (gang := self.selection.gang_of(pod))}
        if self.selection.reach is Reach.SINGLE_PODS:
            ranks = (self.candidates.rank(pod) for pod in pods if gangs and self.selection.gang_of(pod))
            self._lowest_gang_rank = min([self._lowest_gang_rank, *ranks])
            return []
        for name in gangs.keys() - self._gang_units.keys():
            members = gangs[name].placed
            may_go = len(members) > 1 and not any(map(self.candidates.why_protected, members))
            self._gang_units[name] = tuple(self.candidates.in_order(members)) if may_go else ()
        units = filter(None, (self._gang_units[name] for name in gangs))
        return sorted(units, key=lambda unit: (self.candidates.rank(unit[-1]), len(unit)))

    def add(self, unit: Unit) -> bool:
        if why := self.selection.add(unit):
            self._objections.update((pod.uid, why) for pod in unit if len(unit) == 1 or why is not Spared.GANG)
        return why is None

    def _lacking(self, row: int, short: dict[str, int], victims: Iterable[Pod]) -> dict[str, int]:
        node = self._session.table.names[row]
        for pod in victims:
            if pod.node == node:
                short = {name: amount - pod.shape.requests.get(name, 0) for name, amount in short.items()}
        return {name: amount for name, amount in short.items() if amount > 0}

    def _on_node(self, row: int) -> Generator[None, None, Choice | None]:
        state, selection = self._session.states[row], self.selection
        short, units = shortfall(state, self._preemptor.shape.requests), self.units(state.pods.values())
        selection.restart({*short, *self.full} or self._preemptor.shape.requests)
        lacking, was_crowded_out = short, False
        for unit in units:
            if not lacking:
                break
            if any(pod.node == state.node.name and lacking.keys() & pod.shape.requests for pod in unit):
                if self.add(unit):
                    lacking = self._lacking(row, short, selection.pods.values())
                else:
                    was_crowded_out |= bool(selection.units)
        aligned: Collection[str] = ()
        if not lacking:
            choice = yield from self._completed(row, short, checks_fit=False)
            refusal = refusal_without(self._session, self._preemptor, row, selection.pods.values()) if choice else None
            if refusal is None or not refusal.resolvable_by_preemption:
                return None if refusal else choice
            if isinstance(refusal, NotAdmitted):
                aligned = [resource for resource, _ in refusal.rejected.asked]
        elif not was_crowded_out:
            return None
        selection.restart({*short, *self.full, *aligned} or self._preemptor.shape.requests)
        return (yield from self._by_fit_check(row, short, units))

    def _by_fit_check(self, row: int, short: dict[str, int], units: list[Unit]) -> Generator[None, None, Choice | None]:
        selection = self.selection

        def is_enough(positions: list[int]) -> bool:
            victims = {pod.uid: pod for position in positions for pod in units[position]}.values()
            return not self._lacking(row, short, victims) and not refusal_without(
                self._session, self._preemptor, row, victims
            )

        allowed = []
        for position, unit in enumerate(units):
            if self.add(unit):
                allowed.append(position)
                selection.restart(selection.short)
        pools, seen = deque([allowed]), set[tuple[int, ...]]()
        while pools and len(seen) < _SETS_TRIED_PER_NODE:
            pool = needed = pools.popleft()
            if tuple(pool) in seen:
                continue
            seen.add(tuple(pool))
            if not is_enough(pool):
                continue
            for position in reversed(pool):
                if is_enough(fewer := [other for other in needed if other != position]):
                    needed = fewer
                yield
            selection.restart(selection.short)
            if all(self.add(units[position]) for position in needed):
                return (yield from self._completed(row, short, checks_fit=True))
            # Together they are more than a guarantee, a budget or a gang allows: try without one of them.
            pools += ([other for other in pool if other != position] for position in needed[: len(selection.units) + 1])
        return None

    def _completed(self, row: int, short: dict[str, int], checks_fit: bool) -> Generator[None, None, Choice | None]:
        """Add the victims that maximums need, and put back whoever can be spared."""
        policy, selection = self._policy, self.selection
        for_node = set(selection.pods)
        if not (yield from self.make_headroom()):
            return None
        if refusal := policy.unentitled(selection.change):
            self._unentitled = refusal
            return None
        if checks_fit and refusal_without(self._session, self._preemptor, row, selection.pods.values()):
            return None
        count = None
        while count != len(selection.units):
            count = len(selection.units)
            for position in reversed(range(count)):
                others = (pod for at, unit in enumerate(selection.units) if at != position for pod in unit)
                if self._lacking(row, short, others):
                    continue
                unit = selection.put_back(position)
                if (
                    policy.excess(selection.change)
                    or policy.unentitled(selection.change)
                    or (checks_fit and refusal_without(self._session, self._preemptor, row, selection.pods.values()))
                ):
                    selection.add_again(position, unit)
            yield
        victims = [pod for pod in selection.pods.values() if pod.uid in for_node]
        ranks, drivers = list(map(self.candidates.rank, victims)), list(filter(self.candidates.is_driver, victims))
        return Choice(row, tuple(selection.units), (max(ranks, default=0), len(drivers), len(ranks), sum(ranks)))

    def make_headroom(self) -> Generator[None, None, bool]:
        """Add victims from any node until no queue is over its maximum. Returns whether that succeeded."""
        selection = self.selection
        while excess := self._policy.excess(selection.change):
            queue, resource, _ = excess[0]

            def is_over(limit: tuple[object, str] = (queue, resource)) -> bool:
                return any(over[:2] == limit for over in self._policy.excess(selection.change))

            passed_over = []
            for pod in self.candidates.anywhere(queue, resource):
                if pod.uid not in selection.pods and not self.add((pod,)):
                    passed_over.append(pod)
                elif not is_over():
                    break
                yield
            for unit in self._whole_gangs(passed_over):
                if is_over() and unit not in selection.units:
                    self.add(unit)
            if is_over():
                self._headroom_failures += 1
                return False
        return True

    def spared(self, chosen_rows: Sequence[int], units: Iterable[Unit], nodes: int) -> list[SparedPod]:
        """Say why each other pod stays: on the chosen nodes, and on the next best ones up to that number."""
        session, candidates, selection = self._session, self.candidates, self.selection
        suitable = self._suitable.nonzero()[0][:nodes].tolist() or range(min(nodes, len(session.table)))
        rows = list(dict.fromkeys([*self._visited[:nodes], *suitable]))
        rows = list(dict.fromkeys([*chosen_rows[:_CHOSEN_NODES_EXPLAINED], *rows]))[
            : max(nodes, min(len(chosen_rows), _CHOSEN_NODES_EXPLAINED))
        ]
        victims = {pod.uid for unit in units for pod in unit}
        spared = []
        for row in rows:
            state = session.states[row]
            selection.restart(
                {*shortfall(state, self._preemptor.shape.requests), *self.full} or self._preemptor.shape.requests
            )
            for pod in sorted(state.pods.values(), key=lambda pod: pod.key):
                why = candidates.why_protected(pod) or self._objections.get(pod.uid) or selection.objection((pod,))
                if why is None and row in chosen_rows:
                    why = Spared.OPTED_OUT if candidates.has_opted_out(pod) else Spared.NOT_NEEDED
                if pod.uid not in victims:
                    why = why or (Spared.OTHER_NODE if chosen_rows else Spared.NOT_ENOUGH)
                    spared.append(SparedPod(pod.key, pod.node, why.value))
        return spared
