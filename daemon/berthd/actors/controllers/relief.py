"""Pressure relief follows each node's reports, and evicts batch pods that press on services or that starve."""

import time
from collections.abc import Generator

import anyio

from berthd.actors.hub import Hub
from berthd.actors.messages import RELIEF, RELIEVED, StatusPart, first_few
from berthd.decide.batch.pressure import Pressure, pressure_on
from berthd.decide.eviction.budgets import Disruptions
from berthd.decide.refusal import SetAside
from berthd.decide.relief import ReliefEviction, eviction_note, relieve
from berthd.decide.steps import Evict
from berthd.model.formats.errors import printable
from berthd.model.formats.times import format_micro_time
from berthd.model.replies.events import ReliefRecord
from berthd.state.changes import changed_rows
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.snapshot import Snapshot
from berthd.state.views import Memo

_TICK_SECONDS = 1.0
_PAUSE_SECONDS = 0.1
_REMEMBERED_EVICTIONS = 1000


async def run_relief(hub: Hub) -> None:
    await hub.synced.wait()
    reliever = _Reliever(hub)
    publish_status = hub.own_status("relief")
    async for _ in hub.inbox(RELIEF).batches(_TICK_SECONDS):
        if hub.policy.relief_pools.evicts_anywhere:
            await reliever.evict(await hub.pacer.run(reliever.review()))
        else:
            reliever.forget()
        publish_status(reliever.status())
        await anyio.sleep(_PAUSE_SECONDS)


class _Reliever:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._memo = hub, Memo()
        self._snapshot, self._publish_records = Snapshot(), hub.own(RELIEVED)
        self._pressed: dict[str, Pressure] = {}
        self._stuck: dict[str, str] = {}
        """Why a node under sustained pressure was not relieved."""

    def forget(self) -> None:
        self._snapshot, self._pressed, self._stuck = Snapshot(), {}, {}

    def review(self) -> Generator[None, None, list[ReliefEviction]]:
        session = self._hub.session(self._memo)
        budgets, evictions = Disruptions(session), list[ReliefEviction]()
        for name, pressure in list(self._pressed.items()):
            known = session.state(name)
            if not known or session.now - pressure.reported_at > session.policy.relief_for(known.node).max_report_age:
                del self._pressed[name]
                self._stuck.pop(name, None)
        before, self._snapshot = self._snapshot, session.snapshot
        for row in changed_rows(before, session.snapshot):
            state = session.states[row]
            name, earlier = state.node.name, before.state(state.node.name)
            if earlier is not None and earlier.usage is state.usage:  # a report evicts on arrival, or never
                continue
            with session.isolated("relieving", name) as isolation:
                evictions += self._judge(session, state, budgets)
            if isolation.fault:
                self._stuck[name] = str(SetAside(isolation.fault))
            yield
        return evictions

    def _judge(self, session: Session, state: NodeState, budgets: Disruptions) -> tuple[ReliefEviction, ...]:
        name, policy = state.node.name, session.policy
        self._stuck.pop(name, None)
        before = self._pressed.pop(name, None)
        if not policy.manages(state.node) or (pressure := pressure_on(state, before, policy, session.now)) is None:
            return ()
        self._pressed[name] = pressure
        relief = relieve(session, state, pressure, budgets)
        if relief.unresolved:
            self._stuck[name] = relief.unresolved
        return relief.evictions

    async def evict(self, evictions: list[ReliefEviction]) -> None:
        """Submit each eviction as a transaction of its own, since some relief is better than none."""
        if not evictions or not self._hub.leading:
            return
        steps = [Evict(one.pod.key, one.pod.uid, one.cause, eviction_note(one)) for one in evictions]
        outcomes = await self._hub.submit([(step,) for step in steps], until_written=True)
        at, dry_run, records = format_micro_time(time.time()), self._hub.gate.dry_run, []
        for eviction, outcome in zip(evictions, outcomes, strict=True):
            pod = eviction.pod
            if outcome.ok:
                records.append(ReliefRecord(at, pod.key, pod.node, eviction.cause.event_reason, eviction.why, dry_run))
            else:
                self._stuck[pod.node] = outcome.refused or outcome.failures[0].why
        self._publish_records((*records, *self._hub.read(RELIEVED))[:_REMEMBERED_EVICTIONS])

    def status(self) -> StatusPart:
        pressed = [
            {
                "node": name,
                "cpuMilli": pressure.load.used[0],
                "memoryBytes": pressure.load.used[1],
                "forSeconds": round(pressure.reported_at - pressure.began_at, 1),
                "starved": pressure.starved_since is not None,
                "why": self._stuck.get(name, ""),
            }
            for name, pressure in sorted(self._pressed.items())
        ]
        stuck = [printable(f"node {name} stays under pressure: {why}") for name, why in sorted(self._stuck.items())]
        problems = first_few(stuck, "nodes under pressure")
        return StatusPart({"enabled": self._hub.policy.relief_pools.evicts_anywhere, "pressedNodes": pressed}, problems)
