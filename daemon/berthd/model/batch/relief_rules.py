"""The thresholds at which batch pods are throttled and evicted, for each pool of nodes."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from berthd.model.batch.config_layers import ConfigKey, PoolEntry, config_keys, read_node_strategies
from berthd.model.formats.errors import BadInput, printable

_KOORDINATOR_TARGET_GAP_PERCENT = 2
_LIMIT_AND_TARGET = (
    ("cpu_threshold_percent", "cpu_target_percent"),
    ("memory_threshold_percent", "memory_target_percent"),
    ("starved_below_percent", "starved_target_percent"),
)


class ReliefRules(Struct, frozen=True, gc=False, cache_hash=True):
    """What `[relief]` and Koordinator's `resource-threshold-config` come to on one node."""

    enable: bool = False
    cpu_threshold_percent: int = 90
    cpu_target_percent: int = 80
    memory_threshold_percent: int = 85
    memory_target_percent: int = 75
    sustained_for: float = 60.0
    max_report_age: float = 120.0
    suppress_cpu_percent: int | None = None
    suppress_min_percent: int = 0
    starved_below_percent: int = 30
    starved_target_percent: int = 60
    starved_use_percent: int = 90
    starved_for: float | None = None

    @property
    def evicts_starved_pods(self) -> bool:
        return self.enable and self.suppress_cpu_percent is not None and self.starved_below_percent > 0

    @property
    def suppression_prevents_cpu_pressure(self) -> bool:
        """Whether batch pods are throttled before their use could take the node over the CPU threshold."""
        return self.suppress_cpu_percent is not None and self.suppress_cpu_percent < self.cpu_threshold_percent

    def check_order(self) -> None:
        """Raise `BadInput` if a target is on the wrong side of its threshold."""
        if self.cpu_target_percent >= self.cpu_threshold_percent:
            raise BadInput(f"cpu_target_percent ({self.cpu_target_percent}) must be below cpu_threshold_percent")
        if self.memory_target_percent >= self.memory_threshold_percent:
            raise BadInput(
                f"memory_target_percent ({self.memory_target_percent}) must be below memory_threshold_percent"
            )
        if self.starved_below_percent >= self.starved_target_percent:
            raise BadInput(f"starved_below_percent ({self.starved_below_percent}) must be below starved_target_percent")
        if not self.max_report_age:
            raise BadInput("max_report_age must be above 0")


class ReliefPools:
    """Finds a node's rules. Each list gives its first entry that matches, and the policy's own keys win."""

    def __init__(self, from_koordinator: Sequence[PoolEntry] = (), from_policy: Sequence[PoolEntry] = ()) -> None:
        self.entries = (*from_koordinator, *from_policy)
        self._layers = from_koordinator, from_policy
        self._merged: dict[tuple[int, int], ReliefRules] = {}
        self.top = self._rules_at(len(from_koordinator) - 1, len(from_policy) - 1)
        """The rules of a node that is in no pool."""
        self.evicts_anywhere = any(entry.changes.get("enable") for entry in self.entries)

    def for_labels(self, labels: Mapping[str, str]) -> ReliefRules:
        from_koordinator, from_policy = self._layers
        if len(from_koordinator) <= 1 and len(from_policy) <= 1:
            return self.top
        return self._rules_at(_first_match(from_koordinator, labels), _first_match(from_policy, labels))

    def _rules_at(self, koordinator_position: int, policy_position: int) -> ReliefRules:
        positions = koordinator_position, policy_position
        if positions not in self._merged:
            below, above = (
                layer[position].changes if layer else {}
                for layer, position in zip(self._layers, positions, strict=True)
            )
            # A threshold and its target come from the same file, so that they cannot cross.
            replaced = {key for pair in _LIMIT_AND_TARGET if not above.keys().isdisjoint(pair) for key in pair}
            kept = {key: value for key, value in below.items() if key not in replaced}
            self._merged[positions] = ReliefRules(**{**kept, **above})
        return self._merged[positions]


def _first_match(entries: Sequence[PoolEntry], labels: Mapping[str, str]) -> int:
    return next((position for position, entry in enumerate(entries) if entry.selector.matches(labels)), -1)


