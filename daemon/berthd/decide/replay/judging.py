"""Judges a series of offers against what the services went on to use.

At every sample batch pods take the whole offer and use all that they take. They keep it for their run time even if the
offer falls, because a falling figure evicts nobody. That load is added to what the services use at the *next* sample,
which the calculator could not know.
"""

import math

import numpy as np
from numpy.typing import NDArray

from berthd.decide.batch.sync import differs
from berthd.decide.replay.results import ResourceOutcome
from berthd.decide.replay.timeline import Columns, Floats, ReplayTimeline
from berthd.model.policy.root import Policy


def _share_of(capacity: Floats, percent: Floats | float) -> Floats:
    """Round as `terms.percent_of` does."""
    amounts: Floats = np.trunc(np.ceil(capacity) * (percent / 100))
    return amounts


def threshold_offers(columns: Columns, reclaim_percent: Floats | float) -> Floats:
    """Return what the calculator offers at each sample, with another reclaim threshold."""
    idle = columns.unused - _share_of(columns.capacity, 100 - reclaim_percent)
    return np.clip(np.ceil(idle), 0, columns.cap)


def follows_prediction(columns: Columns, risk_percent: float) -> NDArray[np.bool_]:
    """Return the samples at which the node is warm, and its pool has enough errors for the risk."""
    follows: NDArray[np.bool_] = ~np.isnan(columns.expected_peak) & (columns.pool_samples * risk_percent >= 100)
    return follows


def predicted_offers(columns: Columns, risk_position: int, risk_percent: float) -> Floats:
    """Return what the calculator offers at each sample, with one of the risks that the timeline was built for."""
    predicted_peak = columns.expected_peak + columns.margin_shares[risk_position] * columns.capacity
    unused = np.minimum(columns.unused, columns.capacity - predicted_peak)
    offers = np.clip(np.ceil(unused - _share_of(columns.capacity, 100 - columns.ceiling_percent)), 0, columns.cap)
    fallback_percent = np.where(np.isnan(predicted_peak), columns.warm_up_percent, columns.reclaim_percent)
    by_threshold = threshold_offers(columns, fallback_percent)
    chosen: Floats = np.where(follows_prediction(columns, risk_percent), offers, np.fmin(offers, by_threshold))
    return chosen


class Judge:
    def __init__(
        self, timeline: ReplayTimeline, policy: Policy, run_seconds: float, batch_pod: tuple[int, int]
    ) -> None:
        """`batch_pod` is the size of one batch pod, in millicores and bytes, by which evictions are counted."""
        self._timeline, self._policy, self._batch_pod = timeline, policy, batch_pod
        times = timeline.times
        self._positions = np.arange(len(times))
        self._oldest_running = self._positions.copy()
        """For each sample, the first one whose batch pods still run at the next."""
        self._sustained_seconds = np.zeros(len(times))
        for node, span in timeline.spans:
            oldest = span.start + times[span].searchsorted(np.roll(times[span], -1) - run_seconds)
            self._oldest_running[span] = np.where(timeline.judged[span], oldest, self._positions[span])
            self._sustained_seconds[span] = policy.relief_for(node).sustained_for
        self._oldest_running = np.minimum(self._oldest_running, self._positions)

    def outcomes(self, cpu_offers: Floats, memory_offers: Floats) -> tuple[ResourceOutcome, ResourceOutcome]:
        cpu, memory = self._published(cpu_offers, memory_offers)
        return self._outcome(0, cpu), self._outcome(1, memory)

    def _published(self, cpu_offers: Floats, memory_offers: Floats) -> Floats:
        """Return the figures on the Node after each sample. A small change waits for a timed write."""
        published: list[float] = []
        for node, span in self._timeline.spans:
            strategy = self._policy.colocation.for_node(node).strategy
            shown, written_at, band = (0.0, 0.0), -math.inf, strategy.resource_diff_threshold
            times = self._timeline.times[span].tolist()
            for time, cpu, memory in zip(times, cpu_offers[span].tolist(), memory_offers[span].tolist(), strict=True):
                is_due = time - written_at > strategy.update_time_threshold_seconds
                if is_due or differs(shown[0], cpu, band) or differs(shown[1], memory, band):
                    shown, written_at = (cpu, memory), time
                published += shown
        return np.array(published).reshape(-1, 2).T

    def _running(self, taken: Floats) -> Floats:
        """Return the batch load that meets each next sample: the most that was taken within a run time."""
        bounds = np.column_stack([self._oldest_running, self._positions + 1]).ravel()
        return np.maximum.reduceat(np.append(taken, 0), bounds)[::2]

    def _outcome(self, resource: int, offers: Floats) -> ResourceOutcome:
        columns, judged = self._timeline.resources[resource], self._timeline.judged
        load = (np.roll(columns.used, -1) + self._running(offers))[judged]
        capacity = columns.capacity[judged]

        def samples_above(percent: Floats | float) -> int:
            # Offers are rounded up to a whole unit, which is no overload.
            return int(np.count_nonzero(load - 1 >= capacity * percent / 100))

        exceeded, above_relief = samples_above(100), samples_above(columns.relief_percent[judged])
        return ResourceOutcome(
            offered_percent=float(100 * offers[judged].sum() / capacity.sum()),
            exceeded_samples=exceeded,
            exceeded_percent=100 * exceeded / len(load),
            peak_percent=float(100 * (load / capacity).max()),
            above_relief_samples=above_relief,
            above_relief_percent=100 * above_relief / len(load),
            overloaded_percent=100 * samples_above(columns.ceiling_percent[judged]) / len(load),
            evictions=self._evictions(resource, offers),
        )

    def _evictions(self, resource: int, offers: Floats) -> int:
        """Count the pods that relief evicts to reach its target. Nothing is placed that it would evict at once."""
        columns, times = self._timeline.resources[resource], self._timeline.times
        threshold = columns.capacity * columns.relief_percent / 100
        taken, next_used = np.clip(threshold - columns.used, 0, offers), np.roll(columns.used, -1)
        running = self._running(taken)
        suspects = self._timeline.judged & (running > 0) & (next_used + running - 1 >= threshold)
        evictions, last_pressed, pressed_since = 0, -2, 0.0
        for position in suspects.nonzero()[0].tolist():
            still_running = taken[self._oldest_running[position] : position + 1]
            batch_load = still_running.max()
            if next_used[position] + batch_load - 1 < threshold[position]:  # an earlier eviction has made room
                continue
            # A sample is a mean over the time since the one before it.
            pressed_since = pressed_since if position == last_pressed + 1 else times[position]
            last_pressed = position
            if times[position + 1] - pressed_since >= self._sustained_seconds[position]:
                target = columns.capacity[position] * columns.relief_target_percent[position] / 100
                kept = max(target - next_used[position], 0)
                evictions += math.ceil((batch_load - kept) / self._batch_pod[resource])
                np.minimum(still_running, kept, out=still_running)
                last_pressed = -2
        return evictions
