"""The read API."""

from aiohttp import web

from berthd.actors.hub import Hub
from berthd.decide.explain.node import explain_node
from berthd.decide.explain.pod import explain_pod
from berthd.decide.outlook import outlook
from berthd.state.views import Memo
from berthd.web.common import Right, Route, json_reply
from berthd.web.page import page_routes


def api_routes(hub: Hub) -> list[Route]:
    async def plan(request: web.Request) -> web.Response:
        await hub.settle()
        return json_reply(await hub.pacer.run(outlook(hub.session(Memo()))))

    async def pod(request: web.Request) -> web.Response:
        key = f"{request.match_info['namespace']}/{request.match_info['name']}"
        return json_reply(await hub.pacer.run(explain_pod(hub.session(Memo()), key, [])))

    async def node(request: web.Request) -> web.Response:
        return json_reply(explain_node(hub.session(Memo()), request.match_info["name"], []))

    return [
        Route("GET", "/v1/plan", plan, Right.READ),
        Route("GET", "/v1/pods/{namespace}/{name}", pod, Right.READ),
        Route("GET", "/v1/nodes/{name}", node, Right.READ),
        *page_routes(),
    ]
