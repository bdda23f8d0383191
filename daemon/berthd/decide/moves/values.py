"""The values that a rescheduling plan is made of."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from enum import Enum

from msgspec import Struct

from berthd.decide.moves.history import workload_key
from berthd.model.devices.slices import DeviceId
from berthd.model.pod import Pod
from berthd.model.policy.rescheduling import BatchLimits, PlanLimits


class Move(Struct, frozen=True, gc=False):
    pod: Pod
    """As it runs on the node that it leaves."""
    to: str
    waits_for: str = ""
    """The disruption budget that must get a disruption back first."""


class Goal(Struct, frozen=True):
    """Moves off one node that gain something together. None starts unless all can be made."""

    node: str
    gain: str
    moves: tuple[Move, ...]
    makes_room_for: Pod | None = None
    frees_gpus: tuple[DeviceId, ...] = ()
    """The shared GPUs that it frees, on a node that stays in use."""


class Blame(Enum):
    """What a refusal is about, and so whether another target, or time, could answer it."""

    POD = "pod"
    SOURCE = "source"
    TARGET = "target"
    BUDGET = "budget"


class MoveRefusal(Struct, frozen=True, gc=False):
    checker: str
    blame: Blame
    why: str

    def __str__(self) -> str:
        return f"{self.checker}: {self.why}"


class Stay(Struct, frozen=True, gc=False):
    """Why the pods of one node that are not moved stay."""

    why: str
    pods: Mapping[str, MoveRefusal] = {}
    """By key, those that have a reason of their own."""


class MovePlan(Struct, frozen=True):
    goals: tuple[Goal, ...]
    """Valid in this order, one move at a time."""
    stays: Mapping[str, Stay]
    """By node."""


class PlanInputs(Struct, frozen=True):
    """What a plan depends on besides its session and policy."""

    pending: Sequence[Pod] = ()
    """The pods of every scheduler that have no node, most urgent first."""
    unfitting: Sequence[Pod] = ()
    """Those of them that berthd has tried, and that fit on no node."""
    earlier: Sequence[Goal] = ()
    """Of the policies that were planned before this one. The session shows them done."""
    plan_id: str = ""


class Tally:
    """Moves, counted in each of the ways that limits count them."""

    def __init__(self, limits: PlanLimits | BatchLimits) -> None:
        self._limits = limits
        self._counts: Counter[Hashable] = Counter()
        self._only_total_binds = limits.total <= min(limits.per_node, limits.per_namespace, limits.per_workload)

    def bounds(self, pod: Pod) -> tuple[tuple[tuple[str, Hashable], int], ...]:
        limits = self._limits
        if self._only_total_binds:
            return ((("total", None), limits.total),)
        return (
            (("total", None), limits.total),
            (("per_node", pod.node), limits.per_node),
            (("per_namespace", pod.namespace), limits.per_namespace),
            (("per_workload", workload_key(pod.namespace, pod.owner)), limits.per_workload),
        )

    def reached(self, pod: Pod) -> str:
        """Return the limit that leaves no room for moving the pod, if any."""
        for key, limit in self.bounds(pod):
            if self._counts[key] >= limit:
                return f"{key[0]} = {limit}"
        return ""

    def count(self, pod: Pod, times: int = 1) -> None:
        for key, _ in self.bounds(pod):
            self._counts[key] += times
