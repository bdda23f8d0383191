"""Does the arithmetic of one batch figure. Inputs are in billionths, and are never rounded before they are summed."""

from msgspec import Struct

from berthd.model.formats.quantity import MAX_AMOUNT, NANOS, ceil_div

_THOUSANDTH = 10**6

UNIT_NANOS = (_THOUSANDTH, NANOS)
"""A millicore and a byte, indexed like `Nanos`."""


def percent_of(nanos: int, percent: int, unit_nanos: int) -> int:
    """Take a percentage in doubles, dividing first, as Koordinator does. Integers would be off by one at times."""
    return int(float(min(ceil_div(nanos, unit_nanos), MAX_AMOUNT)) * (percent / 100)) * unit_nanos


def share(nanos: int, parts: int) -> int:
    """Return one of equal parts, rounded up to a millicore or a thousandth of a byte."""
    return -(-nanos // (_THOUSANDTH * parts)) * _THOUSANDTH


class Forecast(Struct, frozen=True, gc=False):
    """The prediction for a resource that has a risk set. `forecast.py` explains its terms."""

    risk_percent: float
    why_unused: str = ""
    """Why the reclaim threshold applies for now. The amounts are then 0."""
    peak: int = 0
    allowance: int = 0
    margin: int = 0

    @property
    def predicted_peak(self) -> int:
        return self.peak + self.allowance + self.margin


class Terms(Struct, frozen=True, gc=False):
    """Everything that goes into the figure for one resource, on a node or in a zone."""

    unit_nanos: int
    policy: str
    capacity: int
    reclaim_percent: int
    cap_percent: int | None
    system: int
    """Measured outside pods; 0 under the policy `request`."""
    reserved: int
    measured_pods: int
    unmeasured_pods: int
    dangling: int
    """Report entries that match no live pod."""
    ratio: float = 1.0
    third_party: int = 0
    unpinned: int | None = None
    """For CPU on a node with pinned pods: the millicores that batch pods could run on at all."""
    forecast: Forecast | None = None
    """While it is in use, `reclaim_percent` is the ceiling that the risk refers to."""

    @property
    def charged(self) -> int:
        """Return what the system and the services count as now."""
        return max(self.system, self.reserved) + self.measured_pods + self.unmeasured_pods + self.dangling

    @property
    def predicted_rise(self) -> int:
        return max(self.forecast.predicted_peak - self.charged, 0) if self.forecast else 0

    @property
    def margin(self) -> int:
        return percent_of(self.capacity, 100 - self.reclaim_percent, self.unit_nanos)

    @property
    def idle(self) -> int:
        """Return what is left below the safety margin. It is negative when services reach into the margin."""
        return self.capacity - self.margin - self.charged - self.predicted_rise

    @property
    def within_cap(self) -> int:
        """Return what is idle, within zero and the strategy's cap. This and those below are in whole units."""
        nanos = max(self.idle, 0)
        if self.cap_percent is not None:
            nanos = min(nanos, max(percent_of(self.capacity, self.cap_percent, self.unit_nanos), 0))
        return min(ceil_div(nanos, self.unit_nanos), MAX_AMOUNT)

    @property
    def capped(self) -> int:
        """Return what is within the cap and on CPUs that are pinned to no pod."""
        return self.within_cap if self.unpinned is None else min(self.within_cap, self.unpinned)

    @property
    def origin(self) -> int:
        """Return the figure after CPU normalization, and before third parties take their part."""
        if self.ratio <= 1:
            return self.capped
        return min(ceil_div(int(float(self.capped * 1000) * self.ratio), 1000), MAX_AMOUNT)

    @property
    def published(self) -> int:
        return min(max(self.origin - self.third_party // self.unit_nanos, 0), MAX_AMOUNT)
