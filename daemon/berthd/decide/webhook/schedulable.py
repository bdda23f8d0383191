"""Decides whether berthd can schedule a new pod. `schedulerName` is immutable, so in doubt the answer is no."""

import msgspec

from berthd.decide.filters.nodes import tolerated
from berthd.decide.filters.pod_itself import pod_filter
from berthd.decide.refusal import Unsupported
from berthd.decide.webhook.patches import Json
from berthd.model.devices.classes import DEVICE_CLASSES
from berthd.model.formats.selectors import selector_for
from berthd.model.pod import Pod, read_pod
from berthd.model.pod_fields import unknown_fields
from berthd.model.storage import CLAIMS, VOLUMES
from berthd.state.session import Session


def why_unschedulable(session: Session, manifest: Json, namespace: str) -> str:
    """Return why berthd might never place the pod, or "". The reason quotes nothing but the pod itself."""
    if unknown := next(unknown_fields(manifest["spec"]), None):
        return f"berthd does not know {unknown}"
    pod = read_pod(msgspec.json.encode(manifest))
    if isinstance(refusal := pod_filter(session, pod), Unsupported):
        return str(refusal)
    if pod.resource_claims and not session.snapshot.objects(DEVICE_CLASSES):
        return "it has resource claims, and berthd sees no DeviceClass"
    if not _may_run_in_pool(session, pod, namespace):
        return "its node selector, affinity, tolerations or volumes keep it out of berthd's node pool"
    return ""


def _may_run_in_pool(session: Session, pod: Pod, namespace: str) -> bool:
    table, pool = session.table, selector_for(session.policy.cluster.node_selector)
    if not pool.requirements:
        return True
    rules = [pod.shape.node_rule]
    for wanted in pod.claims:
        claim = session.snapshot.objects(CLAIMS).get(f"{namespace}/{wanted.name}")
        if claim and (volume := session.snapshot.objects(VOLUMES).get(claim.volume)):
            rules.append(volume.reach)
    # A pod that names the pool can run nowhere else, even while the pool has no node for it.
    if set(pool.requirements) <= set(pod.shape.node_rule.selector.requirements):
        return True
    nodes = table.selected(pool) & tolerated(table, pod.shape.tolerations)
    for rule in rules:
        nodes = nodes & table.matching(rule)
    return bool(nodes.any())
