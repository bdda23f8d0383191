"""Whether one more pod is safe on a node in every order in which the kubelet may handle what is under way.

Safe means that the kubelet admits the new pod, and still admits every pod in flight and every pod that room is held
for. Counting arguments settle most cases; the rest are searched, within a budget.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from enum import Enum, auto
from math import inf

from berthd.decide.numa.attribution import Unattributed
from berthd.decide.numa.outlook import Event, Outlook, departed, forced
from berthd.decide.numa.pieces import pieces_of, zones_with_room
from berthd.kubelet.admission import admit
from berthd.kubelet.demand import Amounts, Demand
from berthd.kubelet.machine import Free, Machine
from berthd.kubelet.verdicts import Admitted
from berthd.model.quantity import CPU
from berthd.model.topology.report import Holding, is_memory

_MAX_STATES = 1500
_MAX_EVENTS = 256

_Tracked = tuple[tuple[str, Holding], ...]
"""The holdings of the pods that both arrive and leave."""
_State = tuple[int, Free, Unattributed, _Tracked]
"""The first is the set of events that have happened."""


class Danger(Enum):
    REFUSAL = auto()
    """In some order the kubelet refuses the pod or another in flight."""
    HELD_ROOM = auto()
    TOO_MANY_ORDERS = auto()
    UNKNOWN_DEVICES = auto()


def danger_of(outlook: Outlook, demand: Demand) -> Danger | None:
    """For a demand that is admitted in the expected state."""
    events, machine = outlook.events, outlook.base.machine
    if outlook.devices_guessed and machine.strict and demand.peak.devices:
        return Danger.UNKNOWN_DEVICES
    if not outlook.forks and is_next_in_line(events, demand):
        return None
    if len(events) > _MAX_EVENTS:
        return Danger.TOO_MANY_ORDERS
    if _has_room_to_spare(outlook, demand):
        return None
    return _Search(outlook, demand).danger()


def is_next_in_line(events: list[Event], demand: Demand) -> bool:
    """Whether the pod is the same as all that it could overtake, so that overtaking changes nothing."""
    return all(event.done < inf or not event.arrives or event.demand == demand for event in events)


def _has_room_to_spare(outlook: Outlook, demand: Demand) -> bool:
    """True only if no order can starve anyone, even if nobody leaves."""
    machine, free = outlook.base.machine, outlook.base.free
    arrivals = [event for event in outlook.events if event.arrives]
    demands, everyone = {demand}, dict(demand.most)
    for event in arrivals:
        if event.done == inf:
            demands.add(event.demand)
        for resource, amount in event.demand.most:
            everyone[resource] = everyone.get(resource, 0) + amount
        if machine.strict and pieces_of(machine, event.demand) is None:
            return False
    if machine.full_cores and everyone.get(CPU, 0) > (free.cpus & ~machine.reserved_cores).bit_count():
        return False
    if not machine.strict:
        return all(not is_memory(name) and sum(machine.by_zone(free, name)) >= n for name, n in everyone.items())
    for each in demands:
        pieces = pieces_of(machine, each)
        if pieces is None or not all(_cannot_be_shut_out(machine, free, piece, everyone) for piece in pieces):
            return False
    return True


def _cannot_be_shut_out(machine: Machine, free: Free, piece: Amounts, everyone: dict[str, int]) -> bool:
    """Whether the others together ask for too little to spoil every zone that has room for the piece."""
    if len(piece) == 1 and not is_memory(piece[0][0]):
        ((resource, wanted),) = piece
        spoiling = sum([have - wanted + 1 for have in machine.by_zone(free, resource) if have >= wanted])
        return spoiling > everyone[resource] - wanted
    zones, shares = zones_with_room(machine, free, piece), []
    for resource, wanted in piece:
        others, amounts = everyone[resource] - wanted, machine.by_zone(free, resource)
        # The share of all that the others ask for that it takes to spoil each zone; they cannot spend more than 1.
        if any(amounts[zone] - wanted < others for zone in zones):
            shares.append([(amounts[zone] - wanted + 1) / others for zone in zones])
    if not shares:
        return bool(zones)
    cheapest = [min(costs) for costs in zip(*shares, strict=True)]
    return max(cheapest) > 1 or sum(cheapest) > len(shares) + 1e-9


def _precedes(first: Event, second: Event) -> bool:
    if first.uid == second.uid:
        return first.arrives
    if second.reserved:
        return not first.arrives or first.done < inf
    if first.supposed and not first.arrives:
        return second.supposed and second.arrives
    return first.done < inf and first.done <= second.begun


class _Search:
    def __init__(self, outlook: Outlook, demand: Demand) -> None:
        self._base, self._machine = outlook.base, outlook.base.machine
        self._events = events = [*outlook.events, Event("", demand, True, inf, supposed=True)]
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
            at if uids[event.uid] > 1 or event.as_predicted or not (event.arrives and event.replayed) else
            (event.demand, event.done < inf, event.reserved)
            for at, event in enumerate(events)
        ]  # fmt: skip
        self._by_deadline = sorted(range(len(events)), key=lambda at: events[at].done)
        by_count = all(pieces_of(self._machine, event.demand) for event in events if event.arrives)
        self._by_count = by_count and not self._tracked and not self._machine.full_cores

    def danger(self) -> Danger | None:
        base, machine = self._base, self._machine
        stack: list[_State] = [(0, base.free, base.unattributed, ())]
        seen: set[Hashable] = set()
        while stack:
            happened, free, unattributed, tracked = stack.pop()
            for at in self._enabled(happened):
                event, after = self._events[at], happened | 1 << at
                if event.arrives:
                    outcomes = self._arrived(event, free)
                    if not outcomes and event.done == inf:
                        return Danger.HELD_ROOM if event.reserved else Danger.REFUSAL
                    keeps = event.uid in self._tracked
                    states = [
                        (after, left, unattributed, (*tracked, (event.uid, holding)) if keeps else tracked)
                        for left, holding in outcomes
                    ]
                else:
                    rest = tuple(each for each in tracked if each[0] != event.uid)
                    ways = departed(base, event, free, dict(tracked).get(event.uid), unattributed)
                    states = [(after, left, others, rest) for left, others in ways]
                for state in states:
                    left = state[1]
                    key = (after, machine.by_zone(left, CPU), left.amounts, left.groups, state[2])
                    if (marker := key if self._by_count else state) not in seen:
                        seen.add(marker)
                        stack.append(state)
            if len(seen) > _MAX_STATES:
                return Danger.TOO_MANY_ORDERS
        return None

    def _enabled(self, happened: int) -> Iterator[int]:
        """Of interchangeable events, only the one that others wait for first."""
        kinds = set()
        for at in self._by_deadline:
            if not happened >> at & 1 and not self._before[at] & ~happened and self._kinds[at] not in kinds:
                kinds.add(self._kinds[at])
                yield at

    def _arrived(self, event: Event, free: Free) -> list[tuple[Free, Holding]]:
        """None if the pod is refused. For a pod that is known to be admitted, that rules the order out."""
        machine, outcomes = self._machine, []
        if not event.replayed:
            holding = forced(machine, free, event)
            return [(machine.take(free, holding), holding)]
        if isinstance(verdict := admit(machine, free, event.demand), Admitted):
            outcomes.append((verdict.left, verdict.holding))
        if event.as_predicted and event.predicted and machine.has(free, event.predicted):
            outcomes += [(machine.take(free, event.predicted), event.predicted)] * bool(outcomes or event.done < inf)
        return outcomes
