"""The gang actor: writes the status of PodGroups, and ends deadlocks between broken gangs."""

import logging
import time
from collections import Counter
from collections.abc import Generator
from typing import Any

import anyio

from berthd.actors.hub import Hub, StatusPart, first_few
from berthd.actors.mailbox import Address
from berthd.actors.notices import KubeEvent, Subject
from berthd.actors.pacing import Stopwatch
from berthd.actors.scheduler.actor import WAITING
from berthd.cluster.port import NOT_SENT, Verb, request
from berthd.decide.gangs.members import Gang
from berthd.decide.gangs.refusals import GangDoesNotFit
from berthd.decide.pod_group_status import StatusChange, status_changes
from berthd.decide.preemption.deadlock import break_deadlock, broken_gangs
from berthd.decide.steps import Transaction
from berthd.model.formats.times import format_time
from berthd.model.groups import POD_GROUP_KINDS, VOLCANO_GROUPS, GroupName
from berthd.state.session import Session
from berthd.state.views import Memo

log = logging.getLogger(__name__)

GANGS: Address[None] = Address("gangs")

_TICK_SECONDS = 0.25
_PAUSE_PER_WORKING_SECOND = 20
_LONGEST_PAUSE_SECONDS = 5.0
_DEADLOCK_CHECK_SECONDS = 1.0
_BROKEN_GRACE_SECONDS = 3.0
"""A job that is being deleted looks broken for a moment."""
_WRITE_AGAIN_SECONDS = 10.0
"""A write that the watch does not show by then is made again."""
_WRITES_PER_PASS = 64
_CONCURRENT_WRITES = 4


async def run_gangs(hub: Hub) -> None:
    gangs = _Gangs(hub)
    hub.status["gangs"] = lambda: gangs.status()
    async for _ in hub.inbox(GANGS).batches(_TICK_SECONDS):
        if hub.leading and any(hub.snapshot.objects(kind) for kind in POD_GROUP_KINDS):
            await gangs.look()
        else:
            gangs = _Gangs(hub)


class _Gangs:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._memo = hub, Memo()
        self._seen: tuple[object, ...] = ()
        self._look_at = self._checked_at = 0.0
        self._written: dict[GroupName, tuple[StatusChange, float]] = {}
        self._broken_since: dict[GroupName, float] = {}
        self._warned: dict[GroupName, str] = {}
        self._fault = ""

    async def look(self) -> None:
        hub, stopwatch = self._hub, Stopwatch()
        session, waiting = hub.session(self._memo), hub.read(WAITING)
        if session.now < self._look_at:
            return
        seen = session.snapshot, session.policy, waiting
        if self._written or not self._seen or any(new is not old for new, old in zip(seen, self._seen, strict=True)):
            self._seen = seen
            await self._write_all(await hub.pacer.run(stopwatch.timing(status_changes(session, waiting))), session.now)
        if session.now - self._checked_at >= _DEADLOCK_CHECK_SECONDS:
            self._checked_at = session.now
            if group := await hub.pacer.run(stopwatch.timing(self._find_deadlock(session))):
                self._broken_since.clear()
                await hub.submit([group], until_written=True)
        self._look_at = time.time() + min(stopwatch.seconds * _PAUSE_PER_WORKING_SECOND, _LONGEST_PAUSE_SECONDS)

    def _find_deadlock(self, session: Session) -> Generator[None, None, Transaction | None]:
        """Also notes which gangs are broken, and warns of each once."""
        waiting, now, stuck = self._hub.read(WAITING), session.now, []
        broken = yield from broken_gangs(session)
        self._broken_since = {gang.name: self._broken_since.get(gang.name, now) for gang in broken}
        self._warned = {name: note for name, note in self._warned.items() if name in self._broken_since}
        for gang in broken:
            seconds, pending = now - self._broken_since[gang.name], gang.pending(session)
            if seconds >= _BROKEN_GRACE_SECONDS and gang.name not in self._warned:
                self._warn(session, gang)
            has_no_room = any(isinstance(each.refusal, GangDoesNotFit) for p in pending if (each := waiting.get(p.uid)))
            is_helped = any(pod.uid in session.snapshot.reservations for pod in pending)
            if has_no_room and not is_helped and seconds >= session.policy.queues.gang_deadlock_after:
                stuck.append(gang)
        return (yield from break_deadlock(session, stuck)) if session.policy.preemption.enable else None

    def _warn(self, session: Session, gang: Gang) -> None:
        kind, group = gang.name[0], gang.group
        missing = group.members_short(gang.counted(session))
        note = f"gang {group.key} is broken: it has {len(gang.placed)} members on nodes, and needs {missing} more"
        self._warned[gang.name] = note
        subject = Subject(kind.name, group.key, group.uid, kind.api_version)
        self._hub.events.send(KubeEvent(subject, "GangBroken", note, warning=True))

    async def _write_all(self, changes: list[StatusChange], now: float) -> None:
        self._written = {each.name: known for each in changes if (known := self._written.get(each.name))}
        self._fault = self._fault if changes else ""
        due = [
            each
            for each in changes
            if not ((known := self._written.get(each.name)) and known[0] == each and now < known[1])
        ]
        due.sort(key=lambda each: each.status.phase == each.group.phase)  # controllers wait for phases alone
        unsent = iter(due[:_WRITES_PER_PASS])

        async def write() -> None:
            for change in unsent:
                self._written[change.name] = change, now + _WRITE_AGAIN_SECONDS
                await self._write(change, now)

        async with anyio.create_task_group() as tasks:
            for _ in range(_CONCURRENT_WRITES):
                tasks.start_soon(write)

    async def _write(self, change: StatusChange, now: float) -> None:
        (kind, key), patch = change.name, _patch(change, now)
        reply = await self._hub.gate.send(request(Verb.MERGE_PATCH, kind, key, patch, "status"))
        if reply.status == 404:  # Volcano's CRD has no status subresource
            reply = await self._hub.gate.send(request(Verb.MERGE_PATCH, kind, key, patch))
        if not reply.ok and reply.status not in (NOT_SENT, 404, 409):
            self._fault = f"writing the status of PodGroup {key} failed: {reply.message}"
            log.warning("%s", self._fault)

    def status(self) -> StatusPart:
        groups = (group for kind in POD_GROUP_KINDS for group in self._hub.snapshot.objects(kind).values())
        details = {
            "phases": dict(Counter(group.phase or "Pending" for group in groups)),
            "broken": sorted(key for _, key in self._broken_since),
        }
        broken = first_few(sorted(self._warned.values()), "broken gangs")
        return StatusPart(details, (self._fault, *broken) if self._fault else broken)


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
