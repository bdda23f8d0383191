"""The writer's binds. A hold is given back only when the bind certainly failed; an unknown outcome is tried again."""

import logging
from enum import Enum, auto
from itertools import count

import anyio
from anyio.abc import TaskGroup
from prometheus_client import Counter

from berthd.actors.hub import Hub
from berthd.actors.messages import ALLOCATOR, TERM, Binding, Failure, KubeEvent, Subject, WriteBatch, WriteResult
from berthd.actors.writer.fencing import send_in_term
from berthd.actors.writer.prebind import bind_volumes, has_volumes_to_bind
from berthd.cluster.port import NO_REPLY, Verb, request
from berthd.model.backoff import backoff
from berthd.model.formats.errors import BadInput
from berthd.model.pod import PODS

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 10.0


class _Result(Enum):
    SETTLED = auto()
    """The pod is bound or gone; the watch will say which, and end the hold."""
    UNKNOWN = auto()


class Binder:
    def __init__(self, hub: Hub, tasks: TaskGroup) -> None:
        self._hub, self._tasks = hub, tasks
        binds = Counter("berthd_binds", "Attempts to bind a pod, by result.", ["result"], registry=hub.registry)
        self._bound, self._failed, self._unknown = map(binds.labels, ("bound", "failed", "unknown"))

    async def carry_out(self, batch: WriteBatch) -> tuple[list[Failure], bool]:
        """The binds that failed at once, and whether others go on in the background, keeping their holds."""
        failures, unconfirmed = [], False
        for binding in batch.bindings:
            if self._hub.gate.dry_run:
                log.info("dry run: would bind %s to %s", binding.pod, binding.node)
            elif has_volumes_to_bind(binding):
                self._tasks.start_soon(self._after_volumes, batch, binding)
                unconfirmed = True
            elif isinstance(result := await self._attempt(batch, binding), Failure):
                failures.append(result)
            elif result is _Result.UNKNOWN:
                self._tasks.start_soon(self._retry, batch, binding)
                unconfirmed = True
        return failures, unconfirmed

    async def _after_volumes(self, batch: WriteBatch, binding: Binding) -> None:
        why = await bind_volumes(self._hub, binding)
        result = Failure(binding.uid, why) if why else await self._attempt(batch, binding)
        if isinstance(result, Failure):
            await self._hub.inbox(ALLOCATOR).send(WriteResult(batch.number, batch.term, (result,)))
        elif result is _Result.UNKNOWN:
            await self._retry(batch, binding)

    async def _retry(self, batch: WriteBatch, binding: Binding) -> None:
        """Until the facts end the hold. No later refusal is final: the first attempt may still arrive."""
        for failures in count(1):
            await anyio.sleep(backoff(failures, _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS))
            if batch.term != self._hub.read(TERM) or binding.uid not in self._hub.snapshot.holds:
                return
            if await self._attempt(batch, binding) is _Result.SETTLED:
                return

    async def _attempt(self, batch: WriteBatch, binding: Binding) -> _Result | Failure:
        body = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": binding.pod.partition("/")[2], "uid": binding.uid, "annotations": binding.annotations},
            "target": {"kind": "Node", "name": binding.node},
        }
        reply = await send_in_term(self._hub.gate, batch.term, request(Verb.CREATE, PODS, binding.pod, body, "binding"))
        if reply.ok:
            return self._announce(binding)
        if reply.status == NO_REPLY or reply.status >= 500:
            self._unknown.inc()
            log.warning("binding %s to %s has no clear result: %s", binding.pod, binding.node, reply.message)
            return _Result.UNKNOWN
        if reply.status == 409 and (result := await self._look_up(binding)):
            return result
        self._failed.inc()
        return Failure(binding.uid, reply.message)

    async def _look_up(self, binding: Binding) -> _Result | None:
        """A conflict is also the answer when an earlier attempt worked. None: the pod is certainly not on the node."""
        reply = await self._hub.gate.send(request(Verb.GET, PODS, binding.pod))
        try:
            pod = PODS.read(reply.body) if reply.ok else None
        except BadInput:
            pod = None
        if pod is None:
            return _Result.SETTLED if reply.status == 404 else _Result.UNKNOWN
        return self._announce(binding) if (pod.uid, pod.node) == (binding.uid, binding.node) else None

    def _announce(self, binding: Binding) -> _Result:
        self._bound.inc()
        if binding.announce:
            note = f"Successfully assigned {binding.pod} to {binding.node}"
            self._hub.events.send(KubeEvent(Subject("Pod", binding.pod, binding.uid), "Scheduled", note, "Binding"))
        return _Result.SETTLED
