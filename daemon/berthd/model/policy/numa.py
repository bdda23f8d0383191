"""Defines `[numa]`: what node reports leave out, and how NUMA placement is scored."""

from collections.abc import Mapping
from typing import Annotated, Literal

from berthd.model.backoff import backoff
from berthd.model.policy.base import CpuList, Duration, Section, doc


class NumaPool(Section, frozen=True, eq=False):
    """Kubelet settings of some nodes. Where a node's report states a setting, the report wins."""

    selector: Annotated[dict[str, str], doc("Labels that a node must have. Empty selects every node.")] = {}
    policy: Annotated[
        Literal["none", "best-effort", "restricted", "single-numa-node"] | None,
        doc("The kubelet's `topologyManagerPolicy`."),
    ] = None
    scope: Annotated[Literal["container", "pod"] | None, doc("The kubelet's `topologyManagerScope`.")] = None
    cpu_policy: Annotated[
        Literal["none", "static"] | None,
        doc("The kubelet's `cpuManagerPolicy`. Unset: `static` if the report lists CPUs."),
    ] = None
    memory_policy: Annotated[
        Literal["None", "Static"] | None,
        doc("The kubelet's `memoryManagerPolicy`. Unset: `Static` if the report lists memory."),
    ] = None
    reserved_cpus: Annotated[CpuList | None, doc("The kubelet's `reservedSystemCPUs`.")] = None
    full_pcpus_only: Annotated[bool, doc("The CPU manager's option `full-pcpus-only`.")] = False
    options: Annotated[
        tuple[str, ...],
        doc("Other CPU and topology manager options that are on, such as `distribute-cpus-across-numa`."),
    ] = ()
    threads_per_core: Annotated[
        int, doc("For `full_pcpus_only` on nodes whose reports give counts and no CPU ids.", ge=1, le=8)
    ] = 2

    __hash__ = object.__hash__


class NumaSection(Section, frozen=True):
    pools: Annotated[
        tuple[NumaPool, ...],
        doc("The first pool that matches a node applies. Such a node takes no aligned pod until it has reported."),
    ] = ()
    weight: Annotated[int, doc("Weight of the NUMA score among the scheduler's scores.", ge=0, le=1000)] = 1
    rejection_backoff: Annotated[
        Duration,
        doc("How long pods avoid a node whose kubelet rejected their like. Doubles with each repeat, up to 16-fold."),
    ] = Duration(300)

    def backoff_seconds(self, rejections: int) -> float:
        return backoff(rejections, self.rejection_backoff, 16 * self.rejection_backoff)

    def pool_of(self, labels: Mapping[str, str]) -> NumaPool | None:
        for pool in self.pools:
            if pool.selector.items() <= labels.items():
                return pool
        return None
