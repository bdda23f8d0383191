"""Keeps batch pods off nodes whose offer cannot be trusted, and off nodes from which relief would evict them."""

import math
from typing import ClassVar

import numpy as np
from msgspec import Struct

from berthd.decide.batch.calculator import Degraded, fresh_until, silent_after_seconds, why_degraded
from berthd.decide.batch.mid import offers_mid
from berthd.decide.batch.pressure import NodeLoad, load_on
from berthd.decide.batch.sync import ORIGIN_ANNOTATION, is_ours
from berthd.decide.batch.wording import describe_cause, describe_silence
from berthd.decide.filters.base import Filter
from berthd.decide.filters.room import room
from berthd.decide.refusal import Refusal
from berthd.decide.usage import Amounts
from berthd.model.batch.colocation import ColocationStrategy
from berthd.model.batch.colocation_node import asks_for_batch, asks_for_mid, batch_requests
from berthd.model.batch.relief_rules import ReliefRules
from berthd.model.formats.quantity import BATCH_CPU, CPU, MEMORY, MID_CPU, format_amount
from berthd.model.kinds import Change
from berthd.model.pod import Pod
from berthd.model.policy.root import Policy
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.table import Mask

_MARGIN_PERCENT = 2
"""Placement stays this far below relief's thresholds. A node filled to the brim is tipped over by any jitter."""
_NEW_USE = Change.NODES | Change.USAGE | Change.POD_LEFT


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


