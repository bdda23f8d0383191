"""Checks that one more pod is safe on a node in every order in which the kubelet may handle its transitions.

Safe means that the kubelet admits the new pod, and still admits every pod in flight and every pod that room is held
for. Counting arguments settle most cases; the rest are searched, within a budget.
`projection.py` explains the terms, and has an example.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from enum import Enum, auto
from math import inf

from berthd.decide.numa.attribution import Unattributed
from berthd.decide.numa.counting import all_orders_fit, has_room_to_spare
from berthd.decide.numa.projection import Projection, Transition, assumed_holding, states_after_departure
from berthd.decide.numa.single_zone import single_zone_requests
from berthd.kubelet.admission import admit
from berthd.kubelet.demand import AlignmentDemand
from berthd.kubelet.machine import Free
from berthd.kubelet.verdicts import Admitted
from berthd.model.formats.quantity import CPU
from berthd.model.topology.report import PodResources

_MAX_STEPS = 2000
_MAX_TRANSITIONS = 256

_Tracked = tuple[tuple[str, PodResources], ...]
"""The holdings of the pods that both arrive and leave."""
_State = tuple[int, Free, Unattributed, _Tracked]
"""A state of the search. Its first item has a bit for each transition that has happened."""


class Race(Enum):
    """Why a pod that fits the expected state is still not safe."""

    REFUSAL = auto()
    """In some order the kubelet refuses the pod or another in flight."""
    HELD_ROOM = auto()
    TOO_MANY_ORDERS = auto()
    UNKNOWN_DEVICES = auto()


def find_race(projection: Projection, demand: AlignmentDemand, steps: int = _MAX_STEPS) -> Race | None:
    """Return why the pod is unsafe in some order, or None if it is safe. It must fit the expected state."""
    transitions, machine, in_flight = projection.transitions, projection.base.machine, projection.in_flight
    if projection.devices_guessed and machine.strict and demand.peak.devices:
        return Race.UNKNOWN_DEVICES
    if not projection.needs_full_search:
        if not in_flight or (in_flight[0] == demand and not projection.in_flight_differ):
            return None  # all that it could overtake are the same as itself
        fit = all_orders_fit(machine, projection.before_flight, (*in_flight, demand))
        if fit is not None:
            return None if fit else Race.REFUSAL
    if len(transitions) > _MAX_TRANSITIONS:
        return Race.TOO_MANY_ORDERS
    if _has_room_to_spare(projection, demand):
        return None
    return _OrderSearch(projection, demand).race(steps) if len(transitions) <= steps else Race.TOO_MANY_ORDERS


def _has_room_to_spare(projection: Projection, demand: AlignmentDemand) -> bool:
    """Return whether counts alone show that every order is safe. Pods that have already left are not counted."""
    base, free = projection.base, projection.base.free
    left = [
        transition.uid
        for transition in projection.transitions
        if not transition.arrives and (transition.simulated or transition.done < inf)
    ]
    for uid in left:
        if uid in base.holdings:
            free = base.machine.give(free, base.holdings[uid])
    staying = [transition for transition in projection.transitions if transition.arrives and transition.uid not in left]
    at_stake = {demand, *(transition.demand for transition in staying if transition.done == inf)}
    return has_room_to_spare(base.machine, free, [demand, *(transition.demand for transition in staying)], at_stake)


def _precedes(first: Transition, second: Transition) -> bool:
    """Return whether the kubelet certainly handles `first` before `second`."""
    if first.uid == second.uid:
        return first.arrives
    if second.reserved:
        return not first.arrives or first.done < inf
    if first.simulated and not first.arrives:
        return second.simulated and second.arrives
    return first.done < inf and first.done <= second.begun


class _OrderSearch:
    """A depth-first search over the orders of the transitions, for one in which a pod is rejected."""

    def __init__(self, projection: Projection, demand: AlignmentDemand) -> None:
        self._base, self._machine = projection.base, projection.base.machine
        self._transitions = transitions = [*projection.transitions, Transition("", demand, True, inf, simulated=True)]
        self._before = [
            sum(
                1 << position
                for position, first in enumerate(transitions)
                if first is not second and _precedes(first, second)
            )
            for second in transitions
        ]
        # Departures that are past commute with one another, so one order of them stands for all.
        past = 0
        for position, transition in enumerate(transitions):
            if not transition.arrives and (transition.simulated or transition.done < inf):
                self._before[position] |= past
                past = 1 << position
        uids = Counter(transition.uid for transition in transitions)
        self._tracked = {uid for uid, count in uids.items() if count > 1}
        self._kinds: list[Hashable] = [
            position if self._is_unique(transition) else (transition.demand, transition.done < inf, transition.reserved)
            for position, transition in enumerate(transitions)
        ]
        self._at_stake = sum(
            1 << position
            for position, transition in enumerate(transitions)
            if transition.arrives and transition.done == inf
        )
        self._by_deadline = sorted(range(len(transitions)), key=lambda position: transitions[position].done)
        by_count = all(
            single_zone_requests(self._machine, transition.demand) for transition in transitions if transition.arrives
        )
        self._by_count = (
            by_count and not any(transition.as_predicted for transition in transitions) and not self._machine.full_cores
        )

    def _is_unique(self, transition: Transition) -> bool:
        """Return whether no other transition of the same demand can take this one's place in an order."""
        in_doubt = transition.as_predicted or transition.rejected_anyway
        return in_doubt or transition.uid in self._tracked or not transition.arrives

    def race(self, steps: int) -> Race | None:
        base = self._base
        stack: list[_State] = [(0, base.free, base.unattributed, ())]
        seen: set[Hashable] = set()
        while stack:
            happened, free, unattributed, tracked = stack.pop()
            for position in self._enabled(happened):
                steps -= 1
                transition, after = self._transitions[position], happened | 1 << position
                if transition.arrives:
                    outcomes = self._arrived(transition, free)
                    if not outcomes and transition.done == inf:
                        return Race.HELD_ROOM if transition.reserved else Race.REFUSAL
                    keeps = transition.uid in self._tracked
                    states = [
                        (
                            after,
                            left,
                            unattributed,
                            tuple(sorted((*tracked, (transition.uid, holding)))) if keeps else tracked,
                        )
                        for left, holding in outcomes
                    ]
                else:
                    rest = tuple((uid, held) for uid, held in tracked if uid != transition.uid)
                    ways = states_after_departure(
                        base, transition, free, dict(tracked).get(transition.uid), unattributed
                    )
                    states = [(after, left, others, rest) for left, others in ways]
                for state in states if self._at_stake & ~after else ():
                    if (key := self._state_key(state)) not in seen:
                        seen.add(key)
                        stack.append(state)
            if steps < 0:
                return Race.TOO_MANY_ORDERS
        return None

    def _state_key(self, state: _State) -> Hashable:
        """Return a key that is equal for states with the same future."""
        happened, free, unattributed, tracked = state
        if not self._by_count:
            return state
        held = tuple([(uid, *self._machine.itemized(holding)) for uid, holding in tracked])
        return happened, self._machine.by_zone(free, CPU), free.amounts, free.groups, unattributed, held

    def _enabled(self, happened: int) -> Iterator[int]:
        """Yield the transitions that may come next. Of interchangeable ones, only that which must end first."""
        kinds = set()
        for position in self._by_deadline:
            if (
                not happened >> position & 1
                and not self._before[position] & ~happened
                and self._kinds[position] not in kinds
            ):
                kinds.add(self._kinds[position])
                yield position

    def _arrived(self, transition: Transition, free: Free) -> list[tuple[Free, PodResources]]:
        """Return the possible outcomes of an arrival, or none if the pod is rejected.

        For a pod that is known to have been admitted, a rejection rules the order out.
        """
        machine, predicted = self._machine, transition.predicted if transition.as_predicted else None
        verdict = None if transition.partly_reported else admit(machine, free, transition.demand)
        if isinstance(verdict, Admitted):
            outcomes = [(verdict.left, verdict.holding)]
        elif transition.rejected_anyway or transition.partly_reported:
            holding = assumed_holding(machine, free, transition)
            return [(machine.take(free, holding), holding)]
        elif transition.done == inf:
            return []
        else:
            outcomes = []
        if predicted and machine.has(free, predicted):
            outcomes.append((machine.take(free, predicted), predicted))
        return outcomes
