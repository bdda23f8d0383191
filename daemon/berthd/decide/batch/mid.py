"""Works out a node's Mid resources, Koordinator's steadier tier between services and batch pods.

In the mode `static` the figure is a fixed share of the node. Otherwise it is what the node's agent predicts that
services will leave of their requests, plus a share of what they have not requested.

Mid figures are written only where there is something to offer. On a node whose batch figures are berthd's, Mid figures
that another program wrote are left on the Node, but take no pod.
"""

from msgspec import Struct

from berthd.model.batch.colocation import STATIC, ColocationStrategy
from berthd.model.batch.colocation_node import priority_class
from berthd.model.batch.usage import Nanos, NodeUsage, amounts_of, summed
from berthd.model.formats.quantity import MAX_AMOUNT
from berthd.state.node_state import NodeState

MID_OWNER_ANNOTATION = "berthd.io/mid-figures"
"""Marks the Mid figures on a Node as berthd's. Without it they are left as they are."""


class MidTerms(Struct, frozen=True, gc=False):
    """The parts of one Mid figure, in millicores or bytes."""

    static_share: int
    reclaimable: int
    """The prediction, or what is unused now if that is less."""
    unallocated_share: int
    cap: int

    @property
    def published(self) -> int:
        return max(min(self.static_share + self.reclaimable + self.unallocated_share, self.cap, MAX_AMOUNT), 0)


def offers_mid(strategy: ColocationStrategy, usage: NodeUsage | None) -> bool:
    """Return whether the strategy or the report gives the Mid formula anything to offer."""
    if strategy.mid_reclaim_mode == STATIC:
        return bool(strategy.mid_static_cpu_reserved_percent or strategy.mid_static_memory_reserved_percent)
    return strategy.mid_unallocated_percent > 0 or (usage is not None and usage.prod_reclaimable is not None)


def _share(amount: int, percent: int) -> int:
    return int(float(amount) * (percent / 100))


def mid_terms(
    state: NodeState, usage: NodeUsage, strategy: ColocationStrategy, reserved: Nanos, uses_priority_bands: bool
) -> tuple[MidTerms, MidTerms]:
    """Return the terms for CPU and for memory. `reserved` is the node's reservation for its system."""
    capacity = amounts_of(state.node.capacity_nanos)
    caps = (
        _share(capacity[0], strategy.mid_cpu_threshold_percent),
        _share(capacity[1], strategy.mid_memory_threshold_percent),
    )
    if strategy.mid_reclaim_mode == STATIC:
        cpu_share = _share(capacity[0], strategy.mid_static_cpu_reserved_percent)
        memory_share = _share(capacity[1], strategy.mid_static_memory_reserved_percent)
        return MidTerms(cpu_share, 0, 0, caps[0]), MidTerms(memory_share, 0, 0, caps[1])
    of_prod = (
        pod
        for pod in state.pods.values()
        if not pod.reserved_for and priority_class(pod, uses_priority_bands) == "koord-prod"
    )
    requested = amounts_of(summed(pod.shape.declared_nanos for pod in of_prod))
    system = amounts_of(summed([usage.system or (0, 0), usage.host_prod]))
    used = amounts_of(usage.total) if usage.total else capacity
    predicted, kept_back = amounts_of(usage.prod_reclaimable or (0, 0)), amounts_of(reserved)

    def terms(line: int) -> MidTerms:
        unallocated = max(capacity[line] - max(system[line], kept_back[line]) - requested[line], 0)
        reclaimable = max(min(predicted[line], capacity[line] - used[line]), 0)
        return MidTerms(0, reclaimable, _share(unallocated, strategy.mid_unallocated_percent), caps[line])

    return terms(0), terms(1)
