"""Binds pods. A pod's hold is given back only when its bind has certainly failed.

A bind whose outcome is unknown is repeated to the same node, a few times. Even a refusal is not final then, since an
earlier attempt may still arrive. After the last one the binder waits until the API server must have dropped them all,
and reads the pod.
"""

import logging
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from functools import partial
from itertools import count
from typing import TypeVar

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace
from prometheus_client import Counter

from berthd.actors.fair_pool import FairPool
from berthd.actors.hub import Hub
from berthd.actors.messages import ALLOCATOR, TERM, Binding, Failure, KubeEvent, Subject, WriteBatch, WriteResult
from berthd.actors.writer.calls import Calls, is_denial, is_unknown, nomination
from berthd.actors.writer.prebind import Prebind, takes_time
from berthd.cluster.port import Reply, Request, Verb, request
from berthd.model.backoff import backoff
from berthd.model.pod import PODS

log = logging.getLogger(__name__)

T = TypeVar("T")

_TOPIC, _CLAIMS = "bindings", "claims"
_MAX_RETRIES = 7
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.1, 10.0
_REQUEST_LIFETIME_SECONDS = 65.0
"""The API server abandons a request after 60 s, unless its `--request-timeout` was raised."""
_CHECK_SECONDS = 0.5


class BindResult(Enum):
    SETTLED = auto()
    """The pod is bound or gone; the watch will say which, and end the hold."""
    UNCONFIRMED = auto()
    """The work goes on in the background, and keeps the hold."""


class Binder:
    def __init__(self, hub: Hub, calls: Calls, tasks: TaskGroup, pool: FairPool) -> None:
        self._hub, self._calls, self._tasks, self._pool = hub, calls, tasks, pool
        binds = Counter("berthd_binds", "Attempts to bind a pod, by result.", ["result"], registry=hub.registry)
        self._bound, self._failed, self._unknown = map(binds.labels, ("bound", "failed", "unknown"))

    async def bind(self, batch: WriteBatch, binding: Binding) -> BindResult | Failure:
        """Make the first attempt. A failure that is found later is sent to the allocator."""
        if self._hub.gate.dry_run:
            log.info("dry run: would bind %s to %s", binding.pod, binding.node)
            return BindResult.SETTLED
        prebind = Prebind(self._hub, binding)
        if binding.prebind:
            if takes_time(binding):
                self._tasks.start_soon(self._bind_later, batch, binding, prebind)
                return BindResult.UNCONFIRMED
            send = partial(self._calls.send, _CLAIMS, batch.term)
            if why := await prebind.run(send, send):
                self._failed.inc()
                return Failure(binding.uid, why, keeps_devices=not await prebind.undo(send))
        result = await self._attempt(batch, binding)
        if result is BindResult.UNCONFIRMED:
            self._tasks.start_soon(self._confirm, batch, binding, prebind)
        elif isinstance(result, Failure):
            return replace(result, keeps_devices=not await prebind.undo(partial(self._calls.send, _CLAIMS, batch.term)))
        return result

    async def _bind_later(self, batch: WriteBatch, binding: Binding, prebind: Prebind) -> None:
        """Nominate the pod while it waits, so that autoscalers keep its node and other schedulers its room."""
        await self._send(batch, binding, "nomination", nomination(binding.pod, binding.uid, binding.node))
        why = await prebind.run(*(partial(self._send, batch, binding, topic) for topic in ("volumes", _CLAIMS)))
        result = (
            Failure(binding.uid, why) if why else await self._in_turn(binding, partial(self._attempt, batch, binding))
        )
        if isinstance(result, Failure):
            await self._give_up(batch, binding, prebind, result)
        elif result is BindResult.UNCONFIRMED:
            await self._confirm(batch, binding, prebind)

    async def _confirm(self, batch: WriteBatch, binding: Binding, prebind: Prebind) -> None:
        """Find out what became of a bind whose outcome is unknown."""
        for retry in count(1):
            pause_seconds = backoff(retry, _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
            if retry == _MAX_RETRIES + 1:
                pause_seconds = _REQUEST_LIFETIME_SECONDS
            if not await self._stays_held(batch, binding, pause_seconds):
                break
            call = self._attempt if retry <= _MAX_RETRIES else self._look_up
            result = await self._in_turn(binding, partial(call, batch, binding))
            if result is BindResult.SETTLED:
                break
            if isinstance(result, Failure) and retry > _MAX_RETRIES:
                await self._give_up(batch, binding, prebind, result)
                return
        self._calls.forget(_TOPIC, binding.pod)

    async def _stays_held(self, batch: WriteBatch, binding: Binding, seconds: float) -> bool:
        """Wait that long, unless the facts or a new term end the pod's hold first."""
        with anyio.move_on_after(seconds):
            while batch.term == self._hub.read(TERM) and binding.uid in self._hub.snapshot.holds:
                await anyio.sleep(_CHECK_SECONDS)
        return batch.term == self._hub.read(TERM) and binding.uid in self._hub.snapshot.holds

    async def _give_up(self, batch: WriteBatch, binding: Binding, prebind: Prebind, failure: Failure) -> None:
        failure = replace(failure, keeps_devices=not await prebind.undo(partial(self._send, batch, binding, _CLAIMS)))
        if takes_time(binding) and not self._hub.draining:  # the next leader holds the room by the nomination
            await self._send(batch, binding, "nomination", nomination(binding.pod, binding.uid, None))
        await self._hub.inbox(ALLOCATOR).send(WriteResult(batch.number, batch.term, (failure,)))

    async def _in_turn(self, binding: Binding, call: Callable[[], Awaitable[T]]) -> T:
        return await self._pool.run(binding.pod.partition("/")[0], call)

    async def _send(self, batch: WriteBatch, binding: Binding, topic: str, call: Request) -> Reply:
        return await self._in_turn(binding, partial(self._calls.send, topic, batch.term, call))

    async def _attempt(self, batch: WriteBatch, binding: Binding) -> BindResult | Failure:
        body = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": binding.pod.partition("/")[2], "uid": binding.uid, "annotations": binding.annotations},
            "target": {"kind": "Node", "name": binding.node},
        }
        reply = await self._calls.send(_TOPIC, batch.term, request(Verb.CREATE, PODS, binding.pod, body, "binding"))
        if reply.ok:
            return self._announce(binding)
        if is_unknown(reply):
            self._unknown.inc()
            return BindResult.UNCONFIRMED
        # A conflict is also the answer when an earlier attempt worked.
        if reply.status == 409 and isinstance(found := await self._look_up(batch, binding), BindResult):
            return found
        self._failed.inc()
        return Failure(binding.uid, reply.message, is_denial=is_denial(reply))

    async def _look_up(self, batch: WriteBatch, binding: Binding) -> BindResult | Failure:
        reply, pod = await self._calls.get_pod(binding.pod)
        if pod is None:
            return BindResult.SETTLED if reply.status == 404 else BindResult.UNCONFIRMED
        if (pod.uid, pod.node) == (binding.uid, binding.node):
            return self._announce(binding)
        return Failure(binding.uid, f"the API server carried out none of {1 + _MAX_RETRIES} requests")

    def _announce(self, binding: Binding) -> BindResult:
        self._bound.inc()
        if binding.announce:
            note = f"Successfully assigned {binding.pod} to {binding.node}"
            self._hub.send_event(KubeEvent(Subject("Pod", binding.pod, binding.uid), "Scheduled", note, "Binding"))
        return BindResult.SETTLED
