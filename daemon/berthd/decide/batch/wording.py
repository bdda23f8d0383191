"""Words a node's batch figures for people: why it offers nothing, or the terms that add up to each figure."""

from berthd.decide.batch.calculator import Degraded, Figures
from berthd.decide.batch.mid import MidTerms
from berthd.decide.batch.terms import Terms
from berthd.model.batch.colocation import MAX_USAGE_REQUEST, REQUEST, ColocationStrategy
from berthd.model.formats.quantity import ceil_div
from berthd.model.formats.times import format_duration
from berthd.model.replies.nodes import Term


def itemize(terms: Terms) -> list[Term]:
    """List every term of a figure, in whole units. They add up to exactly `terms.published`."""

    def units(nanos: int) -> int:
        return ceil_div(nanos, terms.unit_nanos)

    if terms.policy == REQUEST:
        system_note, pods_note = "the reservation alone, by policy", "their requests"
    else:
        system_note = "measured; above the reservation" if terms.system > terms.reserved else "the reservation"
        pods_note = "the larger of use and request" if terms.policy == MAX_USAGE_REQUEST else "their measured use"
    uncharged = terms.policy == MAX_USAGE_REQUEST and not terms.unmeasured_pods
    forecast, margin_note = terms.forecast, f"{100 - terms.reclaim_percent}% of capacity"
    if forecast and not forecast.why_unused:
        margin_note = f"above relief's {terms.reclaim_percent}%" if terms.margin else "none, since a risk is set"
    items = [
        Term("capacity", units(terms.capacity)),
        Term("safety margin", -units(terms.margin), margin_note),
        Term("system", -units(max(terms.system, terms.reserved)), system_note),
        Term("measured services", -units(terms.measured_pods), pods_note),
        Term(
            "unmeasured services", -units(terms.unmeasured_pods), "none, by policy" if uncharged else "their requests"
        ),
        Term("pods no longer here", -units(terms.dangling), "still in the report"),
    ]
    if forecast and not forecast.why_unused:
        items.append(Term("predicted rise", -units(terms.predicted_rise), f"at a risk of {forecast.risk_percent:g}%"))
    idle = units(terms.idle)
    steps = [
        Term("rounding", idle - sum(item.amount for item in items)),
        Term("floor at zero", max(-idle, 0)),
        Term("cap", terms.within_cap - max(idle, 0), f"{terms.cap_percent}% of capacity" if terms.cap_percent else ""),
        Term("pinned CPUs", terms.capped - terms.within_cap, f"{terms.unpinned}m is neither pinned, reserved nor used"),
        Term("CPU normalization", terms.origin - terms.capped, f"times {terms.ratio:g}"),
        Term("third parties", terms.published - terms.origin, "already allocated"),
    ]
    return items + [step for step in steps if step.amount]


def itemize_mid(terms: MidTerms) -> list[Term]:
    """List the terms of a Mid figure that are not zero. They add up to exactly `terms.published`."""
    items = [
        Term("static share", terms.static_share, "of capacity"),
        Term("reclaimable", terms.reclaimable, "the koordlet's prediction, or what is unused if that is less"),
        Term("unrequested share", terms.unallocated_share, "of what neither services nor the system have"),
    ]
    items.append(Term("cap", terms.published - sum(item.amount for item in items)))
    return [item for item in items if item.amount]


def describe_silence(age_seconds: float, limit_seconds: float) -> str:
    age, limit = format_duration(age_seconds), format_duration(limit_seconds)
    return f"its agent has not reported for {age}, over the limit of {limit}"


def describe_rewrites(count: int) -> str:
    return (
        f"something else keeps rewriting its batch figures ({count} times of late); is Koordinator's manager running?"
    )


def describe_degraded(verdict: Figures, now: float) -> str:
    """Name the input that is missing or old. Empty for a node that is not degraded."""
    age = now - (verdict.reported_at or now)
    return describe_cause(verdict.cause, age, verdict.strategy.strategy) if verdict.cause else ""


def describe_cause(cause: Degraded, age: float, strategy: ColocationStrategy) -> str:
    match cause:
        case Degraded.NOT_ENABLED:
            return "batch is not enabled for it"
        case Degraded.NO_REPORT:
            return "it has no usage report; run `berthd agent` or koordlet on it"
        case Degraded.NO_UPDATE_TIME:
            return "its NodeMetric has never been filled in (no status.updateTime)"
        case Degraded.STALE:
            limit = format_duration(strategy.degrade_time_minutes * 60)
            return f"its usage report is {format_duration(age)} old, over the limit of {limit}"
        case Degraded.FROM_THE_FUTURE:
            return f"its usage report is dated {format_duration(-age)} in the future; check the node's clock"
        case Degraded.NO_NODE_FIGURES:
            return f"its usage report, {format_duration(age)} old, has no status.nodeMetric"
        case Degraded.NOT_ENFORCED:
            return "its agent does not limit batch pods; run it with --enforce, or set [batch] allow_unlimited_pods"
        case Degraded.UNREADABLE_POD:
            return "one of its pods cannot be read, so what its services take is unknown"
