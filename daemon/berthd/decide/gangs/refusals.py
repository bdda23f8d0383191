"""The reasons why a gang's member waits."""

from typing import ClassVar

from msgspec import Struct

from berthd.decide.refusal import Refusal, Unsupported
from berthd.model.formats.quantity import format_amount
from berthd.model.kinds import Change

WAITING_FOR_GANG = "WaitingForGang"


class UnsupportedGroup(Unsupported, frozen=True):
    def retry_on(self) -> Change:
        return Change.GROUPS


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
    """The gang's pods do not all exist yet. A new member is tried when it arrives, and takes the others with it."""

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


class DomainShortage(Struct, frozen=True, gc=False):
    """One topology domain that does not hold the gang."""

    domain: str
    fitting: int
    """The most members that its free room could hold."""
    resource: str = ""
    """The resource that it lacks most of, if its total is too small and not only split badly over its nodes."""
    lacking: int = 0

    @property
    def lacks(self) -> str:
        if self.resource:
            return f"{format_amount(self.resource, self.lacking)} of {self.resource}"
        return "nodes that suit the members"


class GangDoesNotFit(Refusal, frozen=True):
    group: str
    fitting: int
    needed: int
    member: str
    """The first member that found no node, or nothing if the refusal is about the gang as a whole."""
    refusal: Refusal
    domains: tuple[DomainShortage, ...] = ()
    """The domains that came nearest, for a gang that must keep to one."""
    domain_count: int = 0
    gave_up_after: int = 0
    """The steps searched, if the search ended without a proof."""
    never_fits: bool = False
    """It would not fit if every other pod ended."""
    has_timeout: bool = False
    """It stops being a gang after a time."""

    @property
    def resolvable_by_preemption(self) -> bool:
        return not self.never_fits and self.refusal.resolvable_by_preemption

    @property
    def condition_reason(self) -> str:
        reason = self.refusal.condition_reason
        return WAITING_FOR_GANG if reason == "SchedulingGated" else reason

    def retry_on(self) -> Change:
        changes = self.refusal.retry_on() | Change.GROUPS | Change.POD_LEFT | Change.NODES
        return changes | Change.TIME if self.has_timeout else changes

    def summary(self) -> str:
        verdict = "can never run as things are" if self.never_fits else "cannot be placed whole"
        return f"its gang {verdict}: {self.refusal.summary()}"

    def __str__(self) -> str:
        if not self.member:
            verdict = "can never run" if self.never_fits else "cannot be placed whole"
            return f"gang {self.group} {verdict}: {self.refusal}"
        fit = f"{self.fitting} of the {self.needed} members it needs fit"
        if self.gave_up_after:
            text = f"the search for gang {self.group} gave up after {self.gave_up_after} steps: at least {fit}"
        else:
            text = f"gang {self.group} cannot be placed whole: {fit}"
        if self.domains:
            nearest = self.domains[0]
            text += f" in {nearest.domain}, the nearest of {self.domain_count} domains, which lacks {nearest.lacks}"
        if self.never_fits:
            text += ". It can never run on these nodes, even if all their other pods end"
        return f"{text}. For {self.member}: {self.refusal}"


class AboveQueueMaximum(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.GROUPS
    queue: str
    resource: str
    needed: int
    maximum: int

    @property
    def condition_reason(self) -> str:
        return "QueueFull"

    def summary(self) -> str:
        return f"queue {self.queue} would exceed its maximum of {self.resource}"

    def figures(self) -> str:
        needed, maximum = (format_amount(self.resource, amount) for amount in (self.needed, self.maximum))
        return f"the gang needs {needed}, and the maximum is {maximum}"


class OutsideGangTopology(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.GROUPS | Change.POD_LEFT | Change.TOPOLOGY
    group: str
    rule: str

    @property
    def resolvable_by_preemption(self) -> bool:
        return True

    def summary(self) -> str:
        return "no node that its gang's topology allows has room"

    def figures(self) -> str:
        return f"{self.group} keeps to {self.rule}"


class MinResourcesShort(Refusal, frozen=True):
    """The gang's first pods would fit, but not the rest of its `minResources`."""

    requeue_events: ClassVar[Change] = Change.NODES | Change.GROUPS | Change.POD_LEFT
    group: str
    resource: str
    needed: int
    available: int
    queue: str
    """The queue whose maximum is in the way, or nothing if the nodes lack the room."""

    @property
    def condition_reason(self) -> str:
        return "QueueFull" if self.queue else super().condition_reason

    def summary(self) -> str:
        where = f"queue {self.queue}" if self.queue else "the cluster"
        return f"{where} has too little {self.resource} for its PodGroup's minResources"

    def figures(self) -> str:
        needed, available = (format_amount(self.resource, amount) for amount in (self.needed, max(0, self.available)))
        return f"{self.group} needs {needed}, and {available} is not used or promised to gangs that have started"


class GangWouldBreak(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.TIME
    group: str

    def summary(self) -> str:
        return f"gang {self.group} would be left with some members, and fewer than it needs"
