"""Tells each waiting pod why, in its `PodScheduled` condition and an Event, without a write for every retry."""

import heapq

from berthd.actors.hub import Hub
from berthd.actors.messages import WRITER, KubeEvent, Write, about
from berthd.cluster.port import Verb, request
from berthd.decide.placement.cycle import Waiting
from berthd.model.formats.times import format_time
from berthd.model.pod import PODS
from berthd.model.records import cut_note
from berthd.state.store import Version

_NEW_FIGURES_SECONDS = 60.0
"""How often a pod is told when only the numbers have changed."""
_NEW_REASON_SECONDS = 2.0
_CHECK_WRITE_SECONDS = 30.0
"""A write that does not show on the pod by then is made again."""


class Conditions:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._told: dict[str, tuple[float, str]] = {}
        """By uid: when, and the refusal's summary."""
        self._due_at: dict[str, float] = {}
        self._queue: list[tuple[float, str]] = []

    def record(self, waiting: Waiting) -> None:
        uid, due_at = waiting.pod.uid, 0.0
        if waiting.pod.shape.gates:
            return  # the API server writes their condition
        if told := self._told.get(uid):
            is_news = told[1] != waiting.refusal.summary() or waiting.pod.unscheduled is None
            due_at = told[0] + (_NEW_REASON_SECONDS if is_news else _NEW_FIGURES_SECONDS)
        self._schedule(uid, due_at)

    def _schedule(self, uid: str, due_at: float) -> None:
        if due_at < self._due_at.get(uid, float("inf")):
            self._due_at[uid] = due_at
            heapq.heappush(self._queue, (due_at, uid))

    async def write_due(self, waiting: Version[Waiting], now: float) -> None:
        while self._queue and self._queue[0][0] <= now:
            due_at, uid = heapq.heappop(self._queue)
            if self._due_at.get(uid) == due_at:
                del self._due_at[uid]
                if (still := waiting.get(uid)) and uid in self._hub.snapshot.unplaced:
                    await self._tell(still, now)
        if len(self._told) > 2 * len(waiting) + 64:
            self._told = {uid: told for uid, told in self._told.items() if uid in waiting}

    async def _tell(self, waiting: Waiting, now: float) -> None:
        pod, refusal = waiting.pod, waiting.refusal
        reason, message = refusal.condition_reason, cut_note(str(refusal))
        self._told[pod.uid] = now, refusal.summary()
        if pod.unscheduled == (reason, message):
            return
        self._hub.send_event(KubeEvent(about(pod), "FailedScheduling", message, warning=True))
        condition = {"type": "PodScheduled", "status": "False", "reason": reason, "message": message}
        if pod.unscheduled is None:
            condition["lastTransitionTime"] = format_time(now)
        # The version keeps a write that is overtaken by the pod's bind from marking a bound pod unscheduled.
        metadata = (
            {"uid": pod.uid, "resourceVersion": pod.resource_version} if pod.resource_version else {"uid": pod.uid}
        )
        patch = {"metadata": metadata, "status": {"conditions": [condition]}}
        await self._hub.inbox(WRITER).send(
            Write("condition", request(Verb.STRATEGIC_PATCH, PODS, pod.key, patch, "status"))
        )
        if not self._hub.gate.dry_run:
            self._schedule(pod.uid, now + _CHECK_WRITE_SECONDS)
