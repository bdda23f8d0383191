"""Serves kube-scheduler's extender verbs.

kube-scheduler filters the next pod before it has bound the last, so a filter's answer promises nothing. Room is
taken at bind, through the allocator. A bind that finds it gone is refused, and kube-scheduler retries that pod.
"""

import time
from collections.abc import Generator
from functools import lru_cache
from typing import Any

import anyio
import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Raw, Struct, field

from berthd.actors.hub import Hub
from berthd.actors.messages import WAKER, TurnedAway
from berthd.decide.filters.volumes import has_unbound_claims
from berthd.decide.placeholders import reservations_for
from berthd.decide.placement.extender import points_among, refusals_among, session_for_unseen, verdict_on
from berthd.decide.preemption.extender import victims_refusal
from berthd.decide.refusal import Refusal
from berthd.decide.steps import Bind, Reserve
from berthd.model.formats.errors import BadInput
from berthd.model.formats.manifests import key_in
from berthd.model.formats.wire import ObjectMeta, decode
from berthd.model.node import NODES
from berthd.model.pod import Pod, read_pod
from berthd.state.session import Session
from berthd.web.common import BODY, error_reply, json_reply
from berthd.web.extender.paced import PacedChecks
from berthd.web.extender.peers import FORWARDED, NOT_THE_LEADER, forward_to_leader

_TOP_PRIORITY = 10
_CYCLE_SECONDS = 0.02
_WATCH_LAG_SECONDS = 2.0
"""How long bind waits for a pod or node that kube-scheduler has seen first; its own timeout is 5 s."""
_STANDBY = "this berthd is a standby and reached no leader; see [extender] peers"


_pod_in = lru_cache(maxsize=1)(read_pod)


class _NodeList(Struct):
    items: list[Raw] | None = None


class _Victim(Struct):
    uid: str = field(default="", name="UID")
    metadata: ObjectMeta | None = None


class _Victims(Struct, rename="pascal"):
    pods: list[_Victim] | None = None
    violations: int = field(default=0, name="NumPDBViolations")


class _Call(Struct, rename="pascal"):
    pod: Raw = Raw()
    nodes: _NodeList | None = None
    node_names: list[str] | None = None
    node_name_to_victims: dict[str, _Victims | None] | None = None
    node_name_to_meta_victims: dict[str, _Victims | None] | None = None

    def read_pod(self) -> Pod:
        if len(self.pod) <= len(b"null"):
            raise BadInput("the request has no `Pod`")
        return _pod_in(bytes(self.pod))

    def offered(self) -> dict[str, bytes | None]:
        """Return the candidate nodes' names, each with its JSON if that was sent."""
        if self.node_names is not None:
            return dict.fromkeys(self.node_names)
        return {key_in(NODES, raw): raw for raw in map(bytes, (self.nodes.items if self.nodes else None) or ())}


class _BindCall(Struct, rename="pascal"):
    pod_name: str
    pod_namespace: str
    node: str
    pod_uid: str = field(default="", name="PodUID")


class _Priority(Struct, rename="pascal", gc=False):
    host: str
    score: int


