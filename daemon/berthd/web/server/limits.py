"""Bounds what callers may take of the daemon's memory and time: requests under way, rates, bodies and replies."""

import asyncio
import io
import time
import zlib
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError
from cachetools import LRUCache

from berthd.actors.pacing import Pacer
from berthd.model.formats.errors import quoted
from berthd.web.common import BODY, MEBIBYTE, ONLY_NODE, HttpError, Right, Route

MAX_INFLATED_BYTES = 64 * MEBIBYTE
"""The limit of a compressed body on any route: a few bytes on the wire must not cost gibibytes."""
MAX_NODE_BODY_BYTES = MEBIBYTE
"""The limit for a credential that is tied to a node. Every node has one, so it must not buy seconds of CPU."""
GRACE_SECONDS = 30.0
"""A body or a large reply has this long in all, plus what its length takes at the slowest rate."""

_SLOWEST_BYTES_PER_SECOND = 256 * 1024
_PIECE_BYTES = 256 * 1024
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_MAX_RATE_KEYS = 50_000
_ROUND_SECONDS = 0.003
_GIVE_WAY_SECONDS = 0.001
_MAX_ROUND_CALLS = 16
_MAX_ROUND_BYTES = 256 * 1024
"""A round is sized by what the last one cost, which says nothing about larger bodies."""


@dataclass
class RequestBudget:
    """Counts the requests and bytes under way. Each right has its own, so a flood of one kind spares the others."""

    max_requests: int
    max_bytes: int
    requests: int = 0
    held_bytes: int = 0

    def hold(self, size_bytes: int) -> None:
        if self.held_bytes + size_bytes > self.max_bytes:
            raise HttpError(503, "too many large bodies are under way", retry_after_seconds=1)
        self.held_bytes += size_bytes


class RateLimiter:
    """Keeps a token bucket for each key, as the time at which it will be full again."""

    def __init__(self, per_second: float, burst: int) -> None:
        self._step_seconds, self._burst_seconds = 1 / per_second, (burst + 1e-3) / per_second  # Past rounding.
        self._full_at = LRUCache[str, float](_MAX_RATE_KEYS)

    def allow(self, key: str) -> bool:
        now = time.monotonic()
        full_at = max(now, self._full_at.get(key, now)) + self._step_seconds
        if full_at - now > self._burst_seconds:
            return False
        self._full_at[key] = full_at
        return True


class TurnTaker:
    """Lets callers through a few milliseconds' worth at a time, and then rests for as long as they took.

    The loop runs everything that is ready before it polls again. Without this, each step of a bind or of a Lease
    renewal would wait behind every push that had arrived.
    """

    def __init__(self, pacer: Pacer) -> None:
        self._pacer, self._round_ended_at = pacer, 0.0
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[tuple[asyncio.Future[None], int]] = deque()
        self._is_running = False
        self._calls_per_round = 1
        self._started_at = 0.0

    def turn(self, body_bytes: int) -> asyncio.Future[None]:
        """Return a future for the caller's turn, which lasts until the caller next waits."""
        self._waiting.append((future := self._loop.create_future(), body_bytes))
        if not self._is_running:
            self._is_running = True
            self._loop.call_soon(self._round)
        return future

    def _round(self) -> None:
        self._is_running = bool(self._waiting)
        if not self._is_running:
            return
        if self._pacer.should_give_way(self._round_ended_at):
            self._loop.call_later(_GIVE_WAY_SECONDS, self._round)
            return
        # Callbacks run in order, so the callers' steps come exactly between this one and the rest.
        self._loop.call_soon(self._start_clock)
        calls = round_bytes = 0
        while self._waiting and calls < self._calls_per_round and round_bytes < _MAX_ROUND_BYTES:
            future, body_bytes = self._waiting.popleft()
            calls, round_bytes = calls + 1, round_bytes + body_bytes
            if not future.done():
                future.set_result(None)
        self._loop.call_soon(self._rest, calls)

    def _start_clock(self) -> None:
        self._started_at = time.thread_time()

    def _rest(self, calls: int) -> None:
        spent_seconds = max(time.thread_time() - self._started_at, 1e-6)
        self._calls_per_round = max(1, min(_MAX_ROUND_CALLS, int(calls * _ROUND_SECONDS / spent_seconds)))
        self._round_ended_at = time.perf_counter()
        self._loop.call_later(spent_seconds, self._round)


