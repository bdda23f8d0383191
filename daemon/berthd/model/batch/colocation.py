"""Koordinator's colocation strategy, and the layers that a node's own strategy is built from."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from berthd.model.formats.errors import BadInput, printable, quoted, suggestion
from berthd.model.formats.selectors import LabelSelector, Selector, read_selector
from berthd.model.formats.wire import decode
from berthd.model.node import Node

STRATEGY_ANNOTATION = "node.koordinator.sh/colocation-strategy"
CPU_RATIO_LABEL = "node.koordinator.sh/cpu-reclaim-ratio"
MEMORY_RATIO_LABEL = "node.koordinator.sh/memory-reclaim-ratio"

USAGE = "usage"
REQUEST = "request"
MAX_USAGE_REQUEST = "maxUsageRequest"

_INT64 = 2**63 - 1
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


class Pool(Struct, frozen=True, gc=False):
    name: str
    selector: Selector
    strategy: ColocationStrategy


class NodeStrategy(Struct, frozen=True, gc=False):
    strategy: ColocationStrategy
    layers: tuple[str, ...] = ()
    """What was laid over the top level, in order."""
    warnings: tuple[str, ...] = ()


class Colocation(Struct, frozen=True, gc=False):
    top: ColocationStrategy = ColocationStrategy()
    pools: tuple[Pool, ...] = ()
    governs: bool = False
    """Whether every node's batch figures are berthd's to set. If not, those that it did not write are left alone."""

    def for_node(self, node: Node) -> NodeStrategy:
        if not self.top.enable:
            return NodeStrategy(self.top)
        base, pool_name = self.top, None
        for pool in self.pools:
            if pool.selector.matches(node.labels):
                base, pool_name = pool.strategy, pool.name
                break
        annotation = node.annotations.get(STRATEGY_ANNOTATION)
        return _with_node_layers(
            base, pool_name, annotation, node.labels.get(CPU_RATIO_LABEL), node.labels.get(MEMORY_RATIO_LABEL)
        )


class _Key(Struct, frozen=True):
    """One key of Koordinator's strategy."""

    name: str
    type: type
    field: str = ""
    """Empty for a key that only has to be valid: it is for Koordinator's node agent or its mid tier."""
    least: int | None = None
    most: int | None = None


_KEYS = {
    key.name.lower(): key  # Go matches JSON keys in any case
    for key in (
        _Key("enable", bool, "enable"),
        _Key("cpuReclaimThresholdPercent", int, "cpu_reclaim_threshold_percent", 0),
        _Key("memoryReclaimThresholdPercent", int, "memory_reclaim_threshold_percent", 0),
        _Key("cpuCalculatePolicy", str, "cpu_calculate_policy"),
        _Key("memoryCalculatePolicy", str, "memory_calculate_policy"),
        _Key("batchCPUThresholdPercent", int, "batch_cpu_threshold_percent", 0),
        _Key("batchMemoryThresholdPercent", int, "batch_memory_threshold_percent", 0),
        _Key("degradeTimeMinutes", int, "degrade_time_minutes", 1),
        _Key("updateTimeThresholdSeconds", int, "update_time_threshold_seconds", 1),
        _Key("resourceDiffThreshold", float, "resource_diff_threshold"),
        _Key("metricReportIntervalSeconds", int, "metric_report_interval_seconds", 1),
        _Key("metricAggregateDurationSeconds", int, "metric_aggregate_duration_seconds", 1),
        _Key("metricAggregatePolicy", dict),
        _Key("metricMemoryCollectPolicy", str),
        _Key("midCPUThresholdPercent", int, "", 0, 100),
        _Key("midMemoryThresholdPercent", int, "", 0, 100),
        _Key("midUnallocatedPercent", int, "", 0, 100),
        _Key("midStaticCPUReservedPercent", int, "", 0),
        _Key("midStaticMemoryReservedPercent", int, "", 0),
        _Key("midReclaimMode", str),
        _Key("extensions", dict),
    )
}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "a string", dict: "an object"}
_POLICIES = {
    "cpu_calculate_policy": (USAGE, MAX_USAGE_REQUEST),
    "memory_calculate_policy": (USAGE, REQUEST, MAX_USAGE_REQUEST),
}


class _Layer(Struct):
    changes: dict[str, Any] = {}
    out_of_range: list[str] = []
    warnings: list[str] = []


def _read_layer(given: Mapping[str, Any]) -> _Layer:
    """Raises for a value of the wrong type, which makes Koordinator drop the whole document."""
    layer = _Layer()
    for name, value in given.items():
        key = _KEYS.get(name.lower())
        if key is None:
            near = suggestion(name, [each.name for each in _KEYS.values()])
            layer.warnings.append(f"unknown key {quoted(name)} is ignored{near}")
            continue
        if value is None:
            continue
        fits_type = type(value) is key.type or (key.type is float and type(value) is int)
        if not fits_type or (type(value) is int and abs(value) > _INT64):
            raise BadInput(f"{key.name} must be {_TYPE_NAMES[key.type]}, not {quoted(value)}")
        if key.least is not None and value < key.least:
            layer.out_of_range.append(f"{key.name} must be at least {key.least}, not {value}")
        elif key.most is not None and value > key.most:
            layer.out_of_range.append(f"{key.name} must be at most {key.most}, not {value}")
        elif key.type is float and value <= 0:
            layer.out_of_range.append(f"{key.name} must be above 0, not {value}")
        if key.field in _POLICIES and value not in _POLICIES[key.field]:
            choices = ", ".join(_POLICIES[key.field])
            layer.warnings.append(f"{key.name} {quoted(value)} acts as {USAGE}; the choices are {choices}")
            value = USAGE
        if key.field:
            layer.changes[key.field] = value
    return layer


