"""What berthd remembers of a node's use in order to predict its peak, and the Node annotation that stores it.

`decide/batch/forecast.py` explains the terms. Amounts are billionths of a core or a byte, as in a usage report.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from berthd.model.formats.errors import BadInput
from berthd.model.formats.wire import decode

HISTORY_ANNOTATION = "berthd.io/usage-history"

ERROR_BINS = 48
ERROR_COUNTS = struct.Struct(f"<{ERROR_BINS}f")
MAX_WINDOW_ENTRIES = 16
CHART_POINTS = 288

_MAX_COUNT = 1e8
_MAX_ANNOTATION_CHARACTERS = 8192
_CHART_POINT = struct.Struct("<I6B")
_CHART_STEPS_PER_CAPACITY = 200

_Amount = Annotated[float, Meta(ge=0, le=1e30)]
_Count = Annotated[float, Meta(ge=0, le=_MAX_COUNT)]
_Time = Annotated[float, Meta(ge=0, le=1e11)]

Window = Annotated[tuple[tuple[_Time, _Amount], ...], Meta(max_length=MAX_WINDOW_ENTRIES)]
"""Times and amounts, both rising, so that the first entry is the lowest amount since its time."""


class Calibration(Struct, frozen=True, gc=False, rename="camel"):
    """The margin that a pool's past errors call for at one risk."""

    risk_percent: Annotated[float, Meta(gt=0, le=100)]
    samples: _Amount
    margin_share: Annotated[float, Meta(ge=0, le=1)]
    """As a share of capacity. While it is provisional, it is the largest error so far."""

    @property
    def is_provisional(self) -> bool:
        """Whether the pool has too few samples for even one of them to be allowed above the margin."""
        return self.samples * self.risk_percent < 100


class ResourceHistory(Struct, frozen=True, gc=False, rename="camel", omit_defaults=True):
    """The history of CPU or of memory. Counts fade with age, so they are not whole numbers."""

    peak: _Amount = 0.0
    recent_peaks: Window = ()
    """The expected peaks behind the offers that batch pods may still hold."""
    recent_limits: Window = ()
    """The use that those offers left for services."""
    errors: bytes = bytes(ERROR_COUNTS.size)
    """A histogram, packed as `ERROR_COUNTS`."""
    calibration: Calibration | None = None
    predicted_steps: _Count = 0.0
    """The steps in which the offer followed the prediction, at the risk of `calibration`."""
    overloaded_steps: _Count = 0.0
    """Those of them in which services used more than an offer had left for them."""


class UsageHistory(Struct, frozen=True, gc=False, rename="camel", omit_defaults=True):
    version: Literal[1]
    horizon_seconds: _Time
    watched_since: _Time
    """The start of the present unbroken run of reports."""
    stepped_at: _Time
    resources: tuple[ResourceHistory, ResourceHistory]
    chart: bytes = b""
    """The newest steps, for people to look at. Predictions do not read it, and it is not stored."""


class ChartPoint(Struct, frozen=True, gc=False):
    """One resource at one step, in shares of capacity."""

    used: float
    predicted_peak: float
    """0 for a step without a prediction."""
    offered: float


def extended_chart(chart: bytes, time: float, points: Sequence[ChartPoint]) -> bytes:
    """Return the chart with one more step, given for CPU and for memory, and without the steps that are too old."""
    shares = [share for point in points for share in (point.used, point.predicted_peak, point.offered)]
    levels = [min(math.ceil(share * _CHART_STEPS_PER_CAPACITY), 255) for share in shares]
    return (chart + _CHART_POINT.pack(int(time) % 2**32, *levels))[-CHART_POINTS * _CHART_POINT.size :]


def chart_points(chart: bytes, resource: int) -> Iterator[tuple[int, ChartPoint]]:
    """Yield each step's time and point, oldest first."""
    for time, *levels in _CHART_POINT.iter_unpack(chart):
        own_levels = levels[3 * resource : 3 * resource + 3]
        yield time, ChartPoint(*(level / _CHART_STEPS_PER_CAPACITY for level in own_levels))


def write_history(history: UsageHistory) -> str:
    return msgspec.json.encode(replace(history, chart=b"")).decode()


@lru_cache(maxsize=256)
def read_history(annotation: str) -> UsageHistory:
    """Read the annotation. Raises `BadInput` for another version, and for counts that would spoil a pool's sum."""
    if len(annotation) > _MAX_ANNOTATION_CHARACTERS:
        raise BadInput(f"it is longer than {_MAX_ANNOTATION_CHARACTERS} characters")
    history = decode(annotation, UsageHistory)
    for resource in history.resources:
        counts = ERROR_COUNTS.unpack(resource.errors) if len(resource.errors) == ERROR_COUNTS.size else ()
        if not counts or not all(0 <= count <= _MAX_COUNT for count in counts):
            raise BadInput(f"errors must be {ERROR_BINS} counts from 0 to {_MAX_COUNT:.0f}")
    return replace(history, chart=b"")
