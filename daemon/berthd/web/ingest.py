"""Serves `POST /v1/metrics`, which takes nodes' usage and topology. A request is checked whole before any is stored."""

import asyncio
import re
import time
from collections import deque
from collections.abc import Generator, Iterable
from typing import Any

import anyio
import msgspec
from aiohttp import web
from cachetools import LRUCache
from prometheus_client import Counter
from xxhash import xxh3_128_intdigest

from berthd.actors.hub import Hub
from berthd.actors.messages import CACHE, Pushed
from berthd.decide.batch.agent_limits import orders_for
from berthd.model.batch.push import NodeOrders, PushReply
from berthd.model.batch.usage import NODE_METRICS, check_usage
from berthd.model.formats.documents import decode_text
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.manifests import Manifest, manifests_in, read_pushed
from berthd.model.formats.times import parse_time
from berthd.model.kinds import Kind
from berthd.model.topology import NODE_TOPOLOGIES, REPORT_KINDS
from berthd.web.common import BODY, MEBIBYTE, ONLY_NODE, HttpError, Right, Route, error_reply, json_reply

MAX_BODY_BYTES = 64 * MEBIBYTE
MAX_YAML_BYTES = MEBIBYTE
"""YAML is parsed about a hundred times more slowly than JSON, and in one piece."""
MAX_OBJECT_BYTES = 4 * MEBIBYTE
"""Above what etcd stores of one object. An object is read in one piece, during which nothing else runs."""
MAX_OBJECTS = 50_000
MAX_UNKNOWN_NODES = 20_000
"""A report may come before its Node does, and is kept for it."""

_SOURCE = "request body"
_KINDS = (NODE_METRICS, *REPORT_KINDS)
_OBJECTS_CHECKED_AT_ONCE = 8
_PROMPT_PUSHES_PER_SECOND = 20
_GATHER_SECONDS = 0.1
_SETTLE_SECONDS = 1.0
_MAX_WAITING_OBJECTS = 20_000
_REPEAT_SECONDS = 300.0
_OBSERVED_AT = re.compile(rb'"observedAt": ?"([-+:.0-9TZ]{20,40})"')


def _manifests(body: bytes, from_node: bool) -> list[Manifest]:
    text = decode_text(body, _SOURCE)
    if from_node or len(body) > MAX_YAML_BYTES:
        try:
            msgspec.json.decode(text, type=msgspec.Raw)
        except (msgspec.DecodeError, RecursionError) as error:
            when = "with a node's credential" if from_node else "above 1 MiB"
            raise BadInput(f"{_SOURCE}: {when} it must be one JSON document: {error}") from None
    if not text.strip():
        raise BadInput(f"{_SOURCE}: it is empty; send a NodeMetric, a topology report or a List of them")
    manifests = manifests_in(text, _SOURCE, MAX_OBJECTS)
    if large := next((manifest for manifest in manifests if len(manifest.raw) > MAX_OBJECT_BYTES), None):
        raise BadInput(f"{large.place}: one object may be {MAX_OBJECT_BYTES // MEBIBYTE} MiB at most")
    return manifests


class _Checker:
    """Checks pushed objects, and drops a NodeTopology in which only the time has changed.

    An agent sends one with every push. Taking it would cost as much as the rest of the push, and would wake every pod
    that waits for a zone.
    """

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._topologies = LRUCache[str, tuple[int, float | None, float]](MAX_OBJECTS)
        """For each node's last NodeTopology: a digest without its time, that time, and when it arrived."""

    def messages(self, manifests: list[Manifest], now: float) -> Generator[Pushed | None, None, None]:
        """Yield one item for each manifest, so that a long List can be paced."""
        for manifest in manifests:
            kind = manifest.kind
            if kind is None or kind not in _KINDS:
                taken = ", ".join(f"{known.name} ({known.group})" for known in _KINDS)
                raise BadInput(f"{manifest.place}: this {quoted(manifest.kind_name)} is not one of {taken}")
            try:
                has_changed = self._has_changed(kind, manifest.key, manifest.raw, now)
            except BadInput as error:
                raise BadInput(f"{manifest.place}: {kind.name} {manifest.key}: {error}") from None
            yield Pushed(kind.id, manifest.raw) if has_changed else None

    def _has_changed(self, kind: Kind[Any], node: str, raw: bytes, now: float) -> bool:
        state = self._hub.snapshot.state(node) if kind is NODE_TOPOLOGIES else None
        if state is None or not (timed := _OBSERVED_AT.search(raw)):
            value = read_pushed(kind, raw)
            if kind is NODE_METRICS:
                check_usage(value, now)
            return True
        parse_time(timed[1].decode())
        digest, held = xxh3_128_intdigest(raw[: timed.start()] + raw[timed.end() :]), state.reports.get(kind.id)
        last_digest, written_at, came_at = self._topologies.get(node, (0, None, 0.0))
        # Unless a report lists its pods, its time is what says which pods it includes.
        is_held = held is not None and held.listed is not None
        if held and held.written_at != written_at:  # the cache dates a report no later than its arrival
            is_held = is_held and came_at <= (held.written_at or 0) <= (written_at or 0)
        if digest == last_digest and is_held and 0 <= now - came_at < _REPEAT_SECONDS:
            return False
        self._topologies[node] = digest, read_pushed(kind, raw).written_at, now
        return True


