"""What actors and routes share: the inboxes, and references to immutable values that each have one publisher."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, TypeVar

import anyio
from prometheus_client import CollectorRegistry, Counter

from berthd.actors.mailbox import Address, Mailbox
from berthd.actors.messages import ALLOCATOR, CACHE, Barrier, Outcome, PlanReply, PlanRequest
from berthd.actors.notices import PUBLISHER, EventRecorder, EventSink, KubeEvent, Recorded
from berthd.actors.pacing import Pacer
from berthd.cluster.gate import Gate
from berthd.cluster.port import Cluster
from berthd.decide.steps import Transaction
from berthd.model.policy.root import Policy
from berthd.state.cache import Facts
from berthd.state.session import Session
from berthd.state.snapshot import Snapshot
from berthd.state.views import Memo

M = TypeVar("M")
T = TypeVar("T")

_FLUSH_SECONDS = 2.0
_NEWS_PAUSE_SECONDS = 0.1
_BURST_ABOVE_WRITES = 64
_BURST_PAUSE_SECONDS = 0.02
_LISTED_PROBLEMS = 20


@dataclass(frozen=True, eq=False)
class Published(Generic[T]):
    """Names a value that one actor posts and anybody reads."""

    initial: T


@dataclass(frozen=True)
class StatusPart:
    """An actor's part of `/v1/status`."""

    details: Any = None
    """Anything that msgspec can write as JSON, with camelCase keys."""
    problems: tuple[str, ...] = ()


def first_few(problems: Sequence[str], topic: str) -> tuple[str, ...]:
    """As many as a status lists of one topic, and a count of the rest."""
    if len(problems) <= _LISTED_PROBLEMS:
        return tuple(problems)
    return (*problems[:_LISTED_PROBLEMS], f"and {len(problems) - _LISTED_PROBLEMS} more about {topic}")


class Hub:
    def __init__(self, policy: Policy, cluster: Cluster, dry_run: bool = False, sink: EventSink | None = None) -> None:
        self.policy = policy
        self.facts: Facts | None = None
        """The cache's; None until every kind has been listed."""
        self.snapshot = Snapshot()
        """The allocator's."""
        self.synced = anyio.Event()
        """Set once the snapshot shows a whole listing of every kind."""
        self.granting_term = 0
        """The gate's term for which the allocator has restored the standing holds."""
        self.draining = False
        self.writes_in_flight = 0
        """The allocator's count of granted groups that wait for the API server."""
        self.cluster = cluster
        """For the watch and the Lease. Every other call goes through `gate`."""
        self.gate = Gate(cluster, dry_run)
        self.pacer = Pacer()
        self.events = EventRecorder(sink or self._publish)
        self.registry = CollectorRegistry()
        self.dropped_events = Counter("berthd_events_dropped", "Events that found no room.", registry=self.registry)
        self.status: dict[str, Callable[[], StatusPart]] = {}
        """By key in `/v1/status`. Each is called only when somebody asks."""
        self.started_at = time.time()
        self.mailboxes: dict[str, Mailbox[Any]] = {}
        self._followers: list[Mailbox[Any]] = []
        self._prompt_followers: list[Mailbox[Any]] = []
        self._news = anyio.Event()
        self._boards: dict[Published[Any], Any] = {}
        self._tickets = count()
        self._awaited: dict[int, asyncio.Future[PlanReply]] = {}

    @property
    def leading(self) -> bool:
        """Whether plans are granted now. A dry run leads, and writes nothing."""
        return self.granting_term == self.gate.term and self.gate.is_open() and not self.draining

    @property
    def in_burst(self) -> bool:
        """Whether binds are queueing for the API server, so that nothing is gained by deciding sooner."""
        return self.writes_in_flight > _BURST_ABOVE_WRITES

    async def ease_off(self) -> None:
        """Pause between batches during a burst: larger ones cost less CPU, which the API server may be short of."""
        if self.in_burst:
            await anyio.sleep(_BURST_PAUSE_SECONDS)

    def session(self, memo: Memo) -> Session:
        """Pin the newest snapshot, the policy and the time. Sessions that interleave need memos of their own."""
        return Session(self.snapshot, self.policy, time.time(), memo)

    def inbox(self, address: Address[M]) -> Mailbox[M]:
        if address.name not in self.mailboxes:
            self.mailboxes[address.name] = Mailbox(address)
        return self.mailboxes[address.name]

    def follow(self, address: Address[M], promptly: bool = False) -> Mailbox[M]:
        """The inbox, which is woken now, and then by every new snapshot, policy and term."""
        inbox = self.inbox(address)
        (self._prompt_followers if promptly else self._followers).append(inbox)
        inbox.wake()
        return inbox

    def wake_followers(self) -> None:
        for inbox in self._prompt_followers:
            inbox.wake()
        self._news.set()

    async def spread_news(self) -> None:
        """Wakes the other followers after a pause, so that they neither delay a bind nor run for each pod."""
        while True:
            await self._news.wait()
            await anyio.sleep(_NEWS_PAUSE_SECONDS)
            self._news = anyio.Event()
            for inbox in self._followers:
                inbox.wake()

    def post(self, board: Published[T], value: T) -> None:
        self._boards[board] = value

    def read(self, board: Published[T]) -> T:
        value: T = self._boards.get(board, board.initial)
        return value

    async def submit(self, groups: Iterable[Transaction], until_written: bool = False) -> tuple[Outcome, ...]:
        """Ask the allocator; one outcome for each group. On return the snapshot shows what was granted.

        Cancelling gives up the answer, not the plan.
        """
        with self._ticket() as (ticket, answered):
            await self.inbox(ALLOCATOR).send(PlanRequest(ticket, tuple(groups), until_written))
            return (await answered).outcomes

    async def settle(self) -> None:
        """Wait until the snapshot shows everything that has reached the cache."""
        with self._ticket() as (ticket, answered):
            await self.inbox(CACHE).send(Barrier(ticket))
            await answered

    async def flush_events(self) -> None:
        """Wait, but only briefly, until the urgent events sent so far are written."""
        with self._ticket() as (ticket, answered), anyio.move_on_after(_FLUSH_SECONDS):
            if self.inbox(PUBLISHER).offer(Barrier(ticket)):
                await answered

    def answer(self, ticket: int, answer: PlanReply) -> None:
        if (answered := self._awaited.pop(ticket, None)) and not answered.done():
            answered.set_result(answer)

    @contextmanager
    def _ticket(self) -> Iterator[tuple[int, asyncio.Future[PlanReply]]]:
        ticket = next(self._tickets)
        answered = self._awaited[ticket] = asyncio.get_running_loop().create_future()
        try:
            yield ticket, answered
        finally:
            self._awaited.pop(ticket, None)

    def _publish(self, message: KubeEvent | Recorded) -> None:
        if not self.inbox(PUBLISHER).offer(message):
            self.dropped_events.inc()
