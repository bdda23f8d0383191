"""PodGroups of Volcano, Gödel and coscheduling, read into one value; and PriorityClasses."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct, field

from berthd.model.annotations import pod_annotation
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import Quantity, Resources, parse_resources
from berthd.model.formats.selectors import EVERYTHING, NodeSelector
from berthd.model.formats.wire import Condition, ObjectMeta, Wire, decode
from berthd.model.kinds import Change, Kind
from berthd.model.pod import Pod
from berthd.model.shape import NodeRule

ALLOW_PREEMPTION = pod_annotation("yunikorn.apache.org/allow-preemption")

_TASK = pod_annotation("volcano.sh/task-spec")
_GROUP_NAME = pod_annotation("scheduling.k8s.io/group-name")
_VOLCANO_GROUP_NAME = pod_annotation("scheduling.volcano.sh/group-name")
_GODEL_GROUP = pod_annotation("godel.bytedance.com/pod-group-name")


class GroupStatus(Struct, frozen=True, gc=False):
    phase: str = ""
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    unschedulable: str = ""
    """The message of a true `Unschedulable` condition."""


class PodGroup(Struct, frozen=True, gc=False):
    key: str
    uid: str
    created_at: float
    min_member: int
    min_task_member: Mapping[str, int]
    min_resources: Resources
    queue: str
    priority_class: str
    required_keys: tuple[str, ...]
    """Node labels in whose value all members must agree."""
    preferred_keys: tuple[str, ...]
    node_rule: NodeRule | None
    unsupported: str
    """A constraint that berthd cannot evaluate."""
    status: GroupStatus

    @property
    def namespace(self) -> str:
        return self.key.partition("/")[0]

    @property
    def phase(self) -> str:
        return self.status.phase

    @property
    def binds_together(self) -> bool:
        """Volcano's controller gives lone pods a group of one, which changes nothing about them."""
        return self.min_member > 1 or sum(self.min_task_member.values()) > 1

    def tasks_short(self, members: Iterable[Pod]) -> dict[str, int]:
        """By task, how many more members it needs."""
        short = dict(self.min_task_member)
        for pod in members if short else ():
            if (task := task_of(pod)) in short:
                short[task] -= 1
        return {task: count for task, count in short.items() if count > 0}

    def members_short(self, members: list[Pod]) -> int:
        return max(self.min_member - len(members), sum(self.tasks_short(members).values()))


class _Term(Wire):
    topology_key: str = ""


class _Terms(Wire):
    required: tuple[_Term, ...] = ()
    preferred: tuple[_Term, ...] = ()
    node_selector: NodeSelector | None = None


class _Affinity(Wire):
    pod_group_affinity: _Terms = field(default_factory=_Terms)
    pod_group_anti_affinity: _Terms = field(default_factory=_Terms)


class _NetworkTopology(Wire):
    mode: str = "hard"


class _Spec(Wire):
    min_member: int = 0
    min_task_member: dict[str, int] = {}
    min_resources: dict[str, Quantity] = {}
    queue: str = ""
    priority_class_name: str = ""
    affinity: _Affinity = field(default_factory=_Affinity)
    network_topology: _NetworkTopology | None = None
    sub_group_policy: tuple[Any, ...] = ()


class _Status(Wire):
    phase: str = ""
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    conditions: tuple[Condition, ...] = ()


class _GroupJson(Wire):
    metadata: ObjectMeta
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)


def _unsupported(spec: _Spec) -> str:
    if spec.network_topology and spec.network_topology.mode == "hard":
        return "networkTopology"
    if spec.affinity.pod_group_anti_affinity.required:
        return "podGroupAntiAffinity"
    return "subGroupPolicy" if spec.sub_group_policy else ""


