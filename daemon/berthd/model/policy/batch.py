"""`[batch]`, `[relief]` and `[load_aware]`: the sections that act on measured use."""

from typing import Annotated, Any, Literal

from msgspec.structs import replace

from berthd.model.batch.colocation import Colocation, ColocationStrategy, Pool, read_colocation
from berthd.model.batch.colocation_file import read_colocation_file
from berthd.model.formats.errors import BadInput
from berthd.model.formats.selectors import selector_for
from berthd.model.policy.base import Duration, FilePath, Section, doc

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
        Annotated[FilePath, doc("Koordinator's colocation-config, bare or in its ConfigMap, instead of the keys.")]
        | None
    ) = None
    pools: Annotated[tuple[BatchPool, ...], doc("Other values for some nodes; the first that matches wins.")] = ()

    def __post_init__(self) -> None:
        own_keys = [*self.changes(), *(["pools"] if self.pools else [])]
        if self.colocation_config is not None and own_keys:
            raise BadInput(f"colocation_config replaces the other keys; remove it, or remove {', '.join(own_keys)}")
        if not self.enable and any(pool.enable for pool in self.pools):
            raise BadInput("a pool cannot enable batch by itself; set enable = true, and false in the other pools")


class ReliefSection(Section, frozen=True):
    """Evicts batch pods from a node that stays under measured pressure."""

    enable: Annotated[bool, doc("Evict batch pods under pressure.")] = False
    cpu_threshold_percent: Annotated[int, doc("Use of CPU capacity above which a node is pressed.", ge=1, le=100)] = 90
    cpu_target_percent: Annotated[int, doc("Evictions bring CPU use down to this.", ge=0, le=100)] = 80
    memory_threshold_percent: Annotated[int, doc("The same threshold for memory.", ge=1, le=100)] = 85
    memory_target_percent: Annotated[int, doc("The same target for memory.", ge=0, le=100)] = 75
    sustained_for: Annotated[Duration, doc("How long every report must have shown the pressure.")] = Duration(60)
    max_report_age: Annotated[Duration, doc("An older report evicts nobody.")] = Duration(120)
    suppress_cpu_percent: (
        Annotated[int, doc("Agents that enforce keep all CPU use under this, by throttling batch pods.", ge=0, le=100)]
        | None
    ) = None

    def __post_init__(self) -> None:
        if self.cpu_target_percent >= self.cpu_threshold_percent:
            raise BadInput(f"cpu_target_percent ({self.cpu_target_percent}) must be below cpu_threshold_percent")
        if self.memory_target_percent >= self.memory_threshold_percent:
            raise BadInput(
                f"memory_target_percent ({self.memory_target_percent}) must be below memory_threshold_percent"
            )
        if not self.max_report_age:
            raise BadInput("max_report_age must be above 0")


class LoadSection(Section, frozen=True):
    """Places pods by measured use as well as by requests."""

    enable: Annotated[bool, doc("Filter and score nodes by measured use.")] = False
    cpu_threshold_percent: Annotated[int, doc("Share of allocatable CPU that use may reach.", ge=1, le=100)] = 65
    memory_threshold_percent: Annotated[int, doc("The same for memory.", ge=1, le=100)] = 95
    cpu_estimate_percent: Annotated[int, doc("Share of its request that an unmeasured pod uses.", ge=0, le=1000)] = 85
    memory_estimate_percent: Annotated[int, doc("The same for memory.", ge=0, le=1000)] = 70
    max_report_age: Annotated[Duration, doc("A node with an older report is judged by requests alone.")] = Duration(180)
    weight: Annotated[int, doc("Weight of the score that prefers idle nodes; 0 only filters.", ge=0, le=100)] = 1


def load_colocation(section: BatchSection) -> tuple[Colocation, list[str]]:
    """The strategy layers that the section describes, and warnings about them."""
    if section.colocation_config is not None:
        path = section.colocation_config
        config, warnings = read_colocation_file(path)
        try:
            colocation, remarks = read_colocation(config)
        except BadInput as error:
            raise BadInput(f"{path}: {error}") from None
        return colocation, [f"{path}: {each}" for each in warnings + remarks]
    top = ColocationStrategy(**section.changes())
    pools = tuple(
        Pool(pool.name or f"batch.pools[{position}]", selector_for(pool.selector), replace(top, **pool.changes()))
        for position, pool in enumerate(section.pools)
    )
    forgotten = section.enable is None and (section.changes() or pools)
    warnings = ["[batch] has no effect until it says enable = true"] if forgotten else []
    return Colocation(top, pools, governs=top.enable), warnings
