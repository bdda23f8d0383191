"""The hub connects the actors and the routes: it holds the inboxes and the published values, and matches answers."""

import asyncio
import time
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any, TypeVar

import anyio
from prometheus_client import CollectorRegistry, Counter

from berthd.actors.mailbox import Address, Mailbox
from berthd.actors.messages import (
    ALLOCATOR,
    CACHE,
    CANNOT_LEAD,
    DRAINING,
    HISTORIES,
    IN_BURST,
    POLICY,
    PUBLISHER,
    SCHEDULER,
    SNAPSHOT,
    TERM,
    WRITER,
    ActorStatus,
    Announcement,
    Barrier,
    Histories,
    KubeEvent,
    Outcome,
    PlanRequest,
    Published,
    StatusPart,
    Write,
)
from berthd.actors.pacing import Pacer
from berthd.cluster.gate import Gate
from berthd.cluster.port import Cluster, Reply, Request
from berthd.decide.steps import Transaction
from berthd.model.policy.root import Policy
from berthd.state.session import Session
from berthd.state.snapshot import Snapshot
from berthd.state.views import Memo

M = TypeVar("M")
T = TypeVar("T")

_FLUSH_SECONDS = 2.0
_BURST_PAUSE_SECONDS = 0.02

Publish = Callable[[T], None]
"""The write handle of a published value."""


class Hub:
    def __init__(
        self,
        policy: Policy,
        cluster: Cluster,
        dry_run: bool = False,
        sink: Callable[[KubeEvent], None] | None = None,
    ) -> None:
        self.synced = anyio.Event()
        """Set once the snapshot shows a whole listing of every kind."""
        self.has_tried_lease = anyio.Event()
        """Set after the election's first attempt, or at once where there is no election."""
        self.cluster = cluster
        """For the watch and the Lease. Every other call goes through `gate`."""
        self.gate = Gate(cluster, dry_run)
        self.pacer = Pacer()
        self.send_event = sink or self._offer_event
        """Never waits: an event that finds no room is dropped and counted."""
        self.registry = CollectorRegistry()
        self.dropped_events = Counter("berthd_events_dropped", "Events that found no room.", registry=self.registry)
        self.started_at = time.time()
        self.mailboxes: dict[str, Mailbox[Any]] = {}
        self._subscribers: dict[type, list[Mailbox[Any]]] = {}
        self._values: dict[Published[Any], Any] = {POLICY: policy}
        self._owned: set[Published[Any]] = set()
        self._statuses: dict[str, Published[ActorStatus]] = {}
        self._tickets = count()
        self._awaited: dict[int, asyncio.Future[Any]] = {}

    # Published values

    def own(self, published: Published[T]) -> Publish[T]:
        """Return the value's only write handle. Publishing another object announces it to the subscribers."""
        if published in self._owned:
            raise RuntimeError("a published value has one owner, and this one is taken")
        self._owned.add(published)

        def publish(value: T) -> None:
            if value is not self.read(published):
                self._values[published] = value
                if published.announcement is not None:
                    self.announce(published.announcement)

        return publish

    def read(self, published: Published[T]) -> T:
        value: T = self._values.get(published, published.initial)
        return value

    def own_status(self, key: str) -> Publish[ActorStatus]:
        """Return the only write handle of this key of `/v1/status`."""
        return self.own(self._statuses.setdefault(key, Published(StatusPart())))

    def status(self, key: str) -> StatusPart:
        return self.read(self._statuses[key]).render()

    def statuses(self) -> dict[str, StatusPart]:
        return {key: self.status(key) for key in sorted(self._statuses)}

    @property
    def policy(self) -> Policy:
        return self.read(POLICY)

    @property
    def snapshot(self) -> Snapshot:
        return self.read(SNAPSHOT)

    @property
    def why_not_ready(self) -> str:
        """Why `/readyz` fails. It is empty once the cluster is listed, unless this replica could never lead."""
        return self.read(CANNOT_LEAD) if self.synced.is_set() else "still listing"

    @property
    def draining(self) -> bool:
        return self.read(DRAINING)

    @property
    def histories(self) -> Histories:
        histories = self.read(HISTORIES)
        assert histories, "the publisher starts before anything that reads its histories"
        return histories

    @property
    def leading(self) -> bool:
        """Whether plans are granted now. A dry run leads, and writes nothing."""
        return self.read(TERM) == self.gate.term and self.gate.is_open() and not self.draining

    @property
    def in_burst(self) -> bool:
        return self.read(IN_BURST)

    async def ease_off(self) -> None:
        """Pause between batches during a burst: larger ones cost less CPU, which the API server may be short of."""
        if self.in_burst:
            await anyio.sleep(_BURST_PAUSE_SECONDS)

    def session(self, memo: Memo) -> Session:
        """Pin the newest snapshot, the policy and the time. Sessions that interleave need memos of their own."""
        return Session(self.snapshot, self.policy, time.time(), memo)

    # Messages

    def inbox(self, address: Address[M]) -> Mailbox[M]:
        if address.name not in self.mailboxes:
            self.mailboxes[address.name] = Mailbox(address)
            self._subscribers.clear()
        return self.mailboxes[address.name]

    def announce(self, announcement: Announcement) -> None:
        """Send the announcement to every inbox whose address lists it."""
        kind = type(announcement)
        if kind not in self._subscribers:
            self._subscribers[kind] = [inbox for inbox in self.mailboxes.values() if inbox.address.accepts(kind)]
        for inbox in self._subscribers[kind]:
            inbox.announce(announcement, announcement.can_wait)

    async def submit(
        self, transactions: Iterable[Transaction], until_written: bool = False, is_costly: bool = False
    ) -> tuple[Outcome, ...]:
        """Ask the allocator to grant each transaction. On return the snapshot shows what was granted.

        Cancelling gives up the answer, not the plan.
        """
        plan = tuple(transactions)
        outcomes: tuple[Outcome, ...] = await self._ask(
            ALLOCATOR, lambda ticket: PlanRequest(ticket, plan, until_written, is_costly)
        )
        return outcomes

    async def write(self, topic: str, request: Request) -> Reply:
        """Have the writer send a request, and return the reply. Cancelling gives up the reply, not the request."""
        reply: Reply = await self._ask(WRITER, lambda ticket: Write(topic, request, ticket))
        return reply

    async def settle(self) -> None:
        """Wait until the snapshot shows everything that has reached the cache."""
        await self._ask(CACHE, Barrier)

    async def wait_for_scheduler(self) -> None:
        """Wait until the scheduler has tried every pod that is due."""
        await self._ask(SCHEDULER, Barrier)

    async def flush_events(self) -> None:
        """Wait, but only briefly, until the urgent events sent so far are written."""
        with anyio.move_on_after(_FLUSH_SECONDS):
            await self._ask(PUBLISHER, Barrier)

    def answer(self, ticket: int, answer: tuple[Outcome, ...] | Reply | None = None) -> None:
        if (answered := self._awaited.pop(ticket, None)) and not answered.done():
            answered.set_result(answer)

    async def _ask(self, address: Address[M], message_for: Callable[[int], M]) -> Any:
        ticket = next(self._tickets)
        answered = self._awaited[ticket] = asyncio.get_running_loop().create_future()
        try:
            await self.inbox(address).send(message_for(ticket))
            return await answered
        finally:
            self._awaited.pop(ticket, None)

    def _offer_event(self, event: KubeEvent) -> None:
        if not self.inbox(PUBLISHER).offer(event):
            self.dropped_events.inc()
