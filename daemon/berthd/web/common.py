"""What route modules share."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import msgspec
from aiohttp import web

from berthd.actors.hub import Hub

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

MEBIBYTE = 1 << 20


class Right(Enum):
    """What a caller must be allowed in order to use a route."""

    NONE = "none"
    READ = "read"
    PUSH = "push"
    WRITE = "write"
    """The extenders, and every other call that can bind, evict or change something."""


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Handler
    """May raise `BadInput`, which becomes a 400."""
    right: Right
    max_body_bytes: int = MEBIBYTE


RouteMaker = Callable[[Hub], list[Route]]


def json_reply(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


def error_reply(status: int, message: str) -> web.Response:
    return json_reply({"error": message}, status)
