"""One run of one policy: detect, plan, and check again, each on its own overlay of the same snapshot."""

from collections.abc import Generator

from berthd.decide.filters.room import room
from berthd.decide.moves.checkers import fullness
from berthd.decide.moves.cooling import Cooling
from berthd.decide.moves.defrag import Defragmenting
from berthd.decide.moves.pacing import rewind
from berthd.decide.moves.packing import Packing
from berthd.decide.moves.stage import Stage, why_out_of_reach
from berthd.decide.moves.strategy import Strategy
from berthd.decide.moves.values import Blame, Goal, Objection, Plan, Situation, Stay
from berthd.model.policy.rescheduling import MovePolicy
from berthd.model.quantity import CPU, MEMORY, POD_COUNT
from berthd.state.session import Session

STRATEGIES: dict[str, type[Strategy]] = {"bin-packing": Packing, "hot-nodes": Cooling, "numa-defrag": Defragmenting}


def _whole_stage(session: Session, policy: MovePolicy, situation: Situation) -> Generator[None, None, Stage]:
    yield
    stage = Stage(session, policy, situation)
    yield from stage.read_use(range(len(session.table)))
    # A column that has to catch up with thousands of nodes should do so in a step of its own.
    for resource in (CPU, MEMORY, POD_COUNT):
        yield
        room(stage.session, resource)
    yield
    fullness(stage.session, policy)
    yield
    return stage


def plan(session: Session, policy: MovePolicy, situation: Situation) -> Generator[None, None, tuple[Plan, Session]]:
    """The plan, and an overlay that shows it done. The given session is not changed.

    The goals that budgets allow at once come first. After them come those that need a budget to get a disruption back.
    """
    strategy = STRATEGIES[policy.strategy]()
    found = yield from strategy.detect((yield from _whole_stage(session, policy, situation)))
    if not found:
        return Plan((), strategy.stays), session

    stage = yield from _whole_stage(session, policy, situation)
    strategy.prepare(stage)
    goals: list[Goal] = []
    for stage.budgets.patient in (False, True):
        held_back = []
        for each in found:
            node, result = yield from strategy.attempt(stage, each)
            if isinstance(result, Goal):
                goals.append(result)
                continue
            if node:
                strategy.stays[node] = result
            if any(objection.blame is Blame.BUDGET for objection in result.pods.values()):
                held_back.append(each)
            yield
        found = held_back

    yield from rewind(stage.session, session)
    stage = yield from _whole_stage(session, policy, situation)
    stage.budgets.patient = True
    proved = []
    for goal in goals:
        mark = stage.mark()
        if objection := (yield from replay(stage, goal, begun=False)):
            strategy.stays[goal.node] = Stay(f"its moves failed the second check ({objection})")
        else:
            proved.append(Goal(goal.node, goal.gain, stage.made_since(mark), goal.makes_room_for))
    return Plan(tuple(proved), strategy.stays), stage.session


def replay(stage: Stage, goal: Goal, begun: bool) -> Generator[None, None, Objection | None]:
    """Make all of the goal's moves on the stage, or none and say why."""
    session, mark = stage.session, stage.mark()
    state = session.state(goal.node)
    if why := why_out_of_reach(session, stage.policy, state.node) if state else "it is gone":
        return Objection("protection", Blame.SOURCE, f"{goal.node}: {why}")
    objection = None
    for move in goal.moves:
        if objection := stage.move_to(move.pod, move.to):
            objection = Objection(objection.checker, objection.blame, f"{move.pod.key}: {objection.why}")
            break
        yield
    if objection := objection or STRATEGIES[stage.policy.strategy].still_gains(stage, goal, begun):
        stage.undo(mark)
    return objection
