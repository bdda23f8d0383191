"""Defines the daemon's answer to `POST /v1/metrics`, which is all that a node's agent learns of the cluster."""

from typing import Annotated

from msgspec import Meta

from berthd.model.formats.quantity import MAX_AMOUNT
from berthd.model.formats.wire import Wire

Amount = Annotated[int, Meta(ge=0, le=MAX_AMOUNT)]
Seconds = Annotated[float, Meta(gt=0)]


class BatchPod(Wire):
    """A live batch or Mid pod, with its resources summed over the whole pod.

    A limit is absent unless every container has one, which is the kubelet's rule for a pod's cgroup.
    """

    uid: str
    namespace: str
    name: str
    cpu_request_milli: Amount = 0
    cpu_limit_milli: Amount | None = None
    memory_limit_bytes: Amount | None = None


class BurstPod(Wire):
    """A service whose containers may run above their CPU limits. Both figures are shares of a container's limit."""

    uid: str
    burst_percent: Amount = 0
    """How much unused quota a container may save up."""
    quota_percent: Amount = 100
    """How far the quota of a throttled container may be raised."""


class NodeOrders(Wire):
    """How one node is to report, and what it is to enforce."""

    report_interval_seconds: Seconds
    window_seconds: Seconds
    batch_pods: tuple[BatchPod, ...] = ()
    """All of them: the agent lifts its limits from a pod that is left out."""
    suppress_cpu_percent: Annotated[int, Meta(ge=0, le=100)] | None = None
    """Batch pods together get this share of the node's CPUs, less what everything else uses. Absent: no suppression."""
    suppress_min_percent: Annotated[int, Meta(ge=0, le=100)] = 0
    """The share of the node's CPUs that suppression always leaves them."""
    suppress_max_milli: Amount | None = None
    """On a node with pinned CPUs, the most that suppression leaves them."""
    memory_spike_bytes: Amount | None = None
    """Send the newest memory sample with each report, and report at once above this use. Huge pages do not count."""
    burst_pods: tuple[BurstPod, ...] = ()
    pinned_milli: dict[str, Amount] = {}
    """By uid, the CPUs that pods have to themselves. It is sent only with `burst_pods`."""
    burst_busy_percent: Annotated[int, Meta(ge=0, le=100)] = 50
    """Raised quotas shrink again while the services that share CPUs use more of them than this."""


class PushReply(Wire):
    accepted: int = 0
    """How many objects the daemon took."""
    orders: NodeOrders | None = None
    """Absent when the push was not about exactly one node, or the daemon does not know that node's pods yet."""
