"""The queue controller writes the status of queue objects, reports invalid ones, and records each queue's past use."""

from collections.abc import Generator

import anyio

from berthd.actors.hub import Hub
from berthd.actors.messages import QUEUES, KubeEvent, StatusPart, Subject, TermChanged, first_few
from berthd.actors.pacing import DutyCycle
from berthd.cluster.port import Request, Verb, request
from berthd.decide.queues.demand import misspelt_resources
from berthd.decide.queues.shares import history_name, history_of, shares_of
from berthd.decide.queues.usage import usage_of
from berthd.model.formats.errors import printable
from berthd.model.formats.quantity import CPU, MEMORY, Resources, format_quantity
from berthd.model.queues.history import QUEUE_HISTORIES, QueueHistory
from berthd.model.queues.objects import ObjectTree
from berthd.model.queues.tree import QueueTree
from berthd.state.session import Session
from berthd.state.views import Memo

_TICK_SECONDS = 1.0
_REST_PER_WORKING_SECOND = 50
_SHORTEST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.25, 10.0
_WRITES_PER_PASS = 32
_SECONDS_BETWEEN_PASSES, _SECONDS_AFTER_A_FAILURE = 1.0, 5.0
"""A pass writes each object at most once, so busy queues cost the API server little."""
_RECORDINGS_PER_HALF_LIFE = 20
_SHORTEST_RECORDING_SECONDS, _LONGEST_RECORDING_SECONDS = 1.0, 60.0


async def run_queues(hub: Hub) -> None:
    publish_status, controller = hub.own_status("queues"), _QueueController(hub)
    async for messages in hub.inbox(QUEUES).batches(_TICK_SECONDS):
        if TermChanged() in messages:
            controller = _QueueController(hub)
        publish_status(await controller.reconcile(has_news=bool(messages)))
        await anyio.sleep(controller.passes.rest_seconds)


class _QueueController:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._memo = hub, Memo()
        self.passes = DutyCycle(_REST_PER_WORKING_SECOND, _LONGEST_REST_SECONDS, _SHORTEST_REST_SECONDS)
        self._unreviewed: list[str] = []
        """The objects that the present sweep has yet to compare with their status."""
        self._needs_sweep = True
        self._review_at = 0.0
        self._warned: dict[str, str] = {}
        self._record_at = 0.0
        self._history_problem = ""
        self._problems: list[str] = []

    async def reconcile(self, has_news: bool) -> StatusPart:
        hub = self._hub
        session = hub.session(self._memo)
        tree = session.queues
        if tree is None:
            return StatusPart()
        self._needs_sweep = self._needs_sweep or has_news
        if (self._unreviewed or self._needs_sweep) and session.now >= self._review_at:
            self._review_at = session.now + _SECONDS_BETWEEN_PASSES
            writes = await hub.pacer.run(self.passes.round(self._review(session, tree)))
            async with anyio.create_task_group() as tasks:
                for call in writes.values():
                    tasks.start_soon(self._write_status, call, session.now)
        if not session.policy.queues.usage_half_life:
            self._history_problem = ""
        elif hub.leading and session.now >= self._record_at:
            await self._record_use(session)
        problems = first_few([*filter(None, [self._history_problem]), *self._problems], "queues")
        source = tree.source.name if isinstance(tree, ObjectTree) else "file"
        return StatusPart({"source": source, "queues": len(tree.queues)}, problems)

    def _review(self, session: Session, tree: QueueTree) -> Generator[None, None, dict[str, Request]]:
        """Go on with the sweep over the objects, or begin one, and return the status writes that are needed."""
        if not self._unreviewed:
            self._needs_sweep = False
            self._problems = misspelt_resources(session)
            if isinstance(tree, ObjectTree):
                name = tree.source.kind.name
                self._problems += [printable(f"{name} {key}: {why}") for key, why in sorted(tree.problems.items())]
                self._unreviewed = list(tree.by_key)
        if not (isinstance(tree, ObjectTree) and self._hub.leading):
            self._unreviewed.clear()
            return {}
        self._warn(session, tree)
        return (yield from _status_writes(session, tree, self._unreviewed))

    def _warn(self, session: Session, tree: ObjectTree) -> None:
        kind = tree.source.kind
        for key, problem in tree.problems.items():
            if self._warned.get(key) != problem:
                subject = Subject(kind.name, key, session.snapshot.objects(kind)[key].uid, kind.api_version)
                effect = "; its queue takes no new pods" if key in tree.by_key else ""
                self._hub.send_event(KubeEvent(subject, "InvalidQueue", problem + effect, warning=True))
        self._warned = tree.problems

    async def _write_status(self, call: Request, now: float) -> None:
        if not (await self._hub.write("queue status", call)).ok:
            self._needs_sweep, self._review_at = True, now + _SECONDS_AFTER_A_FAILURE

    async def _record_use(self, session: Session) -> None:
        half_life, stored, name = session.policy.queues.usage_half_life, history_of(session), history_name(session)
        pause = min(max(half_life / _RECORDINGS_PER_HALF_LIFE, _SHORTEST_RECORDING_SECONDS), _LONGEST_RECORDING_SECONDS)
        self._record_at = session.now + pause
        before = stored or QueueHistory(session.now, {})
        manifest = before.advanced(usage_of(session).staying.by_path(), session.now, half_life).manifest(name)
        verb, key = (Verb.UPDATE, name) if stored else (Verb.CREATE, "")
        reply = await self._hub.write("queue history", request(verb, QUEUE_HISTORIES, key, manifest))
        is_absent = reply.status == 404 and stored is None
        advice = "usage_half_life has no effect until config/crds/queuehistories.yaml is applied"
        self._history_problem = advice if is_absent else ""


def _status_writes(session: Session, tree: ObjectTree, keys: list[str]) -> Generator[None, None, dict[str, Request]]:
    """Return the writes for the first of these objects whose status is out of date, and remove those looked at."""
    source, objects = tree.source, session.snapshot.objects(tree.source.kind)
    used, writes = usage_of(session).staying, dict[str, Request]()
    resources = {resource for _, resource in used}
    while keys and len(writes) < _WRITES_PER_PASS:
        yield
        key = keys.pop()
        if key not in tree.by_key:
            continue
        queue, found = tree.by_key[key], objects[key]
        in_use = {CPU: 0, MEMORY: 0, **{name: amount for name in resources if (amount := used.of(queue, name))}}
        share = shares_of(session).of(queue) if source.reports_share else {}
        if (found.reported_use, found.reported_share) != (in_use, share):
            # In a merge patch, null removes a resource that is no longer in use.
            patch = source.status_patch(
                {**dict.fromkeys(found.reported_use), **_quantities(in_use)}, _quantities(share)
            )
            writes[key] = request(Verb.MERGE_PATCH, source.kind, key, patch, source.status_subresource)
    return writes


def _quantities(amounts: Resources) -> dict[str, str]:
    return {resource: format_quantity(resource, amount) for resource, amount in sorted(amounts.items())}
