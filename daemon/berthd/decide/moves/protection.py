"""The pods and nodes that rescheduling leaves alone."""

from berthd.model.annotations import MIRROR, pod_annotation
from berthd.model.groups import PodGroup, group_named_by
from berthd.model.node import Node
from berthd.model.pod import Pod
from berthd.model.policy.rescheduling import MovePolicy
from berthd.model.workloads import CONTROLLERS
from berthd.state.session import Session

_SYSTEM_PRIORITY = 2_000_000_000
_SYSTEM_CLASSES = ("system-cluster-critical", "system-node-critical")
_NO_EVICTION = pod_annotation("descheduler.alpha.kubernetes.io/prefer-no-eviction")
"""Opts out whatever its value."""
_LAUNCHER = pod_annotation("godel.bytedance.com/pod-launcher")

_OPT_OUTS: dict[str, str | None] = {
    pod_annotation("berthd.io/do-not-move"): None,
    pod_annotation("godel.bytedance.com/exclude-from-rescheduling"): "true",
    pod_annotation("karpenter.sh/do-not-disrupt"): None,
    pod_annotation("karpenter.sh/do-not-evict"): None,
    pod_annotation("cluster-autoscaler.kubernetes.io/safe-to-evict"): "false",
    pod_annotation("scheduling.koordinator.sh/eviction-cost"): str(2**31 - 1),
}
"""The value that opts out; None for every value but "false", which covers durations and empty values."""
_NODE_OPT_OUTS = (
    "berthd.io/do-not-move",
    "karpenter.sh/do-not-disrupt",
    "cluster-autoscaler.kubernetes.io/scale-down-disabled",
)


def belongs_to_node(pod: Pod) -> bool:
    """Whether the pod exists for its node's sake, so that a node with only such pods is empty."""
    return (pod.owner is not None and pod.owner.kind in ("DaemonSet", "Node")) or MIRROR in pod.annotations


def keeps_node_in_use(pod: Pod) -> bool:
    return not (pod.leaving or belongs_to_node(pod))


def _opts_out(key: str, value: str) -> bool:
    if key not in _OPT_OUTS:
        return key == _NO_EVICTION
    return value == _OPT_OUTS[key] if _OPT_OUTS[key] else value != "false"


def node_opt_out(node: Node) -> str:
    return next((key for key in _NODE_OPT_OUTS if node.annotations.get(key, "false").lower() != "false"), "")


def group_of(session: Session, pod: Pod) -> PodGroup | None:
    name = group_named_by(pod)
    return session.snapshot.objects(name[0]).get(name[1]) if name else None


def _is_in_gang(session: Session, pod: Pod) -> bool:
    """A group that berthd cannot see is taken for a gang."""
    group = group_of(session, pod)
    return group.binds_together if group else group_named_by(pod) is not None


def why_spared(session: Session, policy: MovePolicy, pod: Pod) -> str:
    """Empty if nothing about the pod itself forbids moving it."""
    if pod.reserved_for:
        return "room is held for it"
    if pod.binding:
        return "it is only just being placed"
    if pod.leaving:
        return "it is already leaving"
    if pod.unreadable:
        return "berthd cannot read it"
    if belongs_to_node(pod):
        return "it is a DaemonSet's or a mirror pod"
    for key, value in pod.annotations.items():
        if _opts_out(key, value.lower()):
            return f"it has the annotation {key}"
    return _why_irreplaceable(session, policy, pod) or _why_too_costly(session, policy, pod)


def _why_irreplaceable(session: Session, policy: MovePolicy, pod: Pod) -> str:
    owner = pod.owner
    if owner is None:
        return "it has no controller to replace it"
    if owner.kind not in policy.owner_kinds:
        return f"it belongs to a {owner.kind}, which is not in owner_kinds"
    if pod.annotations.get(_LAUNCHER, "kubelet") != "kubelet":
        return "it is run by a node manager other than the kubelet"
    kind = CONTROLLERS.get(owner.kind)
    # A file may hold pods without their controllers, and the pod's watch can outrun its controller's.
    workload = session.snapshot.objects(kind).get(f"{pod.namespace}/{owner.name}") if kind else None
    if workload and workload.replicas < policy.min_replicas:
        return f"its {owner.kind} wants {workload.replicas} replicas, and min_replicas is {policy.min_replicas}"
    return ""


def _why_too_costly(session: Session, policy: MovePolicy, pod: Pod) -> str:
    shape, allowed = pod.shape, policy.allow
    if shape.resource_claims:
        return "it has resource claims, so no target can be proved"
    if (
        shape.priority >= _SYSTEM_PRIORITY or shape.priority_class in _SYSTEM_CLASSES
    ) and "system-critical" not in allowed:
        return "it is system-critical"
    if (pod.has_local_storage or any(claim.ephemeral for claim in pod.claims)) and "local-storage" not in allowed:
        return "it has local storage"
    if "gangs" not in allowed and _is_in_gang(session, pod):
        return "it is a member of a gang"
    steered = session.policy.schedules(pod) or shape.scheduler in session.policy.rescheduling.extender_schedulers
    if not steered and "unsteered" not in allowed:
        return f"{shape.scheduler} would place its replacement, and is not in extender_schedulers"
    return ""
