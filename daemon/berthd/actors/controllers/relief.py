"""Pressure relief: follows each node's reports, and evicts batch pods where the pressure lasts."""

from collections.abc import Generator

import anyio

from berthd.actors.hub import Hub
from berthd.actors.messages import RELIEF, StatusPart, first_few
from berthd.decide.batch.pressure import Pressure, pressure_on
from berthd.decide.eviction.budgets import Disruptions
from berthd.decide.refusal import SetAside
from berthd.decide.relief import Relief, describe_eviction, describe_pressure, relieve
from berthd.decide.steps import Cause, Evict
from berthd.model.formats.errors import printable
from berthd.state.changes import changed_rows
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.snapshot import Snapshot
from berthd.state.views import Memo

_TICK_SECONDS = 1.0
_PAUSE_SECONDS = 0.1


async def run_relief(hub: Hub) -> None:
    await hub.synced.wait()
    reliever = _Reliever(hub)
    publish_status = hub.own_status("relief")
    async for _ in hub.inbox(RELIEF).batches(_TICK_SECONDS):
        if hub.policy.relief.enable:
            await reliever.evict(await hub.pacer.run(reliever.review()))
        else:
            reliever.forget()
        publish_status(reliever.status())
        await anyio.sleep(_PAUSE_SECONDS)


class _Reliever:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._memo = hub, Memo()
        self._snapshot = Snapshot()
        self._pressed: dict[str, Pressure] = {}
        self._stuck: dict[str, str] = {}
        """Why a node under sustained pressure was not relieved."""

    def forget(self) -> None:
        self._snapshot, self._pressed, self._stuck = Snapshot(), {}, {}

    def review(self) -> Generator[None, None, list[tuple[str, Evict]]]:
        session = self._hub.session(self._memo)
        budgets, steps = Disruptions(session), []
        for name, pressure in list(self._pressed.items()):
            if session.now - pressure.reported_at > session.policy.relief.max_report_age or not session.state(name):
                del self._pressed[name]
                self._stuck.pop(name, None)
        before, self._snapshot = self._snapshot, session.snapshot
        for row in changed_rows(before, session.snapshot):
            state = session.states[row]
            name, earlier = state.node.name, before.state(state.node.name)
            if earlier is not None and earlier.usage is state.usage:  # a report evicts on arrival, or never
                continue
            with session.isolated("relieving", name) as isolation:
                if relief := self._judge(session, state, budgets):
                    for victim in relief.victims:
                        note = describe_eviction(relief, victim, name)
                        steps.append((name, Evict(victim.pod.key, victim.pod.uid, Cause.PRESSURE, note)))
            if isolation.fault:
                self._stuck[name] = str(SetAside(isolation.fault))
            yield
        return steps

    def _judge(self, session: Session, state: NodeState, budgets: Disruptions) -> Relief | None:
        name, section = state.node.name, session.policy.relief
        self._stuck.pop(name, None)
        pressure = pressure_on(state, self._pressed.pop(name, None), section, session.now)
        if pressure is None or not session.policy.manages(state.node):
            return None
        self._pressed[name] = pressure
        relief = relieve(session, state, pressure, budgets)
        if relief and not relief.reaches_target:
            because = relief.held_back or "its batch pods use too little"
            self._stuck[name] = f"{describe_pressure(relief)}; evictions cannot reach the target: {because}"
        return relief

    async def evict(self, steps: list[tuple[str, Evict]]) -> None:
        """Each in a group of its own: some relief is better than none."""
        if not steps or not self._hub.leading:
            return
        outcomes = await self._hub.submit([(step,) for _, step in steps], until_written=True)
        for (name, _), outcome in zip(steps, outcomes, strict=True):
            if not outcome.ok:
                self._stuck[name] = outcome.refused or outcome.failures[0].why

    def status(self) -> StatusPart:
        pressed = [
            {
                "node": name,
                "cpuMilli": pressure.used[0],
                "memoryBytes": pressure.used[1],
                "forSeconds": round(pressure.reported_at - min(at for at in pressure.since if at is not None), 1),
                "why": self._stuck.get(name, ""),
            }
            for name, pressure in sorted(self._pressed.items())
        ]
        stuck = [printable(f"node {name} stays under pressure: {why}") for name, why in sorted(self._stuck.items())]
        problems = first_few(stuck, "nodes under pressure")
        return StatusPart({"enabled": self._hub.policy.relief.enable, "pressedNodes": pressed}, problems)
