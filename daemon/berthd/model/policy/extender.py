"""The `[extender]` section."""

from berthd.model.policy.base import Section


class ExtenderSection(Section, frozen=True):
    """Serving other schedulers."""
