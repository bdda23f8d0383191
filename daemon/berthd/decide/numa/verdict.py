"""Judges one demand on one node: exactly, or by a cheap rank that serves until the node is the best candidate."""

from berthd.decide.numa.interleavings import Race, find_race
from berthd.decide.numa.projection import Projection
from berthd.decide.numa.single_zone import single_zone_requests, zones_with_room
from berthd.kubelet.admission import admit
from berthd.kubelet.demand import AlignmentDemand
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


def verdict_of(projection: Projection, demand: AlignmentDemand) -> Admitted | Rejected | Race:
    """Return the kubelet's expected verdict, or the race that makes it unsafe. `demand` is narrowed to the node."""
    verdict: Admitted | Rejected | Race | None = projection.verdicts.get(demand)
    if verdict is None:
        verdict = admit(projection.base.machine, projection.free, demand)
        if isinstance(verdict, Admitted) and projection.transitions:
            race = projection.quick_checks.get(demand, Race.TOO_MANY_ORDERS)
            verdict = (find_race(projection, demand) if race is Race.TOO_MANY_ORDERS else race) or verdict
        projection.verdicts[demand] = verdict
    return verdict


def rank_of(projection: Projection, demand: AlignmentDemand) -> float:
    """Rank the node for the demand; lower is better, and `REFUSED` is no fit.

    The rank is the number of zones that the pod would use, plus a fraction that grows with the free space it cuts into.
    Unless the node `needs_search`, it refuses exactly what the verdict does.
    """
    rank = _rank(projection.base.machine, projection.free, demand)
    if rank != REFUSED and projection.transitions:
        race = _quick_check(projection, demand)
        if race and race is not Race.TOO_MANY_ORDERS:
            return REFUSED
    return rank


def needs_search(projection: Projection, demand: AlignmentDemand) -> bool:
    """Return whether the verdict may be a refusal although the rank is not."""
    return bool(projection.transitions) and _quick_check(projection, demand) is Race.TOO_MANY_ORDERS


def _quick_check(projection: Projection, demand: AlignmentDemand) -> Race | None:
    """Search for a race within a small budget, and remember the answer."""
    if demand not in projection.quick_checks:
        projection.quick_checks[demand] = find_race(projection, demand, _QUICK_CHECK_STEPS)
    race: Race | None = projection.quick_checks[demand]
    return race


def _rank(machine: Machine, free: Free, demand: AlignmentDemand) -> float:
    requests, peak = single_zone_requests(machine, demand), demand.peak
    whole = requests[0] if requests and len(requests) == 1 and not (machine.full_cores and peak.cpus) else None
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
