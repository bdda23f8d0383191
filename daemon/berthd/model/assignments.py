"""Defines what a filter chooses for a pod on its node, beyond the node itself: CPUs, volumes or devices."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from berthd.model.annotations import pod_annotation

CHOICES = pod_annotation("berthd.io/volumes")
"""`data=pv-7,scratch=`: for each claim that was unbound, its volume, or nothing if one was to be made for the node."""


class Assignment(Struct, frozen=True, gc=False, tag=True, array_like=True):
    """It travels on the held pod, so it starts and ends with the hold, and every session sees it."""

    def annotations(self) -> Mapping[str, str]:
        """Return what the Binding records of it on the pod."""
        return {}


class VolumeAssignment(Assignment, frozen=True):
    volumes: dict[str, str]
    """By the name of each unbound claim: its PersistentVolume, or "" if one is to be provisioned for the node."""

    def annotations(self) -> Mapping[str, str]:
        return {CHOICES: ",".join(f"{claim}={volume}" for claim, volume in sorted(self.volumes.items()))}


def annotations_of(assignments: Iterable[Assignment]) -> dict[str, str]:
    return {key: value for assignment in assignments for key, value in assignment.annotations().items()}
