"""`numa-defrag`: the fewest moves after which some node's zones admit an aligned pod that is pending."""

from collections.abc import Generator, Hashable
from itertools import combinations, product

from berthd.decide.filters.base import TOP_SCORE, Scores
from berthd.decide.filters.emptied import emptied_points
from berthd.decide.filters.numa import numa_filter
from berthd.decide.filters.room import room, room_filters
from berthd.decide.fit import FILTERS, fit_for
from berthd.decide.moves.history import history_of
from berthd.decide.moves.protection import keeps_node_in_use
from berthd.decide.moves.simulation import MoveSimulation, why_out_of_reach
from berthd.decide.moves.strategies.base import Strategy
from berthd.decide.moves.values import Blame, Goal, MoveRefusal, Stay
from berthd.decide.numa.refusals import NotAdmitted
from berthd.kubelet.demand import demand_of
from berthd.model.batch.colocation_node import is_batch_pod
from berthd.model.formats.quantity import CPU
from berthd.model.pod import Pod
from berthd.state.session import Session

MOST_MOVES = 4
"""For one pending pod."""
_NODES_SEARCHED = 256
_SETS_TRIED = 4000
_PODS_HELPED = 64
_OTHER_FILTERS = tuple(make for make in FILTERS if make not in (numa_filter, room_filters))


def _fits_once_vacated(session: Session, pod: Pod, row: int) -> bool:
    with session.trial():
        for other in [other for other in session.states[row].pods.values() if other.frees_room]:
            session.remove(other)
        return fit_for(session, pod).check(row) is None


class NumaDefrag(Strategy):
    gain = "open a zone on {}"

    def detect(self, simulation: MoveSimulation) -> Generator[None, None, list[int]]:
        session = simulation.session
        made_room_at, patience = history_of(session).made_room_at, session.policy.rescheduling.move_timeout
        helped = {goal.makes_room_for.uid for goal in simulation.inputs.earlier if goal.makes_room_for}
        found = [
            place
            for place, pod in enumerate(simulation.inputs.unfitting)
            if demand_of(pod.shape)
            and not (pod.nominated_node or pod.uid in session.snapshot.reservations or pod.uid in helped)
            # Room that was just made for it may not show in the node's report yet.
            and made_room_at.get(pod.uid, -patience) + patience <= session.now
        ]
        stay = Stay("moving its pods would not help a pending pod" if found else "no aligned pod waits for a zone")
        self.stays = {state.node.name: stay for state in session.states if state.pods}
        self._hopeless: set[tuple[Hashable, bool]] = set()
        yield
        return found[:_PODS_HELPED]

    def attempt(self, simulation: MoveSimulation, found: int) -> Generator[None, None, tuple[str, Goal | Stay]]:
        session, pod = simulation.session, simulation.inputs.unfitting[found]
        if (pod.equivalence_key, simulation.budgets.may_wait) in self._hopeless:
            return "", Stay("")
        movable, refused = yield from self._movable_by_row(simulation, pod)
        fit, tries = fit_for(session, pod), 0
        of_batch = {row: batch for row, pods in movable.items() if (batch := list(filter(is_batch_pod, pods)))}
        # A service moves only if no set of batch pods will do, and never for a batch pod.
        choices = (of_batch,) if is_batch_pod(pod) else (of_batch, movable)
        for by_row, count in product(choices, range(1, MOST_MOVES + 1)):
            if count == 1:
                tries = 0
            for row, pods in by_row.items():
                for chosen in combinations(pods, count):
                    if (tries := tries + 1) > _SETS_TRIED:
                        break
                    yield
                    with session.trial():
                        for other in chosen:
                            session.remove(other)
                        opens = fit.check(row) is None
                    if opens and (goal := self._vacate(simulation, pod, row, chosen, refused.setdefault(row, {}))):
                        self.stays[goal.node] = Stay(f"the planned moves are enough for {pod.key}")
                        return goal.node, goal
        self._hopeless.add((pod.equivalence_key, simulation.budgets.may_wait))
        stay = f"no set of up to {MOST_MOVES} moves was found that opens a zone for {pod.key}"
        for row, refusals_by_pod in refused.items():
            self.stays[session.table.names[row]] = Stay(stay, refusals_by_pod)
        return "", Stay(
            stay, {key: why for refusals_by_pod in refused.values() for key, why in refusals_by_pod.items()}
        )

    def _movable_by_row(
        self, simulation: MoveSimulation, pod: Pod
    ) -> Generator[None, None, tuple[dict[int, list[Pod]], dict[int, dict[str, MoveRefusal]]]]:
        """Return the pods that may move, and those that stay, on the nodes whose zones are in the way."""
        session = simulation.session
        fit, free = fit_for(session, pod), room(session, CPU).free
        rows = (fit_for(session, pod, _OTHER_FILTERS).candidates() & simulation.receivers).nonzero()[0].tolist()
        movable: dict[int, list[Pod]] = {}
        refused: dict[int, dict[str, MoveRefusal]] = {}
        for row in sorted(rows, key=lambda row: -free[row]):
            state = session.states[row]
            if state.ledger is None or why_out_of_reach(session, simulation.policy, state.node):
                continue
            yield
            if _fits_once_vacated(session, pod, row):
                return {}, {}
            refusals = fit.refusals(row)
            if not (
                any(isinstance(why, NotAdmitted) for why in refusals)
                and all(why.resolvable_by_preemption for why in refusals)
            ):
                continue
            movers = [other for other in state.pods.values() if keeps_node_in_use(other)]
            if len(refusals) == 1:
                movers = [other for other in movers if demand_of(other.shape)]
            refused[row] = {other.key: refusal for other in movers if (refusal := simulation.check_pod(other))}
            # Small pods first: they are the cheapest to restart and the easiest to place.
            movers.sort(key=lambda other: (not demand_of(other.shape), other.shape.requests.get(CPU, 0), other.key))
            movable[row] = [other for other in movers if other.key not in refused[row]]
            if len(movable) >= _NODES_SEARCHED:
                break
        return movable, refused

    def _vacate(
        self, simulation: MoveSimulation, pod: Pod, row: int, chosen: tuple[Pod, ...], refused: dict[str, MoveRefusal]
    ) -> Goal | None:
        session, mark, emptied = simulation.session, simulation.mark(), emptied_points(simulation.session)

        def merit(moved: Pod) -> Scores:
            """Prefer the fullest node, so that the move does not cut up another large hole."""
            used: Scores = (1 - room(session, CPU).free_share) * TOP_SCORE
            return used if emptied is None else used + emptied

        for other in reversed(chosen):
            if refusal := simulation.move_to_best(other, merit):
                refused[other.key] = refusal
                simulation.undo(mark)
                return None
        name = session.table.names[row]
        goal = Goal(name, f"opens a NUMA zone of {name} for {pod.key}", simulation.made_since(mark), pod)
        if self.still_gains(simulation, goal, begun=False):
            simulation.undo(mark)
            return None
        simulation.receivers[row] = False
        return goal

    @staticmethod
    def still_gains(simulation: MoveSimulation, goal: Goal, begun: bool) -> MoveRefusal | None:
        session, pod = simulation.session, goal.makes_room_for
        assert pod
        if pod.uid not in session.snapshot.unplaced:
            return MoveRefusal("numa-defrag", Blame.SOURCE, f"{pod.key} is no longer pending")
        # Midway, the node's report may not show yet which zone the first pods left.
        if not begun and not _fits_once_vacated(session, pod, session.table.rows[goal.node]):
            return MoveRefusal("numa-defrag", Blame.SOURCE, f"{pod.key} would still not fit on {goal.node}")
        return None
