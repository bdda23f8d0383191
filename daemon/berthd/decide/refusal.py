"""Why a pod cannot go somewhere. A refusal holds numbers; text is made only when somebody asks for it."""

from typing import ClassVar

from msgspec import Struct

from berthd.model.kinds import Change

UNSCHEDULABLE = "Unschedulable"


class Refusal(Struct, frozen=True, gc=False):
    requeue_events: ClassVar[Change] = Change.NODES
    """The changes after which it is worth asking again."""

    @property
    def is_transient(self) -> bool:
        """Whether it will pass by itself in a moment, so that nobody should be evicted for it."""
        return False

    @property
    def resolvable_by_preemption(self) -> bool:
        """Whether evicting pods could help."""
        return False

    @property
    def condition_reason(self) -> str:
        """For `PodScheduled`. Autoscalers buy nodes for `Unschedulable`, so use another where no node would help."""
        return UNSCHEDULABLE

    def retry_on(self) -> Change:
        return self.requeue_events

    def summary(self) -> str:
        """A few words with no figure of any one node, so that equal refusals can be counted."""
        raise NotImplementedError

    def figures(self) -> str:
        """The numbers behind the summary."""
        return ""

    def __str__(self) -> str:
        figures = self.figures()
        return f"{self.summary()} ({figures})" if figures else self.summary()


class Unsupported(Refusal, frozen=True):
    """A constraint that berthd cannot evaluate, and therefore does not ignore."""

    requeue_events: ClassVar[Change] = Change.NOTHING
    what: str

    @property
    def condition_reason(self) -> str:
        return "Unsupported"

    def summary(self) -> str:
        return f"berthd cannot evaluate {self.what}"


class SetAside(Refusal, frozen=True):
    """Deciding about this pod or node raised an exception."""

    fault: str

    @property
    def condition_reason(self) -> str:
        return "SchedulerError"

    def summary(self) -> str:
        return f"set aside after an internal error: {self.fault}"
