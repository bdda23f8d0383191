"""Settles from counts alone, without a search, whether the pods in flight to a node are admitted in every order."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod

from berthd.decide.numa.single_zone import single_zone_requests, zones_with_room
from berthd.kubelet.demand import AlignmentDemand, Amounts
from berthd.kubelet.machine import ByZone, Free, Machine
from berthd.model.formats.quantity import CPU
from berthd.model.topology.report import is_memory

_MAX_SUBSETS = 1024
_MAX_PODS = 128


def _total(demands: Iterable[AlignmentDemand]) -> dict[str, int]:
    total: dict[str, int] = {}
    for demand in demands:
        for resource, amount in demand.most:
            total[resource] = total.get(resource, 0) + amount
    return total


def has_room_to_spare(
    machine: Machine, free: Free, everyone: Sequence[AlignmentDemand], at_stake: Iterable[AlignmentDemand]
) -> bool:
    """Return True only if the pods `at_stake` fit in whatever order `everyone` arrives, even if no pod leaves."""
    total = _total(everyone)
    if machine.full_cores and total.get(CPU, 0) > (free.cpus & ~machine.reserved_cores).bit_count():
        return False
    if not machine.strict:
        return all(not is_memory(name) and sum(machine.by_zone(free, name)) >= n for name, n in total.items())
    if not all(single_zone_requests(machine, demand) for demand in everyone):
        return False
    kinds = {request for demand in everyone for request in single_zone_requests(machine, demand) or ()}
    if len(kinds) == 1:  # equal requests waste no room, wherever they go
        (request,), zones = kinds, zones_with_room(machine, free, *kinds)
        slots = sum(min(machine.by_zone(free, name)[zone] // wanted for name, wanted in request) for zone in zones)
        return slots * request[0][1] >= total[request[0][0]]
    requests = {request for demand in at_stake for request in single_zone_requests(machine, demand) or ()}
    return all(_cannot_be_shut_out(machine, free, request, total) for request in requests)


def _cannot_be_shut_out(machine: Machine, free: Free, request: Amounts, total: dict[str, int]) -> bool:
    """Return whether the other pods together request too little to spoil every zone that has room for this request."""
    zones, shares = zones_with_room(machine, free, request), []
    for resource, wanted in request:
        others, amounts = total[resource] - wanted, machine.by_zone(free, resource)
        # The share of all that the others ask for that it takes to spoil each zone; they cannot spend more than 1.
        if any(amounts[zone] - wanted < others for zone in zones):
            shares.append([(amounts[zone] - wanted + 1) / others for zone in zones])
    if not shares:
        return bool(zones)
    cheapest = [min(costs) for costs in zip(*shares, strict=True)]
    return max(cheapest) > 1 or sum(cheapest) > len(shares) + 1e-9


@lru_cache(maxsize=16384)
def _cpu_sizes(machine: Machine, demands: tuple[AlignmentDemand, ...]) -> tuple[tuple[int, ...], Amounts] | None:
    """Return the pods' CPU counts and the sum of their other requests.

    Return None unless each pod is one single-zone request with CPUs, and they are few enough to try every order.
    """
    if len(demands) > _MAX_PODS or not all(len(single_zone_requests(machine, demand) or ()) == 1 for demand in demands):
        return None
    sizes = sorted(demand.peak.cpus for demand in demands)
    if not sizes[0] or prod(count + 1 for count in Counter(sizes).values()) > _MAX_SUBSETS:
        return None
    return tuple(sizes), tuple(item for item in _total(demands).items() if item[0] != CPU)


def all_orders_fit(machine: Machine, free: Free, demands: tuple[AlignmentDemand, ...]) -> bool | None:
    """Return whether every order is admitted, or None unless the pods compete only for CPUs, each in one zone."""
    found = _cpu_sizes(machine, demands)
    if found is None or (machine.full_cores and free.cpus & machine.reserved_cores):
        return None
    sizes, others = found
    if others and len(zones_with_room(machine, free, others)) < len(machine.zone_ids):
        return None
    return _first_fit_always_works(machine.by_zone(free, CPU), sizes)


@lru_cache(maxsize=65536)
def _first_fit_always_works(free: ByZone, sizes: tuple[int, ...]) -> bool:
    """Return whether first fit places all `sizes`, which ascend, in every order.

    If the rest cannot shut the largest out of every zone, they cannot shut out a smaller one either.
    """
    if not sizes or sum([have - sizes[-1] + 1 for have in free if have >= sizes[-1]]) > sum(sizes) - sizes[-1]:
        return True
    if max(free) < sizes[-1]:
        return False
    for at, size in enumerate(sizes):
        if at == 0 or size != sizes[at - 1]:
            zone = next(zone for zone, have in enumerate(free) if have >= size)
            left = (*free[:zone], free[zone] - size, *free[zone + 1 :])
            if not _first_fit_always_works(left, sizes[:at] + sizes[at + 1 :]):
                return False
    return True
