"""Describes a node's predicted peaks, with its recent use and offers, for `explain node` and the status page."""

from berthd.decide.batch.calculator import Figures
from berthd.decide.batch.terms import Forecast, Terms
from berthd.decide.usage import MEASURED
from berthd.model.batch.history import chart_points
from berthd.model.formats.quantity import ceil_div
from berthd.model.formats.times import format_time
from berthd.model.replies.nodes import ForecastStep, NodeForecast
from berthd.state.node_state import NodeState


def _describe(resource: int, terms: Terms, forecast: Forecast, chart: bytes) -> NodeForecast:
    amounts = terms.capacity, forecast.peak, forecast.allowance, forecast.margin
    capacity, peak, allowance, margin = (ceil_div(nanos, terms.unit_nanos) for nanos in amounts)
    history = [
        ForecastStep(
            format_time(time),
            round(point.used * capacity),
            round(point.predicted_peak * capacity) or None,
            round(point.offered * capacity),
        )
        for time, point in chart_points(chart, resource)
    ]
    return NodeForecast(
        resource=MEASURED[resource],
        risk_percent=forecast.risk_percent,
        why_unused=forecast.why_unused,
        capacity=capacity,
        peak=peak,
        allowance=allowance,
        margin=margin,
        predicted_peak=peak + allowance + margin,
        history=history,
    )


def describe_forecasts(state: NodeState, verdict: Figures) -> list[NodeForecast]:
    """Return a forecast for each resource that has a risk set, unless the node offers nothing."""
    chart = state.history.chart if state.history else b""
    return [
        _describe(resource, terms, terms.forecast, chart)
        for resource, terms in enumerate(verdict.terms or ())
        if terms.forecast
    ]
