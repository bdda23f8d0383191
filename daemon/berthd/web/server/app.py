"""The HTTP server: one aiohttp application for each listener, whose middleware enforces access and limits."""

import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import Any

import anyio
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from prometheus_client import Counter, Gauge

from berthd.actors.hub import Hub
from berthd.actors.messages import StatusPart
from berthd.model.formats.errors import BadInput, printable, quoted
from berthd.model.policy.server import Listener, ServerSection
from berthd.web.admission import admission_routes
from berthd.web.api import api_routes
from berthd.web.api.openapi import openapi_route
from berthd.web.common import MAY_READ, ONLY_NODE, HttpError, Right, Route, error_reply
from berthd.web.events import event_routes
from berthd.web.extender import extender_routes
from berthd.web.health import health_routes
from berthd.web.ingest import ingest_routes
from berthd.web.moves import move_routes
from berthd.web.objects import object_routes
from berthd.web.page import page_routes
from berthd.web.server.access import Clients
from berthd.web.server.connections import Port, bind, connections_each, load_tls
from berthd.web.server.limits import RateLimiter, RequestLimits
from berthd.web.server.token_reviews import TokenReviews

log = logging.getLogger(__name__)

ROUTE_MAKERS: tuple[Callable[[Hub], list[Route]], ...] = (
    page_routes,
    health_routes,
    api_routes,
    move_routes,
    event_routes,
    ingest_routes,
    object_routes,
    admission_routes,
    extender_routes,
)

_GRACE_SECONDS = 1.0
_REFRESH_SECONDS = 60.0


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Drop aiohttp's log of a malformed request, whose traceback quotes the request and so perhaps a token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


logging.getLogger("aiohttp.server").addFilter(_is_our_fault)


def make_routes(hub: Hub) -> list[Route]:
    routes = [route for make in ROUTE_MAKERS for route in make(hub)]
    return [*routes, openapi_route(routes)]


async def _defer_continue(request: web.Request) -> None:
    """Leave `Expect: 100-continue` unanswered until access and the body's size have been checked."""


