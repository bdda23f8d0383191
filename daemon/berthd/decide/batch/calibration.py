"""Finds the margin that keeps overloads to a risk, from the past errors of all nodes in a pool.

One node sees too few of the rare errors that matter: at a risk of 0.1%, two a week. So each node keeps a histogram of
its errors, as shares of its capacity, and a pool's histograms are added up. `forecast.py` explains the terms.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from berthd.decide.batch.forecast import history_of
from berthd.model.batch.history import ERROR_BINS, Calibration, ResourceHistory, UsageHistory
from berthd.model.policy.root import Policy
from berthd.state.node_state import NodeState

Counts = NDArray[np.float64]
Calibrations = tuple[Calibration | None, Calibration | None]
"""For CPU and for memory; None where no risk is set."""

_UPPER_EDGES = np.linspace(0, 1, ERROR_BINS) ** 2
"""Bins are narrow where errors are small. The first holds every step whose use stayed under the expected peak."""
_FADED_BELOW = 0.25


def with_error(errors: bytes, error_share: float, fading: float) -> bytes:
    """Return the histogram with its counts multiplied by `fading`, and one more error in it."""
    counts: Counts = np.frombuffer(errors, "<f4").astype(np.float64) * fading
    counts[math.ceil(math.sqrt(min(max(error_share, 0), 1)) * (ERROR_BINS - 1))] += 1
    return counts.astype("<f4").tobytes()


def pooled_errors(histories: Iterable[UsageHistory]) -> Counts:
    """Add up the nodes' histograms. The result has a row for CPU and a row for memory."""
    packed = b"".join(resource.errors for history in histories for resource in history.resources)
    counts: Counts = np.frombuffer(packed, "<f4").reshape(-1, 2, ERROR_BINS).sum(axis=0, dtype=np.float64)
    return counts


def calibrate(counts: Counts, risk_percent: float) -> Calibration:
    """Find the error that only `risk_percent` of the counted ones exceed, or the largest if they are too few."""
    from_the_top = counts[::-1].cumsum()
    samples = float(from_the_top[-1])
    allowed = samples * risk_percent / 100
    if allowed < 1:
        return Calibration(risk_percent, samples, float(_UPPER_EDGES[counts >= _FADED_BELOW].max(initial=0)))
    position = int(from_the_top.searchsorted(allowed, side="right"))
    crossing = ERROR_BINS - 1 - position
    if crossing <= 0:
        return Calibration(risk_percent, samples, 0.0)
    share_of_bin_below = (from_the_top[position] - allowed) / counts[crossing]
    lower, upper = _UPPER_EDGES[crossing - 1 : crossing + 1]
    return Calibration(risk_percent, samples, min(float(lower + (upper - lower) * share_of_bin_below), 1.0))


def calibrate_both(counts: Counts, risk_percents: Sequence[float | None]) -> Calibrations:
    cpu, memory = (
        None if risk_percent is None else calibrate(row, risk_percent)
        for row, risk_percent in zip(counts, risk_percents, strict=True)
    )
    return cpu, memory


def _with_calibration(past: ResourceHistory, calibration: Calibration | None) -> ResourceHistory:
    if past.calibration and calibration and past.calibration.risk_percent == calibration.risk_percent:
        return replace(past, calibration=calibration)
    # What was observed at another risk says nothing about this one.
    return replace(past, calibration=calibration, recent_limits=(), predicted_steps=0.0, overloaded_steps=0.0)


def with_calibrations(history: UsageHistory, calibrations: Calibrations) -> UsageHistory:
    cpu, memory = map(_with_calibration, history.resources, calibrations)
    return replace(history, resources=(cpu, memory))


def risks_of(history: UsageHistory) -> tuple[float | None, ...]:
    """Return the risks that the history's margins were calculated for."""
    return tuple(past.calibration.risk_percent if past.calibration else None for past in history.resources)


def recalibrated(states: Sequence[NodeState], policy: Policy) -> Iterator[tuple[int, UsageHistory]]:
    """Yield the row and new history of each node whose stored margins are for other risks than the policy's."""
    pools: defaultdict[tuple[str, tuple[float | None, ...]], dict[int, UsageHistory]] = defaultdict(dict)
    for row, state in enumerate(states):
        layered = policy.colocation.for_node(state.node)
        if layered.strategy.predicts and (history := history_of(state)):
            pools[layered.pool, layered.strategy.risk_percents][row] = history
    for (_, risk_percents), histories in pools.items():
        calibrations = calibrate_both(pooled_errors(histories.values()), risk_percents)
        for row, history in histories.items():
            if risks_of(history) != risk_percents:
                yield row, with_calibrations(history, calibrations)
