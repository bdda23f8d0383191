"""Keeps devices taken from the end of their pod's hold until the watch of ResourceClaims shows who has them.

The watches of pods and of claims race. Without this, a pod could be seen bound before its claim is seen allocated, and
its devices would be handed out again.
"""

from collections.abc import Mapping

from berthd.model.devices.claims import RESOURCE_CLAIMS, ClaimAssignment, DeviceAssignment
from berthd.model.pod import Pod
from berthd.state.cache import Facts
from berthd.state.store import EMPTY

_UNBOUND_SECONDS = 120.0
"""For a pod that is not on its node: by then the API server has carried out or dropped every write."""


class AssumedClaims:
    def __init__(self) -> None:
        self._entries: dict[str, tuple[ClaimAssignment, Pod, float | None]] = {}
        self._published: Mapping[str, ClaimAssignment] = {}

    def add(self, pod: Pod) -> None:
        assigned = pod.assignment(DeviceAssignment)
        for claim in assigned.claims if assigned else ():
            self._entries[claim.key] = claim, pod, None

    def publish(self, facts: Facts, now: float) -> Mapping[str, ClaimAssignment]:
        """Return the claims that the facts do not settle yet. The same object is returned while they are the same."""
        claims = facts.objects.get(RESOURCE_CLAIMS.id, EMPTY)
        for key, (assigned, pod, expires_at) in list(self._entries.items()):
            claim, state = claims.get(key), facts.nodes.get(pod.node)
            is_shown = claim and claim.allocation and claim.allocation.has_same_devices(assigned.allocation)
            is_deleted = assigned.uid and (claim is None or claim.uid != assigned.uid)
            if is_shown or is_deleted or (expires_at is not None and expires_at <= now):
                del self._entries[key]
            elif expires_at is None and not (state and pod.uid in state.pods):
                self._entries[key] = assigned, pod, now + _UNBOUND_SECONDS
        if (current := {key: entry[0] for key, entry in self._entries.items()}) != self._published:
            self._published = current
        return self._published
