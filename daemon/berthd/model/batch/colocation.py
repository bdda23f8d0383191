"""Reads Koordinator's colocation strategy, and the layers that a node's own strategy is built from."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from berthd.model.batch.config_layers import (
    INT64_MAX,
    ConfigKey,
    config_keys,
    json_object,
    read_layer,
    read_pool_entries,
)
from berthd.model.batch.cpu_burst import BurstPools
from berthd.model.formats.errors import BadInput, printable, quoted
from berthd.model.formats.selectors import Selector
from berthd.model.node import Node

STRATEGY_ANNOTATION = "node.koordinator.sh/colocation-strategy"
CPU_RATIO_LABEL = "node.koordinator.sh/cpu-reclaim-ratio"
MEMORY_RATIO_LABEL = "node.koordinator.sh/memory-reclaim-ratio"

USAGE = "usage"
REQUEST = "request"
MAX_USAGE_REQUEST = "maxUsageRequest"
PREDICTED = "dynamic"
STATIC = "static"
DEFAULT_POOL = "default"
"""Names, in metrics, the nodes that are in no pool."""

MIN_RISK_PERCENT, MAX_RISK_PERCENT = 0.001, 25
MIN_HORIZON_SECONDS, MAX_HORIZON_SECONDS = 12, 24 * 3600

_RISK_KEYS = {
    "cpu_reclaim_threshold_percent": "cpu_overload_risk_percent",
    "memory_reclaim_threshold_percent": "memory_overload_risk_percent",
}
_DECIMAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


class ColocationStrategy(Struct, frozen=True, gc=False, cache_hash=True):
    enable: bool = False
    cpu_reclaim_threshold_percent: int = 60
    memory_reclaim_threshold_percent: int = 65
    cpu_calculate_policy: str = USAGE
    memory_calculate_policy: str = USAGE
    batch_cpu_threshold_percent: int | None = None
    batch_memory_threshold_percent: int | None = None
    degrade_time_minutes: float = 15
    update_time_threshold_seconds: int = 300
    resource_diff_threshold: float = 0.1
    metric_report_interval_seconds: int = 60
    metric_aggregate_duration_seconds: int = 300
    mid_reclaim_mode: str = PREDICTED
    mid_cpu_threshold_percent: int = 100
    mid_memory_threshold_percent: int = 100
    mid_unallocated_percent: int = 0
    mid_static_cpu_reserved_percent: int = 0
    mid_static_memory_reserved_percent: int = 0
    allow_unlimited_pods: bool = False
    cpu_overload_risk_percent: float | None = None
    memory_overload_risk_percent: float | None = None
    prediction_horizon_seconds: int = 3600

    @property
    def risk_percents(self) -> tuple[float | None, float | None]:
        return self.cpu_overload_risk_percent, self.memory_overload_risk_percent

    @property
    def predicts(self) -> bool:
        return self.enable and self.risk_percents != (None, None)

    def overlaid(self, changes: Mapping[str, Any]) -> "ColocationStrategy":
        """Return the strategy under one more layer. One that sets a threshold, and no risk, goes by the threshold."""
        risks_off = {risk: None for threshold, risk in _RISK_KEYS.items() if threshold in changes}
        return replace(self, **{**risks_off, **changes})


class Pool(Struct, frozen=True, gc=False):
    name: str
    selector: Selector
    strategy: ColocationStrategy


class NodeStrategy(Struct, frozen=True, gc=False):
    strategy: ColocationStrategy
    layers: tuple[str, ...] = ()
    """What was laid over the top level, in order."""
    warnings: tuple[str, ...] = ()
    pool: str = DEFAULT_POOL


class Colocation(Struct, frozen=True, gc=False):
    top: ColocationStrategy = ColocationStrategy()
    pools: tuple[Pool, ...] = ()
    governs: bool = False
    """Whether every node's batch figures are berthd's to set. If not, those that it did not write are left alone."""
    uses_priority_bands: bool = False
    """Whether a pod's class follows from its priority and QoS, as in Koordinator, where no label gives it."""
    cpu_burst: BurstPools = ()

    def pool_of(self, labels: Mapping[str, str]) -> Pool | None:
        return next((pool for pool in self.pools if pool.selector.matches(labels)), None)

    @property
    def predicts_anywhere(self) -> bool:
        return self.top.predicts or any(pool.strategy.predicts for pool in self.pools)

    def for_node(self, node: Node) -> NodeStrategy:
        if not self.top.enable:
            return NodeStrategy(self.top)
        pool = self.pool_of(node.labels) if self.pools else None
        base, pool_name = (pool.strategy, pool.name) if pool else (self.top, None)
        annotation = node.annotations.get(STRATEGY_ANNOTATION)
        return _with_node_layers(
            base, pool_name, annotation, node.labels.get(CPU_RATIO_LABEL), node.labels.get(MEMORY_RATIO_LABEL)
        )


