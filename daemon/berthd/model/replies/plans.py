"""Plans, the differences between two plans, and the rescheduler's runs."""

from collections.abc import Mapping
from typing import Literal

from msgspec import field

from berthd.model.replies import Answer
from berthd.model.replies.events import MoveRecord
from berthd.model.replies.pod_groups import GangDifference, ReservationEntry


class AllocatedDevice(Answer, frozen=True):
    request: str
    driver: str
    pool: str
    device: str


class PlacementEntry(Answer, frozen=True):
    pod: str
    node: str
    cpusets: Mapping[str, str]
    devices: Mapping[str, list[AllocatedDevice]] = {}
    """By the name of each ResourceClaim."""


class PendingEntry(Answer, frozen=True):
    pod: str
    why: str


class SparedPod(Answer, frozen=True):
    pod: str
    node: str
    why: str


class PreemptionEntry(Answer, frozen=True):
    pod: str
    node: str
    victims: list[str]
    cause: str
    """Such as `priority`, `queue`, `daemonSet`, `systemCritical` or `gangDeadlock`."""
    spared: list[SparedPod] = []
    """The other pods on the node."""


class ZoneEntry(Answer, frozen=True):
    cpu_milli: int
    memory_bytes: int


class BatchEntry(Answer, frozen=True):
    degraded: bool
    cpu_milli: int | None
    memory_bytes: int | None
    zones: dict[str, ZoneEntry]


class MoveEntry(Answer, frozen=True):
    pod: str
    source: str = field(name="from")
    to: str


class PlannedMove(MoveEntry, frozen=True):
    batch: int
    waits_for: str
    """A disruption budget that must first get back what earlier moves take; else empty."""


class Gain(Answer, frozen=True):
    node: str
    what: str


class StayEntry(Answer, frozen=True):
    node: str
    why: str
    pods: dict[str, str]
    """The pods that have a reason of their own."""


class PolicyPlan(Answer, frozen=True):
    policy: str
    strategy: str
    summary: str
    gains: list[Gain]
    moves: list[PlannedMove]
    stays: list[StayEntry]


class ReliefEntry(Answer, frozen=True):
    pod: str
    node: str
    reason: str
    """`PressureRelief` or `BatchStarved`, as in the pod's Event."""
    why: str
    after_seconds: float
    """A plan sees one report. This is how long later ones must show the same before the pod is evicted."""


class ClusterPlan(Answer, frozen=True, omit_defaults=True):
    placements: list[PlacementEntry]
    pending: list[PendingEntry]
    preemptions: list[PreemptionEntry]
    moves: list[MoveEntry]
    batch: dict[str, BatchEntry]
    rescheduling: list[PolicyPlan] = []
    relief: list[ReliefEntry] = []
    reservations: list[ReservationEntry] = []


class Fate(Answer, frozen=True):
    outcome: str
    """`placed`, `pending`, `preempts`, `preempted`, `moved`, `evicted`, `stays` or `absent`."""
    node: str = ""
    detail: str = ""


class PodDifference(Answer, frozen=True):
    pod: str
    before: Fate
    after: Fate


class BatchDifference(Answer, frozen=True):
    node: str
    before: BatchEntry
    after: BatchEntry


class Differences(Answer, frozen=True):
    pods: list[PodDifference]
    batch: list[BatchDifference]
    gangs: list[GangDifference] = []


class WorkloadVerdict(Answer, frozen=True):
    """Whether an added workload would run, as a whole."""

    workload: str
    pods: int
    placed: int
    """How many of its pods the plan places at once."""
    outcome: str
    """`now`; `afterEvictions`; `later`, when other pods have ended; or `never`, not even on an empty cluster."""
    why: str
    victims: tuple[str, ...]


class ChangedPlan(ClusterPlan, frozen=True, kw_only=True):
    """The plan after a what-if change."""

    workloads: list[WorkloadVerdict]
    differences: Differences
    notes: list[str]


class Run(Answer, frozen=True):
    number: int
    """Rises with each run of this process."""
    policy: str
    trigger: str
    started_at: str
    state: Literal["planning", "moving", "done", "stopped", "dry run"] = "planning"
    message: str = ""
    finished_at: str | None = None
    results: dict[str, int] = {}
    """Its finished Movements, by phase."""
    waiting: dict[str, str] = {}
    """By pod: why its move does not start yet."""
    dropped: dict[str, str] = {}
    """By pod: why its move was given up before anything was done."""
    plan: PolicyPlan | None = None


class Moves(Answer, frozen=True):
    moves: list[MoveRecord]
    queued: tuple[str, ...]
    runs: tuple[Run, ...]


class Accepted(Answer, frozen=True):
    policy: str
    after_run: int
    """The run that answers this request has a higher number."""
