"""Serves the list of moves, and requests to run a rescheduling policy now."""

from aiohttp import web

from berthd.actors.hub import Hub
from berthd.actors.messages import QUEUED_RUNS, RESCHEDULER, RUNS, RunRequested
from berthd.decide.moves.history import recorded_moves
from berthd.model.formats.errors import quoted, suggestion
from berthd.model.replies.plans import Accepted, Moves
from berthd.web.common import Right, Route, error_reply, json_reply


def move_routes(hub: Hub) -> list[Route]:
    async def list_moves(request: web.Request) -> web.Response:
        return json_reply(Moves(recorded_moves(hub.snapshot), hub.read(QUEUED_RUNS), hub.read(RUNS)))

    async def reschedule(request: web.Request) -> web.Response:
        name, names = request.match_info["name"], [policy.name for policy in hub.policy.rescheduling.policies]
        if name not in names:
            valid = f"valid: {', '.join(names)}" if names else "the policy file has no [[rescheduling.policies]]"
            return error_reply(
                404, f"no rescheduling policy is named {quoted(name)} ({valid}){suggestion(name, names)}"
            )
        if not hub.leading:
            return error_reply(503, "this berthd is not the leader; ask the one that holds the Lease")
        if not hub.inbox(RESCHEDULER).offer(RunRequested(name)):
            return error_reply(429, "too many requests to reschedule are waiting")
        return json_reply(Accepted(name, max((run.number for run in hub.read(RUNS)), default=0)), 202)

    return [
        Route("GET", "/v1/moves", list_moves, Right.READ, "Moves, and each policy's last run with its plan.", Moves),
        Route("POST", "/v1/reschedule/{name}", reschedule, Right.WRITE, "Run a policy now.", Accepted, status=202),
    ]
