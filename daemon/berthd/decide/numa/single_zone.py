"""Demands that are certain to be served zone by zone, which makes them a bin-packing problem."""

from functools import lru_cache

from berthd.kubelet.demand import AlignmentRequest, Amounts, Demand
from berthd.kubelet.hints import TooManyZones, least_width
from berthd.kubelet.machine import Free, Machine
from berthd.model.formats.quantity import CPU
from berthd.model.topology.report import TopologyPolicy, is_memory


def _is_narrow(machine: Machine, ask: AlignmentRequest) -> bool:
    lists = [(item,) for item in ask.amounts if not is_memory(item[0])] + [ask.memory] * bool(ask.memory)
    try:
        return all(least_width(machine, asked)[0] == 1 for asked in lists)
    except TooManyZones:
        return False


@lru_cache(maxsize=16384)
def single_zone_requests(machine: Machine, demand: Demand) -> tuple[Amounts, ...] | None:
    """The amounts that each go whole to the lowest zone with room for them, or None if the pod is not served so."""
    if not machine.strict or demand.has_init:
        return None
    asks = [demand.peak] if machine.pod_scope else [ask for ask in demand.requests if ask.amounts]
    if machine.pod_scope and sorted(demand.peak.amounts) != list(demand.lasting):
        return None
    if machine.policy is TopologyPolicy.RESTRICTED and not all(_is_narrow(machine, ask) for ask in asks):
        return None
    return tuple(ask.amounts for ask in asks)


def zones_with_room(machine: Machine, free: Free, piece: Amounts) -> list[int]:
    zones = machine.zone_ids
    for resource, wanted in piece:
        if resource == CPU:
            zone_cpus, cpus = machine.zone_cpus, free.cpus
            zones = [zone for zone in zones if (zone_cpus[zone] & cpus).bit_count() >= wanted]
        else:
            amounts, pinned = free.amounts[machine.rows[resource]], is_memory(resource)
            zones = [zone for zone in zones if amounts[zone] >= wanted]
            if pinned:
                zones = [zone for zone in zones if free.groups[zone] in (0, 1 << zone)]
    return zones
