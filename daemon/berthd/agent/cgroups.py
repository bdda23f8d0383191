"""Finds pods' cgroups, reads their use and sets their limits, on cgroup v1 and v2 under either cgroup driver."""

import os
import re
from enum import StrEnum
from functools import lru_cache

from msgspec import Struct

from berthd.agent.files import Missing, failure, field, list_directory, parse_count, parse_counter, read, whole_line
from berthd.agent.systemd_bus import INFINITY, SystemdBus
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.quantity import MAX_AMOUNT

UNLIMITED = MAX_AMOUNT
_CRUN_SUBGROUP = "container"

# The systemd driver writes a uid's dashes as underscores, since a dash in a slice's name means nesting.
_POD_DIRECTORY = re.compile(r"pod([0-9A-Za-z-]+)|.*-pod([0-9A-Za-z_]+)\.slice")


class Qos(StrEnum):
    GUARANTEED = ""
    BURSTABLE = "burstable"
    BEST_EFFORT = "besteffort"


class Knob(StrEnum):
    """A setting of a cgroup. Its value is in the unit of the kernel's own file."""

    CPU_WEIGHT = "cpu-weight"
    CPU_QUOTA = "cpu-quota"
    CPU_BURST = "cpu-burst"
    MEMORY_LIMIT = "memory-limit"


_V1_FILES = {
    Knob.CPU_WEIGHT: "cpu.shares",
    Knob.CPU_QUOTA: "cpu.cfs_quota_us",
    Knob.CPU_BURST: "cpu.cfs_burst_us",
    Knob.MEMORY_LIMIT: "memory.limit_in_bytes",
}
_V2_FILES = {
    Knob.CPU_WEIGHT: "cpu.weight",
    Knob.CPU_QUOTA: "cpu.max",
    Knob.CPU_BURST: "cpu.max.burst",
    Knob.MEMORY_LIMIT: "memory.max",
}
_V1_PROPERTIES = {Knob.CPU_WEIGHT: "CPUShares", Knob.CPU_QUOTA: "CPUQuotaPerSecUSec", Knob.MEMORY_LIMIT: "MemoryLimit"}
_V2_PROPERTIES = {Knob.CPU_WEIGHT: "CPUWeight", Knob.CPU_QUOTA: "CPUQuotaPerSecUSec", Knob.MEMORY_LIMIT: "MemoryMax"}


class PodCgroup(Struct, frozen=True):
    path: str
    """Below the root of a hierarchy."""
    qos: Qos


