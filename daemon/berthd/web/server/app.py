"""The HTTP server: its listeners, and the credentials that they use."""

import logging
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager

import anyio
from aiohttp.http import HttpProcessingError
from prometheus_client import Gauge

from berthd.actors.hub import Hub
from berthd.actors.messages import StatusPart
from berthd.model.formats.errors import BadInput
from berthd.model.policy.server import ServerSection
from berthd.web.routes import ROUTE_MAKERS
from berthd.web.server.access import Clients
from berthd.web.server.connections import Port, bind, connections_each, load_tls
from berthd.web.server.guard import Guard, Shared
from berthd.web.server.token_reviews import TokenReviews

log = logging.getLogger(__name__)

_GRACE_SECONDS = 1.0
_REFRESH_SECONDS = 60.0


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs each malformed request with a traceback that quotes it, and so perhaps a token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


logging.getLogger("aiohttp.server").addFilter(_is_our_fault)


class Server:
    """Bound, with its credentials read, but answering only while `answering`."""

    def __init__(self, hub: Hub, sockets: list[socket.socket]) -> None:
        self._hub, self._reviews, self._problem = hub, TokenReviews(hub.cluster), ""
        self._shared = Shared(Clients((), self._reviews), hub.registry)
        routes = [route for make in ROUTE_MAKERS for route in make(hub)]
        limit, count_refusal = connections_each(len(sockets)), self._shared.refusals.labels(503).inc
        self.ports = [
            Port(listener, bound, Guard(listener, routes, self._shared).handle, limit, count_refusal)
            for listener, bound in zip(hub.policy.server.all_listeners, sockets, strict=True)
        ]
        self.prepare(hub.policy.server)()
        hub.own_status("server")(self)
        connections = Gauge("berthd_http_connections", "Open connections.", registry=hub.registry)
        connections.set_function(lambda: sum(len(port.peers) for port in self.ports))

    def prepare(self, section: ServerSection) -> Callable[[], None]:
        """Read every token and certificate, or raise. Nothing changes until the result is called."""
        clients = Clients(section.clients, self._reviews)
        certificates = [load_tls(port.listener) for port in self.ports]

        def put_in_force() -> None:
            self._shared.clients, self._problem = clients, ""
            for port, tls in zip(self.ports, certificates, strict=True):
                port.use(tls)

        return put_in_force

    async def follow_credentials(self) -> None:
        """Certificates and tokens are rotated by programs that send no signal."""
        while True:
            await anyio.sleep(_REFRESH_SECONDS)
            try:
                self.prepare(self._hub.policy.server)()
            except BadInput as error:
                problem = f"keeping the credentials that were last read: {error}"
                if problem != self._problem:
                    log.warning("%s", problem)
                self._problem = problem

    @asynccontextmanager
    async def answering(self) -> AsyncIterator[None]:
        for port in self.ports:
            port.start()
        try:
            yield
        finally:
            with anyio.CancelScope(shield=True):
                async with anyio.create_task_group() as tasks:
                    for port in self.ports:
                        tasks.start_soon(port.stop, _GRACE_SECONDS)

    def render(self) -> StatusPart:
        """Return the server's own part of `/v1/status`."""
        listeners = [
            {
                "url": port.url,
                "rights": port.listener.rights,
                "anonymous": port.listener.anonymous_rights,
                "connections": len(port.peers),
                "maxConnections": port.max_connections,
            }
            for port in self.ports
        ]
        return StatusPart({"listeners": listeners}, tuple(filter(None, (self._problem, self._reviews.problem))))


@contextmanager
def bound_server(hub: Hub) -> Iterator[Server]:
    """Raises `BadInput` for an address in use or a bad credential, which is best learnt before any actor starts."""
    with ExitStack() as stack:
        yield Server(hub, [stack.enter_context(bind(each)) for each in hub.policy.server.all_listeners])


@asynccontextmanager
async def serving(hub: Hub) -> AsyncIterator[str]:
    """Serve the routes; gives the first listener's base URL."""
    with bound_server(hub) as server:
        async with server.answering():
            yield server.ports[0].url