class RequestLimits:
    """Runs handlers within the limits, which all listeners share."""

    def __init__(self, pacer: Pacer) -> None:
        self.budgets = {
            Right.NONE: RequestBudget(1024, 64 * MEBIBYTE),
            Right.READ: RequestBudget(256, 256 * MEBIBYTE),
            Right.PUSH: RequestBudget(8192, 256 * MEBIBYTE),
            Right.WRITE: RequestBudget(4096, 3072 * MEBIBYTE),
        }
        self._probe_budget = RequestBudget(1024, 64 * MEBIBYTE)
        """Apart from the webhook's, or anybody could make a liveness probe fail."""
        self._turns = {Right.PUSH: TurnTaker(pacer), Right.NONE: TurnTaker(pacer)}
        """For the bodies that every node, or anybody at all, may send."""
        self._push_rate = RateLimiter(per_second=10, burst=100)

    async def serve(self, request: web.Request, route: Route) -> web.StreamResponse:
        has_body = route.method == "POST"
        budget = self._probe_budget if route.right is Right.NONE and not has_body else self.budgets[route.right]
        if budget.requests >= budget.max_requests:
            raise HttpError(503, "too many requests are under way", retry_after_seconds=1)
        node = request[ONLY_NODE] if route.right is Right.PUSH else None
        if node is not None and not self._push_rate.allow(node):
            raise HttpError(429, "this node is reporting too often", retry_after_seconds=1)
        budget.requests += 1
        body = b""
        try:
            if has_body:
                limit_bytes = route.max_body_bytes if node is None else MAX_NODE_BODY_BYTES
                request[BODY] = body = await _read_body(request, limit_bytes, budget)
                if turns := self._turns.get(route.right):
                    await turns.turn(len(body))
            reply = await route.handler(request)
            if type(reply) is web.Response and type(reply.body) is bytes and len(reply.body) > _PIECE_BYTES:
                await _send_large(request, reply, budget)
            return reply
        finally:
            request[BODY] = b""  # An idle connection keeps its last request.
            budget.requests -= 1
            budget.held_bytes -= len(body)


def _too_large(limit_bytes: int) -> HttpError:
    return HttpError(413, f"the body is larger than {limit_bytes / MEBIBYTE:g} MiB")


async def _read_body(request: web.Request, limit_bytes: int, budget: RequestBudget) -> bytes:
    """Return the body, whose length the budget then holds.

    `request.read()` is not used, since it needs twice the memory (514 MiB for a body of 256), and the budget could not
    count the bytes as they arrive.
    """
    content, declared_bytes = request.content, request.content_length
    if declared_bytes and declared_bytes > limit_bytes:
        raise _too_large(limit_bytes)
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    if encoding == "identity" and content.is_eof() and content.total_bytes == declared_bytes:
        budget.hold(declared_bytes)
        return content.read_nowait()
    pieces: AsyncIterator[bytes] = content.iter_any()
    if encoding in ("gzip", "deflate"):
        pieces, limit_bytes = _inflated(pieces), min(limit_bytes, MAX_INFLATED_BYTES)
    elif encoding != "identity":
        raise HttpError(415, f"Content-Encoding: {quoted(encoding)} is not gzip or deflate")
    body = io.BytesIO()  # Unlike a bytearray, it becomes bytes without a copy.
    is_whole = False
    try:
        if request.headers.get("Expect", "").lower() == "100-continue" and request.version == HttpVersion11:
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        async with asyncio.timeout(GRACE_SECONDS + (declared_bytes or limit_bytes) / _SLOWEST_BYTES_PER_SECOND):
            async for piece in pieces:
                if body.tell() + len(piece) > limit_bytes:
                    raise _too_large(limit_bytes)
                budget.hold(len(piece))
                body.write(piece)
        is_whole = True
        return body.getvalue()
    except TimeoutError:
        raise HttpError(408, "the body is arriving too slowly") from None
    except (OSError, RuntimeError, web.RequestPayloadError, HttpProcessingError):
        raise HttpError(400, "the body is cut short or badly framed") from None
    finally:
        if not is_whole:
            budget.held_bytes -= body.tell()
        body.close()


async def _inflated(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Decompress a body a piece at a time, letting other work run in between.

    aiohttp's own decompression is switched off, since it also inflates a body that has been refused: 300 KB sent with
    no credential held the event loop for 0.6 s.
    """
    inflater, arrived_bytes = zlib.decompressobj(_GZIP_OR_ZLIB), 0
    try:
        async for piece in pieces:
            if (arrived_bytes := arrived_bytes + len(piece)) > MAX_INFLATED_BYTES:
                raise _too_large(MAX_INFLATED_BYTES)
            while piece:
                if inflater.eof:  # gzip files may be joined.
                    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
                yield inflater.decompress(piece, _PIECE_BYTES)
                piece = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                await asyncio.sleep(0)
        yield inflater.flush()
    except zlib.error as error:
        raise HttpError(400, f"the body cannot be decompressed: {error}") from None
    if not inflater.eof:
        raise HttpError(400, "the compressed body is cut short")


async def _send_large(request: web.Request, reply: web.Response, budget: RequestBudget) -> None:
    """Send a reply now, so that it counts against the budget until it is read, and a slow reader is cut off."""
    size_bytes = reply.content_length or 0
    budget.hold(held_bytes := min(size_bytes, budget.max_bytes))
    try:
        async with asyncio.timeout(GRACE_SECONDS + size_bytes / _SLOWEST_BYTES_PER_SECOND):
            await reply.prepare(request)
            await reply.write_eof()
    except (OSError, RuntimeError):  # A timeout is an OSError. uvloop raises the other if the reader has just gone.
        if request.transport:
            request.transport.abort()
    finally:
        budget.held_bytes -= held_bytes
        reply.body = None  # An idle connection keeps its last reply.
