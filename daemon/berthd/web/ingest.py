"""`POST /v1/metrics`: nodes' usage and topology. A request is checked whole before any of it is taken."""

import asyncio
import time
from collections import deque
from collections.abc import Generator

import anyio
import msgspec
from aiohttp import web
from prometheus_client import Counter

from berthd.actors.hub import Hub
from berthd.actors.messages import CACHE, Pushed
from berthd.actors.pushed import read_pushed
from berthd.decide.batch.orders import orders_for
from berthd.model.documents import decode_text
from berthd.model.errors import BadInput, quoted
from berthd.model.manifests import Manifest, manifests_in
from berthd.model.push import PushReply
from berthd.model.topology import REPORT_KINDS
from berthd.model.usage import NODE_METRICS, check_usage
from berthd.web.common import MEBIBYTE, Right, Route, error_reply, json_reply

MAX_BODY_BYTES = 64 * MEBIBYTE
MAX_YAML_BYTES = MEBIBYTE
"""YAML is parsed about a hundred times more slowly than JSON, and in one piece."""
MAX_UNKNOWN_NODES = 20_000
"""A report may come before its Node does, and is kept for it."""

_SOURCE = "request body"
_KINDS = (NODE_METRICS, *REPORT_KINDS)
_OBJECTS_CHECKED_AT_ONCE = 8
_PROMPT_PUSHES_PER_SECOND = 20
_GATHER_SECONDS = 0.1
_SETTLE_SECONDS = 1.0
_MAX_WAITING_OBJECTS = 20_000


def _manifests(body: bytes) -> list[Manifest]:
    text = decode_text(body, _SOURCE)
    if len(body) > MAX_YAML_BYTES:
        try:
            msgspec.json.decode(text, type=msgspec.Raw)
        except (msgspec.DecodeError, RecursionError) as error:
            raise BadInput(f"{_SOURCE}: above 1 MiB it must be one JSON document: {error}") from None
    if not text.strip():
        raise BadInput(f"{_SOURCE}: it is empty; send a NodeMetric, a topology report or a List of them")
    return manifests_in(text, _SOURCE)


def _checked(manifest: Manifest, now: float) -> Pushed:
    if manifest.kind is None or manifest.kind not in _KINDS:
        taken = ", ".join(f"{kind.name} ({kind.group})" for kind in _KINDS)
        raise BadInput(f"{manifest.place}: this {quoted(manifest.kind_name)} is not one of {taken}")
    try:
        value = read_pushed(manifest.kind, manifest.raw)
        if manifest.kind is NODE_METRICS:
            check_usage(value, now)
    except BadInput as error:
        raise BadInput(f"{manifest.place}: {manifest.kind_name} {manifest.key}: {error}") from None
    return Pushed(manifest.kind.id, manifest.raw)


def _checked_in_steps(manifests: list[Manifest], now: float) -> Generator[None, None, list[Pushed]]:
    messages = []
    for manifest in manifests:
        messages.append(_checked(manifest, now))
        yield
    return messages


class _Intake:
    """Hands pushes to the cache.

    Every hand-over costs a snapshot, which wakes every actor. So only the first pushes of each second go at once, and
    are answered when a snapshot shows them. The others are answered at once, and go together a moment later.
    """

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._waiting: deque[Pushed] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._second = self._pushes_this_second = self._pushes_last_second = 0

    @property
    def is_full(self) -> bool:
        return len(self._waiting) >= _MAX_WAITING_OBJECTS

    async def take(self, messages: list[Pushed]) -> None:
        self._waiting += messages
        if self._is_quiet():
            with anyio.move_on_after(_SETTLE_SECONDS):
                while not self._hand_over():
                    await anyio.sleep(0.005)
                if self._hub.synced.is_set():
                    await self._hub.settle()
        if self._waiting and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._on_timer)

    def _is_quiet(self) -> bool:
        second = int(time.monotonic())
        if second != self._second:
            self._pushes_last_second = self._pushes_this_second if second == self._second + 1 else 0
            self._second, self._pushes_this_second = second, 0
        self._pushes_this_second += 1
        return max(self._pushes_this_second, self._pushes_last_second) <= _PROMPT_PUSHES_PER_SECOND

    def _hand_over(self) -> bool:
        """Whether the cache had room for everything."""
        inbox = self._hub.inbox(CACHE)
        while self._waiting and inbox.offer(self._waiting[0]):
            self._waiting.popleft()
        return not self._waiting

    def _on_timer(self) -> None:
        done = self._hand_over() or self._hub.draining
        self._timer = None if done else asyncio.get_running_loop().call_later(0.005, self._on_timer)


def _try_later(why: str) -> web.Response:
    reply = error_reply(503, why)
    reply.headers["Retry-After"] = "5"
    return reply


def ingest_routes(hub: Hub) -> list[Route]:
    intake = _Intake(hub)
    pushes = Counter("berthd_pushes", "Requests to /v1/metrics, by result.", ["result"], registry=hub.registry)
    accepted, refused, deferred = (pushes.labels(result) for result in ("accepted", "refused", "deferred"))

    async def push(request: web.Request) -> web.Response:
        body = await request.read()
        if intake.is_full:
            deferred.inc()
            return _try_later("reports are arriving faster than berthd can take them")
        try:
            manifests, now = _manifests(body), time.time()
            if len(manifests) <= _OBJECTS_CHECKED_AT_ONCE:
                messages = [_checked(manifest, now) for manifest in manifests]
            else:
                messages = await hub.pacer.run(_checked_in_steps(manifests, now))
        except BadInput:
            refused.inc()
            raise
        nodes, snapshot = {manifest.key for manifest in manifests}, hub.snapshot
        unknown = sum(node not in snapshot.table.rows and node not in snapshot.facts.ghosts for node in nodes)
        if unknown and len(snapshot.facts.ghosts) + unknown > MAX_UNKNOWN_NODES:
            deferred.inc()
            return _try_later(
                f"berthd keeps reports for at most {MAX_UNKNOWN_NODES:,} nodes that are not in the cluster"
            )
        await intake.take(messages)
        accepted.inc()
        state = hub.snapshot.state(nodes.pop()) if len(nodes) == 1 else None
        orders = orders_for(state, hub.policy) if state and hub.policy.manages(state.node) else None
        return json_reply(PushReply(len(messages), orders))

    return [Route("POST", "/v1/metrics", push, Right.PUSH, MAX_BODY_BYTES)]
