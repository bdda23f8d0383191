"""Remembers which workloads each kubelet has rejected, so that their next pods go elsewhere.

A kubelet that rejects a pod ends it at once, so its node looks empty and attracts the replacement. Rejections by the
topology managers are not here: the NUMA ledger keeps those, as they end when the node's report changes.
"""

from collections.abc import Mapping

from msgspec import Struct

from berthd.kubelet.demand import demand_of
from berthd.model.pausing import shared_checkpoint
from berthd.model.pod import Pod
from berthd.state.numa.ledger import was_rejected
from berthd.state.store import Store, Version

_REASONS = (
    "OutOf",  # followed by the resource's name
    "UnexpectedAdmissionError",
    "NodeAffinity",
    "NodeName",
    "NodePorts",
    "TaintToleration",
    "AppArmor",
    "SysctlForbidden",
    "PodOSNotSupported",
    "PodOSSelectorNodeLabelDoesNotMatch",
    "InvalidNodeInfo",
    "NodeShutdown",
    "VolumeAttachmentLimitExceeded",
)
_MEMORY_SECONDS = 7200.0
_PRUNE_SECONDS = 60.0
_ON_THE_WAY_SECONDS = 5.0


class KubeletRejection(Struct, frozen=True, gc=False):
    reason: str
    at: float
    count: int


def rejection_key(pod: Pod) -> str:
    """Return the uid of the pod's controller, or for a bare pod its namespace and requests."""
    return pod.owner.uid if pod.owner else f"{pod.namespace} {sorted(pod.shape.requests.items())}"


def is_refused_by_kubelet(pod: Pod) -> bool:
    """Return whether the kubelet ended the pod at admission, for a reason that the NUMA ledger does not record."""
    is_refused = pod.phase == "Failed" and pod.status_reason.startswith(_REASONS)
    return is_refused and not (was_rejected(pod) and demand_of(pod.shape))


class KubeletRejections:
    def __init__(self) -> None:
        self._by_workload: Store[Mapping[str, KubeletRejection]] = Store()
        self._new: list[Pod] = []
        self._pruned_at: float | None = None

    def record(self, pod: Pod) -> None:
        """Record a pod that has just been seen to have ended on its node."""
        if is_refused_by_kubelet(pod):
            self._new.append(pod)

    def publish(self, now: float) -> Version[Mapping[str, KubeletRejection]]:
        """Return the last rejection by workload, then by node."""
        is_first = self._pruned_at is None
        for pod in sorted(self._new, key=lambda pod: pod.created_at):
            # At the start, only the pod's own times say whether the rejection is recent.
            self._add(pod, min(now, pod.started_at or pod.created_at or now) if is_first else now)
        self._new.clear()
        if self._pruned_at is None or now - self._pruned_at > _PRUNE_SECONDS:
            self._pruned_at = now
            for workload, by_node in self._by_workload.publish().items():
                recent = {node: known for node, known in by_node.items() if now - known.at < _MEMORY_SECONDS}
                self._by_workload.put(workload, recent or None)
        return self._by_workload.publish()

    def _add(self, pod: Pod, at: float) -> None:
        shared_checkpoint()
        by_node = self._by_workload.get(rejection_key(pod)) or {}
        rejection = KubeletRejection(pod.status_reason, at, 1)
        if last := by_node.get(pod.node):
            # Pods that were on their way when the last one was rejected are the same mistake, not a repeat.
            is_repeat = pod.created_at > last.at or at > last.at + _ON_THE_WAY_SECONDS
            rejection = KubeletRejection(
                pod.status_reason, max(at, last.at), last.count + 1 if is_repeat else last.count
            )
        self._by_workload.put(rejection_key(pod), {**by_node, pod.node: rejection})
