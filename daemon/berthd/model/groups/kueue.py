"""Reads the topology that Kueue's annotations ask for, and Kueue's Topology objects."""

from collections.abc import Mapping

from msgspec import field

from berthd.model.annotations import pod_annotation
from berthd.model.formats.wire import Wire, decode
from berthd.model.groups.koordinator import parse_count
from berthd.model.groups.pod_group import PodGroup, TopologyRule
from berthd.model.jobs import JobLimits, job_of
from berthd.model.kinds import Change, Kind
from berthd.model.pod import Pod

POD_GROUP_NAME = "kueue.x-k8s.io/pod-group-name"

_REQUIRED_TOPOLOGY = pod_annotation("kueue.x-k8s.io/podset-required-topology")
_PREFERRED_TOPOLOGY = pod_annotation("kueue.x-k8s.io/podset-preferred-topology")
_TOTAL_COUNT = pod_annotation("kueue.x-k8s.io/pod-group-total-count")
_POD_SET_GROUP = pod_annotation("kueue.x-k8s.io/podset-group-name")


def pod_set_of(pod: Pod) -> tuple[str, TopologyRule] | None:
    """Return the name of the pod's pod set and how close its pods must be, or None if it asks for no topology."""
    required, preferred = pod.annotations.get(_REQUIRED_TOPOLOGY), pod.annotations.get(_PREFERRED_TOPOLOGY)
    if not (required or preferred):
        return None
    name = pod.annotations.get(_POD_SET_GROUP) or pod.labels.get("kueue.x-k8s.io/podset", "")
    return name, TopologyRule((required,) if required else (), (preferred,) if preferred else ())


def pod_set_gang(key: str, pod: Pod, jobs: Mapping[str, JobLimits]) -> PodGroup:
    """Return the gang of a pod that asks for a topology and names no PodGroup: its pod group, or its owner's pods."""
    job, total = job_of(pod, jobs), pod.annotations.get(_TOTAL_COUNT)
    count = parse_count(_TOTAL_COUNT, total) if total else job.parallel_pods if job else 1
    return PodGroup(key, created_at=pod.created_at, min_member=count, is_declared_by_pods=True)


class _LevelJson(Wire):
    node_label: str


class _LevelsSpec(Wire):
    levels: tuple[_LevelJson, ...] = ()


class _LevelsJson(Wire):
    spec: _LevelsSpec = field(default_factory=_LevelsSpec)


def read_levels(raw: bytes) -> tuple[str, ...]:
    """Return the Topology's node labels, widest first."""
    return tuple(level.node_label for level in decode(raw, _LevelsJson).spec.levels)


KUEUE_TOPOLOGIES = Kind(
    "Topology",
    "kueue.x-k8s.io",
    ("v1beta2", "v1beta1", "v1alpha1"),
    "topologies",
    False,
    read_levels,
    Change.GROUPS,
    custom=True,
)
