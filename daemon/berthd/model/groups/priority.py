"""Reads PriorityClasses, which PodGroups name as pods do."""

from msgspec import Struct

from berthd.model.annotations import pod_annotation
from berthd.model.formats.wire import ObjectMeta, Wire, decode
from berthd.model.kinds import Change, Kind

ALLOW_PREEMPTION = pod_annotation("yunikorn.apache.org/allow-preemption")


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
