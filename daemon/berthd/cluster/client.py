"""Makes calls to the API server: the leader's writes on berthd's own connections, and all others through aiohttp."""

import asyncio
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from urllib.parse import quote

import aiohttp
import anyio
from aiohttp.http import HttpProcessingError
from yarl import URL

from berthd.cluster.connection import Connection, keepalive_socket, retry_after_seconds
from berthd.cluster.credentials import Credentials, Endpoint
from berthd.cluster.port import NO_REPLY, NOT_SENT, Reply, Request, Verb

_CONNECT_SECONDS = 5.0
_CALL_SECONDS = 15.0
_LIST_SECONDS = 70.0
_IDLE_SECONDS = 80.0
"""The API server closes a connection after 90 idle seconds, and a request that crosses that close is lost."""
_HANDSHAKES_AT_ONCE = 8
"""Each takes the loop for a millisecond or more, and a burst after a quiet time needs dozens."""
_READ_AHEAD_BYTES = 512 << 10
_PATIENT_RETRIES = (10, 60.0)
_GATED_RETRIES = (2, 2.0)
"""How many retries, and the longest Retry-After that is waited for. A gated write holds room while it waits."""
_GATE_CLOSED = Reply(NOT_SENT, b"this berthd may not write now")

_METHODS = {
    Verb.GET: ("GET", "application/json"),
    Verb.CREATE: ("POST", "application/json"),
    Verb.UPDATE: ("PUT", "application/json"),
    Verb.MERGE_PATCH: ("PATCH", "application/merge-patch+json"),
    Verb.STRATEGIC_PATCH: ("PATCH", "application/strategic-merge-patch+json"),
    Verb.DELETE: ("DELETE", "application/json"),
}
_is_plain = re.compile(r"[A-Za-z0-9_.:-]*").fullmatch


def target_of(request: Request) -> str:
    """Return the path and query. Names may come from an extender's caller, so each is kept to its own segment."""
    namespace, name = request.namespace, request.name
    if not _is_plain(namespace + name):
        namespace, name = quote(namespace, safe="", errors="replace"), quote(name, safe="", errors="replace")
    target = f"/apis/{request.api_version}" if "/" in request.api_version else f"/api/{request.api_version}"
    target += f"/namespaces/{namespace}/{request.plural}" if namespace else f"/{request.plural}"
    if name:
        target += f"/{name}/{request.subresource}" if request.subresource else f"/{name}"
    return f"{target}?{quote(request.query, safe='=&%+,')}" if request.query else target


def no_reply(error: Exception) -> Reply:
    return Reply(NO_REPLY, (str(error) or "the reply took too long").encode(errors="replace"))


class _GateClosed(Exception):
    pass


@dataclass
class _Attempt:
    may_send: Callable[[], bool] | None
    has_left: bool = False


async def _before_sending(session: aiohttp.ClientSession, trace: SimpleNamespace, headers: object) -> None:
    """Ask the gate once aiohttp has a connection, which may be long after the call began."""
    attempt: _Attempt = trace.trace_request_ctx
    if attempt.may_send and not attempt.may_send():
        raise _GateClosed
    attempt.has_left = True


