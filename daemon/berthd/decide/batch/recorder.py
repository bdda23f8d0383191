"""Turns usage reports into the histories that peaks are predicted from. The daemon and `replay` both use it.

A history advances in *steps* of five minutes, or a twelfth of a shorter horizon. A step counts as the highest of its
reports, so frequent reports neither hide a burst nor pass for more evidence. `forecast.py` explains the other terms.
"""

from collections import defaultdict

from msgspec import Struct, field
from msgspec.structs import replace

from berthd.decide.batch.calibration import (
    Calibrations,
    Counts,
    calibrate_both,
    pooled_errors,
    with_calibrations,
    with_error,
)
from berthd.decide.batch.forecast import ServiceUse, ceiling_percents, is_unbroken, service_use, stored_history
from berthd.decide.batch.terms import Terms, percent_of
from berthd.model.batch.colocation import ColocationStrategy, NodeStrategy
from berthd.model.batch.history import (
    MAX_WINDOW_ENTRIES,
    Calibration,
    ChartPoint,
    ResourceHistory,
    UsageHistory,
    Window,
    extended_chart,
)
from berthd.model.batch.usage import Nanos, NodeUsage, summed
from berthd.model.node import Node
from berthd.model.pausing import checkpoint
from berthd.model.policy.root import Policy
from berthd.state.node_state import NodeState

PEAK_HALF_LIFE_SECONDS = 24 * 3600.0
ERROR_HALF_LIFE_SECONDS = 7 * 24 * 3600.0
CALIBRATIONS_PER_STEP = 5

_LONGEST_STEP_SECONDS = 300.0
_STEPS_PER_HORIZON = 12
_EARLIEST_END_OF_STEP = 0.95
"""Reports jitter, and one that comes a moment early still ends its step."""
_EXPECTED_OVERLOADS_TO_OBSERVE = 5
_NOTABLE_SHARE = 0.005
"""A peak that rises, or a margin that moves, by less of the capacity than this waits for the end of the step."""


def step_seconds(strategy: ColocationStrategy) -> float:
    return min(strategy.prediction_horizon_seconds / _STEPS_PER_HORIZON, _LONGEST_STEP_SECONDS)


class PoolRisk(Struct, frozen=True, rename="camel"):
    """The risk that one pool asks for in one resource, beside the risk that it has run."""

    pool: str
    resource: str
    asked_percent: float
    observed_percent: float | None
    """None until there have been enough predicted steps to expect a few overloads."""
    margin_percent: float | None
    """None while the pool has too few samples for this risk."""
    samples: int


class _Node(Struct, gc=False):
    history: UsageHistory
    layered: NodeStrategy
    reported_at: float = -1.0
    pods: dict[str, Nanos] | None = None
    """The services in the last report."""
    peak: list[float] = field(default_factory=list)
    """It runs ahead of the history's."""
    step_use: list[int] = field(default_factory=lambda: [0, 0])
    """The highest use in the step that is under way."""


def _with_entry(window: Window, time: float, amount: float) -> Window:
    entries = [*(entry for entry in window if entry[1] < amount), (time, amount)]
    if len(entries) > MAX_WINDOW_ENTRIES:  # the lower of the two oldest amounts stands for both, which is the safe side
        entries[:2] = [(entries[1][0], entries[0][1])]
    return tuple(entries)


def _since(window: Window, oldest: float) -> Window:
    return tuple(entry for entry in window if entry[0] >= oldest)


def _starting_history(
    known: UsageHistory | None, node: Node, strategy: ColocationStrategy, time: float
) -> UsageHistory:
    """Return the newer of the known and the stored history. After a gap it warms up again, but keeps its errors."""
    horizon_seconds = strategy.prediction_horizon_seconds
    last = max(filter(None, (known, stored_history(node))), key=lambda history: history.stepped_at, default=None)
    if last and is_unbroken(last, strategy, time):
        return last
    resources = ResourceHistory(), ResourceHistory()
    if last and last.horizon_seconds == horizon_seconds:
        cpu, memory = (replace(past, recent_peaks=(), recent_limits=()) for past in last.resources)
        resources = cpu, memory
    elif last:  # errors over one horizon say nothing about another
        resources = ResourceHistory(last.resources[0].peak), ResourceHistory(last.resources[1].peak)
    return UsageHistory(1, horizon_seconds, time, time, resources, known.chart if known else b"")


