"""The list of queues."""

from berthd.model.replies import Answer


class QueueReport(Answer, frozen=True):
    """Amounts are millicores for `cpu`, and whole units for the rest."""

    path: str
    leaf: bool
    dynamic: bool
    used: dict[str, int]
    guaranteed: dict[str, int]
    maximum: dict[str, int]
    pending: dict[str, int]
    pending_pods: int
    below_guarantee: bool


class QueueList(Answer, frozen=True):
    items: list[QueueReport]
    """Parents first; empty without a queues file."""
