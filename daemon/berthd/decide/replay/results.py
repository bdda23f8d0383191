"""What a replay finds. These are also the keys of `berthd replay -o json`."""

from msgspec import Struct


class ResourceOutcome(Struct, frozen=True, rename="camel"):
    """One resource under one setting, over all nodes and samples."""

    offered_percent: float
    """The mean offer, as a share of capacity."""
    exceeded_samples: int
    exceeded_percent: float
    peak_percent: float
    """The highest that services plus batch came on any node, as a share of its capacity."""
    above_relief_samples: int
    above_relief_percent: float
    overloaded_percent: float
    """Samples above the ceiling that a risk refers to: relief's threshold where that is on, else capacity."""
    evictions: int
    """The batch pods that relief would evict for this resource, if it were on."""


class ReplayRow(Struct, frozen=True, rename="camel"):
    """One setting. The policy as it is written has neither a threshold nor a risk, since each node may have its own."""

    threshold_percent: int | None
    risk_percent: float | None
    cpu: ResourceOutcome | None
    """None for a resource that was not recorded."""
    memory: ResourceOutcome | None

    def outcome(self, resource: int) -> ResourceOutcome | None:
        return (self.cpu, self.memory)[resource]


class Recommendation(Struct, frozen=True, rename="camel"):
    """The two ways to keep one resource to a risk, and the `[batch]` line for the better one."""

    resource: str
    risk_percent: float
    predicted: ResourceOutcome | None
    """None if the recording is too short to calibrate so small a risk."""
    best_threshold_percent: int | None
    """The highest fixed threshold that kept to the risk, found in hindsight. None if none that offers anything did."""
    best_threshold: ResourceOutcome | None
    setting: str
    """Empty if neither keeps to the risk."""


class Replay(Struct, frozen=True, rename="camel"):
    nodes: int
    nodes_not_enabled: int
    samples: int
    """Those that follow a fresh one on the same node, and so can be judged."""
    samples_with_gaps: int
    """Those that were left out, because some pod was not measured."""
    services_alone: ReplayRow
    policy: ReplayRow
    thresholds: list[ReplayRow]
    risks: list[ReplayRow]
    recommended: list[Recommendation]
