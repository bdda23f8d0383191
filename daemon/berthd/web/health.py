"""Serves the liveness and readiness probes, and the status."""

from typing import Any

from aiohttp import web

from berthd import __version__
from berthd.actors.hub import Hub
from berthd.actors.messages import STUCK
from berthd.model.formats.times import format_time
from berthd.model.replies.status import Status
from berthd.web.common import Right, Route, json_reply
from berthd.web.metrics import metrics_route


def status_of(hub: Hub) -> dict[str, Any]:
    parts = hub.statuses()
    return {
        "version": __version__,
        "startedAt": format_time(hub.started_at),
        "cluster": "embedded" if hub.policy.cluster.is_embedded else "kubernetes",
        "ready": not hub.why_not_ready,
        "leader": hub.leading,
        "dryRun": hub.gate.dry_run,
        "nodes": len(hub.snapshot.table),
        "problems": [problem for part in parts.values() for problem in part.problems],
        "policy": {"path": hub.policy.path, "warnings": hub.policy.warnings},
    } | {name: part.details for name, part in parts.items() if part.details is not None}


def health_routes(hub: Hub) -> list[Route]:
    async def alive(request: web.Request) -> web.Response:
        stuck = hub.read(STUCK)
        return web.Response(text="\n".join(stuck or ["ok"]) + "\n", status=503 if stuck else 200)

    async def ready(request: web.Request) -> web.Response:
        why = hub.why_not_ready
        return web.Response(text=f"{why or 'ok'}\n", status=503 if why else 200)

    async def status(request: web.Request) -> web.Response:
        return json_reply(status_of(hub))

    return [
        Route("GET", "/healthz", alive, Right.NONE, "Whether the process is alive.", "text/plain"),
        Route(
            "GET", "/readyz", ready, Right.NONE, "Whether the cluster has been listed; 503 until then.", "text/plain"
        ),
        metrics_route(hub),
        Route("GET", "/v1/status", status, Right.READ, "Role, policy and problems.", Status),
    ]
