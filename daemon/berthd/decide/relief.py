"""Chooses the batch pods to evict from a node that is short of CPU or memory, or on which they are starved of CPU.

Terms: a node is *pressed* when its use is above a threshold, and evictions bring it down to a lower *target*. Batch
pods are *starved* when suppression leaves them a small share of the CPU that they request.

Invariants: only reports count as evidence, so the passing of time evicts nobody. Memory is relieved at once, since the
kernel will not wait; the other two only after an unbroken run of reports. A pod goes only if all the less important
ones would not be enough.

Example: a node of 128Gi uses 110Gi, over its threshold of 85%. The target of 75% needs 14Gi freed. A driver uses 15Gi
and three executors 8Gi each. The driver alone would do, but it is more important, so two executors go.

When CPU and memory are both pressed the choice is greedy: no victim could be spared, but a smaller set may exist. A
driver stays if the other pods bring the node under the threshold, even if not to the target.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from berthd.decide.batch.pressure import Pressure, measured_use
from berthd.decide.eviction.budgets import Disruptions
from berthd.decide.eviction.protections import why_protected
from berthd.decide.steps import Cause
from berthd.decide.usage import MEASURED, Amounts
from berthd.model.annotations import pod_annotation
from berthd.model.batch.colocation_node import CLASS_LABEL, asks_for_mid, batch_requests, is_batch_pod
from berthd.model.batch.relief_rules import ReliefRules
from berthd.model.batch.usage import summed
from berthd.model.formats.quantity import CPU, format_amount
from berthd.model.formats.times import format_duration
from berthd.model.job_roles import driver_uids
from berthd.model.pod import Pod
from berthd.state.node_state import NodeState
from berthd.state.session import Session

_EVICTION_PRIORITY = pod_annotation("koordinator.sh/eviction-priority")
_SUB_PRIORITY_LABEL = "koordinator.sh/priority"
_NEGLIGIBLE_PERCENT = 1
"""Where no eviction reaches the target, pods that together use less of the node than this are left alone."""


class Importance(NamedTuple):
    """Orders batch pods for eviction. The least goes first, and earlier fields decide before later ones."""

    is_mid: bool
    eviction_priority: int
    is_above_free_class: bool
    is_driver: bool
    priority: int
    sub_priority: int


class Victim(Struct, frozen=True, gc=False):
    pod: Pod
    used: Amounts
    importance: Importance


class ReliefEviction(Struct, frozen=True, gc=False):
    pod: Pod
    cause: Cause
    why: str
    """The node's state and the pod's part in it, with the figures."""
    after_seconds: float
    """How much longer the reports must show that state. Above 0 only where `relieve` was asked to look ahead."""


class Relief(Struct, frozen=True, gc=False):
    evictions: tuple[ReliefEviction, ...] = ()
    unresolved: str = ""
    """What the evictions leave wrong on the node, and why."""


def _whole_number(text: str | None) -> int:
    with suppress(ValueError):
        return int(text or 0)
    return 0


def importance_of(pod: Pod, is_driver: bool) -> Importance:
    return Importance(
        is_mid=asks_for_mid(pod),
        eviction_priority=_whole_number(pod.annotations.get(_EVICTION_PRIORITY)),
        is_above_free_class=pod.labels.get(CLASS_LABEL) != "koord-free",
        is_driver=is_driver,
        priority=pod.shape.priority,
        sub_priority=_whole_number(pod.labels.get(_SUB_PRIORITY_LABEL)),
    )


def _total(victims: Sequence[Victim]) -> Amounts:
    return summed(victim.used for victim in victims)


def _less(need: Amounts, freed: Amounts) -> Amounts:
    return max(need[0] - freed[0], 0), max(need[1] - freed[1], 0)


def _covers(victims: Sequence[Victim], need: Amounts) -> bool:
    return _less(need, _total(victims)) == (0, 0)


def _size(victim: Victim, need: Amounts) -> float:
    return sum(used / needed for used, needed in zip(victim.used, need, strict=True) if needed)


def _largest_first(peers: Sequence[Victim], need: Amounts) -> list[Victim]:
    """Return enough of these equally important pods to cover `need`."""
    left, chosen, short = list(peers), [], need

    def merit(victim: Victim) -> tuple[float, float]:
        return sum(min(victim.used[i], short[i]) / need[i] for i in (0, 1) if need[i]), _size(victim, need)

    while short != (0, 0):
        chosen.append(max(left, key=merit))
        left.remove(chosen[-1])
        short = _less(short, chosen[-1].used)
    return chosen


def _without_needless(chosen: list[Victim], need: Amounts) -> list[Victim]:
    for victim in sorted(chosen, key=attrgetter("importance"), reverse=True):
        if _covers(others := [other for other in chosen if other is not victim], need):
            chosen = others
    return chosen


def choose_victims(candidates: Sequence[Victim], need: Amounts) -> list[Victim]:
    """Return victims that free `need`, which all candidates together must cover. None of them is needless.

    Each level of importance, from the top, gives only what all the levels below it could not. Among equals the pod
    that started last goes, since it has the least work to lose.
    """
    ordered = sorted(candidates, key=lambda other: (other.importance, -(other.pod.started_at or 0), other.pod.key))
    levels = [list(peers) for _, peers in groupby(ordered, attrgetter("importance"))]
    chosen: list[Victim] = []
    while levels:
        peers = levels.pop()
        below = [victim for level in levels for victim in level]
        chosen += _largest_first(peers, _less(need, _total(chosen + below)))
    chosen = _without_needless(chosen, need)
    for position, victim in enumerate(chosen):  # a smaller pod may do as well
        others = chosen[:position] + chosen[position + 1 :]
        short = _less(need, _total(others))
        able = [other for other in ordered if _covers([other], short) and other.importance <= victim.importance]
        chosen[position] = min((other for other in able if other not in others), key=lambda other: _size(other, need))
    return sorted(_without_needless(chosen, need), key=lambda other: (other.importance, -_size(other, need)))


def _is_kept_for_last(victim: Victim) -> bool:
    """Return whether the pod is a driver that has not asked to go early. Its whole job would end with it."""
    return victim.importance.is_driver and victim.importance.eviction_priority >= 0


def _evictable(
    candidates: Sequence[Victim], excess: Amounts, negligible: Amounts, budgets: Disruptions
) -> tuple[list[Victim], str]:
    """Choose victims for as much of the excess as may be freed, and spend their budgets.

    Also returns why a pod that would have been chosen was not.
    """
    candidates, held_back = list(candidates), ""
    while True:  # each round that does not end the loop drops a candidate
        cpu, memory = (
            over if over <= available else max(available - ignored, 0)
            for over, ignored, available in zip(excess, negligible, _total(candidates), strict=True)
        )
        victims, allowed = choose_victims(candidates, (cpu, memory)), []
        for victim in victims:
            if refusal := budgets.refusal(victim.pod):
                held_back = str(refusal)
                candidates.remove(victim)
            else:
                budgets.spend(victim.pod)
                allowed.append(victim)
        if len(allowed) == len(victims):
            return victims, held_back
        for victim in allowed:
            budgets.spend(victim.pod, -1)


def _above(pressure: Pressure, percents: tuple[int, int], lines: Sequence[int]) -> Amounts:
    load = pressure.load
    cpu, memory = (load.used[i] - load.capacity[i] * percents[i] // 100 if i in lines else 0 for i in (0, 1))
    return cpu, memory


def _describe_pressure(pressure: Pressure, excess: Amounts) -> str:
    clauses = []
    for line, resource in enumerate(MEASURED):
        if excess[line] and (since := pressure.since[line]) is not None:
            used, capacity = pressure.load.used[line], pressure.load.capacity[line]
            lasted = pressure.reported_at - since
            over = f"has been over the threshold for {format_duration(lasted)}" if lasted else "is over the threshold"
            clauses.append(
                f"{resource} use is {format_amount(resource, used)} of {format_amount(resource, capacity)} "
                f"({used / capacity:.0%}), {over}, and is {format_amount(resource, excess[line])} above the target"
            )
    return "; ".join(clauses)


def _relieve_pressure(
    candidates: Sequence[Victim],
    pressure: Pressure,
    lines: Sequence[int],
    rules: ReliefRules,
    budgets: Disruptions,
    after_seconds: float,
) -> Relief:
    excess = _above(pressure, (rules.cpu_target_percent, rules.memory_target_percent), lines)
    over_threshold = _above(pressure, (rules.cpu_threshold_percent, rules.memory_threshold_percent), lines)
    cpu_capacity, memory_capacity = pressure.load.capacity
    negligible = cpu_capacity * _NEGLIGIBLE_PERCENT // 100, memory_capacity * _NEGLIGIBLE_PERCENT // 100
    workers = [victim for victim in candidates if not _is_kept_for_last(victim)]
    victims, held_back = _evictable(workers, excess, negligible, budgets)
    if len(workers) < len(candidates) and not _covers(victims, over_threshold):
        for victim in victims:
            budgets.spend(victim.pod, -1)
        victims, held_back = _evictable(candidates, excess, negligible, budgets)
    elif len(workers) < len(candidates):
        excess_left = _less(excess, _total(victims))
        held_back = held_back or (
            "a job's driver stays while the node is under the threshold" if any(excess_left) else ""
        )
    state = _describe_pressure(pressure, excess)

    def eviction(victim: Victim) -> ReliefEviction:
        used = " and ".join(f"{format_amount(MEASURED[i], victim.used[i])} {MEASURED[i]}" for i in lines)
        return ReliefEviction(victim.pod, Cause.PRESSURE, f"{state}. This batch pod used {used}", after_seconds)

    because = held_back or "its batch pods use too little"
    unresolved = "" if _covers(victims, excess) else f"{state}; evictions cannot reach the target: {because}"
    return Relief(tuple(map(eviction, victims)), unresolved)


def _relieve_starvation(
    candidates: Sequence[Victim], pressure: Pressure, rules: ReliefRules, budgets: Disruptions, after_seconds: float
) -> Relief:
    """Evict until the pods that stay get the target share of their requests.

    A driver stays: this is done so that pods can run elsewhere, and a driver would take its job down instead.
    """
    allowed_milli, requested_milli = pressure.load.batch_allowed_milli or 0, pressure.load.batch_requested_milli
    excess = max(requested_milli - allowed_milli * 100 // rules.starved_target_percent, 0), 0
    by_request = [
        Victim(victim.pod, (batch_requests(victim.pod)[0], 0), victim.importance)
        for victim in candidates
        if not _is_kept_for_last(victim)
    ]
    victims, held_back = _evictable(by_request, excess, (0, 0), budgets)
    lasted = pressure.reported_at - (pressure.starved_since or pressure.reported_at)
    state = (
        f"suppression leaves batch pods {format_amount(CPU, allowed_milli)} of the "
        f"{format_amount(CPU, requested_milli)} cpu that they request ({allowed_milli / requested_milli:.0%})"
        + (f", and has for {format_duration(lasted)}" if lasted else "")
    )
    why = f"{state}. This pod is starved, and may run elsewhere"
    evictions = tuple(ReliefEviction(victim.pod, Cause.BATCH_STARVED, why, after_seconds) for victim in victims)
    because = held_back or "the others are jobs' drivers, are protected, or are not measured yet"
    return Relief(evictions, "" if _covers(victims, excess) else f"{state}; evictions cannot end that: {because}")


def relieve(
    session: Session, state: NodeState, pressure: Pressure, budgets: Disruptions, look_ahead: bool = False
) -> Relief:
    """Return what to evict, least important first, and spend it from `budgets`.

    With `look_ahead`, pressure that has not lasted long enough yet is answered as it will be if it does.
    """
    if state.usage is None:
        return Relief()
    rules, drivers = session.policy.relief_for(state.node), driver_uids(state.pods.values())
    candidates = [
        Victim(pod, used, importance_of(pod, pod.uid in drivers))
        for pod in state.pods.values()
        if is_batch_pod(pod) and (used := measured_use(state.usage, pod)) is not None
        if not why_protected(session, Cause.PRESSURE, pod)
    ]
    waits = {
        line: max(since + needed_seconds - pressure.reported_at, 0.0)
        for line, (since, needed_seconds) in enumerate(zip(pressure.since, (rules.sustained_for, 0.0), strict=True))
        if since is not None
    }
    relief = Relief()
    if due := [line for line, wait_seconds in waits.items() if not wait_seconds]:
        relief = _relieve_pressure(candidates, pressure, due, rules, budgets, 0.0)
    if relief.evictions:  # the next report shows whether the others still starve
        return relief
    if pressure.starved_since is not None:
        needed_seconds = rules.sustained_for if rules.starved_for is None else rules.starved_for
        wait_seconds = max(pressure.starved_since + needed_seconds - pressure.reported_at, 0.0)
        if look_ahead or not wait_seconds:
            movable = [victim for victim in candidates if not why_protected(session, Cause.BATCH_STARVED, victim.pod)]
            starved = _relieve_starvation(movable, pressure, rules, budgets, wait_seconds)
            return Relief(starved.evictions, relief.unresolved or starved.unresolved)
    if look_ahead and len(due) < len(waits):
        return _relieve_pressure(candidates, pressure, list(waits), rules, budgets, max(waits.values()))
    return relief


def eviction_note(eviction: ReliefEviction) -> str:
    """Word the Event that the pod gets."""
    return f"Evicted to relieve {eviction.pod.node}, where {eviction.why}."
