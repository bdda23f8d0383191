"""Compares fixed thresholds with the peak predictor on one timeline, and recommends a setting."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache

import numpy as np

from berthd.decide.replay.judging import Judge, follows_prediction, predicted_offers, threshold_offers
from berthd.decide.replay.results import Recommendation, Replay, ReplayRow, ResourceOutcome
from berthd.decide.replay.timeline import Floats, ReplayInput, ReplayTimeline

_RESOURCES = ("cpu", "memory")
_TOLERATED_RISK_FACTOR = 2
"""Overloads come in bursts, so a week's count scatters widely around the risk that was asked for."""
_TOLERATED_SHARE_OF_HINDSIGHT = 0.98
"""A threshold that was chosen in hindsight flatters itself, so the predictor need not quite match it."""


class Comparison:
    def __init__(
        self, inputs: ReplayInput, timeline: ReplayTimeline, judge: Judge, risk_percents: Sequence[float]
    ) -> None:
        """`risk_percents` are those that the timeline was built for."""
        self._inputs, self._timeline, self._columns = inputs, timeline, timeline.resources
        self._judge, self._risk_percents = judge, risk_percents
        self.with_threshold, self.with_risk = cache(self._with_threshold), cache(self._with_risk)

    def result(self, thresholds: Sequence[int], wanted_risk_percents: Sequence[float]) -> Replay:
        """Try the thresholds and the risks, and recommend settings for the wanted risks of CPU and of memory."""
        inputs = self._inputs
        return Replay(
            nodes=len(inputs.nodes),
            nodes_not_enabled=inputs.nodes_not_enabled,
            samples=int(np.count_nonzero(self._timeline.judged)),
            samples_with_gaps=inputs.samples_with_gaps,
            services_alone=self._row(None, None, [np.zeros_like(columns.used) for columns in self._columns]),
            policy=self._row(None, None, [columns.policy_offer for columns in self._columns]),
            thresholds=[self.with_threshold(percent) for percent in thresholds],
            risks=[self.with_risk(percent) for percent in self._risk_percents if self.is_calibrated(percent)],
            recommended=[
                self.recommend(i, percent) for i, percent in enumerate(wanted_risk_percents) if inputs.recorded[i]
            ],
        )

    def is_calibrated(self, risk_percent: float) -> bool:
        """Return whether the recording is long enough that some offer followed the prediction at this risk."""
        return bool(follows_prediction(self._columns[0], risk_percent).any())

    def recommend(self, resource: int, risk_percent: float) -> Recommendation:
        """Recommend the risk key if it kept to the risk and offered about as much as any threshold that did."""

        def at_threshold(percent: int) -> ResourceOutcome:
            outcome = self.with_threshold(percent).outcome(resource)
            assert outcome is not None
            return outcome

        percent = (
            bisect_left(range(101), True, key=lambda tried: at_threshold(tried).overloaded_percent > risk_percent) - 1
        )
        fixed = at_threshold(percent) if percent >= 0 and at_threshold(percent).offered_percent else None
        predicted = self.with_risk(risk_percent).outcome(resource) if self.is_calibrated(risk_percent) else None
        name, least_offer = _RESOURCES[resource], fixed.offered_percent * _TOLERATED_SHARE_OF_HINDSIGHT if fixed else 0
        setting = f"{name}_reclaim_threshold_percent = {percent}" if fixed else ""
        kept_to_risk = predicted and predicted.overloaded_percent <= risk_percent * _TOLERATED_RISK_FACTOR
        if predicted and kept_to_risk and predicted.offered_percent > least_offer:
            setting = f"{name}_overload_risk_percent = {risk_percent:g}"
        return Recommendation(name, risk_percent, predicted, percent if fixed else None, fixed, setting)

    def _with_threshold(self, percent: int) -> ReplayRow:
        return self._row(percent, None, [threshold_offers(columns, percent) for columns in self._columns])

    def _with_risk(self, percent: float) -> ReplayRow:
        position = self._risk_percents.index(percent)
        return self._row(None, percent, [predicted_offers(columns, position, percent) for columns in self._columns])

    def _row(self, threshold_percent: int | None, risk_percent: float | None, offers: list[Floats]) -> ReplayRow:
        cpu, memory = self._judge.outcomes(*offers)
        has_cpu, has_memory = self._inputs.recorded
        return ReplayRow(threshold_percent, risk_percent, cpu if has_cpu else None, memory if has_memory else None)
