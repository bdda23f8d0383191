"""Defines `[rescheduling]`: which running pods are moved, when, and how many at a time."""

import math
import re
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from msgspec import field

from berthd.model.formats.errors import BadInput, quoted, suggestion
from berthd.model.formats.quantity import CPU, MEMORY
from berthd.model.policy.base import Duration, Section, doc

_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?")
_TIME_OF_DAY = re.compile(r"([01]?[0-9]|2[0-3]):[0-5][0-9]")
_NAMED_RESOURCE = re.compile(r"hugepages-[0-9]+[A-Za-z]*|[a-z0-9][a-z0-9.-]*/[A-Za-z0-9][A-Za-z0-9._-]*")
_PLAIN_RESOURCES = (CPU, MEMORY, "ephemeral-storage", "pods")
_DAY_SECONDS = 86400
_LONGEST_SECONDS = 366 * _DAY_SECONDS


class StrategySettings(NamedTuple):
    """What the policy file needs to know of a strategy."""

    implementation: str
    """Its module in `decide/moves/strategies`, and its class."""
    default_threshold: float | None = None
    """None if it takes no `threshold`."""
    limits_measured_use: bool = False
    """Its `threshold` and `resources` are of measured use, and then bind the moves of every policy."""


STRATEGY_SETTINGS = {
    "bin-packing": StrategySettings("packing.Packing", default_threshold=0.5),
    "hot-nodes": StrategySettings("hot_nodes.HotNodes", default_threshold=0.8, limits_measured_use=True),
    "numa-defrag": StrategySettings("defrag.NumaDefrag"),
}

if TYPE_CHECKING:
    StrategyName = str
else:
    StrategyName = Literal[*STRATEGY_SETTINGS]

CheckerName = Literal[
    "protection", "budgets", "throttle", "group-throttle", "pending-pods", "bin-packing", "same-topology"
]


def _check_duration(key: str, seconds: float, least: float = 0.0) -> None:
    if not least <= seconds <= _LONGEST_SECONDS:
        raise BadInput(f"{key} is out of range (valid: {Duration(least)} to {Duration(_LONGEST_SECONDS)})")


class Throttle(Section, frozen=True):
    """How often the pods of one namespace that share a label's value may be moved."""

    label: Annotated[str, doc("The label's key. Pods without it pass.", min_length=1)]
    window: Annotated[Duration, doc("How far back moves count.")] = Duration(3600)
    moves: Annotated[int | None, doc("At most this many pods in the window (the `throttle` checker).")] = None
    plans: Annotated[int | None, doc("In at most this many plans (the `group-throttle` checker).")] = None
    can_be_preempted: Annotated[
        bool | None,
        doc("Only for pods with this value of `godel.bytedance.com/can-be-preempted`; wins over an entry without it."),
    ] = None

    def __post_init__(self) -> None:
        _check_duration("window", self.window)
        if (self.moves is None and self.plans is None) or min(self.moves or 0, self.plans or 0) < 0:
            raise BadInput("a throttle needs `moves` or `plans`, as a count of 0 or more")


class PlanLimits(Section, frozen=True):
    """How many moves one plan may hold. A node that a limit would leave half emptied is not touched."""

    total: Annotated[int, doc("In all. The next run goes on from there.", ge=1, le=1_000_000)] = 2500
    per_node: Annotated[int, doc("Off one node.", ge=1, le=1_000_000)] = 5000
    per_namespace: Annotated[int, doc("Of one namespace.", ge=1, le=1_000_000)] = 5000
    per_workload: Annotated[int, doc("Of one controller.", ge=1, le=1_000_000)] = 5000


class BatchLimits(Section, frozen=True):
    """How many moves may be under way at one time."""

    total: Annotated[int, doc("In all.", ge=1, le=500)] = 20
    per_node: Annotated[int, doc("Off one node.", ge=1, le=500)] = 4
    per_namespace: Annotated[int, doc("Of one namespace.", ge=1, le=500)] = 10
    per_workload: Annotated[int, doc("Of one controller, whatever its disruption budget allows.", ge=1, le=500)] = 1