def json_object(text: str) -> dict[str, Any]:
    """The object in a JSON text; null is an empty one, as it is to Go."""
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BadInput(str(error)) from None
    except RecursionError:
        raise BadInput("JSON is nested too deeply") from None
    if value is not None and not isinstance(value, dict):
        raise BadInput(f"expected a JSON object, not {quoted(value)}")
    return value or {}


def parse_ratio(text: str) -> float | None:
    """A decimal number that is neither negative nor absurdly large."""
    number = float(text) if _DECIMAL.fullmatch(text) else math.nan
    return number if 0 <= number * 100 < _INT64 else None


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
            layer = _read_layer(json_object(annotation))
        except BadInput as error:
            warnings.append(f"annotation {STRATEGY_ANNOTATION} is ignored: {error}")
        else:
            strategy = replace(strategy, **layer.changes)
            layers.append(f"annotation {STRATEGY_ANNOTATION}")
            remarks = layer.warnings + [f"{each}, but is used as it is" for each in layer.out_of_range]
            warnings += [f"annotation {STRATEGY_ANNOTATION}: {each}" for each in remarks]
    for label, text, field in (
        (CPU_RATIO_LABEL, cpu_ratio, "cpu_reclaim_threshold_percent"),
        (MEMORY_RATIO_LABEL, memory_ratio, "memory_reclaim_threshold_percent"),
    ):
        if text is None:
            continue
        if (ratio := parse_ratio(text)) is None:
            warnings.append(f"label {label} is ignored: {quoted(text)} is not a ratio (such as 0.6)")
        else:
            strategy = replace(strategy, **{field: int(ratio * 100)})
            layers.append(f"label {label}")
    return NodeStrategy(strategy, tuple(layers), tuple(warnings))


def _take(given: dict[str, Any], name: str) -> Any:
    """Remove a key, in whatever case it is written, and return its last value."""
    values = [given.pop(key) for key in list(given) if key.lower() == name.lower()]
    return values[-1] if values else None


def _read_pool(entry: Any, position: int, top: ColocationStrategy) -> tuple[Pool | None, list[str]]:
    if entry is not None and not isinstance(entry, dict):
        raise BadInput(f"expected an object, not {quoted(entry)}")
    given = dict(entry or {})
    name, selector_json = _take(given, "name"), _take(given, "nodeSelector")
    if not isinstance(name, str | None):
        raise BadInput(f"name must be a string, not {quoted(name)}")
    layer = _read_layer(given)
    if selector_json is None:
        return None, ["it has no nodeSelector, so it matches no node"]
    try:
        wire = decode(msgspec.json.encode(selector_json), LabelSelector)
    except BadInput as error:
        raise BadInput(f"nodeSelector: {error}") from None
    warnings = layer.warnings + [
        f"unknown key {quoted(key)} in nodeSelector is ignored, which widens it; labels go under matchLabels"
        for key in selector_json
        if key not in ("matchLabels", "matchExpressions")
    ]
    try:
        selector = read_selector(wire)
    except BadInput as error:
        return None, [f"it matches no node: {error}"]
    if layer.out_of_range:
        warnings.append(f"its nodes get the top level's strategy, because {layer.out_of_range[0]}")
    strategy = top if layer.out_of_range else replace(top, **layer.changes)
    return Pool(name or f"nodeConfigs[{position}]", selector, strategy), warnings


def read_colocation(config: Mapping[str, Any]) -> tuple[Colocation, list[str]]:
    """A decoded `colocation-config`, and a warning for everything in it that Koordinator ignores."""
    given = dict(config)
    entries = _take(given, "nodeConfigs")
    if not isinstance(entries, list | None):
        raise BadInput(f"nodeConfigs must be a list, not {quoted(entries)}")
    layer = _read_layer(given)
    if layer.out_of_range:
        raise BadInput(layer.out_of_range[0])
    top, pools, warnings = ColocationStrategy(**layer.changes), [], layer.warnings
    for position, entry in enumerate(entries or ()):
        try:
            pool, remarks = _read_pool(entry, position, top)
        except BadInput as error:
            raise BadInput(f"nodeConfigs[{position}]: {error}") from None
        warnings += [f"nodeConfigs[{position}]: {each}" for each in remarks]
        pools += [pool] if pool else []
    if not top.enable and any(pool.strategy.enable for pool in pools):
        warnings.append("no node is enabled, because enable is not true at the top level")
    return Colocation(top, tuple(pools), governs=True), warnings
