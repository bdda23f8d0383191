"""What stands between a connection and a route's handler: routing, access and limits, worked out once per listener."""

import logging
import re
from dataclasses import dataclass
from urllib.parse import unquote

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter

from berthd.model.formats.errors import BadInput, printable, quoted
from berthd.model.policy.server import Listener
from berthd.web.common import GuardedRequest, HttpError, Right, Route, error_reply
from berthd.web.server.access import Clients, refuse_other_hosts, refuse_other_origins
from berthd.web.server.bodies import MAX_NODE_BODY_BYTES, PIECE_BYTES, read_body, require_json, write_slowly
from berthd.web.server.limits import Rates, RequestBudget, Turns, lane_for

log = logging.getLogger(__name__)

_PATH_VALUE = re.compile(r"\\\{(\w+)\\\}")


class Shared:
    """What all listeners have in common."""

    def __init__(self, clients: Clients, registry: CollectorRegistry) -> None:
        self.clients = clients
        self.lanes = {right: lane_for(right) for right in Right}
        self.probe_lane = lane_for(Right.NONE)
        """Apart from the webhook's, or anybody could make a liveness probe fail."""
        self.turns = {Right.PUSH: Turns(), Right.NONE: Turns()}
        """For the bodies that every node, or anybody at all, may send."""
        self.push_rates = Rates(per_second=10, burst=100)
        self.log_rates = Rates(per_second=0.1, burst=5)
        self.refusals = Counter("berthd_http_refusals", "Requests refused, by status.", ["code"], registry=registry)
        for status in (400, 401, 403, 413, 429, 500, 503):
            self.refusals.labels(status)


@dataclass(frozen=True, slots=True)
class _Way:
    """A route on one listener."""

    route: Route
    lane: RequestBudget
    turns: Turns | None
    is_public: bool
    is_served: bool
    is_anonymous: bool
    is_push: bool


class Guard:
    def __init__(self, listener: Listener, routes: list[Route], shared: Shared) -> None:
        self._listener, self._shared = listener, shared
        self._fixed: dict[str, dict[str, _Way]] = {}
        self._patterns: dict[re.Pattern[str], dict[str, _Way]] = {}
        for route in routes:
            is_public = route.right is Right.NONE
            way = _Way(
                route,
                shared.probe_lane if is_public and route.method == "GET" else shared.lanes[route.right],
                shared.turns.get(route.right) if route.method == "POST" else None,
                is_public,
                is_served=route.right.value in listener.rights,
                is_anonymous=route.right.value in listener.anonymous_rights,
                is_push=route.right is Right.PUSH,
            )
            if "{" in route.path:
                pattern = re.compile(_PATH_VALUE.sub(r"(?P<\1>[^/]+)", re.escape(route.path)))
                self._patterns.setdefault(pattern, {})[route.method] = way
            else:
                self._fixed.setdefault(route.path, {})[route.method] = way
        for ways in self._fixed.values():
            if "GET" in ways and ways["GET"].is_public:
                ways["HEAD"] = ways["GET"]

    async def handle(self, request: GuardedRequest) -> web.StreamResponse:
        try:
            ways = self._fixed.get(request.rel_url.raw_path) or self._match(request)
            if (way := ways.get(request.method)) is None:
                reply = self._refuse(request, HttpError(405, f"this path takes {' or '.join(ways)}"))
                reply.headers["Allow"] = ", ".join(ways)
                return reply
            if not way.is_public:
                if not way.is_served:
                    raise HttpError(403, f"this listener does not serve the right `{way.route.right.value}`")
                refuse_other_origins(request)
                if not way.is_anonymous:
                    request.only_node = await self._shared.clients.require(request, way.route.right)
                elif self._listener.cert_file is None:
                    refuse_other_hosts(request.headers.get("Host", ""), self._listener.hosts)
            return await self._serve(request, way)
        except HttpError as refusal:
            return self._refuse(request, refusal)
        except BadInput as error:
            return self._refuse(request, HttpError(400, str(error)))
        except Exception:
            if request.writer.output_size:  # too late for a reply
                raise
            if self._shared.log_rates.take("fault"):
                log.exception("%s %s failed", request.method, quoted(request.rel_url.raw_path))
            return self._refuse(request, HttpError(500, "berthd failed at this request; its log says why"))

    async def _serve(self, request: GuardedRequest, way: _Way) -> web.StreamResponse:
        lane, held_bytes = way.lane, 0
        if lane.requests >= lane.max_requests:
            raise HttpError(503, "too many requests are under way", retry_after_seconds=1)
        node = request.only_node if way.is_push else None
        if node is not None and not self._shared.push_rates.take(node):
            raise HttpError(429, "this node is reporting too often", retry_after_seconds=1)
        lane.requests += 1
        try:
            if request.method == "POST" or (request.method != "GET" and not way.is_public):
                limit_bytes = way.route.max_body_bytes if node is None else MAX_NODE_BODY_BYTES
                held_bytes = await read_body(request, limit_bytes, lane)
            if way.turns:
                await way.turns.turn(held_bytes)
            if node is not None:
                require_json(request.body)
            reply = await way.route.handler(request)
            if type(reply) is web.Response and type(body := reply.body) is bytes and len(body) > PIECE_BYTES:
                return await write_slowly(request, reply, body, lane)
            return reply
        finally:
            request.body = b""  # an idle connection keeps its last request
            lane.requests -= 1
            lane.held_bytes -= held_bytes

    def _match(self, request: GuardedRequest) -> dict[str, _Way]:
        path = request.rel_url.raw_path
        for pattern, ways in self._patterns.items():
            if match := pattern.fullmatch(path):
                request.path_values = {name: unquote(value) for name, value in match.groupdict().items()}
                return ways
        raise HttpError(404, f"there is no route {quoted(path)}")

    def _refuse(self, request: web.Request, refusal: HttpError) -> web.Response:
        status, message = refusal.status, str(refusal).encode(errors="backslashreplace").decode()
        self._shared.refusals.labels(status).inc()
        if status not in (400, 404, 405, 500) and self._shared.log_rates.take(str(status)):
            path = quoted(request.rel_url.raw_path)
            log.warning("refused %s from %s with %d: %s", path, request.remote, status, printable(message))
        reply = error_reply(status, message)
        if status == 401:
            reply.headers["WWW-Authenticate"] = 'Bearer realm="berthd"'
        if refusal.retry_after_seconds:
            reply.headers["Retry-After"] = str(refusal.retry_after_seconds)
        if not request.content.is_eof():
            reply.force_close()
        return reply
