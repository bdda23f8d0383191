"""Predicts the peak of a node's services, so that batch capacity can be offered at a stated risk of overload.

Terms, each for CPU and for memory:

- The *horizon* is how long a batch pod keeps what it was offered.
- The *ceiling* is the use that counts as an overload: the node's capacity, or relief's threshold where that is on.
- The *peak* is the highest use so far. It sinks towards the present use, by half in a day.
- The *allowance* is what pods younger than the horizon request and do not use yet. The peak knows nothing of them.
- The *expected peak* is the peak plus the allowance.
- An *error* is how far use came above the lowest expected peak of the last horizon.
- The *margin* is the error that only the asked share of the pool's past errors exceeds.
- The *predicted peak* is the expected peak plus the margin, and the offer is the ceiling less that.

Invariant: an offer overloads the node only at a step whose error exceeds the margin. So the share of overloaded steps
is the risk that was asked for, as long as future errors are like past ones, however well the peak suits the workload.

Example: a node has 32 CPUs. Its services use 6 and peaked at 10, and a new pod requests 2 and uses none, so the
expected peak is 12. Of the pool's 20,000 errors, 20 were above 12.5% of capacity. At a risk of 0.1% the margin is thus
4 CPUs, the predicted peak is 16, and 16 are offered.

Until the pool has enough errors for the risk, the margin is the largest so far, and the offer is no more than the
reclaim threshold gives. `recorder.py` keeps the peak and the errors, and `calibration.py` finds the margin.
"""

import math
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from berthd.decide.batch.terms import Forecast, Terms, share
from berthd.model.batch.colocation import ColocationStrategy
from berthd.model.batch.colocation_node import QOS_LABEL, is_batch_pod
from berthd.model.batch.history import HISTORY_ANNOTATION, UsageHistory, read_history
from berthd.model.batch.usage import Nanos, NodeUsage, summed
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import NANOS
from berthd.model.formats.times import format_duration
from berthd.model.node import Node
from berthd.model.policy.root import Policy
from berthd.state.node_state import NodeState

_WARM_UP_HORIZONS = 0.5


class ServiceUse(Struct, frozen=True, gc=False):
    """What one report shows of everything that does not run on batch capacity."""

    total: Nanos
    allowance: Nanos
    pods: dict[str, Nanos]
    """The pods in `total`, by `namespace/name`."""


def service_use(state: NodeState, usage: NodeUsage, horizon_seconds: float) -> ServiceUse:
    """Sum the report without its batch pods. What the kubelet reserves, and an LSE pod's CPUs, count as used."""
    pods, allowances = dict(usage.pods), []
    for key in usage.batch_pods:
        del pods[key]
    young_since = (usage.updated_at or 0) - horizon_seconds
    for pod in state.pods.values():
        if pod.reserved_for:
            continue
        if is_batch_pod(pod):
            pods.pop(pod.key, None)
            continue
        used, requested = usage.pods.get(pod.key), pod.shape.declared_nanos
        if used is None:
            allowances.append(requested)
            continue
        if pod.labels.get(QOS_LABEL) == "LSE":
            used = requested[0], used[1]
        pods[pod.key] = used
        if (pod.started_at or pod.created_at) > young_since:
            allowances.append((max(requested[0] - used[0], 0), max(requested[1] - used[1], 0)))
    capacity, allocatable = state.node.capacity_nanos, state.node.allocatable_nanos
    measured = usage.outside_pods or summed([usage.system or (0, 0), usage.host_services])
    reserved = capacity[0] - allocatable[0], capacity[1] - allocatable[1]
    cpu, memory = summed([(max(measured[0], reserved[0]), max(measured[1], reserved[1])), *pods.values()])
    if newest := usage.newest_sample:  # relief judges memory by this sample, so the peak must not miss it
        in_pods = sum(used_bytes for key, used_bytes in newest.pod_bytes.items() if key in pods)
        memory = max(memory, max(newest.outside_pods_bytes * NANOS, reserved[1]) + in_pods * NANOS)
    return ServiceUse((cpu, memory), summed(allowances), pods)


