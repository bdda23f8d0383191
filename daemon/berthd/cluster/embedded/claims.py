"""Simulates what kube-controller-manager does with ResourceClaims when a pod is evicted and replaced."""

from berthd.cluster.embedded.objects import Json, Objects, merged
from berthd.model.devices.claims import RESOURCE_CLAIMS
from berthd.model.pod import Pod


def release_claims(objects: Objects, pod: Pod) -> dict[str, Json]:
    """Delete the pod's own claims, and drop it from the others. Return those that were made from templates."""
    from_templates = {}
    for entry in pod.resource_claims:
        if (claim := objects.get(RESOURCE_CLAIMS.id, entry.key)) is None:
            continue
        if entry.template:
            from_templates[entry.name] = claim
        if entry.is_generated:
            objects.delete(RESOURCE_CLAIMS.id, entry.key)
            continue
        others = [user for user in claim.get("status", {}).get("reservedFor", ()) if user.get("uid") != pod.uid]
        objects.put(
            RESOURCE_CLAIMS.id, entry.key, merged(claim, {"status": {"reservedFor": others} if others else None})
        )
    return from_templates


def make_claims(objects: Objects, like: dict[str, Json], pod_key: str, pod_uid: str) -> Json | None:
    """Create a new pod's claims, and return the pod's status that names them."""
    namespace, _, pod_name = pod_key.partition("/")
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod_name, "uid": pod_uid, "controller": True}
    for name, claim in like.items():
        metadata = {"name": f"{pod_name}-{name}", "namespace": namespace, "ownerReferences": [owner]}
        objects.put(RESOURCE_CLAIMS.id, f"{pod_key}-{name}", {"metadata": metadata, "spec": claim.get("spec", {})})
    statuses = [{"name": name, "resourceClaimName": f"{pod_name}-{name}"} for name in like]
    return {"resourceClaimStatuses": statuses} if statuses else None