def read_group(raw: bytes) -> PodGroup:
    wire = decode(raw, _GroupJson)
    meta, spec, status, affinity = wire.metadata, wire.spec, wire.status, wire.spec.affinity.pod_group_affinity
    if min((spec.min_member, *spec.min_task_member.values())) < 0:
        raise BadInput("minMember and minTaskMember may not be negative")
    # Volcano's job controller also writes the names that a ResourceQuota uses.
    asked = {
        name.removeprefix("requests."): amount
        for name, amount in spec.min_resources.items()
        if not name.startswith(("limits.", "count/"))
    }
    terms = affinity.node_selector.terms() if affinity.node_selector else ()
    stuck = (each.message for each in status.conditions if (each.type, each.status) == ("Unschedulable", "True"))
    return PodGroup(
        key=meta.key,
        uid=meta.uid,
        created_at=meta.created_at,
        min_member=spec.min_member,
        min_task_member=spec.min_task_member,
        min_resources={name: amount for name, amount in parse_resources(asked).items() if amount},
        queue=spec.queue,
        priority_class=spec.priority_class_name,
        required_keys=tuple(term.topology_key for term in affinity.required if term.topology_key),
        preferred_keys=tuple(term.topology_key for term in affinity.preferred if term.topology_key),
        node_rule=NodeRule(EVERYTHING, terms) if terms else None,
        unsupported=_unsupported(spec),
        status=GroupStatus(status.phase, status.running, status.succeeded, status.failed, next(stuck, "")),
    )


def _group_kind(group: str, version: str) -> Kind[PodGroup]:
    return Kind("PodGroup", group, (version,), "podgroups", True, read_group, Change.GROUPS, custom=True)


VOLCANO_GROUPS = _group_kind("scheduling.volcano.sh", "v1beta1")
GODEL_GROUPS = _group_kind("scheduling.godel.kubewharf.io", "v1alpha1")
COSCHEDULING_GROUPS = _group_kind("scheduling.x-k8s.io", "v1alpha1")
POD_GROUP_KINDS = (VOLCANO_GROUPS, GODEL_GROUPS, COSCHEDULING_GROUPS)

GroupName = tuple[Kind[PodGroup], str]
"""A PodGroup's kind and `namespace/name`."""


def group_named_by(pod: Pod) -> GroupName | None:
    labels, annotations = pod.labels, pod.annotations
    if annotations:
        if name := annotations.get(_GROUP_NAME) or annotations.get(_VOLCANO_GROUP_NAME):
            return VOLCANO_GROUPS, f"{pod.namespace}/{name}"
        if name := annotations.get(_GODEL_GROUP):
            return GODEL_GROUPS, f"{pod.namespace}/{name}"
    if name := labels.get("scheduling.x-k8s.io/pod-group"):
        return COSCHEDULING_GROUPS, f"{pod.namespace}/{name}"
    return (GODEL_GROUPS, f"{pod.namespace}/{name}") if (name := labels.get(_GODEL_GROUP)) else None


def task_of(pod: Pod) -> str:
    return pod.annotations.get(_TASK) or pod.labels.get(_TASK, "")


class PriorityClass(Struct, frozen=True, gc=False):
    value: int
    opts_out: bool
    """Its pods would rather not be preempted."""
    preemption_policy: str


class _PriorityClassJson(Wire):
    metadata: ObjectMeta
    value: int = 0
    preemption_policy: str = "PreemptLowerPriority"


def read_priority_class(raw: bytes) -> PriorityClass:
    wire = decode(raw, _PriorityClassJson)
    opts_out = wire.metadata.annotations.get(ALLOW_PREEMPTION, "").lower() == "false"
    return PriorityClass(wire.value, opts_out, wire.preemption_policy)


PRIORITY_CLASSES = Kind(
    "PriorityClass", "scheduling.k8s.io", ("v1",), "priorityclasses", False, read_priority_class, Change.GROUPS
)

GROUP_KINDS: tuple[Kind[Any], ...] = (*POD_GROUP_KINDS, PRIORITY_CLASSES)
