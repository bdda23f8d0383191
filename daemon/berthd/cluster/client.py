"""Calls to the API server, over a bounded pool of kept-alive connections."""

import asyncio
import re
import time
from collections.abc import Callable
from urllib.parse import quote

import anyio

from berthd.cluster.connection import Connection
from berthd.cluster.credentials import Credentials, Endpoint
from berthd.cluster.port import NO_REPLY, NOT_SENT, Reply, Request, Verb

_ATTEMPTS = 3
_LONGEST_WAIT_SECONDS = 2.0
"""A 429 that asks for more patience than this goes back to the caller."""
_CALL_SECONDS = 15.0
_LIST_SECONDS = 70.0
_IDLE_SECONDS = 80.0
"""The API server closes a connection after 90 idle seconds, and a request that crosses that close is lost."""

_JSON = "Content-Type: application/json\r\n"
_METHODS = {
    Verb.GET: ("GET", ""),
    Verb.CREATE: ("POST", _JSON),
    Verb.UPDATE: ("PUT", _JSON),
    Verb.MERGE_PATCH: ("PATCH", "Content-Type: application/merge-patch+json\r\n"),
    Verb.STRATEGIC_PATCH: ("PATCH", "Content-Type: application/strategic-merge-patch+json\r\n"),
    Verb.DELETE: ("DELETE", _JSON),
}
_is_plain = re.compile(r"[A-Za-z0-9_.:-]*").fullmatch


def always() -> bool:
    return True


def target_of(request: Request) -> str:
    """The path and query. Names may come from an extender's caller, so none can reach beyond its own segment."""
    namespace, name = request.namespace, request.name
    if not _is_plain(namespace + name):
        namespace, name = quote(namespace, safe="", errors="replace"), quote(name, safe="", errors="replace")
    target = f"/apis/{request.api_version}" if "/" in request.api_version else f"/api/{request.api_version}"
    target += f"/namespaces/{namespace}/{request.plural}" if namespace else f"/{request.plural}"
    if name:
        target += f"/{name}/{request.subresource}" if request.subresource else f"/{name}"
    return f"{target}?{quote(request.query, safe='=&%+,')}" if request.query else target


def _head(endpoint: Endpoint, verb: Verb, target: str, body_bytes: int) -> bytes:
    method, content_type = _METHODS[verb]
    return (
        f"{method} {endpoint.path_prefix}{target} HTTP/1.1\r\n"
        f"{endpoint.headers}{content_type}Content-Length: {body_bytes}\r\n\r\n"
    ).encode()


class ApiClient:
    def __init__(self, credentials: Credentials, most_connections: int) -> None:
        self._credentials = credentials
        self._most_connections = most_connections
        self._turns = asyncio.Semaphore(most_connections)
        self._idle: list[tuple[Connection, float]] = []

    async def send(self, request: Request, may_send: Callable[[], bool] = always) -> Reply:
        """As `Cluster.send`. A write is repeated only when the server has said that it did not act on it."""
        if request.name in (".", "..") or request.namespace in (".", ".."):
            return Reply(NOT_SENT, b"no object can have that name")
        verb, target, attempts_left = request.verb, target_of(request), _ATTEMPTS
        timeout_seconds = _LIST_SECONDS if verb is Verb.GET and not request.name else _CALL_SECONDS
        while True:
            endpoint = self._credentials.endpoint
            reply = await self._attempt(verb, target, request.body, timeout_seconds, may_send)
            attempts_left -= 1
            if reply.ok or not attempts_left or not await self._prepare_retry(reply, endpoint):
                return reply

    async def is_serving(self) -> bool:
        """Whether the server lets berthd read what everybody may read. One that is starting does not."""
        return (await self._attempt(Verb.GET, "/version", b"", _CALL_SECONDS, always)).ok

    async def stream(self, request: Request, timeout_seconds: float) -> Connection | Reply:
        """A connection for the caller to read and then `give_back`; or the reply that refused it."""
        endpoint = self._credentials.endpoint
        if isinstance(connection := await self._connect(endpoint), Reply):
            return connection
        try:
            connection.write(_head(endpoint, Verb.GET, target_of(request), 0), timeout_seconds, streaming=True)
            if await connection.read_status() == 200:
                return connection
            reply = Reply(connection.status, await connection.read_all(), connection.retry_after_seconds)
        except OSError as error:
            reply = Reply(NO_REPLY, str(error).encode())
        except BaseException:
            connection.close()
            raise
        self.give_back(connection)
        if reply.status == 401:
            await self._credentials.replace(endpoint)
        return reply

    def give_back(self, connection: Connection) -> None:
        if connection.is_ready and len(self._idle) < self._most_connections:
            self._idle.append((connection, time.monotonic()))
        else:
            connection.close()

    def close_idle(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()

    async def _prepare_retry(self, reply: Reply, endpoint: Endpoint) -> bool:
        if reply.status == 401:
            return await self._credentials.replace(endpoint)
        if reply.status != 429 or reply.refused_by_budget or reply.retry_after_seconds > _LONGEST_WAIT_SECONDS:
            return False
        await anyio.sleep(reply.retry_after_seconds or 0.1)
        return True

    async def _attempt(
        self, verb: Verb, target: str, body: bytes, timeout_seconds: float, may_send: Callable[[], bool]
    ) -> Reply:
        async with self._turns:
            endpoint = self._credentials.endpoint
            if isinstance(connection := await self._connect(endpoint), Reply):
                return connection
            try:
                message = _head(endpoint, verb, target, len(body)) + body
                if not may_send():
                    return Reply(NOT_SENT, b"this berthd may not write now")
                connection.write(message, timeout_seconds)
                answer = await connection.read_all()
                return Reply(connection.status, answer, connection.retry_after_seconds)
            except OSError as error:
                self.close_idle()  # They lead to the same server, and each dead one would cost another call.
                return Reply(NO_REPLY, str(error).encode())
            finally:
                self.give_back(connection)

    async def _connect(self, endpoint: Endpoint) -> Connection | Reply:
        while self._idle:
            connection, since = self._idle.pop()
            if connection.is_ready and connection.route == endpoint.route and time.monotonic() - since < _IDLE_SECONDS:
                return connection
            connection.close()
        try:
            return await Connection.open(endpoint.route)
        except OSError as error:
            return Reply(NOT_SENT, f"cannot reach {endpoint.route.address}: {error}".encode())
