"""Reads the PodGroups of Volcano, Gödel, coscheduling and Koordinator, whose fields do not clash."""

from msgspec import field

from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import Quantity, parse_resources
from berthd.model.formats.selectors import EVERYTHING, LabelSelector, NodeSelector, read_selector
from berthd.model.formats.wire import Condition, ObjectMeta, Wire, decode
from berthd.model.groups.koordinator import partners_in
from berthd.model.groups.pod_group import GroupStatus, PodGroup, SubGroupPolicy, TierRule, TopologyRule
from berthd.model.kinds import Change, Kind
from berthd.model.shape import NodeRule


class _GroupTerm(Wire):
    topology_key: str = ""


class _GroupTerms(Wire):
    required: tuple[_GroupTerm, ...] = ()
    preferred: tuple[_GroupTerm, ...] = ()
    node_selector: NodeSelector | None = None


class _GroupAffinity(Wire):
    pod_group_affinity: _GroupTerms = field(default_factory=_GroupTerms)
    pod_group_anti_affinity: _GroupTerms = field(default_factory=_GroupTerms)


class _NetworkTopology(Wire):
    mode: str = "hard"
    highest_tier_allowed: int | None = None
    highest_tier_name: str = ""


class _SubGroupJson(Wire):
    name: str = ""
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    sub_group_size: int = 1
    min_sub_groups: int = 0
    network_topology: _NetworkTopology | None = None


class _GroupSpec(Wire):
    min_member: int = 0
    min_task_member: dict[str, int] = {}
    min_resources: dict[str, Quantity] = {}
    queue: str = ""
    priority_class_name: str = ""
    affinity: _GroupAffinity = field(default_factory=_GroupAffinity)
    network_topology: _NetworkTopology | None = None
    sub_group_policy: tuple[_SubGroupJson, ...] = ()


class _GroupStatusJson(Wire):
    phase: str = ""
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    conditions: tuple[Condition, ...] = ()


class _GroupJson(Wire):
    metadata: ObjectMeta
    spec: _GroupSpec = field(default_factory=_GroupSpec)
    status: _GroupStatusJson = field(default_factory=_GroupStatusJson)


def _tier_rule(wire: _NetworkTopology | None) -> TierRule | None:
    if wire is None:
        return None
    if wire.mode not in ("hard", "soft"):
        raise BadInput("networkTopology.mode must be hard or soft")
    return TierRule(wire.mode == "hard", wire.highest_tier_allowed, wire.highest_tier_name)


def _subgroup_policy(wire: _SubGroupJson) -> SubGroupPolicy:
    if wire.sub_group_size < 1 or wire.min_sub_groups < 0:
        raise BadInput("subGroupSize must be at least 1, and minSubGroups may not be negative")
    selector = read_selector(wire.label_selector) if wire.label_selector else EVERYTHING
    topology = TopologyRule(tiers=_tier_rule(wire.network_topology))
    return SubGroupPolicy(
        wire.name, selector, wire.match_label_keys, wire.sub_group_size, wire.min_sub_groups, topology
    )


def read_group(raw: bytes) -> PodGroup:
    wire = decode(raw, _GroupJson)
    meta, spec, status, affinity = wire.metadata, wire.spec, wire.status, wire.spec.affinity.pod_group_affinity
    if min((spec.min_member, *spec.min_task_member.values())) < 0:
        raise BadInput("minMember and minTaskMember may not be negative")
    # Volcano's job controller also writes the names that a ResourceQuota uses.
    requests = {
        name.removeprefix("requests."): amount
        for name, amount in spec.min_resources.items()
        if not name.startswith(("limits.", "count/"))
    }
    # For an elastic job that controller writes each task's replicas, which are then no minimums.
    is_elastic = spec.min_member < sum(spec.min_task_member.values())
    terms = affinity.node_selector.terms() if affinity.node_selector else ()
    stuck = (found.message for found in status.conditions if (found.type, found.status) == ("Unschedulable", "True"))
    return PodGroup(
        key=meta.key,
        uid=meta.uid,
        created_at=meta.created_at,
        min_member=spec.min_member,
        min_task_member={} if is_elastic else spec.min_task_member,
        min_resources={name: amount for name, amount in parse_resources(requests).items() if amount},
        queue=spec.queue,
        priority_class=spec.priority_class_name,
        topology=TopologyRule(
            tuple(term.topology_key for term in affinity.required if term.topology_key),
            tuple(term.topology_key for term in affinity.preferred if term.topology_key),
            _tier_rule(spec.network_topology),
        ),
        subgroup_policies=tuple(map(_subgroup_policy, spec.sub_group_policy)),
        node_rule=NodeRule(EVERYTHING, terms) if terms else None,
        partners=partners_in(meta.annotations, meta.key),
        unsupported="podGroupAntiAffinity" if spec.affinity.pod_group_anti_affinity.required else "",
        status=GroupStatus(status.phase, status.running, status.succeeded, status.failed, next(stuck, "")),
    )


def _group_kind(group: str, version: str) -> Kind[PodGroup]:
    return Kind("PodGroup", group, (version,), "podgroups", True, read_group, Change.GROUPS, custom=True)


VOLCANO_GROUPS = _group_kind("scheduling.volcano.sh", "v1beta1")
GODEL_GROUPS = _group_kind("scheduling.godel.kubewharf.io", "v1alpha1")
COSCHEDULING_GROUPS = _group_kind("scheduling.x-k8s.io", "v1alpha1")
KOORDINATOR_GROUPS = _group_kind("scheduling.sigs.k8s.io", "v1alpha1")
