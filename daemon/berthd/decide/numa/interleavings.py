"""Whether one more pod is safe on a node in every order in which the kubelet may handle what is under way.

Safe means that the kubelet admits the new pod, and still admits every pod in flight and every pod that room is held
for. Counting arguments settle most cases; the rest are searched, within a budget.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from enum import Enum, auto
from math import inf

from berthd.decide.numa.attribution import Unattributed
from berthd.decide.numa.counting import all_orders_fit, has_room_to_spare
from berthd.decide.numa.projection import Projection, Transition, departed, forced
from berthd.decide.numa.single_zone import single_zone_requests
from berthd.kubelet.admission import admit
from berthd.kubelet.demand import Demand
from berthd.kubelet.machine import Free
from berthd.kubelet.verdicts import Admitted
from berthd.model.formats.quantity import CPU
from berthd.model.topology.report import PodResources

_MAX_STEPS = 2000
_MAX_EVENTS = 256

_Tracked = tuple[tuple[str, PodResources], ...]
"""The holdings of the pods that both arrive and leave."""
_State = tuple[int, Free, Unattributed, _Tracked]
"""The first is the set of events that have happened."""


class Race(Enum):
    REFUSAL = auto()
    """In some order the kubelet refuses the pod or another in flight."""
    HELD_ROOM = auto()
    TOO_MANY_ORDERS = auto()
    UNKNOWN_DEVICES = auto()


def find_race(projection: Projection, demand: Demand, steps: int = _MAX_STEPS) -> Race | None:
    """For a demand that is admitted in the expected state."""
    events, machine, in_flight = projection.events, projection.base.machine, projection.in_flight
    if projection.devices_guessed and machine.strict and demand.peak.devices:
        return Race.UNKNOWN_DEVICES
    if not projection.irregular:
        if not in_flight or (in_flight[0] == demand and not projection.mixed):
            return None  # all that it could overtake are the same as itself
        fit = all_orders_fit(machine, projection.before_flight, (*in_flight, demand))
        if fit is not None:
            return None if fit else Race.REFUSAL
    if len(events) > _MAX_EVENTS:
        return Race.TOO_MANY_ORDERS
    if _has_room_to_spare(projection, demand):
        return None
    return _Search(projection, demand).race(steps) if len(events) <= steps else Race.TOO_MANY_ORDERS


def _has_room_to_spare(projection: Projection, demand: Demand) -> bool:
    """The new pod comes after the departures that are past, so it cannot meet the pods that left."""
    base, free = projection.base, projection.base.free
    left = [event.uid for event in projection.events if not event.arrives and (event.supposed or event.done < inf)]
    for uid in left:
        if uid in base.holdings:
            free = base.machine.give(free, base.holdings[uid])
    staying = [event for event in projection.events if event.arrives and event.uid not in left]
    at_stake = {demand, *(event.demand for event in staying if event.done == inf)}
    return has_room_to_spare(base.machine, free, [demand, *(event.demand for event in staying)], at_stake)


def _precedes(first: Transition, second: Transition) -> bool:
    if first.uid == second.uid:
        return first.arrives
    if second.reserved:
        return not first.arrives or first.done < inf
    if first.supposed and not first.arrives:
        return second.supposed and second.arrives
    return first.done < inf and first.done <= second.begun


class _Search:
    def __init__(self, projection: Projection, demand: Demand) -> None:
        self._base, self._machine = projection.base, projection.base.machine
        self._events = events = [*projection.events, Transition("", demand, True, inf, supposed=True)]
        self._before = [
            sum(1 << at for at, first in enumerate(events) if first is not second and _precedes(first, second))
            for second in events
        ]
        # Departures that are past commute with one another, so one order of them stands for all.
        past = 0
        for at, event in enumerate(events):
            if not event.arrives and (event.supposed or event.done < inf):
                self._before[at] |= past
                past = 1 << at
        uids = Counter(event.uid for event in events)
        self._tracked = {uid for uid, count in uids.items() if count > 1}
        self._kinds: list[Hashable] = [
            at if uids[event.uid] > 1 or event.as_predicted or event.doomed or not event.arrives else
            (event.demand, event.done < inf, event.reserved)
            for at, event in enumerate(events)
        ]  # fmt: skip
        self._at_stake = sum(1 << at for at, event in enumerate(events) if event.arrives and event.done == inf)
        self._by_deadline = sorted(range(len(events)), key=lambda at: events[at].done)
        by_count = all(single_zone_requests(self._machine, event.demand) for event in events if event.arrives)
        self._by_count = by_count and not any(event.as_predicted for event in events) and not self._machine.full_cores

    def race(self, steps: int) -> Race | None:
        base = self._base
        stack: list[_State] = [(0, base.free, base.unattributed, ())]
        seen: set[Hashable] = set()
        while stack:
            happened, free, unattributed, tracked = stack.pop()
            for at in self._enabled(happened):
                steps -= 1
                event, after = self._events[at], happened | 1 << at
                if event.arrives:
                    outcomes = self._arrived(event, free)
                    if not outcomes and event.done == inf:
                        return Race.HELD_ROOM if event.reserved else Race.REFUSAL
                    keeps = event.uid in self._tracked
                    states = [
                        (
                            after,
                            left,
                            unattributed,
                            tuple(sorted((*tracked, (event.uid, holding)))) if keeps else tracked,
                        )
                        for left, holding in outcomes
                    ]
                else:
                    rest = tuple(each for each in tracked if each[0] != event.uid)
                    ways = departed(base, event, free, dict(tracked).get(event.uid), unattributed)
                    states = [(after, left, others, rest) for left, others in ways]
                for state in states if self._at_stake & ~after else ():
                    if (marker := self._marker(state)) not in seen:
                        seen.add(marker)
                        stack.append(state)
            if steps < 0:
                return Race.TOO_MANY_ORDERS
        return None

    def _marker(self, state: _State) -> Hashable:
        """Equal for states with the same future."""
        happened, free, unattributed, tracked = state
        if not self._by_count:
            return state
        held = tuple([(uid, *self._machine.itemized(holding)) for uid, holding in tracked])
        return happened, self._machine.by_zone(free, CPU), free.amounts, free.groups, unattributed, held

    def _enabled(self, happened: int) -> Iterator[int]:
        """Of interchangeable events, only the one that others wait for first."""
        kinds = set()
        for at in self._by_deadline:
            if not happened >> at & 1 and not self._before[at] & ~happened and self._kinds[at] not in kinds:
                kinds.add(self._kinds[at])
                yield at

    def _arrived(self, event: Transition, free: Free) -> list[tuple[Free, PodResources]]:
        """Nothing if the pod is refused. For a pod that is known to be admitted, that rules the order out."""
        machine, predicted = self._machine, event.predicted if event.as_predicted else None
        verdict = None if event.partly_reported else admit(machine, free, event.demand)
        if isinstance(verdict, Admitted):
            outcomes = [(verdict.left, verdict.holding)]
        elif event.doomed or event.partly_reported:
            holding = forced(machine, free, event)
            return [(machine.take(free, holding), holding)]
        elif event.done == inf:
            return []
        else:
            outcomes = []
        if predicted and machine.has(free, predicted):
            outcomes.append((machine.take(free, predicted), predicted))
        return outcomes
