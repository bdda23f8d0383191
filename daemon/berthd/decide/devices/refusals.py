"""Says why a pod's ResourceClaims keep it off a node, or off all of them."""

from typing import ClassVar

from berthd.decide.refusal import Refusal
from berthd.model.kinds import Change


class _DeviceRefusal(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.DEVICES | Change.POD_LEFT


class ResourceClaimUnusable(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.DEVICES
    why: str
    claim: str

    @property
    def condition_reason(self) -> str:
        return "WaitingForResourceClaim"

    def summary(self) -> str:
        return self.why

    def figures(self) -> str:
        return self.claim


class AllocatedElsewhere(_DeviceRefusal, frozen=True):
    claim: str

    def summary(self) -> str:
        return "a ResourceClaim is allocated devices that the node cannot use"

    def figures(self) -> str:
        return f"claim {self.claim}"


class NotEnoughDevices(_DeviceRefusal, frozen=True):
    """The request at which the search got furthest, and what became of the devices that it selects."""

    claim: str
    request: str
    device_class: str
    wanted: int | None
    """None for all that match."""
    matched: int
    taken: int = 0
    """By other claims, or with too little capacity or too few counters left."""
    tainted: int = 0
    needed_elsewhere: int = 0
    """By the pod's other requests."""
    constraint: str = ""
    constraint_allows: int = 0
    """The most that met the constraint together."""
    unsupported: str = ""
    """About devices of the node that berthd cannot read."""
    could_be_freed: bool = False

    @property
    def resolvable_by_preemption(self) -> bool:
        return self.could_be_freed

    def summary(self) -> str:
        return f"cannot allocate all claims: too few devices of class {self.device_class}"

    def figures(self) -> str:
        wanted = "all that match" if self.wanted is None else self.wanted
        counts = (
            (self.taken, "taken"),
            (self.tainted, "tainted"),
            (self.needed_elsewhere, "needed by its other requests"),
        )
        parts = [f"{self.matched} matched", *(f"{count} {fate}" for count, fate in counts if count)]
        if self.constraint:
            parts.append(f"at most {self.constraint_allows} meet {self.constraint}")
        if self.unsupported:
            parts.append(self.unsupported)
        return f"claim {self.claim}, request {self.request}, asks {wanted}: {', '.join(parts)}"


class DevicesBeingReleased(_DeviceRefusal, frozen=True):
    @property
    def is_transient(self) -> bool:
        return True

    @property
    def condition_reason(self) -> str:
        return "DevicesBeingReleased"

    def summary(self) -> str:
        return "its devices are still allocated to pods that have ended"


class AllocationFailed(_DeviceRefusal, frozen=True):
    """What kube-scheduler calls an error. berthd refuses the one node, and tries the others."""

    what: str
    detail: str

    def summary(self) -> str:
        return f"cannot allocate all claims: {self.what}"

    def figures(self) -> str:
        return self.detail
