"""Prints a node's forecast in `explain node`, with its use, predicted peak and offer as lines of bars."""

import math
from collections.abc import Sequence

from berthd.cli.render.figures import amount
from berthd.cli.render.terminal import Tone, Toned, heading, say, table
from berthd.model.formats.times import format_duration, parse_time
from berthd.model.replies.nodes import NodeForecast

_BARS = "▁▂▃▄▅▆▇█"
_MOST_BARS = 48


def _bars(values: Sequence[int | None], capacity: int) -> str:
    """Return a bar for the highest of every few values, and a dot where none is known."""
    stride, bars = math.ceil(len(values) / _MOST_BARS), []
    for start in range(0, len(values), stride):
        highest = max((value for value in values[start : start + stride] if value is not None), default=None)
        bars.append("·" if highest is None else _BARS[min(highest * len(_BARS) // max(capacity, 1), len(_BARS) - 1)])
    return "".join(bars)


def show_forecast(forecast: NodeForecast) -> None:
    resource, steps = forecast.resource, forecast.history
    heading(f"Forecast for {resource}, at a risk of {forecast.risk_percent:g}%")
    if forecast.why_unused:
        say(f"The reclaim threshold applies for now: {forecast.why_unused}.", 2)
    else:
        parts = forecast.predicted_peak, forecast.peak, forecast.allowance, forecast.margin
        predicted, peak, allowance, margin = (amount(resource, part) for part in parts)
        say(
            f"The predicted peak is {predicted}: a recent peak of {peak}, {allowance} for new pods "
            f"and a margin of {margin}.",
            2,
        )
    if len(steps) < 2:
        return
    series: dict[str, list[int | None]] = {
        "services' use": [step.used for step in steps],
        "predicted peak": [step.predicted_peak for step in steps],
        "offered": [step.offered for step in steps],
    }
    rows = [(name, _bars(values, forecast.capacity)) for name, values in series.items()]
    period = format_duration(parse_time(steps[-1].at) - parse_time(steps[0].at))
    table(("", f"LAST {period}"), rows, indent=2)
    say(Toned(f"A full bar is the node's capacity, {amount(resource, forecast.capacity)}.", Tone.FAINT), 2)
