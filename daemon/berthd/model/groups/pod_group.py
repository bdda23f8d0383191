"""The one value that every way of declaring a gang is read into."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from berthd.model.annotations import pod_annotation
from berthd.model.formats.quantity import Resources
from berthd.model.formats.selectors import Selector
from berthd.model.pod import Pod
from berthd.model.shape import NodeRule

_VOLCANO_TASK = pod_annotation("volcano.sh/task-spec")
_KOORDINATOR_GANG = pod_annotation("gang.scheduling.koordinator.sh/name")
YUNIKORN_TASK = pod_annotation("yunikorn.apache.org/task-group-name")


class TierRule(Struct, frozen=True, gc=False):
    """Volcano's `networkTopology`: the members go into one HyperNode of the lowest tier that holds them."""

    is_hard: bool
    highest_tier: int | None = None
    highest_tier_name: str = ""


class TopologyRule(Struct, frozen=True, gc=False):
    """How close to each other the members must be, or would like to be."""

    required_labels: tuple[str, ...] = ()
    """Node labels in whose value all members must agree."""
    preferred_labels: tuple[str, ...] = ()
    tiers: TierRule | None = None

    def __bool__(self) -> bool:
        return bool(self.required_labels or self.preferred_labels or self.tiers)

    def __and__(self, other: "TopologyRule") -> "TopologyRule":
        return TopologyRule(
            tuple(dict.fromkeys(self.required_labels + other.required_labels)),
            tuple(dict.fromkeys(self.preferred_labels + other.preferred_labels)),
            self.tiers or other.tiers,
        )


class SubGroupPolicy(Struct, frozen=True, gc=False):
    """Splits the members that match into smaller gangs, one for each combination of the labels' values."""

    name: str
    selector: Selector
    label_keys: tuple[str, ...]
    size: int
    min_subgroups: int
    topology: TopologyRule

    def subgroup_of(self, pod: Pod) -> str | None:
        if not self.selector.matches(pod.labels) or not all(key in pod.labels for key in self.label_keys):
            return None
        return "/".join((self.name, *(pod.labels[key] for key in self.label_keys)))


class TaskTemplate(Struct, frozen=True, gc=False):
    """What a task's members will look like, so that room can be held for those that do not exist yet."""

    task: str
    manifest: bytes


class GroupStatus(Struct, frozen=True, gc=False):
    phase: str = ""
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    unschedulable: str = ""
    """The message of a true `Unschedulable` condition."""


class PodGroup(Struct, frozen=True, gc=False):
    key: str
    uid: str = ""
    created_at: float = 0.0
    min_member: int = 0
    min_task_member: Mapping[str, int] = {}
    min_resources: Resources = {}
    queue: str = ""
    priority_class: str = ""
    priority: int | None = None
    """As the API server resolved it, for Kubernetes' own PodGroup."""
    topology: TopologyRule = TopologyRule()
    subgroup_policies: tuple[SubGroupPolicy, ...] = ()
    node_rule: NodeRule | None = None
    partners: tuple[str, ...] = ()
    """The keys of all the gangs that must start together, this one included; empty if it starts by itself."""
    is_merged: bool = False
    """It stands for all its partners, and each partner is one of its tasks."""
    is_disrupted_whole: bool = False
    """Even its members above the minimum may not be evicted singly."""
    is_declared_by_pods: bool = False
    """No object records how many members have finished."""
    templates: tuple[TaskTemplate, ...] = ()
    slot_seconds: float = 0.0
    """How long room is held for members that do not exist yet."""
    is_soft: bool = False
    """After waiting for `slot_seconds`, its members are placed one by one."""
    unsupported: str = ""
    """A constraint that berthd cannot evaluate."""
    status: GroupStatus = GroupStatus()

    @property
    def namespace(self) -> str:
        return self.key.partition("/")[0]

    @property
    def phase(self) -> str:
        return self.status.phase

    @property
    def binds_together(self) -> bool:
        """Whether it has more than one member to keep together. Volcano gives each lone pod a group of one."""
        if self.min_member > 1 or self.is_disrupted_whole or sum(self.min_task_member.values()) > 1:
            return True
        return any(policy.size > 1 or policy.min_subgroups > 1 for policy in self.subgroup_policies)

    def task_of(self, pod: Pod) -> str:
        if self.is_merged:
            return f"{pod.namespace}/{koordinator_gang_of(pod)}"
        annotations = pod.annotations
        return annotations.get(_VOLCANO_TASK) or pod.labels.get(_VOLCANO_TASK) or annotations.get(YUNIKORN_TASK, "")

    def tasks_short(self, members: Iterable[Pod]) -> dict[str, int]:
        """Return how many more members each task needs, for the tasks that need any."""
        short = dict(self.min_task_member)
        for pod in members if short else ():
            if (task := self.task_of(pod)) in short:
                short[task] -= 1
        return {task: count for task, count in short.items() if count > 0}

    def subgroups(self, members: Iterable[Pod]) -> dict[tuple[SubGroupPolicy, str], list[Pod]]:
        """Sort the members into subgroups. A pod belongs to the first policy that matches it, or to none."""
        found: dict[tuple[SubGroupPolicy, str], list[Pod]] = {}
        for pod in members if self.subgroup_policies else ():
            for policy in self.subgroup_policies:
                if (name := policy.subgroup_of(pod)) is not None:
                    found.setdefault((policy, name), []).append(pod)
                    break
        return found

    def members_short(self, members: list[Pod]) -> int:
        """Return the fewest members that must join these to reach every minimum; 0 or less if they reach them."""
        short = max(self.min_member - len(members), sum(self.tasks_short(members).values()))
        if not self.subgroup_policies:
            return short
        subgroups, for_subgroups = self.subgroups(members), 0
        for policy in self.subgroup_policies:
            sizes = [min(len(pods), policy.size) for (owner, _), pods in subgroups.items() if owner is policy]
            for_subgroups += policy.size * policy.min_subgroups - sum(sorted(sizes)[::-1][: policy.min_subgroups])
        return max(short, for_subgroups)


def koordinator_gang_of(pod: Pod) -> str:
    """Return the name of the Koordinator gang that the pod joins by a label or an annotation, or nothing."""
    return (
        pod.labels.get("pod-group.scheduling.sigs.k8s.io")
        or pod.labels.get("pod-group.scheduling.sigs.k8s.io/name")
        or pod.annotations.get(_KOORDINATOR_GANG, "")
    )
