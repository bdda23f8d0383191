"""One demand on one node: the exact verdict, and a cheap rank that stands in for it until the node is the best."""

from berthd.decide.numa.orders import Danger, danger_of
from berthd.decide.numa.outlook import Outlook
from berthd.decide.numa.pieces import pieces_of, zones_with_room
from berthd.kubelet.admission import admit
from berthd.kubelet.demand import Demand
from berthd.kubelet.machine import Free, Machine
from berthd.kubelet.verdicts import Admitted, Rejected
from berthd.model.cpuset import ids_of
from berthd.model.quantity import CPU
from berthd.model.topology.report import is_memory

REFUSED = -1.0
UNALIGNED = 0.0
_GLANCE_STEPS = 60
_MOST_UNITS = float(2**16)
_MOST_BYTES = float(2**50)


def verdict_of(outlook: Outlook, demand: Demand) -> Admitted | Rejected | Danger:
    """For a demand that is narrowed to the node."""
    verdict: Admitted | Rejected | Danger | None = outlook.verdicts.get(demand)
    if verdict is None:
        verdict = admit(outlook.base.machine, outlook.free, demand)
        if isinstance(verdict, Admitted) and outlook.events:
            danger = outlook.glances.get(demand, Danger.TOO_MANY_ORDERS)
            verdict = (danger_of(outlook, demand) if danger is Danger.TOO_MANY_ORDERS else danger) or verdict
        outlook.verdicts[demand] = verdict
    return verdict


def rank_of(outlook: Outlook, demand: Demand) -> float:
    """`REFUSED`, or less for better: the zones that the pod would touch, plus a fraction for the hole that it cuts.

    Unless the node `needs_search`, it refuses exactly what the verdict does.
    """
    rank = _rank(outlook.base.machine, outlook.free, demand)
    if rank != REFUSED and outlook.events:
        danger = _glance(outlook, demand)
        if danger and danger is not Danger.TOO_MANY_ORDERS:
            return REFUSED
    return rank


def needs_search(outlook: Outlook, demand: Demand) -> bool:
    """Whether the verdict may be a refusal although the rank is not."""
    return bool(outlook.events) and _glance(outlook, demand) is Danger.TOO_MANY_ORDERS


def _glance(outlook: Outlook, demand: Demand) -> Danger | None:
    if demand not in outlook.glances:
        outlook.glances[demand] = danger_of(outlook, demand, _GLANCE_STEPS)
    danger: Danger | None = outlook.glances[demand]
    return danger


def _rank(machine: Machine, free: Free, demand: Demand) -> float:
    pieces, peak = pieces_of(machine, demand), demand.peak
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
