"""Defines the daemon's answer to `POST /v1/metrics`, which is all that a node's agent learns of the cluster."""

from typing import Annotated

from msgspec import Meta

from berthd.model.formats.quantity import MAX_AMOUNT
from berthd.model.formats.wire import Wire

Amount = Annotated[int, Meta(ge=0, le=MAX_AMOUNT)]
Seconds = Annotated[float, Meta(gt=0)]


class BatchPod(Wire):
    """A live pod of the batch or free class, with its batch resources summed over the whole pod.

    A limit is absent unless every container has one, which is the kubelet's rule for a pod's cgroup.
    """

    uid: str
    namespace: str
    name: str
    cpu_request_milli: Amount = 0
    cpu_limit_milli: Amount | None = None
    memory_limit_bytes: Amount | None = None


class NodeOrders(Wire):
    """How one node is to report, and what it is to enforce."""

    report_interval_seconds: Seconds
    window_seconds: Seconds
    batch_pods: tuple[BatchPod, ...] = ()
    """All of them: the agent lifts its limits from a pod that is left out."""
    suppress_cpu_percent: Annotated[int, Meta(ge=0, le=100)] | None = None
    """Batch pods together get this share of the node's CPUs, less what everything else uses. Absent: no suppression."""


class PushReply(Wire):
    accepted: int = 0
    """How many objects the daemon took."""
    orders: NodeOrders | None = None
    """Absent when the push was not about exactly one node, or the daemon does not know that node's pods yet."""