class AgentSilent(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.USAGE
    report_age_seconds: float
    limit_seconds: float

    def summary(self) -> str:
        return "nothing may be limiting batch pods there"

    def figures(self) -> str:
        return describe_silence(self.report_age_seconds, self.limit_seconds)


class NoMidOffer(Refusal, frozen=True):
    still_shown: bool

    def retry_on(self) -> Change:
        return Change.NODES | Change.USAGE if self.still_shown else Change.NODES

    def summary(self) -> str:
        return "no Mid capacity is on offer"

    def figures(self) -> str:
        leftover = "the Node's Mid figures are not berthd's, and are not trusted; " if self.still_shown else ""
        return f"{leftover}set mid_unallocated_percent or a static share under [batch]"


class WouldBeRelieved(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = _NEW_USE
    resource: str
    expected: int
    wanted: int
    limit: int

    @property
    def resolvable_by_preemption(self) -> bool:
        return self.wanted <= self.limit

    def summary(self) -> str:
        return f"{self.resource} use would be too near the relief threshold"

    def figures(self) -> str:
        expected, wanted, limit = (format_amount(self.resource, n) for n in (self.expected, self.wanted, self.limit))
        return f"{expected} used or promised + {wanted} for this pod is over the limit of {limit}"


class WouldStarve(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = _NEW_USE
    allowed_milli: int
    requested_milli: int
    needed_percent: int

    @property
    def resolvable_by_preemption(self) -> bool:
        return self.allowed_milli > 0

    def summary(self) -> str:
        return "suppression would starve it of cpu"

    def figures(self) -> str:
        allowed, requested = format_amount(CPU, self.allowed_milli), format_amount(CPU, self.requested_milli)
        return f"batch pods may use {allowed}, which is under {self.needed_percent}% of the {requested} requested"


def _trusted_until(state: NodeState, policy: Policy) -> float:
    """Return the time after which the node takes no batch pod, unless it reports again."""
    usage, strategy = state.usage, policy.colocation.for_node(state.node).strategy
    decides = is_ours(state.node, policy.colocation)
    if usage is None or usage.updated_at is None:
        # Koordinator takes its figures off a node with no report, so these are left over. Others may be set by hand.
        return -math.inf if decides or ORIGIN_ANNOTATION in state.node.annotations else math.inf
    silent_at = usage.updated_at + silent_after_seconds(usage, strategy)
    if not decides:
        return -math.inf if usage.enforces is False and not strategy.allow_unlimited_pods else silent_at
    if why_degraded(usage, strategy, usage.updated_at):
        return -math.inf
    return min(silent_at, fresh_until(usage.updated_at, strategy))


class _Offered(Filter):
    def __init__(self, session: Session) -> None:
        self._session = session

    def mask(self) -> Mask:
        policy = self._session.policy
        until = self._session.column((_Offered, policy), lambda state: _trusted_until(state, policy), np.float64)
        return until >= self._session.now

    def check(self, row: int) -> Refusal | None:
        state, policy, now = self._session.states[row], self._session.policy, self._session.now
        until = _trusted_until(state, policy)
        if until >= now:
            return None
        usage, strategy = state.usage, policy.colocation.for_node(state.node).strategy
        age = now - ((usage and usage.updated_at) or now)
        if is_ours(state.node, policy.colocation):
            cause = why_degraded(usage, strategy, now)
        elif until > -math.inf:
            cause = None
        else:
            cause = Degraded.NOT_ENFORCED if usage and usage.enforces is False else Degraded.NO_REPORT
        if cause is None and usage is not None:
            return AgentSilent(age, silent_after_seconds(usage, strategy))
        return NoOffer(cause or Degraded.NO_REPORT, age, strategy, BATCH_CPU in state.node.allocatable)

    def nearest(self, refused: Mask) -> int:
        still_shown = refused & (room(self._session, BATCH_CPU).share_per_unit > 0)
        return int((still_shown if still_shown.any() else refused).argmax())


def _has_mid_offer(state: NodeState, policy: Policy) -> bool:
    if not is_ours(state.node, policy.colocation):
        return True
    return offers_mid(policy.colocation.for_node(state.node).strategy, state.usage)


class _MidOffered(Filter):
    """Where berthd has taken over a node, Mid figures that it does not renew itself are left over from Koordinator."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def mask(self) -> Mask:
        policy = self._session.policy
        return self._session.column((_MidOffered, policy), lambda state: _has_mid_offer(state, policy), np.bool_)

    def check(self, row: int) -> Refusal | None:
        state = self._session.states[row]
        return None if _has_mid_offer(state, self._session.policy) else NoMidOffer(MID_CPU in state.node.allocatable)


class _KnownLoad(Struct, frozen=True, gc=False):
    stamp: int
    load: NodeLoad | None
    rules: ReliefRules


def _relief_refusal(load: NodeLoad, rules: ReliefRules, wanted: Amounts) -> Refusal | None:
    """Return why relief would evict a batch pod with these requests, once every batch pod uses what it requests."""
    limits = [(MEMORY, 1, rules.memory_threshold_percent)]
    if load.batch_allowed_milli is None or not rules.suppression_prevents_cpu_pressure:
        limits.append((CPU, 0, rules.cpu_threshold_percent))
    elif load.used[0] * 100 > load.capacity[0] * rules.cpu_threshold_percent:
        return WouldBeRelieved(CPU, load.used[0], wanted[0], load.capacity[0] * rules.cpu_threshold_percent // 100)
    for resource, line, percent in limits:
        limit = load.capacity[line] * (percent - _MARGIN_PERCENT) // 100
        expected = load.expected[line] + (load.surge_milli if resource == CPU else 0)
        if load.capacity[line] and expected + wanted[line] > limit:
            return WouldBeRelieved(resource, expected, wanted[line], limit)
    allowed_milli, requested_milli = load.batch_allowed_milli, load.batch_requested_milli + wanted[0]
    if not rules.evicts_starved_pods or allowed_milli is None:
        return None
    allowed_milli = max(allowed_milli - load.surge_milli, load.capacity[0] * rules.suppress_min_percent // 100)
    is_enough = allowed_milli * 100 >= requested_milli * rules.starved_target_percent
    return None if is_enough else WouldStarve(allowed_milli, requested_milli, rules.starved_target_percent)


class _SafeFromRelief(Filter):
    """Summing a node's pods is dear, so it is done only for nodes that pass all else, and kept until they change."""

    exact = False

    def __init__(self, session: Session, wanted: Amounts) -> None:
        self._session, self._wanted = session, wanted
        self._known: dict[int, _KnownLoad] = session.memo.get((_SafeFromRelief, session.policy), dict)

    def mask(self) -> Mask:
        return self._session.table.all_rows

    def check(self, row: int) -> Refusal | None:
        state, policy = self._session.states[row], self._session.policy
        known = self._known.get(row)
        if known is None or known.stamp != state.stamp:
            rules = policy.relief_for(state.node)
            known = self._known[row] = _KnownLoad(state.stamp, load_on(state, policy) if rules.enable else None, rules)
        return _relief_refusal(known.load, known.rules, self._wanted) if known.load else None


def batch_filter(session: Session, pod: Pod) -> list[Filter] | None:
    if not asks_for_batch(pod):
        return None
    filters: list[Filter] = [_Offered(session)]
    if asks_for_mid(pod):
        filters.append(_MidOffered(session))
    if session.policy.relief_pools.evicts_anywhere:
        filters.append(_SafeFromRelief(session, batch_requests(pod)))
    return filters
