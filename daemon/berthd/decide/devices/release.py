"""Finds the allocated ResourceClaims that could be given back for the sake of their own pending pod."""

from berthd.model.devices.claims import FINALIZER, RESOURCE_CLAIMS, ResourceClaim
from berthd.model.pausing import shared_checkpoint
from berthd.model.pod import Pod
from berthd.state.snapshot import Snapshot


def claims_to_release(snapshot: Snapshot) -> list[tuple[Pod, ResourceClaim]]:
    """Return each claim that a scheduler has allocated, and that one pending pod names and nobody else has reserved."""
    found = []
    for key, loose in snapshot.facts.loose_claims.items():
        shared_checkpoint()
        claim, pod = snapshot.objects(RESOURCE_CLAIMS).get(key), snapshot.pod(loose.only_user)
        if claim is None or pod is None or pod.uid not in snapshot.unplaced or pod.uid in snapshot.holds:
            continue
        if FINALIZER in claim.finalizers and all(consumer.uid == pod.uid for consumer in claim.reserved_for):
            found.append((pod, claim))
    return found
