"""The `[queues]` and `[preemption]` sections."""

from typing import Annotated

from berthd.model.policy.base import Duration, FilePath, Section, doc


class QueuesSection(Section, frozen=True):
    """Queues with guarantees and maximums."""

    file: Annotated[FilePath | None, doc("YuniKorn's queues.yaml, as it is.")] = None


class PreemptionSection(Section, frozen=True):
    """Making room for a pod by evicting others."""

    hold: Annotated[Duration, doc("How long freed room is kept for its preemptor.")] = Duration(300)


class QueueTree:
    """The queues of a queues.yaml."""


def load_queues(section: QueuesSection) -> tuple[QueueTree | None, list[str]]:
    return None, []
