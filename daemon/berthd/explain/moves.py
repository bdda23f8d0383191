"""Describes planned moves, for `plan` and the status."""

from collections.abc import Generator, Iterable, Sequence

from msgspec import Struct

from berthd.decide.fit import NoFit
from berthd.decide.moves.batches import batch_numbers
from berthd.decide.moves.planning import plan
from berthd.decide.moves.strategies import strategy_of
from berthd.decide.moves.values import Goal, MovePlan, PlanInputs
from berthd.decide.placement.cycle import Waiting
from berthd.decide.queues.order import urgency
from berthd.model.pod import Pod
from berthd.model.policy.rescheduling import MovePolicy
from berthd.model.replies.plans import Gain, MoveEntry, PlannedMove, PolicyPlan, StayEntry
from berthd.state.session import Session


class MovesPlan(Struct, frozen=True):
    moves: list[MoveEntry]
    """The moves of the goals that PodDisruptionBudgets allow in full right now."""
    policies: list[PolicyPlan]


def situation_of(session: Session, waiting: Iterable[Waiting], pending: Iterable[Pod], plan_id: str = "") -> PlanInputs:
    unfitting = sorted((entry.pod for entry in waiting if isinstance(entry.refusal, NoFit)), key=urgency)
    return PlanInputs(list(pending), unfitting, plan_id=plan_id)


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def describe(session: Session, policy: MovePolicy, made: MovePlan) -> Generator[None, None, PolicyPlan]:
    numbers = yield from batch_numbers(session, policy, made.goals)
    moves: list[PlannedMove] = []
    for goal in made.goals:
        moves += [PlannedMove(m.pod.key, goal.node, m.to, numbers[m.pod.uid], m.waits_for) for m in goal.moves]
        yield
    emptied = {goal.node for goal in made.goals if strategy_of(policy).empties_source(goal)}
    stays = []
    for node, stay in sorted(made.stays.items()):
        if node not in emptied:
            stays.append(StayEntry(node, stay.why, {key: str(refusal) for key, refusal in sorted(stay.pods.items())}))
        yield
    summary = "no moves"
    if moves:
        batches = max(numbers.values())
        nodes = sum(1 for goal in made.goals if not goal.frees_gpus)
        gains = [strategy_of(policy).gain.format(_counted(nodes, "node"))] if nodes else []
        if gpus := sum(len(goal.frees_gpus) for goal in made.goals):
            gains.append(f"free {_counted(gpus, 'shared GPU')}")
        gain = " and ".join(gains)
        summary = f"{_counted(len(moves), 'move')} in {batches} batch{'es' * (batches > 1)} to {gain}"
    return PolicyPlan(policy.name, policy.strategy, summary, [Gain(g.node, g.gain) for g in made.goals], moves, stays)


def plan_moves(session: Session, waiting: list[Waiting]) -> Generator[None, None, MovesPlan]:
    """Run every policy once, each on what the one before leaves. The session shows the placements and preemptions."""
    policies = session.policy.rescheduling.policies
    if not policies:
        return MovesPlan([], [])
    foreign = (pod for pod in session.snapshot.unplaced.values() if not session.policy.schedules(pod))
    situation = situation_of(session, waiting, [*(entry.pod for entry in waiting), *foreign])
    goals: list[Goal] = []
    plans = []
    for policy in policies:
        so_far = PlanInputs(situation.pending, situation.unfitting, tuple(goals))
        made, after = yield from plan(session, policy, so_far)
        plans.append((yield from describe(session, policy, made)))
        goals += made.goals
        session = after
    ready = [goal for goal in goals if not any(move.waits_for for move in goal.moves)]
    return MovesPlan([MoveEntry(move.pod.key, goal.node, move.to) for goal in ready for move in goal.moves], plans)


def why_pod_stays(plans: Sequence[PolicyPlan], pod: Pod) -> list[str]:
    """Return a line for each policy that says where a running pod is to go, or why it stays."""
    lines = []
    for policy_plan in plans:
        move = next((move for move in policy_plan.moves if move.pod == pod.key), None)
        stay = next((stay for stay in policy_plan.stays if stay.node == pod.node), None)
        if move:
            waits = f", once budget {move.waits_for} allows" if move.waits_for else ""
            lines.append(f"{policy_plan.policy}: moves to {move.to} in batch {move.batch}{waits}")
        elif stay:
            lines.append(f"{policy_plan.policy}: stays ({stay.pods.get(pod.key) or f'node {pod.node}: {stay.why}'})")
        elif any(gain.node == pod.node for gain in policy_plan.gains):
            lines.append(f"{policy_plan.policy}: stays (it belongs to its node, or is leaving)")
    return lines
