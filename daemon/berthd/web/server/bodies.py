"""Reading a request's body and writing a large reply, within limits on size, memory and time."""

import asyncio
import io
import zlib
from collections.abc import AsyncIterator

import msgspec
from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from berthd.model.formats.errors import quoted
from berthd.web.common import MEBIBYTE, GuardedRequest, HttpError
from berthd.web.server.limits import RequestBudget

MAX_INFLATED_BYTES = 64 * MEBIBYTE
"""Whatever the route takes: a few bytes on the wire must not cost gibibytes."""
MAX_NODE_BODY_BYTES = MEBIBYTE
"""For a credential that is tied to a node. Every node has one, so it must not buy seconds of the loop's time."""
PIECE_BYTES = 256 * 1024
GRACE_SECONDS = 30.0
"""A body has this long, and more for each byte that has passed."""
_SECONDS_PER_BYTE = 1 / (256 * 1024)
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


def _too_large(limit_bytes: int) -> HttpError:
    return HttpError(413, f"the body is larger than {limit_bytes / MEBIBYTE:g} MiB")


async def read_body(request: GuardedRequest, limit_bytes: int, lane: RequestBudget) -> int:
    """Sets the request's body, and gives the bytes that the lane now holds for it."""
    headers, content = request.headers, request.content
    if int(headers.get("Content-Length", 0)) > limit_bytes:
        raise _too_large(limit_bytes)
    encoding = headers.get("Content-Encoding", "identity").lower()
    if encoding == "identity" and content.is_eof() and content.total_bytes <= limit_bytes and not content.exception():
        lane.hold(size_bytes := content.total_bytes)
        request.body = content.read_nowait()
        return size_bytes
    pieces = _arriving(request)
    if encoding in ("gzip", "deflate"):
        pieces, limit_bytes = _inflated(pieces), min(limit_bytes, MAX_INFLATED_BYTES)
    elif encoding != "identity":
        raise HttpError(415, f"Content-Encoding: {quoted(encoding)} is not gzip or deflate")
    body = io.BytesIO()  # which, unlike a bytearray, becomes bytes without a copy
    try:
        async for piece in pieces:
            if body.tell() + len(piece) > limit_bytes:
                raise _too_large(limit_bytes)
            lane.hold(len(piece))
            body.write(piece)
    except BaseException:
        lane.held_bytes -= body.tell()
        body.close()
        raise
    request.body = body.getvalue()
    return len(request.body)


def require_json(body: bytes) -> None:
    """YAML costs a hundred times as much to read."""
    try:
        msgspec.json.decode(body, type=msgspec.Raw)
    except (ValueError, RecursionError) as error:
        raise HttpError(400, f"with a node's credential the body must be one JSON document: {error}") from None


async def _arriving(request: web.Request) -> AsyncIterator[bytes]:
    content, started_at = request.content, asyncio.get_running_loop().time()
    try:
        if request.headers.get("Expect", "").lower() == "100-continue" and request.version == HttpVersion11:
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        while not content.at_eof():
            if request.transport is None and not content.is_eof():
                raise ConnectionResetError
            earned_at = min(started_at + content.total_bytes * _SECONDS_PER_BYTE, asyncio.get_running_loop().time())
            async with asyncio.timeout_at(earned_at + GRACE_SECONDS):
                piece = await content.readany()
            yield piece
    except TimeoutError:
        raise HttpError(408, "the body is arriving too slowly") from None
    except (OSError, web.RequestPayloadError, HttpProcessingError):
        raise HttpError(400, "the body is cut short or badly framed") from None


async def _inflated(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    inflater, arrived_bytes = zlib.decompressobj(_GZIP_OR_ZLIB), 0
    try:
        async for piece in pieces:
            if (arrived_bytes := arrived_bytes + len(piece)) > MAX_INFLATED_BYTES:
                raise _too_large(MAX_INFLATED_BYTES)
            while piece:
                if inflater.eof:  # gzip files may be joined
                    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
                yield inflater.decompress(piece, PIECE_BYTES)
                piece = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                await asyncio.sleep(0)
        yield inflater.flush()
    except zlib.error as error:
        raise HttpError(400, f"the body cannot be decompressed: {error}") from None
    if not inflater.eof:
        raise HttpError(400, "the compressed body is cut short")


async def write_slowly(
    request: web.Request, reply: web.Response, body: bytes, lane: RequestBudget
) -> web.StreamResponse:
    """Send a large reply as fast as it is read, so that a slow reader's share is counted and ends."""
    held_bytes = min(len(body), lane.max_bytes)
    lane.hold(held_bytes)
    stream = web.StreamResponse(status=reply.status, headers=reply.headers)
    stream.content_length = len(body)
    loop = asyncio.get_running_loop()
    started_at = loop.time()
    try:
        await stream.prepare(request)
        for start in range(0, len(body), PIECE_BYTES):
            async with asyncio.timeout_at(min(started_at + start * _SECONDS_PER_BYTE, loop.time()) + GRACE_SECONDS):
                await stream.write(body[start : start + PIECE_BYTES])
    except OSError:  # a timeout is one
        if request.transport:
            request.transport.abort()
    finally:
        lane.held_bytes -= held_bytes
    return stream
