"""The writer's evictions: each is rehearsed, then announced, then made, and a group stops at the first refusal."""

import logging

import anyio
from prometheus_client import Counter

from berthd.actors.hub import Hub
from berthd.actors.messages import Failure, KubeEvent, WriteBatch, about
from berthd.actors.writer.fencing import send_in_term
from berthd.cluster.port import NO_REPLY, Reply, Verb, request
from berthd.decide.steps import Evict, Preempted
from berthd.model.pod import PODS

log = logging.getLogger(__name__)

_RETRY_PAUSES_SECONDS = (0.2, 1.0)


def _is_done(reply: Reply) -> bool:
    """404 and 409 both mean that the pod with this uid is gone."""
    return reply.ok or reply.status in (404, 409)


def _is_unknown(reply: Reply) -> bool:
    return reply.status == NO_REPLY or (reply.status >= 500 and b"more than one PodDisruptionBudget" not in reply.body)


class Evictor:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._evictions = Counter(
            "berthd_evictions", "Evictions, by cause and result.", ["cause", "result"], registry=hub.registry
        )

    async def carry_out(self, batch: WriteBatch) -> list[Failure]:
        """The evictions that did not happen; the first is the one that stopped the rest."""
        if self._hub.gate.dry_run:
            for step in batch.evictions:
                log.info("dry run: would evict %s (%s)", step.pod, step.cause.event_reason)
            return []
        for step in batch.evictions:
            # A refusal found now costs nobody their pod, and leaves no Event about an eviction that never came.
            if not _is_done(reply := await self._evict(batch, step, rehearsal=True)):
                return self._stopped(step, reply, batch.evictions)
        for held in batch.nominations:
            patch = {"metadata": {"uid": held.uid}, "status": {"nominatedNodeName": held.node}}
            reply = await send_in_term(
                self._hub.gate, batch.term, request(Verb.MERGE_PATCH, PODS, held.pod, patch, "status")
            )
            if not reply.ok and batch.evictions:
                return self._stopped(batch.evictions[0], reply, batch.evictions)
        for position, step in enumerate(batch.evictions):
            await self._announce(step)
            reply = await self._evict(batch, step, rehearsal=False)
            if _is_unknown(reply):
                # It may have happened, so it goes on counting until the watch or its hold's expiry says.
                return self._stopped(step, reply, batch.evictions[position + 1 :])
            if not _is_done(reply):
                return self._stopped(step, reply, batch.evictions[position:])
            log.info("evicted %s (%s)", step.pod, step.cause.event_reason)
            self._evictions.labels(step.cause.event_reason, "evicted").inc()
        return []

    async def _announce(self, step: Evict) -> None:
        hub = self._hub
        if victim := hub.snapshot.pod(step.pod, step.uid):
            if isinstance(step.announcement, Preempted):
                hub.events.send_preempted(victim, step.announcement)
            else:
                hub.events.send(
                    KubeEvent(about(victim), step.cause.event_reason, step.announcement, "Evicting", True, urgent=True)
                )
            await hub.flush_events()

    async def _evict(self, batch: WriteBatch, step: Evict, rehearsal: bool) -> Reply:
        namespace, _, name = step.pod.partition("/")
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name, "namespace": namespace},
            "deleteOptions": {"preconditions": {"uid": step.uid}, "dryRun": ["All"] if rehearsal else []},
        }
        for pause_seconds in (0.0, *_RETRY_PAUSES_SECONDS):
            await anyio.sleep(pause_seconds)
            reply = await send_in_term(
                self._hub.gate, batch.term, request(Verb.CREATE, PODS, step.pod, body, "eviction")
            )
            if not _is_unknown(reply):
                break
        return reply

    def _stopped(self, step: Evict, reply: Reply, undone: tuple[Evict, ...]) -> list[Failure]:
        log.warning("evicting %s failed: %s", step.pod, reply.message)
        self._evictions.labels(step.cause.event_reason, "budget" if reply.refused_by_budget else "failed").inc()
        why = f"evicting {step.pod}: {reply.message}"
        ordered = sorted(undone, key=lambda each: each is not step)
        return [Failure(each.uid, why, each is step and reply.refused_by_budget) for each in ordered]