def ceiling_percents(node: Node, policy: Policy) -> tuple[int, int]:
    """Return the shares of CPU and memory above which batch pods would be evicted or throttled, or the node full."""
    relief = policy.relief_for(node)
    cpu, memory = (relief.cpu_threshold_percent, relief.memory_threshold_percent) if relief.enable else (100, 100)
    if relief.suppress_cpu_percent is not None:
        cpu = min(cpu, relief.suppress_cpu_percent)
    return cpu, memory


def cautious_percent(resource: int, reclaim_percent: int, ceiling_percent: int) -> int:
    """Return the reclaim threshold for a node that has no prediction at all. It is never bolder than the default."""
    default = ColocationStrategy()
    default_percent = (default.cpu_reclaim_threshold_percent, default.memory_reclaim_threshold_percent)[resource]
    return min(reclaim_percent, default_percent, ceiling_percent)


def stored_history(node: Node) -> UsageHistory | None:
    """Return the history in the Node's annotation. One that cannot be read is as none, and is written anew."""
    if annotation := node.annotations.get(HISTORY_ANNOTATION):
        with suppress(BadInput):
            return read_history(annotation)
    return None


def history_of(state: NodeState) -> UsageHistory | None:
    """Return the running daemon's history of the node, or else the stored one."""
    return state.history or stored_history(state.node)


def is_unbroken(history: UsageHistory, strategy: ColocationStrategy, reported_at: float) -> bool:
    """Return whether a report of that time continues the history, with no gap that could hide a new workload."""
    longest_gap_seconds = strategy.prediction_horizon_seconds + strategy.degrade_time_minutes * 60
    same_horizon = history.horizon_seconds == strategy.prediction_horizon_seconds
    return same_horizon and abs(reported_at - history.stepped_at) <= longest_gap_seconds


def is_warm(history: UsageHistory) -> bool:
    """Return whether the node has been watched for long enough that its peak means something."""
    return history.stepped_at - history.watched_since >= history.horizon_seconds * _WARM_UP_HORIZONS


def with_forecasts(
    formula: tuple[Terms, Terms], state: NodeState, usage: NodeUsage, strategy: ColocationStrategy, policy: Policy
) -> tuple[Terms, Terms]:
    """Return the terms for CPU and memory, with the prediction in place of the threshold wherever a risk is set."""
    history, horizon_seconds = history_of(state), strategy.prediction_horizon_seconds
    if history is not None and not (is_unbroken(history, strategy, usage.updated_at or 0) and is_warm(history)):
        history = None
    services, ceilings = service_use(state, usage, horizon_seconds), ceiling_percents(state.node, policy)

    def predicted(resource: int) -> Terms:
        terms, risk_percent = formula[resource], strategy.risk_percents[resource]
        if risk_percent is None:
            return terms
        cautious = replace(terms, reclaim_percent=cautious_percent(resource, terms.reclaim_percent, ceilings[resource]))
        if history is None:
            warm_up = format_duration(horizon_seconds * _WARM_UP_HORIZONS)
            return replace(cautious, forecast=Forecast(risk_percent, f"the node has not yet reported for {warm_up}"))
        past = history.resources[resource]
        calibration = past.calibration
        if calibration is None or calibration.risk_percent != risk_percent:
            return replace(cautious, forecast=Forecast(risk_percent, "the margin for this risk is not calculated yet"))
        forecast = Forecast(
            risk_percent,
            peak=max(int(past.peak), services.total[resource]),
            allowance=services.allowance[resource],
            margin=int(calibration.margin_share * terms.capacity),
        )
        by_prediction = replace(terms, reclaim_percent=ceilings[resource], forecast=forecast)
        if calibration.is_provisional and terms.idle <= by_prediction.idle:
            needed = math.ceil(100 / risk_percent)
            samples = min(round(calibration.samples), needed - 1)
            why = f"its pool has {samples:,} of the {needed:,} samples that this risk needs"
            return replace(terms, forecast=Forecast(risk_percent, why))
        return by_prediction

    return predicted(0), predicted(1)


def with_share_of_forecast(zone: Terms, node: Terms, zone_count: int) -> Terms:
    """Return a zone's terms with an equal share of the rise that is predicted for its node."""
    if node.forecast is None or node.forecast.why_unused:
        return zone
    rise = share(node.predicted_rise, zone_count)
    return replace(zone, forecast=Forecast(node.forecast.risk_percent, peak=zone.charged + rise))