_FOR_THE_KOORDLET = "only a koordlet reads it, from the NodeMetric that Koordinator's manager writes"
_KEYS = config_keys(
    ConfigKey("enable", bool, "enable"),
    ConfigKey("cpuReclaimThresholdPercent", int, "cpu_reclaim_threshold_percent", 0),
    ConfigKey("memoryReclaimThresholdPercent", int, "memory_reclaim_threshold_percent", 0),
    ConfigKey("cpuCalculatePolicy", str, "cpu_calculate_policy", choices=(USAGE, MAX_USAGE_REQUEST)),
    ConfigKey("memoryCalculatePolicy", str, "memory_calculate_policy", choices=(USAGE, REQUEST, MAX_USAGE_REQUEST)),
    ConfigKey("batchCPUThresholdPercent", int, "batch_cpu_threshold_percent", 0),
    ConfigKey("batchMemoryThresholdPercent", int, "batch_memory_threshold_percent", 0),
    ConfigKey("degradeTimeMinutes", int, "degrade_time_minutes", 1),
    ConfigKey("updateTimeThresholdSeconds", int, "update_time_threshold_seconds", 1),
    ConfigKey("resourceDiffThreshold", float, "resource_diff_threshold"),
    ConfigKey("metricReportIntervalSeconds", int, "metric_report_interval_seconds", 1),
    ConfigKey("metricAggregateDurationSeconds", int, "metric_aggregate_duration_seconds", 1),
    ConfigKey("midReclaimMode", str, "mid_reclaim_mode", choices=(PREDICTED, STATIC)),
    ConfigKey("midCPUThresholdPercent", int, "mid_cpu_threshold_percent", 0, 100),
    ConfigKey("midMemoryThresholdPercent", int, "mid_memory_threshold_percent", 0, 100),
    ConfigKey("midUnallocatedPercent", int, "mid_unallocated_percent", 0, 100),
    ConfigKey("midStaticCPUReservedPercent", int, "mid_static_cpu_reserved_percent", 0),
    ConfigKey("midStaticMemoryReservedPercent", int, "mid_static_memory_reserved_percent", 0),
    ConfigKey("metricAggregatePolicy", dict, why_ignored=_FOR_THE_KOORDLET),
    ConfigKey("metricMemoryCollectPolicy", str, choices=("usageWithoutPageCache",), why_ignored=_FOR_THE_KOORDLET),
    ConfigKey("extensions", dict, why_ignored="berthd has none of the plugins that read it"),
)


def parse_ratio(text: str) -> float | None:
    """Parse a decimal number. None if it is not one, or is negative or absurdly large."""
    number = float(text) if _DECIMAL.fullmatch(text) else math.nan
    return number if 0 <= number * 100 < INT64_MAX else None


@lru_cache(maxsize=4096)
def _with_node_layers(
    strategy: ColocationStrategy,
    pool: str | None,
    annotation: str | None,
    cpu_ratio: str | None,
    memory_ratio: str | None,
) -> NodeStrategy:
    layers = [] if pool is None else [f"pool {printable(pool)}"]
    warnings = []
    if annotation is not None:
        try:
            layer = read_layer(json_object(annotation), _KEYS)
        except BadInput as error:
            warnings.append(f"annotation {STRATEGY_ANNOTATION} is ignored: {error}")
        else:
            strategy = strategy.overlaid(layer.changes)
            layers.append(f"annotation {STRATEGY_ANNOTATION}")
            remarks = layer.warnings + [f"{remark}, but is used as it is" for remark in layer.out_of_range]
            warnings += [f"annotation {STRATEGY_ANNOTATION}: {remark}" for remark in remarks]
    for label, text, field in (
        (CPU_RATIO_LABEL, cpu_ratio, "cpu_reclaim_threshold_percent"),
        (MEMORY_RATIO_LABEL, memory_ratio, "memory_reclaim_threshold_percent"),
    ):
        if text is None:
            continue
        if (ratio := parse_ratio(text)) is None:
            warnings.append(f"label {label} is ignored: {quoted(text)} is not a ratio (such as 0.6)")
        else:
            strategy = strategy.overlaid({field: int(ratio * 100)})
            layers.append(f"label {label}")
    return NodeStrategy(strategy, tuple(layers), tuple(warnings), pool or DEFAULT_POOL)


def read_colocation(config: Mapping[str, Any]) -> tuple[Colocation, list[str]]:
    """Read a decoded `colocation-config`, and return it with a warning for everything in it that has no effect."""
    given = dict(config)
    entries, pool_warnings = read_pool_entries(given, "nodeConfigs", _KEYS)
    layer = read_layer(given, _KEYS)
    if layer.out_of_range:
        raise BadInput(layer.out_of_range[0])
    top, warnings = ColocationStrategy(**layer.changes), layer.warnings + pool_warnings
    pools = tuple(Pool(entry.name, entry.selector, replace(top, **entry.changes)) for entry in entries)
    if not top.enable and any(pool.strategy.enable for pool in pools):
        warnings.append("no node is enabled, because enable is not true at the top level")
    return Colocation(top, pools, governs=True, uses_priority_bands=True), warnings