def _moves_margin(old: Calibration | None, new: Calibration | None) -> bool:
    if old is None or new is None:
        return old is not new
    if (old.risk_percent, old.is_provisional) != (new.risk_percent, new.is_provisional):
        return True
    return abs(new.margin_share - old.margin_share) > _NOTABLE_SHARE


class Recorder:
    """The histories of all nodes. It reads no clock: time is the reports' own."""

    def __init__(self) -> None:
        self._nodes: dict[str, _Node] = {}
        self._calibrations: dict[tuple[str, tuple[float | None, ...]], Calibrations] = {}
        self.errors_by_pool: dict[str, Counts] = {}
        """As of the last calibration."""
        self.has_uncalibrated_pool = False
        """Whether a pool or a risk has appeared since then."""

    def history(self, node: str) -> UsageHistory | None:
        known = self._nodes.get(node)
        return known.history if known else None

    def forget(self, node: str) -> None:
        self._nodes.pop(node, None)

    def record_report(self, state: NodeState, usage: NodeUsage, layered: NodeStrategy) -> bool:
        """Take a node's report into its history, and return whether that changed. A repeated report changes nothing."""
        strategy, time, node = layered.strategy, usage.updated_at or 0.0, self._nodes.get(state.node.name)
        starts = node is None or not is_unbroken(node.history, strategy, time)
        if node is None or starts:
            history = _starting_history(node.history if node else None, state.node, strategy, time)
            node = _Node(history, layered, peak=[past.peak for past in history.resources])
            self._nodes[state.node.name] = node
        node.layered = layered
        if state.history and state.history == node.history:
            node.history = state.history  # the snapshot has a copy, made by a message, and one is enough to keep
        self.has_uncalibrated_pool |= (layered.pool, strategy.risk_percents) not in self._calibrations
        if time == node.reported_at:
            return False
        services = service_use(state, usage, strategy.prediction_horizon_seconds)
        self._advance_peak(node, services, time)
        history, capacity = node.history, state.node.capacity_nanos
        if time == history.watched_since or time - history.stepped_at >= step_seconds(strategy) * _EARLIEST_END_OF_STEP:
            self._end_step(node, services, capacity, time)
            return True
        cpu, memory = history.resources
        if any(node.peak[i] > history.resources[i].peak + capacity[i] * _NOTABLE_SHARE for i in (0, 1)):
            resources = replace(cpu, peak=node.peak[0]), replace(memory, peak=node.peak[1])
            node.history = replace(history, resources=resources)
            return True
        return starts

    def record_offer(self, state: NodeState, terms: tuple[Terms, Terms], policy: Policy) -> None:
        """Remember what was offered at the end of a step, to chart it and to count the overloads that follow."""
        node = self._nodes[state.node.name]
        history, resources, points = node.history, [], []
        for past, own, used, ceiling_percent in zip(
            history.resources, terms, node.step_use, ceiling_percents(state.node, policy), strict=True
        ):
            offered, predicted_peak = own.capped * own.unit_nanos, own.forecast.predicted_peak if own.forecast else 0
            if predicted_peak and offered:
                limit = max(percent_of(own.capacity, ceiling_percent, own.unit_nanos) - offered, 0) + own.unit_nanos
                past = replace(past, recent_limits=_with_entry(past.recent_limits, history.stepped_at, float(limit)))
            resources.append(past)
            points.append(ChartPoint(*(amount / max(own.capacity, 1) for amount in (used, predicted_peak, offered))))
        chart = extended_chart(history.chart, history.stepped_at, points)
        node.history = replace(history, resources=(resources[0], resources[1]), chart=chart)

    def calibrate(self) -> list[str]:
        """Calculate every pool's margins again. Return the nodes whose histories changed; the rest wait for a step."""
        self._calibrations, self.has_uncalibrated_pool = {}, False
        pools, changed = self._pools(), []
        self.errors_by_pool = {
            pool: pooled_errors(node.history for node in nodes.values()) for pool, nodes in pools.items()
        }
        for nodes in pools.values():
            for name, node in nodes.items():
                checkpoint()
                calibrations, (cpu, memory) = self._calibrations_for(node), node.history.resources
                if _moves_margin(cpu.calibration, calibrations[0]) or _moves_margin(
                    memory.calibration, calibrations[1]
                ):
                    node.history = with_calibrations(node.history, calibrations)
                    changed.append(name)
        return changed

    def risks(self) -> list[PoolRisk]:
        """Return the asked and the observed risk of each pool, for each resource that has a risk set."""
        risks = []
        for pool, nodes in sorted(self._pools().items()):
            for resource, name in enumerate(("cpu", "memory")):
                checkpoint()
                pasts = [node.history.resources[resource] for node in nodes.values()]
                calibrations = (past.calibration for past in pasts if past.calibration)
                if calibration := max(calibrations, key=lambda found: found.samples, default=None):
                    steps = sum(past.predicted_steps for past in pasts)
                    overloaded = sum(past.overloaded_steps for past in pasts)
                    asked = calibration.risk_percent
                    observed = (
                        100 * overloaded / steps if steps * asked / 100 >= _EXPECTED_OVERLOADS_TO_OBSERVE else None
                    )
                    margin_percent = None if calibration.is_provisional else 100 * calibration.margin_share
                    risks.append(PoolRisk(pool, name, asked, observed, margin_percent, int(calibration.samples)))
        return risks

    def _pools(self) -> dict[str, dict[str, _Node]]:
        pools: defaultdict[str, dict[str, _Node]] = defaultdict(dict)
        for name, node in self._nodes.items():
            pools[node.layered.pool][name] = node
        return pools

    def _calibrations_for(self, node: _Node) -> Calibrations:
        pool, risk_percents = key = node.layered.pool, node.layered.strategy.risk_percents
        if key not in self._calibrations:
            self._calibrations[key] = calibrate_both(self.errors_by_pool[pool], risk_percents)
        return self._calibrations[key]

    @staticmethod
    def _advance_peak(node: _Node, services: ServiceUse, time: float) -> None:
        """Let the peak sink for the time since the last report. A pod that came or went moves it by its use."""
        came = went = (0, 0)
        if node.pods is not None and node.pods.keys() != services.pods.keys():
            came = summed(use for key, use in services.pods.items() if key not in node.pods)
            went = summed(use for key, use in node.pods.items() if key not in services.pods)
        elapsed_seconds = max(time - node.reported_at, 0) if node.pods is not None else 0
        kept = 0.5 ** (elapsed_seconds / PEAK_HALF_LIFE_SECONDS)
        step_ended = node.reported_at == node.history.stepped_at
        for resource, used in enumerate(services.total):
            above_use = node.peak[resource] + came[resource] - went[resource] - used
            node.peak[resource] = used + max(above_use, 0) * kept
            node.step_use[resource] = used if step_ended else max(node.step_use[resource], used)
        node.pods, node.reported_at = services.pods, time

    def _end_step(self, node: _Node, services: ServiceUse, capacity: Nanos, time: float) -> None:
        strategy, history = node.layered.strategy, node.history
        # A small fall in the offer waits for a timed write, so batch pods may take the old offer for that much longer.
        oldest = time - strategy.prediction_horizon_seconds - strategy.update_time_threshold_seconds
        fading = 0.5 ** ((time - history.stepped_at) / ERROR_HALF_LIFE_SECONDS)
        resources = []
        for resource, past in enumerate(history.resources):
            used, peak = node.step_use[resource], node.peak[resource]
            peaks, limits = _since(past.recent_peaks, oldest), _since(past.recent_limits, oldest)
            errors, predicted, overloaded = past.errors, past.predicted_steps * fading, past.overloaded_steps * fading
            if peaks and capacity[resource]:
                errors = with_error(errors, (used - peaks[0][1]) / capacity[resource], fading)
            if limits:
                predicted += 1
                if used > limits[0][1]:
                    overloaded += 1
            peaks = _with_entry(peaks, time, peak + services.allowance[resource])
            resources.append(ResourceHistory(peak, peaks, limits, errors, past.calibration, predicted, overloaded))
        node.history = replace(history, stepped_at=time, resources=(resources[0], resources[1]))
        if calibrations := self._calibrations.get((node.layered.pool, strategy.risk_percents)):
            node.history = with_calibrations(node.history, calibrations)
