"""The read API."""

from aiohttp import web

from berthd.actors.hub import Hub
from berthd.decide.outlook import outlook
from berthd.state.views import Memo
from berthd.web.common import Right, Route, json_reply


def api_routes(hub: Hub) -> list[Route]:
    async def plan(request: web.Request) -> web.Response:
        return json_reply(await hub.pacer.run(outlook(hub.session(Memo()))))

    return [Route("GET", "/v1/plan", plan, Right.READ)]
