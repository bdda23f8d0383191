"""Finds the demands that the kubelet serves from one zone at a time, which makes admission a bin-packing problem."""

from functools import lru_cache

from berthd.kubelet.demand import AlignmentDemand, AlignmentRequest, Amounts
from berthd.kubelet.hints import TooManyZones, least_width
from berthd.kubelet.machine import Free, Machine
from berthd.model.formats.quantity import CPU
from berthd.model.topology.report import TopologyPolicy, is_memory


def _fits_one_zone(machine: Machine, request: AlignmentRequest) -> bool:
    lists: list[Amounts] = [(item,) for item in request.amounts if not is_memory(item[0])]
    if request.memory:
        lists.append(request.memory)
    try:
        return all(least_width(machine, asked)[0] == 1 for asked in lists)
    except TooManyZones:
        return False


@lru_cache(maxsize=16384)
def single_zone_requests(machine: Machine, demand: AlignmentDemand) -> tuple[Amounts, ...] | None:
    """Return the requests that each go whole to the lowest zone with room, or None if the pod is served otherwise."""
    if not machine.strict or demand.has_init:
        return None
    requests = [demand.peak] if machine.pod_scope else [request for request in demand.requests if request.amounts]
    if machine.pod_scope and sorted(demand.peak.amounts) != list(demand.lasting):
        return None
    if machine.policy is TopologyPolicy.RESTRICTED and not all(
        _fits_one_zone(machine, request) for request in requests
    ):
        return None
    return tuple(request.amounts for request in requests)


def zones_with_room(machine: Machine, free: Free, request: Amounts) -> list[int]:
    """Return the zones that can each hold the whole request, lowest first."""
    zones = machine.zone_ids
    for resource, wanted in request:
        if resource == CPU:
            zone_cpus, cpus = machine.zone_cpus, free.cpus
            zones = [zone for zone in zones if (zone_cpus[zone] & cpus).bit_count() >= wanted]
        else:
            amounts, pinned = free.amounts[machine.rows[resource]], is_memory(resource)
            zones = [zone for zone in zones if amounts[zone] >= wanted]
            if pinned:
                zones = [zone for zone in zones if free.groups[zone] in (0, 1 << zone)]
    return zones
