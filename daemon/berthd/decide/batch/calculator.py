"""Calculates one node's batch figures, and its NUMA zones', from its pods and its usage report.

Terms: a *service* is a pod whose use takes room from batch pods. It is *measured* if the report shows it. A report
entry that matches no live pod is *dangling*. A node is *degraded*, and offers nothing, if an input is missing or old.

Invariant: before the cap for pinned CPUs, each figure equals Koordinator's to the millicore and the byte.

Example: a node has 32 CPUs and a reclaim threshold of 60%. The system uses 1.5, a measured service uses 2, and an
unmeasured one requests 4. It offers 32 - 12.8 - 1.5 - 2 - 4 = 11.7 CPUs, and 5.85 in each of two equal zones.

Two of Koordinator's oddities are kept, so that the figures agree. Under `maxUsageRequest` an unmeasured service costs
the node nothing, though it costs its zones its request. A host application without a priority is not counted. A pod's
use is split evenly over the zones, unless its `resource-status` annotation names some.
"""

from collections.abc import Mapping
from enum import Enum

from msgspec import Struct
from msgspec.structs import replace

from berthd.decide.batch.forecast import with_forecasts, with_share_of_forecast
from berthd.decide.batch.mid import MID_OWNER_ANNOTATION, MidTerms, mid_terms, offers_mid
from berthd.decide.batch.pinning import shared_cpus_left_milli
from berthd.decide.batch.terms import UNIT_NANOS, Terms, share
from berthd.model.batch.colocation import MAX_USAGE_REQUEST, REQUEST, ColocationStrategy, NodeStrategy
from berthd.model.batch.colocation_node import (
    QOS_LABEL,
    RESOURCE_STATUS_ANNOTATION,
    TopologyZone,
    adjustments_of,
    priority_class,
    topology_zones,
    zone_positions,
)
from berthd.model.batch.usage import BATCH_CLASSES, MAX_FUTURE_SECONDS, Nanos, NodeUsage
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import MID_CPU, MID_MEMORY
from berthd.model.pod import Pod
from berthd.model.policy.root import Policy
from berthd.model.topology import NODE_RESOURCE_TOPOLOGIES
from berthd.state.node_state import NodeState

LIVE_PHASES = ("Running", "Pending")
_SILENT_AFTER_SECONDS, _SILENT_AFTER_REPORTS = 180.0, 3


class Degraded(Enum):
    """Why a node offers nothing."""

    NOT_ENABLED = "not-enabled"
    NO_REPORT = "no-report"
    NO_UPDATE_TIME = "no-update-time"
    STALE = "stale"
    FROM_THE_FUTURE = "from-the-future"
    NO_NODE_FIGURES = "no-node-figures"
    UNREADABLE_POD = "unreadable-pod"
    NOT_ENFORCED = "not-enforced"


class ZoneFigures(Struct, frozen=True, gc=False):
    cpu_milli: int
    memory_bytes: int
    terms: tuple[Terms, Terms]


class Figures(Struct, frozen=True, gc=False):
    """What one node offers, with the terms of each figure, or why it offers nothing."""

    strategy: NodeStrategy
    reported_at: float | None
    cause: Degraded | None
    cpu_milli: int | None = None
    memory_bytes: int | None = None
    terms: tuple[Terms, Terms] | None = None
    """For CPU and for memory."""
    zones: Mapping[str, ZoneFigures] = {}
    warnings: tuple[str, ...] = ()
    mid: tuple[MidTerms, MidTerms] | None = None
    """For CPU and for memory, where the node offers Mid resources."""

    @property
    def degraded(self) -> bool:
        return self.cause is not None


def fresh_until(updated_at: float, strategy: ColocationStrategy) -> float:
    """Return the time at which a report becomes too old to offer anything by."""
    return updated_at + strategy.degrade_time_minutes * 60


def silent_after_seconds(usage: NodeUsage | None, strategy: ColocationStrategy) -> float:
    """Return the age of a report at which the agent is taken for dead, so that nothing would limit a new batch pod."""
    interval_seconds = max(strategy.metric_report_interval_seconds, usage.report_interval_seconds if usage else 0)
    return max(_SILENT_AFTER_SECONDS, _SILENT_AFTER_REPORTS * interval_seconds)


