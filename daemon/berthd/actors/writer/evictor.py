"""Evicts pods. Each eviction is tried as a dry run, announced and then made. A batch stops at its first refusal."""

import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

import anyio
from prometheus_client import Counter

from berthd.actors.fair_pool import FairPool
from berthd.actors.health import QueueSeries
from berthd.actors.hub import Hub
from berthd.actors.messages import Failure, KubeEvent, WriteBatch, about, allocation_event
from berthd.actors.writer.calls import Calls, is_denial, is_unknown, nomination
from berthd.cluster.port import Reply, Request, Verb, request
from berthd.decide.queues.membership import queue_of
from berthd.decide.steps import Evict, Preempted
from berthd.model.backoff import backoff
from berthd.model.batch.colocation_node import is_batch_pod
from berthd.model.pod import PODS, Pod
from berthd.state.views import Memo

log = logging.getLogger(__name__)

T = TypeVar("T")

_CALLS_AT_ONCE = 16
_ATTEMPTS = 3
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.3, 1.0
_GONE = Reply(404)


def _is_done(reply: Reply) -> bool:
    return reply.ok or reply.status == _GONE.status


async def _first_failure(
    items: Sequence[T], send: Callable[[T], Awaitable[Reply]], is_good: Callable[[Reply], bool]
) -> tuple[T, Reply] | None:
    """Make a call for each item, several at a time since a gang may have thousands, until one has failed."""
    replies: dict[int, Reply] = {}

    async def call(position: int) -> None:
        replies[position] = await send(items[position])

    for start in range(0, len(items), _CALLS_AT_ONCE):
        positions = range(len(items))[start : start + _CALLS_AT_ONCE]
        async with anyio.create_task_group() as tasks:
            for position in positions:
                tasks.start_soon(call, position)
        for position in positions:
            if not is_good(replies[position]):
                return items[position], replies[position]
    return None


class Evictor:
    def __init__(self, hub: Hub, calls: Calls, pool: FairPool) -> None:
        self._hub, self._calls, self._pool, self._memo = hub, calls, pool, Memo()
        self._evictions = Counter(
            "berthd_evictions", "Evictions, by cause and result.", ["cause", "result"], registry=hub.registry
        )
        self._queue_evictions = QueueSeries(
            Counter(
                "berthd_queue_evictions", "Evictions of the queue's pods.", ["queue", "cause"], registry=hub.registry
            )
        )
        self._batch_evictions, self._lost_seconds = (
            Counter(f"berthd_batch_pool_{name}", meaning, ["pool", "cause"], registry=hub.registry)
            for name, meaning in (
                ("evictions", "Evictions of batch pods."),
                ("lost_run_seconds", "How long the evicted batch pods had been running."),
            )
        )

    async def carry_out(self, batch: WriteBatch) -> list[Failure]:
        """Return the evictions that did not happen; the first is the one that stopped the rest."""
        if self._hub.gate.dry_run:
            for step in batch.evictions:
                log.info("dry run: would evict %s (%s)", step.pod, step.cause.event_reason)
            return []
        # A refusal found now costs nobody their pod, and leaves no Event about an eviction that never came.
        if failed := await _first_failure(batch.evictions, partial(self._dry_run, batch), _is_done):
            return self._stopped(*failed, batch.evictions)
        calls = [nomination(held.pod, held.uid, held.node) for held in batch.nominations]
        if refused := await _first_failure(
            calls, partial(self._nominate, batch), lambda reply: reply.ok or not batch.evictions
        ):
            return self._stopped(batch.evictions[0], refused[1], batch.evictions)
        for position, step in enumerate(batch.evictions):
            victim = self._hub.snapshot.pod(step.pod, step.uid)
            leaf = queue_of(self._hub.session(self._memo), victim) if victim else None  # while its PodGroup exists
            await self._announce(step)
            reply = await self._evict(batch, step, dry_run=False)
            if is_unknown(reply):
                # It may have happened, so it goes on counting until the watch or its hold's expiry says.
                return self._stopped(step, reply, batch.evictions[position + 1 :])
            if not _is_done(reply):
                return self._stopped(step, reply, batch.evictions[position:])
            log.info("evicted %s (%s)", step.pod, step.cause.event_reason)
            self._evictions.labels(step.cause.event_reason, "evicted").inc()
            self._queue_evictions.of(leaf, step.cause.value).inc()
            self._count_batch_loss(victim, step)
        return []

    async def _dry_run(self, batch: WriteBatch, step: Evict) -> Reply:
        return await self._pool.run(step.pod.partition("/")[0], partial(self._evict, batch, step, dry_run=True))

    async def _nominate(self, batch: WriteBatch, call: Request) -> Reply:
        return await self._pool.run(call.namespace, partial(self._calls.send, "nomination", batch.term, call))

    def _count_batch_loss(self, victim: Pod | None, step: Evict) -> None:
        state = self._hub.snapshot.state(victim.node) if victim else None
        if victim and state and is_batch_pod(victim):
            labels = self._hub.policy.colocation.for_node(state.node).pool, step.cause.event_reason
            self._batch_evictions.labels(*labels).inc()
            self._lost_seconds.labels(*labels).inc(max(time.time() - (victim.started_at or time.time()), 0))

    async def _announce(self, step: Evict) -> None:
        victim, said = self._hub.snapshot.pod(step.pod, step.uid), step.announcement
        if victim is None:
            return
        if isinstance(said, Preempted):
            note = f"Preempted by {said.preemptor_uid} from application {said.preemptor_application}"
            event = allocation_event(victim, f"{note} in {said.preemptor_queue}", said.victim_application, evicts=True)
        else:
            event = KubeEvent(about(victim), step.cause.event_reason, said, "Evicting", True, evicts=True, urgent=True)
        self._hub.send_event(event)
        await self._hub.flush_events()

    async def _evict(self, batch: WriteBatch, step: Evict, dry_run: bool) -> Reply:
        namespace, _, name = step.pod.partition("/")
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name, "namespace": namespace},
            "deleteOptions": {"preconditions": {"uid": step.uid}, "dryRun": ["All"] if dry_run else []},
        }
        for attempt in range(_ATTEMPTS):
            if attempt:
                await anyio.sleep(backoff(attempt, _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS))
            call = request(Verb.CREATE, PODS, step.pod, body, "eviction")
            reply = await self._calls.send("evictions", batch.term, call)
            if reply.status == 409 and await self._is_gone(step):
                return _GONE
            if reply.status != 409 and not is_unknown(reply):
                break
        return reply

    async def _is_gone(self, step: Evict) -> bool:
        """Return whether a conflict meant that the pod has been replaced. It can also be over a budget's status."""
        reply, pod = await self._calls.get_pod(step.pod)
        return reply.status == _GONE.status or (pod is not None and (pod.uid != step.uid or pod.terminating))

    def _stopped(self, step: Evict, reply: Reply, undone: tuple[Evict, ...]) -> list[Failure]:
        log.info("evicting %s failed: %s", step.pod, reply.message)
        self._evictions.labels(step.cause.event_reason, "budget" if reply.refused_by_budget else "failed").inc()
        why = f"evicting {step.pod}: {reply.message}"
        stopped = [Failure(step.uid, why, reply.refused_by_budget, is_denial(reply))] if step in undone else []
        return stopped + [Failure(other.uid, why) for other in undone if other is not step]
