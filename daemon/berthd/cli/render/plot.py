"""Draws the result of a replay: the offer against the risk of overload, for fixed thresholds and for the predictor."""

import textwrap
from collections.abc import Mapping, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from berthd.cli.render.replay import TITLES
from berthd.decide.replay.results import Recommendation, Replay, ResourceOutcome

_LINEAR_BELOW_PERCENT = 0.01


def _draw_curve(
    axes: Axes, points: Mapping[str, ResourceOutcome | None], name: str, color: str, label_above: bool
) -> None:
    known = {label: (at.overloaded_percent, at.offered_percent) for label, at in points.items() if at}
    if known:
        axes.plot(*zip(*known.values(), strict=True), "o-", color=color, label=name, markersize=4)
    for label, point in known.items():
        offset, align = ((-4, 5), "right") if label_above else ((5, -10), "left")
        axes.annotate(label, point, xytext=offset, textcoords="offset points", ha=align, color=color, size="small")


def _draw_resource(axes: Axes, result: Replay, recommendation: Recommendation) -> None:
    resource = list(TITLES).index(recommendation.resource)
    fixed = {row.threshold_percent or 0: row.outcome(resource) for row in result.thresholds}
    if (best := recommendation.best_threshold_percent) is not None:  # it replaces those whose labels it would cover
        fixed = {percent: at for percent, at in fixed.items() if abs(percent - best) > 1}
        fixed[best] = recommendation.best_threshold
    thresholds = {str(percent): fixed[percent] for percent in sorted(fixed)}
    _draw_curve(axes, thresholds, "fixed threshold, in %", "tab:orange", label_above=False)
    risks = {f"{row.risk_percent:g}": row.outcome(resource) for row in result.risks}
    _draw_curve(axes, risks, "predicted peak, by risk asked for, in %", "tab:blue", label_above=True)
    if policy := result.policy.outcome(resource):
        axes.plot(policy.overloaded_percent, policy.offered_percent, "k*", markersize=10, label="the policy")
    axes.axvline(recommendation.risk_percent, color="gray", linestyle="--", linewidth=1)
    # The choice is between never and rarely, which a linear scale would hide.
    axes.set_xscale("symlog", linthresh=_LINEAR_BELOW_PERCENT, linscale=0.5)
    advice = f"recommended: {recommendation.setting}" if recommendation.setting else "no setting keeps to the risk"
    axes.set_title(f"{TITLES[recommendation.resource]}\n{advice}", size="medium")
    axes.set(xlim=(-_LINEAR_BELOW_PERCENT / 2, 300), ylim=(0, 100))
    axes.set(xlabel="samples that were overloaded", ylabel="mean offer, as a share of capacity")
    axes.xaxis.set_major_formatter("{x:g}%")
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", fontsize="small")


def save_plot(path: str, result: Replay, notes: Sequence[str]) -> None:
    """Write the plot in the format that the path ends in. The notes go under it, so that they travel with it."""
    figure = Figure(figsize=(11, 6), layout="constrained")
    figure.suptitle(
        "Batch capacity offered against the risk of overload\n"
        f"{result.samples:,} samples on {result.nodes:,} nodes, with every offer taken and fully used"
    )
    (panels,) = figure.subplots(1, len(result.recommended), squeeze=False)
    for axes, recommendation in zip(panels, result.recommended, strict=True):
        _draw_resource(axes, result, recommendation)
    text = "\n".join(textwrap.fill(note, 165) for note in notes)
    figure.supxlabel(text, x=0.01, ha="left", size="small", parse_math=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # text stays text, which can be searched and copied
        figure.savefig(path)
