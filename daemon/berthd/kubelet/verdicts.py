"""Defines the kubelet's answers to a pod: admitted with certain resources, or rejected for a reason."""

from enum import Enum

from msgspec import Struct

from berthd.kubelet.machine import Free
from berthd.model.topology.report import PodResources


class Reason(Enum):
    """Why the kubelet rejects a pod, as it writes it in `status.reason`."""

    TOPOLOGY_AFFINITY = "TopologyAffinityError"
    UNEXPECTED_ADMISSION = "UnexpectedAdmissionError"
    SMT_ALIGNMENT = "SMTAlignmentError"


REJECTION_REASONS = frozenset(reason.value for reason in Reason)


class Share(Struct, frozen=True, gc=False):
    """What one container gets."""

    cpus: int
    affinity: int
    """Zones; 0 for none."""
    memory_zones: int


class Admitted(Struct, frozen=True, gc=False):
    shares: tuple[Share, ...]
    holding: PodResources
    zones: int
    """Those in which it holds anything."""
    left: Free
    exact: bool
    """False if the kubelet may choose other CPUs or zones."""
    devices_guessed: bool
    """A device plugin had the choice between zones."""


class Rejected(Struct, frozen=True, gc=False):
    reason: Reason | None
    """None if the machine has too many zones to find out."""
    container: int | None
    """An index into the pod's containers; None for the pod as a whole."""
    asked: tuple[tuple[str, int], ...]
    """The resource that failed, or those that fail only together."""
    free: Free
    """What that container found."""
    width: int = 0
    """How many zones the request had to fit in; 0 for any number."""
