"""Feeds recorded samples to the daemon's own recorder and calculator, in order of time, and keeps what they say."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from berthd.decide.batch.calculator import figures, fresh_until
from berthd.decide.batch.calibration import calibrate
from berthd.decide.batch.forecast import cautious_percent, ceiling_percents, is_warm, service_use
from berthd.decide.batch.recorder import CALIBRATIONS_PER_STEP, Recorder, step_seconds
from berthd.decide.batch.terms import UNIT_NANOS, Terms
from berthd.model.batch.colocation import NodeStrategy
from berthd.model.batch.colocation_node import CLASS_LABEL
from berthd.model.batch.recording import Sample
from berthd.model.batch.usage import Nanos, NodeUsage, summed
from berthd.model.formats.quantity import CPU, MEMORY
from berthd.model.formats.wire import ObjectMeta
from berthd.model.node import Node
from berthd.model.pod import Pod, pod_from
from berthd.model.pod_json import ContainerJson, PodJson, Requirements, SpecJson, StatusJson
from berthd.model.policy.root import Policy
from berthd.state.node_state import NodeState

Floats = NDArray[np.float64]

_FAR_ABOVE_CAPACITY_PERCENT = 100_000


class ReplayInput(Struct, frozen=True):
    nodes: Mapping[str, Node]
    """The enabled nodes, each with some CPU and memory."""
    samples: Mapping[str, Mapping[float, Sample]]
    """By node, in order of time."""
    requests: Mapping[str, Nanos]
    system: Nanos
    """The use outside pods, where a sample has none."""
    policy: Policy
    recorded: tuple[bool, bool]
    """Whether the recording has CPU, and whether it has memory."""
    nodes_not_enabled: int
    samples_with_gaps: int


class Columns(Struct, frozen=True):
    """One resource at every sample, node after node, in millicores or bytes."""

    capacity: Floats
    used: Floats
    policy_offer: Floats
    unused: Floats
    """What the formula would offer with no safety margin, before the floor and the caps."""
    cap: Floats
    """The most that the caps let through."""
    expected_peak: Floats
    """NaN while the node warms up."""
    reclaim_percent: Floats
    warm_up_percent: Floats
    ceiling_percent: Floats
    relief_percent: Floats
    relief_target_percent: Floats
    margin_shares: Floats
    """A row for each risk that is tried."""
    pool_samples: Floats
    """How many errors those margins rest on."""


class ReplayTimeline(Struct, frozen=True):
    """Every sample, node after node. Each is judged by the use at the next one."""

    times: Floats
    judged: NDArray[np.bool_]
    """False where the node's next sample comes after this one has gone stale, or never."""
    spans: list[tuple[Node, slice]]
    resources: tuple[Columns, Columns]


@dataclass(slots=True)
class _NodeRun:
    node: Node
    layered: NodeStrategy
    first_position: int
    next_position: int
    pods: dict[str, Pod] = field(default_factory=dict)


def _service(name: str, request: Nanos) -> Pod:
    resources = Requirements({CPU: f"{request[0]}n", MEMORY: f"{request[1]}n"})
    meta = ObjectMeta(name, uid=name, labels={CLASS_LABEL: "koord-prod"})
    return pod_from(PodJson(meta, SpecJson((ContainerJson("app", resources),)), StatusJson("Running")))


def _state_at(run: _NodeRun, time: float, sample: Sample, inputs: ReplayInput) -> tuple[NodeState, NodeUsage]:
    """Return the node as the daemon would see it. Pods in the node's first sample are taken to be old."""
    started_at = -float("inf") if run.next_position == run.first_position else time
    pods = run.pods = {
        name: run.pods.get(name) or replace(_service(name, inputs.requests.get(name, (0, 0))), started_at=started_at)
        for name in sample
        if name
    }
    uses = {pod.key: sample[name] for name, pod in pods.items()}
    usage = NodeUsage(run.node.name, time, sample.get("", inputs.system), pods=uses)
    return NodeState(run.node, pods, {}, 0, {}, None, usage, 0), usage


def _measures(terms: Terms, used: int, expected_peak: float) -> tuple[float, ...]:
    """Return the first columns of `Columns` that change from sample to sample."""
    unlimited = replace(terms, reclaim_percent=_FAR_ABOVE_CAPACITY_PERCENT, forecast=None)
    unit = terms.unit_nanos
    return used / unit, terms.capped, (terms.capacity - terms.charged) / unit, unlimited.capped, expected_peak / unit


