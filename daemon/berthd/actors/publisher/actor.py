"""The publisher keeps the history of events, and writes Kubernetes Events without getting in the way of binds."""

import logging
import socket
import time
from collections import deque
from typing import assert_never

import anyio
import msgspec
from anyio.abc import TaskGroup
from cachetools import FIFOCache
from msgspec import Struct
from prometheus_client import Counter

from berthd.actors.hub import Hub
from berthd.actors.messages import (
    HISTORIES,
    PUBLISHER,
    Barrier,
    Dated,
    Histories,
    KubeEvent,
    Recorded,
    Subject,
    ToPublisher,
)
from berthd.actors.publisher.ring import Ring
from berthd.cluster.port import NOT_SENT, Request, Verb, request
from berthd.model.formats.times import format_micro_time
from berthd.model.kinds import Resource
from berthd.model.records import RecordType, cut_note

log = logging.getLogger(__name__)

EVENTS = Resource("Event", "events.k8s.io", ("v1",), "events", True)

_BACKLOG = 20_000
_KEPT_EVENTS = 10_000
_WORKERS = 12
_REPEAT_SECONDS = 60.0
"""The same note about the same object is written at most this often, as a further count on its Event."""
_LONGEST_DELAY_SECONDS = 10.0


class _Series(Struct, gc=False):
    name: str
    written_at: float
    count: int = 1


async def run_publisher(hub: Hub) -> None:
    """Ends when its inbox is closed and the backlog is written."""
    async with anyio.create_task_group() as tasks:
        publisher = _Publisher(hub, tasks)
        async for messages in hub.inbox(PUBLISHER).batches():
            publisher.handle(messages)
            await hub.ease_off()


class _Publisher:
    def __init__(self, hub: Hub, tasks: TaskGroup) -> None:
        self._hub, self._tasks = hub, tasks
        self._records, self._events = Ring[bytes](hub.policy.events.ring_capacity), Ring[Dated](_KEPT_EVENTS)
        self._evictions = Ring[Dated](_KEPT_EVENTS)
        hub.own(HISTORIES)(Histories(self._records, self._events, self._evictions))
        self._urgent: deque[Dated | Barrier] = deque()
        self._routine: deque[Dated] = deque()
        self._series: FIFOCache[tuple[Subject, str, str], _Series] = FIFOCache(4096)
        self._workers, self._urgent_worker_runs = 0, False
        self._instance = f"berthd-{socket.gethostname()}"[:128]
        self._last_name_nanos = 0
        self._written = Counter("berthd_events_written", "Kubernetes Events written.", registry=hub.registry)

    def handle(self, messages: list[ToPublisher]) -> None:
        for message in messages:
            match message:
                case KubeEvent():
                    self._queue(message)
                case Recorded(record, pod, urgent):
                    if self._hub.policy.events.tracking:
                        self._records.append(msgspec.json.encode(record))
                        if pod and record.type is RecordType.REQUEST:
                            self._queue(KubeEvent(pod, "Informational", record.message, "Informational", urgent=urgent))
                case Barrier():
                    self._urgent.append(message)
                case _:
                    assert_never(message)
        if self._urgent and not self._urgent_worker_runs:
            self._urgent_worker_runs = True
            self._tasks.start_soon(self._write_urgent)
        for _ in range(min(len(self._routine), _WORKERS - self._workers)):
            self._workers += 1
            self._tasks.start_soon(self._write_routine)

    def _queue(self, event: KubeEvent) -> None:
        dated = Dated(time.time(), event)
        self._events.append(dated)
        if event.urgent or event.action == "Evicting":
            self._evictions.append(dated)
        backlog = self._urgent if event.urgent else self._routine
        if len(backlog) < _BACKLOG:
            backlog.append(dated)
        else:
            self._hub.dropped_events.inc()

    async def _write_urgent(self) -> None:
        while self._urgent:
            if isinstance(first := self._urgent.popleft(), Barrier):
                self._hub.answer(first.ticket)
            else:
                await self._write(first)
        self._urgent_worker_runs = False

    async def _write_routine(self) -> None:
        while self._routine:
            # An Event costs the API server as much as a bind, so during a burst it waits, though not for ever.
            can_wait = len(self._routine) < _BACKLOG // 2 and time.time() - self._routine[0].at < _LONGEST_DELAY_SECONDS
            if can_wait and self._hub.in_burst:
                await anyio.sleep(0.05)
            else:
                await self._write(self._routine.popleft())
        self._workers -= 1

    async def _write(self, dated: Dated) -> None:
        event = dated.event
        key = event.subject, event.reason, event.note
        series = self._series.get(key)
        if series is None:
            self._last_name_nanos = max(self._last_name_nanos + 1, time.time_ns())
            name = event.subject.key.rpartition("/")[2][:200].rstrip(".-")
            series = self._series[key] = _Series(f"{name}.{self._last_name_nanos:x}", dated.at)
            call = self._creation(dated, series)
        else:
            series.count += 1
            if dated.at - series.written_at < _REPEAT_SECONDS:
                return
            series.written_at = dated.at
            patch = {"series": {"count": series.count, "lastObservedTime": format_micro_time(dated.at)}}
            call = request(Verb.MERGE_PATCH, EVENTS, f"{_namespace(event.subject)}/{series.name}", patch)
        reply = await self._hub.gate.send(call)
        if reply.ok:
            self._written.inc()
            return
        self._series.pop(key, None)
        if reply.status == 404 and call.verb is Verb.MERGE_PATCH:
            await self._write(dated)  # the server has expired the Event
        elif reply.status != NOT_SENT:
            self._hub.dropped_events.inc()
            log.debug("writing an Event about %s failed: %s", event.subject.key, reply.message)

    def _creation(self, dated: Dated, series: _Series) -> Request:
        event, subject = dated.event, dated.event.subject
        namespace, _, name = subject.key.rpartition("/")
        regarding = {"apiVersion": subject.api_version, "kind": subject.kind, "namespace": namespace, "name": name}
        body = {
            "apiVersion": EVENTS.api_version,
            "kind": EVENTS.name,
            "metadata": {"name": series.name},
            "eventTime": format_micro_time(dated.at),
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "action": event.action,
            "note": cut_note(event.note),
            "regarding": regarding | {"uid": subject.uid},
            "reportingController": "berthd",
            "reportingInstance": self._instance,
        }
        return request(Verb.CREATE, EVENTS, f"{_namespace(subject)}/", body)


def _namespace(subject: Subject) -> str:
    return subject.key.rpartition("/")[0] or "default"
