"""`hot-nodes`: take measured load off nodes that stay above a threshold, onto nodes that stay below it."""

from collections.abc import Generator
from itertools import takewhile
from operator import itemgetter

from berthd.decide.filters.base import TOP_SCORE, Scores
from berthd.decide.filters.emptied import emptied_points
from berthd.decide.moves.protection import keeps_node_in_use
from berthd.decide.moves.simulation import MoveSimulation, why_out_of_reach
from berthd.decide.moves.strategies.base import Strategy
from berthd.decide.moves.utilization import watched_lines
from berthd.decide.moves.values import Blame, Goal, MoveRefusal, Stay
from berthd.decide.usage import MEASURED, Amounts
from berthd.model.batch.colocation_node import is_batch_pod
from berthd.model.job_roles import driver_uids
from berthd.model.pod import Pod
from berthd.state.recent_use import unbroken_run, with_report

_LEAST_RELIEF = 0.01
"""A move must take this share of the node off it, or else end the excess."""


def _peak(simulation: MoveSimulation, row: int) -> tuple[float, int]:
    """Return the node's highest share in use, and the position of that resource in `MEASURED`."""
    measured_use = simulation.measured_use
    return max(
        (float(measured_use.used[line, row] / measured_use.allocatable[line, row]), line)
        for line in watched_lines(simulation.policy)
    )


def _high_in_a_row(simulation: MoveSimulation, row: int) -> int:
    """Count the node's newest reports that are above the threshold. Files hold only one report for each node."""
    state, allocatable = simulation.session.states[row], simulation.measured_use.allocatable[:, row]
    lines, level = watched_lines(simulation.policy), simulation.policy.level
    recent_use = state.recent_use or with_report(b"", state.usage)
    reports = unbroken_run(recent_use, simulation.session.policy.load_aware.max_report_age)
    return len(list(takewhile(lambda used: any(used[line] / allocatable[line] > level for line in lines), reports)))


def _next_to_move(
    simulation: MoveSimulation, row: int, uses: list[tuple[Pod, Amounts]], drivers: set[str]
) -> Pod | None:
    """Choose the least pod that ends the excess, or else the largest.

    A service moves only for an excess that would remain without any batch pod, and a job's driver only after its other
    pods.
    """
    measured_use, level = simulation.measured_use, simulation.policy.level
    whole, all_use = measured_use.allocatable[:, row], measured_use.used[:, row]
    for of_batch, used in ((False, all_use - measured_use.batch_used[:, row]), (True, all_use)):
        share, line = max((used[line] / whole[line], line) for line in watched_lines(simulation.policy))
        excess = (share - level) * whole[line]
        ranked = [
            ((pod.uid in drivers, use[line] < excess, abs(use[line] - excess), pod.shape.priority, pod.key), pod)
            for pod, use in uses
            if is_batch_pod(pod) == of_batch and use[line] >= min(excess, whole[line] * _LEAST_RELIEF)
        ]
        if share > level and ranked:
            return min(ranked, key=itemgetter(0))[1]
    return None


class HotNodes(Strategy):
    gain = "cool {}"

    def detect(self, simulation: MoveSimulation) -> Generator[None, None, list[int]]:
        hot = []
        for row, state in enumerate(simulation.session.states):
            if why := why_out_of_reach(simulation.session, simulation.policy, state.node) or self._why_not_hot(
                simulation, row
            ):
                if state.pods:
                    self.stays[state.node.name] = Stay(why)
            else:
                hot.append((-_peak(simulation, row)[0], row))
            yield
        return [row for _, row in sorted(hot)]

    def _why_not_hot(self, simulation: MoveSimulation, row: int) -> str:
        policy, state = simulation.policy, simulation.session.states[row]
        if not simulation.measured_use.reporting[row]:
            return "it has no recent usage report"
        share, line = _peak(simulation, row)
        if share <= policy.level:
            measured = f"its {MEASURED[line]} use is {share:.0%}"
            left = " without the pods that have left" if _high_in_a_row(simulation, row) else ""
            return f"{measured}{left}, not above the threshold of {policy.level:.0%}"
        high = policy.reports if state.recent_use is None else _high_in_a_row(simulation, row)
        if high < policy.reports:
            return f"its {MEASURED[line]} use is {share:.0%}, but only for {high} of {policy.reports} reports"
        return ""

    def attempt(self, simulation: MoveSimulation, found: int) -> Generator[None, None, tuple[str, Goal | Stay]]:
        row, measured_use, lines = found, simulation.measured_use, watched_lines(simulation.policy)
        state, mark, (before, first_line) = simulation.session.states[row], simulation.mark(), _peak(simulation, row)
        name, emptied = state.node.name, emptied_points(simulation.session)
        uses = {
            pod.uid: use
            for pod in state.pods.values()
            if keeps_node_in_use(pod) and (use := measured_use.measured(pod))
        }
        refused: dict[str, MoveRefusal] = {}
        drivers = driver_uids(state.pods.values())

        def merit(pod: Pod) -> Scores:
            idle: Scores = (1 - measured_use.shares_with(pod)[lines].max(axis=0)) * TOP_SCORE
            return idle if emptied is None else idle + emptied

        while (peak := _peak(simulation, row))[0] > simulation.policy.level:
            pod = _next_to_move(simulation, row, [(state.pods[uid], use) for uid, use in uses.items()], drivers)
            if pod is None:
                break
            del uses[pod.uid]
            if refusal := simulation.move_to_best(pod, merit):
                refused[pod.key] = refusal
            yield
        subject = f"{MEASURED[first_line]} use of {name}"
        waits = peak[0] > simulation.policy.level and any(why.blame is Blame.BUDGET for why in refused.values())
        if not (moves := simulation.made_since(mark)):
            services = measured_use.used[first_line, row] - measured_use.batch_used[first_line, row]
            if services <= simulation.policy.level * measured_use.allocatable[first_line, row]:
                because = "no service moves while batch pods make the excess, and none of those can move"
            else:
                because = "no pod with a measured share of that can move"
            return name, Stay(f"the {subject} is {before:.0%}, but {because}", refused)
        simulation.receivers[row] = False
        after = measured_use.used[first_line, row] / measured_use.allocatable[first_line, row]
        rest = "the next run goes on when budgets allow" if waits else "no other pod can move"
        self.stays[name] = Stay("the planned moves are enough" if peak[0] <= simulation.policy.level else rest, refused)
        basis = ", going by one report" if state.recent_use is None else ""
        return name, Goal(name, f"lowers the {subject} from {before:.0%} to {after:.0%}{basis}", moves)

    @staticmethod
    def still_gains(simulation: MoveSimulation, goal: Goal, begun: bool) -> MoveRefusal | None:
        row, measured_use = simulation.session.table.rows[goal.node], simulation.measured_use
        if not measured_use.reporting[row]:
            return MoveRefusal("measured-use", Blame.SOURCE, f"{goal.node} has no recent usage report")
        for line in watched_lines(simulation.policy):
            moved = sum((measured_use.measured(move.pod) or (0, 0))[line] for move in goal.moves)
            if (measured_use.used[line, row] + moved) / measured_use.allocatable[line, row] > simulation.policy.level:
                return None
        return MoveRefusal("measured-use", Blame.SOURCE, f"{goal.node} has cooled down")
