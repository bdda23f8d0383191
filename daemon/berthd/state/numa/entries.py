"""Defines the values that a ledger is made of. Times are on berthd's clock, unless a report gave them."""

from collections.abc import Mapping
from math import inf

from msgspec import Struct

from berthd.kubelet.demand import AlignmentDemand
from berthd.model.topology.prediction import Prediction
from berthd.model.topology.report import Report


class Span(Struct, frozen=True, gc=False):
    """A stretch of time within which the kubelet acted. Of two that overlap, either act may have come first."""

    begun: float
    done: float = inf

    @property
    def open(self) -> bool:
        return self.done == inf

    def overlaps(self, other: "Span") -> bool:
        return self.begun < other.done and other.begun < self.done


class TrackedPod(Struct, frozen=True, gc=False):
    """A pod with something to align that is on the node, or has left it since the reports were written."""

    key: str
    kubelet_uid: str
    """A static pod's differs from that of its mirror in the API."""
    demand: AlignmentDemand
    prediction: Prediction | None
    arrival: Span
    running: bool
    departure: Span | None = None
    counted_by: frozenset[str] = frozenset()
    """The kinds of report whose figures include it."""
    released: bool = False
    """It is terminating, and a report shows that the kubelet has taken back what it held."""
    contested: bool = False
    """Something else happened on the node while it arrived, so it may not hold what was predicted."""

    @property
    def gone(self) -> bool:
        return self.departure is not None and not self.departure.open


class ReportInUse(Struct, frozen=True, gc=False):
    """A report in use."""

    report: Report
    digest: str
    seen_at: float
    """When these figures were first seen."""
    unexplained: Mapping[str, int] = {}
    """What the figures before these showed as held by no known pod."""
    last_departure: float = -inf
    """Of the pods that had left when these figures came, and that they may still include."""
    fingerprint_matched: bool = False
    kept_since: float | None = None
    """Since when it has been used in place of newer figures, whose fingerprint matches no likely set of pods."""


class Rejection(Struct, frozen=True, gc=False):
    """The kubelet refused a pod with this demand."""

    demand: AlignmentDemand
    reason: str
    at: float
    count: int
    basis: str
    """The figures at the time; the rejection is void under any others."""