class KubeExtender:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._checks = hub, PacedChecks(hub)
        self._filtered: tuple[Pod, Session] | None = None

    def verbs(self) -> dict[str, Handler]:
        return {
            "kube/filter": self._filter,
            "kube/prioritize": self._prioritize,
            "kube/preempt": self._preempt,
            "kube/bind": self._bind,
        }

    async def _forward(self, request: web.Request, body: bytes) -> web.Response | None:
        """On a standby, return the leader's answer. Only the leader knows the holds, and only it may add one."""
        if self._hub.leading:
            return None
        if FORWARDED in request.headers:
            return error_reply(NOT_THE_LEADER, "this berthd is a standby too")
        answer = await forward_to_leader(self._hub.policy.extender, request.path, body)
        return None if answer is None else web.Response(body=answer, content_type="application/json")

    async def _filter(self, request: web.Request) -> web.Response:
        hub, body = self._hub, request[BODY]
        call = decode(body, _Call)
        pod, offered = call.read_pod(), call.offered()
        if answer := await self._forward(request, body):
            return answer
        if not hub.synced.is_set():
            return json_reply({"Error": "berthd is still listing the cluster"})
        session, refusals, passing = await self._checks.run(self._check_nodes(pod, offered))
        self._filtered = pod, session
        needs_hold = passing and has_unbound_claims(session, pod)
        if needs_hold and (why := await self._reserve(session, pod, passing[0], bytes(call.pod))):
            return json_reply({"Error": why})
        if refusals and not passing:
            hub.inbox(WAKER).offer(TurnedAway(pod.key, pod.uid, tuple(refusals)))
        reply: dict[str, Any] = {
            # kube-scheduler counts equal reasons, so these carry no node's own figures.
            "FailedNodes": {
                name: refusal.summary() for name, refusal in refusals.items() if refusal.resolvable_by_preemption
            },
            "FailedAndUnresolvableNodes": {
                name: refusal.summary() for name, refusal in refusals.items() if not refusal.resolvable_by_preemption
            },
        }
        if call.node_names is not None:
            return json_reply(reply | {"NodeNames": passing})
        return json_reply(reply | {"Nodes": {"items": [Raw(offered[name] or b"") for name in passing]}})

    def _check_nodes(
        self, pod: Pod, offered: dict[str, bytes | None]
    ) -> Generator[None, None, tuple[Session, dict[str, Refusal], list[str]]]:
        """Return the refusals and the passing nodes: only one, if the pod has held room or unbound claims."""
        session = self._checks.session()
        refusals = yield from _refusals(session, pod, offered)
        passing = [name for name in offered if name not in refusals] if refusals else list(offered)
        passing = [held.node for held in reservations_for(session, pod) if held.node in passing][:1] or passing
        if passing and has_unbound_claims(session, pod):
            passing = [passing[points_among(session, pod, passing).argmax()]]
        return session, refusals, passing

    async def _reserve(self, session: Session, pod: Pod, node: str, manifest: bytes) -> str:
        """Hold room now. kube-scheduler binds volumes before it calls bind, which ties the pod to this node."""
        expires_at = session.now + session.policy.extender.claim_hold
        step = Reserve(pod.key, pod.uid, node, expires_at, for_extender=True, manifest=manifest)
        (outcome,) = await self._hub.submit([(step,)])
        return outcome.refused

    async def _prioritize(self, request: web.Request) -> web.Response:
        call = decode(request[BODY], _Call)
        pod, names = call.read_pod(), list(call.offered())
        points = await self._checks.call(
            lambda: points_among(self._session_of_filter(pod) or self._checks.session(), pod, names)
        )
        scores = np.rint(points * (_TOP_PRIORITY / points.max(initial=1.0))).astype(np.int64).tolist()
        return json_reply(list(map(_Priority, names, scores)))

    def _session_of_filter(self, pod: Pod) -> Session | None:
        """Return the session that has just filtered this pod. As in a scheduling cycle, the two share a snapshot."""
        filtered, self._filtered = self._filtered, None
        if filtered is None or filtered[0] is not pod:
            return None
        session = filtered[1]
        return (
            session
            if time.time() - session.now < _CYCLE_SECONDS and session.table is self._hub.snapshot.table
            else None
        )

    async def _preempt(self, request: web.Request) -> web.Response:
        call = decode(request[BODY], _Call)
        return json_reply({"NodeNameToMetaVictims": await self._checks.run(_useful_victims(self._checks, call))})

    async def _bind(self, request: web.Request) -> web.Response:
        body = request[BODY]
        call = decode(body, _BindCall)
        return await self._forward(request, body) or json_reply({"Error": await self._bind_here(call)})

    async def _bind_here(self, call: _BindCall) -> str:
        hub, key = self._hub, f"{call.pod_namespace}/{call.pod_name}"
        if not hub.leading or hub.gate.dry_run:
            return "berthd is in a dry run" if hub.leading else _STANDBY
        with anyio.move_on_after(_WATCH_LAG_SECONDS):
            while not (hub.snapshot.pod(key, call.pod_uid or None) and call.node in hub.snapshot.table.rows):
                await anyio.sleep(0.005)
        pod = hub.snapshot.pod(key, call.pod_uid or None)
        if pod is None:
            return f"berthd has not seen pod {key} with uid {call.pod_uid}"
        if pod.node:
            return "" if pod.node == call.node else f"pod {key} is already bound to {pod.node}"
        (outcome,) = await hub.submit([(Bind(key, pod.uid, call.node, for_extender=True),)], until_written=True)
        if outcome.unconfirmed:  # a false success would strand the pod
            return "the API server has not confirmed the binding; berthd keeps trying"
        return outcome.refused or "; ".join(failure.why for failure in outcome.failures)


def _refusals(
    session: Session, pod: Pod, offered: dict[str, bytes | None]
) -> Generator[None, None, dict[str, Refusal]]:
    refusals = yield from refusals_among(session, pod, list(offered))
    # A node known by name alone passes here, since bind checks it.
    for name, raw in offered.items() if any(offered.values()) else ():
        if raw and name not in session.table.rows:
            if refusal := verdict_on(session_for_unseen(session, NODES.read(raw), ()), pod, name):
                refusals[name] = refusal
            yield
    return refusals


def _may_preempt(session: Session, pod: Pod, node: str, victim_uids: list[str]) -> bool:
    if (state := session.state(node)) is None:
        return True
    victims = [other for other in state.pods.values() if other.uid in victim_uids]
    gone = [other for other in state.pods.values() if other.uid in victim_uids or other.leaving]
    return not (victims_refusal(session, pod, node, victims) or verdict_on(session, pod, node, gone))


def _useful_victims(checks: PacedChecks, call: _Call) -> Generator[None, None, dict[str, Any]]:
    """Return kube-scheduler's victims, for the nodes where they may be evicted and the pod would then fit."""
    session, pod, kept = checks.session(), call.read_pod(), {}
    for node, victims in (call.node_name_to_meta_victims or call.node_name_to_victims or {}).items():
        uids = [
            victim.metadata.uid if victim.metadata else victim.uid
            for victim in (victims.pods if victims else None) or ()
        ]
        if victims and uids and _may_preempt(session, pod, node, uids):
            kept[node] = {"Pods": [{"UID": uid} for uid in uids], "NumPDBViolations": victims.violations}
        yield
    return kept
