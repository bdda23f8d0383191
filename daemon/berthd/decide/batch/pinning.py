"""Counts the CPUs that the kubelet's static policy gives to single pods, on which batch pods cannot run."""

from functools import lru_cache

from berthd.kubelet.demand import demand_of
from berthd.model.batch.colocation_node import is_batch_pod
from berthd.model.batch.usage import amounts_of
from berthd.model.formats.quantity import CPU
from berthd.model.formats.selectors import REMEMBERED_WORKLOADS
from berthd.model.policy.numa import NumaPool
from berthd.model.policy.root import Policy
from berthd.model.shape import Shape
from berthd.model.topology.report import ReportedResources, TopologyPolicy
from berthd.state.node_state import NodeState


@lru_cache(maxsize=REMEMBERED_WORKLOADS)
def exclusive_cpus(shape: Shape) -> int:
    """Return how many CPUs a kubelet with the static policy pins to such a pod."""
    demand = demand_of(shape)
    return dict(demand.lasting).get(CPU, 0) if demand else 0


def _held_in_report(figures: ReportedResources) -> int:
    if not figures.cpus:
        return sum(supply.allocatable - supply.free for supply in figures.supplies.get(CPU, {}).values())
    if figures.reserved_cpus is None:
        return max(len(figures.cpus) - figures.free_cpus.bit_count() - figures.reserved_cpu_count, 0)
    return len(figures.cpus) - (figures.free_cpus | figures.reserved_cpus).bit_count()


def _is_static(figures: ReportedResources | None, pool: NumaPool | None) -> bool:
    """Return whether the kubelet pins CPUs, by its report, or else by the policy.

    A koordlet lists CPUs as taken whatever the kubelet does, so counts alone are no evidence. A topology policy is.
    """
    if figures is not None and figures.settings.pins_cpus is not None:
        return figures.settings.pins_cpus
    if pool is not None and pool.cpu_policy is not None:
        return pool.cpu_policy == "static"
    aligns = figures is not None and figures.settings.policy not in (None, TopologyPolicy.NONE)
    return aligns or (pool is not None and figures is not None)


def pinned_cpus(state: NodeState, policy: Policy) -> int:
    """Return how many of the node's CPUs are pinned: as many as its report shows, or as its pods ask for if more."""
    figures = state.ledger.merged.figures if state.ledger and state.ledger.merged else None
    if not _is_static(figures, policy.numa.pool_of(state.node.labels)):
        return 0
    of_pods = sum(exclusive_cpus(pod.shape) for pod in state.pods.values() if not pod.reserved_for)
    return max(of_pods, _held_in_report(figures) if figures else 0)


def shared_cpus_left_milli(state: NodeState, policy: Policy) -> int | None:
    """Return the CPU that is neither pinned nor reserved, less what the services that share it use.

    Batch pods can get no more than this, however idle the pinned CPUs are. None on a node where nothing is pinned.
    """
    pinned = pinned_cpus(state, policy)
    if not pinned:
        return None
    measured = state.usage.pods if state.usage else {}
    in_use_milli = sum(
        amounts_of(measured[pod.key])[0] if pod.key in measured else pod.shape.requests.get(CPU, 0)
        for pod in state.pods.values()
        if not (pod.reserved_for or is_batch_pod(pod) or exclusive_cpus(pod.shape))
    )
    # Amplification can raise allocatable above the CPUs that exist.
    unreserved_milli = min(state.node.allocatable.get(CPU, 0), state.node.capacity.get(CPU, 0))
    return max(unreserved_milli - pinned * 1000 - in_use_milli, 0)
