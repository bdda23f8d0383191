"""Says which pods and nodes a rescheduling policy leaves alone, beyond the table of protections."""

from berthd.decide.eviction.opt_outs import do_not_move_annotation
from berthd.decide.eviction.protections import Spared, why_protected
from berthd.decide.gangs.members import group_for
from berthd.decide.steps import Cause
from berthd.model.annotations import pod_annotation
from berthd.model.groups import PodGroup, group_named_by
from berthd.model.node import Node
from berthd.model.pod import Pod, belongs_to_node, has_system_priority
from berthd.model.policy.rescheduling import MovePolicy
from berthd.model.workloads import CONTROLLERS
from berthd.state.session import Session

_STARTING_SECONDS = 1800.0
"""A pod that is not ready may be halfway through a migration. After this long it is taken to be broken instead."""
_LAUNCHER = pod_annotation("godel.bytedance.com/pod-launcher")
_NODE_OPT_OUTS = (
    "berthd.io/do-not-move",
    "karpenter.sh/do-not-disrupt",
    "cluster-autoscaler.kubernetes.io/scale-down-disabled",
)


def keeps_node_in_use(pod: Pod) -> bool:
    return not (pod.leaving or belongs_to_node(pod))


def node_opt_out(node: Node) -> str:
    return next((key for key in _NODE_OPT_OUTS if node.annotations.get(key, "false").lower() != "false"), "")


def group_of(session: Session, pod: Pod) -> PodGroup | None:
    name = group_named_by(pod)
    return group_for(session, name) if name else None


def _is_in_gang(session: Session, pod: Pod) -> bool:
    """Return whether the pod's PodGroup is a gang. One that berthd cannot see is taken for a gang."""
    group = group_of(session, pod)
    return group.binds_together if group else group_named_by(pod) is not None


def why_not_movable(session: Session, policy: MovePolicy, pod: Pod) -> str:
    """Return why the pod itself may not be moved, or "" if it may."""
    if why := why_protected(session, Cause.RESCHEDULING, pod):
        return f"it has the annotation {do_not_move_annotation(pod)}" if why is Spared.DO_NOT_MOVE else why.value
    if pod.unreadable:
        return "berthd cannot read it"
    if pod.starting_since is not None and session.now - pod.starting_since < _STARTING_SECONDS:
        return "it is still starting"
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
    if not all(entry.is_generated for entry in pod.resource_claims):
        return "it names a ResourceClaim, whose devices would not move with it"
    if has_system_priority(pod) and "system-critical" not in allowed:
        return "it is system-critical"
    if (pod.has_local_storage or any(claim.ephemeral for claim in pod.claims)) and "local-storage" not in allowed:
        return "it has local storage"
    if "gangs" not in allowed and _is_in_gang(session, pod):
        return "it is a member of a gang"
    steered = session.policy.schedules(pod) or shape.scheduler in session.policy.rescheduling.extender_schedulers
    if not steered and "unsteered" not in allowed:
        return f"{shape.scheduler} would place its replacement, and is not in extender_schedulers"
    return ""
