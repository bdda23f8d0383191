"""Remembers whose evictions the API server has refused, so that the preemptor chooses others and does not insist."""

from typing import NamedTuple

from berthd.model.backoff import backoff
from berthd.model.pod import Pod

_POD_SECONDS = 30.0
_FIRST_WORKLOAD_SECONDS, _LONGEST_WORKLOAD_SECONDS = 30.0, 600.0
_FIRST_NAMESPACE_SECONDS, _LONGEST_NAMESPACE_SECONDS = 2.0, 120.0
_DENIALS_BEFORE_NAMESPACE = 3
_MEMORY_SECONDS = 3600.0


class _Bar(NamedTuple):
    denials: int
    until: float


_NO_BAR = _Bar(0, 0.0)


def _workload_key(pod: Pod) -> str:
    return pod.owner.uid if pod.owner else pod.uid


class RefusedVictims:
    """The pods that may not be chosen now.

    A refusal spares its pod. A denial by an admission policy or webhook spares the pod's workload too, and after a few
    in a row its namespace, each time for twice as long.
    """

    def __init__(self) -> None:
        self._by_uid: dict[str, _Bar] = {}
        """By the uid of a pod or of its owner."""
        self._by_namespace: dict[str, _Bar] = {}
        self._now = 0.0

    def __contains__(self, pod: object) -> bool:
        if not (self._by_uid and isinstance(pod, Pod)):
            return False
        bars = self._by_uid.get(pod.uid), self._by_uid.get(_workload_key(pod)), self._by_namespace.get(pod.namespace)
        return any(bar and self._now < bar.until for bar in bars)

    def record_refused(self, victim: Pod, is_denial: bool, now: float) -> None:
        if not is_denial:
            self._by_uid[victim.uid] = _Bar(0, now + _POD_SECONDS)
            return
        bar = self._by_uid.get(_workload_key(victim), _NO_BAR)
        if bar.denials and now < bar.until:  # it was sent before the last denial was known, so it is no repeat
            return
        denials = bar.denials + 1
        seconds = backoff(denials, _FIRST_WORKLOAD_SECONDS, _LONGEST_WORKLOAD_SECONDS)
        self._by_uid[_workload_key(victim)] = _Bar(denials, now + seconds)
        denials = self._by_namespace.get(victim.namespace, _NO_BAR).denials + 1
        repeats = denials - _DENIALS_BEFORE_NAMESPACE + 1
        seconds = backoff(repeats, _FIRST_NAMESPACE_SECONDS, _LONGEST_NAMESPACE_SECONDS) if repeats > 0 else 0.0
        self._by_namespace[victim.namespace] = _Bar(denials, now + seconds)

    def record_evicted(self, victim: Pod) -> None:
        self._by_namespace.pop(victim.namespace, None)

    def sync(self, now: float) -> None:
        self._now, oldest = now, now - _MEMORY_SECONDS
        self._by_uid = {uid: bar for uid, bar in self._by_uid.items() if bar.until > (oldest if bar.denials else now)}
        self._by_namespace = {name: bar for name, bar in self._by_namespace.items() if bar.until > oldest}
