"""The results of preemption: a plan, or the reason why there is none."""

from collections import Counter

from msgspec import Struct

from berthd.decide.refusal import Refusal
from berthd.decide.steps import Cause, Transaction
from berthd.model.formats.quantity import format_amount
from berthd.model.formats.times import format_duration
from berthd.model.pod import Pod
from berthd.model.replies.plans import SparedPod


class PreemptionPlan(Struct, frozen=True):
    """Whom to evict, and for whom. There may be no victims, since the pods that are leaving anyway can be enough."""

    cause: Cause
    preemptors: tuple[tuple[Pod, str], ...]
    """Each pending pod with its node; several for a gang."""
    victims: tuple[tuple[Pod, Pod], ...]
    """Each with the preemptor that it leaves for."""
    transaction: Transaction
    spared: tuple[SparedPod, ...]
    reasons: dict[str, str] = {}
    """Why each victim has to go, by its key. A round fills it in before it applies the plan."""


class Declined(Refusal, frozen=True):
    why: str
    is_routine: bool = False
    """It goes without saying, as for a cluster that does not use priorities."""

    def summary(self) -> str:
        return self.why


SWITCHED_OFF = Declined("preemption is switched off", is_routine=True)
NOBODY_LOWER = Declined("no pod has a lower priority", is_routine=True)
INCURABLE = Declined("no eviction would help", is_routine=True)
FITS = Declined("it fits without preemption", is_routine=True)
UNSETTLED = Declined("it is expected to fit once a node's NUMA state is known")
NEVER = Declined("its preemptionPolicy is Never")


class TooYoung(Refusal, frozen=True):
    delay_seconds: float
    until: float

    def summary(self) -> str:
        return "it is younger than its queue's preemption delay"

    def figures(self) -> str:
        return format_duration(self.delay_seconds)


class NoGuarantee(Refusal, frozen=True):
    queue: str

    def summary(self) -> str:
        return f"queue {self.queue} is guaranteed nothing that it asks for"


class AboveGuarantee(Refusal, frozen=True):
    queue: str
    resource: str
    over: int
    entitlement: str = "guarantee"
    """`share`, where weights or a deserved amount make that something else."""

    def summary(self) -> str:
        return f"it would take queue {self.queue} above its {self.entitlement} of {self.resource}"

    def figures(self) -> str:
        return f"by {format_amount(self.resource, self.over)}"


class NoVictims(Refusal, frozen=True):
    spared: tuple[SparedPod, ...] = ()

    def summary(self) -> str:
        return "the pods that may be evicted would not make room"

    def figures(self) -> str:
        reasons = Counter((pod.node, pod.why) for pod in self.spared).most_common(4)
        return "; ".join(f"{count} on {node}: {why}" for (node, why), count in reasons)


class RoomIsHeld(Refusal, frozen=True):
    """Room is held for the pod, and will be enough."""

    node: str
    leaving: int

    def summary(self) -> str:
        return "room is held for it"

    def figures(self) -> str:
        return f"on {self.node}, which {self.leaving} {'pod is' if self.leaving == 1 else 'pods are'} leaving"
