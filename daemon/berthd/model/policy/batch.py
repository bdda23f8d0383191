"""Defines `[batch]` and `[load_aware]`, and joins `[batch]` with `[relief]` and Koordinator's ConfigMap."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from berthd.model.batch.colocation import (
    MAX_HORIZON_SECONDS,
    MAX_RISK_PERCENT,
    MIN_HORIZON_SECONDS,
    MIN_RISK_PERCENT,
    Colocation,
    ColocationStrategy,
    Pool,
    read_colocation,
)
from berthd.model.batch.colocation_file import COLOCATION, CPU_BURST, READ_SECTIONS, THRESHOLDS, read_colocation_file
from berthd.model.batch.config_layers import PoolEntry
from berthd.model.batch.contradictions import compare_thresholds
from berthd.model.batch.cpu_burst import read_cpu_burst
from berthd.model.batch.relief_rules import ReliefPools, read_thresholds
from berthd.model.formats.errors import BadInput, printable
from berthd.model.formats.selectors import selector_for
from berthd.model.policy.base import Duration, FilePath, Section, doc
from berthd.model.policy.relief import ReliefSection

T = TypeVar("T")

_NOT_KOORDINATORS = (
    "allow_unlimited_pods",
    "cpu_overload_risk_percent",
    "memory_overload_risk_percent",
    "prediction_horizon_seconds",
)
"""The keys that may stand beside `colocation_config`, which cannot say them."""
_MAX_PERCENT = 10_000
_MAX_SECONDS = 10**7


class _StrategyKeys(Section, frozen=True):
    """Koordinator's strategy keys, in snake_case. A key that is left out keeps the value of the layer below."""

    enable: Annotated[bool | None, doc("Offer batch capacity. Default: false; a pool can only switch it off.")] = None
    cpu_reclaim_threshold_percent: (
        Annotated[int, doc("Share of CPU that services and batch may fill. Default: 60.", ge=0, le=_MAX_PERCENT)] | None
    ) = None
    memory_reclaim_threshold_percent: (
        Annotated[int, doc("The same for memory. Default: 65.", ge=0, le=_MAX_PERCENT)] | None
    ) = None
    cpu_overload_risk_percent: (
        Annotated[
            float,
            doc(
                "Offer CPU by predicted peak, at this risk of overload. Default: by threshold.",
                ge=MIN_RISK_PERCENT,
                le=MAX_RISK_PERCENT,
            ),
        ]
        | None
    ) = None
    memory_overload_risk_percent: (
        Annotated[float, doc("The same for memory.", ge=MIN_RISK_PERCENT, le=MAX_RISK_PERCENT)] | None
    ) = None
    prediction_horizon_seconds: (
        Annotated[
            int,
            doc(
                "How far ahead peaks are predicted: a batch pod's life. Default: 3600.",
                ge=MIN_HORIZON_SECONDS,
                le=MAX_HORIZON_SECONDS,
            ),
        ]
        | None
    ) = None
    cpu_calculate_policy: (
        Annotated[Literal["usage", "maxUsageRequest"], doc("What a service's CPU counts as. Default: usage.")] | None
    ) = None
    memory_calculate_policy: (
        Annotated[Literal["usage", "request", "maxUsageRequest"], doc("The same for memory. Default: usage.")] | None
    ) = None
    batch_cpu_threshold_percent: (
        Annotated[int, doc("Cap on batch CPU, as a share of capacity. Default: none.", ge=0, le=_MAX_PERCENT)] | None
    ) = None
    batch_memory_threshold_percent: (
        Annotated[int, doc("The same for memory. Default: none.", ge=0, le=_MAX_PERCENT)] | None
    ) = None
    degrade_time_minutes: (
        Annotated[float, doc("Age of a report at which the offer is withdrawn. Default: 15.", gt=0, le=_MAX_SECONDS)]
        | None
    ) = None
    update_time_threshold_seconds: (
        Annotated[int, doc("How long a small change may stay unwritten. Default: 300.", ge=1, le=_MAX_SECONDS)] | None
    ) = None
    resource_diff_threshold: (
        Annotated[float, doc("Relative change that is written at once. Default: 0.1.", gt=0, le=_MAX_PERCENT)] | None
    ) = None
    metric_report_interval_seconds: (
        Annotated[int, doc("How often agents report. Default: 60.", ge=1, le=_MAX_SECONDS)] | None
    ) = None
    metric_aggregate_duration_seconds: (
        Annotated[int, doc("The window that agents average over. Default: 300.", ge=1, le=_MAX_SECONDS)] | None
    ) = None
    mid_reclaim_mode: (
        Annotated[Literal["dynamic", "static"], doc("How Mid resources are worked out. Default: dynamic.")] | None
    ) = None
    mid_unallocated_percent: (
        Annotated[int, doc("Dynamic: share of unrequested capacity offered as Mid. Default: 0.", ge=0, le=100)] | None
    ) = None
    mid_static_cpu_reserved_percent: (
        Annotated[int, doc("Static: share of CPU capacity offered as Mid. Default: 0.", ge=0, le=100)] | None
    ) = None
    mid_static_memory_reserved_percent: Annotated[int, doc("The same for memory. Default: 0.", ge=0, le=100)] | None = (
        None
    )
    mid_cpu_threshold_percent: (
        Annotated[int, doc("Cap on Mid CPU, as a share of capacity. Default: 100.", ge=0, le=100)] | None
    ) = None
    mid_memory_threshold_percent: Annotated[int, doc("The same for memory. Default: 100.", ge=0, le=100)] | None = None
    allow_unlimited_pods: Annotated[
        bool | None, doc("Offer capacity even where berthd's agent says that it limits no pod. Default: false.")
    ] = None

    def changes(self) -> dict[str, Any]:
        return {
            name: value for name in ColocationStrategy.__struct_fields__ if (value := getattr(self, name)) is not None
        }


