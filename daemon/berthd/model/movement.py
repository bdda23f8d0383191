"""Reads and writes Movements, berthd's record of each pod that it moves, and reads Gödel's NMNodes.

A Movement is a stored format. Within `v1alpha1` fields may be added, and none may change its meaning.
"""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from msgspec import Struct, field

from berthd.model.formats.errors import BadInput
from berthd.model.formats.times import format_time, parse_time
from berthd.model.formats.wire import Condition, ObjectMeta, Wire, decode
from berthd.model.kinds import Kind
from berthd.model.pod import Owner, Pod


class Phase(Enum):
    EVICTING = "Evicting"
    """The target is held. The eviction may or may not have been sent."""
    EVICTED = "Evicted"
    SUCCEEDED = "Succeeded"
    MISPLACED = "Misplaced"
    """The replacement went to another node."""
    FAILED = "Failed"
    CANCELLED = "Cancelled"
    """Ended with the pod untouched."""

    @property
    def is_final(self) -> bool:
        return self not in (Phase.EVICTING, Phase.EVICTED)

    @property
    def is_failure(self) -> bool:
        return self in (Phase.MISPLACED, Phase.FAILED)


class PodReference(Wire):
    namespace: str
    name: str
    uid: str

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


def reference_to(pod: Pod) -> PodReference:
    return PodReference(pod.namespace, pod.name, pod.uid)


class MovementSpec(Wire, kw_only=True):
    policy: str
    plan: str
    pod: PodReference
    owner: Owner
    source: str = field(name="from")
    to: str
    reason: str = ""
    pod_labels: Mapping[str, str] = {}
    empties_source: bool = False
    makes_room_for: PodReference | None = None


class Movement(Struct, frozen=True, gc=False):
    name: str
    spec: MovementSpec
    phase: Phase
    started_at: float
    deadline: float
    message: str = ""
    finished_at: float | None = None
    replacement: PodReference | None = None
    landed_on: str = ""
    created_at: float = 0.0
    """By the API server's clock, which also dates the replacement."""

    def status(self) -> dict[str, Any]:
        """Return the Movement's status as a merge patch, in which None removes a field."""
        return {
            "phase": self.phase.value,
            "message": self.message,
            "startedAt": format_time(self.started_at),
            "deadline": format_time(self.deadline),
            "finishedAt": None if self.finished_at is None else format_time(self.finished_at),
            "replacement": self.replacement,
            "landedOn": self.landed_on or None,
        }

    def manifest(self) -> dict[str, Any]:
        return {
            "apiVersion": MOVEMENTS.api_version,
            "kind": MOVEMENTS.name,
            "metadata": {"name": self.name, "labels": {"berthd.io/policy": self.spec.policy}},
            "spec": self.spec,
            "status": {key: value for key, value in self.status().items() if value is not None},
        }


class _Status(Wire):
    phase: Phase
    started_at: str
    deadline: str
    message: str = ""
    finished_at: str | None = None
    replacement: PodReference | None = None
    landed_on: str = ""


class _MovementJson(Wire):
    metadata: ObjectMeta
    spec: MovementSpec
    status: _Status


def read_movement(raw: bytes) -> Movement:
    wire = decode(raw, _MovementJson)
    status = wire.status
    if status.phase.is_final and not status.finished_at:
        raise BadInput(f"status.finishedAt is missing, although the phase is {status.phase.value}")
    return Movement(
        name=wire.metadata.name,
        spec=wire.spec,
        phase=status.phase,
        started_at=parse_time(status.started_at),
        deadline=parse_time(status.deadline),
        message=status.message,
        finished_at=parse_time(status.finished_at) if status.finished_at and status.phase.is_final else None,
        replacement=status.replacement,
        landed_on=status.landed_on,
        created_at=wire.metadata.created_at,
    )


class ManagedNode(Struct, frozen=True, gc=False):
    """A machine as a node manager other than the kubelet, such as YARN's, reports it."""

    name: str
    ready: bool


class _ManagedStatus(Wire):
    node_condition: tuple[Condition, ...] = ()


class _ManagedJson(Wire):
    metadata: ObjectMeta
    status: _ManagedStatus = field(default_factory=_ManagedStatus)


def read_managed_node(raw: bytes) -> ManagedNode:
    wire = decode(raw, _ManagedJson)
    ready = all(condition.status == "True" for condition in wire.status.node_condition if condition.type == "Ready")
    return ManagedNode(wire.metadata.name, ready)


MOVEMENTS = Kind("Movement", "berthd.io", ("v1alpha1",), "movements", False, read_movement, custom=True)
NM_NODES = Kind("NMNode", "node.godel.kubewharf.io", ("v1alpha1",), "nmnodes", False, read_managed_node, custom=True)
MOVE_KINDS: tuple[Kind[Any], ...] = (MOVEMENTS, NM_NODES)
