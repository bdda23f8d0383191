"""Runs one policy once: it detects, plans and checks again, each in its own simulation on the same snapshot."""

from collections.abc import Generator

from msgspec.structs import replace

from berthd.decide.moves.simulation import MoveSimulation, why_out_of_reach
from berthd.decide.moves.strategies import strategy_of
from berthd.decide.moves.values import Blame, Goal, MovePlan, MoveRefusal, PlanInputs, Stay
from berthd.model.policy.rescheduling import MovePolicy
from berthd.state.session import Session


def _new_simulation(session: Session, policy: MovePolicy, inputs: PlanInputs) -> Generator[None, None, MoveSimulation]:
    yield
    simulation = MoveSimulation(session, policy, inputs, strategy_of(policy).checkers)
    yield from simulation.read_use(range(len(session.table)))
    return simulation


def plan(session: Session, policy: MovePolicy, inputs: PlanInputs) -> Generator[None, None, tuple[MovePlan, Session]]:
    """Return the plan, and an overlay that shows it done. The given session is not changed.

    The goals that budgets allow at once come first. After them come those that need a budget to get a disruption back.
    """
    strategy = strategy_of(policy)()
    found = yield from strategy.detect((yield from _new_simulation(session, policy, inputs)))
    if not found:
        return MovePlan((), strategy.stays), session

    simulation = yield from _new_simulation(session, policy, inputs)
    simulation.receivers &= strategy.allowed_targets()
    goals: list[Goal] = []
    for may_wait_for_budgets in (False, True):
        simulation.budgets.may_wait = may_wait_for_budgets
        held_back = []
        for candidate in found:
            node, result = yield from strategy.attempt(simulation, candidate)
            if isinstance(result, Goal):
                goals.append(result)
                continue
            if node:
                strategy.stays[node] = result
            if any(refusal.blame is Blame.BUDGET for refusal in result.pods.values()):
                held_back.append(candidate)
            yield
        found = held_back

    simulation = yield from _new_simulation(session, policy, inputs)
    simulation.budgets.may_wait = True
    proved = []
    for goal in goals:
        mark = simulation.mark()
        if refusal := (yield from replay(simulation, goal, begun=False)):
            strategy.stays[goal.node] = Stay(f"its moves failed the second check ({refusal})")
        else:
            proved.append(replace(goal, moves=simulation.made_since(mark)))
    return MovePlan(tuple(proved), strategy.stays), simulation.session


def replay(simulation: MoveSimulation, goal: Goal, begun: bool) -> Generator[None, None, MoveRefusal | None]:
    """Make all of the goal's moves in the simulation, or none and say why."""
    session, mark = simulation.session, simulation.mark()
    state = session.state(goal.node)
    if why := why_out_of_reach(session, simulation.policy, state.node) if state else "it is gone":
        return MoveRefusal("protection", Blame.SOURCE, f"{goal.node}: {why}")
    refusal = None
    for move in goal.moves:
        if refusal := simulation.move_to(move.pod, move.to):
            refusal = MoveRefusal(refusal.checker, refusal.blame, f"{move.pod.key}: {refusal.why}")
            break
        yield
    if refusal := refusal or strategy_of(simulation.policy).still_gains(simulation, goal, begun):
        simulation.undo(mark)
    return refusal
