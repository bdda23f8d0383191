"""Defines `[volumes]`: how long berthd waits for a pod's claims to be bound."""

from typing import Annotated

from berthd.model.formats.errors import BadInput
from berthd.model.policy.base import Duration, Section, doc


class VolumesSection(Section, frozen=True):
    """Binding a pod's `WaitForFirstConsumer` claims."""

    bind_timeout: Annotated[
        Duration, doc("How long a pod's room is held while its volumes are made and bound. Then it is given back.")
    ] = Duration(600)

    def __post_init__(self) -> None:
        if self.bind_timeout <= 0:
            raise BadInput("bind_timeout must be longer than 0s")
