"""Accepts connections, and counts them from before their TLS handshake.

The accept loop is written by hand because aiohttp caps no connections. At 32 KB each, callers with no credential could
take 2 GB and every file descriptor.
"""

import asyncio
import os
import resource
import socket
import ssl
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from aiohttp import web

from berthd.model.formats.credentials import tls_context
from berthd.model.formats.documents import read_text
from berthd.model.formats.errors import BadInput
from berthd.model.policy.server import Listener

MAX_CONNECTIONS = 16_384
MAX_CONNECTIONS_PER_PEER = 1024
"""It does not apply on loopback, where every caller has the same address."""

_RESERVED_FILES = 512
"""File descriptors for the API server's connections and the policy's files, which no caller may crowd out."""
_BACKLOG = 4096
_ACCEPTS_AT_ONCE = 16
_ACCEPT_PAUSE_SECONDS = 0.1
_HANDSHAKE_SECONDS = 10.0
_IDLE_SECONDS = 120.0
"""It is above the 90 s of Go's clients, so that berthd never closes a connection as one of them reuses it."""
_UNREAD_MILLISECONDS = 60_000
_READ_BUFFER_BYTES = 64 * 1024
_FULL = b'{"error":"too many connections"}'
_FULL_REPLY = (
    b"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nRetry-After: 1\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(_FULL), _FULL)
)


class ListenerTls(NamedTuple):
    context: ssl.SSLContext
    authorities: str


def load_tls(listener: Listener) -> ListenerTls | None:
    """Read a listener's certificate, key and client authorities. Returns None for a plain listener."""
    if listener.cert_file is None:
        return None
    context = tls_context(listener.client_ca_file, listener.cert_file, listener.key_file, server=True)
    return ListenerTls(context, read_text(listener.client_ca_file) if listener.client_ca_file else "")


def connections_each(listeners: int) -> int:
    open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if open_files == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    return min(MAX_CONNECTIONS, max(open_files - _RESERVED_FILES, open_files // 2) // listeners)


def bind(listener: Listener) -> socket.socket:
    host, port = listener.address
    try:
        if host in ("", "::") and socket.has_dualstack_ipv6():
            bound = socket.create_server(("::", port), family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True)
        else:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            address = socket.getaddrinfo(host or "0.0.0.0", port, family, socket.SOCK_STREAM)[0][4]
            bound = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise BadInput(f"cannot listen on {listener.listen}: {cause}") from None
    bound.setblocking(False)
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):  # inherited; it ends a peer that reads nothing
        bound.setsockopt(socket.IPPROTO_TCP, option, _UNREAD_MILLISECONDS)
    return bound


class Port(web.Server):
    def __init__(
        self,
        listener: Listener,
        bound: socket.socket,
        application: web.Server,
        max_connections: int,
        on_refusal: Callable[[], None],
    ) -> None:
        self._event_loop = asyncio.get_running_loop()
        super().__init__(
            application.request_handler,
            request_factory=application.request_factory,
            access_log=None,
            auto_decompress=False,
            keepalive_timeout=_IDLE_SECONDS,
            read_bufsize=_READ_BUFFER_BYTES,
        )
        self.listener, self._socket, self._on_refusal = listener, bound, on_refusal
        self.max_connections = max_connections
        self._max_per_peer = max_connections if listener.is_loopback else MAX_CONNECTIONS_PER_PEER
        self.tls: ListenerTls | None = None
        self.peers: dict[web.RequestHandler, str] = {}
        self._per_peer: Counter[str] = Counter()
        self._opening: set[asyncio.Task[None]] = set()

    @property
    def url(self) -> str:
        host = self.listener.address[0] or "0.0.0.0"
        scheme = "https" if self.listener.cert_file else "http"
        return f"{scheme}://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"

    def use(self, tls: ListenerTls | None) -> None:
        """Serve new connections with this certificate. Open ones are closed if the client authorities changed."""
        if self.tls and tls and self.tls.authorities != tls.authorities:
            for connection in self.connections:
                connection.force_close()
        self.tls = tls

    def start(self) -> None:
        if self._socket.fileno() >= 0:
            self._event_loop.add_reader(self._socket.fileno(), self._accept)

    async def stop(self, grace_seconds: float) -> None:
        self._event_loop.remove_reader(self._socket.fileno())
        self._socket.close()
        for task in self._opening:
            task.cancel()
        await asyncio.gather(*self._opening, return_exceptions=True)
        await asyncio.sleep(0)  # requests that have arrived get their handlers
        self.pre_shutdown()
        await self.shutdown(grace_seconds)

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._forget(handler)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                connection, (peer, *_) = self._socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # out of files or memory; the socket stays readable, and would spin the loop
                self._event_loop.remove_reader(self._socket.fileno())
                self._event_loop.call_later(_ACCEPT_PAUSE_SECONDS, self.start)
                return
            connection.setblocking(False)
            if len(self.peers) >= self.max_connections or self._per_peer[peer] >= self._max_per_peer:
                self._on_refusal()
                with connection, suppress(OSError):
                    if self.tls is None:
                        connection.send(_FULL_REPLY)
                continue
            handler = self()
            self.peers[handler] = peer
            self._per_peer[peer] += 1
            self._opening.add(task := self._event_loop.create_task(self._open(connection, handler)))
            task.add_done_callback(self._opening.discard)

    async def _open(self, connection: socket.socket, handler: web.RequestHandler) -> None:
        context, seconds = (self.tls.context, _HANDSHAKE_SECONDS) if self.tls else (None, None)
        try:
            await self._event_loop.connect_accepted_socket(
                lambda: handler, connection, ssl=context, ssl_handshake_timeout=seconds
            )
        except OSError:
            self._forget(handler)

    def _forget(self, handler: web.RequestHandler) -> None:
        if (peer := self.peers.pop(handler, None)) is not None:
            self._per_peer[peer] -= 1
            if not self._per_peer[peer]:
                del self._per_peer[peer]
