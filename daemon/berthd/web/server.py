"""The HTTP server."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from aiohttp import web

from berthd.actors.hub import Hub
from berthd.model.errors import BadInput
from berthd.web.common import Handler, Route, error_reply
from berthd.web.routes import ROUTE_MAKERS


def _guarded(route: Route) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await route.handler(request.clone(client_max_size=route.max_body_bytes))
        except BadInput as error:
            return error_reply(400, str(error))

    return handle


@asynccontextmanager
async def serving(hub: Hub) -> AsyncIterator[str]:
    """Serve the routes; gives the base URL."""
    app = web.Application()
    for make in ROUTE_MAKERS:
        for route in make(hub):
            app.router.add_route(route.method, route.path, _guarded(route))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        host, _, port = hub.policy.server.listen.rpartition(":")
        await web.TCPSite(runner, host, int(port)).start()
        yield f"http://{host}:{runner.addresses[0][1]}"
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()
