"""Decides which moves of a plan may be under way together."""

from collections import Counter
from collections.abc import Generator, Hashable, Sequence, Set

from msgspec import Struct
from msgspec.structs import replace

from berthd.decide.moves.checkers import MoveDisruptions
from berthd.decide.moves.planning import replay
from berthd.decide.moves.protection import keeps_node_in_use
from berthd.decide.moves.replicas import spare_replicas
from berthd.decide.moves.simulation import MoveSimulation
from berthd.decide.moves.strategies import strategy_of
from berthd.decide.moves.values import Blame, Goal, Move, PlanInputs, Tally
from berthd.model.pod import Owner
from berthd.model.policy.rescheduling import MovePolicy
from berthd.state.session import Session


def batch_numbers(session: Session, policy: MovePolicy, goals: Sequence[Goal]) -> Generator[None, None, dict[str, int]]:
    """Forecast each move's batch, by pod uid and from 1, if every move succeeds and nothing else changes."""
    tally, disruptions = Tally(session.policy.rescheduling.at_once), MoveDisruptions(session)
    counts: Counter[tuple[Hashable, int]] = Counter()
    first_open: dict[Hashable, int] = {}
    last_off: dict[str, int] = {}
    numbers = {}
    for goal in goals:
        earliest = max(last_off.get(move.to, 0) for move in goal.moves) + 1
        for move in goal.moves:
            bounds = [*tally.bounds(move.pod)]
            bounds += [
                (("budget", budget.key), budget.disruptions_allowed) for budget in disruptions.charged_budgets(move.pod)
            ]
            if move.pod.owner and (spare := spare_replicas(session, policy, move.pod)) is not None:
                bounds.append((("ready", move.pod.owner.uid), spare))
            number = max(earliest, *(first_open.get(key, 1) for key, _ in bounds))
            while any(counts[key, number] >= max(limit, 1) for key, limit in bounds):
                number += 1
            for key, limit in bounds:
                counts[key, number] += 1
                while counts[key, first_open.get(key, 1)] >= max(limit, 1):
                    first_open[key] = first_open.get(key, 1) + 1
            numbers[move.pod.uid] = number
            last_off[goal.node] = max(last_off.get(goal.node, 0), number)
            yield
    return numbers


class Batch(Struct, frozen=True):
    moves: list[tuple[Goal, Move]]
    waiting: dict[str, str]
    """By pod key: why a move that limits would let start does not."""
    dropped: dict[str, str]
    """By pod key: why a move will not be made after all."""


def next_batch(
    session: Session, policy: MovePolicy, inputs: PlanInputs, goals: Sequence[Goal], begun: Set[str]
) -> Generator[None, None, Batch]:
    """Choose which of the goals' remaining moves to make now.

    All earlier batches have ended, and `begun` names their nodes. A goal's moves are all proved again on the newest
    state before any of them starts.
    """
    at_once = session.policy.rescheduling.at_once
    simulation = MoveSimulation(session, policy, inputs, strategy_of(policy).checkers)
    tally, disruptions, ready_taken = Tally(at_once), MoveDisruptions(session), Counter[Owner | None]()
    simulation.budgets.may_wait = True
    batch, to_be_left, is_first = Batch([], {}, {}), set[str](), True
    for planned in goals:
        yield
        if len(batch.moves) >= at_once.total:
            break
        goal = _as_it_is_now(simulation.session, planned, batch.dropped)
        awaited = to_be_left.intersection(move.to for move in goal.moves)
        if goal.moves:
            to_be_left.add(goal.node)
            is_first, leads = False, is_first
        if awaited:
            batch.waiting.update((move.pod.key, f"pods are to leave {min(awaited)} first") for move in goal.moves)
            continue
        refusals = {move.pod.key: disruptions.refusal(move.pod) for move in goal.moves if not tally.reached(move.pod)}
        if all(refusals.values()):
            batch.waiting.update((key, str(refusal)) for key, refusal in refusals.items())
            continue
        mark, rows = simulation.mark(), simulation.session.table.rows
        yield from simulation.read_use(
            {rows[name] for name in (goal.node, *(move.to for move in goal.moves)) if name in rows}
        )
        if refusal := (yield from replay(simulation, goal, goal.node in begun)):
            # A target may come right when an earlier goal is done, or when the pods that are leaving it have gone.
            may_clear = refusal.blame is Blame.TARGET and (not leads or _pods_are_leaving(simulation.session, goal))
            verdicts = batch.waiting if may_clear or refusal.blame is Blame.BUDGET else batch.dropped
            verdicts.update((move.pod.key, str(refusal)) for move in goal.moves)
            continue
        simulation.undo(mark)
        for move in goal.moves:
            spare = spare_replicas(session, policy, move.pod)
            if spare is not None and ready_taken[move.pod.owner] >= spare:
                continue
            if not (tally.reached(move.pod) or disruptions.refusal(move.pod) or simulation.move_to(move.pod, move.to)):
                if spare is not None:
                    ready_taken[move.pod.owner] += 1
                tally.count(move.pod)
                disruptions.spend(move.pod)
                batch.moves.append((goal, move))
    return batch


def _as_it_is_now(session: Session, goal: Goal, dropped: dict[str, str]) -> Goal:
    moves = []
    for move in goal.moves:
        pod = session.charged(move.pod)
        if pod and keeps_node_in_use(pod):
            moves.append(replace(move, pod=pod))
        else:
            dropped[move.pod.key] = "it has left by itself"
    return replace(goal, moves=tuple(moves))


def _pods_are_leaving(session: Session, goal: Goal) -> bool:
    states = (session.state(move.to) for move in goal.moves)
    return any(pod.leaving for state in states if state for pod in state.pods.values())
