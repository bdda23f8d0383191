"""The writer's binds. A hold is given back only when the bind certainly failed; an unknown outcome is tried again."""

import logging
from enum import Enum, auto

import anyio
from anyio.abc import TaskGroup
from prometheus_client import Counter

from berthd.actors.hub import Hub
from berthd.actors.messages import ALLOCATOR, Binding, Failure, WriteBatch, WriteResult
from berthd.actors.notices import KubeEvent, Subject
from berthd.actors.writer.prebind import bind_volumes, has_volumes_to_bind
from berthd.cluster.port import NO_REPLY, Verb, request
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
        self._bound, self._failed, self._unknown = (binds.labels(each) for each in ("bound", "failed", "unknown"))

    async def carry_out(self, job: WriteBatch) -> tuple[list[Failure], bool]:
        """The binds that failed at once, and whether others go on in the background, keeping their holds."""
        failures, unconfirmed = [], False
        for binding in job.bindings:
            if self._hub.gate.dry_run:
                log.info("dry run: would bind %s to %s", binding.pod, binding.node)
            elif has_volumes_to_bind(binding):
                self._tasks.start_soon(self._after_volumes, job, binding)
                unconfirmed = True
            elif isinstance(result := await self._attempt(job, binding), Failure):
                failures.append(result)
            elif result is _Result.UNKNOWN:
                self._tasks.start_soon(self._retry, job, binding)
                unconfirmed = True
        return failures, unconfirmed

    async def _after_volumes(self, job: WriteBatch, binding: Binding) -> None:
        why = await bind_volumes(self._hub, binding)
        result = Failure(binding.uid, why) if why else await self._attempt(job, binding)
        if isinstance(result, Failure):
            await self._hub.inbox(ALLOCATOR).send(WriteResult(job.number, job.term, (result,)))
        elif result is _Result.UNKNOWN:
            await self._retry(job, binding)

    async def _retry(self, job: WriteBatch, binding: Binding) -> None:
        """Until the facts end the hold. No later refusal is final: the first attempt may still arrive."""
        hub, pause_seconds = self._hub, _FIRST_RETRY_SECONDS
        while True:
            await anyio.sleep(pause_seconds)
            if job.term != hub.gate.term or binding.uid not in hub.snapshot.holds:
                return
            if await self._attempt(job, binding) is _Result.SETTLED:
                return
            pause_seconds = min(2 * pause_seconds, _LONGEST_RETRY_SECONDS)

    async def _attempt(self, job: WriteBatch, binding: Binding) -> _Result | Failure:
        if job.term != self._hub.gate.term:
            return Failure(binding.uid, "granted under a Lease that has since been lost")
        body = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": binding.pod.partition("/")[2], "uid": binding.uid, "annotations": binding.annotations},
            "target": {"kind": "Node", "name": binding.node},
        }
        reply = await self._hub.gate.send(request(Verb.CREATE, PODS, binding.pod, body, "binding"))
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
