"""Serves Volcano's extender verbs. No reply here may crash Volcano, whose versions disagree about their shapes.

`predicate` is the fit check, with Volcano's tentative placements charged. `preemptable` and `reclaimable` return every
candidate that the protections allow, and Volcano chooses among them. When they allow none, Volcano 1.11 and later asks
its next tier afresh, which is why no later plugin may pick victims.
"""

import time
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Raw

from berthd.actors.hub import Hub
from berthd.decide.filters.crowding import Crowded, crowded
from berthd.decide.placement.extender import points_among, verdict_on
from berthd.decide.preemption.extender import allowed_victims
from berthd.decide.refusal import Refusal, Unsupported
from berthd.model.formats.errors import BadInput
from berthd.model.formats.wire import decode
from berthd.web.common import BODY, json_reply
from berthd.web.extender.paced import PacedChecks, PodTooCostly
from berthd.web.extender.volcano_json import Call, NodeInfo, SessionOpening, Task
from berthd.web.extender.volcano_session import VolcanoSession, releasing

T = TypeVar("T")

_UNSCHEDULABLE, _UNRESOLVABLE = 2, 3
_ABSTAIN, _USE_MY_LIST = 0, 1
_LONGEST_SESSION_SECONDS = 600.0


def _required(value: T | None, key: str) -> T:
    if value is None:
        raise BadInput(f"the request has no `{key}`")
    return value


def _refusal_reply(refusal: Refusal, task: Task) -> dict[str, Any]:
    why = refusal.summary() if isinstance(refusal, Crowded) else str(refusal)
    code = _UNSCHEDULABLE if refusal.resolvable_by_preemption else _UNRESOLVABLE
    if len(task.task_role):
        return {"errorMessage": why, "status": why, "code": code}
    return {"errorMessage": why, "status": [{"Code": code, "Reason": why}]}


