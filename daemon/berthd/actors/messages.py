"""Everything that actors share: their messages, the addresses of their inboxes, and the values that they publish.

Work travels as a message. A value too large to send, such as a snapshot, is published by its one owner, and the actors
whose address lists its announcement are told when it changes.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import msgspec
from msgspec import Struct

from berthd.actors.mailbox import Address
from berthd.cluster.port import Page, Request
from berthd.decide.placement.cycle import Waiting
from berthd.decide.refusal import Refusal
from berthd.decide.steps import Evict, Reserve, Transaction
from berthd.model.assignments import VolumeAssignment
from berthd.model.batch.history import UsageHistory
from berthd.model.devices.claims import DeviceAssignment
from berthd.model.pod import Pod
from berthd.model.policy.load import parse_policy
from berthd.model.queues.tree import application_of
from berthd.model.replies.events import Preemption, ReliefRecord
from berthd.model.replies.plans import Run
from berthd.state.cache import Facts
from berthd.state.snapshot import Snapshot
from berthd.state.store import EMPTY, Version

T = TypeVar("T")


class Message(Struct, frozen=True, gc=False, tag=True, array_like=True):
    pass


# Announcements


class Announcement(Message, frozen=True):
    """Says that something has changed. The receiver reads the newest value, so equal announcements are merged."""

    can_wait: ClassVar[bool] = False
    """Whether it comes so often that the address's `delay_seconds` applies."""


class FactsChanged(Announcement, frozen=True):
    pass


class SnapshotChanged(Announcement, frozen=True):
    can_wait: ClassVar[bool] = True


class WaitingChanged(Announcement, frozen=True):
    can_wait: ClassVar[bool] = True


class PolicyChanged(Announcement, frozen=True):
    pass


class GateChanged(Announcement, frozen=True):
    """The election has opened or closed the write gate."""


class TermChanged(Announcement, frozen=True):
    """This process has started or stopped leading. What an actor planned or remembered as the leader is void."""


ClusterChanged = SnapshotChanged | PolicyChanged | TermChanged


# Requests to the cache, the planners and the allocator


class Pushed(Message, frozen=True):
    """A node's usage or topology that came by HTTP and has been validated."""

    kind: str
    """A `Resource.id`."""
    raw: bytes


class HistoriesRecorded(Message, frozen=True):
    """The forecaster has changed these nodes' histories, or with None has dropped them."""

    histories: dict[str, UsageHistory | None]


class Barrier(Message, frozen=True):
    """Asks for an answer once the receiver has finished the work that reached it earlier."""

    ticket: int


class Unschedulable(Message, frozen=True):
    """The scheduler has refused these pods for the first time, or for a new kind of reason."""

    uids: tuple[str, ...]


class TurnedAway(Message, frozen=True):
    """The extender has refused all these nodes to one of kube-scheduler's pods."""

    pod: str
    uid: str
    nodes: tuple[str, ...]


class RunRequested(Message, frozen=True):
    """A user asks for one rescheduling policy to run now."""

    policy: str


class PlanRequest(Message, frozen=True):
    ticket: int
    transactions: tuple[Transaction, ...]
    until_written: bool
    """Answer when the API server has, rather than at granting."""
    is_costly: bool = False
    """Its pods were slow to evaluate, so the allocator prepares for them without holding up other plans."""


class Failure(Message, frozen=True):
    """A step of a granted transaction that certainly did not take effect."""

    uid: str
    why: str
    by_budget: bool = False
    is_denial: bool = False
    """An admission policy or webhook refused the bind, perhaps because of its node."""
    keeps_devices: bool = False
    """The pod's claims may still have the devices that were chosen for them."""


class Outcome(Message, frozen=True):
    """What became of one transaction."""

    refused: str = ""
    """Why it was not granted; nothing was then done."""
    failures: tuple[Failure, ...] = ()
    unconfirmed: bool = False
    """A bind is still being worked on, and may yet fail."""
    already_gone: tuple[str, ...] = ()
    """The uids of victims that had left by themselves, and were not evicted."""

    @property
    def ok(self) -> bool:
        return not self.refused and not self.failures


# Requests to the writer


class Binding(Message, frozen=True):
    pod: str
    uid: str
    node: str
    annotations: dict[str, str]
    prebind: tuple[VolumeAssignment | DeviceAssignment, ...]
    """What must be written before the Binding."""
    announce: bool
    """Whether the `Scheduled` Event is berthd's to write."""


class WriteBatch(Message, frozen=True):
    """The writes of one granted transaction. Evictions come after nominations."""

    number: int
    term: int
    nominations: tuple[Reserve, ...]
    evictions: tuple[Evict, ...]
    bindings: tuple[Binding, ...]