def why_degraded(usage: NodeUsage | None, strategy: ColocationStrategy, now: float) -> Degraded | None:
    """Return why the strategy or the report rules out an offer, without a look at the node's pods."""
    if not strategy.enable:
        return Degraded.NOT_ENABLED
    if usage is None:
        return Degraded.NO_REPORT
    if usage.updated_at is None:
        return Degraded.NO_UPDATE_TIME
    if now > fresh_until(usage.updated_at, strategy):
        return Degraded.STALE
    if usage.updated_at > now + MAX_FUTURE_SECONDS:
        return Degraded.FROM_THE_FUTURE
    if usage.system is None:
        return Degraded.NO_NODE_FIGURES
    return Degraded.NOT_ENFORCED if usage.enforces is False and not strategy.allow_unlimited_pods else None


class _Load(Struct, gc=False):
    """The services and dangling entries that take room from batch pods."""

    measured: list[tuple[Pod, Nanos]] = []
    unmeasured: list[Pod] = []
    dangling: list[Nanos] = []


def _load_on(state: NodeState, usage: NodeUsage, uses_priority_bands: bool) -> _Load | None:
    """Match the node's live pods with the report's entries. None if a pod cannot be read."""
    load, unmatched = _Load(), dict(usage.pods)
    for pod in state.pods.values():
        if pod.reserved_for or pod.phase not in LIVE_PHASES:
            continue
        if pod.unreadable:
            return None
        used = unmatched.pop(pod.key, None)
        if priority_class(pod, uses_priority_bands) in BATCH_CLASSES:
            continue
        if used is None:
            load.unmeasured.append(pod)
        else:
            load.measured.append((pod, used))
    for key in usage.batch_pods:
        unmatched.pop(key, None)
    load.dangling.extend(unmatched.values())
    return load


def _charges(measured: list[tuple[Pod, Nanos]], resource: int, policy: str) -> list[int]:
    """Return what each measured service counts as, under the calculate policy."""
    if policy == REQUEST:
        return [pod.shape.declared_nanos[resource] for pod, _ in measured]
    if policy == MAX_USAGE_REQUEST:
        return [max(pod.shape.declared_nanos[resource], used[resource]) for pod, used in measured]
    if resource == 0:  # nothing else may run on an LSE pod's CPUs, however idle they are
        return [pod.shape.declared_nanos[0] if pod.labels.get(QOS_LABEL) == "LSE" else use[0] for pod, use in measured]
    return [used[resource] for _, used in measured]


def _split(charges: list[int], positions: list[tuple[int, ...]], zone_count: int) -> list[int]:
    """Return each zone's part of the charges. Every charge is divided and rounded on its own."""
    everywhere, per_zone = 0, [0] * zone_count
    for charge, named in zip(charges, positions, strict=True):
        if named:
            for position in set(named):
                per_zone[position] += share(charge, len(named))
        else:
            everywhere += share(charge, zone_count)
    return [everywhere + own for own in per_zone]


def _positions(pod: Pod, zone_count: int, warnings: list[str]) -> tuple[int, ...]:
    annotation = pod.annotations.get(RESOURCE_STATUS_ANNOTATION)
    if not annotation:
        return ()
    named = zone_positions(annotation)
    if named is None:
        warnings.append(f"annotation {RESOURCE_STATUS_ANNOTATION} of pod {pod.key} is ignored: it is malformed")
    return tuple(position for position in named or () if 0 <= position < zone_count)


def zones_of(state: NodeState) -> tuple[TopologyZone, ...]:
    """Return the zones of the node's NodeResourceTopology. Raises `BadInput` if they cannot be read."""
    report = state.reports.get(NODE_RESOURCE_TOPOLOGIES.id)
    return () if report is None else topology_zones(report.raw)


