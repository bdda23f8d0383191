"""The reasons why a pod's volumes keep it off a node, or off all of them."""

from enum import Enum
from typing import ClassVar

from berthd.decide.refusal import UNSCHEDULABLE, Refusal
from berthd.model.formats.quantity import format_amount
from berthd.model.kinds import Change
from berthd.model.node import HOSTNAME_LABEL
from berthd.model.shape import NodeRule
from berthd.model.storage import Need

VOLUME_UNAVAILABLE = "VolumeUnavailable"
"""The `PodScheduled` reason where buying a node would not help."""


class _VolumeRefusal(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.STORAGE | Change.POD_LEFT

    @property
    def condition_reason(self) -> str:
        return VOLUME_UNAVAILABLE


class Fault(Enum):
    MISSING = "PersistentVolumeClaim not found"
    NOT_CREATED_YET = "waiting for the ephemeral volume controller to create the PersistentVolumeClaim"
    NOT_OWNED = "an ephemeral volume's PersistentVolumeClaim was not created for this pod"
    TERMINATING = "PersistentVolumeClaim is being deleted"
    VOLUME_MISSING = "PersistentVolumeClaim is bound to a PersistentVolume that does not exist"
    CLASS_MISSING = "StorageClass not found"
    NOT_BOUND = "pod has unbound immediate PersistentVolumeClaims"
    STILL_BINDING = "waiting, with no room held, for a PersistentVolumeClaim that is slow to be bound"


class ClaimUnusable(_VolumeRefusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.STORAGE
    fault: Fault
    claim: str
    detail: str = ""

    def summary(self) -> str:
        return self.fault.value

    def figures(self) -> str:
        return f"claim {self.claim}{self.detail and ', '}{self.detail}"


def _described(rule: NodeRule) -> str:
    return " or ".join(",".join(map(str, term.match_expressions)) for term in rule.terms or ())


def _described_need(claim: str, need: Need) -> str:
    traits = [format_amount("storage", need.size_bytes), *sorted(need.access_modes)]
    traits += [trait for trait in (need.volume_mode, need.attributes_class) if trait not in ("", "Filesystem")]
    selector = f" with {need.selector}" if need.selector.requirements else ""
    return f"claim {claim} requests {' '.join(traits)} of class {need.storage_class}{selector}"


class DriverMissing(_VolumeRefusal, frozen=True):
    driver: str

    @property
    def condition_reason(self) -> str:
        return UNSCHEDULABLE  # a new node may well have the driver

    def summary(self) -> str:
        return f"{self.driver} CSI driver is not installed on the node"


class OutOfReach(_VolumeRefusal, frozen=True):
    volume: str
    rule: NodeRule

    @property
    def condition_reason(self) -> str:
        names_its_nodes = all(
            any((rule.key, rule.operator) == (HOSTNAME_LABEL, "In") for rule in term.match_expressions)
            for term in self.rule.terms or ()
        )
        return VOLUME_UNAVAILABLE if names_its_nodes else UNSCHEDULABLE

    def summary(self) -> str:
        return "didn't match PersistentVolume's node affinity"

    def figures(self) -> str:
        return f"volume {self.volume} needs {_described(self.rule)}"


class NoVolume(_VolumeRefusal, frozen=True):
    claim: str
    need: Need

    def summary(self) -> str:
        return "didn't find available persistent volumes to bind"

    def figures(self) -> str:
        return f"{_described_need(self.claim, self.need)}, which has no provisioner"


class SelectedElsewhere(_VolumeRefusal, frozen=True):
    claim: str
    node: str

    def summary(self) -> str:
        return "a PersistentVolumeClaim's volume is being provisioned for another node"

    def figures(self) -> str:
        return f"claim {self.claim}, for {self.node}"


class TopologyNotAllowed(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = _VolumeRefusal.requeue_events
    storage_class: str
    rule: NodeRule

    def summary(self) -> str:
        return "didn't match StorageClass's allowed topologies"

    def figures(self) -> str:
        return f"class {self.storage_class} allows {_described(self.rule)}"


class NoCapacity(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = _VolumeRefusal.requeue_events
    claim: str
    need: Need
    largest_bytes: int

    def summary(self) -> str:
        return "did not have enough free storage"

    def figures(self) -> str:
        offered = "no capacity is published"
        if self.largest_bytes >= 0:
            offered = f"at most {format_amount('storage', self.largest_bytes)} can be provisioned"
        return f"{_described_need(self.claim, self.need)}; {offered}"


class ClaimInUse(_VolumeRefusal, frozen=True):
    claim: str
    user: str
    used_here: bool

    @property
    def resolvable_by_preemption(self) -> bool:
        return self.used_here

    def summary(self) -> str:
        return "PersistentVolumeClaim with ReadWriteOncePod access mode is already in use"

    def figures(self) -> str:
        return f"claim {self.claim}, by {self.user}"


class AttachedElsewhere(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.POD_LEFT | Change.POD_ARRIVED
    claim: str
    user: str
    node: str

    def summary(self) -> str:
        return "PersistentVolumeClaim with ReadWriteOnce access mode is in use on another node"

    def figures(self) -> str:
        return f"claim {self.claim}, by {self.user} on {self.node}"


class DiskInUse(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.POD_LEFT
    disk: str
    user: str

    @property
    def resolvable_by_preemption(self) -> bool:
        return True

    def summary(self) -> str:
        return "an inline disk is in use on the node"

    def figures(self) -> str:
        return f"{self.disk}, by {self.user}"


class TooManyVolumes(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = _VolumeRefusal.requeue_events
    driver: str
    wanted: int
    used_by_pods: int
    detaching: int
    """Still attached, though no pod on the node uses them."""
    limit: int

    @property
    def resolvable_by_preemption(self) -> bool:
        return self.wanted + self.detaching <= self.limit

    def summary(self) -> str:
        return f"would exceed the max volume count of {self.driver}"

    def figures(self) -> str:
        return f"needs {self.wanted} more, {self.used_by_pods + self.detaching} of {self.limit} attached"
