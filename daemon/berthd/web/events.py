"""Serves the event history and its live stream, in YuniKorn's shapes."""

import re
from collections import Counter
from contextlib import suppress

import anyio
import msgspec
from aiohttp import web

from berthd.actors.hub import Hub
from berthd.model.formats.errors import quoted
from berthd.web.common import Right, Route, json_reply

_MAX_BATCH = 10_000
_MAX_STREAMS, _MAX_STREAMS_PER_HOST = 100, 15
_MAX_RECORDS_BEHIND = 1000
_STUCK_WRITE_SECONDS = 5.0
_HANG_UP_CHECK_SECONDS = 1.0
_NUMBER = re.compile(r"[0-9]{1,20}")
_SWITCHED_OFF = "Event tracking is disabled"


def _error(status: int, message: str) -> web.Response:
    return json_reply({"status_code": status, "message": message, "description": message}, status)


def _unreadable(request: web.Request, *names: str) -> web.Response | None:
    for name in names:
        if (text := request.query.get(name)) and not _NUMBER.fullmatch(text):
            return _error(400, f"{name}: {quoted(text)} is not a whole number from 0")
    return None


class _EventRoutes:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._streams: Counter[str | None] = Counter()

    async def batch(self, request: web.Request) -> web.Response:
        if not self._hub.policy.events.tracking:
            return _error(500, _SWITCHED_OFF)
        if (error := _unreadable(request, "start", "count")) is not None:
            return error
        start, count = int(request.query.get("start") or 0), int(request.query.get("count") or _MAX_BATCH)
        if not count:
            return _error(400, "count: 0 is not a valid value")
        ring = self._hub.histories.records
        records = ring.read(start, min(count, _MAX_BATCH)) if start >= ring.lowest_id else []
        return json_reply(
            {
                "InstanceUUID": ring.instance,
                "LowestID": ring.lowest_id,
                "HighestID": max(0, ring.next_id - 1),
                "EventRecords": [msgspec.Raw(record) for record in records] or None,
            }
        )

    async def stream(self, request: web.Request) -> web.StreamResponse:
        if not self._hub.policy.events.tracking:
            return _error(500, _SWITCHED_OFF)
        if (error := _unreadable(request, "count")) is not None:
            return error
        host = request.remote
        if self._streams.total() >= _MAX_STREAMS or self._streams[host] >= _MAX_STREAMS_PER_HOST:
            return _error(503, "Too many streaming connections")
        self._streams[host] += 1
        response = web.StreamResponse(headers={"Content-Type": "application/json; charset=UTF-8"})
        try:
            with suppress(ConnectionError, RuntimeError):  # uvloop raises the second if the reader has just gone.
                await response.prepare(request)
                if not await self._write_records(request, response) and request.transport:
                    request.transport.abort()  # ending it politely would wait for the reader that is stuck
        finally:
            self._streams -= Counter([host])
        return response

    async def _write_records(self, request: web.Request, response: web.StreamResponse) -> bool:
        """Write records until the reader hangs up or berthd stops. Returns False if the reader falls behind."""
        hub, ring = self._hub, self._hub.histories.records
        live_from = ring.next_id
        next_id = max(ring.lowest_id, live_from - int(request.query.get("count") or 0))
        lines = [msgspec.json.encode({"InstanceUUID": ring.instance})]
        while request.transport and not request.transport.is_closing() and not hub.draining:
            if lines:
                with anyio.move_on_after(_STUCK_WRITE_SECONDS) as writing:
                    await response.write(b"\n".join(lines) + b"\n")
                is_behind = ring.next_id - max(next_id, live_from) > _MAX_RECORDS_BEHIND
                if writing.cancelled_caught or is_behind:
                    return False
            with anyio.move_on_after(_HANG_UP_CHECK_SECONDS):
                await ring.wait_for(next_id)
            if next_id < ring.lowest_id:
                return False
            lines = ring.read(next_id, _MAX_BATCH)
            next_id += len(lines)
        return True


def event_routes(hub: Hub) -> list[Route]:
    routes = _EventRoutes(hub)
    as_batch, as_stream = "Event records, in YuniKorn's shape.", "The same records as they happen, one to a line."
    return [
        Route("GET", "/ws/v1/events/batch", routes.batch, Right.READ, as_batch, parameters=("start", "count")),
        Route("GET", "/ws/v1/events/stream", routes.stream, Right.READ, as_stream, parameters=("count",)),
    ]