def _zone_figures(
    state: NodeState, load: _Load, node_terms: tuple[Terms, Terms], warnings: list[str]
) -> dict[str, ZoneFigures]:
    try:
        zones = zones_of(state)
    except BadInput as error:
        warnings.append(f"no zone figures: the NodeResourceTopology cannot be read: {error}")
        return {}
    if not any(zone.lists_cpu_or_memory for zone in zones):
        return {}
    count = len(zones)
    measured_at = [_positions(pod, count, warnings) for pod, _ in load.measured]
    unmeasured_at = [_positions(pod, count, warnings) for pod in load.unmeasured]

    def terms_for(resource: int) -> list[Terms]:
        node = node_terms[resource]
        measured = _split(_charges(load.measured, resource, node.policy), measured_at, count)
        unmeasured = _split([pod.shape.declared_nanos[resource] for pod in load.unmeasured], unmeasured_at, count)
        dangling = 0 if node.policy == REQUEST else sum(share(used[resource], count) for used in load.dangling)
        zone_terms = [
            Terms(
                unit_nanos=node.unit_nanos,
                policy=node.policy,
                capacity=zone.allocatable[resource],
                reclaim_percent=node.reclaim_percent,
                cap_percent=node.cap_percent,
                system=share(node.system, count),
                reserved=share(node.reserved, count),
                measured_pods=measured[position],
                unmeasured_pods=unmeasured[position],
                dangling=dangling,
                ratio=node.ratio,
                unpinned=None if node.unpinned is None else min(node.unpinned, zone.available_cpu_milli),
            )
            for position, zone in enumerate(zones)
        ]
        return [with_share_of_forecast(terms, node, count) for terms in zone_terms]

    return {
        zone.name: ZoneFigures(cpu.published, memory.published, (cpu, memory))
        for zone, cpu, memory in zip(zones, terms_for(0), terms_for(1), strict=True)
    }


def figures(state: NodeState, policy: Policy, now: float) -> Figures:
    """Calculate what the node offers now."""
    node, usage = state.node, state.usage
    layered = policy.colocation.for_node(node)
    strategy = layered.strategy
    reported_at = usage.updated_at if usage else None
    cause = why_degraded(usage, strategy, now)
    lacks = [f"its agent says: {lack}" for lack in usage.lacks] if usage and strategy.enable else []
    if cause or usage is None or usage.system is None:
        return Figures(layered, reported_at, cause, warnings=(*layered.warnings, *lacks))
    uses_priority_bands = policy.colocation.uses_priority_bands
    load = _load_on(state, usage, uses_priority_bands)
    if load is None:
        return Figures(layered, reported_at, Degraded.UNREADABLE_POD, warnings=layered.warnings)
    adjustments, system = adjustments_of(node), usage.system

    def terms_for(resource: int, policy: str, reclaim_percent: int, cap_percent: int | None, ratio: float) -> Terms:
        capacity = node.capacity_nanos[resource]
        # Under maxUsageRequest Koordinator charges the node, though not its zones, nothing for an unmeasured pod.
        unmeasured = () if policy == MAX_USAGE_REQUEST else load.unmeasured
        return Terms(
            unit_nanos=UNIT_NANOS[resource],
            policy=policy,
            capacity=capacity,
            reclaim_percent=reclaim_percent,
            cap_percent=cap_percent,
            system=0 if policy == REQUEST else system[resource] + usage.host_services[resource],
            reserved=max(capacity - node.allocatable_nanos[resource], adjustments.reserved[resource], 0),
            measured_pods=sum(_charges(load.measured, resource, policy)),
            unmeasured_pods=sum(pod.shape.declared_nanos[resource] for pod in unmeasured),
            dangling=0 if policy == REQUEST else sum(used[resource] for used in load.dangling),
            ratio=ratio,
            third_party=adjustments.third_party[resource],
        )

    cpu = terms_for(
        0,
        strategy.cpu_calculate_policy,
        strategy.cpu_reclaim_threshold_percent,
        strategy.batch_cpu_threshold_percent,
        adjustments.cpu_ratio,
    )
    memory = terms_for(
        1,
        strategy.memory_calculate_policy,
        strategy.memory_reclaim_threshold_percent,
        strategy.batch_memory_threshold_percent,
        1.0,
    )
    if (shared_milli := shared_cpus_left_milli(state, policy)) is not None:
        cpu = replace(cpu, unpinned=shared_milli)
    mid = None
    if offers_mid(strategy, usage):
        mid = mid_terms(state, usage, strategy, (cpu.reserved, memory.reserved), uses_priority_bands)
    if strategy.predicts:
        cpu, memory = with_forecasts((cpu, memory), state, usage, strategy, policy)
    warnings = [*layered.warnings, *adjustments.warnings, *lacks]
    if (
        mid is None
        and MID_OWNER_ANNOTATION not in node.annotations
        and node.allocatable.get(MID_CPU, 0) + node.allocatable.get(MID_MEMORY, 0)
    ):
        warnings.append("its Mid figures are not berthd's, which offers none there and places no Mid pod by them")
    zones = _zone_figures(state, load, (cpu, memory), warnings)
    return Figures(
        layered, reported_at, None, cpu.published, memory.published, (cpu, memory), zones, tuple(warnings), mid
    )