class MovePolicy(Section, frozen=True):
    """One reason to move pods, and when to look for such moves."""

    name: Annotated[str, doc("For `berthd reschedule NAME`, and on its Movements.")]
    strategy: Annotated[
        StrategyName,
        doc("Empty whole nodes, cool nodes that stay busy, or open a NUMA zone for a pending pod."),
    ]
    threshold: Annotated[
        Annotated[float, doc("", ge=0, le=1)] | None,
        doc(
            "A fraction. `bin-packing` empties nodes that are at most this full (default 0.5); `hot-nodes` cools nodes "
            "whose measured use is above it (default 0.8)."
        ),
    ] = None
    resources: Annotated[
        dict[str, float] | None,
        doc(
            "`bin-packing`: the weights in a node's fullness; a node that lacks one is skipped. `hot-nodes`: the keys. "
            "By default `{ cpu = 1, memory = 1 }`, and for `bin-packing` a node's GPUs with the weight 4."
        ),
    ] = None
    reports: Annotated[int, doc("`hot-nodes`: how many reports in a row must be high.", ge=1, le=60)] = 5
    headroom: Annotated[
        float, doc("`hot-nodes`: no policy's move may bring a node nearer than this to the threshold.", ge=0, le=1)
    ] = 0.05
    node_selector: Annotated[dict[str, str], doc("Pods move only between nodes with these labels.")] = {}

    every: Annotated[Duration | None, doc("Run at this period, the first time one period after the start.")] = None
    at: Annotated[tuple[str, ...], doc("Run daily at these times, as `HH:MM` in UTC.")] = ()
    signal: Annotated[Literal["SIGUSR1", "SIGUSR2"] | None, doc("Run when the daemon gets this signal.")] = None

    owner_kinds: Annotated[
        tuple[str, ...], doc("The controllers whose pods may move. Add a kind only if it replaces an evicted pod.")
    ] = ("ReplicaSet", "StatefulSet", "ReplicationController")
    allow: Annotated[
        tuple[Literal["local-storage", "system-critical", "gangs", "unsteered"], ...],
        doc("Pods that are spared unless named here. `unsteered`: those whose scheduler does not ask berthd."),
    ] = ()
    min_replicas: Annotated[
        int,
        doc("Spare the workloads that want fewer replicas. Only with `1` may a workload's last ready pod move.", ge=1),
    ] = 2
    checkers: Annotated[
        tuple[CheckerName, ...],
        doc("Leave out `bin-packing` or `same-topology` to switch it off. The others run whether listed or not."),
    ] = ("throttle", "group-throttle", "pending-pods", "bin-packing", "same-topology")
    throttles: Annotated[tuple[Throttle, ...], doc("For the two throttle checkers.")] = ()
    max_pending_pods: Annotated[
        Annotated[int, doc("", ge=0)] | None, doc("Move no pod while its sub-cluster has more pending pods than this.")
    ] = None
    max_pending_pods_in: Annotated[
        dict[str, Annotated[int, doc("", ge=0)]], doc("The same for single sub-clusters, by name.")
    ] = {}
    limits: PlanLimits = field(default_factory=PlanLimits)
    max_failed_share: Annotated[
        float, doc("A plan stops when more than this share of its moves have failed or gone astray.", ge=0, le=1)
    ] = 0.2

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise BadInput(f"name {quoted(self.name)} must be 1 to 63 letters and digits, with . _ or - between them")
        if self.threshold is not None and self.settings.default_threshold is None:
            valid = (name for name, settings in STRATEGY_SETTINGS.items() if settings.default_threshold is not None)
            raise BadInput(f"threshold means nothing to {self.strategy} (valid for: {', '.join(valid)})")
        if self.every is not None:
            _check_duration("every", self.every, least=0.1)
        for text in self.at:
            if not _TIME_OF_DAY.fullmatch(text):
                raise BadInput(f"at: {quoted(text)} is not a time of day (valid: 00:00 to 23:59)")
        if fixed := {"DaemonSet", "Node"}.intersection(self.owner_kinds):
            raise BadInput(f"owner_kinds: the pods of a {min(fixed)} belong to their node, and cannot move")
        self._check_resources()

    def _check_resources(self) -> None:
        if not self.weights:
            raise BadInput("resources is empty; give at least one, such as { cpu = 1 }")
        measured = self.settings.limits_measured_use
        plain = (CPU, MEMORY) if measured else _PLAIN_RESOURCES
        for resource, weight in self.weights.items():
            if resource not in plain and (measured or not _NAMED_RESOURCE.fullmatch(resource)):
                valid = ", ".join(plain) + ("" if measured else ", hugepages-SIZE, or a name such as nvidia.com/gpu")
                unknown = f"resources: unknown resource {quoted(resource)}"
                raise BadInput(f"{unknown} (valid: {valid}){suggestion(resource, plain)}")
            if not 0 < weight <= 1e6:
                raise BadInput(f"resources: the weight of {resource} is {weight} (valid: above 0 to 1000000)")

    @property
    def settings(self) -> StrategySettings:
        return STRATEGY_SETTINGS[self.strategy]

    @property
    def weights(self) -> dict[str, float]:
        """`resources`, or the default for a node without GPUs."""
        return {CPU: 1.0, MEMORY: 1.0} if self.resources is None else self.resources

    @property
    def level(self) -> float:
        """The threshold, or the strategy's default."""
        return (self.settings.default_threshold or 0.0) if self.threshold is None else self.threshold

    def next_run(self, last: float) -> float:
        """Return when a clock trigger next fires, if the last did at that time."""
        times = [last + self.every] if self.every else []
        for text in self.at:
            hours, minutes = map(int, text.split(":"))
            today = last - last % _DAY_SECONDS + hours * 3600 + minutes * 60
            times.append(today if today > last else today + _DAY_SECONDS)
        return min(times, default=math.inf)


