"""Builds what a node's agent is told in reply to a push: when to report, and which pods to limit."""

from collections.abc import Iterator
from functools import lru_cache

from berthd.decide.batch.pinning import exclusive_cpus, shared_cpus_left_milli
from berthd.model.batch.colocation_node import QOS_CLASSES, QOS_LABEL, asks_for_batch, batch_requests, is_batch_pod
from berthd.model.batch.cpu_burst import BURST_ANNOTATION, BurstRules, with_pod_annotation
from berthd.model.batch.push import BatchPod, BurstPod, NodeOrders
from berthd.model.formats.quantity import (
    BATCH_CPU,
    BATCH_MEMORY,
    CPU,
    MAX_AMOUNT,
    MEMORY,
    MID_CPU,
    MID_MEMORY,
    nanos_to_amount,
)
from berthd.model.pod import Pod
from berthd.model.policy.root import Policy
from berthd.model.shape import Role, Shape
from berthd.state.node_state import NodeState


@lru_cache(maxsize=4096)
def pod_limit(shape: Shape, resource: str) -> int | None:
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


def _limit(pod: Pod, batch_resource: str, mid_resource: str) -> int | None:
    return pod_limit(pod.shape, batch_resource if batch_resource in pod.shape.requests else mid_resource)


def _may_burst(pod: Pod) -> bool:
    """Return whether the pod is a service on shared CPUs with a CPU limit, which is Koordinator's class LS."""
    qos = pod.labels.get(QOS_LABEL)
    is_shared = qos == "LS" if qos in QOS_CLASSES else pod.shape.qos == "Burstable"
    is_limited = any(container.limits.get(CPU) for container in pod.shape.containers)
    # The kernel refuses a quota below the burst, so a pod that is being resized has none.
    is_resizing = pod.shape.requests.get(CPU, 0) != nanos_to_amount(CPU, pod.shape.declared_nanos[0])
    return is_shared and is_limited and not (is_resizing or asks_for_batch(pod) or pod.reserved_for)


def _burst_pods(state: NodeState, of_node: BurstRules) -> Iterator[BurstPod]:
    for pod in filter(_may_burst, state.pods.values()):
        rules = with_pod_annotation(of_node, pod.annotations.get(BURST_ANNOTATION))
        if rules.policy != "none":
            burst_percent = 0 if rules.policy == "cfsQuotaBurstOnly" else rules.burst_percent
            yield BurstPod(pod.uid, burst_percent, 100 if rules.policy == "cpuBurstOnly" else rules.quota_percent)


def orders_for(state: NodeState, policy: Policy) -> NodeOrders:
    """Return the agent's orders. Batch pods are listed for as long as they run, even if the node offers nothing."""
    node = state.node
    strategy, relief = policy.colocation.for_node(node).strategy, policy.relief_for(node)
    pods = tuple(
        BatchPod(
            pod.uid,
            pod.namespace,
            pod.name,
            min(batch_requests(pod)[0], MAX_AMOUNT),
            _limit(pod, BATCH_CPU, MID_CPU),
            _limit(pod, BATCH_MEMORY, MID_MEMORY),
        )
        for pod in state.pods.values()
        if is_batch_pod(pod) and not pod.reserved_for
    )
    memory_bytes = max(node.capacity.get(MEMORY, 0) - node.huge_pages_bytes, 0)
    burst = next((rules for selector, rules in policy.colocation.cpu_burst if selector.matches(node.labels)), None)
    burst_pods = tuple(_burst_pods(state, burst)) if burst else ()
    pinned_milli = {}
    if burst_pods and shared_cpus_left_milli(state, policy) is not None:
        pinned_milli = {uid: cpus * 1000 for uid, pod in state.pods.items() if (cpus := exclusive_cpus(pod.shape))}
    return NodeOrders(
        # A node's annotation is not checked for range, and the agent would refuse the whole reply.
        report_interval_seconds=max(strategy.metric_report_interval_seconds, 1),
        window_seconds=max(strategy.metric_aggregate_duration_seconds, 1),
        batch_pods=pods,
        suppress_cpu_percent=relief.suppress_cpu_percent,
        suppress_min_percent=relief.suppress_min_percent,
        suppress_max_milli=None if relief.suppress_cpu_percent is None else shared_cpus_left_milli(state, policy),
        memory_spike_bytes=memory_bytes * relief.memory_threshold_percent // 100 if relief.enable else None,
        burst_pods=burst_pods,
        pinned_milli=pinned_milli,
        burst_busy_percent=(burst or BurstRules()).busy_percent,
    )