def _collected(messages: Iterable[Pushed | None]) -> Generator[None, None, list[Pushed | None]]:
    collected = []
    for message in messages:
        collected.append(message)
        yield
    return collected


class _Intake:
    """Hands pushes to the cache.

    Each delivery costs a snapshot, which wakes every actor. So only the first pushes of each second go at once, and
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

    async def submit(self, messages: list[Pushed]) -> None:
        self._waiting += messages
        if self._is_quiet():
            with anyio.move_on_after(_SETTLE_SECONDS):
                while not self._deliver():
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

    def _deliver(self) -> bool:
        """Offer the waiting reports to the cache, and return whether it had room for all."""
        inbox = self._hub.inbox(CACHE)
        while self._waiting and inbox.offer(self._waiting[0]):
            self._waiting.popleft()
        return not self._waiting

    def _on_timer(self) -> None:
        done = self._deliver() or self._hub.draining
        self._timer = None if done else asyncio.get_running_loop().call_later(0.005, self._on_timer)


def _require_own_node(request: web.Request, nodes: Iterable[str]) -> None:
    own = request[ONLY_NODE]
    if own is not None and (other := next((node for node in nodes if node != own), None)) is not None:
        raise HttpError(403, f"this credential reports for the node {quoted(own)} only, not for {quoted(other)}")


def ingest_routes(hub: Hub) -> list[Route]:
    checker, intake = _Checker(hub), _Intake(hub)
    pushes = Counter("berthd_pushes", "Requests to /v1/metrics, by result.", ["result"], registry=hub.registry)
    accepted, refused, deferred = (pushes.labels(result) for result in ("accepted", "refused", "deferred"))

    async def push(request: web.Request) -> web.Response:
        body = request[BODY]
        if intake.is_full:
            deferred.inc()
            return error_reply(503, "reports are arriving faster than berthd can take them", retry_after_seconds=5)
        try:
            manifests = _manifests(body, from_node=request[ONLY_NODE] is not None)
            nodes = {manifest.key for manifest in manifests}
            _require_own_node(request, nodes)
            checking = checker.messages(manifests, time.time())
            is_short = len(manifests) <= _OBJECTS_CHECKED_AT_ONCE
            messages = list(checking) if is_short else await hub.pacer.run(_collected(checking))
        except BadInput:
            refused.inc()
            raise
        snapshot = hub.snapshot
        unknown = [
            node for node in nodes if node not in snapshot.table.rows and node not in snapshot.facts.unknown_nodes
        ]
        if unknown and len(snapshot.facts.unknown_nodes) + len(unknown) > MAX_UNKNOWN_NODES:
            deferred.inc()
            why = f"berthd keeps reports for at most {MAX_UNKNOWN_NODES:,} nodes that are not in the cluster"
            return error_reply(503, why, retry_after_seconds=5)
        await intake.submit([message for message in messages if message])
        accepted.inc()
        state = hub.snapshot.state(nodes.pop()) if len(nodes) == 1 else None
        orders = orders_for(state, hub.policy) if state and hub.policy.manages(state.node) else None
        if orders and hub.gate.dry_run:  # the shipped agent enforces, and a dry run changes nothing
            orders = NodeOrders(orders.report_interval_seconds, orders.window_seconds)
        return json_reply(PushReply(len(messages), orders))

    summary = "Push a NodeMetric, a topology report or a List."
    return [Route("POST", "/v1/metrics", push, Right.PUSH, summary, PushReply, max_body_bytes=MAX_BODY_BYTES)]