class WriteBatches(Message, frozen=True):
    batches: tuple[WriteBatch, ...]


class WriteResult(Message, frozen=True):
    """Ends a batch's time in flight. A bind that is still being worked on may report its failure in a later result."""

    number: int
    term: int
    failures: tuple[Failure, ...]
    unconfirmed: bool = False


class WritesDelayed(Message, frozen=True):
    """These batches wait behind slow calls in their namespace, so they should not keep other plans waiting."""

    numbers: tuple[int, ...]


class Write(Message, frozen=True):
    """A write that promises no room, such as a status. Its sender sees the result in the watch."""

    topic: str
    """A newer write replaces an unsent one with the same topic and target, unless that has a ticket."""
    request: Request
    ticket: int | None = None
    """Set by `Hub.write`, whose caller waits for the reply."""


# Requests to the publisher


class Subject(Struct, frozen=True, gc=False, array_like=True):
    """The object that an event is about."""

    kind: str
    key: str
    uid: str
    api_version: str = "v1"


def about(pod: Pod) -> Subject:
    return Subject("Pod", pod.key, pod.uid)


class AllocationRequest(Struct, frozen=True, gc=False, array_like=True):
    """What a pod requests, as YuniKorn's records show it."""

    application: str
    resources: Mapping[str, int]


class KubeEvent(Message, frozen=True):
    """Something that happened. Kubernetes Events, YuniKorn's records and the API's histories are rendered from this."""

    subject: Subject
    reason: str
    note: str
    action: str = "Scheduling"
    warning: bool = False
    evicts: bool = False
    """It says why its pod is evicted."""
    urgent: bool = False
    """Written ahead of the others, and awaited by `Hub.flush_events`."""
    allocation: AllocationRequest | None = None
    """Set if the event is one of YuniKorn's records too."""
    preemption: Preemption | None = None
    """Set on a preemptor's event, for the timeline."""
    at: float = msgspec.field(default_factory=time.time)


def allocation_event(pod: Pod, note: str, application: str = "", evicts: bool = False) -> KubeEvent:
    """Return an event in YuniKorn's style, which has one reason for everything and names pods by uid."""
    allocation = AllocationRequest(application or application_of(pod), pod.shape.requests)
    return KubeEvent(
        about(pod), "Informational", note, "Informational", evicts=evicts, urgent=evicts, allocation=allocation
    )


# Addresses

MAX_WRITES_IN_FLIGHT = 512
"""No further plan is granted while this many transactions wait for the API server, the delayed ones aside."""
_DELAY_SECONDS = 0.1
_BRIEF_DELAY_SECONDS = 0.005
"""For an actor that guards held room: just long enough for a bind to leave first."""

ToCache = Page | Pushed | HistoriesRecorded | Barrier
ToAllocator = PlanRequest | WriteResult | WritesDelayed | Barrier | FactsChanged | GateChanged
ToWriter = WriteBatches | Write
ToPublisher = KubeEvent | Barrier
ToScheduler = ClusterChanged | Barrier
ToPreemptor = Unschedulable | TermChanged
ToRescheduler = ClusterChanged | RunRequested
ToPodGroups = ClusterChanged | WaitingChanged
ToWaker = ClusterChanged | TurnedAway

CACHE = Address[ToCache]("cache", ToCache, 256)
ALLOCATOR = Address[ToAllocator]("allocator", ToAllocator, 4 * MAX_WRITES_IN_FLIGHT)
WRITER = Address[ToWriter]("writer", ToWriter, 1024)
PUBLISHER = Address[ToPublisher]("publisher", ToPublisher, 8192)
SCHEDULER = Address[ToScheduler]("scheduler", ToScheduler)
PREEMPTOR = Address[ToPreemptor]("preemptor", ToPreemptor, 256)
BATCH = Address[ClusterChanged]("batch", ClusterChanged, delay_seconds=_DELAY_SECONDS)
FORECASTER = Address[ClusterChanged]("forecaster", ClusterChanged, delay_seconds=_DELAY_SECONDS)
RESCHEDULER = Address[ToRescheduler]("rescheduler", ToRescheduler, 64, _DELAY_SECONDS)
RELIEF = Address[ClusterChanged]("relief", ClusterChanged, delay_seconds=_DELAY_SECONDS)
POD_GROUPS = Address[ToPodGroups]("gangs", ToPodGroups, delay_seconds=_DELAY_SECONDS)
CLAIMS = Address[WaitingChanged]("claims", WaitingChanged, delay_seconds=_DELAY_SECONDS)
SHARED_NODES = Address[ClusterChanged]("shared-nodes", ClusterChanged, delay_seconds=_DELAY_SECONDS)
RESERVATION_OBJECTS = Address[ClusterChanged]("reservations", ClusterChanged, delay_seconds=_DELAY_SECONDS)
HELD_ROOM = Address[ClusterChanged]("held-room", ClusterChanged, delay_seconds=_BRIEF_DELAY_SECONDS)
QUEUES = Address[ClusterChanged]("queues", ClusterChanged, delay_seconds=_DELAY_SECONDS)
REJECTIONS = Address[ClusterChanged]("rejections", ClusterChanged, delay_seconds=_DELAY_SECONDS)
WAKER = Address[ToWaker]("waker", ToWaker, 1024, _DELAY_SECONDS)


