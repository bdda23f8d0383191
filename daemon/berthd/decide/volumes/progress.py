"""What is still to be done about one claim before its pod may be bound."""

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
    snapshot: Snapshot, claim_key: str, chosen: str, node: Node, asked: BindClaim | None
) -> BindClaim | Awaited | ClaimFailed | None:
    """None once the claim is bound to a volume that the node reaches. `asked` is the write that succeeded, if any.

    That write was conditional on the version that it saw, so any other version in the snapshot comes after it.
    """
    claim = snapshot.objects(CLAIMS).get(claim_key)
    if claim is None or claim.terminating or (asked and asked.claim.uid != claim.uid):
        return ClaimFailed(f"claim {claim_key} was deleted")
    if claim.volume:
        volume = snapshot.objects(VOLUMES).get(claim.volume)
        if volume and not volume.reach.matches(node.name, node.labels):
            return ClaimFailed(
                f"claim {claim.name} was bound to volume {volume.name}, which {node.name} does not reach"
            )
        return None if claim.bound and volume and not volume.available else Awaited()
    return _static_step(snapshot, claim, chosen, asked) if chosen else _provisioning_step(claim, node, asked)


def _static_step(
    snapshot: Snapshot, claim: VolumeClaim, chosen: str, asked: BindClaim | None
) -> BindClaim | Awaited | ClaimFailed:
    volume = snapshot.objects(VOLUMES).get(chosen)
    if volume is None or volume.terminating:
        return ClaimFailed(f"volume {chosen} was deleted")
    if volume.is_for(claim) or (asked and asked.volume == volume):
        return Awaited()
    if asked or not (volume.available and volume.suits(claim.need)):
        return ClaimFailed(f"volume {chosen} is no longer free for claim {claim.name}")
    return BindClaim(claim, volume)


def _provisioning_step(claim: VolumeClaim, node: Node, asked: BindClaim | None) -> BindClaim | Awaited | ClaimFailed:
    if claim.selected_node == node.name or (asked and asked.claim == claim):
        return Awaited()
    if claim.selected_node is not None:
        return ClaimFailed(f"the volume of claim {claim.name} is being made for {claim.selected_node}")
    if asked:
        return ClaimFailed(f"provisioning failed for claim {claim.name}; its Events say why")
    return BindClaim(claim, None)
