"""Serves the read API, which the page and the commands use. Every replica answers it from its own snapshot."""

from collections.abc import Generator
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from berthd.actors.hub import Hub
from berthd.actors.messages import RELIEVED, WAITING
from berthd.explain.answer import NotFound
from berthd.explain.events import EventQuery
from berthd.explain.lists import list_queues, timeline
from berthd.explain.node import explain_node
from berthd.explain.nodes import list_nodes, totals
from berthd.explain.pending import PendingFilter, list_pending
from berthd.explain.plan import simulate
from berthd.explain.pod import explain_pod
from berthd.explain.pod_groups import explain_pod_group, list_pod_groups
from berthd.explain.query import Query, parse_selector
from berthd.explain.queue import explain_queue
from berthd.explain.search import search
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.replies.events import EventList, Timeline
from berthd.model.replies.nodes import NodeExplanation, NodeList, Totals
from berthd.model.replies.plans import ClusterPlan
from berthd.model.replies.pod_groups import PodGroupExplanation, PodGroupList
from berthd.model.replies.pods import PendingList, PodExplanation, SearchResult
from berthd.model.replies.queues import QueueExplanation, QueueList
from berthd.state.session import Session
from berthd.web.api.history import events_about, preemptions, recall, recent_events, stored_events
from berthd.web.api.single_flight import SingleFlight, Work
from berthd.web.common import Right, Route, error_reply

_PENDING_FILTERS = ("queue", "reason", "like")

Steps = Generator[None, None, Any]


def api_routes(hub: Hub) -> list[Route]:
    reads, scope = _Reads(hub), ("namespace", "labelSelector")

    def get(path: str, handler: Handler, summary: str, reply: type, *parameters: str) -> Route:
        return Route("GET", f"/v1/{path}", handler, Right.READ, summary, reply, parameters)

    return [
        get("totals", reads.totals, "Requested, used and batch capacity of all managed nodes.", Totals),
        get("plan", reads.plan, "One pass of every planner over the live state; it changes nothing.", ClusterPlan),
        get("nodes", reads.nodes, "A row for each node, by name.", NodeList, "labelSelector", "groupBy"),
        get("nodes/{name}", reads.node, "A node's room, batch terms, NUMA zones and pods.", NodeExplanation),
        get("pods/{namespace}/{name}", reads.pod, "Why a pod waits, or is gone.", PodExplanation, "limit"),
        get(
            "pending",
            reads.pending,
            "berthd's pending pods, by reason.",
            PendingList,
            *scope,
            *_PENDING_FILTERS,
            "limit",
        ),
        get("podgroups", reads.pod_groups, "Each gang's state, and why it waits.", PodGroupList, "namespace", "limit"),
        get(
            "podgroups/{namespace}/{name}",
            reads.pod_group,
            "A gang's members, domains and reservation.",
            PodGroupExplanation,
        ),
        get("queues", reads.queues, "Each queue's use, demand, share, guarantee and maximum.", QueueList),
        get("queues/{name}", reads.queue, "How a queue's share comes about, and its loans.", QueueExplanation),
        get("search", reads.search, "Nodes and pods by a part of their name.", SearchResult, "text", "limit"),
        get("timeline", reads.timeline, "Preemptions, moves and relief.", Timeline, "namespace", "limit"),
        get("events", reads.events, "The latest events.", EventList, *scope, "text", "warnings", "after", "limit"),
    ]


def _query(request: web.Request) -> Query:
    return Query(request.query.get("namespace", ""), parse_selector(request.query.get("labelSelector", "")))


def _limit(request: web.Request) -> int | None:
    text = request.query.get("limit")
    if text is not None and not (text.isascii() and text.isdigit() and len(text) <= 9):
        raise BadInput(f"limit: {quoted(text)} is not a count from 0 to 999999999")
    return None if text is None else int(text)


def _flag(request: web.Request, name: str) -> bool:
    text = request.query.get(name, "false")
    if text not in ("true", "false"):
        raise BadInput(f"{name}: {quoted(text)} is neither true nor false")
    return text == "true"


async def _about_one(worker: SingleFlight, request: web.Request, work: Work) -> web.Response:
    try:
        return await worker.reply(request, work)
    except NotFound as error:
        return error_reply(404, str(error))


class _Reads:
    """Handles reads. Lists, explanations and plans each have their own worker, so a long plan delays no list."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._lists, self._explanations, self._plans = SingleFlight(hub), SingleFlight(hub), SingleFlight(hub)

    async def plan(self, request: web.Request) -> web.Response:
        return await self._plans.reply(request, simulate)

    async def totals(self, request: web.Request) -> web.Response:
        return await self._lists.reply(request, totals)

    async def nodes(self, request: web.Request) -> web.Response:
        query, label = _query(request), request.query.get("groupBy", "")
        return await self._lists.reply(request, lambda session: list_nodes(session, query, label))

    async def node(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]

        def work(session: Session) -> Steps:
            events = events_about(self._hub, "Node", name)
            yield
            return explain_node(session, name, events)

        return await _about_one(self._lists, request, work)

    async def pod(self, request: web.Request) -> web.Response:
        hub, key, limit = self._hub, "{namespace}/{name}".format(**request.match_info), _limit(request)
        stored = await stored_events(hub, key)
        return await _about_one(
            self._explanations, request, lambda session: explain_pod(session, key, recall(hub, key, stored), limit)
        )

    async def pending(self, request: web.Request) -> web.Response:
        hub, query, limit = self._hub, _query(request), _limit(request)
        only = PendingFilter(*(request.query.get(name, "") for name in _PENDING_FILTERS))

        def work(session: Session) -> Steps:
            return list_pending(session, hub.read(WAITING).values() if hub.leading else None, query, only, limit)

        return await (self._lists if hub.leading else self._explanations).reply(request, work)

    async def pod_groups(self, request: web.Request) -> web.Response:
        hub, query, limit = self._hub, _query(request), _limit(request)

        def work(session: Session) -> Steps:
            return list_pod_groups(session, hub.read(WAITING) if hub.leading else None, query, limit)

        return await (self._lists if hub.leading else self._explanations).reply(request, work)

    async def pod_group(self, request: web.Request) -> web.Response:
        hub, key = self._hub, "{namespace}/{name}".format(**request.match_info)

        def work(session: Session) -> Steps:
            return explain_pod_group(session, hub.read(WAITING) if hub.leading else None, key)

        return await _about_one(self._explanations, request, work)

    async def queues(self, request: web.Request) -> web.Response:
        return await self._lists.reply(request, list_queues)

    async def queue(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        return await _about_one(self._explanations, request, lambda session: explain_queue(session, name))

    async def search(self, request: web.Request) -> web.Response:
        text, limit = request.query.get("text", ""), _limit(request)
        return await self._lists.reply(request, lambda session: search(session, text, limit))

    async def timeline(self, request: web.Request) -> web.Response:
        query, limit = _query(request), _limit(request)
        return await self._lists.reply(
            request, lambda session: timeline(session, preemptions(self._hub), query, limit, self._hub.read(RELIEVED))
        )

    async def events(self, request: web.Request) -> web.Response:
        query = EventQuery(_query(request), request.query.get("text", ""), _flag(request, "warnings"))
        after, limit = request.query.get("after", ""), _limit(request)
        return await self._lists.reply(request, lambda session: recent_events(self._hub, session, query, after, limit))