class ReschedulingSection(Section, frozen=True):
    """Moving running pods. With no policy, nothing is moved."""

    policies: Annotated[tuple[MovePolicy, ...], doc("`berthd plan` runs each once, in this order.")] = ()
    at_once: BatchLimits = field(default_factory=BatchLimits)
    extender_schedulers: Annotated[
        tuple[str, ...], doc("Other schedulers that use berthd as an extender, so that their pods can be steered.")
    ] = ()
    sub_cluster_label: Annotated[
        str, doc("The `nodeSelector` key whose value names a pod's sub-cluster. Empty: the cluster is one.")
    ] = ""
    move_timeout: Annotated[
        Duration, doc("How long a target is held, and a replacement may take to be ready there.")
    ] = Duration(600)
    patience: Annotated[
        Duration, doc("How long a plan waits, for a budget say, with no move able to start, before it ends.")
    ] = Duration(600)
    backoff: Annotated[
        Duration,
        doc("How long a workload is left alone after a failed move. Doubles with each repeat, up to 32 times."),
    ] = Duration(900)
    emptied_for: Annotated[Duration, doc("How long an emptied node scores last.")] = Duration(1800)
    keep_for: Annotated[
        Duration, doc("How long finished Movements are kept; longer if a throttle, back-off or score still needs them.")
    ] = Duration(_DAY_SECONDS)

    def __post_init__(self) -> None:
        names = [policy.name for policy in self.policies]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise BadInput(f"two policies are named {quoted(min(repeated))}")
        _check_duration("move_timeout", self.move_timeout, least=1)
        for key in ("patience", "backoff", "emptied_for", "keep_for"):
            _check_duration(key, getattr(self, key))

    def named(self, name: str) -> MovePolicy | None:
        return next((policy for policy in self.policies if policy.name == name), None)