class BatchPool(_StrategyKeys, frozen=True):
    """Other values for some nodes. The first pool that matches a node wins."""

    name: Annotated[str, doc("Shown by `explain node`.")] = ""
    selector: Annotated[dict[str, str], doc("Labels that a node must have. Empty matches every node.")] = {}


class BatchSection(_StrategyKeys, frozen=True):
    """Offers what services leave idle as `kubernetes.io/batch-cpu` and `kubernetes.io/batch-memory`."""

    colocation_config: (
        Annotated[FilePath, doc("Koordinator's ConfigMap, or its bare colocation-config, instead of the keys.")] | None
    ) = None
    pools: Annotated[tuple[BatchPool, ...], doc("Other values for some nodes; the first that matches wins.")] = ()

    def __post_init__(self) -> None:
        own_keys = [
            *(key for key in self.changes() if key not in _NOT_KOORDINATORS),
            *(["pools"] if self.pools else []),
        ]
        if self.colocation_config is not None and own_keys:
            raise BadInput(f"colocation_config replaces the other keys; remove it, or remove {', '.join(own_keys)}")
        if not self.enable and any(pool.enable for pool in self.pools):
            raise BadInput("a pool cannot enable batch by itself; set enable = true, and false in the other pools")


class LoadSection(Section, frozen=True):
    """Places pods by measured use as well as by requests."""

    enable: Annotated[bool, doc("Filter and score nodes by measured use.")] = False
    cpu_threshold_percent: Annotated[int, doc("Share of allocatable CPU that use may reach.", ge=1, le=100)] = 65
    memory_threshold_percent: Annotated[int, doc("The same for memory.", ge=1, le=100)] = 95
    cpu_estimate_percent: Annotated[int, doc("Share of its request that an unmeasured pod uses.", ge=0, le=1000)] = 85
    memory_estimate_percent: Annotated[int, doc("The same for memory.", ge=0, le=1000)] = 70
    max_report_age: Annotated[Duration, doc("A node with an older report is judged by requests alone.")] = Duration(180)
    weight: Annotated[int, doc("Weight of the score that prefers idle nodes; 0 only filters.", ge=0, le=100)] = 1


class BatchSettings(Struct, frozen=True):
    """What `[batch]`, `[relief]` and Koordinator's ConfigMap come to."""

    colocation: Colocation
    relief: ReliefPools
    contradictions: list[str]
    warnings: list[str]


def _from_own_keys(section: BatchSection) -> tuple[Colocation, list[str]]:
    top = ColocationStrategy(**section.changes())
    pools = tuple(
        Pool(pool.name or f"batch.pools[{position}]", selector_for(pool.selector), top.overlaid(pool.changes()))
        for position, pool in enumerate(section.pools)
    )
    forgotten = section.enable is None and (section.changes().keys() - _NOT_KOORDINATORS or pools)
    warnings = ["[batch] has no effect until it says enable = true"] if forgotten else []
    return Colocation(top, pools, governs=top.enable), warnings


def _from_config_map(path: str, own_keys: dict[str, Any]) -> tuple[Colocation, list[PoolEntry], list[str]]:
    sections, warnings = read_colocation_file(path), list[str]()

    def read(name: str, reader: Callable[[Mapping[str, Any]], tuple[T, list[str]]]) -> T:
        place = path if name == COLOCATION else f"{path}: {name}"
        try:
            value, remarks = reader(sections.get(name, {}))
        except BadInput as error:
            raise BadInput(f"{place}: {error}") from None
        warnings.extend(f"{place}: {remark}" for remark in remarks)
        return value

    if not sections.get(COLOCATION):
        warnings.append(f"{path}: {COLOCATION} is missing or empty, so batch is not enabled")
    colocation = read(COLOCATION, read_colocation)
    colocation = replace(
        colocation,
        top=replace(colocation.top, **own_keys),
        pools=tuple(replace(pool, strategy=replace(pool.strategy, **own_keys)) for pool in colocation.pools),
        cpu_burst=read(CPU_BURST, read_cpu_burst) if sections.get(CPU_BURST) else (),
    )
    thresholds = read(THRESHOLDS, read_thresholds)
    for name, section in sections.items():
        if section and name not in READ_SECTIONS:
            cluster = section.get("clusterStrategy")
            keys = [
                *(cluster if isinstance(cluster, dict) else ()),
                *(key for key in section if key != "clusterStrategy"),
            ]
            listed = f", with {', '.join(keys)}" if keys else ""
            warnings.append(printable(f"{path}: {name} is ignored{listed}"))
    return colocation, thresholds, warnings


def load_batch_settings(batch: BatchSection, relief: ReliefSection) -> BatchSettings:
    """Build each pool's strategy and thresholds, reading Koordinator's ConfigMap if the policy names one."""
    thresholds: list[PoolEntry] = []
    if batch.colocation_config is None:
        colocation, warnings = _from_own_keys(batch)
    else:
        colocation, thresholds, warnings = _from_config_map(batch.colocation_config, batch.changes())
    relief_pools = ReliefPools(thresholds, relief.entries())
    contradictions, mismatches = compare_thresholds(colocation, relief_pools)
    return BatchSettings(colocation, relief_pools, contradictions, warnings + mismatches + contradictions)