class VolcanoExtender:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._checks = hub, PacedChecks(hub)
        self._current: VolcanoSession | None = None

    def verbs(self) -> dict[str, Handler]:
        answers: dict[str, Callable[[Call], Any]] = {
            "prioritize": self._prioritize,
            "preemptable": self._victims,
            "reclaimable": self._reclaimable,
            "queueOverused": _queue_overused,
            "jobEnqueueable": _job_enqueueable,
            "jobEnqueued": lambda call: {},
            "jobReady": self._job_ready,
            "allocateFunc": self._allocated,
            "deallocateFunc": self._deallocated,
        }
        handlers = {verb: partial(self._answer, answer) for verb, answer in answers.items()}
        return {"onSessionOpen": self._open, "onSessionClose": self._close, "predicate": self._filter, **handlers}

    async def _answer(self, answer: Callable[[Call], Any], request: web.Request) -> web.Response:
        return await self._paced(answer, decode(request[BODY], Call))

    async def _filter(self, request: web.Request) -> web.Response:
        call = decode(request[BODY], Call)
        task, node = _required(call.task, "task"), _required(call.node, "node")
        if refusal := self._crowded(task, node):
            return json_reply(_refusal_reply(refusal, task))
        if self._checks.is_idle and self._session().surely_fits(task, node):
            return json_reply({})
        return await self._paced(lambda call: self._predicate(task, node), call)

    async def _paced(self, answer: Callable[[Call], Any], call: Call) -> web.Response:
        try:
            return json_reply(await self._checks.call(answer, call))
        except PodTooCostly:
            self._current = None  # It may be half synced. Volcano's next requests describe their nodes again.
            if call.task and call.node:  # After an error, Volcano would place the pod unchecked.
                return json_reply(_refusal_reply(Unsupported("so many terms or constraints in time"), call.task))
            raise

    def _session(self) -> VolcanoSession:
        hub, current, now = self._hub, self._current, time.time()
        if current and current.opened:
            is_alive = now - current.heard_at <= hub.policy.extender.session_expiry
            is_current = is_alive and now - current.session.now <= _LONGEST_SESSION_SECONDS
        else:
            pinned = current.session if current else None
            is_current = bool(
                pinned and pinned.snapshot is hub.snapshot and pinned.policy is hub.policy and now - pinned.now < 1
            )
        if current is None or not is_current:
            current = self._current = VolcanoSession(self._checks.session(), opened=False)
        current.heard_at = now
        return current

    async def _open(self, request: web.Request) -> web.Response:
        await self._checks.run(self._sync_session(decode(request[BODY], SessionOpening)))
        return web.Response()

    def _sync_session(self, opening: SessionOpening) -> Generator[None, None, None]:
        current = self._current = VolcanoSession(self._checks.session(), opened=True)
        for node in (opening.nodes or {}).values():
            if node and node.name in current.session.table.rows:
                current.sync_node(node)
            yield
        for job in filter(None, (opening.jobs or {}).values()):
            current.sync_job(job)
            yield

    async def _close(self, request: web.Request) -> web.Response:
        self._current = None
        return web.Response()

    def _predicate(self, task: Task, node: NodeInfo) -> dict[str, Any]:
        refusal = self._misfit(task, node)
        return _refusal_reply(refusal, task) if refusal else {}

    def _crowded(self, task: Task, node: NodeInfo) -> Refusal | None:
        rule = self._hub.policy.crowding
        return crowded(len(node.tasks or ()), rule) if task.best_effort and rule.volcano else None

    def _misfit(self, task: Task, node: NodeInfo) -> Refusal | None:
        current, pod = self._session(), task.read_pod()
        current.undo(pod.uid)
        session = current.sync_node(node)
        current.remember_fit(task)
        refusal = verdict_on(session, pod, node.name) if session else None
        if not (session and refusal and refusal.resolvable_by_preemption and node.idle) or node.idle.covers(pod):
            return refusal
        # Volcano knows that the pod does not fit yet: it is asking in order to pipeline it or to preempt.
        if len(node.capability):
            return None  # up to 1.7, a refusal would rule the node out for preemption
        return verdict_on(session, pod, node.name, releasing(session, node))

    def _prioritize(self, call: Call) -> dict[str, Any]:
        task, current, rule = _required(call.task, "task"), self._session(), self._hub.policy.crowding
        nodes, pod = [node for node in call.nodes or () if node], task.read_pod()
        current.undo(pod.uid)
        for node in nodes:
            if node.name in current.session.table.rows:
                current.sync_node(node)
        names = [node.name for node in nodes]
        points = dict(zip(names, points_among(current.session, pod, names).tolist(), strict=True))
        for node in nodes if rule.volcano else ():
            if not task.best_effort or len(node.tasks or ()) <= rule.avoid_above:
                points[node.name] += 1
        return {"nodeScore": points}

    def _reclaimable(self, call: Call) -> dict[str, Any]:
        """Answer `reclaimable`, and the two other verbs that Volcano 1.7 posts to its path."""
        if call.job is not None:
            return _job_enqueueable(call)
        return self._victims(call) if call.queue is None else _queue_overused(call)

    def _victims(self, call: Call) -> dict[str, Any]:
        """Return every task that may be evicted. Volcano intersects its plugins' lists, and then chooses."""
        evictor = _required(call.evictor, "evictor")
        tasks = [(raw, decode(raw, Task)) for raw in call.evictees or () if raw != Raw(b"null")]
        if not tasks:
            return {"status": _ABSTAIN}
        candidates = [task.read_pod() for _, task in tasks if task.preemptable]
        allowed = {pod.uid for pod in allowed_victims(self._session().session, evictor.read_pod(), candidates)}
        return {"status": _USE_MY_LIST, "victims": [raw for raw, task in tasks if task.pod_uid() in allowed]}

    def _job_ready(self, call: Call) -> dict[str, Any]:
        self._session().sync_job(_required(call.job, "job"))
        return {"status": True}

    def _allocated(self, call: Call) -> dict[str, Any]:
        task = _required(call.task, "task")
        self._session().place(task, task.node_name, announced=True)
        return {}

    def _deallocated(self, call: Call) -> dict[str, Any]:
        self._session().undo(_required(call.task, "task").pod_uid())
        return {}


def _queue_overused(call: Call) -> dict[str, Any]:
    return {"overused": False}


def _job_enqueueable(call: Call) -> dict[str, Any]:
    return {"status": _ABSTAIN}
