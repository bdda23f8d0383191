"""Serves the mutating webhook, which denies nothing and, in doubt, leaves the object unchanged."""

import base64
import logging

import msgspec
from aiohttp import web
from prometheus_client import Counter

from berthd.actors.hub import Hub
from berthd.decide.webhook import Mutation, admit, quota_effects, quota_obstacles, range_obstacles, surroundings_of
from berthd.model.formats.errors import BadInput, printable
from berthd.model.formats.wire import decode
from berthd.model.namespace_limits import LIMIT_RANGES, QUOTAS
from berthd.model.review import POD_OWNERS, Draft, Review, ReviewEnvelope, ReviewRequest, read_template
from berthd.web.common import BODY, MEBIBYTE, Right, Route, json_reply

log = logging.getLogger(__name__)

_MAX_REVIEW_BYTES = 8 * MEBIBYTE
"""The API server takes objects of up to 3 MiB, and the review of an update holds two."""
_WARNING_CHARACTERS = 256
"""The API server may cut a longer one."""


def admission_routes(hub: Hub) -> list[Route]:
    reviews = Counter("berthd_admission_reviews", "Webhook calls, by result.", ["result"], registry=hub.registry)
    changed, unchanged, malformed = (reviews.labels(result) for result in ("changed", "unchanged", "malformed"))

    async def review(request: web.Request) -> web.Response:
        body = request[BODY]
        try:
            uid = decode(body, ReviewEnvelope).request.uid
        except BadInput as error:
            malformed.inc()
            raise BadInput(f"not an AdmissionReview: {error}") from None
        try:
            mutation = _review(hub, decode(body, Review).request)
        except BadInput as error:
            malformed.inc()
            log.warning("admission review %s cannot be read: %s", printable(uid[:64]), printable(str(error)))
            return _answer(uid, Mutation(warnings=(f"admitted unchanged, as the review cannot be read: {error}",)))
        (changed if mutation.patch else unchanged).inc()
        return _answer(uid, mutation)

    summary = "The admission webhook, for an AdmissionReview."
    return [Route("POST", "/v1/admission", review, Right.NONE, summary, max_body_bytes=_MAX_REVIEW_BYTES)]


def _review(hub: Hub, request: ReviewRequest) -> Mutation:
    kind, policy = request.kind.kind, hub.policy
    if request.sub_resource or request.operation not in (("CREATE",) if kind == "Pod" else ("CREATE", "UPDATE")):
        return Mutation()
    if hub.gate.dry_run:
        return Mutation(warnings=("admitted unchanged, as this berthd is a dry run and would bind nothing",))
    if not hub.synced.is_set():
        return Mutation(warnings=("admitted unchanged, as berthd is still starting",))
    surroundings = surroundings_of(hub.snapshot, request.namespace)
    if kind == "Pod":
        draft = decode(request.object, Draft)
        return admit(draft, draft.owner_kind, surroundings, policy)
    # Warnings about a controller's pods reach only that controller, so a person is warned when applying the cause.
    if kind in POD_OWNERS:
        template = read_template(kind, request.object)
        return Mutation(warnings=admit(template, POD_OWNERS[kind], surroundings, policy).warnings)
    if not any(profile.covers(surroundings.labels) for profile in policy.admission.profiles):
        return Mutation()
    stops = "new pods here will not be turned into batch pods: "
    if kind == LIMIT_RANGES.name:
        limit_range = LIMIT_RANGES.read(bytes(request.object))
        return Mutation(warnings=tuple(stops + obstacle for obstacle in range_obstacles(limit_range)))
    if kind == QUOTAS.name:
        quota = QUOTAS.read(bytes(request.object))
        return Mutation(warnings=(*(stops + obstacle for obstacle in quota_obstacles(quota)), *quota_effects(quota)))
    return Mutation()


def _answer(uid: str, mutation: Mutation) -> web.Response:
    response: dict[str, object] = {"uid": uid, "allowed": True}
    if mutation.patch:
        response |= {"patchType": "JSONPatch", "patch": base64.b64encode(msgspec.json.encode(mutation.patch)).decode()}
    if mutation.warnings:
        response["warnings"] = [printable(f"berthd: {warning}")[:_WARNING_CHARACTERS] for warning in mutation.warnings]
    return json_reply({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
