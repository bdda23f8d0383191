"""One demand on one node: the exact verdict, and a cheap rank that stands in for it until the node is the best."""

from berthd.decide.numa.orders import Danger, danger_of
from berthd.decide.numa.outlook import Outlook
from berthd.decide.numa.pieces import pieces_of, zones_with_room
from berthd.kubelet.admission import admit
from berthd.kubelet.demand import Demand
from berthd.kubelet.verdicts import Admitted, Rejected
from berthd.model.cpuset import ids_of
from berthd.model.topology.report import is_memory

REFUSED = -1.0
UNALIGNED = 0.0
_MOST_UNITS = float(2**16)
_MOST_BYTES = float(2**50)


def verdict_of(outlook: Outlook, demand: Demand) -> Admitted | Rejected | Danger:
    """For a demand that is narrowed to the node."""
    verdict = outlook.verdicts.get(demand)
    if not isinstance(verdict, Admitted | Rejected | Danger):
        verdict = admit(outlook.base.machine, outlook.free, demand)
        if isinstance(verdict, Admitted) and outlook.events:
            verdict = danger_of(outlook, demand) or verdict
        outlook.verdicts[demand] = verdict
    return verdict


def rank_of(outlook: Outlook, demand: Demand) -> float:
    """`REFUSED`, or less for better: the zones that the pod would touch, plus a fraction for the hole that it cuts."""
    machine, free = outlook.base.machine, outlook.free
    pieces = pieces_of(machine, demand)
    if pieces and len(pieces) == 1:
        zones = zones_with_room(machine, free, pieces[0])[:1]
    else:
        verdict = admit(machine, free, demand)
        zones = ids_of(verdict.zones) if isinstance(verdict, Admitted) else []
    if not zones:
        return REFUSED
    peak = demand.peak
    resource = "cpu" if peak.cpus else (peak.devices or demand.most)[0][0]
    amounts = machine.by_zone(free, resource)
    hole = amounts[zones[0]] if len(zones) == 1 else max(amounts[zone] for zone in zones)
    return len(zones) + min(0.5, hole / (_MOST_BYTES if is_memory(resource) else _MOST_UNITS))
