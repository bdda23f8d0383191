"""Defines a route, and the replies and errors that all routes share."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

MEBIBYTE = 1 << 20

BODY = web.RequestKey("body", bytes)
"""A POST's body, which the server has read within the route's limits before it calls the handler."""
MAY_READ = web.RequestKey("may_read", bool)
"""For a POST that needs no right: whether its caller could use the read API on this listener."""
ONLY_NODE = web.RequestKey[str | None]("only_node")
"""The one node that the caller may report for, if its credential is tied to a node."""


class Right(Enum):
    """What a caller must be allowed in order to use a route."""

    NONE = "none"
    READ = "read"
    PUSH = "push"
    WRITE = "write"
    """It covers the extenders, and every other call that can bind, evict or change something."""


@dataclass(frozen=True)
class Route:
    """One method and path, with what the server enforces for it and what the OpenAPI document says of it."""

    method: str
    path: str
    handler: Handler
    """It may raise `HttpError`, or `BadInput`, which becomes a 400."""
    right: Right
    summary: str
    reply: Any = dict[str, Any]
    """The type that is encoded as JSON, or a media type."""
    parameters: tuple[str, ...] = ()
    status: int = 200
    max_body_bytes: int = MEBIBYTE


def json_reply(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


def error_reply(status: int, message: str, retry_after_seconds: int = 0) -> web.Response:
    reply = json_reply({"error": message}, status)
    if retry_after_seconds:
        reply.headers["Retry-After"] = str(retry_after_seconds)
    return reply


class HttpError(Exception):
    """Ends a request with that status. The message is for the caller, and holds no secret."""

    def __init__(self, status: int, message: str, retry_after_seconds: int = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after_seconds = status, retry_after_seconds
