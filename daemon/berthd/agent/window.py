"""Averages use over a sliding window, in memory that does not grow with the window."""

from collections import defaultdict, deque
from collections.abc import Container

from msgspec import Struct

from berthd.agent.sample import Interval, Use

_BUCKETS = 20
"""The window slides in steps of this fraction of its length."""


class _Total(Struct, gc=False):
    """Use multiplied by time, and the time for which it was known."""

    cpu: float = 0.0
    cpu_seconds: float = 0.0
    memory: float = 0.0
    memory_seconds: float = 0.0

    def add(self, use: Use, seconds: float) -> None:
        if use.cpu_milli is not None:
            self.cpu += use.cpu_milli * seconds
            self.cpu_seconds += seconds
        if use.memory_bytes is not None:
            self.memory += use.memory_bytes * seconds
            self.memory_seconds += seconds


class _Bucket:
    def __init__(self, started_at: float) -> None:
        self.started_at = self.ended_at = started_at
        self.node = _Total()
        self.system = _Total()
        self.pods: defaultdict[str, _Total] = defaultdict(_Total)


class Averages(Struct, frozen=True):
    node: Use
    system: Use
    pods: dict[str, Use]
    """Only pods that are still there, and of which both figures are known."""
    measured_at: float | None
    """When both of the node's figures were last known, if that was inside the window."""


class Window:
    def __init__(self) -> None:
        self._buckets: deque[_Bucket] = deque(maxlen=2 * _BUCKETS)
        self._present: list[str] = []
        self._measured_at: float | None = None

    def add(self, interval: Interval, named: Container[str], window_seconds: float) -> None:
        """Add an interval. What no named pod accounts for is the system's; that is settled while the pods are there."""
        while self._buckets and self._buckets[0].ended_at <= interval.ended_at - window_seconds:
            self._buckets.popleft()
        if not self._buckets or self._buckets[-1].ended_at - self._buckets[-1].started_at >= window_seconds / _BUCKETS:
            self._buckets.append(_Bucket(interval.ended_at - interval.seconds))
        bucket = self._buckets[-1]
        bucket.ended_at = interval.ended_at
        self._present = [uid for uid in interval.pods if uid in named]
        pods_milli = pods_bytes = 0.0
        for uid in self._present:
            use = interval.pods[uid]
            bucket.pods[uid].add(use, interval.seconds)
            pods_milli += use.cpu_milli or 0
            pods_bytes += use.memory_bytes or 0
        node = interval.node
        bucket.node.add(node, interval.seconds)
        bucket.system.add(
            Use(_less(node.cpu_milli, pods_milli), _less(node.memory_bytes, pods_bytes)), interval.seconds
        )
        if _is_complete(node):
            self._measured_at = interval.ended_at

    def averages(self) -> Averages:
        buckets = self._buckets
        pods = {uid: _mean([bucket.pods[uid] for bucket in buckets if uid in bucket.pods]) for uid in self._present}
        node = _mean([bucket.node for bucket in buckets])
        return Averages(
            node=node,
            system=_mean([bucket.system for bucket in buckets]),
            pods={uid: use for uid, use in pods.items() if _is_complete(use)},
            measured_at=self._measured_at if _is_complete(node) else None,
        )


def _is_complete(use: Use) -> bool:
    return use.cpu_milli is not None and use.memory_bytes is not None


def _less(whole: float | None, part: float) -> float | None:
    return None if whole is None else whole - part


def _mean(totals: list[_Total]) -> Use:
    """Return the mean, floored at 0 only now: the node and its pods are read moments apart, and those errors cancel."""
    cpu = cpu_seconds = memory = memory_seconds = 0.0
    for total in totals:
        cpu += total.cpu
        cpu_seconds += total.cpu_seconds
        memory += total.memory
        memory_seconds += total.memory_seconds
    return Use(
        max(0.0, cpu / cpu_seconds) if cpu_seconds else None,
        max(0.0, memory / memory_seconds) if memory_seconds else None,
    )
