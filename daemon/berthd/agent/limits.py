"""Calculates what each batch pod may use. It does no I/O.

Only BestEffort pods get a CPU weight, so that no batch pod gains weight against services. Under suppression the batch
pods' CPU is divided by request, and what idle pods leave goes to busy ones. koordlet throttles the cgroup of all
BestEffort pods instead, whether they are batch pods or not.
"""

import math
from collections.abc import Mapping, Sequence

from berthd.agent.sample import Interval
from berthd.model.batch.push import BatchPod, NodeOrders

MIN_CPU_MILLI = 10
"""The kernel's least quota, 1 ms, in the default period. A suppressed pod slows down but never stops."""

_MIN_QUOTA_MICROS = 1000
_MAX_QUOTA_MICROS = (1 << 44) - 1
_MIN_SHARES, _MAX_SHARES = 2, 262144
_MAX_WEIGHT = 10000
_GROWTH = 2
"""How much a pod's use may grow from one sample to the next before it depends on what the others leave."""


def cpu_weight(request_milli: int, unified: bool) -> int:
    """Return what the kubelet gives a pod with that ordinary request: `cpu.shares` on v1, `cpu.weight` on v2."""
    shares = max(_MIN_SHARES, min(_MAX_SHARES, request_milli * 1024 // 1000))
    return 1 + (shares - _MIN_SHARES) * (_MAX_WEIGHT - 1) // (_MAX_SHARES - _MIN_SHARES) if unified else shares


def cpu_quota_micros(limit_milli: int, period_micros: int) -> int:
    return max(_MIN_QUOTA_MICROS, min(_MAX_QUOTA_MICROS, limit_milli * period_micros // 1000))


def batch_budget_milli(pods: Sequence[BatchPod], orders: NodeOrders, latest: Interval) -> float | None:
    """Return the ordered share of the node less what everything but these pods used, within the orders' floor and cap.

    None when the node's use is unknown.
    """
    if orders.suppress_cpu_percent is None or latest.node.cpu_milli is None or latest.cpu_count is None:
        return None
    batch_milli = sum(latest.pods[pod.uid].cpu_milli or 0 for pod in pods if pod.uid in latest.pods)
    budget_milli = latest.cpu_count * 10 * orders.suppress_cpu_percent - max(0.0, latest.node.cpu_milli - batch_milli)
    if orders.suppress_max_milli is not None:
        budget_milli = min(budget_milli, orders.suppress_max_milli)
    return max(budget_milli, latest.cpu_count * 10.0 * orders.suppress_min_percent)


def divide_budget(pods: Sequence[BatchPod], budget_milli: float, latest: Interval) -> dict[str, int]:
    """Return millicores by uid. They add up to at most the budget, unless that leaves a pod under `MIN_CPU_MILLI`.

    The pods share a parent cgroup with BestEffort pods that are not batch, so each needs a quota of its own. Shares
    follow requests. Pods first get what they are likely to use, so that idle ones do not sit on what busy ones need.
    """
    weights = {pod.uid: max(pod.cpu_request_milli, MIN_CPU_MILLI) for pod in pods}
    ceilings = {pod.uid: max(pod.cpu_limit_milli or math.inf, MIN_CPU_MILLI) - MIN_CPU_MILLI for pod in pods}
    likely = {}
    for uid, ceiling in ceilings.items():
        used_milli = latest.pods[uid].cpu_milli if uid in latest.pods else None
        likely[uid] = min(ceiling, weights[uid] if used_milli is None else _GROWTH * used_milli)
    spare_milli = max(0.0, budget_milli - MIN_CPU_MILLI * len(weights))
    first = _fill(spare_milli, weights, likely)
    rest = _fill(max(0.0, spare_milli - sum(first.values())), weights, {u: ceilings[u] - first[u] for u in first})
    return {uid: MIN_CPU_MILLI + int(first[uid] + rest[uid] + 1e-6) for uid in weights}


def _fill(amount: float, weights: Mapping[str, int], room: Mapping[str, float]) -> dict[str, float]:
    """Split `amount` by weight; what one has no room for goes to the others."""
    shares = {}
    weight_left = sum(weights.values())
    for uid in sorted(weights, key=lambda uid: room[uid] / weights[uid]):
        shares[uid] = min(room[uid], amount * weights[uid] / weight_left)
        amount -= shares[uid]
        weight_left -= weights[uid]
    return shares
