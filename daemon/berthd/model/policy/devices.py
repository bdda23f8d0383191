"""Defines `[devices]`: how long berthd waits for a pod's devices."""

from typing import Annotated

from berthd.model.formats.errors import BadInput
from berthd.model.policy.base import Duration, Section, doc


class DevicesSection(Section, frozen=True):
    """The devices of ResourceClaims."""

    binding_timeout: Annotated[
        Duration, doc("How long a pod waits for its devices' binding conditions, before they are given back.")
    ] = Duration(600)

    def __post_init__(self) -> None:
        if self.binding_timeout <= 0:
            raise BadInput("binding_timeout must be longer than 0s")
