"""Makes the writes that must precede a pod's Binding, and takes them back if the pod is not bound after all."""

from berthd.actors.hub import Hub
from berthd.actors.messages import Binding
from berthd.actors.writer.claims import ClaimWriter, waits_for_drivers
from berthd.actors.writer.volumes import bind_volumes
from berthd.cluster.listing import Send
from berthd.model.assignments import VolumeAssignment
from berthd.model.devices.claims import DeviceAssignment


def takes_time(binding: Binding) -> bool:
    """Return whether the pod must wait for a provisioner or a driver before it is bound."""
    return any(isinstance(chosen, VolumeAssignment) or waits_for_drivers(chosen) for chosen in binding.prebind)


class Prebind:
    def __init__(self, hub: Hub, binding: Binding) -> None:
        self._hub, self._binding = hub, binding
        self._claims: ClaimWriter | None = None

    async def run(self, send_volumes: Send, send_claims: Send) -> str:
        """Return why the pod cannot be bound, or nothing."""
        for assignment in self._binding.prebind:
            match assignment:
                case VolumeAssignment():
                    why = await bind_volumes(self._hub, self._binding, assignment, send_volumes)
                case DeviceAssignment():
                    self._claims = ClaimWriter(self._hub, self._binding, assignment)
                    why = await self._claims.reserve(send_claims) or await self._claims.wait_for_drivers()
            if why:
                return why
        return ""

    async def undo(self, send_claims: Send) -> bool:
        """Give the pod's devices back, and return whether that is certain. Volumes stay bound to their claims."""
        return self._claims is None or await self._claims.undo(send_claims)
