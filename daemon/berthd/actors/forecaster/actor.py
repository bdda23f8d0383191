"""The forecaster records each node's use where the policy sets a risk, and hands the histories to the cache.

The batch calculator, `plan` and `explain` then find them in the snapshot. A standby keeps histories too. The leader
also stores each on its Node now and then, so that a restart loses little.
"""

import math
import time
from collections.abc import Generator, Iterator
from typing import assert_never

import anyio.lowlevel
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from berthd.actors.hub import Hub
from berthd.actors.messages import (
    CACHE,
    FORECASTER,
    WRITER,
    HistoriesRecorded,
    PolicyChanged,
    SnapshotChanged,
    StatusPart,
    TermChanged,
    Write,
)
from berthd.cluster.port import Verb, request
from berthd.decide.batch.calculator import figures, why_degraded
from berthd.decide.batch.forecast import stored_history
from berthd.decide.batch.recorder import CALIBRATIONS_PER_STEP, PoolRisk, Recorder, step_seconds
from berthd.decide.batch.sync import OWNER_ANNOTATION
from berthd.model.batch.history import HISTORY_ANNOTATION, UsageHistory, write_history
from berthd.model.node import NODES, Node
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.snapshot import Snapshot
from berthd.state.store import EMPTY, Version

_TICK_SECONDS = 1.0
_STORED_EVERY_HORIZONS = 0.5
_STORED_AT_ONCE_SHARE = 0.05
"""A peak or margin that has risen by this much of the capacity is stored at once, since losing it would not be safe."""
_HISTORIES_PER_MESSAGE = 100
_WRITES_PER_TICK = 20
"""Keeps the first histories of a large cluster from crowding out its batch figures."""
_ALARMING_RISK_FACTOR = 2


async def run_forecaster(hub: Hub) -> None:
    await hub.synced.wait()
    forecaster, publish_status = _Forecaster(hub), hub.own_status("forecast")
    hub.registry.register(_RiskMetrics(forecaster))
    async for messages in hub.inbox(FORECASTER).batches(_TICK_SECONDS):
        for message in messages:
            match message:
                case PolicyChanged() | TermChanged():
                    forecaster.reset()
                case SnapshotChanged():
                    pass  # `record` finds the nodes that changed
                case _:
                    assert_never(message)
        await hub.pacer.run(forecaster.record())
        if await hub.pacer.call(forecaster.calibrate):
            publish_status(_status(forecaster.risks))
        await forecaster.send_histories()
        forecaster.store_histories()


def _status(risks: list[PoolRisk]) -> StatusPart:
    problems = (
        f"batch {risk.resource} in pool {risk.pool} has been offered at a risk of {risk.observed_percent:.2g}%, "
        f"and the policy asks for {risk.asked_percent:g}%"
        for risk in risks
        if (risk.observed_percent or 0) > _ALARMING_RISK_FACTOR * risk.asked_percent
    )
    return StatusPart({"pools": risks}, tuple(problems))


def _is_worth_storing(history: UsageHistory, node: Node) -> bool:
    stored = stored_history(node)
    if (
        stored is None
        or abs(history.stepped_at - stored.stepped_at) >= history.horizon_seconds * _STORED_EVERY_HORIZONS
    ):
        return True
    for new, old, capacity in zip(history.resources, stored.resources, node.capacity_nanos, strict=True):
        new_margin, old_margin = (past.calibration.margin_share if past.calibration else 0 for past in (new, old))
        if new.peak - old.peak + (new_margin - old_margin) * capacity > capacity * _STORED_AT_ONCE_SHARE:
            return True
    return False


