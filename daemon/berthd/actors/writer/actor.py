"""The writer actor: sends granted work to the API server first, and other writes when there is a free connection."""

import logging
from collections import deque
from typing import assert_never

import anyio
from anyio.abc import TaskGroup
from prometheus_client import Counter

from berthd.actors.hub import Hub, StatusPart
from berthd.actors.messages import ALLOCATOR, WRITER, Failure, Write, WriteBatch, WriteBatches, WriteResult
from berthd.actors.writer.binder import Binder
from berthd.actors.writer.evictor import Evictor
from berthd.cluster.port import NOT_SENT, Request

log = logging.getLogger(__name__)

_WORKERS = 48
_ROUTINE_WORKERS = 8
"""Fewer, so that slow routine writes cannot take every connection from binds."""


async def run_writer(hub: Hub) -> None:
    """Ends when its inbox is closed and all that it was given has been sent."""
    async with anyio.create_task_group() as tasks:
        writer = _Writer(hub, tasks)
        hub.status["writer"] = writer.status
        async for waiting in hub.inbox(WRITER).batches():
            writer.take(waiting)


class _Writer:
    def __init__(self, hub: Hub, tasks: TaskGroup) -> None:
        self._hub, self._tasks = hub, tasks
        self._binder, self._evictor = Binder(hub, tasks), Evictor(hub)
        self._jobs: deque[WriteBatch] = deque()  # bounded by the allocator
        self._routine: dict[tuple[str, ...], Request] = {}  # at most one for each topic and object
        self._workers = self._routine_workers = 0
        self._last_fault = ""
        self._writes = Counter(
            "berthd_writes", "Status and other routine writes.", ["topic", "result"], registry=hub.registry
        )

    def take(self, messages: list[WriteBatches | Write]) -> None:
        for message in messages:
            match message:
                case WriteBatches(jobs):
                    self._jobs += jobs
                case Write(topic, request):
                    self._routine[topic, request.plural, request.namespace, request.name] = request
                case _:
                    assert_never(message)
        for _ in range(min(len(self._jobs), _WORKERS - self._workers)):
            self._workers += 1
            self._tasks.start_soon(self._do_jobs)
        for _ in range(min(len(self._routine), _ROUTINE_WORKERS - self._routine_workers)):
            self._routine_workers += 1
            self._tasks.start_soon(self._do_routine)

    async def _do_jobs(self) -> None:
        while self._jobs:
            job = self._jobs.popleft()
            failures: list[Failure] = []
            if job.nominations or job.evictions:
                failures += await self._evictor.carry_out(job)
            failed_binds, unconfirmed = await self._binder.carry_out(job)
            result = WriteResult(job.number, job.term, (*failures, *failed_binds), unconfirmed)
            await self._hub.inbox(ALLOCATOR).send(result)
        self._workers -= 1

    async def _do_routine(self) -> None:
        while self._routine:
            key = next(iter(self._routine))
            topic, request = key[0], self._routine.pop(key)
            reply = await self._hub.gate.send(request)
            self._writes.labels(topic, "ok" if reply.ok else "not sent" if reply.status == NOT_SENT else "failed").inc()
            if reply.ok:
                self._last_fault = "" if self._last_fault.startswith(f"writing {topic} ") else self._last_fault
            elif reply.status not in (NOT_SENT, 404, 409):  # those mean that the object has moved on
                self._last_fault = f"writing {topic} to {request.plural} {request.name} failed: {reply.message}"
                log.warning("%s", self._last_fault)
        self._routine_workers -= 1

    def status(self) -> StatusPart:
        details = {"queuedGroups": len(self._jobs), "queuedWrites": len(self._routine)}
        return StatusPart(details, (self._last_fault,) if self._last_fault else ())
