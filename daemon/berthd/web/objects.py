"""Serves `POST /v1/objects`, which puts objects into the embedded cluster."""

import time
from collections.abc import Generator

from aiohttp import web

from berthd.actors.hub import Hub
from berthd.cluster.embedded.api import EmbeddedCluster
from berthd.model.batch.usage import NODE_METRICS, check_usage
from berthd.model.formats.documents import decode_text
from berthd.model.formats.errors import BadInput
from berthd.model.formats.manifests import Manifest, manifests_in
from berthd.web.common import BODY, MEBIBYTE, Right, Route, error_reply, json_reply


def _check(manifests: list[Manifest]) -> Generator[None, None, None]:
    if not manifests:
        raise BadInput("request body: there is no object in it")
    for manifest in manifests:
        value = manifest.read()
        if manifest.kind is NODE_METRICS:
            check_usage(value, time.time())
        yield


def object_routes(hub: Hub) -> list[Route]:
    async def put_objects(request: web.Request) -> web.Response:
        if not isinstance(hub.cluster, EmbeddedCluster):
            return error_reply(404, "/v1/objects feeds the embedded cluster only; this berthd uses a real one")
        manifests = manifests_in(decode_text(request[BODY], "request body"), "request body")
        await hub.pacer.run(_check(manifests))
        hub.cluster.load(manifests)
        await hub.cluster.catch_up()
        await hub.settle()
        return json_reply({"accepted": len(manifests)})

    summary = "Put any object or List into the embedded cluster."
    return [Route("POST", "/v1/objects", put_objects, Right.WRITE, summary, max_body_bytes=512 * MEBIBYTE)]
