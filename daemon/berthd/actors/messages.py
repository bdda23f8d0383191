"""What the core actors say to each other, and the addresses of their inboxes."""

from msgspec import Struct

from berthd.actors.mailbox import Address
from berthd.cluster.port import Page, Request
from berthd.decide.steps import Evict, Reserve, Transaction


class Message(Struct, frozen=True, gc=False, tag=True, array_like=True):
    pass


class Pushed(Message, frozen=True):
    """A node's usage or topology that came by HTTP and has been checked."""

    kind: str
    """A `Resource.id`."""
    raw: bytes


class Barrier(Message, frozen=True):
    """Answered once a snapshot shows everything that reached the cache before it."""

    ticket: int


class PlanRequest(Message, frozen=True):
    ticket: int
    groups: tuple[Transaction, ...]
    until_written: bool
    """Answer when the API server has, rather than at granting."""


class Failure(Message, frozen=True):
    """A step of a granted group that certainly did not take effect."""

    uid: str
    why: str
    by_budget: bool = False


class Outcome(Message, frozen=True):
    """What became of one group."""

    refused: str = ""
    """Why it was not granted; nothing was then done."""
    failures: tuple[Failure, ...] = ()
    unconfirmed: bool = False
    """A bind is still being worked on, and may yet fail."""

    @property
    def ok(self) -> bool:
        return not self.refused and not self.failures


class PlanReply(Message, frozen=True):
    outcomes: tuple[Outcome, ...] = ()


class Binding(Message, frozen=True):
    pod: str
    uid: str
    node: str
    annotations: dict[str, str]
    announce: bool
    """Whether the `Scheduled` Event is berthd's to write."""


class WriteBatch(Message, frozen=True):
    """The writes of one granted group. Evictions come after nominations."""

    number: int
    term: int
    nominations: tuple[Reserve, ...]
    evictions: tuple[Evict, ...]
    bindings: tuple[Binding, ...]


class WriteBatches(Message, frozen=True):
    jobs: tuple[WriteBatch, ...]


class WriteResult(Message, frozen=True):
    """Ends the job's time in flight. A bind that is still being retried may report its failure in a later one."""

    number: int
    term: int
    failures: tuple[Failure, ...]
    unconfirmed: bool = False


class Write(Message, frozen=True):
    """A write that promises no room, and whose sender sees the result in the watch. It waits behind granted work."""

    topic: str
    """A newer write replaces an unsent one with the same topic and target."""
    request: Request


WRITES_IN_FLIGHT = 512
"""No further plan is granted while this many groups wait for the API server."""

CACHE: Address[Page | Pushed | Barrier] = Address("cache", Page | Pushed | Barrier, 256)
ALLOCATOR: Address[PlanRequest | WriteResult | Barrier] = Address(
    "allocator", PlanRequest | WriteResult | Barrier, 4 * WRITES_IN_FLIGHT
)
WRITER: Address[WriteBatches | Write] = Address("writer", WriteBatches | Write, 1024)
