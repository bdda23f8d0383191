"""Defines `[devices]`: which devices are GPUs, and how long berthd waits for a pod's devices."""

from typing import Annotated

from berthd.model.formats.errors import BadInput
from berthd.model.policy.base import Duration, Section, doc


class DevicesSection(Section, frozen=True):
    """The devices of ResourceClaims and of device plugins."""

    binding_timeout: Annotated[
        Duration, doc("How long a pod waits for its devices' binding conditions, before they are given back.")
    ] = Duration(600)
    gpu_resources: Annotated[
        tuple[str, ...], doc("The device plugins' resources that are packed as GPUs. `*` stands for any text.")
    ] = ("*/gpu", "*/gpu.shared", "*/mig-*", "*/tpu", "*/neuron", "*/gaudi", "*/i915", "*/Ascend*")
    gpu_drivers: Annotated[tuple[str, ...], doc("The DRA drivers whose devices are packed as GPUs.")] = (
        "*gpu*",
        "tpu.*",
        "neuron.*",
    )

    def __post_init__(self) -> None:
        if self.binding_timeout <= 0:
            raise BadInput("binding_timeout must be longer than 0s")
