"""Reads YuniKorn's task groups, which one of an application's pods declares for all of them."""

from functools import lru_cache
from typing import Any

import msgspec

from berthd.model.annotations import pod_annotation
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import Quantity
from berthd.model.formats.wire import Wire, decode
from berthd.model.groups.koordinator import parse_count
from berthd.model.groups.pod_group import YUNIKORN_TASK, PodGroup, TaskTemplate
from berthd.model.pod import Pod, read_pod
from berthd.model.queues.tree import application_of

TASK_GROUPS = pod_annotation("yunikorn.apache.org/task-groups")
_PARAMETERS = pod_annotation("yunikorn.apache.org/schedulingPolicyParameters")

SLOT = "slot/"
_DEFAULT_SLOT_SECONDS = 900
_MOST_MEMBERS = 10_000
_QUEUE_LABELS = ("yunikorn.apache.org/", "queue", "applicationId", "spark-app-selector")


class _TaskGroupJson(Wire):
    name: str
    min_member: int
    min_resource: dict[str, Quantity] = {}
    labels: dict[str, str] = {}
    node_selector: dict[str, str] = {}
    tolerations: tuple[Any, ...] = ()
    affinity: Any = None
    topology_spread_constraints: tuple[Any, ...] = ()


def _template(task: _TaskGroupJson, pod: Pod) -> TaskTemplate:
    """Describe a member of the task, in the declaring pod's application and queue and with its priority."""
    labels = {name: value for name, value in pod.labels.items() if name.startswith(_QUEUE_LABELS)} | task.labels
    annotations = {name: value for name, value in pod.annotations.items() if name.startswith(_QUEUE_LABELS)}
    annotations |= {TASK_GROUPS: "", YUNIKORN_TASK: task.name}
    spec = {
        "schedulerName": pod.shape.scheduler,
        "priority": pod.shape.priority,
        "containers": [{"name": "slot", "resources": {"requests": task.min_resource}}],
        "nodeSelector": task.node_selector,
        "tolerations": task.tolerations,
        "affinity": task.affinity,
        "topologySpreadConstraints": task.topology_spread_constraints,
    }
    name = f"{pod.name}-{task.name}"
    metadata = {"name": name, "namespace": pod.namespace, "labels": labels, "annotations": annotations}
    manifest = msgspec.json.encode({"metadata": metadata, "spec": spec})
    template_pod(manifest)  # so that a bad quantity or selector is reported for the gang
    return TaskTemplate(task.name, manifest)


template_pod = lru_cache(maxsize=1024)(read_pod)


def slot_key(pod: Pod) -> str | None:
    """Return the beneficiary of the room that is held for the pod's task group, or None if it is in none."""
    task = pod.annotations.get(YUNIKORN_TASK)
    return f"{SLOT}{pod.namespace}/{application_of(pod)}/{task}" if task else None


def task_groups(key: str, pod: Pod) -> PodGroup | None:
    """Return the gang that the pod declares, or None if it only joins one."""
    text = pod.annotations.get(TASK_GROUPS)
    if not text:
        return None
    try:
        tasks = decode(text, tuple[_TaskGroupJson, ...])
        templates = tuple(_template(task, pod) for task in tasks)
    except BadInput as error:
        raise BadInput(f"{TASK_GROUPS}: {error}") from None
    minimums = {task.name: task.min_member for task in tasks}
    if (
        len(minimums) < len(tasks)
        or "" in minimums
        or min(minimums.values(), default=0) < 0
        or sum(minimums.values()) > _MOST_MEMBERS
    ):
        raise BadInput(
            f"{TASK_GROUPS}: each needs a name of its own, and minMember must add up to 0 to {_MOST_MEMBERS}"
        )
    parameters = dict(word.partition("=")[::2] for word in pod.annotations.get(_PARAMETERS, "").split())
    timeout = parse_count("placeholderTimeoutInSeconds", parameters.get("placeholderTimeoutInSeconds", "0"))
    return PodGroup(
        key,
        created_at=pod.created_at,
        min_member=sum(minimums.values()),
        min_task_member=minimums,
        is_declared_by_pods=True,
        templates=templates,
        slot_seconds=timeout or _DEFAULT_SLOT_SECONDS,
        is_soft=parameters.get("gangSchedulingStyle") != "Hard",
    )
