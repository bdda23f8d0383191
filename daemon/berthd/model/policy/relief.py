"""Defines `[relief]`: when batch pods are throttled and evicted."""

from typing import Annotated, Any

from berthd.model.batch.config_layers import PoolEntry
from berthd.model.batch.relief_rules import ReliefRules
from berthd.model.formats.errors import BadInput, printable
from berthd.model.formats.selectors import EVERYTHING, selector_for
from berthd.model.policy.base import Duration, Section, doc


class _ReliefKeys(Section, frozen=True):
    """A key that is left out keeps the value of the layer below: the top level, Koordinator's, or the default."""

    enable: Annotated[bool | None, doc("Evict batch pods under pressure. Default: false.")] = None
    cpu_threshold_percent: (
        Annotated[int, doc("Use of CPU capacity above which a node is pressed. Default: 90.", ge=1, le=100)] | None
    ) = None
    cpu_target_percent: (
        Annotated[int, doc("Evictions bring CPU use down to this. Default: 80.", ge=0, le=100)] | None
    ) = None
    memory_threshold_percent: (
        Annotated[int, doc("The same threshold for memory, on the newest sample. Default: 85.", ge=1, le=100)] | None
    ) = None
    memory_target_percent: Annotated[int, doc("The same target for memory. Default: 75.", ge=0, le=100)] | None = None
    sustained_for: (
        Annotated[Duration, doc("How long CPU pressure must last; memory never waits. Default: 1m.")] | None
    ) = None
    max_report_age: Annotated[Duration, doc("An older report evicts nobody. Default: 2m.")] | None = None
    suppress_cpu_percent: (
        Annotated[int, doc("Agents that enforce keep all CPU use under this, by throttling batch pods.", ge=0, le=100)]
        | None
    ) = None
    suppress_min_percent: (
        Annotated[int, doc("Share of CPU capacity that batch pods always keep. Default: 0.", ge=0, le=100)] | None
    ) = None
    starved_below_percent: (
        Annotated[int, doc("Share of their requests at which pods starve; 0 is never. Default: 30.", ge=0, le=99)]
        | None
    ) = None
    starved_target_percent: (
        Annotated[int, doc("Evictions leave the others this share of their requests. Default: 60.", ge=1, le=100)]
        | None
    ) = None
    starved_use_percent: (
        Annotated[int, doc("Pods that use less of their quota than this do not starve. Default: 90.", ge=0, le=100)]
        | None
    ) = None
    starved_for: Annotated[Duration, doc("How long pods must starve. Default: `sustained_for`.")] | None = None

    def changes(self) -> dict[str, Any]:
        return {name: value for name in ReliefRules.__struct_fields__ if (value := getattr(self, name)) is not None}


class ReliefPool(_ReliefKeys, frozen=True):
    """Other values for some nodes. The first pool that matches a node wins."""

    name: Annotated[str, doc("Names the pool in errors.")] = ""
    selector: Annotated[dict[str, str], doc("Labels that a node must have. Empty matches every node.")] = {}


class ReliefSection(_ReliefKeys, frozen=True):
    """Throttles batch pods, and evicts them from a node that is under pressure or on which they starve."""

    pools: Annotated[tuple[ReliefPool, ...], doc("Other values for some nodes; the first that matches wins.")] = ()

    def __post_init__(self) -> None:
        ReliefRules(**self.changes()).check_order()
        for entry in self.entries()[:-1]:
            try:
                ReliefRules(**entry.changes).check_order()
            except BadInput as error:
                raise BadInput(f"{printable(entry.name)}: {error}") from None

    def entries(self) -> list[PoolEntry]:
        """Return each pool's keys laid over the top level's, and then the top level's for every other node."""
        top = self.changes()
        pools = [
            PoolEntry(pool.name or f"pools[{position}]", selector_for(pool.selector), top | pool.changes())
            for position, pool in enumerate(self.pools)
        ]
        return [*pools, PoolEntry("relief", EVERYTHING, top)]
