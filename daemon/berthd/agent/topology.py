"""Builds a NodeTopology from sysfs and the kubelet's files.

Why no pod is listed without being counted: the kubelet records all that a pod holds when it admits the pod, and makes
the pod's cgroup after that. So a pod whose cgroup was there before the state files were read is wholly in them. Only
such pods are listed, and whatever the files hold for any other pod is given back: that one has ended, or is being
admitted and is still charged by the daemon.

A figure that cannot be read is never guessed. The report is then withheld, and the daemon keeps the one before it.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import TypeVar

from msgspec import Struct

from berthd.agent.devices import DeviceState, DeviceZones, KubeletDevices, parse_device_state
from berthd.agent.files import Missing, Roots, read
from berthd.agent.kernel import Hardware, read_hardware, read_online_cpus
from berthd.agent.kubelet import Kubelet
from berthd.agent.kubelet_config import KubeletConfig
from berthd.agent.kubelet_state import CpuState, Held, MemoryState, ZoneMemory, parse_cpu_state, parse_memory_state
from berthd.kubelet.layout import default_reserved
from berthd.model.formats.cpuset import format_cpuset, parse_cpuset
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import CPU, NANOS, Quantity, ceil_div, parse_resource_nanos
from berthd.model.topology.node_topology import (
    AmountJson,
    HeldJson,
    KubeletJson,
    NodeTopologySpec,
    PodAllocationJson,
    ZoneJson,
)

T = TypeVar("T")

_READ_EVERY_SECONDS = 30.0
"""Even when no file seems to have changed."""


class _State(Struct, frozen=True):
    cpus: CpuState | None
    memory: MemoryState | None
    devices: DeviceState | None


class TopologyReader:
    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._devices = DeviceZones(roots)
        self._hardware: Hardware | None = None
        self._inputs: object = None
        self._read_at = float("-inf")
        self.spec: NodeTopologySpec | None = None
        self.lacks: list[str] = []

    def refresh(self, kubelet: Kubelet, listed: Collection[str] | None, now: float) -> None:
        """Read the topology again if need be. `listed` has the uids of the pods that had a cgroup just before."""
        paths = f"{kubelet.root}/cpu_manager_state", f"{kubelet.root}/memory_manager_state", kubelet.device_checkpoint
        live = None if listed is None else frozenset(listed)
        try:
            online = read_online_cpus(self._roots.sys)
            inputs = live, online, kubelet.config, kubelet.config_error, [_version(path) for path in paths]
            if inputs == self._inputs and now - self._read_at < _READ_EVERY_SECONDS:
                return
            if self._hardware is None or self._hardware.online != online:
                self._hardware = read_hardware(self._roots.sys, online)
            self._inputs, self._read_at = inputs, now
            state = _State(
                _read_if_there(paths[0], parse_cpu_state),
                _read_if_there(paths[1], parse_memory_state),
                _read_if_there(paths[2], parse_device_state),
            )
            if live is not None:
                live = live.intersection(kubelet.pods())  # one that ended meanwhile may be gone from the files
            config, lacks = _config_in_force(kubelet, state)
            devices, unplaced = self._devices.count(state.devices, self._hardware, live) if state.devices else ({}, [])
            self.spec, self.lacks = _spec(self._hardware, config, state, devices, live), lacks + unplaced
        except BadInput as error:
            self.spec, self.lacks, self._inputs = None, [f"the topology: {error}"], None


def _version(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _read_if_there(path: str, parse: Callable[[bytes], T]) -> T | None:
    try:
        return read(path, parse)
    except Missing:
        return None


def _config_in_force(kubelet: Kubelet, state: _State) -> tuple[KubeletConfig, list[str]]:
    config = kubelet.config
    if config is None:
        if kubelet.config_error:
            raise BadInput(kubelet.config_error)
        if state.cpus or state.memory or state.devices:
            raise BadInput(f"{kubelet.root} holds a kubelet's state but no config.yaml; give --kubelet-config")
        return KubeletConfig(), [
            f"a kubelet: none is running and {kubelet.root} has no config.yaml, so nothing is aligned"
        ]
    for name, configured, recorded in (
        ("cpu_manager_state", config.cpu_manager_policy, state.cpus.policy if state.cpus else None),
        ("memory_manager_state", config.memory_manager_policy, state.memory.policy_name if state.memory else None),
    ):
        if configured.lower() != (recorded or "none").lower():
            found = f"has policy {recorded}" if recorded else "is missing"
            raise BadInput(f"{kubelet.root}/{name} {found}, but the kubelet's policy is {configured}")
    return config, [f"the kubelet's newest settings: {kubelet.config_error}"] if kubelet.config_error else []


def _reserved_cpus(hardware: Hardware, config: KubeletConfig) -> int:
    try:
        if config.reserved_system_cpus:
            return parse_cpuset(config.reserved_system_cpus) & hardware.online
        if config.cpu_manager_policy == "none":
            return 0
        nanos = sum(
            parse_resource_nanos(CPU, reserved.get(CPU, 0))
            for reserved in (config.kube_reserved, config.system_reserved)
        )
    except BadInput as error:
        raise BadInput(f"the kubelet's reserved CPUs: {error}") from None
    count = ceil_div(nanos, NANOS)
    if not 0 < count <= len(hardware.cpus):
        raise BadInput(f"a kubelet with the static CPU policy cannot reserve {count} of {len(hardware.cpus)} CPUs")
    return default_reserved(hardware.cpus, count)


def _spec(
    hardware: Hardware,
    config: KubeletConfig,
    state: _State,
    devices: dict[str, KubeletDevices],
    live: frozenset[str] | None,
) -> NodeTopologySpec:
    reserved = _reserved_cpus(hardware, config)
    unheld, pod_cpus = hardware.online, {}
    if state.cpus and state.cpus.policy == "static":
        unheld &= state.cpus.unheld(live)
        pod_cpus = {uid: cpus & hardware.online for uid, cpus in state.cpus.pods.items() if live and uid in live}
    memory, held = {}, Held()
    if state.memory and state.memory.policy_name == "Static":
        memory = state.memory.zones(live)
        held = state.memory.held(memory, live)
        if unknown := memory.keys() - hardware.zones.keys():
            raise BadInput(f"the kubelet's memory state has zone {min(unknown)}, which the machine has not")
    for counts in devices.values():
        held.update(counts.held)
    return NodeTopologySpec(
        kubelet=KubeletJson(
            topology_policy=config.topology_manager_policy,
            topology_scope=config.topology_manager_scope,
            cpu_policy=config.cpu_manager_policy,
            memory_policy=config.memory_manager_policy,
            options=config.options,
        ),
        cpus=hardware.cpus,
        reserved_cpus=format_cpuset(reserved),
        free_cpus=format_cpuset(unheld & ~reserved),
        zones=tuple(_zone(zone, distances, memory.get(zone), devices) for zone, distances in hardware.zones.items()),
        pod_uids=None if live is None else tuple(sorted(live)),
        pod_allocations=None if live is None else _allocations(pod_cpus, held),
    )


def _zone(
    zone: int, distances: tuple[int, ...], memory: ZoneMemory | None, devices: dict[str, KubeletDevices]
) -> ZoneJson:
    resources = {
        name: AmountJson(str(counts.total[zone]), str(counts.free.get(zone, 0)))
        for name, counts in devices.items()
        if zone in counts.total
    }
    if memory:
        resources |= {name: AmountJson(str(size), str(memory.free[name])) for name, size in memory.allocatable.items()}
    return ZoneJson(id=zone, memory_group=memory.group if memory else (), resources=resources, distances=distances)


def _allocations(pod_cpus: dict[str, int], held: Held) -> tuple[PodAllocationJson, ...]:
    amounts: defaultdict[str, defaultdict[int, dict[str, Quantity]]] = defaultdict(lambda: defaultdict(dict))
    for (uid, zone, resource), amount in sorted(held.items()):
        amounts[uid][zone][resource] = str(amount)
    return tuple(
        PodAllocationJson(
            uid=uid,
            cpus=format_cpuset(pod_cpus.get(uid, 0)),
            zones=tuple(HeldJson(zone, resources) for zone, resources in amounts[uid].items()),
        )
        for uid in sorted(pod_cpus.keys() | amounts.keys())
    )
