"""Pressure relief: which batch pods to evict from a node whose measured use stays too high.

Only reports count as evidence. Pressure is sustained once an unbroken run of them has shown it for long enough by the
reports' own times, so neither one high report nor the passing of time evicts anybody.
"""

from collections.abc import Sequence
from itertools import groupby

from msgspec import Struct

from berthd.decide.batch.pressure import Amounts, Pressure
from berthd.decide.eviction.budgets import Disruptions
from berthd.decide.eviction.protections import why_protected
from berthd.decide.steps import Cause
from berthd.model.batch.colocation_node import is_batch_pod, priority_class
from berthd.model.batch.usage import amounts_of, summed
from berthd.model.formats.quantity import CPU, MEMORY, format_amount
from berthd.model.formats.times import format_duration
from berthd.model.pod import Pod
from berthd.state.node_state import NodeState
from berthd.state.session import Session

_RESOURCES = (CPU, MEMORY)
_NEGLIGIBLE_PERCENT = 1
"""Where no eviction reaches the target, pods that together use less of the node than this are spared."""


class Victim(Struct, frozen=True, gc=False):
    pod: Pod
    used: Amounts


class Relief(Struct, frozen=True, gc=False):
    pressure: Pressure
    excess: Amounts
    """How far use is above the target; 0 for a resource that is not under sustained pressure."""
    victims: tuple[Victim, ...]
    held_back: str
    """Why a pod that would have been chosen was not."""

    @property
    def reaches_target(self) -> bool:
        return _covers(self.victims, self.excess)


def _total(victims: Sequence[Victim]) -> Amounts:
    return summed(victim.used for victim in victims)


def _less(need: Amounts, freed: Amounts) -> Amounts:
    return max(need[0] - freed[0], 0), max(need[1] - freed[1], 0)


def _covers(victims: Sequence[Victim], need: Amounts) -> bool:
    return _less(need, _total(victims)) == (0, 0)


def _importance(victim: Victim) -> tuple[bool, int]:
    return priority_class(victim.pod) != "koord-free", victim.pod.shape.priority


def _size(victim: Victim, need: Amounts) -> float:
    return sum(used / needed for used, needed in zip(victim.used, need, strict=True) if needed)


def _largest_first(peers: Sequence[Victim], need: Amounts) -> list[Victim]:
    """Enough of them to cover `need`."""
    left, chosen, short = list(peers), [], need

    def merit(victim: Victim) -> tuple[float, float]:
        return sum(min(victim.used[i], short[i]) / need[i] for i in (0, 1) if need[i]), _size(victim, need)

    while short != (0, 0):
        chosen.append(max(left, key=merit))
        left.remove(chosen[-1])
        short = _less(short, chosen[-1].used)
    return chosen


def _without_spares(chosen: list[Victim], need: Amounts) -> list[Victim]:
    for victim in sorted(chosen, key=_importance, reverse=True):
        if _covers(others := [each for each in chosen if each is not victim], need):
            chosen = others
    return chosen


def choose_victims(candidates: Sequence[Victim], need: Amounts) -> list[Victim]:
    """Victims that free `need`, which all candidates together must cover. None of them can be spared.

    Each level of importance, from the top, gives only what all the levels below it could not. Among equals the pod
    that started last goes, since it has the least work to lose.
    """
    ordered = sorted(candidates, key=lambda each: (_importance(each), -(each.pod.started_at or 0), each.pod.key))
    levels = [list(peers) for _, peers in groupby(ordered, _importance)]
    chosen: list[Victim] = []
    while levels:
        peers = levels.pop()
        below = [victim for level in levels for victim in level]
        chosen += _largest_first(peers, _less(need, _total(chosen + below)))
    chosen = _without_spares(chosen, need)
    for position, victim in enumerate(chosen):  # a smaller pod may do as well
        others = chosen[:position] + chosen[position + 1 :]
        short = _less(need, _total(others))
        able = [each for each in ordered if _covers([each], short) and _importance(each) <= _importance(victim)]
        chosen[position] = min((each for each in able if each not in others), key=lambda each: _size(each, need))
    return sorted(_without_spares(chosen, need), key=lambda each: (_importance(each), -_size(each, need)))


def _needed(excess: Amounts, capacity: Amounts, candidates: Sequence[Victim]) -> Amounts:
    cpu, memory = (
        over if over <= available else max(available - whole * _NEGLIGIBLE_PERCENT // 100, 0)
        for over, whole, available in zip(excess, capacity, _total(candidates), strict=True)
    )
    return cpu, memory


def relieve(session: Session, state: NodeState, pressure: Pressure, budgets: Disruptions) -> Relief | None:
    """What to evict, least important first, which is spent from `budgets`. None unless the pressure is sustained."""
    section = session.policy.relief
    pressed = pressure.sustained(section)
    if not pressed or state.usage is None:
        return None
    measured, targets = state.usage.pods, (section.cpu_target_percent, section.memory_target_percent)
    cpu, memory = (pressure.used[i] - pressure.capacity[i] * targets[i] // 100 if i in pressed else 0 for i in (0, 1))
    candidates = [
        Victim(pod, amounts_of(measured[pod.key]))
        for pod in state.pods.values()
        if pod.key in measured and is_batch_pod(pod) and not why_protected(session, Cause.PRESSURE, pod)
    ]
    held_back = ""
    while True:  # each round that does not end the loop drops a candidate
        victims = choose_victims(candidates, _needed((cpu, memory), pressure.capacity, candidates))
        allowed = []
        for victim in victims:
            if refusal := budgets.refusal(victim.pod):
                held_back = str(refusal)
                candidates.remove(victim)
            else:
                budgets.spend(victim.pod)
                allowed.append(victim)
        if len(allowed) == len(victims):
            return Relief(pressure, (cpu, memory), tuple(victims), held_back)
        for victim in allowed:
            budgets.spend(victim.pod, -1)


def describe_pressure(relief: Relief) -> str:
    pressure, clauses = relief.pressure, []
    for i, resource in enumerate(_RESOURCES):
        if relief.excess[i] and (since := pressure.since[i]) is not None:
            used, capacity = pressure.used[i], pressure.capacity[i]
            clauses.append(
                f"{resource} use is {format_amount(resource, used)} of {format_amount(resource, capacity)} "
                f"({used / capacity:.0%}), has been over the threshold for "
                f"{format_duration(pressure.reported_at - since)}, and is "
                f"{format_amount(resource, relief.excess[i])} above the target"
            )
    return "; ".join(clauses)


def describe_eviction(relief: Relief, victim: Victim, node: str) -> str:
    freed = " and ".join(
        f"{format_amount(resource, victim.used[i])} {resource}"
        for i, resource in enumerate(_RESOURCES)
        if relief.excess[i]
    )
    return f"Evicted to relieve {node}, where {describe_pressure(relief)}. This batch pod used {freed}."
