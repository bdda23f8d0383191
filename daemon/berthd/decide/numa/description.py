"""Describes a node's NUMA zones as berthd sees them, for `explain` and the status page."""

from math import inf

from berthd.decide.numa.projection import Projection, projection_of
from berthd.model.formats.cpuset import format_cpuset, ids_of
from berthd.model.formats.quantity import CPU
from berthd.model.policy.numa import NumaSection
from berthd.model.replies.nodes import CpuOwner, TopologyDescription, ZoneAmount, ZoneDescription
from berthd.model.topology.known import ALIGNS_ANNOTATION, known_to_align
from berthd.model.topology.report import PodResources
from berthd.state.node_state import NodeState

FREE, RESERVED, UNKNOWN = "free", "reserved", "unknown"


def problem_of(state: NodeState, section: NumaSection) -> str:
    """Return why the node takes no aligned pod at all, or nothing if it does take them."""
    if state.ledger and state.ledger.merged:
        return state.ledger.merged.problem
    if known_to_align(state.node):
        return f"it is known to align pods (annotation {ALIGNS_ANNOTATION}), and has sent no topology report yet"
    return "it is in a NUMA pool and has sent no topology report" if section.pool_of(state.node.labels) else ""


def describe(state: NodeState, section: NumaSection) -> TopologyDescription | None:
    """Describe the node's zones, net of the pods in flight. Return None if it has no report and needs none."""
    ledger, pool = state.ledger, section.pool_of(state.node.labels)
    if ledger is None or ledger.merged is None:
        return TopologyDescription((), problem) if (problem := problem_of(state, section)) else None
    kinds = tuple(source.report.kind for source in ledger.sources)
    if ledger.merged.problem:
        return TopologyDescription(kinds, ledger.merged.problem)
    projection = projection_of(state, ledger, pool)
    machine = projection.base.machine
    holdings = {
        uid: held for uid, held in {**projection.base.holdings, **projection.holdings}.items() if uid in state.pods
    }
    arrivals = [
        transition for transition in projection.transitions if transition.arrives and transition.uid in state.pods
    ]
    return TopologyDescription(
        kinds,
        "",
        machine.policy.value,
        "pod" if machine.pod_scope else "container",
        machine.options,
        machine.unmodelled,
        tuple(_zone(state, projection, holdings, zone) for zone in machine.zone_ids),
        tuple(state.pods[transition.uid].key for transition in arrivals if not transition.reserved),
        tuple(
            state.pods[transition.uid].key for transition in arrivals if transition.reserved and transition.done == inf
        ),
    )


def _zone(state: NodeState, projection: Projection, holdings: dict[str, PodResources], zone: int) -> ZoneDescription:
    machine, free = projection.base.machine, projection.free
    resources = {
        name: ZoneAmount(machine.by_zone(machine.empty, name)[zone], machine.by_zone(free, name)[zone])
        for name in sorted(machine.aligned, key=lambda name: (name != CPU, name))
    }
    owners, zone_cpus = [], machine.zone_cpus[zone]
    held = zone_cpus & machine.empty.cpus & ~free.cpus

    def add_owner(owner: str, cpus: int, reported: bool = True) -> None:
        if cpus:
            owners.append(CpuOwner(owner, cpus.bit_count(), format_cpuset(cpus) if machine.has_ids else "", reported))

    add_owner(RESERVED, zone_cpus & machine.reserved)
    for uid, holding in holdings.items():
        own = held & holding.cpus
        for name, where, amount in holding.amounts:
            if (name, where) == (CPU, zone):
                own = sum(1 << cpu for cpu in ids_of(held)[:amount])
        add_owner(state.pods[uid].key, own, uid not in projection.holdings)
        held ^= own
    add_owner(UNKNOWN, held)
    add_owner(FREE, zone_cpus & free.cpus)
    cores = sorted(tuple(ids_of(core)) for core in machine.layout.cores if core & zone_cpus and machine.has_ids)
    group = tuple(ids_of(free.groups[zone])) if free.groups else ()
    return ZoneDescription(zone, resources, group, tuple(owners), tuple(cores))
