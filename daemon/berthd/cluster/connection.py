"""A kept-alive HTTP/1.1 connection for the leader's writes, parsed by httptools.

It is written by hand for two reasons. A call costs 70 µs of CPU against aiohttp's 180, and each pod needs two. And
`exchange` hands the bytes to the kernel before it first waits, so a leader that has just checked its Lease cannot send
them after losing it.
"""

import asyncio
import logging
import socket
import ssl
from typing import cast

import aiohappyeyeballs
import httptools
from msgspec import Struct

from berthd.cluster.port import Reply

NEXT_ADDRESS_SECONDS = 0.25
"""How long one of a name's addresses may stay silent before the next is tried beside it."""
# A peer that vanishes silently is noticed after 10 + 3 * 3 seconds.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 3}


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop the error that uvloop logs when a connection is cancelled just as its TLS handshake ends.

    It closes the socket, and then tries to send the handshake's last message. Nobody waits for that connection. A new
    leader lists every kind again, and so may cancel dozens of aiohttp's connections at once.
    """
    error = record.exc_info[1] if record.exc_info else None
    is_closed = isinstance(error, RuntimeError) and str(error).endswith("the handler is closed")
    return not (is_closed and record.getMessage().startswith("Fatal error on SSL protocol"))


logging.getLogger("asyncio").addFilter(_is_worth_logging)


class HostAndPort(Struct, frozen=True):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class ServerRoute(Struct, frozen=True):
    address: HostAndPort
    tls: ssl.SSLContext | None
    tls_server_name: str
    """The name that the server's certificate must have, if that is not its host."""


def keepalive_socket(address: aiohappyeyeballs.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        if hasattr(socket, option):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return made


def retry_after_seconds(header: str) -> float:
    return min(float(header), 3600.0) if header.isascii() and header.isdigit() else 0.0


class Connection(asyncio.Protocol):
    """Carries one exchange at a time. Every failure is an `OSError`, after which the connection is closed."""

    _transport: asyncio.Transport

    def __init__(self, route: ServerRoute) -> None:
        self.route = route
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._reply: asyncio.Future[Reply] | None = None
        self._status, self._headers, self._chunks = 0, dict[bytes, bytes](), list[bytes]()

    @classmethod
    async def open(cls, route: ServerRoute) -> "Connection":
        loop, host = asyncio.get_running_loop(), route.address.host
        addresses = await loop.getaddrinfo(host, route.address.port, type=socket.SOCK_STREAM)
        connected = await aiohappyeyeballs.start_connection(
            addresses, happy_eyeballs_delay=NEXT_ADDRESS_SECONDS, socket_factory=keepalive_socket
        )
        _, connection = await loop.create_connection(lambda: cls(route), sock=connected)
        plain = connection._transport
        plain.set_write_buffer_limits(high=0)  # uvloop would otherwise hold small writes until it is idle.
        if route.tls:  # It closes the connection if it fails.
            secure = await loop.start_tls(plain, connection, route.tls, server_hostname=route.tls_server_name or host)
            connection._transport = cast(asyncio.Transport, secure)
        return connection

    @property
    def is_open(self) -> bool:
        return not self._transport.is_closing()

    async def exchange(self, request: bytes, timeout_seconds: float) -> Reply:
        if not self.is_open:
            raise ConnectionError("the connection was closed")
        self._status, self._headers, self._chunks = 0, {}, []
        reply: asyncio.Future[Reply] = self._loop.create_future()
        self._reply = reply
        self._transport.write(request)
        deadline = self._loop.call_later(timeout_seconds, self.close, "the reply took too long")
        try:
            return await reply
        except BaseException:
            self.close()
            raise
        finally:
            deadline.cancel()

    def close(self, why: str = "the connection was closed") -> None:
        self._transport.abort()
        if self._reply and not self._reply.done():
            self._reply.set_exception(ConnectionError(why))

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if exc is None and self._headers.keys().isdisjoint((b"content-length", b"transfer-encoding")):
            self.on_message_complete()  # Such a body ends with the connection.
        self.close(f"the connection was lost: {exc}" if exc else "the server closed the connection")

    def data_received(self, data: bytes) -> None:
        if self._reply is None or self._reply.done():
            self.close()  # Nothing was asked.
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.close(f"the reply is not HTTP: {error}")

    # Called by the parser.

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._chunks.append(body)

    def on_message_complete(self) -> None:
        if self._status >= 200 and self._reply and not self._reply.done():  # A 1xx is followed by the real reply.
            wait_seconds = retry_after_seconds(self._headers.get(b"retry-after", b"").decode("latin-1").strip())
            self._reply.set_result(Reply(self._status, b"".join(self._chunks), wait_seconds))
            if not self._parser.should_keep_alive():
                self.close()
