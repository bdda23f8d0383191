"""Samples the node's counters, and calculates the use between two readings.

A node's CPU use is user, nice, system, irq and softirq in `/proc/stat`. Its working set is MemTotal - MemFree -
Inactive(file), and a pod's is its cgroup's memory less its inactive file cache. The system is the node less its pods,
so a pod that cannot be read, or has been sampled only once, counts as the system's.
"""

from collections.abc import Mapping

from msgspec import Struct

from berthd.agent.cgroups import Cgroups, PodCgroup
from berthd.agent.files import Missing, read
from berthd.agent.kernel import CpuTime, MemoryUse, parse_memory, parse_stat
from berthd.model.formats.cpuset import MAX_CPU_ID
from berthd.model.formats.errors import BadInput

_COUNTER_SLACK_SECONDS = 1.0
"""Counters move in ticks and are not all read at one instant, so they may run this far ahead of the clock."""


class PodReading(Struct, frozen=True, gc=False):
    cpu_nanos: int
    memory_bytes: int


class Sample(Struct, frozen=True):
    at: float
    """On the monotonic clock, so that setting the time changes no rate."""
    cpu: CpuTime | None
    memory: MemoryUse | None
    pods: Mapping[str, PodReading]
    lacks: tuple[str, ...] = ()


class Use(Struct, frozen=True, gc=False):
    """CPU and memory in use. None is unknown, which is never the same as zero."""

    cpu_milli: float | None
    memory_bytes: float | None


class Interval(Struct, frozen=True):
    ended_at: float
    seconds: float
    cpu_count: int | None
    node: Use
    pods: Mapping[str, Use]
    lacks: tuple[str, ...] = ()


def take_sample(
    proc_root: str, cgroups: Cgroups, pods: Mapping[str, PodCgroup], now: float, recent: Sample | None = None
) -> Sample:
    """Read the counters. Memory costs more to read than CPU, so any figure for it that `recent` has is reused."""
    lacks = []
    cpu = memory = None
    try:
        cpu = read(f"{proc_root}/stat", parse_stat)
    except BadInput as error:
        lacks.append(f"the node's CPU use: {error}")
    try:
        memory = (recent and recent.memory) or read(f"{proc_root}/meminfo", parse_memory)
    except BadInput as error:
        lacks.append(f"the node's memory use: {error}")
    readings = {}
    failures = []
    for uid, pod in pods.items():
        known = recent.pods.get(uid) if recent else None
        try:
            pod_bytes = known.memory_bytes if known else cgroups.working_set_bytes(pod)
            readings[uid] = PodReading(cgroups.cpu_nanos(pod), pod_bytes)
        except BadInput as error:
            if not isinstance(error, Missing) or cgroups.exists(pod):
                failures.append(str(error))
    if recent and readings.keys() != recent.pods.keys():
        # The node's old figure would count a pod that has left as the system's use, and relief would evict another.
        return take_sample(proc_root, cgroups, pods, now)
    if failures:
        lacks.append(f"the use of {len(failures)} of the pods, which counts as the system's: {min(failures)}")
    return Sample(now, cpu, memory, readings, tuple(lacks))


def use_between(before: Sample, after: Sample) -> Interval:
    """Return the use between two samples. A counter that fell, or rose faster than the CPUs can run, gives no rate."""
    seconds = after.at - before.at
    cpu_count = after.cpu.cpu_count if after.cpu else None
    most_nanos = (cpu_count or MAX_CPU_ID + 1) * (seconds + _COUNTER_SLACK_SECONDS) * 1e9

    def rate_milli(nanos: int) -> float | None:
        return nanos / seconds / 1e6 if seconds > 0 and 0 <= nanos <= most_nanos else None

    lacks = after.lacks
    node_milli = None
    if before.cpu and after.cpu:
        node_milli = rate_milli(after.cpu.busy_nanos - before.cpu.busy_nanos)
        if node_milli is None:
            lacks += ("the node's latest CPU use: its counter was reset or jumped",)
    pods = {}
    for uid, reading in after.pods.items():
        earlier = before.pods.get(uid)
        pods[uid] = Use(rate_milli(reading.cpu_nanos - earlier.cpu_nanos) if earlier else None, reading.memory_bytes)
    node_bytes = after.memory.working_set_bytes if after.memory else None
    return Interval(after.at, seconds, cpu_count, Use(node_milli, node_bytes), pods, lacks)