# Published values


@dataclass(frozen=True, eq=False)
class Published(Generic[T]):
    """Names a value that anybody reads with `Hub.read`, and only its owner replaces, through `Hub.own`."""

    initial: T
    announcement: Announcement | None = None


class ActorStatus(Protocol):
    """An actor's status as a published value. One that is costly to word keeps its inputs, and words them on demand."""

    def render(self) -> "StatusPart": ...


@dataclass(frozen=True)
class StatusPart:
    """One key of `/v1/status`, and its share of the problems."""

    details: Any = None
    """Anything that msgspec can write as JSON, with camelCase keys."""
    problems: tuple[str, ...] = ()

    def render(self) -> "StatusPart":
        return self


_LISTED_PROBLEMS = 20


def first_few(problems: Sequence[str], topic: str) -> tuple[str, ...]:
    """Return as many problems as a status lists of one topic, and a count of the rest."""
    if len(problems) <= _LISTED_PROBLEMS:
        return tuple(problems)
    return (*problems[:_LISTED_PROBLEMS], f"and {len(problems) - _LISTED_PROBLEMS} more about {topic}")


class EventLog(Protocol[T]):
    """The reading side of a bounded history. Ids rise from 0; a new `instance` means that they have started again."""

    instance: str
    next_id: int

    @property
    def lowest_id(self) -> int: ...

    def read(self, start_id: int, count: int) -> list[T]: ...

    async def wait_for(self, item_id: int) -> None: ...


class Histories(Struct, frozen=True):
    records: EventLog[bytes]
    """YuniKorn's records, each as JSON."""
    events: EventLog[KubeEvent]
    """What became, or in a dry run would have become, a Kubernetes Event."""
    evictions: EventLog[KubeEvent]
    """The events of evictions and preemptions, kept apart so that a burst of others does not push them out."""


class Reloads(Struct, frozen=True, rename="camel"):
    succeeded: int = 0
    failed: int = 0
    tried_at: str | None = None
    error: str | None = None
    """Of the last one."""
    needs_restart: tuple[str, ...] = ()


POLICY = Published(parse_policy(""), PolicyChanged())
"""The reloader's."""
RELOADS = Published(Reloads())
"""The reloader's."""
DRAINING = Published(False)
"""The daemon's: true once it has begun to stop."""
STUCK = Published[tuple[str, ...]](())
"""The health check's: a sentence for each actor that is stuck."""
CANNOT_LEAD = Published("")
"""The election's: why the API server will never let this replica hold the Lease, or that it has yet to be asked."""
FACTS = Published[Facts | None](None, FactsChanged())
"""The cache's; None until every kind has been listed."""
SNAPSHOT = Published(Snapshot(), SnapshotChanged())
"""The allocator's."""
TERM = Published[int | None](None, TermChanged())
"""The allocator's: the gate's term in which it grants plans, or None on a standby."""
WRITES_IN_FLIGHT = Published(0)
"""The allocator's: how many granted transactions wait for the API server."""
IN_BURST = Published(False)
"""The allocator's: whether binds queue for the API server, so that nothing is gained by deciding sooner."""
WAITING = Published[Version[Waiting]](EMPTY, WaitingChanged())
"""The scheduler's, by uid: the pending pods that it has tried, with the last refusal of each. Empty on a standby."""
DECLINED = Published[Version[Refusal]](EMPTY)
"""The preemptor's, by uid: why a waiting pod preempted nobody when it was last considered."""
RELIEVED = Published[tuple[ReliefRecord, ...]](())
"""Relief's: its latest evictions, newest first."""
HISTORIES = Published[Histories | None](None)
"""The publisher's; None until it has started."""
RUNS = Published[tuple[Run, ...]](())
"""The rescheduler's: the last run of each policy, oldest first."""
QUEUED_RUNS = Published[tuple[str, ...]](())
"""The rescheduler's: the policies that wait for their turn."""