_BY_REQUESTS = "berthd evicts for measured use, not for requests above a fallen figure"
_ONLY_BATCH = "berthd evicts only pods that ask for batch or Mid resources"
_THRESHOLD_KEYS = config_keys(
    ConfigKey("enable", bool, "enable"),
    ConfigKey("cpuSuppressThresholdPercent", int, "suppress_cpu_percent", 0, 100),
    ConfigKey("cpuSuppressMinPercent", int, "suppress_min_percent", 0, 100),
    ConfigKey("memoryEvictThresholdPercent", int, "memory_threshold_percent", 1, 100),
    ConfigKey("memoryEvictLowerPercent", int, "memory_target_percent", 0, 100),
    ConfigKey("cpuEvictThresholdPercent", int, "cpu_threshold_percent", 1, 100),
    ConfigKey("cpuEvictLowerPercent", int, "cpu_target_percent", 0, 100),
    ConfigKey("cpuEvictBESatisfactionLowerPercent", int, "starved_below_percent", 0, 100),
    ConfigKey("cpuEvictBESatisfactionUpperPercent", int, "starved_target_percent", 0, 100),
    ConfigKey("cpuEvictBEUsageThresholdPercent", int, "starved_use_percent", 0, 100),
    ConfigKey("cpuEvictTimeWindowSeconds", int, "sustained_for", 1),
    ConfigKey("cpuSuppressPolicy", str, choices=("cfsQuota",), why_ignored="berthd's agent throttles by CFS quota"),
    ConfigKey("cpuEvictPolicy", str, choices=("evictByRealLimit",), why_ignored="berthd goes by the limit in force"),
    ConfigKey("memoryAllocatableEvictThresholdPercent", int, why_ignored=_BY_REQUESTS),
    ConfigKey("memoryAllocatableEvictLowerPercent", int, why_ignored=_BY_REQUESTS),
    ConfigKey("cpuAllocatableEvictThresholdPercent", int, why_ignored=_BY_REQUESTS),
    ConfigKey("cpuAllocatableEvictLowerPercent", int, why_ignored=_BY_REQUESTS),
    ConfigKey("evictEnabledPriorityThreshold", int, why_ignored=_ONLY_BATCH),
    ConfigKey("allocatableEvictPriorityThreshold", int, why_ignored=_ONLY_BATCH),
)
_KOORDINATOR_NAMES = {key.field: key.name for key in _THRESHOLD_KEYS.values() if key.field}
_KOORDINATOR_DEFAULTS = {"suppress_cpu_percent": 65, "memory_threshold_percent": 70, "cpu_threshold_percent": 100}


def _with_koordinator_defaults(entry: PoolEntry, warnings: list[str]) -> PoolEntry:
    if not entry.changes.get("enable"):
        return PoolEntry(entry.name, entry.selector, {})
    changes: dict[str, Any] = {**_KOORDINATOR_DEFAULTS, **entry.changes}
    for threshold, target in _LIMIT_AND_TARGET[:2]:
        changes.setdefault(target, max(changes[threshold] - _KOORDINATOR_TARGET_GAP_PERCENT, 0))
    lower, upper = _LIMIT_AND_TARGET[2]
    if (lower in changes) != (upper in changes):
        given, missing = (lower, upper) if lower in changes else (upper, lower)
        names = _KOORDINATOR_NAMES
        warnings.append(f"{printable(entry.name)}: {names[given]} is ignored without {names[missing]}")
    if lower not in changes or upper not in changes:
        changes |= {lower: 0, upper: 1}
    try:
        ReliefRules(**changes).check_order()
    except BadInput as error:
        words = (_KOORDINATOR_NAMES.get(word, word) for word in str(error).split())
        raise BadInput(f"{printable(entry.name)}: {' '.join(words)}") from None
    return PoolEntry(entry.name, entry.selector, changes)


def read_thresholds(section: Mapping[str, Any]) -> tuple[list[PoolEntry], list[str]]:
    """Read a decoded `resource-threshold-config` as changes to `ReliefRules`, and return them with warnings."""
    entries, warnings = read_node_strategies(section, _THRESHOLD_KEYS)
    return [_with_koordinator_defaults(entry, warnings) for entry in entries], warnings
