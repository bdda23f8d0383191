"""Puts a recording's rows together into whole samples.

Exports stamp each row with the time of its own scrape, and leave out what was not measured. Taken as they are, both
would show a node with only some of its pods, and so with more room than it had.
"""

from collections.abc import Mapping
from itertools import pairwise
from statistics import median

from berthd.model.batch.recording import Recording, Sample
from berthd.model.batch.usage import Nanos

_INTERVAL_SECONDS_IF_UNKNOWN = 60.0
_WIDEST_SAMPLE_INTERVALS = 0.9
_LONGEST_GAP_INTERVALS = 3.5
"""A pod with no row for longer than this was not running. One that returns sooner was only not measured."""

_Rows = dict[str, Nanos | None]


def _interval_seconds(rows_by_time: Mapping[float, _Rows]) -> float:
    """Return the usual time between two rows of one pod."""
    last_seen: dict[str, float] = {}
    intervals = []
    for time, rows in rows_by_time.items():
        intervals += [time - last_seen[pod] for pod in rows if pod in last_seen]
        last_seen.update(dict.fromkeys(rows, time))
    return median(intervals) if intervals else _INTERVAL_SECONDS_IF_UNKNOWN


def _merged(rows_by_time: Mapping[float, _Rows], interval_seconds: float) -> dict[float, _Rows]:
    """Join rows into samples. A sample ends when one of its pods has another row, or when the next one is due."""
    samples: dict[float, _Rows] = {}
    started_at = -float("inf")
    for time, rows in rows_by_time.items():
        is_late = time - started_at >= interval_seconds * _WIDEST_SAMPLE_INTERVALS
        if is_late or not samples[started_at].keys().isdisjoint(rows):
            started_at, samples[time] = time, rows
        else:
            samples[started_at].update(rows)
    return samples


def _times_with_gaps(samples: Mapping[float, _Rows], interval_seconds: float) -> set[float]:
    times = list(samples)
    gaps = {time for time, rows in samples.items() if None in rows.values()}
    positions_by_pod: dict[str, list[int]] = {}
    for position, rows in enumerate(samples.values()):
        for pod in rows:
            positions_by_pod.setdefault(pod, []).append(position)
    for positions in positions_by_pod.values():
        for before, after in pairwise(positions):
            if after > before + 1 and times[after] - times[before] <= interval_seconds * _LONGEST_GAP_INTERVALS:
                gaps.update(times[before + 1 : after])
    return gaps


def whole_samples(recording: Recording, node: str) -> tuple[dict[float, Sample], int]:
    """Return a node's samples in order of time, and how many more were left out because some pod was not measured."""
    rows_by_time = dict(sorted(recording.nodes[node].items()))
    interval_seconds = _interval_seconds(rows_by_time)
    samples = _merged({time: dict(rows) for time, rows in rows_by_time.items()}, interval_seconds)
    gaps = _times_with_gaps(samples, interval_seconds)
    whole = {
        time: {pod: use for pod, use in rows.items() if use is not None}
        for time, rows in samples.items()
        if time not in gaps
    }
    return whole, len(gaps)
