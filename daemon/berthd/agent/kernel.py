"""Reads what `/proc` and `/sys` say about the machine as a whole."""

import os
import re

from msgspec import Struct

from berthd.agent.files import Missing, field, list_directory, parse_count, read, whole_line
from berthd.model.formats.cpuset import ids_of, parse_cpuset
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.topology.report import Cpu

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_CPU_LINE = re.compile(rb"^cpu[0-9]", re.MULTILINE)
_ZONE_DIRECTORY = re.compile(r"node([0-9]{1,4})")
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


class CpuTime(Struct, frozen=True):
    busy_nanos: int
    cpu_count: int


class MemoryUse(Struct, frozen=True):
    working_set_bytes: int
    """In use, less huge pages and the page cache that the kernel would drop first: the same measure as a pod's."""
    huge_pages_bytes: int


class Hardware(Struct, frozen=True):
    online: int
    cpus: tuple[Cpu, ...]
    """A core's id is its lowest CPU, as in the kubelet: the kernel's `core_id` repeats across sockets and dies."""
    zones: dict[int, tuple[int, ...]]
    """Each zone, with CPUs or without, and its distances to all of them if those are known."""


def parse_stat(content: bytes) -> CpuTime:
    ticks = [parse_count(word) for word in field(content, b"cpu ").split()]
    cpu_count = len(_CPU_LINE.findall(content))
    if len(ticks) < 7 or not cpu_count or b"\nintr " not in content:
        raise BadInput("the CPU lines are incomplete")
    user, nice, system, _idle, _iowait, irq, softirq = ticks[:7]  # time in guests is already part of user and nice
    return CpuTime((user + nice + system + irq + softirq) * 10**9 // _TICKS_PER_SECOND, cpu_count)


def parse_memory(meminfo: bytes) -> MemoryUse:
    def size_bytes(key: bytes) -> int:
        return parse_count(field(meminfo, key).removesuffix(b"kB")) * 1024

    in_use = size_bytes(b"MemTotal:") - size_bytes(b"MemFree:") - size_bytes(b"Inactive(file):")
    if in_use <= 0:
        raise BadInput("MemFree and Inactive(file) leave nothing of MemTotal")
    huge_pages = 0
    if b"Hugetlb:" in meminfo:
        huge_pages = size_bytes(b"Hugetlb:")
    elif b"HugePages_Total:" in meminfo:  # before Linux 4.16, which lists only pages of the default size
        huge_pages = parse_count(field(meminfo, b"HugePages_Total:")) * size_bytes(b"Hugepagesize:")
    return MemoryUse(max(in_use - huge_pages, 0), min(huge_pages, in_use))


def parse_cpu_list(content: bytes) -> int:
    return parse_cpuset(whole_line(content).decode(errors="replace"))


def parse_id(content: bytes) -> int | None:
    """Parse a socket or zone number; the kernel writes -1 when the firmware gives none."""
    line = whole_line(content)
    if line == b"-1":
        return None
    if (number := parse_count(line)) > 1 << 31:
        raise BadInput(f"{quoted(number)} is not a socket or zone number")
    return number


def read_online_cpus(sys_root: str) -> int:
    path = f"{sys_root}/devices/system/cpu/online"
    if not (online := read(path, parse_cpu_list)):
        raise BadInput(f"{path}: lists no CPU")
    return online


def read_hardware(sys_root: str, online: int) -> Hardware:
    zones_directory = f"{sys_root}/devices/system/node"
    zones = _read_zones(zones_directory) or {0: online}  # a kernel built without NUMA has none
    zone_of = {cpu: zone for zone, members in zones.items() for cpu in ids_of(members)}
    cpus = []
    for cpu in ids_of(online):
        directory = f"{sys_root}/devices/system/cpu/cpu{cpu}/topology"
        siblings = read(f"{directory}/thread_siblings_list", parse_cpu_list) & online
        if not siblings >> cpu & 1:
            raise BadInput(f"{directory}/thread_siblings_list: does not list CPU {cpu}")
        if cpu not in zone_of:
            raise BadInput(f"{zones_directory}: no zone lists CPU {cpu}")
        socket = read(f"{directory}/physical_package_id", parse_id) or 0
        cpus.append(Cpu(cpu, ids_of(siblings)[0], socket, zone_of[cpu]))
    distances = {zone: _read_distances(f"{zones_directory}/node{zone}/distance") for zone in sorted(zones)}
    return Hardware(online, tuple(cpus), distances)


def _read_distances(path: str) -> tuple[int, ...]:
    try:
        return read(path, _parse_distances)
    except Missing:
        return ()


def _parse_distances(content: bytes) -> tuple[int, ...]:
    distances = tuple(map(parse_count, whole_line(content).split()))
    if not all(0 < distance < 256 for distance in distances):
        raise BadInput("a distance is not between 1 and 255")
    return distances


def _read_zones(directory: str) -> dict[int, int]:
    try:
        matches = [_ZONE_DIRECTORY.fullmatch(name) for name in list_directory(directory)]
    except Missing:
        return {}
    return {int(match[1]): read(f"{directory}/{match[0]}/cpulist", parse_cpu_list) for match in matches if match}


def read_gpu_addresses(proc_root: str) -> dict[str, str]:
    """Return each NVIDIA GPU's PCI address by its UUID, which is the id that NVIDIA's device plugin gives it."""
    directory = f"{proc_root}/driver/nvidia/gpus"
    try:
        return {
            read(f"{directory}/{address}/information", _parse_gpu_uuid): address
            for address in list_directory(directory)
        }
    except BadInput:
        return {}


def _parse_gpu_uuid(information: bytes) -> str:
    return field(information, b"GPU UUID:").strip().decode(errors="replace")


def read_pci_zone(sys_root: str, address: str) -> int | None:
    if not _PCI_ADDRESS.fullmatch(address):
        return None
    try:
        return read(f"{sys_root}/bus/pci/devices/{address}/numa_node", parse_id)
    except BadInput:
        return None
