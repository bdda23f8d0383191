"""Builds the OpenAPI document from the routes, with schemas from the types that they encode."""

import re
from functools import cache
from typing import Any

import msgspec
from aiohttp import web

from berthd import __version__
from berthd.model.replies import Answer
from berthd.web.common import Right, Route, json_reply

_Object = dict[str, Any]


class Error(Answer, frozen=True):
    error: str


_TEXT, _COUNT = {"type": "string"}, {"type": "integer", "minimum": 0}
_PARAMETERS = {
    "namespace": ("Only this namespace.", _TEXT),
    "labelSelector": ("As for kubectl's -l.", _TEXT),
    "groupBy": ("A label whose value each node gives as `group`.", _TEXT),
    "reason": ("Only the pods with this reason.", _TEXT),
    "like": ("Only the reason that this pod, as namespace/name, waits for; every reason if it does not.", _TEXT),
    "queue": ("Only this queue and those below it.", _TEXT),
    "limit": ("The most items: for each reason in pending pods and in a pod's refusals, otherwise in all.", _COUNT),
    "after": ("The `cursor` of an earlier reply.", _TEXT),
    "text": ("Only names, or events' reasons, subjects or notes, that contain this.", _TEXT),
    "warnings": ("Only warnings and evictions.", {"type": "boolean"}),
    "start": ("The id of the first record.", _COUNT),
    "count": ("How many records; for the stream, how many past ones to begin with.", _COUNT),
}


def openapi_route(others: list[Route]) -> Route:
    """Return the route that describes itself and these others."""
    description = cache(lambda: describe_api([*others, route]))

    async def describe(request: web.Request) -> web.Response:
        return json_reply(description())

    route = Route("GET", "/v1/openapi.json", describe, Right.READ, "This description.")
    return route


def describe_api(routes: list[Route]) -> _Object:
    types = list({route.reply: None for route in routes if not isinstance(route.reply, str)} | {Error: None})
    references, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, references, strict=True))
    paths: dict[str, _Object] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _describe(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "berthd", "version": __version__, "description": Answer.__doc__},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _describe(route: Route, schemas: dict[Any, _Object]) -> _Object:
    def content(shape: Any) -> _Object:
        return {shape: {}} if isinstance(shape, str) else {"application/json": {"schema": schemas[shape]}}

    parameters = [
        {"name": name, "in": "path", "required": True, "schema": _TEXT} for name in re.findall(r"{(\w+)}", route.path)
    ]
    for name in route.parameters:
        parameters.append(
            {"name": name, "in": "query", "description": _PARAMETERS[name][0], "schema": _PARAMETERS[name][1]}
        )
    responses = {str(route.status): {"description": route.summary, "content": content(route.reply)}}
    if route.path.startswith("/v1/"):
        responses["default"] = {"description": "The cause of a refusal.", "content": content(Error)}
    described = {"summary": route.summary, "parameters": parameters, "responses": responses}
    if route.method == "POST" and "{" not in route.path:
        described["requestBody"] = {"content": {"application/json": {}}}
    security: list[dict[str, list[str]]] = [] if route.right is Right.NONE else [{"token": []}, {}]
    return described | {"x-right": route.right.value, "security": security}
