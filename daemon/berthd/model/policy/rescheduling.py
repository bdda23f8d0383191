"""The `[rescheduling]` section."""

from berthd.model.policy.base import Section


class ReschedulingSection(Section, frozen=True):
    """Moves."""
