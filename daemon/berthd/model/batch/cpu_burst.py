"""Reads Koordinator's `cpu-burst-config`, which lets services run above their CPU limits for a while."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from berthd.model.annotations import pod_annotation
from berthd.model.batch.config_layers import ConfigKey, config_keys, json_object, read_layer, read_node_strategies
from berthd.model.formats.errors import BadInput
from berthd.model.formats.selectors import Selector

BURST_ANNOTATION = pod_annotation("koordinator.sh/cpuBurst")

_POD_KEYS = (
    ConfigKey("policy", str, "policy", choices=("none", "cpuBurstOnly", "cfsQuotaBurstOnly", "auto")),
    ConfigKey("cpuBurstPercent", int, "burst_percent", 0, 10_000),
    ConfigKey("cfsQuotaBurstPercent", int, "quota_percent", 100, 100_000),
)
_NODE_KEYS = config_keys(
    *_POD_KEYS,
    ConfigKey("sharePoolThresholdPercent", int, "busy_percent", 0, 100),
    ConfigKey("cfsQuotaBurstPeriodSeconds", int, choices=(-1,), why_ignored="a raised quota has no time limit"),
)


class BurstRules(Struct, frozen=True, gc=False, cache_hash=True):
    policy: str = "none"
    burst_percent: int = 1000
    """How much unused quota a container may save up, as a share of its limit."""
    quota_percent: int = 300
    """How far a throttled container's quota may be raised, as a share of its limit."""
    busy_percent: int = 50
    """The use of the node's shared CPUs above which raised quotas shrink again."""


BurstPools = tuple[tuple[Selector, BurstRules], ...]
"""The first that matches a node applies."""


def read_cpu_burst(section: Mapping[str, Any]) -> tuple[BurstPools, list[str]]:
    """Read a decoded `cpu-burst-config`, and return its pools and warnings."""
    entries, warnings = read_node_strategies(section, _NODE_KEYS)
    return tuple((entry.selector, BurstRules(**entry.changes)) for entry in entries), warnings


@lru_cache(maxsize=1024)
def with_pod_annotation(rules: BurstRules, annotation: str | None) -> BurstRules:
    """Lay a pod's own settings over its node's. An annotation that is not valid changes nothing."""
    try:
        layer = read_layer(json_object(annotation or "{}"), config_keys(*_POD_KEYS))
    except BadInput:
        return rules
    return rules if layer.out_of_range else replace(rules, **layer.changes)
