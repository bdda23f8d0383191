"""Detects nodes whose measured use is above the thresholds of pressure relief."""

from msgspec import Struct

from berthd.model.batch.usage import amounts_of, summed
from berthd.model.policy.batch import ReliefSection
from berthd.state.node_state import NodeState

Amounts = tuple[int, int]
"""Millicores and bytes."""


class Pressure(Struct, frozen=True, gc=False):
    """A node that its newest report shows above a threshold."""

    reported_at: float
    used: Amounts
    capacity: Amounts
    since: tuple[float | None, float | None]
    """For CPU and memory: the time of the first report in the unbroken run above the threshold."""

    def sustained(self, section: ReliefSection) -> list[int]:
        """The resources, as positions, that have been pressed for long enough."""
        held = section.sustained_for
        return [i for i, since in enumerate(self.since) if since is not None and self.reported_at - since >= held]


def pressure_on(state: NodeState, before: Pressure | None, section: ReliefSection, now: float) -> Pressure | None:
    """The node's pressure, given what the report before showed.

    Use is summed from its parts. The node's own average would go on counting a pod for a whole window after its
    eviction, and so cause the next one.
    """
    usage = state.usage
    if usage is None or usage.updated_at is None or usage.outside_pods is None:
        return None
    if abs(now - usage.updated_at) > section.max_report_age:
        return None
    capacity = amounts_of(state.node.capacity_nanos)
    thresholds = section.cpu_threshold_percent, section.memory_threshold_percent
    at_most = amounts_of(summed([usage.outside_pods, *usage.pods.values()]))
    if all(at_most[i] * 100 <= capacity[i] * thresholds[i] for i in (0, 1)):  # most nodes, without a look at their pods
        return None
    staying = (usage.pods.get(pod.key, (0, 0)) for pod in state.pods.values() if not (pod.leaving or pod.reserved_for))
    used = amounts_of(summed([usage.outside_pods, *staying]))
    unbroken = before is not None and 0 <= usage.updated_at - before.reported_at <= section.max_report_age

    def since(resource: int) -> float | None:
        if not capacity[resource] or used[resource] * 100 <= capacity[resource] * thresholds[resource]:
            return None
        earlier = before.since[resource] if before and unbroken else None
        return usage.updated_at if earlier is None else earlier

    both = since(0), since(1)
    return None if both == (None, None) else Pressure(usage.updated_at, used, capacity, both)
