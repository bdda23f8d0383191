"""The publisher keeps the history of events, and writes Kubernetes Events without getting in the way of binds."""

import logging
import socket
import time
from collections import deque
from functools import partial
from typing import assert_never

import anyio
from anyio.abc import TaskGroup
from cachetools import FIFOCache
from msgspec import Struct
from prometheus_client import Counter

from berthd.actors.fair_pool import FairPool
from berthd.actors.hub import Hub
from berthd.actors.messages import HISTORIES, PUBLISHER, Barrier, Histories, KubeEvent, Subject, ToPublisher
from berthd.actors.publisher.events import creation, namespace_of, repetition, yunikorn_record
from berthd.actors.publisher.ring import Ring
from berthd.cluster.port import NOT_SENT, Verb

log = logging.getLogger(__name__)

_BACKLOG = 20_000
_KEPT_EVENTS = 10_000
_CALLS = 12
_TICK_SECONDS = 0.25
_REPEAT_SECONDS = 60.0
"""The same note about the same object is written at most this often, as a further count on its Event."""
_LONGEST_DELAY_SECONDS = 10.0


class _Series(Struct, gc=False):
    name: str
    written_at: float
    count: int = 1


async def run_publisher(hub: Hub) -> None:
    """Publish until the inbox is closed and the backlog is written."""
    async with anyio.create_task_group() as tasks:
        publisher = _Publisher(hub, tasks)
        async for messages in hub.inbox(PUBLISHER).batches(_TICK_SECONDS):
            publisher.handle(messages)
            await hub.ease_off()
        publisher.handle([])  # for the Events that a burst has held back


class _Publisher:
    def __init__(self, hub: Hub, tasks: TaskGroup) -> None:
        self._hub, self._tasks, self._pool = hub, tasks, FairPool(tasks, _CALLS)
        self._records = Ring[bytes](hub.policy.events.ring_capacity)
        self._events, self._evictions = Ring[KubeEvent](_KEPT_EVENTS), Ring[KubeEvent](_KEPT_EVENTS)
        hub.own(HISTORIES)(Histories(self._records, self._events, self._evictions))
        self._urgent: deque[KubeEvent | Barrier] = deque()
        self._routine: deque[KubeEvent] = deque()
        self._series: FIFOCache[tuple[Subject, str, str], _Series] = FIFOCache(4096)
        self._is_writing_urgent = False
        self._instance = f"berthd-{socket.gethostname()}"[:128]
        self._last_name_nanos = 0
        self._written = Counter("berthd_events_written", "Kubernetes Events written.", registry=hub.registry)

    def handle(self, messages: list[ToPublisher]) -> None:
        for message in messages:
            match message:
                case KubeEvent():
                    self._record(message)
                case Barrier():
                    self._urgent.append(message)
                case _:
                    assert_never(message)
        if self._urgent and not self._is_writing_urgent:
            self._is_writing_urgent = True
            self._tasks.start_soon(self._write_urgent)
        while self._routine and not self._can_wait(self._routine[0]):
            event = self._routine.popleft()
            self._pool.add(namespace_of(event), partial(self._write, event))
        self._pool.dispatch()

    def _can_wait(self, event: KubeEvent) -> bool:
        """Return whether to hold an Event back during a burst, since it costs the API server as much as a bind."""
        has_time = len(self._routine) < _BACKLOG // 2 and time.time() - event.at < _LONGEST_DELAY_SECONDS
        return self._hub.in_burst and has_time and not self._hub.draining

    def _record(self, event: KubeEvent) -> None:
        if event.allocation:
            if not self._hub.policy.events.tracking:
                return
            self._records.append(yunikorn_record(event, event.allocation))
        self._events.append(event)
        if event.evicts or event.preemption:
            self._evictions.append(event)
        if event.urgent and len(self._urgent) < _BACKLOG:
            self._urgent.append(event)
        elif len(self._routine) + self._pool.waiting < _BACKLOG:
            self._routine.append(event)
        else:
            self._hub.dropped_events.inc()

    async def _write_urgent(self) -> None:
        while self._urgent:
            if isinstance(first := self._urgent.popleft(), Barrier):
                self._hub.answer(first.ticket)
            else:
                await self._write(first)
        self._is_writing_urgent = False

    async def _write(self, event: KubeEvent) -> None:
        key = event.subject, event.reason, event.note
        series = self._series.get(key)
        if series is None:
            self._last_name_nanos = max(self._last_name_nanos + 1, time.time_ns())
            name = event.subject.key.rpartition("/")[2][:200].rstrip(".-")
            series = self._series[key] = _Series(f"{name}.{self._last_name_nanos:x}", event.at)
            call = creation(event, series.name, self._instance)
        else:
            series.count += 1
            if event.at - series.written_at < _REPEAT_SECONDS:
                return
            series.written_at = event.at
            call = repetition(event, series.name, series.count)
        reply = await self._hub.gate.send(call)
        if reply.ok:
            self._written.inc()
            return
        self._series.pop(key, None)
        if reply.status == 404 and call.verb is Verb.MERGE_PATCH:
            await self._write(event)  # the server has expired the Event
        elif reply.status != NOT_SENT:
            self._hub.dropped_events.inc()
            log.debug("writing an Event about %s failed: %s", event.subject.key, reply.message)
