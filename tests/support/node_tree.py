"""A made-up node: the files of its kernel and its kubelet, under one directory.

    tree = NodeTree(tmp_path)
    tree.add_pod(uid, "shop", "web", cpu_milli=2000, memory_bytes=GI)
    with tree.running():                  # the counters follow the real clock; or call advance(seconds)
        ...                               # berthd agent --node n --server URL, and tree.flags()
        tree.set_use(uid, cpu_milli=7000)

A pod's CPU use is held to its cgroup's quota, as the kernel would hold it.
"""

import json
import os
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from berthd.agent.files import Roots
from berthd.model.formats.cpuset import bits_of, format_cpuset, parse_cpuset

MI = 1 << 20
GI = 1 << 30
CACHE_BYTES = 8 * MI
"""The inactive page cache of each pod, and of the system, on top of the working set."""

_V1_NO_LIMIT = 9223372036854771712
_OTHER_STATS = "".join(f"counter_{index} {index * 4096}\n" for index in range(45))


@dataclass
class Load:
    cpu_milli: float
    memory_bytes: int
    cpu_nanos: float = 0.0
    cgroup: str = ""
    logs: str = ""


def write(path: Path, text: str) -> None:
    """Atomic, as the kernel's and the kubelet's files are."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.new")
    scratch.write_text(text)
    scratch.replace(path)


class NodeTree:
    """One socket per zone and two threads per core; CPU n's sibling is n + cpus / 2, as on most x86 servers."""

    def __init__(
        self,
        root: Path | str,
        *,
        cpus: int = 8,
        zones: int = 2,
        memory_bytes: int = 32 * GI,
        version: int = 2,
        driver: str = "systemd",
        config: dict[str, Any] | None = None,
    ) -> None:
        self.root = Path(root)
        self.cpus, self.zones, self.memory_bytes = cpus, zones, memory_bytes
        self.version, self.driver = version, driver
        self.proc = self.root / "proc"
        self.sys = self.root / "sys"
        self.cgroup = self.sys / "fs/cgroup"
        self.kubelet = self.root / "var/lib/kubelet"
        self.system = Load(cpu_milli=500, memory_bytes=GI)
        self.pods: dict[str, Load] = {}
        self._busy_nanos = 1e12
        self._kubelet_pid = 700
        self._lock = threading.RLock()
        self._write_hardware()
        if version == 2:
            write(self.cgroup / "cgroup.controllers", "cpuset cpu io memory hugetlb pids\n")
        self.start_kubelet(config or {})
        self.advance(0)

    def flags(self) -> list[str]:
        return ["--root", str(self.root)]

    @property
    def roots(self) -> Roots:
        return Roots(str(self.root), str(self.proc), str(self.sys), str(self.cgroup))

    def start_kubelet(
        self, config: dict[str, Any], flags: Sequence[str] = ("--config=/var/lib/kubelet/config.yaml",)
    ) -> None:
        """Replaces the kubelet's process, its configuration and its state."""
        self.config = config
        header = {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"}
        write(self.kubelet / "config.yaml", yaml.safe_dump(header | config))
        for qos in ("guaranteed", "burstable", "besteffort"):
            self._make_cgroup(self._cgroup_path(qos))
        self.pin_cpus({})
        self.pin_memory({})
        shutil.rmtree(self.proc / str(self._kubelet_pid), ignore_errors=True)
        self._kubelet_pid += 1
        self.add_process(self._kubelet_pid, ["/usr/bin/kubelet", *flags])

    def add_process(
        self, pid: int, words: list[str], uid: int = 0, cgroup: str = "/system.slice/kubelet.service"
    ) -> None:
        directory = self.proc / str(pid)
        write(directory / "status", f"Name:\tkubelet\nUid:\t{uid}\t{uid}\t{uid}\t{uid}\n")
        write(directory / "cgroup", f"0::{cgroup}\n")
        write(directory / "cmdline", "".join(f"{word}\0" for word in words))
        write(directory / "comm", f"{Path(words[0]).name}\n")

    def add_pod(
        self,
        uid: str,
        namespace: str,
        name: str,
        *,
        qos: str = "burstable",
        cpu_milli: float = 0,
        memory_bytes: int = 0,
    ) -> None:
        """`qos` is guaranteed, burstable or besteffort. To the kubelet, a batch pod is besteffort."""
        with self._lock:
            logs = f"var/log/pods/{namespace}_{name}_{uid}"
            (self.root / logs).mkdir(parents=True)
            pod = self.pods[uid] = Load(cpu_milli, memory_bytes, cgroup=self._cgroup_path(qos, uid), logs=logs)
            self._make_cgroup(pod.cgroup)
            self._write_pod(pod)

    def remove_pod(self, uid: str) -> None:
        with self._lock:
            pod = self.pods.pop(uid)
            self._write_proc()  # its memory is freed before its cgroup goes
            for controller in ("cpu", "memory"):
                shutil.rmtree(self._hierarchy(controller) / pod.cgroup, ignore_errors=True)
            shutil.rmtree(self.root / pod.logs, ignore_errors=True)

    def set_use(
        self, uid: str | None = None, *, cpu_milli: float | None = None, memory_bytes: int | None = None
    ) -> None:
        """Of a pod, or without a uid of the system."""
        with self._lock:
            load = self.system if uid is None else self.pods[uid]
            load.cpu_milli = load.cpu_milli if cpu_milli is None else cpu_milli
            load.memory_bytes = load.memory_bytes if memory_bytes is None else memory_bytes

    def file(self, uid: str, name: str) -> Path:
        return self._file(self.pods[uid].cgroup, name)

    def cpu_limit_milli(self, uid: str) -> float | None:
        names = ["cpu.max"] if self.version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        quota, period = self._words(uid, names, 2)
        return None if quota in ("max", "-1") else int(quota) * 1000 / int(period)

    def memory_limit_bytes(self, uid: str) -> int | None:
        (limit,) = self._words(uid, ["memory.max" if self.version == 2 else "memory.limit_in_bytes"], 1)
        return None if limit in ("max", "-1", str(_V1_NO_LIMIT)) else int(limit)

    def cpu_weight(self, uid: str) -> int:
        return int(self._words(uid, ["cpu.weight" if self.version == 2 else "cpu.shares"], 1)[0])

    def advance(self, seconds: float) -> None:
        with self._lock:
            busy_milli = self.system.cpu_milli
            for uid, pod in self.pods.items():
                milli = min(pod.cpu_milli, self.cpu_limit_milli(uid) or pod.cpu_milli)
                pod.cpu_nanos += milli * 1e6 * seconds
                busy_milli += milli
                self._write_pod(pod)
            self._busy_nanos += busy_milli * 1e6 * seconds
            self._write_proc()

    @contextmanager
    def running(self, every_seconds: float = 0.02) -> Iterator[Self]:
        stopped = threading.Event()

        def follow_clock() -> None:
            last = time.monotonic()
            while not stopped.wait(every_seconds):
                now = time.monotonic()
                self.advance(now - last)
                last = now

        thread = threading.Thread(target=follow_clock)
        thread.start()
        try:
            yield self
        finally:
            stopped.set()
            thread.join()

    def pin_cpus(self, entries: dict[str, dict[str, str]]) -> None:
        """Writes the CPU manager's state, given {uid: {container: cpuset}}."""
        policy = self.config.get("cpuManagerPolicy", "none")
        shared = (1 << self.cpus) - 1 if policy == "static" else 0
        for containers in entries.values():
            for cpus in containers.values():
                shared &= ~parse_cpuset(cpus)
        state = {"policyName": policy, "defaultCpuSet": format_cpuset(shared), "entries": entries, "checksum": 1}
        write(self.kubelet / "cpu_manager_state", json.dumps(state))

    def pin_memory(self, entries: dict[str, tuple[list[int], int]]) -> None:
        """Writes the memory manager's state, given {uid: (zones, bytes)}. Each zone keeps 1Gi for the system."""
        policy = self.config.get("memoryManagerPolicy", "None")
        total = self.memory_bytes // self.zones
        table = {"total": total, "systemReserved": GI, "allocatable": total - GI, "reserved": 0, "free": total - GI}
        machine: dict[int, dict[str, Any]] = {
            zone: {"numberOfAssignments": 0, "memoryMap": {"memory": dict(table)}, "cells": [zone]}
            for zone in range(self.zones if policy == "Static" else 0)
        }
        for zones, left in entries.values():
            for zone in zones:
                memory = machine[zone]["memoryMap"]["memory"]
                taken = min(left, memory["free"])
                memory["free"] -= taken
                memory["reserved"] += taken
                left -= taken
                machine[zone]["numberOfAssignments"] += 1
                machine[zone]["cells"] = zones
        blocks = {
            uid: {"app": [{"numaAffinity": zones, "type": "memory", "size": size}]}
            for uid, (zones, size) in entries.items()
        }
        state = {"policyName": policy, "machineState": machine, "entries": blocks, "checksum": 1}
        write(self.kubelet / "memory_manager_state", json.dumps(state))

    def set_devices(
        self, registered: dict[str, list[str]], held: Sequence[tuple[str, str, dict[int, list[str]]]] = ()
    ) -> None:
        """Writes the device checkpoint, given {resource: ids} and [(uid, resource, {zone: ids})]."""
        entries = [
            {"PodUID": uid, "ContainerName": "app", "ResourceName": resource, "DeviceIDs": ids, "AllocResp": "CgA="}
            for uid, resource, ids in held
        ]
        state = {"Data": {"PodDeviceEntries": entries or None, "RegisteredDevices": registered}, "Checksum": 1}
        write(self.kubelet / "device-plugins/kubelet_internal_checkpoint", json.dumps(state))

    def add_pci_device(self, address: str, zone: int, gpu_uuid: str | None = None) -> None:
        write(self.sys / f"bus/pci/devices/{address}/numa_node", f"{zone}\n")
        if gpu_uuid:
            information = f"Model: \t\t Made up\nGPU UUID: \t {gpu_uuid}\nBus Location: \t {address}\n"
            write(self.proc / f"driver/nvidia/gpus/{address}/information", information)

    def _words(self, uid: str, names: list[str], count: int) -> list[str]:
        """Unlike the kernel's, these files are empty for a moment while the agent writes them."""
        for _ in range(2000):
            if len(words := [word for name in names for word in self.file(uid, name).read_text().split()]) == count:
                return words
            time.sleep(0.005)
        raise AssertionError(f"{names} of {uid} hold {words}")

    def _hierarchy(self, controller: str) -> Path:
        return (
            self.cgroup if self.version == 2 else self.cgroup / ("memory" if controller == "memory" else "cpu,cpuacct")
        )

    def _file(self, cgroup: str, name: str) -> Path:
        return self._hierarchy(name.partition(".")[0]) / cgroup / name

    def _cgroup_path(self, qos: str, uid: str | None = None) -> str:
        parts = [*self.config.get("cgroupRoot", "").split("/"), "kubepods", "" if qos == "guaranteed" else qos]
        parts = [part for part in (*parts, uid and f"pod{uid}") if part]
        if self.driver == "cgroupfs":
            return "/".join(parts)
        path = name = ""
        for part in parts:
            name += ("-" if name else "") + part.replace("-", "_")
            path += f"{name}.slice/"
        return path.rstrip("/")

    def _make_cgroup(self, cgroup: str) -> None:
        v2 = {"cpu.weight": 1, "cpu.max": "max 100000", "memory.max": "max"}
        v1 = {
            "cpu.shares": 2,
            "cpu.cfs_quota_us": -1,
            "cpu.cfs_period_us": 100000,
            "memory.limit_in_bytes": _V1_NO_LIMIT,
        }
        for name, value in (v2 if self.version == 2 else v1).items():
            write(self._file(cgroup, name), f"{value}\n")

    def _write_pod(self, pod: Load) -> None:
        used = f"{pod.memory_bytes + CACHE_BYTES}\n"
        if self.version == 2:
            files = {
                "cpu.stat": f"usage_usec {int(pod.cpu_nanos // 1000)}\nuser_usec 0\nsystem_usec 0\nnr_periods 0\n",
                "memory.current": used,
                "memory.stat": f"anon 0\ninactive_anon 7\ninactive_file {CACHE_BYTES}\nactive_file 9\n{_OTHER_STATS}",
            }
        else:
            files = {
                "cpuacct.usage": f"{int(pod.cpu_nanos)}\n",
                "memory.usage_in_bytes": used,
                "memory.stat": f"cache 0\ninactive_file 0\n{_OTHER_STATS}total_inactive_file {CACHE_BYTES}\n",
            }
        for name, text in files.items():
            write(self._file(pod.cgroup, name), text)

    def _write_proc(self) -> None:
        ticks = round(self._busy_nanos * os.sysconf("SC_CLK_TCK") / 1e9)
        lines = [f"cpu  {ticks - 40} 10 10 999999 500 10 10 70 30 0"]
        lines += [f"cpu{cpu} 1 0 0 1 0 0 0 0 0 0" for cpu in range(self.cpus)]
        write(self.proc / "stat", "\n".join([*lines, "intr 0 0", "ctxt 0", "btime 1700000000", ""]))
        cache = CACHE_BYTES * (len(self.pods) + 1)
        free = self.memory_bytes - cache - sum(load.memory_bytes for load in (self.system, *self.pods.values()))
        sizes = {"MemTotal": self.memory_bytes, "MemFree": max(free, 0), "Inactive": 2 * cache, "Inactive(file)": cache}
        write(self.proc / "meminfo", "".join(f"{key}: {size // 1024:>12} kB\n" for key, size in sizes.items()))

    def _write_hardware(self) -> None:
        system = self.sys / "devices/system"
        cores = self.cpus // 2
        zone_of = {cpu: cpu % cores * self.zones // cores for cpu in range(self.cpus)}
        write(system / "cpu/online", f"0-{self.cpus - 1}\n")
        for cpu, zone in zone_of.items():
            write(system / f"cpu/cpu{cpu}/topology/physical_package_id", f"{zone}\n")
            write(system / f"cpu/cpu{cpu}/topology/thread_siblings_list", f"{cpu % cores},{cpu % cores + cores}\n")
        for zone in range(self.zones):
            cpus = bits_of(cpu for cpu in zone_of if zone_of[cpu] == zone)
            write(system / f"node/node{zone}/cpulist", f"{format_cpuset(cpus)}\n")
            distances = ("10" if other == zone else "21" for other in range(self.zones))
            write(system / f"node/node{zone}/distance", f"{' '.join(distances)}\n")
