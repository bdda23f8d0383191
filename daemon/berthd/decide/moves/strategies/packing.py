"""`bin-packing`: empty whole nodes into the others, and then free shared GPUs on the nodes that stay.

A node is emptied entirely or not touched, and no pod goes to an empty node. So each plan lowers the number of nodes in
use, and repeated runs end.
"""

from collections import Counter
from collections.abc import Generator, Sequence
from functools import partial
from operator import attrgetter

import numpy as np

from berthd.decide.devices.gpus import gpu_kinds, gpu_sizes, nodes_with_gpus
from berthd.decide.filters.base import TOP_SCORE, Scores
from berthd.decide.moves.checkers import LACKS_A_RESOURCE, Checker, fullness
from berthd.decide.moves.companions import KeepsOutsideCompanions
from berthd.decide.moves.protection import keeps_node_in_use
from berthd.decide.moves.simulation import MoveSimulation, why_out_of_reach
from berthd.decide.moves.strategies.base import Strategy
from berthd.decide.moves.strategies.shared_gpus import free_shared_gpus, underused_gpus, why_gpus_stay_in_use
from berthd.decide.moves.values import Blame, Goal, MoveRefusal, Stay
from berthd.model.movement import NM_NODES
from berthd.model.pod import Pod
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.table import Mask

_CLASSES_PER_DOUBLING = 16
_PRICE_ROUNDS = 24
_FIRST_PRICE_STEP = 3.0
# A pod goes to the fullest of the nodes that stay; failing those, to the candidate that would have been emptied last.
_STAYING_MERIT, _FULLNESS_MERIT = 50.0, 50.0


def _movable_pods(state: NodeState) -> list[Pod]:
    return sorted(filter(keeps_node_in_use, state.pods.values()), key=attrgetter("key"))


def _hardest_first(state: NodeState, pod: Pod) -> tuple[bool, float, str]:
    """Sort the largest pod first, so that a hopeless node is soon given up, but a pod after its companions."""
    follows = any(not (term.repels or term.weight) for term in pod.shape.pod_terms)
    allocatable = state.node.allocatable
    size = sum(amount / (allocatable.get(resource) or 1) for resource, amount in pod.shape.requests.items())
    return follows, -size, pod.key


def _off_gpu_nodes(session: Session, merit: Scores, pod: Pod) -> Scores:
    """Return the merits for this pod. If it needs no GPU, the nodes with GPUs come last among those that stay."""
    if not gpu_kinds(session) or gpu_sizes(session, pod):
        return merit
    return np.where(nodes_with_gpus(session), np.minimum(merit, _STAYING_MERIT - 1 + merit / TOP_SCORE), merit)


def _kept_by(stuck: dict[str, MoveRefusal]) -> Stay:
    first = min(stuck)
    return Stay(f"it cannot be emptied, since {first} stays ({stuck[first]})", stuck)


class FullerTarget(Checker):
    """A pod goes to no node that is emptier than its own would be without it."""

    name = "bin-packing"
    optional = True

    def targets(self, pod: Pod) -> Mask:
        full = fullness(self.session, self.policy)
        mask: Mask = full >= full[self.session.table.rows[pod.node]]
        return mask

    def why_not(self, pod: Pod, row: int) -> str:
        full = fullness(self.session, self.policy)
        source = full[self.session.table.rows[pod.node]]
        return f"it is {full[row]:.0%} full, and the pod's own node would still be {source:.0%}"


