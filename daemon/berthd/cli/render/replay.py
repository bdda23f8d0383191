"""Prints the result of `berthd replay` as text."""

from collections.abc import Sequence

from berthd.cli.render.figures import counted
from berthd.cli.render.terminal import Cell, Tone, Toned, fields, heading, say, table
from berthd.decide.replay.results import Recommendation, Replay, ResourceOutcome
from berthd.model.batch.colocation import ColocationStrategy
from berthd.model.policy.root import Policy

TITLES = {"cpu": "CPU", "memory": "Memory"}

_HEADERS = ("SETTING", ">OFFERED", ">EXCEEDED", ">SAMPLES", ">PEAK", ">ABOVE RELIEF", ">EVICTIONS")


def _cells(label: str, outcome: ResourceOutcome) -> list[Cell]:
    return [
        label,
        f"{outcome.offered_percent:.1f}%",
        f"{outcome.exceeded_percent:.3f}%",
        f"{outcome.exceeded_samples:,}",
        f"{outcome.peak_percent:.0f}%",
        f"{outcome.above_relief_percent:.3f}%",
        f"{outcome.evictions:,}",
    ]


def _comparison(recommendation: Recommendation) -> str:
    predicted, fixed = recommendation.predicted, recommendation.best_threshold
    by_risk = "the recording is too short to predict at this risk"
    if predicted:
        by_risk = (
            f"the risk key offers {predicted.offered_percent:.1f}% and overloads {predicted.overloaded_percent:.3f}%"
        )
    by_threshold = "no threshold that offers anything keeps to it"
    if fixed:
        by_threshold = (
            f"the best threshold in hindsight, {recommendation.best_threshold_percent}, "
            f"offers {fixed.offered_percent:.1f}% and overloads {fixed.overloaded_percent:.3f}%"
        )
    return (
        f"{TITLES[recommendation.resource]} at a risk of {recommendation.risk_percent:g}%: {by_risk}; {by_threshold}."
    )


def _show_recommendation(result: Replay, policy: Policy) -> None:
    heading("Recommended")
    for recommendation in result.recommended:
        say(_comparison(recommendation), 2)
    settings = [recommendation.setting for recommendation in result.recommended if recommendation.setting]
    horizon_seconds = policy.colocation.top.prediction_horizon_seconds
    if any("risk" in line for line in settings) and horizon_seconds != ColocationStrategy().prediction_horizon_seconds:
        settings.append(f"prediction_horizon_seconds = {horizon_seconds}")
    for line in ["", "[batch]", *settings] if settings else ():
        say(Toned(line, Tone.STRONG), 2 if line else 0)


def show_replay(result: Replay, policy: Policy, made_up: Sequence[str]) -> None:
    left_out = f" ({result.nodes_not_enabled:,} more are not enabled)" if result.nodes_not_enabled else ""
    say(f"{counted(result.samples, 'sample')} on {counted(result.nodes, 'node')}{left_out}")
    if result.samples_with_gaps:
        say(
            Toned(
                f"Left out: {counted(result.samples_with_gaps, 'sample')} in which a pod was not measured", Tone.WARNING
            )
        )
    rows = [
        ("no batch", result.services_alone),
        *((f"threshold {row.threshold_percent}%", row) for row in result.thresholds),
        *((f"risk {row.risk_percent:g}%", row) for row in result.risks),
        ("the policy", result.policy),
    ]
    for resource, title in enumerate(TITLES.values()):
        cells = [_cells(label, outcome) for label, row in rows if (outcome := row.outcome(resource))]
        heading(title if cells else f"{title} is not in the recording")
        if cells:
            table(_HEADERS, cells, indent=2)
    relief = policy.relief_pools.top
    thresholds = (
        f"{relief.cpu_threshold_percent}% of CPU and {relief.memory_threshold_percent}% of memory, or a pool's own"
    )
    is_lowered = policy.relief_pools.evicts_anywhere or relief.suppress_cpu_percent is not None
    print()
    fields(
        (
            ("Offered", "the mean batch figure, as a share of capacity"),
            ("Exceeded", "how often services plus a full batch load came to more than the node; the peak is the worst"),
            ("Above relief", f"how often they passed relief's threshold: {thresholds}"),
            ("Evictions", "the batch pods that relief would evict, if it is on and none is throttled first"),
            (
                "Overload",
                "a sample above the level at which the policy evicts or throttles"
                if is_lowered
                else "an exceeded sample",
            ),
        )
    )
    _show_recommendation(result, policy)
    heading("Made up, not recorded")
    for note in made_up:
        say(f"- {note}", 2)