class ApiClient:
    """Makes up to `max_calls` calls at once. Watches do not count."""

    def __init__(self, credentials: Credentials, max_calls: int) -> None:
        self._credentials = credentials
        self._calls = asyncio.Semaphore(max_calls)
        self._handshakes = asyncio.Semaphore(_HANDSHAKES_AT_ONCE)
        self._sessions: dict[URL | None, aiohttp.ClientSession] = {}
        self._idle: list[tuple[Connection, float]] = []

    async def send(self, request: Request, may_send: Callable[[], bool] | None = None) -> Reply:
        """Do as `Cluster.send`. A write is repeated only when the server has said that it did not act on it.

        This loop is not tenacity's, which adds 38 µs of CPU to a call that costs 70.
        """
        if request.name in (".", "..") or request.namespace in (".", ".."):
            return Reply(NOT_SENT, b"no object can have that name")
        verb, target = request.verb, target_of(request)
        timeout_seconds = _LIST_SECONDS if verb is Verb.GET and not request.name else _CALL_SECONDS
        retries_left, longest_wait_seconds = _GATED_RETRIES if may_send else _PATIENT_RETRIES
        while True:
            async with self._calls:
                endpoint, reply = self._credentials.endpoint, None
                if may_send and not endpoint.proxy:
                    reply = await self._write(endpoint, verb, target, request.body, may_send)
                if reply is None or reply.status in (307, 308):
                    reply = await self._call(endpoint, verb, target, request.body, timeout_seconds, may_send)
            if reply.ok or not retries_left:
                return reply
            retries_left -= 1
            if _asks_to_wait(verb, reply) and reply.retry_after_seconds <= longest_wait_seconds:
                await anyio.sleep(reply.retry_after_seconds or 0.1)
            elif reply.status != 401 or not await self._credentials.replace(endpoint):
                return reply

    async def is_serving(self) -> bool:
        """Return whether the server lets berthd read what everybody may read. One that is starting does not."""
        return (await self._call(self._credentials.endpoint, Verb.GET, "/version", b"", _CALL_SECONDS, None)).ok

    async def stream(self, request: Request, timeout_seconds: float) -> aiohttp.ClientResponse | Reply:
        """Return a response for the caller to read and release, or the reply that refused it."""
        endpoint = self._credentials.endpoint
        response = await self._request(endpoint, Verb.GET, target_of(request), b"", timeout_seconds, None)
        if isinstance(response, Reply) or response.status == 200:
            return response
        reply = await _read(response)
        if reply.status == 401:
            await self._credentials.replace(endpoint)
        return reply

    async def close(self) -> None:
        self._close_idle()
        for session in self._sessions.values():
            await session.close()

    # Through aiohttp.

    async def _call(
        self, endpoint: Endpoint, verb: Verb, target: str, body: bytes, seconds: float, gate: Callable[[], bool] | None
    ) -> Reply:
        response = await self._request(endpoint, verb, target, body, seconds, gate)
        if isinstance(response, Reply):
            return response
        reply = await _read(response)
        if response.method != _METHODS[verb][0]:  # A redirect turned the write into a GET, whose success means nothing.
            return Reply(response.history[0].status, b"the write was redirected, and not with 307 or 308")
        return reply

    async def _request(
        self, endpoint: Endpoint, verb: Verb, target: str, body: bytes, seconds: float, gate: Callable[[], bool] | None
    ) -> aiohttp.ClientResponse | Reply:
        (method, content_type), attempt, route = _METHODS[verb], _Attempt(gate), endpoint.route
        socks = endpoint.proxy if endpoint.proxy and endpoint.proxy.scheme == "socks5" else None
        if socks not in self._sessions:
            self._sessions[socks] = _new_session(socks)
        try:
            return await self._sessions[socks].request(
                method,
                URL(
                    f"{'https' if route.tls else 'http'}://{route.address}{endpoint.path_prefix}{target}", encoded=True
                ),
                data=body or None,
                headers=[*endpoint.headers, ("Content-Type", content_type)],
                ssl=route.tls or True,
                server_hostname=(route.tls and route.tls_server_name) or None,
                proxy=None if socks else endpoint.proxy,
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS),
                trace_request_ctx=attempt,
            )
        except _GateClosed:
            return Reply(NO_REPLY, _GATE_CLOSED.body) if attempt.has_left else _GATE_CLOSED
        except Exception as error:  # The errors of aiohttp and of the SOCKS client have no other base in common.
            return no_reply(error) if attempt.has_left else _unreachable(endpoint, error)

    # On berthd's own connections.

    async def _write(
        self, endpoint: Endpoint, verb: Verb, target: str, body: bytes, may_send: Callable[[], bool]
    ) -> Reply:
        try:
            connection = self._reuse(endpoint) or await self._open(endpoint)
        except OSError as error:
            return _unreachable(endpoint, error)
        method, content_type = _METHODS[verb]
        head = (
            f"{method} {endpoint.path_prefix}{target} HTTP/1.1\r\n"
            f"{endpoint.header_lines}Content-Type: {content_type}\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        try:
            reply = await connection.exchange(head.encode() + body, _CALL_SECONDS) if may_send() else _GATE_CLOSED
        except OSError as error:
            self._close_idle()  # They lead to the same server, and each dead one would cost another call.
            return no_reply(error)
        self._idle.append((connection, time.monotonic()))
        return reply

    async def _open(self, endpoint: Endpoint) -> Connection:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS), self._handshakes:
                return self._reuse(endpoint) or await Connection.open(endpoint.route)
        except TimeoutError:
            raise ConnectionError(f"no connection within {_CONNECT_SECONDS:.0f}s") from None

    def _reuse(self, endpoint: Endpoint) -> Connection | None:
        while self._idle:
            connection, since = self._idle.pop()
            if connection.is_open and connection.route == endpoint.route and time.monotonic() - since < _IDLE_SECONDS:
                return connection
            connection.close()
        return None

    def _close_idle(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()


def _new_session(socks_proxy: URL | None) -> aiohttp.ClientSession:
    if socks_proxy:
        from aiohttp_socks import ProxyConnector

        connector: aiohttp.TCPConnector = ProxyConnector.from_url(str(socks_proxy), rdns=True, limit=0)
    else:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, socket_factory=keepalive_socket)
    trace = aiohttp.TraceConfig()
    trace.on_request_headers_sent.append(_before_sending)
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=["Accept-Encoding"],  # Compressing a list costs both sides more than sending it.
        read_bufsize=_READ_AHEAD_BYTES,
        trace_configs=[trace],
    )


async def _read(response: aiohttp.ClientResponse) -> Reply:
    try:
        return Reply(
            response.status, await response.read(), retry_after_seconds(response.headers.get("Retry-After", ""))
        )
    except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
        return no_reply(error)


def _unreachable(endpoint: Endpoint, error: Exception) -> Reply:
    through = f" through the proxy {endpoint.proxy.host}:{endpoint.proxy.port}" if endpoint.proxy else ""
    cause = getattr(error, "os_error", error)
    if isinstance(error, aiohttp.ClientResponseError):  # Its text has the proxy's URL, with any password.
        cause = f"{error.status} {error.message}"
    return Reply(NOT_SENT, f"cannot reach {endpoint.route.address}{through}: {str(cause) or 'timed out'}".encode())


def _asks_to_wait(verb: Verb, reply: Reply) -> bool:
    if reply.status == 429:
        return not reply.refused_by_budget
    return verb is Verb.GET and reply.status >= 500 and reply.retry_after_seconds > 0
