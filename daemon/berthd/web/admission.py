"""Serves the mutating webhook, which denies nothing and, in doubt, leaves the object unchanged."""

import base64
import logging

import msgspec
from aiohttp import web
from cachetools import TTLCache
from msgspec.structs import replace
from prometheus_client import Counter

from berthd.actors.hub import Hub
from berthd.decide.webhook import Mutation, PodReview, admit
from berthd.decide.webhook.conversion import quota_effects, quota_obstacles, range_obstacles, rules_of
from berthd.model.batch.profiles import COLOCATION_PROFILES
from berthd.model.formats.errors import BadInput, printable
from berthd.model.formats.wire import decode
from berthd.model.namespace_limits import LIMIT_RANGES, QUOTAS
from berthd.model.review import POD_OWNERS, Review, ReviewEnvelope, ReviewRequest, pod_in
from berthd.state.views import Memo
from berthd.web.common import BODY, MAY_READ, MEBIBYTE, Right, Route, json_reply

log = logging.getLogger(__name__)

_MAX_REVIEW_BYTES = 8 * MEBIBYTE
"""The API server takes objects of up to 3 MiB, and the review of an update holds two."""
_MAX_LOG_LINES, _LOG_WINDOW_SECONDS = 200, 600
"""Anybody may call the webhook, so it logs only this many different lines in that time."""
_WARNING_CHARACTERS = 256
"""The API server may cut a longer one."""


def admission_routes(hub: Hub) -> list[Route]:
    reviews = Counter("berthd_admission_reviews", "Webhook calls, by result.", ["result"], registry=hub.registry)
    changed, unchanged, malformed = (reviews.labels(result) for result in ("changed", "unchanged", "malformed"))

    logged: TTLCache[str, bool] = TTLCache(maxsize=_MAX_LOG_LINES, ttl=_LOG_WINDOW_SECONDS)

    def log_once(line: str) -> None:
        if (line := printable(line[:1000])) not in logged and len(logged) < logged.maxsize:
            logged[line] = True
            log.warning("%s", line)

    async def review(request: web.Request) -> web.Response:
        body = request[BODY]
        try:
            uid = decode(body, ReviewEnvelope).request.uid
        except BadInput as error:
            malformed.inc()
            raise BadInput(f"not an AdmissionReview: {error}") from None
        try:
            asked = decode(body, Review).request
            mutation = await hub.pacer.call(_review, hub, asked, uid, request[MAY_READ])
        except (BadInput, RecursionError) as error:
            malformed.inc()
            log_once(f"an admission review cannot be read: {error}")
            return _answer(uid, Mutation(warnings=(f"admitted unchanged, as the review cannot be read: {error}",)))
        for detail in mutation.withheld:
            log_once(f"admission in namespace {asked.namespace[:63]}: {detail}")
        (changed if mutation.patch else unchanged).inc()
        return _answer(uid, mutation)

    summary = "The admission webhook, for an AdmissionReview."
    return [Route("POST", "/v1/admission", review, Right.NONE, summary, max_body_bytes=_MAX_REVIEW_BYTES)]


def _review(hub: Hub, request: ReviewRequest, uid: str, may_read: bool) -> Mutation:
    kind, policy = request.kind.kind, hub.policy
    if request.sub_resource or request.operation not in (("CREATE",) if kind == "Pod" else ("CREATE", "UPDATE")):
        return Mutation()
    if hub.gate.dry_run:
        return Mutation(warnings=("admitted unchanged, as this berthd is a dry run and would bind nothing",))
    if not hub.synced.is_set():
        return Mutation(warnings=("admitted unchanged, as berthd is still starting",))
    if kind == "Pod" or kind in POD_OWNERS:
        review = PodReview(pod_in(kind, request.object), request.namespace, uid, may_read, POD_OWNERS.get(kind))
        mutation = admit(hub.session(Memo()), review)
        # Warnings about a controller's pods reach only that controller, so whoever applies the workload gets them too.
        return mutation if kind == "Pod" else replace(mutation, patch=())
    labels, profiles = rules_of(hub.snapshot, request.namespace).labels, hub.snapshot.objects(COLOCATION_PROFILES)
    is_covered = any(profile.covers(labels) for profile in policy.admission.profiles) or any(
        profile.namespaces.matches(labels) for profile in profiles.values()
    )
    if not (is_covered and policy.colocation.top.enable):
        return Mutation()
    # These warnings quote only the object under review, so every caller may have them.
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
