"""Gangs: which one a pod joins, and the kinds of object that declare them. Each system has a reader in this folder."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from berthd.model.annotations import pod_annotation
from berthd.model.formats.errors import BadInput
from berthd.model.groups import kueue, yunikorn
from berthd.model.groups.custom import COSCHEDULING_GROUPS, GODEL_GROUPS, KOORDINATOR_GROUPS, VOLCANO_GROUPS
from berthd.model.groups.hypernodes import HYPERNODES
from berthd.model.groups.koordinator import koordinator_gang
from berthd.model.groups.native import NATIVE_GROUPS, NATIVE_WORKLOADS
from berthd.model.groups.pod_group import YUNIKORN_TASK, PodGroup, koordinator_gang_of
from berthd.model.groups.priority import ALLOW_PREEMPTION, PRIORITY_CLASSES
from berthd.model.jobs import JOBS
from berthd.model.kinds import Kind, Resource
from berthd.model.pod import Pod
from berthd.model.queues.tree import application_of

__all__ = [
    "ALLOW_PREEMPTION",
    "GODEL_GROUPS",
    "GROUP_KINDS",
    "KOORDINATOR_GROUPS",
    "NATIVE_GROUPS",
    "POD_GROUP_KINDS",
    "PRIORITY_CLASSES",
    "VOLCANO_GROUPS",
    "GroupName",
    "PodGroup",
    "declared_group",
    "group_named_by",
]

_GROUP_NAME = pod_annotation("scheduling.k8s.io/group-name")
_VOLCANO_GROUP_NAME = pod_annotation("scheduling.volcano.sh/group-name")
_GODEL_GROUP = pod_annotation("godel.bytedance.com/pod-group-name")

POD_GROUP_KINDS = (VOLCANO_GROUPS, GODEL_GROUPS, COSCHEDULING_GROUPS, KOORDINATOR_GROUPS, NATIVE_GROUPS)
GROUP_KINDS: tuple[Kind[Any], ...] = (
    *POD_GROUP_KINDS,
    NATIVE_WORKLOADS,
    HYPERNODES,
    kueue.KUEUE_TOPOLOGIES,
    PRIORITY_CLASSES,
    JOBS,
)

# These two are declared by pods alone. No server has such objects.
_TASK_GROUPS = Resource("TaskGroups", "yunikorn.apache.org", ("v1",), "taskgroups", True)
_POD_SETS = Resource("PodSet", "kueue.x-k8s.io", ("v1",), "podsets", True)

GroupName = tuple[Resource, str]
"""What declares a gang, and the gang's `namespace/name`."""


def group_named_by(pod: Pod) -> GroupName | None:
    """Return the gang that the pod joins. If it names several, the first in this function counts."""
    labels, annotations, shape = pod.labels, pod.annotations, pod.shape
    if shape.scheduling_group:
        return NATIVE_GROUPS, f"{pod.namespace}/{shape.scheduling_group}"
    if shape.workload_ref:
        return NATIVE_WORKLOADS, f"{pod.namespace}/{'.'.join(filter(None, shape.workload_ref))}"
    if annotations:
        if name := annotations.get(_GROUP_NAME) or annotations.get(_VOLCANO_GROUP_NAME):
            return VOLCANO_GROUPS, f"{pod.namespace}/{name}"
        if name := annotations.get(_GODEL_GROUP):
            return GODEL_GROUPS, f"{pod.namespace}/{name}"
    if name := labels.get("scheduling.x-k8s.io/pod-group"):
        return COSCHEDULING_GROUPS, f"{pod.namespace}/{name}"
    if name := labels.get(_GODEL_GROUP):
        return GODEL_GROUPS, f"{pod.namespace}/{name}"
    if name := koordinator_gang_of(pod):
        return KOORDINATOR_GROUPS, f"{pod.namespace}/{name}"
    if not annotations:
        return None
    if YUNIKORN_TASK in annotations or yunikorn.TASK_GROUPS in annotations:
        return _TASK_GROUPS, f"{pod.namespace}/{application_of(pod)}"
    if kueue.pod_set_of(pod):
        name = labels.get(kueue.POD_GROUP_NAME) or (pod.owner.name if pod.owner else pod.name)
        return _POD_SETS, f"{pod.namespace}/{name}"
    return None


def volcano_group_of(pod: Pod) -> str | None:
    """Return the key of the pod's Volcano PodGroup. It is quick for the many pods that have none."""
    annotations = pod.annotations
    name = group_named_by(pod) if _GROUP_NAME in annotations or _VOLCANO_GROUP_NAME in annotations else None
    return name[1] if name and name[0] is VOLCANO_GROUPS else None


def declared_group(
    name: GroupName, members: Iterable[Pod], objects: Callable[[Kind[Any]], Mapping[str, Any]]
) -> PodGroup | None:
    """Return the gang that has no PodGroup object, as its oldest member that says anything declares it."""
    source, key = name
    if source not in (NATIVE_WORKLOADS, KOORDINATOR_GROUPS, _TASK_GROUPS, _POD_SETS):
        return None
    for pod in sorted(members, key=lambda pod: (pod.finished, pod.created_at, pod.key)):
        try:
            if group := _declared_by(source, key, pod, objects):
                return group
        except BadInput as error:
            return PodGroup(key, is_declared_by_pods=True, unsupported=f"declaration ({error})")
    # YuniKorn places the members of a task group that nobody declares like any other pods.
    return PodGroup(key, is_declared_by_pods=True) if source is _TASK_GROUPS else None


def _declared_by(
    source: Resource, key: str, pod: Pod, objects: Callable[[Kind[Any]], Mapping[str, Any]]
) -> PodGroup | None:
    if source is KOORDINATOR_GROUPS:
        return koordinator_gang(key, pod)
    if source is _TASK_GROUPS:
        return yunikorn.task_groups(key, pod)
    if source is _POD_SETS:
        return kueue.pod_set_gang(key, pod, objects(JOBS))
    workload, group, _ = pod.shape.workload_ref
    minimum = (objects(NATIVE_WORKLOADS).get(f"{pod.namespace}/{workload}") or {}).get(group)
    return None if minimum is None else PodGroup(key, created_at=pod.created_at, min_member=minimum)
