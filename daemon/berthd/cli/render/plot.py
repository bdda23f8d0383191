"""Draws the result of a replay: for each threshold, what is offered above what it risks."""

import textwrap
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure

from berthd.decide.replay import Replay


def save_plot(path: str, result: Replay, policy_thresholds: tuple[int, int], notes: Sequence[str]) -> None:
    """Write the plot in the format that the path ends in. The notes go under it, so that they travel with it."""
    figure = Figure(figsize=(10, 7), layout="constrained")
    figure.suptitle(
        "Batch capacity offered against the risk of overload\n"
        f"{result.samples:,} samples on {result.nodes:,} nodes, with every offer taken and fully used"
    )
    thresholds = [row.threshold_percent for row in result.thresholds]
    outcomes = {"CPU": [row.cpu for row in result.thresholds], "Memory": [row.memory for row in result.thresholds]}
    columns = figure.subplots(2, 2, sharex="col").T
    for name, in_policy, (offered, exceeded) in zip(outcomes, policy_thresholds, columns, strict=True):
        offered.plot(thresholds, [outcome.offered_percent for outcome in outcomes[name]], "o-", color="tab:blue")
        offered.set(title=f"{name} offered, as a share of capacity", ylim=(0, None))
        exceeded.plot(thresholds, [outcome.exceeded_percent for outcome in outcomes[name]], "o-", color="tab:red")
        # The choice is between never and rarely, which a linear scale would hide.
        exceeded.set_yscale("symlog", linthresh=0.01)
        exceeded.set(title=f"{name} exceeded, as a share of samples", ylim=(-0.001, 100))
        exceeded.set_xlabel(f"{name.lower()}_reclaim_threshold_percent")
        for axes in (offered, exceeded):
            axes.axvline(in_policy, color="gray", linestyle="--", label=f"policy: {in_policy}")
            axes.yaxis.set_major_formatter("{x:g}%")
            axes.grid(alpha=0.3)
        offered.legend()
    figure.supxlabel("\n".join(textwrap.fill(note, 150) for note in notes), x=0.01, ha="left", size="small")
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # text stays text, which can be searched and copied
        figure.savefig(path)
