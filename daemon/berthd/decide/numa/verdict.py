"""One demand on one node: the exact verdict, and a cheap rank that stands in for it until the node is the best."""

from berthd.decide.numa.interleavings import Race, find_race
from berthd.decide.numa.projection import Projection
from berthd.decide.numa.single_zone import single_zone_requests, zones_with_room
from berthd.kubelet.admission import admit
from berthd.kubelet.demand import Demand
from berthd.kubelet.machine import Free, Machine
from berthd.kubelet.verdicts import Admitted, Rejected
from berthd.model.formats.cpuset import ids_of
from berthd.model.formats.quantity import CPU
from berthd.model.topology.report import is_memory

REFUSED = -1.0
UNALIGNED = 0.0
_QUICK_CHECK_STEPS = 60
_MOST_UNITS = float(2**16)
_MOST_BYTES = float(2**50)


def verdict_of(projection: Projection, demand: Demand) -> Admitted | Rejected | Race:
    """For a demand that is narrowed to the node."""
    verdict: Admitted | Rejected | Race | None = projection.verdicts.get(demand)
    if verdict is None:
        verdict = admit(projection.base.machine, projection.free, demand)
        if isinstance(verdict, Admitted) and projection.events:
            race = projection.quick_checks.get(demand, Race.TOO_MANY_ORDERS)
            verdict = (find_race(projection, demand) if race is Race.TOO_MANY_ORDERS else race) or verdict
        projection.verdicts[demand] = verdict
    return verdict


def rank_of(projection: Projection, demand: Demand) -> float:
    """`REFUSED`, or less for better: the zones that the pod would touch, plus a fraction for the hole that it cuts.

    Unless the node `needs_search`, it refuses exactly what the verdict does.
    """
    rank = _rank(projection.base.machine, projection.free, demand)
    if rank != REFUSED and projection.events:
        race = _glance(projection, demand)
        if race and race is not Race.TOO_MANY_ORDERS:
            return REFUSED
    return rank


def needs_search(projection: Projection, demand: Demand) -> bool:
    """Whether the verdict may be a refusal although the rank is not."""
    return bool(projection.events) and _glance(projection, demand) is Race.TOO_MANY_ORDERS


def _glance(projection: Projection, demand: Demand) -> Race | None:
    if demand not in projection.quick_checks:
        projection.quick_checks[demand] = find_race(projection, demand, _QUICK_CHECK_STEPS)
    race: Race | None = projection.quick_checks[demand]
    return race


def _rank(machine: Machine, free: Free, demand: Demand) -> float:
    pieces, peak = single_zone_requests(machine, demand), demand.peak
    whole = pieces[0] if pieces and len(pieces) == 1 and not (machine.full_cores and peak.cpus) else None
    if whole and peak.cpus and len(whole) == 1:  # by far the commonest demand
        for zone_cpus in machine.zone_cpus:
            if (hole := (zone_cpus & free.cpus).bit_count()) >= peak.cpus:
                return 1 + hole / _MOST_UNITS
        return REFUSED
    if whole:
        zones = zones_with_room(machine, free, whole)[:1]
    else:
        verdict = admit(machine, free, demand)
        zones = ids_of(verdict.zones) if isinstance(verdict, Admitted) else []
    if not zones:
        return REFUSED
    resource = CPU if peak.cpus else (peak.devices or demand.most)[0][0]
    amounts = machine.by_zone(free, resource)
    hole = max([amounts[zone] for zone in zones])
    return len(zones) + min(0.5, hole / (_MOST_BYTES if is_memory(resource) else _MOST_UNITS))
