"""`bin-packing`: empty whole nodes into the others.

A node is emptied entirely or not touched, and no pod goes to an empty node. So each plan lowers the number of nodes in
use, and repeated runs end.
"""

from collections.abc import Generator

import numpy as np

from berthd.decide.filters.base import Scores
from berthd.decide.moves.checkers import LACKS_A_RESOURCE, fullness
from berthd.decide.moves.protection import keeps_node_in_use
from berthd.decide.moves.stage import Stage, why_out_of_reach
from berthd.decide.moves.strategy import Strategy
from berthd.decide.moves.values import Blame, Goal, Objection, Stay
from berthd.model.movement import NM_NODES
from berthd.model.pod import Pod
from berthd.state.node_state import NodeState


def _tenants(state: NodeState) -> list[Pod]:
    return [pod for pod in state.pods.values() if keeps_node_in_use(pod)]


def _hardest_first(state: NodeState, pod: Pod) -> tuple[bool, float, str]:
    """The largest first, so that a node that cannot be emptied is soon given up; but a pod after its companions."""
    follows = any(not (term.repels or term.weight) for term in pod.shape.pod_terms)
    allocatable = state.node.allocatable
    size = sum(amount / (allocatable.get(resource) or 1) for resource, amount in pod.shape.requests.items())
    return follows, -size, pod.key


class Packing(Strategy):
    def detect(self, stage: Stage) -> Generator[None, None, list[int]]:
        session, policy = stage.session, stage.policy
        full, managed = fullness(session, policy), session.snapshot.objects(NM_NODES)
        self._in_use = np.zeros(len(full), np.bool_)
        found: list[int] = []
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
            elif full[row] == LACKS_A_RESOURCE:
                lacking = (each for each in policy.resources if not state.node.allocatable.get(each))
                self.stays[name] = Stay(f"it has no {next(lacking)}")
            elif full[row] > policy.level:
                self.stays[name] = Stay(f"it is {full[row]:.0%} full, above the threshold of {policy.level:.0%}")
            elif (other := managed.get(name)) and other.ready:
                self.stays[name] = Stay("another node manager uses the machine too, so emptying would not free it")
            elif stuck := {
                pod.key: objection
                for pod in _tenants(state)
                if (objection := stage.check_pod(pod)) and objection.blame is not Blame.BUDGET
            }:
                self.stays[name] = Stay(f"it cannot be emptied, since {min(stuck)} stays", stuck)
            else:
                found.append(row)
        return self._ordered(stage, found)

    def _ordered(self, stage: Stage, rows: list[int]) -> list[int]:
        """Small nodes before large ones, which hold more for each node kept; among equals, the emptiest first."""
        states, full = stage.session.states, fullness(stage.session, stage.policy)
        size = np.zeros(len(rows))
        for resource, weight in stage.policy.resources.items():
            amounts = np.array([states[row].node.allocatable[resource] for row in rows], np.float64)
            size += weight * amounts / amounts.max(initial=1.0)
        # Nodes of one type differ a little in what they report, which must not outweigh how full they are.
        size_class = np.round(np.log2(size) * 4)
        pod_counts = [len(states[row].pods) for row in rows]
        order = [rows[place] for place in np.lexsort((pod_counts, full[rows], size_class))]
        self._merit_while_candidate = np.zeros(len(full))
        self._merit_while_candidate[order] = np.linspace(0, 40, len(order))
        self._is_candidate = np.zeros(len(full), np.bool_)
        self._is_candidate[order] = True
        self._received: set[str] = set()
        return order

    def prepare(self, stage: Stage) -> None:
        stage.receivers &= self._in_use

    def attempt(self, stage: Stage, found: int) -> Generator[None, None, tuple[str, Goal | Stay]]:
        row = found
        state, mark = stage.session.states[row], stage.mark()
        name, full = state.node.name, fullness(stage.session, stage.policy)[row]
        if name in self._received:
            return name, Stay("it takes pods from the nodes that are emptied")
        was_candidate = self._is_candidate.copy()

        def merit(pod: Pod) -> Scores:
            """The fullest of the nodes that stay; failing those, the candidate that would have been emptied last."""
            staying = fullness(stage.session, stage.policy) * 25 + 50
            return np.where(self._is_candidate, self._merit_while_candidate, staying)

        for pod in sorted(_tenants(state), key=lambda pod: _hardest_first(state, pod)):
            if objection := stage.move_to_best(pod, merit):
                stage.undo(mark)
                self._is_candidate = was_candidate
                self._is_candidate[row] = objection.blame is Blame.BUDGET and not stage.budgets.patient
                return name, Stay(f"it cannot be emptied, since {pod.key} stays", {pod.key: objection})
            self._is_candidate[stage.session.table.rows[stage.made_since(stage.mark() - 1)[0].to]] = False
            yield
        moves = stage.made_since(mark)
        self._received.update(move.to for move in moves)
        stage.receivers[row] = False
        return name, Goal(name, f"empties {name}, which is {full:.0%} full", moves)

    @staticmethod
    def still_gains(stage: Stage, goal: Goal, begun: bool) -> Objection | None:
        state = stage.session.states[stage.session.table.rows[goal.node]]
        if left := _tenants(state):
            return Objection("bin-packing", Blame.SOURCE, f"{left[0].key} would be left on {goal.node}")
        return None