def _settings(run: _NodeRun, policy: Policy, resource: int) -> tuple[float, ...]:
    """Return the columns of `Columns` that are the same at all of a node's samples."""
    strategy, relief = run.layered.strategy, policy.relief_for(run.node)
    reclaim_percent = (strategy.cpu_reclaim_threshold_percent, strategy.memory_reclaim_threshold_percent)[resource]
    ceiling_percent = ceiling_percents(run.node, policy)[resource]
    return (
        run.node.capacity_nanos[resource] / UNIT_NANOS[resource],
        reclaim_percent,
        cautious_percent(resource, reclaim_percent, ceiling_percent),
        ceiling_percent,
        (relief.cpu_threshold_percent, relief.memory_threshold_percent)[resource],
        (relief.cpu_target_percent, relief.memory_target_percent)[resource],
    )


class TimelineBuilder:
    def __init__(self, inputs: ReplayInput, risk_percents: Sequence[float]) -> None:
        self._inputs, self._risk_percents, self._recorder = inputs, risk_percents, Recorder()
        self._runs: list[_NodeRun] = []
        self.sample_count = 0
        for name, node in inputs.nodes.items():
            layered = inputs.policy.colocation.for_node(node)
            self._runs.append(_NodeRun(node, layered, self.sample_count, self.sample_count))
            self.sample_count += len(inputs.samples[name])
        self._measures = np.zeros((2, self.sample_count, 5))
        self._calibrations = np.zeros((2, len(risk_percents) + 1, self.sample_count))
        """For each resource and sample: the margin at each risk, and then the number of errors."""
        self._calibrations_by_pool: dict[str, Floats] = {}

    def run(self) -> Iterator[int]:
        """Go through the recording, and yield the number of samples done at each of its times."""
        inputs, due = self._inputs, defaultdict[float, list[_NodeRun]](list)
        for run in self._runs:
            for time in inputs.samples[run.node.name]:
                due[time].append(run)
        steps = (step_seconds(run.layered.strategy) for run in self._runs)
        calibrate_at, calibration_seconds = -np.inf, min(steps, default=0) / CALIBRATIONS_PER_STEP
        for time, runs in sorted(due.items()):
            reports = [_state_at(run, time, inputs.samples[run.node.name][time], inputs) for run in runs]
            for run, (state, usage) in zip(runs, reports, strict=True):
                self._recorder.record_report(state, usage, run.layered)
            if time >= calibrate_at or self._recorder.has_uncalibrated_pool:
                calibrate_at = time + calibration_seconds
                self._calibrate()
            for run, (state, usage) in zip(runs, reports, strict=True):
                self._offer(run, state, usage, time)
            yield len(runs)

    def _calibrate(self) -> None:
        self._recorder.calibrate()
        for pool, errors in self._recorder.errors_by_pool.items():
            margins = [[calibrate(counts, risk).margin_share for risk in self._risk_percents] for counts in errors]
            self._calibrations_by_pool[pool] = np.column_stack([margins, errors.sum(axis=1)])

    def _offer(self, run: _NodeRun, state: NodeState, usage: NodeUsage, time: float) -> None:
        history = self._recorder.history(run.node.name)
        terms = figures(state.with_history(history), self._inputs.policy, time).terms
        assert terms is not None and history is not None and usage.system is not None
        services, used = (
            service_use(state, usage, history.horizon_seconds),
            summed([usage.system, *usage.pods.values()]),
        )
        for resource, past in enumerate(history.resources):
            expected_peak = max(past.peak, services.total[resource]) + services.allowance[resource]
            measures = _measures(terms[resource], used[resource], expected_peak if is_warm(history) else np.nan)
            self._measures[resource, run.next_position] = measures
        self._calibrations[:, :, run.next_position] = self._calibrations_by_pool.get(run.layered.pool, 0)
        run.next_position += 1

    def timeline(self) -> ReplayTimeline:
        """Return the result, once `run` has ended."""
        samples, runs = self._inputs.samples, self._runs
        times = np.array([time for run in runs for time in samples[run.node.name]])
        judged = np.zeros(len(times), np.bool_)
        for run in runs:
            own_times = times[run.first_position : run.next_position]
            is_fresh = np.diff(own_times) <= fresh_until(0, run.layered.strategy)
            judged[run.first_position : run.first_position + len(is_fresh)] = is_fresh

        def columns(resource: int) -> Columns:
            by_node = np.array([_settings(run, self._inputs.policy, resource) for run in runs]).reshape(-1, 6)
            capacity, *percents = by_node.repeat([len(samples[run.node.name]) for run in runs], axis=0).T
            calibrations = self._calibrations[resource]
            return Columns(*(capacity, *self._measures[resource].T, *percents, calibrations[:-1], calibrations[-1]))

        spans = [(run.node, slice(run.first_position, run.next_position)) for run in runs]
        return ReplayTimeline(times, judged, spans, (columns(0), columns(1)))