class Cgroups:
    """The hierarchies mounted at one root. Where v1 and v2 are both mounted, the controllers are on v1.

    `systemd` is given on a node that systemd runs.
    """

    def __init__(self, root: str, systemd: SystemdBus | None = None) -> None:
        self._systemd = systemd
        self.unified = os.path.exists(f"{root}/cgroup.controllers")
        self._cpu, self._cpuacct, self._memory = (
            root if self.unified else _v1_hierarchy(root, controller) for controller in ("cpu", "cpuacct", "memory")
        )

    def pods(self, kubelet_cgroup_root: str) -> dict[str, PodCgroup]:
        """Return every pod's cgroup by uid. Raises `Missing` when the kubelet has made no tree for pods."""
        pods: dict[str, PodCgroup] = {}
        found = False
        for parent, qos in _parents(kubelet_cgroup_root):
            try:
                names = list_directory(f"{self._cpu}/{parent}")
            except Missing:
                continue
            found = True
            pods.update(filter(None, (_pod_cgroup(parent, qos, name) for name in names if "pod" in name)))
        if not found:
            raise Missing(f"{self._cpu}: no kubepods cgroup under {quoted(kubelet_cgroup_root)}")
        return pods

    def pod_directories(self, kubelet_cgroup_root: str) -> list[str]:
        """Return the directories in which the kubelet may make pods' cgroups."""
        return [f"{self._cpu}/{parent}" for parent, _ in _parents(kubelet_cgroup_root)]

    def check_settable(self, kubelet_cgroup_root: str) -> None:
        """Raise `BadInput` if no pod's limits could be set, or they would not last."""
        for directory in filter(os.path.isdir, self.pod_directories(kubelet_cgroup_root)):
            if not os.access(directory, os.W_OK):
                raise BadInput(f"{directory}: not writable")
            if self._systemd and directory.endswith(".slice"):
                self._systemd.check()

    def is_unit(self, pod: PodCgroup) -> bool:
        """Return whether the cgroup is a systemd slice, as under the kubelet's systemd driver."""
        return self._systemd is not None and pod.path.endswith(".slice")

    def exists(self, pod: PodCgroup) -> bool:
        return os.path.isdir(f"{self._cpu}/{pod.path}")

    def containers(self, pod: PodCgroup) -> list[list[PodCgroup]]:
        """Return the cgroups of each of a pod's containers and of its sandbox, the outer first.

        runc makes one. crun makes another inside it, and may set the limits on that alone.
        """
        outer = (f"{pod.path}/{name}" for name in sorted(list_directory(f"{self._cpu}/{pod.path}")))
        levels = ([PodCgroup(path, pod.qos), PodCgroup(f"{path}/{_CRUN_SUBGROUP}", pod.qos)] for path in outer)
        return [list(filter(self.exists, nested)) for nested in levels if self.exists(nested[0])]

    def throttled_periods(self, cgroup: PodCgroup) -> int:
        return read(f"{self._cpu}/{cgroup.path}/cpu.stat", lambda stat: parse_count(field(stat, b"nr_throttled ")))

    def cpu_nanos(self, pod: PodCgroup) -> int:
        if self.unified:
            return read(f"{self._cpu}/{pod.path}/cpu.stat", _parse_usage_micros) * 1000
        return read(f"{self._cpuacct}/{pod.path}/cpuacct.usage", parse_counter)

    def working_set_bytes(self, pod: PodCgroup) -> int:
        directory = f"{self._memory}/{pod.path}"
        used = read(f"{directory}/{'memory.current' if self.unified else 'memory.usage_in_bytes'}", parse_counter)
        key = b"inactive_file " if self.unified else b"total_inactive_file "
        return max(0, used - read(f"{directory}/memory.stat", lambda stat: parse_count(field(stat, key))))

    def cpu_period_micros(self, pod: PodCgroup) -> int:
        if self.unified:
            return read(self._file(pod, Knob.CPU_QUOTA), _parse_period)
        return read(f"{self._cpu}/{pod.path}/cpu.cfs_period_us", parse_counter)

    def get(self, pod: PodCgroup, knob: Knob) -> int:
        return read(self._file(pod, knob), _parse_setting)

    def set(self, pod: PodCgroup, knob: Knob, value: int) -> None:
        """Write the cgroup's file, which takes effect at once, and then its unit's property, which lasts."""
        self.write(pod, knob, value)
        if self._systemd and self.is_unit(pod):
            if knob is Knob.CPU_QUOTA and value < UNLIMITED:
                value = value * 10**6 // max(1, self.cpu_period_micros(pod))
            name = (_V2_PROPERTIES if self.unified else _V1_PROPERTIES)[knob]
            self._systemd.set_property(os.path.basename(pod.path), name, value if value < UNLIMITED else INFINITY)

    def write(self, pod: PodCgroup, knob: Knob, value: int) -> None:
        """Write the cgroup's file alone. systemd puts its own value back when it is reloaded."""
        text = str(value) if value < UNLIMITED else "max" if self.unified else "-1"
        if self.unified and knob is Knob.CPU_QUOTA:
            text += f" {self.cpu_period_micros(pod)}"
        path = self._file(pod, knob)
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                os.write(descriptor, f"{text}\n".encode())
            finally:
                os.close(descriptor)
        except OSError as error:
            raise failure(path, error) from None

    def _file(self, pod: PodCgroup, knob: Knob) -> str:
        hierarchy = self._memory if knob is Knob.MEMORY_LIMIT else self._cpu
        return f"{hierarchy}/{pod.path}/{(_V2_FILES if self.unified else _V1_FILES)[knob]}"


def _v1_hierarchy(root: str, controller: str) -> str:
    """Find a controller's directory. Those mounted together share one, such as `cpu,cpuacct`, not always with links."""
    try:
        names = sorted(list_directory(root))
    except BadInput:
        names = []
    return f"{root}/{next((name for name in names if controller in name.split(',')), controller)}"


@lru_cache(maxsize=4)
def _parents(kubelet_cgroup_root: str) -> tuple[tuple[str, Qos], ...]:
    """List the directories that may hold pods, for both drivers: the container runtime, not a file, picks one."""
    above = [part for part in kubelet_cgroup_root.split("/") if part not in ("", ".", "..")]
    if above and above[-1].endswith(".slice"):
        above = above[-1].removesuffix(".slice").split("-")
    parents = []
    for qos in Qos:
        parts = [*above, "kubepods", *filter(None, [qos.value])]
        escaped = [part.replace("-", "_") for part in parts]
        slices = ["-".join(escaped[: depth + 1]) + ".slice" for depth in range(len(parts))]
        parents += [("/".join(parts), qos), ("/".join(slices), qos)]
    return tuple(parents)


@lru_cache(maxsize=2048)
def _pod_cgroup(parent: str, qos: Qos, name: str) -> tuple[str, PodCgroup] | None:
    match = _POD_DIRECTORY.fullmatch(name)
    if match is None:
        return None
    return match[1] or match[2].replace("_", "-"), PodCgroup(f"{parent}/{name}", qos)


def _parse_usage_micros(stat: bytes) -> int:
    return parse_count(field(stat, b"usage_usec "))


def _parse_period(cpu_max: bytes) -> int:
    return parse_count(whole_line(cpu_max).partition(b" ")[2])


def _parse_setting(content: bytes) -> int:
    """Parse a limit or a weight. No limit is `max` on v2, and on v1 either -1 or a number near 2**63."""
    word = whole_line(content).partition(b" ")[0]
    return UNLIMITED if word in (b"max", b"-1") else min(parse_count(word), UNLIMITED)
