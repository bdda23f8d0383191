"""Lets services run above their CPU limits for a while, as Koordinator's CPU burst does.

Two things are set on a container's cgroup, and on its pod's. The kernel's *burst* lets it spend quota that it left
unused. Its *quota* grows a step after each sample in which it was throttled, and shrinks while the node is busy.

The journal is written before the cgroups, and holds each one's own quota. A quota that the journal does not know was
set by the kubelet, the runtime or systemd, and becomes the new one to return to.
"""

import os
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from berthd.agent.cgroups import UNLIMITED, Cgroups, Knob, PodCgroup
from berthd.agent.files import Missing, failure, read
from berthd.agent.sample import Interval
from berthd.model.batch.push import Amount, BurstPod, NodeOrders
from berthd.model.formats.errors import BadInput
from berthd.model.formats.wire import decode

_GROWTH, _SHRINKAGE = 1.2, 0.8
_COOLING_SHARE = 0.9
"""Between this share of the busy threshold and the threshold, quotas stay as they are."""


class _Raised(Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    base_micros: Amount
    ours: tuple[Amount, ...]
    """The quotas that the cgroup may hold because of this agent."""


class _BurstJournal(Struct, forbid_unknown_fields=True):
    version: int
    cgroups: dict[str, _Raised]
    """By path."""


class _Wanted(Struct, frozen=True):
    cgroup: PodCgroup
    base_micros: int
    current_micros: int
    quota_micros: int
    burst_micros: int


def burst_journal_path(state_directory: str) -> str:
    return f"{state_directory}/burst.json"


def quota_step(latest: Interval | None, orders: NodeOrders) -> float:
    """Return the factor by which quotas change: above 1 while the shared CPUs are idle, and below while they are busy.

    Pinned CPUs and their pods do not count. Nor do batch pods, since they give way.
    """
    if latest is None or latest.node.cpu_milli is None or latest.cpu_count is None:
        return 1.0
    pinned = orders.pinned_milli
    apart = pinned.keys() | {pod.uid for pod in orders.batch_pods}
    used_milli = latest.node.cpu_milli - sum(latest.pods[uid].cpu_milli or 0 for uid in apart if uid in latest.pods)
    busy_milli = (latest.cpu_count * 1000 - sum(pinned.values())) * orders.burst_busy_percent / 100
    if used_milli >= busy_milli:
        return _SHRINKAGE
    return _GROWTH if used_milli < busy_milli * _COOLING_SHARE else 1.0


class Burster:
    def __init__(self, state_directory: str) -> None:
        self._path = burst_journal_path(state_directory)
        self._throttled_periods: dict[str, int] = {}
        try:
            self._raised = read(self._path, lambda content: decode(content, _BurstJournal)).cgroups
        except Missing:
            self._raised = {}

    def apply(
        self, cgroups: Cgroups, pods: Mapping[str, PodCgroup], ordered: tuple[BurstPod, ...], step: float
    ) -> list[str]:
        """Take one step for the ordered pods, and restore all others. `pods` is every pod. Returns the failures."""
        if not ordered and not self._raised:
            return []
        by_uid, failures = {pod.uid: pod for pod in ordered}, []
        before, self._throttled_periods = self._throttled_periods, {}
        wanted: list[list[_Wanted]] = []
        journal: dict[str, _Raised] = {}
        for uid, cgroup in pods.items():
            known = {path: raised for path, raised in self._raised.items() if path.startswith(cgroup.path)}
            if uid in by_uid or known:
                try:
                    wanted.append(self._plan(cgroups, cgroup, by_uid.get(uid, BurstPod(uid)), step, before))
                except BadInput as error:
                    journal |= known
                    if not isinstance(error, Missing):  # a container that has just ended is no failure
                        failures.append(str(error))
        for change in (change for of_pod in wanted for change in of_pod):
            journal[change.cgroup.path] = _Raised(change.base_micros, (change.current_micros, change.quota_micros))
        try:
            self._save(journal)
            for change in (change for of_pod in wanted for change in of_pod):
                try:
                    _write(cgroups, change)
                except BadInput as error:
                    if cgroups.exists(change.cgroup):
                        failures.append(str(error))
                    continue
                journal[change.cgroup.path] = _Raised(change.base_micros, (change.quota_micros,))
                if change.quota_micros == change.base_micros and not change.burst_micros:
                    del journal[change.cgroup.path]
            self._save(journal)
        except OSError as error:
            failures.append(str(failure(self._path, error)))
        return failures

    def _base_and_current(self, cgroups: Cgroups, cgroup: PodCgroup) -> tuple[int, int]:
        current, known = cgroups.get(cgroup, Knob.CPU_QUOTA), self._raised.get(cgroup.path)
        return known.base_micros if known and current in known.ours else current, current

    def _plan(
        self, cgroups: Cgroups, pod: PodCgroup, rules: BurstPod, step: float, throttled_before: Mapping[str, int]
    ) -> list[_Wanted]:
        """Return the changes to one pod's cgroups, in an order that never has a cgroup's quota above its parent's."""

        def burst_for(base: int) -> int:
            return min(base * rules.burst_percent // 100, base)  # the kernel allows no more than the quota

        changes, extra = [], 0
        for levels in cgroups.containers(pod):
            quotas = {level: self._base_and_current(cgroups, level) for level in levels}
            limited = {level: quota for level, quota in quotas.items() if quota[0] != UNLIMITED}
            periods = {level.path: cgroups.throttled_periods(level) for level in limited}
            self._throttled_periods |= periods
            was_throttled = any(count > throttled_before.get(path, count) for path, count in periods.items())
            raised_by = 0
            for level, (base, current) in limited.items():
                quota = int(current * step) if was_throttled or step < 1 else current
                quota = max(min(quota, base * rules.quota_percent // 100), base)
                changes.append(_Wanted(level, base, current, quota, burst_for(base)))
                raised_by = max(raised_by, quota - base)
            extra += raised_by
        base, current = self._base_and_current(cgroups, pod)
        if base != UNLIMITED:
            changes.insert(0, _Wanted(pod, base, current, base + extra, burst_for(base)))
        shrinking = [change for change in changes if change.quota_micros <= change.current_micros]
        return [*reversed(shrinking), *(change for change in changes if change not in shrinking)]

    def _save(self, journal: Mapping[str, _Raised]) -> None:
        if journal == self._raised:
            return
        if journal:
            Path(f"{self._path}.new").write_bytes(msgspec.json.encode(_BurstJournal(1, dict(journal))))
            os.replace(f"{self._path}.new", self._path)
        else:
            Path(self._path).unlink(missing_ok=True)
        self._raised = dict(journal)


def _write(cgroups: Cgroups, change: _Wanted) -> None:
    if change.quota_micros != change.current_micros:
        cgroups.write(change.cgroup, Knob.CPU_QUOTA, change.quota_micros)
    try:
        burst_micros = cgroups.get(change.cgroup, Knob.CPU_BURST)
    except Missing:
        if change.burst_micros:
            raise BadInput("CPU burst needs Linux 5.14 or later") from None
        return
    if burst_micros != change.burst_micros:
        cgroups.write(change.cgroup, Knob.CPU_BURST, change.burst_micros)
