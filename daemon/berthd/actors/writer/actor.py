"""The writer sends granted work to the API server first, and other writes when there is a free connection."""

import logging
from collections import deque
from typing import assert_never

import anyio
from anyio.abc import TaskGroup
from prometheus_client import Counter

from berthd.actors.hub import Hub
from berthd.actors.messages import (
    ALLOCATOR,
    WRITER,
    Failure,
    StatusPart,
    ToWriter,
    Write,
    WriteBatch,
    WriteBatches,
    WriteResult,
)
from berthd.actors.writer.binder import Binder
from berthd.actors.writer.evictor import Evictor
from berthd.actors.writer.fencing import send_in_term
from berthd.cluster.port import NOT_SENT

log = logging.getLogger(__name__)

_WORKERS = 48
_ROUTINE_WORKERS = 8
"""Fewer, so that slow routine writes cannot take every connection from binds."""


async def run_writer(hub: Hub) -> None:
    """Ends when its inbox is closed and all that it was given has been sent."""
    async with anyio.create_task_group() as tasks:
        writer = _Writer(hub, tasks)
        async for messages in hub.inbox(WRITER).batches():
            writer.handle(messages)


class _Writer:
    def __init__(self, hub: Hub, tasks: TaskGroup) -> None:
        self._hub, self._tasks = hub, tasks
        self._binder, self._evictor = Binder(hub, tasks), Evictor(hub)
        self._batches: deque[WriteBatch] = deque()  # bounded by the allocator
        self._awaited: deque[tuple[Write, int]] = deque()
        self._routine: dict[tuple[str, ...], tuple[Write, int]] = {}
        """At most one write for each topic and object, with the term in which it came."""
        self._workers = self._routine_workers = 0
        self._last_fault = ""
        self._writes = Counter(
            "berthd_writes", "Status and other routine writes.", ["topic", "result"], registry=hub.registry
        )
        self._publish_status = hub.own_status("writer")

    def handle(self, messages: list[ToWriter]) -> None:
        for message in messages:
            match message:
                case WriteBatches(batches):
                    self._batches += batches
                case Write(topic, call, None):
                    self._routine[topic, call.plural, call.namespace, call.name] = message, self._hub.gate.term
                case Write():
                    self._awaited.append((message, self._hub.gate.term))
                case _:
                    assert_never(message)
        for _ in range(min(len(self._batches), _WORKERS - self._workers)):
            self._workers += 1
            self._tasks.start_soon(self._write_batches)
        for _ in range(min(len(self._awaited) + len(self._routine), _ROUTINE_WORKERS - self._routine_workers)):
            self._routine_workers += 1
            self._tasks.start_soon(self._write_routine)
        self._publish()

    async def _write_batches(self) -> None:
        while self._batches:
            batch = self._batches.popleft()
            failures: list[Failure] = []
            if batch.nominations or batch.evictions:
                failures += await self._evictor.carry_out(batch)
            failed_binds, unconfirmed = await self._binder.carry_out(batch)
            result = WriteResult(batch.number, batch.term, (*failures, *failed_binds), unconfirmed)
            await self._hub.inbox(ALLOCATOR).send(result)
        self._workers -= 1
        self._publish()

    async def _write_routine(self) -> None:
        while self._awaited or self._routine:
            write, term = self._awaited.popleft() if self._awaited else self._routine.pop(next(iter(self._routine)))
            topic, call = write.topic, write.request
            reply = await send_in_term(self._hub.gate, term, call)
            self._writes.labels(topic, "ok" if reply.ok else "not sent" if reply.status == NOT_SENT else "failed").inc()
            if reply.ok:
                self._last_fault = "" if self._last_fault.startswith(f"writing {topic} ") else self._last_fault
            elif reply.status not in (NOT_SENT, 404, 409):  # those mean that the object has moved on
                self._last_fault = f"writing {topic} to {call.plural} {call.name} failed: {reply.message}"
                log.warning("%s", self._last_fault)
            self._publish()
            if write.ticket is not None:
                self._hub.answer(write.ticket, reply)
        self._routine_workers -= 1

    def _publish(self) -> None:
        details = {"queuedGroups": len(self._batches), "queuedWrites": len(self._awaited) + len(self._routine)}
        self._publish_status(StatusPart(details, (self._last_fault,) if self._last_fault else ()))
