"""Decides what is still to be done about one PersistentVolumeClaim before its pod may be bound."""

from msgspec import Struct

from berthd.model.node import Node
from berthd.model.storage import CLAIMS, VOLUMES, Volume, VolumeClaim
from berthd.state.snapshot import Snapshot


class ClaimFailed(Struct, frozen=True, gc=False):
    why: str


class BindClaim(Struct, frozen=True, gc=False):
    """Reserve the volume for the claim or, with none, select the node on the claim."""

    claim: VolumeClaim
    volume: Volume | None

    @property
    def target(self) -> Volume | VolumeClaim:
        return self.volume or self.claim


class Awaited(Struct, frozen=True, gc=False):
    """Kubernetes' controller, or a provisioner, has the next move."""


def next_step(
    snapshot: Snapshot, claim_key: str, chosen: str, node: Node, written: BindClaim | None
) -> BindClaim | Awaited | ClaimFailed | None:
    """Return the next step for a claim, or None once it is bound to a volume that the node can use.

    `written` is the write that has succeeded, if any. It was conditional on the version that it saw, so any other
    version in the snapshot comes after it.
    """
    claim = snapshot.objects(CLAIMS).get(claim_key)
    if claim is None or claim.terminating or (written and written.claim.uid != claim.uid):
        return ClaimFailed(f"PersistentVolumeClaim {claim_key} was deleted")
    if claim.volume:
        volume = snapshot.objects(VOLUMES).get(claim.volume)
        if volume and not volume.reach.matches(node.name, node.labels):
            return ClaimFailed(
                f"claim {claim.name} was bound to volume {volume.name}, whose node affinity excludes {node.name}"
            )
        return None if claim.bound and volume and not volume.available else Awaited()
    return _static_step(snapshot, claim, chosen, written) if chosen else _provisioning_step(claim, node, written)


def _static_step(
    snapshot: Snapshot, claim: VolumeClaim, chosen: str, written: BindClaim | None
) -> BindClaim | Awaited | ClaimFailed:
    volume = snapshot.objects(VOLUMES).get(chosen)
    if volume is None or volume.terminating:
        return ClaimFailed(f"PersistentVolume {chosen} was deleted")
    if volume.is_for(claim) or (written and written.volume == volume):
        return Awaited()
    if written or not (volume.available and volume.suits(claim.need)):
        return ClaimFailed(f"PersistentVolume {chosen} is no longer free for claim {claim.name}")
    return BindClaim(claim, volume)


def _provisioning_step(claim: VolumeClaim, node: Node, written: BindClaim | None) -> BindClaim | Awaited | ClaimFailed:
    if claim.selected_node == node.name or (written and written.claim == claim):
        return Awaited()
    if claim.selected_node is not None:
        return ClaimFailed(f"the volume of claim {claim.name} is being provisioned for {claim.selected_node}")
    if written:
        return ClaimFailed(f"provisioning failed for claim {claim.name}; its Events say why")
    return BindClaim(claim, None)
