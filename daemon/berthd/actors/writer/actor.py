"""The writer sends binds, evictions and routine writes to the API server, sharing the connections among namespaces."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import assert_never

import anyio
from anyio.abc import TaskGroup
from prometheus_client import Counter

from berthd.actors.fair_pool import FairPool
from berthd.actors.hub import Hub
from berthd.actors.messages import (
    ALLOCATOR,
    WRITER,
    Binding,
    Failure,
    StatusPart,
    ToWriter,
    Write,
    WriteBatch,
    WriteBatches,
    WriteResult,
    WritesDelayed,
)
from berthd.actors.writer.binder import Binder, BindResult
from berthd.actors.writer.calls import Calls
from berthd.actors.writer.evictor import Evictor
from berthd.cluster.port import NOT_SENT

_GRANTED_CALLS = 48
_BACKGROUND_CALLS = 16
"""For the calls that granted work makes besides: dry runs, nominations, volumes and retries."""
_ROUTINE_CALLS = 8
"""Fewer than for granted work, since each costs the API server as much as a bind."""
_TICK_SECONDS = 0.25


async def run_writer(hub: Hub) -> None:
    """Write until the inbox is closed and all that it brought has been sent."""
    async with anyio.create_task_group() as tasks:
        writer = _Writer(hub, tasks)
        async for messages in hub.inbox(WRITER).batches(_TICK_SECONDS):
            writer.handle(messages)


@dataclass(slots=True)
class _Progress:
    """One granted batch, while its first attempts are being made."""

    batch: WriteBatch
    namespace: str
    jobs_left: int
    failures: list[Failure] = field(default_factory=list)
    unconfirmed: bool = False


class _Writer:
    def __init__(self, hub: Hub, tasks: TaskGroup) -> None:
        self._hub, self._calls = hub, Calls(hub.gate)
        self._granted, self._background = FairPool(tasks, _GRANTED_CALLS), FairPool(tasks, _BACKGROUND_CALLS)
        self._routine, self._awaited = FairPool(tasks, _ROUTINE_CALLS), FairPool(tasks, _ROUTINE_CALLS)
        self._binder, self._evictor = (
            Binder(hub, self._calls, tasks, self._background),
            Evictor(hub, self._calls, self._background),
        )
        self._holding_back: defaultdict[str, set[int]] = defaultdict(set)
        """By namespace: the unfinished batches that the allocator counts against its limit."""
        self._writes = Counter(
            "berthd_writes", "Status and other routine writes.", ["topic", "result"], registry=hub.registry
        )
        self._publish_status = hub.own_status("writer")

    def handle(self, messages: list[ToWriter]) -> None:
        term = self._hub.gate.term
        for message in messages:
            match message:
                case WriteBatches(batches):
                    for batch in batches:
                        self._add_batch(batch)
                case Write(topic, call, None):
                    key = topic, call.plural, call.name
                    self._routine.add(call.namespace, partial(self._write, message, term), key)
                case Write(_, call):
                    self._awaited.add(call.namespace, partial(self._write, message, term))
                case _:
                    assert_never(message)
        for pool in (self._granted, self._background, self._awaited, self._routine):
            pool.dispatch()
        for namespace in self._granted.slow_namespaces() & self._holding_back.keys():
            if self._hub.inbox(ALLOCATOR).offer(WritesDelayed(tuple(self._holding_back[namespace]))):
                del self._holding_back[namespace]
        details = {"queuedGroups": self._granted.waiting, "queuedWrites": self._routine.waiting + self._awaited.waiting}
        self._publish_status(StatusPart(details, self._calls.problems()))

    def _add_batch(self, batch: WriteBatch) -> None:
        first = (batch.evictions or batch.nominations or batch.bindings)[0]
        progress = _Progress(batch, first.pod.partition("/")[0], len(batch.bindings))
        self._holding_back[progress.namespace].add(batch.number)
        if batch.evictions or batch.nominations:
            progress.jobs_left += 1
            self._granted.add(progress.namespace, partial(self._evict, progress))
        else:
            self._add_binds(progress)

    def _add_binds(self, progress: _Progress) -> None:
        for binding in progress.batch.bindings:
            self._granted.add(progress.namespace, partial(self._bind, progress, binding))

    async def _evict(self, progress: _Progress) -> None:
        progress.failures += await self._evictor.carry_out(progress.batch)
        self._add_binds(progress)
        await self._end_job(progress)

    async def _bind(self, progress: _Progress, binding: Binding) -> None:
        result = await self._binder.bind(progress.batch, binding)
        if isinstance(result, Failure):
            progress.failures.append(result)
        elif result is BindResult.UNCONFIRMED:
            progress.unconfirmed = True
        await self._end_job(progress)

    async def _end_job(self, progress: _Progress) -> None:
        progress.jobs_left -= 1
        if progress.jobs_left:
            return
        batch = progress.batch
        self._holding_back[progress.namespace].discard(batch.number)
        if not self._holding_back[progress.namespace]:
            del self._holding_back[progress.namespace]
        result = WriteResult(batch.number, batch.term, tuple(progress.failures), progress.unconfirmed)
        await self._hub.inbox(ALLOCATOR).send(result)

    async def _write(self, write: Write, term: int) -> None:
        reply = await self._calls.send(write.topic, term, write.request)
        result = "ok" if reply.ok else "not sent" if reply.status == NOT_SENT else "failed"
        self._writes.labels(write.topic, result).inc()
        if write.ticket is not None:
            self._hub.answer(write.ticket, reply)
