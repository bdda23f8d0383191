"""Sends the writer's calls through the gate, and remembers what is failing so that the status can name it."""

import logging
import time
from collections import Counter as Tally
from dataclasses import dataclass
from itertools import count

from berthd.actors.messages import first_few
from berthd.cluster.gate import Gate
from berthd.cluster.port import NO_REPLY, NOT_SENT, Reply, Request, Verb, request
from berthd.model.formats.errors import BadInput, printable
from berthd.model.pod import PODS, Pod

log = logging.getLogger(__name__)

_SLOW_SECONDS = 3.0
_FORGET_SECONDS = 90.0
"""Longer than the back-off between two attempts, so that a lasting fault stays in the status."""


def is_unknown(reply: Reply) -> bool:
    """Return whether the call may or may not have taken effect. Webhooks and budgets are asked before it does."""
    is_refusal = b"failed calling webhook" in reply.body or b"more than one PodDisruptionBudget" in reply.body
    return reply.status == NO_REPLY or (reply.status >= 500 and not is_refusal)


def is_denial(reply: Reply) -> bool:
    """Return whether the API server refused the call for what it asks, as an admission policy or webhook does."""
    return reply.status >= 400 and reply.status not in (401, 404, 409, 429) and not is_unknown(reply)


def nomination(pod_key: str, uid: str, node: str | None) -> Request:
    """Return the call that sets a pod's `nominatedNodeName`, or with None clears it."""
    patch = {"metadata": {"uid": uid}, "status": {"nominatedNodeName": node}}
    return request(Verb.MERGE_PATCH, PODS, pod_key, patch, "status")


@dataclass(slots=True)
class _Fault:
    request: Request
    reply: Reply
    at: float
    times: int


class Calls:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._numbers = count()
        self._under_way: dict[int, tuple[str, str, float]] = {}
        """Each call's topic, namespace and start."""
        self._faults: dict[tuple[str, str], _Fault] = {}
        """The last one, by topic and namespace."""

    async def send(self, topic: str, term: int, call: Request) -> Reply:
        """Make one call, unless the term in which it was decided has ended."""
        if term != self._gate.term:
            return Reply(NOT_SENT, b"granted under a Lease that has since been lost")
        self._under_way[number := next(self._numbers)] = topic, call.namespace, time.monotonic()
        try:
            reply = await self._gate.send(call)
        finally:
            del self._under_way[number]
        if self._faults or not reply.ok:
            self._record(topic, call, reply)
        return reply

    async def get_pod(self, key: str) -> tuple[Reply, Pod | None]:
        """Read a pod from the API server, to learn what a write has done."""
        reply = await self._gate.send(request(Verb.GET, PODS, key))
        try:
            return reply, PODS.read(reply.body) if reply.ok else None
        except BadInput:
            return reply, None

    def forget(self, topic: str, pod_key: str) -> None:
        """Forget a call about this pod that seemed to fail, and has turned out not to matter."""
        namespace, _, name = pod_key.partition("/")
        if (fault := self._faults.get((topic, namespace))) and fault.request.name == name:
            del self._faults[topic, namespace]

    def problems(self) -> tuple[str, ...]:
        if not (self._faults or self._under_way):
            return ()
        now = time.monotonic()
        self._faults = {key: fault for key, fault in self._faults.items() if now - fault.at < _FORGET_SECONDS}
        slow = Tally((topic, where) for topic, where, at in self._under_way.values() if now - at > _SLOW_SECONDS)
        problems = [
            f"writing {topic}{_in(namespace)} is slow: {calls} calls have had no reply for over {_SLOW_SECONDS:.0f}s"
            for (topic, namespace), calls in sorted(slow.items())
        ]
        problems += [_describe(topic, fault) for (topic, _), fault in self._faults.items()]
        return first_few(problems, "writes")

    def _record(self, topic: str, call: Request, reply: Reply) -> None:
        key = topic, call.namespace
        known = self._faults.get(key)
        if reply.ok or reply.status in (404, 409):  # those mean that the object has moved on
            # A policy may deny one object and allow the next.
            if known and (known.request.name == call.name or not is_denial(known.reply)):
                del self._faults[key]
        elif reply.status != NOT_SENT and not reply.refused_by_budget:
            fault = self._faults[key] = _Fault(call, reply, time.monotonic(), known.times + 1 if known else 1)
            if fault.times.bit_count() == 1:  # the 1st, 2nd, 4th, 8th and so on
                log.warning("%s", _describe(topic, fault))


def _in(namespace: str) -> str:
    return f" in namespace {namespace}" if namespace else ""


def _describe(topic: str, fault: _Fault) -> str:
    call = fault.request
    times = f" ({fault.times} such failures)" if fault.times > 1 else ""
    target = f"{call.plural} {call.name}".strip()
    return printable(f"writing {topic} to {target}{_in(call.namespace)} failed{times}: {fault.reply.message}")
