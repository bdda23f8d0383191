"""The `[volumes]` section."""

from berthd.model.policy.base import Section


class VolumesSection(Section, frozen=True):
    """Volume binding."""