class _Forecaster:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._recorder = hub, Recorder()
        self._seen: Version[NodeState] = EMPTY
        self._reviews_all = True
        self._calibrate_at = self._store_at = -math.inf
        self._unsent: dict[str, None] = {}
        self._unstored: dict[str, None] = {}
        """Both are nodes, in the order in which their histories changed or went."""
        self.risks: list[PoolRisk] = []

    def reset(self) -> None:
        self._reviews_all, self._calibrate_at = True, -math.inf

    def record(self) -> Generator[None, None, None]:
        """Take in the new reports."""
        before, policy = self._seen, self._hub.policy
        nodes = self._seen = self._hub.snapshot.facts.nodes
        if not (self._reviews_all or policy.colocation.predicts_anywhere):
            return
        names = dict.fromkeys((*before, *nodes)) if self._reviews_all else nodes.changed_since(before)
        self._reviews_all = False
        del before  # it would keep every replaced report in memory until this pass ends
        session = Session(Snapshot(), policy, time.time())
        for name in names:
            with session.isolated("recording the use of", name):
                self._record_node(name, nodes.get(name), session)
            yield

    def _record_node(self, name: str, state: NodeState | None, session: Session) -> None:
        policy = session.policy
        layered = policy.colocation.for_node(state.node) if state and policy.manages(state.node) else None
        if state is None or layered is None or not layered.strategy.predicts:
            if self._recorder.history(name) or (state and self._has_stored_history(state.node)):
                self._recorder.forget(name)
                self._unsent[name] = None
            return
        if state.usage is None or why_degraded(state.usage, layered.strategy, session.now):
            return
        if self._recorder.record_report(state, state.usage, layered):
            self._unsent[name] = None
            history = self._recorder.history(name)
            if history and history.stepped_at == state.usage.updated_at:
                terms = figures(state.with_history(history), policy, session.now).terms
                if terms:
                    self._recorder.record_offer(state, terms, policy)

    def _has_stored_history(self, node: Node) -> bool:
        """Return whether the Node has a history that this berthd wrote, and not one that serves another pool."""
        own_mark = self._hub.policy.election.lease_key(self._hub.policy.cluster)
        return HISTORY_ANNOTATION in node.annotations and node.annotations.get(OWNER_ANNOTATION) == own_mark

    def calibrate(self) -> bool:
        """Calculate the pools' margins and risks again if that is due, and return whether it was."""
        if time.monotonic() < self._calibrate_at and not self._recorder.has_uncalibrated_pool:
            return False
        colocation = self._hub.policy.colocation
        shortest_step = min(map(step_seconds, (colocation.top, *(pool.strategy for pool in colocation.pools))))
        self._calibrate_at = time.monotonic() + shortest_step / CALIBRATIONS_PER_STEP
        self._unsent |= dict.fromkeys(self._recorder.calibrate())
        self.risks = self._recorder.risks()
        return True

    async def send_histories(self) -> None:
        names = list(self._unsent)
        self._unstored |= self._unsent
        self._unsent = {}
        for start in range(0, len(names), _HISTORIES_PER_MESSAGE):
            some = names[start : start + _HISTORIES_PER_MESSAGE]
            await self._hub.inbox(CACHE).send(HistoriesRecorded({name: self._recorder.history(name) for name in some}))
            await anyio.lowlevel.checkpoint()

    def store_histories(self) -> None:
        """Write the histories that are far from what their Nodes show. A lost write is made again at the next step."""
        if not self._hub.leading or time.monotonic() < self._store_at:
            return
        writes = 0
        for name in list(self._unstored):
            state, history = self._seen.get(name), self._recorder.history(name)
            if state and (
                _is_worth_storing(history, state.node) if history else HISTORY_ANNOTATION in state.node.annotations
            ):
                patch = {"metadata": {"annotations": {HISTORY_ANNOTATION: history and write_history(history)}}}
                write = Write("usage history", request(Verb.MERGE_PATCH, NODES, name, patch, "status"))
                if writes == _WRITES_PER_TICK or not self._hub.inbox(WRITER).offer(write):
                    break
                writes += 1
                self._store_at = time.monotonic() + _TICK_SECONDS
            del self._unstored[name]


class _RiskMetrics(Collector):
    def __init__(self, forecaster: _Forecaster) -> None:
        self._forecaster = forecaster

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, description, field in (
            ("overload_risk_asked", "The risk of overload that the policy asks for.", "asked_percent"),
            ("overload_risk_observed", "Steps that a fully used offer would have overloaded.", "observed_percent"),
            ("prediction_margin", "The share of capacity that is kept free above the expected peak.", "margin_percent"),
        ):
            family = GaugeMetricFamily(f"berthd_batch_{name}_ratio", description, labels=("pool", "resource"))
            for risk in self._forecaster.risks:
                if (percent := getattr(risk, field)) is not None:
                    family.add_metric((risk.pool, risk.resource), percent / 100)
            yield family
