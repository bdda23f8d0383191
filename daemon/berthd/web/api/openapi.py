"""The OpenAPI description. Schemas come from the types that the routes encode; a test holds the list of routes true."""

import re
from typing import Any, NamedTuple

import msgspec

from berthd import __version__
from berthd.explain.answer import Answer
from berthd.explain.events import EventList
from berthd.explain.lists import QueueList, Timeline
from berthd.explain.node import NodeExplanation
from berthd.explain.nodes import NodeList, Totals
from berthd.explain.pending import PendingList
from berthd.explain.plan import ClusterPlan
from berthd.explain.pod import PodExplanation
from berthd.model.batch.push import PushReply
from berthd.web.common import Right
from berthd.web.moves import Accepted, Moves

_Object = dict[str, Any]


class Error(Answer, frozen=True):
    error: str


class PolicyStatus(Answer, frozen=True):
    path: str


class Status(Answer, frozen=True):
    """Each actor adds a key of its own."""

    version: str
    started_at: str
    cluster: str
    ready: bool
    leader: bool
    dry_run: bool
    nodes: int
    problems: list[str]
    policy: PolicyStatus


class _Operation(NamedTuple):
    summary: str
    reply: Any
    """A type for JSON, or a media type."""
    parameters: tuple[str, ...] = ()
    right: Right = Right.READ
    status: int = 200


_TEXT, _COUNT = {"type": "string"}, {"type": "integer", "minimum": 0}
_PARAMETERS = {
    "namespace": ("Only this namespace.", _TEXT),
    "labelSelector": ("As for kubectl's -l.", _TEXT),
    "groupBy": ("A label whose value each node gives as `group`.", _TEXT),
    "reason": ("Only the pods with this reason.", _TEXT),
    "limit": ("The most items: for each reason in pending pods and in a pod's refusals, otherwise in all.", _COUNT),
    "after": ("The `cursor` of an earlier reply.", _TEXT),
    "text": ("Only events whose reason, subject or note contains this.", _TEXT),
    "warnings": ("Only warnings and evictions.", {"type": "boolean"}),
    "start": ("The id of the first record.", _COUNT),
    "count": ("How many records; for the stream, how many past ones to begin with.", _COUNT),
}
_VOLCANO_VERBS = (
    "onSessionOpen",
    "onSessionClose",
    "predicate",
    "prioritize",
    "preemptable",
    "reclaimable",
    "queueOverused",
    "jobEnqueueable",
    "jobEnqueued",
    "jobReady",
    "allocateFunc",
    "deallocateFunc",
)
_KUBE_VERBS = ("filter", "prioritize", "preempt", "bind")
_SCOPE = ("namespace", "labelSelector")

_OPERATIONS = {
    "GET /": _Operation("The status page.", "text/html", right=Right.NONE),
    "GET /page/{file}": _Operation("The page's scripts and styles.", "*/*", right=Right.NONE),
    "GET /healthz": _Operation("Whether the process is alive.", "text/plain", right=Right.NONE),
    "GET /readyz": _Operation("Whether the cluster has been listed; 503 until then.", "text/plain", right=Right.NONE),
    "GET /metrics": _Operation("Prometheus metrics.", "text/plain"),
    "GET /v1/openapi.json": _Operation("This description.", _Object),
    "GET /v1/status": _Operation("Role, policy and problems.", Status),
    "GET /v1/totals": _Operation("Requested, used and batch capacity of all managed nodes.", Totals),
    "GET /v1/plan": _Operation("One pass of every planner over the live state; it changes nothing.", ClusterPlan),
    "GET /v1/nodes": _Operation("A row for each node, by name.", NodeList, ("labelSelector", "groupBy")),
    "GET /v1/nodes/{name}": _Operation("A node's room, batch terms, NUMA zones and pods.", NodeExplanation),
    "GET /v1/pods/{namespace}/{name}": _Operation("Why a pod waits, or is gone.", PodExplanation, ("limit",)),
    "GET /v1/pending": _Operation("berthd's pending pods, by reason.", PendingList, (*_SCOPE, "reason", "limit")),
    "GET /v1/queues": _Operation("Each queue's use, guarantee and maximum.", QueueList),
    "GET /v1/timeline": _Operation("Preemptions and moves.", Timeline, ("namespace", "limit")),
    "GET /v1/events": _Operation("The latest events.", EventList, (*_SCOPE, "text", "warnings", "after", "limit")),
    "GET /v1/moves": _Operation("Moves, and each rescheduling policy's last run with its plan.", Moves),
    "GET /ws/v1/events/batch": _Operation("Event records, in YuniKorn's shape.", _Object, ("start", "count")),
    "GET /ws/v1/events/stream": _Operation("The same records as they happen, one to a line.", _Object, ("count",)),
    "POST /v1/metrics": _Operation("Push a NodeMetric, a topology report or a List.", PushReply, right=Right.PUSH),
    "POST /v1/objects": _Operation("Put any object or List into the embedded cluster.", _Object, right=Right.WRITE),
    "POST /v1/reschedule/{name}": _Operation("Run a rescheduling policy now.", Accepted, right=Right.WRITE, status=202),
    "POST /v1/admission": _Operation("The admission webhook, for an AdmissionReview.", _Object, right=Right.NONE),
    **{f"POST /{verb}": _Operation("A verb of Volcano's extender.", Any, right=Right.WRITE) for verb in _VOLCANO_VERBS},
    **{
        f"POST /kube/{verb}": _Operation("A verb of kube-scheduler's extender.", Any, right=Right.WRITE)
        for verb in _KUBE_VERBS
    },
}


def describe_api() -> dict[str, Any]:
    types = list({each.reply: None for each in _OPERATIONS.values() if not isinstance(each.reply, str)} | {Error: None})
    references, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, references, strict=True))
    paths: dict[str, _Object] = {}
    for route, operation in _OPERATIONS.items():
        method, path = route.split()
        paths.setdefault(path, {})[method.lower()] = _describe(method, path, operation, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "berthd", "version": __version__, "description": Answer.__doc__},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _describe(method: str, path: str, operation: _Operation, schemas: dict[Any, _Object]) -> _Object:
    def content(shape: Any) -> _Object:
        return {shape: {}} if isinstance(shape, str) else {"application/json": {"schema": schemas[shape]}}

    parameters = [
        {"name": name, "in": "path", "required": True, "schema": _TEXT} for name in re.findall(r"{(\w+)}", path)
    ]
    for name in operation.parameters:
        parameters.append(
            {"name": name, "in": "query", "description": _PARAMETERS[name][0], "schema": _PARAMETERS[name][1]}
        )
    responses = {str(operation.status): {"description": operation.summary, "content": content(operation.reply)}}
    if path.startswith("/v1/"):
        responses["default"] = {"description": "The cause of a refusal.", "content": content(Error)}
    described = {"summary": operation.summary, "parameters": parameters, "responses": responses}
    if method == "POST" and "{" not in path:
        described["requestBody"] = {"content": {"application/json": {}}}
    security: list[dict[str, list[str]]] = [] if operation.right is Right.NONE else [{"token": []}, {}]
    return described | {"x-right": operation.right.value, "security": security}