class Server:
    """Owns the listeners and their credentials. It accepts connections only while `answering`."""

    def __init__(self, hub: Hub) -> None:
        self.ports: list[Port] = []
        self._hub, self._reviews, self._problem = hub, TokenReviews(hub.cluster), ""
        self._routes, self._limits, self._clients = (
            make_routes(hub),
            RequestLimits(hub.pacer),
            Clients((), self._reviews),
        )
        self._log_rate = RateLimiter(per_second=0.1, burst=5)
        self._refusals = Counter(
            "berthd_http_refusals", "Requests refused, by status.", ["code"], registry=hub.registry
        )
        for status in (400, 401, 403, 413, 429, 500, 503):
            self._refusals.labels(status)
        connections = Gauge("berthd_http_connections", "Open connections.", registry=hub.registry)
        connections.set_function(lambda: sum(len(port.peers) for port in self.ports))
        hub.own_status("server")(self)

    async def add_listener(self, listener: Listener, bound: socket.socket, max_connections: int) -> None:
        listener = listener.with_defaults(on_embedded_cluster=self._hub.policy.cluster.is_embedded)
        routes: dict[web.AbstractRoute, Route] = {}

        def guard_routed(request: web.Request, handler: Handler) -> Awaitable[web.StreamResponse]:
            return self._guard(listener, routes.get(request.match_info.route), request)

        app = web.Application(middlewares=[web.middleware(guard_routed)])
        for route in self._routes:
            answers_head = route.method == "GET" and route.right is Right.NONE
            for method in ("GET", "HEAD") if answers_head else (route.method,):
                routes[app.router.add_route(method, route.path, route.handler, expect_handler=_defer_continue)] = route
        await (runner := web.AppRunner(app)).setup()
        server = runner.server
        assert server
        posts = {route.path: route for route in self._routes if route.method == "POST" and "{" not in route.path}
        through_router = server.request_handler

        def answer(request: Any) -> Awaitable[web.StreamResponse]:
            """Pushes and the extenders' calls pass the router by, which would be a tenth of their cost."""
            route = posts.get(request.raw_path) if request.method == "POST" else None
            return self._guard(listener, route, request) if route else through_router(request)

        server.request_handler = answer
        self.ports.append(Port(listener, bound, server, max_connections, self._refusals.labels(503).inc))

    def prepare(self, section: ServerSection) -> Callable[[], None]:
        """Read every token and certificate, or raise. Nothing changes until the result is called."""
        clients = Clients(section.clients, self._reviews)
        certificates = [load_tls(port.listener) for port in self.ports]

        def put_in_force() -> None:
            self._clients, self._problem = clients, ""
            for port, tls in zip(self.ports, certificates, strict=True):
                port.use(tls)

        return put_in_force

    async def refresh_credentials(self) -> None:
        """Read tokens and certificates again each minute, since the programs that rotate them send no signal."""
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
                "anonymous": port.listener.anonymous,
                "connections": len(port.peers),
                "maxConnections": port.max_connections,
            }
            for port in self.ports
        ]
        return StatusPart({"listeners": listeners}, tuple(filter(None, (self._problem, self._reviews.problem))))

    async def _guard(self, listener: Listener, route: Route | None, request: web.Request) -> web.StreamResponse:
        """Check access, run the handler within the limits, and turn every error into JSON."""
        try:
            if route is None:
                return await request.match_info.handler(request)  # The router's own, which raises 404 or 405.
            if route.right is not Right.NONE:
                request[ONLY_NODE] = await self._clients.authorize(request, listener, route.right)
            elif route.method == "POST":
                request[MAY_READ] = await self._may_read(request, listener)
            return await self._limits.serve(request, route)
        except web.HTTPNotFound:
            return self._refuse(request, HttpError(404, f"there is no route {quoted(request.rel_url.raw_path)}"))
        except web.HTTPMethodNotAllowed as error:
            methods = sorted(error.allowed_methods)
            reply = self._refuse(request, HttpError(405, f"this path takes {' or '.join(methods)}"))
            reply.headers["Allow"] = ", ".join(methods)
            return reply
        except HttpError as error:
            return self._refuse(request, error)
        except BadInput as error:
            return self._refuse(request, HttpError(400, str(error)))
        except Exception:
            if request.writer.output_size:  # It is too late for another reply.
                raise
            if self._log_rate.allow("fault"):
                log.exception("%s %s failed", request.method, quoted(request.rel_url.raw_path))
            return self._refuse(request, HttpError(500, "berthd failed at this request; its log says why"))

    async def _may_read(self, request: web.Request, listener: Listener) -> bool:
        try:
            await self._clients.authorize(request, listener, Right.READ)
        except HttpError:
            return False
        return True

    def _refuse(self, request: web.Request, error: HttpError) -> web.Response:
        status, message = error.status, str(error).encode(errors="backslashreplace").decode()
        self._refusals.labels(status).inc()
        if status not in (400, 404, 405, 500) and self._log_rate.allow(str(status)):
            path = quoted(request.rel_url.raw_path)
            log.warning("refused %s from %s with %d: %s", path, request.remote, status, printable(message))
        reply = error_reply(status, message, error.retry_after_seconds)
        if status == 401:
            reply.headers["WWW-Authenticate"] = 'Bearer realm="berthd"'
        if not request.content.is_eof():
            reply.force_close()
        return reply


@asynccontextmanager
async def bound_server(hub: Hub) -> AsyncIterator[Server]:
    """Bind every listener. An address in use or a bad credential raises `BadInput`, before any actor has started."""
    listeners, server = hub.policy.server.all_listeners, Server(hub)
    with ExitStack() as sockets:
        for listener in listeners:
            await server.add_listener(listener, sockets.enter_context(bind(listener)), connections_each(len(listeners)))
        server.prepare(hub.policy.server)()
        yield server


@asynccontextmanager
async def serving(hub: Hub) -> AsyncIterator[str]:
    """Serve the routes, and give the first listener's base URL."""
    async with bound_server(hub) as server, server.answering():
        yield server.ports[0].url
