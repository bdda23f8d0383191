"""The `[admission]` section."""

from berthd.model.policy.base import Section


class AdmissionSection(Section, frozen=True):
    """The mutating webhook."""
