"""Why a gang's member waits."""

from typing import ClassVar

from berthd.decide.refusal import Refusal
from berthd.model.kinds import Change

WAITING_FOR_GANG = "WaitingForGang"


class NoPodGroup(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.GROUPS
    group: str
    api_group: str

    @property
    def condition_reason(self) -> str:
        return WAITING_FOR_GANG

    def summary(self) -> str:
        return "its PodGroup does not exist"

    def figures(self) -> str:
        return f"{self.group} in {self.api_group}"


class TooFewMembers(Refusal, frozen=True):
    """A new member is tried when it arrives, and takes the others with it."""

    requeue_events: ClassVar[Change] = Change.GROUPS | Change.POD_ARRIVED
    group: str
    members: int
    missing: int
    tasks: tuple[str, ...]

    @property
    def condition_reason(self) -> str:
        return WAITING_FOR_GANG

    def summary(self) -> str:
        return "its gang has too few members"

    def figures(self) -> str:
        tasks = f", of task {', '.join(self.tasks)}" if self.tasks else ""
        return f"PodGroup {self.group} has {self.members} and needs {self.missing} more{tasks}"


class GangDoesNotFit(Refusal, frozen=True):
    group: str
    fitting: int
    needed: int
    member: str
    refusal: Refusal

    @property
    def resolvable_by_preemption(self) -> bool:
        return self.refusal.resolvable_by_preemption

    @property
    def condition_reason(self) -> str:
        return self.refusal.condition_reason

    def retry_on(self) -> Change:
        return self.refusal.retry_on() | Change.GROUPS | Change.POD_LEFT

    def summary(self) -> str:
        return f"its gang cannot be placed whole: {self.refusal.summary()}"

    def __str__(self) -> str:
        gang = f"gang {self.group} cannot be placed whole: {self.fitting} of the {self.needed} members it needs fit"
        return f"{gang}. For {self.member}: {self.refusal}"


class OutsideGangTopology(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.GROUPS | Change.POD_LEFT | Change.TOPOLOGY
    group: str
    keys: tuple[str, ...]

    @property
    def resolvable_by_preemption(self) -> bool:
        return True

    def summary(self) -> str:
        return "no node that its PodGroup's affinity allows has room"

    def figures(self) -> str:
        return f"{self.group} keeps to one {' and '.join(self.keys)}" if self.keys else f"{self.group} selects nodes"


class GangWouldBreak(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.TIME
    group: str

    def summary(self) -> str:
        return f"gang {self.group} would be left with some members, and fewer than it needs"