class Packing(Strategy):
    """Empties underused nodes into fuller ones, so that an autoscaler can remove them."""

    gain = "empty {}"
    checkers = (FullerTarget, KeepsOutsideCompanions)

    @staticmethod
    def empties_source(goal: Goal) -> bool:
        return not goal.frees_gpus

    def detect(self, simulation: MoveSimulation) -> Generator[None, None, list[int]]:
        session, policy = simulation.session, simulation.policy
        full, managed = fullness(session, policy), session.snapshot.objects(NM_NODES)
        self._in_use = np.zeros(len(full), np.bool_)
        found: list[int] = []
        with_shared_gpus: list[int] = []
        for row, state in enumerate(session.states):
            yield
            name = state.node.name
            if not any(map(keeps_node_in_use, state.pods.values())):
                if state.pods:
                    self.stays[name] = Stay("it is as good as empty: its pods belong to it, or are leaving")
                continue
            self._in_use[row] = full[row] != LACKS_A_RESOURCE
            if why := why_out_of_reach(session, policy, state.node):
                self.stays[name] = Stay(why)
                continue
            if gpu_kinds(session) and self._in_use[row] and underused_gpus(session, row, policy.level):
                with_shared_gpus.append(row)
            if full[row] == LACKS_A_RESOURCE:
                lacking = (resource for resource in policy.weights if not state.node.allocatable.get(resource))
                self.stays[name] = Stay(f"it has no {next(lacking)}")
            elif full[row] > policy.level:
                self.stays[name] = Stay(f"it is {full[row]:.0%} full, above the threshold of {policy.level:.0%}")
            elif (other := managed.get(name)) and other.ready:
                self.stays[name] = Stay("another node manager uses the machine too, so emptying would not free it")
            elif stuck := {
                pod.key: refusal
                for pod in state.pods.values()
                if keeps_node_in_use(pod) and (refusal := simulation.protection.check_pod(pod))
            }:
                self.stays[name] = _kept_by(stuck)
            else:
                found.append(row)
        # A number past the last row stands for the shared GPUs of a node, whose turn comes after all whole nodes.
        with_shared_gpus.sort(key=lambda row: full[row])
        return (yield from self._ordered(simulation, found)) + [len(full) + row for row in with_shared_gpus]

    def _ordered(self, simulation: MoveSimulation, rows: list[int]) -> Generator[None, None, list[int]]:
        """Sort the nodes least worth keeping first; among equals, the emptiest, then the one with the fewest pods."""
        states, full = simulation.session.states, fullness(simulation.session, simulation.policy)
        worth, concerned = np.zeros(len(full)), self._in_use & simulation.receivers
        concerned[rows] = True
        worth[concerned] = yield from worth_of([states[row] for row in concerned.nonzero()[0]])
        # Nodes of one type differ a little in what they report, which must not outweigh how full they are.
        worth_class = np.round(np.log2(worth[rows].clip(1e-12) / worth.max(initial=1e-12)) * _CLASSES_PER_DOUBLING)
        pod_counts = np.array([len(states[row].pods) for row in rows])
        order = [rows[place] for place in np.lexsort((pod_counts, full[rows], worth_class))]
        self._merit = _STAYING_MERIT + full.clip(0, 1) * _FULLNESS_MERIT
        self._merit[order] = np.linspace(0, _STAYING_MERIT - 1, len(order))
        self._received: set[str] = set()
        self._sources: set[str] = set()
        return order

    def allowed_targets(self) -> Mask:
        return self._in_use

    def attempt(self, simulation: MoveSimulation, found: int) -> Generator[None, None, tuple[str, Goal | Stay]]:
        names = simulation.session.table.names
        name = names[row := found % len(names)]
        stay = self.stays.get(name, Stay("it takes pods from other nodes"))
        if name in self._sources or (found != row and name in self._received):
            return name, stay
        result = yield from self._empty(simulation, row) if found == row else free_shared_gpus(simulation, row, stay)
        if isinstance(result, Goal):
            self._sources.add(name)
            self._received.update(move.to for move in result.moves)
        return name, result

    def _empty(self, simulation: MoveSimulation, found: int) -> Generator[None, None, Goal | Stay]:
        session, mark, state = simulation.session, simulation.mark(), simulation.session.states[found]
        name, full, pods = state.node.name, fullness(session, simulation.policy)[found], _movable_pods(state)
        if name in self._received:
            return Stay("it takes pods from the nodes that are emptied")
        stuck, merit = simulation.check_together(pods), self._merit.copy()
        for pod in () if stuck else sorted(pods, key=lambda pod: _hardest_first(state, pod)):
            if refusal := simulation.move_to_best(pod, partial(_off_gpu_nodes, session, merit)):
                stuck = pod, refusal
                break
            self._let_stay(simulation, merit, session.table.rows[simulation.made_since(simulation.mark() - 1)[0].to])
            yield
        if stuck:
            pod, refusal = stuck
            simulation.undo(mark)
            if refusal.blame is not Blame.BUDGET or simulation.budgets.may_wait:
                self._let_stay(simulation, self._merit, found)
            return _kept_by({pod.key: refusal})
        moves, self._merit = simulation.made_since(mark), merit
        simulation.receivers[found] = False
        return Goal(name, f"empties {name}, which is {full:.0%} full", moves)

    @staticmethod
    def _let_stay(simulation: MoveSimulation, merit: Scores, row: int) -> None:
        merit[row] = _STAYING_MERIT + min(fullness(simulation.session, simulation.policy)[row], 1.0) * _FULLNESS_MERIT

    @staticmethod
    def still_gains(simulation: MoveSimulation, goal: Goal, begun: bool) -> MoveRefusal | None:
        if goal.frees_gpus:
            return why_gpus_stay_in_use(simulation.session, goal)
        state = simulation.session.states[simulation.session.table.rows[goal.node]]
        if left := _movable_pods(state):
            return MoveRefusal("bin-packing", Blame.SOURCE, f"{left[0].key} would be left on {goal.node}")
        return None


def worth_of(states: Sequence[NodeState]) -> Generator[None, None, Scores]:
    """Return for each node the share of all the pods' requests that it could hold, with scarce resources dearest.

    Whatever the prices, the worthiest nodes whose worth adds up to 1 are a lower bound on the nodes needed. The prices
    that give the highest bound are sought by raising, round by round, those of the resources that such nodes lack. So
    a GPU node outranks one with more CPUs exactly when GPUs are what runs out.
    """
    demand: Counter[str] = Counter()
    for state in states:
        demand.update(state.requested)
        yield
    lines = []
    for resource, amount in sorted(demand.items()):
        capacities = np.array([state.node.allocatable.get(resource, 0) for state in states], np.float64)
        if capacities.any():
            lines.append(np.minimum(capacities / amount, 1.0))
        yield
    if not lines:
        return np.ones(len(states))
    shares, prices = np.array(lines), np.full(len(lines), 1 / len(lines))
    best: Scores = prices @ shares
    best_bound = 0
    for done in range(_PRICE_ROUNDS):
        worth = prices @ shares
        order = np.argsort(-worth, kind="stable")
        bound = int(np.searchsorted(worth[order].cumsum(), 1 - 1e-9)) + 1
        if bound > best_bound:
            best_bound, best = bound, worth
        lacking = np.maximum(1 - shares[:, order[:bound]].sum(axis=1), -1)
        prices = prices * np.exp(lacking * _FIRST_PRICE_STEP / (1 + done / 4))
        prices /= prices.sum()
        yield
    return best
