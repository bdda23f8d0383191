"""Builds what a node's agent is told in reply to a push: when to report, and which pods to limit."""

from functools import lru_cache

from berthd.model.batch.colocation_node import is_batch_pod
from berthd.model.batch.push import BatchPod, NodeOrders
from berthd.model.formats.quantity import BATCH_CPU, BATCH_MEMORY, MAX_AMOUNT
from berthd.model.policy.root import Policy
from berthd.model.shape import Role, Shape
from berthd.state.node_state import NodeState


@lru_cache(maxsize=4096)
def _pod_limit(shape: Shape, resource: str) -> int | None:
    """Return the most that the pod's containers may use at once.

    None if a container has no limit, as in the kubelet: that container would be held to the other containers' limits.
    """
    sidecars = apps = init_peak = 0
    for container in shape.containers:
        limit = container.limits.get(resource, 0)
        if not limit:
            return None
        if container.role is Role.INIT:
            init_peak = max(init_peak, sidecars + limit)
        elif container.role is Role.SIDECAR:
            sidecars += limit
        else:
            apps += limit
    # The request includes the pod's overhead, so the limit must not be below it.
    return min(max(init_peak, sidecars + apps, shape.requests.get(resource, 0)), MAX_AMOUNT) or None


def orders_for(state: NodeState, policy: Policy) -> NodeOrders:
    """Return the agent's orders. Batch pods are listed for as long as they run, even if the node offers nothing."""
    strategy = policy.colocation.for_node(state.node).strategy
    pods = tuple(
        BatchPod(
            pod.uid,
            pod.namespace,
            pod.name,
            pod.shape.requests.get(BATCH_CPU, 0),
            _pod_limit(pod.shape, BATCH_CPU),
            _pod_limit(pod.shape, BATCH_MEMORY),
        )
        for pod in state.pods.values()
        if is_batch_pod(pod) and not pod.reserved_for
    )
    # A node's annotation is not checked for range, and the agent would refuse the whole reply.
    interval_seconds = max(strategy.metric_report_interval_seconds, 1)
    window_seconds = max(strategy.metric_aggregate_duration_seconds, 1)
    return NodeOrders(interval_seconds, window_seconds, pods, policy.relief.suppress_cpu_percent)
