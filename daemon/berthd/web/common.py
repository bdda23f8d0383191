"""What route modules share."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, cast

import msgspec
from aiohttp import web

from berthd.actors.hub import Hub
from berthd.model.formats.errors import quoted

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
    """May raise `BadInput`, which becomes a 400, or `HttpError`."""
    right: Right
    max_body_bytes: int = MEBIBYTE


RouteMaker = Callable[[Hub], list[Route]]


def json_reply(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


def error_reply(status: int, message: str) -> web.Response:
    return json_reply({"error": message}, status)


class HttpError(Exception):
    """Ends a request with that status. The message is for the caller, and holds no secret."""

    def __init__(self, status: int, message: str, retry_after_seconds: int = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after_seconds = status, retry_after_seconds


class GuardedRequest(web.Request):
    """What handlers are given: its caller has the route's right, and its body is read and within the limits."""

    ATTRS = web.Request.ATTRS | {"body", "path_values", "only_node"}
    body = b""
    path_values: Mapping[str, str] = {}
    only_node: str | None = None

    async def read(self) -> bytes:
        return self.body

    @property
    def match_info(self) -> Any:
        return self.path_values


def require_nodes(request: web.Request, nodes: Iterable[str]) -> None:
    """Refuse a push about any node that the caller's credential may not report for."""
    own = cast(GuardedRequest, request).only_node
    if own is not None and (other := next((node for node in nodes if node != own), None)) is not None:
        raise HttpError(403, f"this credential reports for the node {quoted(own)} only, not for {quoted(other)}")
