"""The PodGroup controller writes each PodGroup's status, and warns of gangs that are broken."""

from collections import Counter as Tally
from collections.abc import Generator
from typing import Any

import anyio
from msgspec import Struct

from berthd.actors.hub import Hub
from berthd.actors.messages import (
    POD_GROUPS,
    WAITING,
    ActorStatus,
    KubeEvent,
    StatusPart,
    Subject,
    TermChanged,
    about,
    first_few,
)
from berthd.actors.pacing import DutyCycle
from berthd.cluster.port import Verb, request
from berthd.decide.gangs.members import Gang, broken_gangs
from berthd.decide.pod_group_status import PENDING, StatusChange, status_changes
from berthd.model.formats.times import format_time
from berthd.model.groups import POD_GROUP_KINDS, VOLCANO_GROUPS, GroupName, PodGroup
from berthd.state.session import Session
from berthd.state.store import Version
from berthd.state.views import Memo

_TICK_SECONDS = 1.0
_REST_PER_WORKING_SECOND = 20
_SHORTEST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.15, 5.0
_BROKEN_GRACE_SECONDS = 3.0
"""A job that is being deleted looks broken for a moment."""
_WRITE_AGAIN_SECONDS = 10.0
"""A write that the watch does not show by then is made again."""
_WRITES_PER_PASS = 64
_TOPIC = "PodGroup status"


async def run_pod_groups(hub: Hub) -> None:
    publish_status, controller = hub.own_status("gangs"), _PodGroups(hub)
    async for messages in hub.inbox(POD_GROUPS).batches(_TICK_SECONDS):
        has_groups = any(hub.snapshot.objects(kind) for kind in POD_GROUP_KINDS)
        if TermChanged() in messages or not has_groups:
            controller = _PodGroups(hub)
        if hub.leading and has_groups and (messages or controller.has_work_left):
            await controller.reconcile()
        publish_status(controller.status())
        await anyio.sleep(controller.passes.rest_seconds)


class _GangsStatus(Struct, frozen=True):
    groups: tuple[Version[PodGroup], ...]
    broken: tuple[GroupName, ...]
    warnings: tuple[str, ...]

    def render(self) -> StatusPart:
        phases = Tally(group.phase or "Pending" for of_kind in self.groups for group in of_kind.values())
        details = {"phases": dict(phases), "broken": sorted(key for _, key in self.broken)}
        return StatusPart(details, first_few(sorted(self.warnings), "broken gangs"))


class _PodGroups:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._memo = hub, Memo()
        self.passes = DutyCycle(_REST_PER_WORKING_SECOND, _LONGEST_REST_SECONDS, _SHORTEST_REST_SECONDS)
        self._written: dict[GroupName, tuple[StatusChange, float]] = {}
        """The writes that the watch does not show yet, each with the time at which it is made again."""
        self._broken_since: dict[GroupName, float] = {}
        self._warned: dict[GroupName, str] = {}
        self._has_applicants = False
        """Whether a group is `Pending`, which the passing of time alone can change."""

    @property
    def has_work_left(self) -> bool:
        return self._has_applicants or bool(self._written) or len(self._warned) < len(self._broken_since)

    async def reconcile(self) -> None:
        session = self._hub.session(self._memo)
        changes = await self._hub.pacer.run(self.passes.round(self._review(session)))
        self._written = {change.name: known for change in changes if (known := self._written.get(change.name))}
        due = [change for change in changes if not self._is_awaited(change, session.now)]
        due.sort(key=lambda change: change.status.phase == change.group.phase)  # controllers wait for phases alone
        async with anyio.create_task_group() as tasks:
            for change in due[:_WRITES_PER_PASS]:
                self._written[change.name] = change, session.now + _WRITE_AGAIN_SECONDS
                tasks.start_soon(self._write, change, session.now)

    def status(self) -> ActorStatus:
        groups = tuple(self._hub.snapshot.objects(kind) for kind in POD_GROUP_KINDS)
        return _GangsStatus(groups, tuple(self._broken_since), tuple(self._warned.values()))

    def _review(self, session: Session) -> Generator[None, None, list[StatusChange]]:
        """Warn once of each broken gang, and return the statuses that differ from what they should be."""
        broken = yield from broken_gangs(session)
        self._broken_since = {gang.name: self._broken_since.get(gang.name, session.now) for gang in broken}
        self._warned = {name: note for name, note in self._warned.items() if name in self._broken_since}
        for gang in broken:
            if session.now - self._broken_since[gang.name] >= _BROKEN_GRACE_SECONDS and gang.name not in self._warned:
                self._warn(session, gang)
        self._has_applicants = any(
            group.phase == PENDING for group in session.snapshot.objects(VOLCANO_GROUPS).values()
        )
        return (yield from status_changes(session, self._hub.read(WAITING)))

    def _warn(self, session: Session, gang: Gang) -> None:
        kind, group = gang.name[0], gang.group
        missing = group.members_short(gang.counted(session))
        note = f"gang {group.key} is broken: it has {len(gang.placed)} members on nodes, and needs {missing} more"
        self._warned[gang.name] = note
        is_object = kind in POD_GROUP_KINDS and not group.is_declared_by_pods
        subject = Subject(kind.name, group.key, group.uid, kind.api_version) if is_object else about(gang.placed[0])
        self._hub.send_event(KubeEvent(subject, "GangBroken", note, warning=True))

    def _is_awaited(self, change: StatusChange, now: float) -> bool:
        written, again_at = self._written.get(change.name, (None, 0.0))
        return written == change and now < again_at

    async def _write(self, change: StatusChange, now: float) -> None:
        (kind, key), patch = change.name, _patch(change, now)
        reply = await self._hub.write(_TOPIC, request(Verb.MERGE_PATCH, kind, key, patch, "status"))
        if reply.status == 404:  # Volcano's CRD has no status subresource
            await self._hub.write(_TOPIC, request(Verb.MERGE_PATCH, kind, key, patch))


def _patch(change: StatusChange, now: float) -> dict[str, Any]:
    wanted = change.status
    status: dict[str, Any] = {"phase": wanted.phase}
    if change.name[0] is VOLCANO_GROUPS:
        status |= {"running": wanted.running, "succeeded": wanted.succeeded, "failed": wanted.failed}
        if wanted.unschedulable != change.group.status.unschedulable:
            condition = {"type": "Unschedulable", "status": "True", "reason": "NotEnoughResources"}
            condition |= {"message": wanted.unschedulable, "lastTransitionTime": format_time(now)}
            status["conditions"] = [condition] if wanted.unschedulable else None
    return {"metadata": {"uid": change.group.uid}, "status": status} if change.group.uid else {"status": status}
