"""Compares ways to predict a node's peak, in a small numpy model of `berthd replay`, at a risk of 0.1%.

Each predictor gives an expected peak and a scale, from the past alone. All are calibrated alike: the offer is what is
left above the expected peak and as many scales as only 0.1% of the pooled past errors exceeded. Amounts are shares of a
node, in arrays with a row for each five minutes.
"""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

from berthd.model.formats.quantity import CPU, MEMORY, parse_resource_nanos
from scripts.benchmarks.prediction import BITBRAINS, GOOGLE, deal_machines, read_trace

Shares = NDArray[np.float64]

RISK, HOUR, DAY = 0.001, 12, 288
_SYSTEM, _DEFAULT_THRESHOLDS = (1 / 32, 2 / 128), (0.6, 0.65)
_ERROR_EDGES = np.concatenate([[0], np.geomspace(1e-3, 1e3, 400)])


class Deal:
    """One resource of one trace, with its pods dealt onto nodes."""

    def __init__(self, pods: Shares, requests: Shares, nodes: list[int], resource: int) -> None:
        self.pods, self.requests, self.resource = pods, requests, resource
        self._placement = np.eye(max(nodes) + 1)[nodes]
        self.used = self.by_node(pods)

    def by_node(self, by_pod: Shares) -> Shares:
        return by_pod @ self._placement + _SYSTEM[self.resource]


def _sinking_peak(series: Shares, half_life: int) -> Shares:
    peaks = series.copy()
    for step in range(1, len(series)):
        peaks[step] += np.maximum(peaks[step - 1] - series[step], 0) * 0.5 ** (1 / half_life)
    return peaks


def _moving_mean(series: Shares, half_life: int) -> Shares:
    means = series.copy()
    for step in range(1, len(series)):
        means[step] = means[step - 1] + max(1 - 0.5 ** (1 / half_life), 1 / (step + 1)) * (
            series[step] - means[step - 1]
        )
    return means


def _moving_max(series: Shares, steps: int) -> Shares:
    highest = series.copy()
    for lag in range(1, steps):
        highest[lag:] = np.maximum(highest[lag:], series[:-lag])
    return highest


def _n_sigma(deal: Deal) -> tuple[Shares, Shares]:
    means = _moving_mean(deal.used, 2 * HOUR)
    return means, np.sqrt(_moving_mean((deal.used - means) ** 2, 2 * HOUR)) + 0.03


def _with_yesterday(deal: Deal) -> tuple[Shares, float]:
    """Raise the peak to yesterday's, from half an hour before this time of day to one and a half hours after."""
    peaks = _sinking_peak(deal.used, 6 * HOUR)
    peaks[DAY:] = np.maximum(peaks[DAY:], _moving_max(deal.used, 2 * HOUR)[18 : 18 + len(peaks[DAY:])])
    return peaks, 1


PREDICTORS: dict[str, Callable[[Deal], tuple[Shares, Shares | float]]] = {
    "the last sample": lambda deal: (deal.used, 1),
    "a share of the requests": lambda deal: (deal.used * 0, deal.by_node(deal.requests)),
    "mean plus N deviations": _n_sigma,
    "sum of pods' peaks, 1 day": lambda deal: (deal.by_node(_sinking_peak(deal.pods, DAY)), 1),
    "peak of 6 h, and yesterday": _with_yesterday,
    "node's peak, 6 h": lambda deal: (_sinking_peak(deal.used, 6 * HOUR), 1),
    "node's peak, 12 h": lambda deal: (_sinking_peak(deal.used, 12 * HOUR), 1),
    "node's peak, 1 day (berthd)": lambda deal: (_sinking_peak(deal.used, DAY), 1),
    "node's peak, 2 days": lambda deal: (_sinking_peak(deal.used, 2 * DAY), 1),
}


def _judged(deal: Deal, peaks: Shares, scale: Shares | float) -> tuple[float, float]:
    """Return the mean offer and the share of overloaded samples, in percent."""
    used, scales = deal.used, np.broadcast_to(scale, peaks.shape)
    errors = np.zeros_like(used)
    for lag in range(1, HOUR + 2):
        errors[lag:] = np.maximum(errors[lag:], (used[lag:] - peaks[:-lag]) / scales[:-lag])
    bins = np.minimum(_ERROR_EDGES.searchsorted(errors), len(_ERROR_EDGES) - 1)
    offers, counts = _DEFAULT_THRESHOLDS[deal.resource] - used, np.zeros(len(_ERROR_EDGES))
    for step in range(1, len(used)):
        counts = counts * 0.5 ** (1 / (7 * DAY)) + np.bincount(bins[step], minlength=len(counts))
        if step >= HOUR / 2 and counts.sum() * RISK >= 1:
            margin = _ERROR_EDGES[::-1][counts[::-1].cumsum().searchsorted(counts.sum() * RISK, side="right")]
            offers[step] = 1 - peaks[step] - margin * scales[step]
    offers = np.maximum(offers, 0)
    return 100 * offers.mean(), 100 * np.mean(_moving_max(offers, HOUR)[:-1] + used[1:] > 1)


def _deals(seeds: range) -> Iterator[tuple[str, str, Deal]]:
    """Yield the half, the trace and resource, and the deal."""
    rows, nanos = read_trace(BITBRAINS)[1], cache(parse_resource_nanos)
    rows.sort(key=lambda row: (row[2], int(row[0])))
    dealt = [[node for _, node in sorted(deal_machines(rows, seed).items())] for seed in seeds]
    for resource, (name, size) in enumerate(((CPU, "32"), (MEMORY, "128Gi"))):
        columns = ([nanos(name, row[first + resource]) / nanos(name, size) for row in rows] for first in (3, 5))
        pods, requests = (np.reshape(column, (-1, 7 * DAY)).T for column in columns)
        for half, steps in zip(("first", "second"), np.split(np.arange(7 * DAY), 2), strict=True):
            for nodes in dealt:
                yield half, f"Bitbrains {name}", Deal(pods[steps], requests[steps], nodes, resource)
    table = np.array([row[1:] for row in read_trace(GOOGLE)[1]], np.float64).reshape(-1, DAY, 4)
    for resource, name in enumerate((CPU, MEMORY)):
        for half, in_half in (("first", table[:, 0, 0] <= 5), ("second", table[:, 0, 0] > 5)):
            pods = table[in_half, :, 2 + resource].T / 800
            for seed in seeds:
                nodes = (np.random.default_rng(seed).permutation(pods.shape[1]) // 8).tolist()
                yield half, f"Google {name}", Deal(pods, np.full_like(pods, 1 / 8), nodes, resource)


def run(quick: bool) -> None:
    if not (BITBRAINS.exists() and GOOGLE.exists()):
        print(f"not measured: {BITBRAINS.name} or {GOOGLE.name} is not in {GOOGLE.parent}")
        return
    halves: dict[str, dict[str, list[Deal]]] = {}
    for half, trace, deal in _deals(range(1, 2 if quick else 6)):
        halves.setdefault(half, {}).setdefault(trace, []).append(deal)
    for half, traces in halves.items():
        print(f"{half + ' half: offered (overloaded)':<34}" + "".join(f"{trace:>18}" for trace in traces))
        for name, predict in PREDICTORS.items():
            means = (np.mean([_judged(deal, *predict(deal)) for deal in deals], axis=0) for deals in traces.values())
            print(f"  {name:<32}" + "".join(f"{offer:9.1f}% ({risk:.2f}%)" for offer, risk in means))
