"""One kept-alive HTTP/1.1 connection, parsed by httptools.

A general client queues a request and writes it later, and may repeat it unasked. Here `write` hands the bytes to the
kernel before it returns. That is what lets a deposed leader be sure to send nothing, and lets a caller tell a request
that never left from one whose reply was lost.
"""

import asyncio
import socket
import ssl
from typing import cast

import anyio
import httptools
from msgspec import Struct

_CONNECT_SECONDS = 5.0
_READ_AHEAD_BYTES = 1 << 20
_LARGEST_BODY_BYTES = 1 << 30
# A peer that vanishes without a word is noticed after 10 + 3 * 3 seconds.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 3}


class HostAndPort(Struct, frozen=True):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class ServerRoute(Struct, frozen=True):
    """How a server is reached."""

    address: HostAndPort
    tls: ssl.SSLContext | None
    tls_server_name: str
    proxy: HostAndPort | None = None
    proxy_authorization: str = ""


class Connection(asyncio.Protocol):
    """Carries one exchange at a time. Every failure is an `OSError`, after which the connection is of no more use."""

    _transport: asyncio.Transport

    def __init__(self, route: ServerRoute) -> None:
        self.route = route
        self.status = 0
        self.retry_after_seconds = 0.0
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._chunks: list[bytes] = []
        self._buffered_bytes = 0
        self._complete = True
        self._paused = False
        self._streaming = False
        self._failure: str | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._deadline: asyncio.TimerHandle | None = None

    @classmethod
    async def open(cls, route: ServerRoute) -> "Connection":
        connection = cls(route)
        first_hop = route.proxy or route.address
        try:
            with anyio.fail_after(_CONNECT_SECONDS):
                await connection._loop.create_connection(lambda: connection, first_hop.host, first_hop.port)
                try:
                    await connection._prepare()
                except BaseException:
                    connection.close()
                    raise
        except TimeoutError:
            raise ConnectionError(f"no connection within {_CONNECT_SECONDS:.0f}s") from None
        return connection

    async def _prepare(self) -> None:
        route = self.route
        self._transport.set_write_buffer_limits(high=0)  # uvloop would otherwise hold small writes until it is idle.
        raw = self._transport.get_extra_info("socket")
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            if hasattr(socket, option):
                raw.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        if route.proxy is not None:
            authorization = route.proxy_authorization and f"Proxy-Authorization: {route.proxy_authorization}\r\n"
            tunnel = f"CONNECT {route.address} HTTP/1.1\r\nHost: {route.address}\r\n{authorization}\r\n"
            self.write(tunnel.encode(), _CONNECT_SECONDS, streaming=True)
            if await self.read_status() != 200:
                raise ConnectionError(f"the proxy answered {self.status}")
            self._parser = httptools.HttpResponseParser(self)
            self._finish()
        if route.tls is not None:
            secure = await self._loop.start_tls(self._transport, self, route.tls, server_hostname=route.tls_server_name)
            self._transport = cast(asyncio.Transport, secure)

    @property
    def is_ready(self) -> bool:
        """Whether another request may be written."""
        return self._complete and not self._chunks and self._failure is None and not self._transport.is_closing()

    def write(self, request: bytes, timeout_seconds: float, *, streaming: bool = False) -> None:
        """Send a request, whose whole reply is due in time. A stream is read with `read_some`, else `read_all`."""
        self.status, self.retry_after_seconds, self._complete, self._streaming = 0, 0.0, False, streaming
        if self._transport.is_closing():
            self.close("the connection was closed")
            return
        self._transport.write(request)
        self._deadline = self._loop.call_later(timeout_seconds, self.close, "the reply took too long")

    async def read_status(self) -> int:
        while not self.status:
            await self._news()
        return self.status

    async def read_all(self) -> bytes:
        self._streaming = False
        self._resume()
        while not self._complete:
            await self._news()
        return self._take()

    async def read_some(self) -> bytes:
        """All of the body that has arrived and not been read; empty at its end."""
        while not self._chunks and not self._complete:
            await self._news()
        self._resume()
        return self._take()

    def close(self, why: str = "the connection was closed") -> None:
        if self._failure is None:
            self._failure = why
            self._transport.abort()
        self._stop_deadline()
        self._wake()

    async def _news(self) -> None:
        if self._failure is not None:
            raise ConnectionError(self._failure)
        self._waiter = self._loop.create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _take(self) -> bytes:
        body = b"".join(self._chunks)
        self._chunks.clear()
        self._buffered_bytes = 0
        return body

    def _resume(self) -> None:
        if self._paused and self._failure is None and not self._transport.is_closing():
            self._paused = False
            self._transport.resume_reading()

    def _stop_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def _finish(self) -> None:
        self._complete = True
        self._stop_deadline()

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(f"the connection was lost: {exc}" if exc else "the server closed the connection")

    def data_received(self, data: bytes) -> None:
        if self._complete:
            self.close("the server spoke unasked")
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.close(f"the reply is not HTTP: {error}")
        if self._buffered_bytes > _LARGEST_BODY_BYTES:
            self.close(f"the reply is larger than {_LARGEST_BODY_BYTES >> 20} MiB")
        if self._streaming and self._buffered_bytes > _READ_AHEAD_BYTES and not self._paused and self._failure is None:
            self._paused = True
            self._transport.pause_reading()
        if self._complete or self._streaming:
            self._wake()

    # Called by the parser.

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(name) == 11 and name.lower() == b"retry-after" and value.strip().isdigit():
            self.retry_after_seconds = min(float(value), 3600.0)

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # Anything lower is followed by the real reply.
            self.status = status

    def on_body(self, body: bytes) -> None:
        self._chunks.append(body)
        self._buffered_bytes += len(body)

    def on_message_complete(self) -> None:
        if self.status:
            self._finish()
            if not self._parser.should_keep_alive():
                self.close()
