"""Reads Kubernetes' own gangs: the Workload of 1.35, and the PodGroup of 1.36 and later."""

from collections.abc import Mapping
from typing import Any

from msgspec import field

from berthd.model.formats.errors import BadInput
from berthd.model.formats.wire import ObjectMeta, Wire, decode
from berthd.model.groups.pod_group import PodGroup, TopologyRule
from berthd.model.kinds import Change, Kind

_GROUP = "scheduling.k8s.io"


class _GangPolicy(Wire):
    min_count: int = 0


class _SchedulingPolicy(Wire):
    gang: _GangPolicy = field(default_factory=_GangPolicy)

    @property
    def min_member(self) -> int:
        """The minimum, which is 0 for the `basic` policy."""
        if self.gang.min_count < 0:
            raise BadInput("minCount may not be negative")
        return self.gang.min_count


class _TopologyKey(Wire):
    key: str = ""


class _Constraints(Wire):
    topology: tuple[_TopologyKey, ...] = ()


class _NativeSpec(Wire):
    scheduling_policy: _SchedulingPolicy = field(default_factory=_SchedulingPolicy)
    scheduling_constraints: _Constraints = field(default_factory=_Constraints)
    priority_class_name: str = ""
    priority: int | None = None
    disruption_mode: str | dict[str, Any] = ""
    """`Pod` or `PodGroup` in 1.36; an object with the key `single` or `all` in 1.37."""


class _NativeJson(Wire):
    metadata: ObjectMeta
    spec: _NativeSpec = field(default_factory=_NativeSpec)


def read_native_group(raw: bytes) -> PodGroup:
    wire = decode(raw, _NativeJson)
    meta, spec, mode = wire.metadata, wire.spec, wire.spec.disruption_mode
    return PodGroup(
        meta.key,
        meta.uid,
        meta.created_at,
        spec.scheduling_policy.min_member,
        priority_class=spec.priority_class_name,
        priority=spec.priority,
        topology=TopologyRule(tuple(level.key for level in spec.scheduling_constraints.topology if level.key)),
        is_disrupted_whole="all" in mode if isinstance(mode, dict) else mode in ("PodGroup", "all"),
    )


class _WorkloadGroup(Wire):
    name: str = ""
    policy: _SchedulingPolicy = field(default_factory=_SchedulingPolicy)


class _WorkloadSpec(Wire):
    pod_groups: tuple[_WorkloadGroup, ...] = ()


class _WorkloadJson(Wire):
    metadata: ObjectMeta
    spec: _WorkloadSpec = field(default_factory=_WorkloadSpec)


def read_workload_minimums(raw: bytes) -> Mapping[str, int]:
    """Return the minimum of each of the Workload's pod groups, by name."""
    return {group.name: group.policy.min_member for group in decode(raw, _WorkloadJson).spec.pod_groups}


NATIVE_GROUPS = Kind(
    "PodGroup",
    _GROUP,
    ("v1beta1", "v1alpha3", "v1alpha2"),
    "podgroups",
    True,
    read_native_group,
    Change.GROUPS,
    custom=True,
)
NATIVE_WORKLOADS = Kind(
    "Workload", _GROUP, ("v1alpha1",), "workloads", True, read_workload_minimums, Change.GROUPS, custom=True
)
