"""One run of one policy: detect, plan, and check again, each on its own overlay of the same snapshot."""

from collections.abc import Generator

from berthd.decide.filters.room import room
from berthd.decide.moves.checkers import fullness
from berthd.decide.moves.pacing import rewind
from berthd.decide.moves.simulation import MoveSimulation, why_out_of_reach
from berthd.decide.moves.strategies.base import Strategy
from berthd.decide.moves.strategies.defrag import Defragmenting
from berthd.decide.moves.strategies.hot_nodes import HotNodes
from berthd.decide.moves.strategies.packing import Packing
from berthd.decide.moves.values import Blame, Goal, MovePlan, MoveRefusal, PlanInputs, Stay
from berthd.model.formats.quantity import CPU, MEMORY, POD_COUNT
from berthd.model.policy.rescheduling import MovePolicy
from berthd.state.session import Session

STRATEGIES: dict[str, type[Strategy]] = {"bin-packing": Packing, "hot-nodes": HotNodes, "numa-defrag": Defragmenting}


def _whole_stage(session: Session, policy: MovePolicy, inputs: PlanInputs) -> Generator[None, None, MoveSimulation]:
    yield
    simulation = MoveSimulation(session, policy, inputs)
    yield from simulation.read_use(range(len(session.table)))
    # A column that has to catch up with thousands of nodes should do so in a step of its own.
    for resource in (CPU, MEMORY, POD_COUNT):
        yield
        room(simulation.session, resource)
    yield
    fullness(simulation.session, policy)
    yield
    return simulation


def plan(session: Session, policy: MovePolicy, inputs: PlanInputs) -> Generator[None, None, tuple[MovePlan, Session]]:
    """The plan, and an overlay that shows it done. The given session is not changed.

    The goals that budgets allow at once come first. After them come those that need a budget to get a disruption back.
    """
    strategy = STRATEGIES[policy.strategy]()
    found = yield from strategy.detect((yield from _whole_stage(session, policy, inputs)))
    if not found:
        return MovePlan((), strategy.stays), session

    simulation = yield from _whole_stage(session, policy, inputs)
    strategy.prepare(simulation)
    goals: list[Goal] = []
    for simulation.budgets.patient in (False, True):
        held_back = []
        for each in found:
            node, result = yield from strategy.attempt(simulation, each)
            if isinstance(result, Goal):
                goals.append(result)
                continue
            if node:
                strategy.stays[node] = result
            if any(objection.blame is Blame.BUDGET for objection in result.pods.values()):
                held_back.append(each)
            yield
        found = held_back

    yield from rewind(simulation.session, session)
    simulation = yield from _whole_stage(session, policy, inputs)
    simulation.budgets.patient = True
    proved = []
    for goal in goals:
        mark = simulation.mark()
        if objection := (yield from replay(simulation, goal, begun=False)):
            strategy.stays[goal.node] = Stay(f"its moves failed the second check ({objection})")
        else:
            proved.append(Goal(goal.node, goal.gain, simulation.made_since(mark), goal.makes_room_for))
    return MovePlan(tuple(proved), strategy.stays), simulation.session


def replay(simulation: MoveSimulation, goal: Goal, begun: bool) -> Generator[None, None, MoveRefusal | None]:
    """Make all of the goal's moves on the stage, or none and say why."""
    session, mark = simulation.session, simulation.mark()
    state = session.state(goal.node)
    if why := why_out_of_reach(session, simulation.policy, state.node) if state else "it is gone":
        return MoveRefusal("protection", Blame.SOURCE, f"{goal.node}: {why}")
    objection = None
    for move in goal.moves:
        if objection := simulation.move_to(move.pod, move.to):
            objection = MoveRefusal(objection.checker, objection.blame, f"{move.pod.key}: {objection.why}")
            break
        yield
    if objection := objection or STRATEGIES[simulation.policy.strategy].still_gains(simulation, goal, begun):
        simulation.undo(mark)
    return objection
