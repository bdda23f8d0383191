"""Keeps batch pods off nodes whose offer cannot be trusted, whatever figures the Node still shows."""

import math
from typing import ClassVar

import numpy as np

from berthd.decide.batch.calculator import Degraded, fresh_until, why_degraded
from berthd.decide.batch.pressure import Amounts, pressure_on
from berthd.decide.batch.sync import is_ours
from berthd.decide.batch.wording import describe_cause
from berthd.decide.filters.base import Filter
from berthd.decide.filters.room import room
from berthd.decide.refusal import Refusal
from berthd.model.batch.colocation import ColocationStrategy
from berthd.model.batch.colocation_node import asks_for_batch
from berthd.model.formats.quantity import BATCH_CPU
from berthd.model.kinds import Change
from berthd.model.pod import Pod
from berthd.model.policy.root import Policy
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.table import Mask


class NoOffer(Refusal, frozen=True):
    cause: Degraded
    report_age_seconds: float
    strategy: ColocationStrategy
    still_shown: bool

    def retry_on(self) -> Change:
        # Where the figures are gone, a new report changes the Node; there is no need to wake for every other report.
        return Change.NODES | Change.USAGE if self.still_shown else Change.NODES

    def summary(self) -> str:
        return "no batch capacity is on offer"

    def figures(self) -> str:
        return describe_cause(self.cause, self.report_age_seconds, self.strategy)


class UnderPressure(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.USAGE | Change.POD_LEFT | Change.TIME
    used: Amounts
    capacity: Amounts

    def summary(self) -> str:
        return "measured use is over the relief threshold"

    def figures(self) -> str:
        cpu, memory = (used / max(whole, 1) for used, whole in zip(self.used, self.capacity, strict=True))
        return f"{cpu:.0%} of cpu and {memory:.0%} of memory in use"


def _offered_until(state: NodeState, policy: Policy) -> float:
    if not is_ours(state.node, policy.colocation):
        return math.inf
    usage, strategy = state.usage, policy.colocation.for_node(state.node).strategy
    if usage is None or usage.updated_at is None:
        return -math.inf
    return -math.inf if why_degraded(usage, strategy, usage.updated_at) else fresh_until(usage.updated_at, strategy)


class _Offered(Filter):
    def __init__(self, session: Session) -> None:
        self._session = session

    def mask(self) -> Mask:
        policy = self._session.policy
        until = self._session.column((_Offered, policy), lambda state: _offered_until(state, policy), np.float64)
        return until >= self._session.now

    def check(self, row: int) -> Refusal | None:
        state, policy, now = self._session.states[row], self._session.policy, self._session.now
        if _offered_until(state, policy) >= now:
            return None
        strategy = policy.colocation.for_node(state.node).strategy
        age = now - ((state.usage and state.usage.updated_at) or now)
        cause = why_degraded(state.usage, strategy, now) or Degraded.STALE
        return NoOffer(cause, age, strategy, BATCH_CPU in state.node.allocatable)

    def nearest(self, refused: Mask) -> int:
        return int((refused * (1 + (room(self._session, BATCH_CPU).share_per_unit > 0))).argmax())


class _Unpressed(Filter):
    """Refuses nodes under pressure, where a new batch pod would only be evicted again."""

    exact = False

    def __init__(self, session: Session) -> None:
        self._session = session

    def mask(self) -> Mask:
        return self._session.table.everywhere()

    def check(self, row: int) -> Refusal | None:
        pressure = pressure_on(self._session.states[row], None, self._session.policy.relief, self._session.now)
        return UnderPressure(pressure.used, pressure.capacity) if pressure else None


def batch_filter(session: Session, pod: Pod) -> list[Filter] | None:
    if not asks_for_batch(pod):
        return None
    return [_Offered(session), _Unpressed(session)] if session.policy.relief.enable else [_Offered(session)]
