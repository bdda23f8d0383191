"""Tracks which pods use each PersistentVolumeClaim, and the volumes assumed for pods that are not bound yet."""

from typing import TypeVar

from msgspec import Struct

from berthd.model.assignments import VolumeAssignment
from berthd.model.pod import HAS_CLAIMS, Pod
from berthd.state.session import Session
from berthd.state.views import PodIndex

T = TypeVar("T")

Choices = dict[str, str]


class AssumedBinding(Struct, frozen=True, gc=False):
    """The node and volume chosen for a claim. With no volume, one is to be provisioned for the node."""

    claim_key: str
    node: str
    volume: str


_Holders = dict[str, dict[tuple[str, str], T]]
"""By a claim's key or a volume's name, then by the pod's uid and node: held room has its pod's uid."""


class ClaimUses(PodIndex):
    signature = HAS_CLAIMS

    def __init__(self) -> None:
        super().__init__()
        self._users: _Holders[Pod] = {}
        self._by_claim: _Holders[AssumedBinding] = {}
        self._by_volume: _Holders[AssumedBinding] = {}
        self.generation = object()
        """Replaced whenever a chosen volume is given back."""

    def count(self, pod: Pod, times: int) -> None:
        for claim in pod.claims:
            if not claim.ephemeral:
                _count(self._users, f"{pod.namespace}/{claim.name}", pod, pod, times)
        if pod.assignments and (chosen := pod.assignment(VolumeAssignment)):
            for name, volume in chosen.volumes.items():
                assumed = AssumedBinding(f"{pod.namespace}/{name}", pod.node, volume)
                _count(self._by_claim, assumed.claim_key, pod, assumed, times)
                if volume:
                    _count(self._by_volume, volume, pod, assumed, times)
                    if times < 0:
                        self.generation = object()

    def other_users(self, claim_key: str, pod: Pod) -> list[Pod]:
        """Return the other pods that use the claim. Room held for this pod, or its owner's next pod, is not one."""
        its_own = (pod.uid, pod.owner.uid if pod.owner else pod.uid)
        users = self._users.get(claim_key, {}).values()
        return [user for user in users if user.uid != pod.uid and user.reserved_for not in its_own]

    def assumed_binding(self, claim_key: str, pod: Pod) -> AssumedBinding | None:
        """Return what another pod that shares the claim has already chosen for it."""
        bindings = sorted(self._by_claim.get(claim_key, {}).items())
        return next((assumed for (uid, _), assumed in bindings if uid != pod.uid), None)

    def has_choice(self, claim_key: str) -> bool:
        """Return whether any pod has chosen for the claim."""
        return claim_key in self._by_claim

    def is_assumed(self, volume: str, pod: Pod) -> bool:
        """Return whether the volume has been chosen for another pod's claim."""
        return volume in self._by_volume and any(uid != pod.uid for uid, _ in self._by_volume[volume])


def _count(holders: _Holders[T], key: str, pod: Pod, value: T, times: int) -> None:
    if times > 0:
        holders.setdefault(key, {})[pod.uid, pod.node] = value
    elif key in holders:
        holders[key].pop((pod.uid, pod.node), None)
        if not holders[key]:
            del holders[key]


def uses(session: Session) -> ClaimUses:
    return session.view(ClaimUses, ClaimUses)
