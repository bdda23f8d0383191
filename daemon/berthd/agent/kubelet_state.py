"""Reads the checkpoints of the kubelet's CPU and memory managers, and works out what is free according to them.

The kubelet forgets a pod that has ended only when it next looks, which for memory is the next admission. So what is
free is what the file says, plus what pods that are not `live` hold. `live` is None when the pods are unknown.
Checksums are not verified: they hash Go's rendering of the kubelet's own types.
"""

from collections import Counter
from collections.abc import Container
from typing import Annotated, Literal

from msgspec import Meta, Struct

from berthd.model.batch.push import Amount
from berthd.model.formats.cpuset import parse_cpuset
from berthd.model.formats.errors import BadInput
from berthd.model.formats.wire import Wire, decode

ZoneId = Annotated[int, Meta(ge=0, le=1023)]
LivePods = Container[str] | None
Held = Counter[tuple[str, int, str]]
"""Amounts by pod uid, zone and resource."""


class _Envelope(Wire):
    data: str = ""


def _newest_copy(content: bytes) -> bytes | str:
    """Return a checkpoint's state. The newest versions keep it in a string, beside a partial copy for old kubelets."""
    data = decode(content, _Envelope).data
    return data if '"policyName"' in data else content


class _PodCpus(Wire):
    cpu_set: str = ""


class _CpuFile(Wire):
    policy_name: Literal["none", "static"]
    default_cpu_set: str
    entries: dict[str, dict[str, str]] = {}
    pod_entries: dict[str, _PodCpus] = {}


class CpuState(Struct, frozen=True):
    policy: Literal["none", "static"]
    shared: int
    """Held by no container; it includes the reserved CPUs unless `strict-cpu-reservation` is on."""
    pods: dict[str, int]

    def unheld(self, live: LivePods) -> int:
        held = released = 0
        for uid, cpus in self.pods.items():
            if live is None or uid in live:
                held |= cpus
            else:
                released |= cpus
        return (self.shared | released) & ~held


def parse_cpu_state(content: bytes) -> CpuState:
    file = decode(_newest_copy(content), _CpuFile)
    pods = {uid: parse_cpuset(entry.cpu_set) for uid, entry in file.pod_entries.items()}
    for uid, containers in file.entries.items():
        for cpus in containers.values():
            pods[uid] = pods.get(uid, 0) | parse_cpuset(cpus)
    return CpuState(file.policy_name, parse_cpuset(file.default_cpu_set), pods)


class _Table(Wire):
    allocatable: Amount
    free: Amount


class _ZoneState(Wire):
    number_of_assignments: int
    memory_map: dict[str, _Table]
    cells: tuple[ZoneId, ...]


class Block(Wire):
    numa_affinity: tuple[ZoneId, ...]
    type: str
    size: Amount


class _PodMemory(Wire):
    memory_blocks: tuple[Block, ...] = ()


class ZoneMemory(Struct):
    allocatable: dict[str, int]
    free: dict[str, int]
    group: tuple[int, ...]
    """The zones of the memory that is pinned here; empty when none is."""


class MemoryState(Wire):
    policy_name: Literal["None", "Static"]
    machine_state: dict[ZoneId, _ZoneState] = {}
    entries: dict[str, dict[str, tuple[Block, ...]]] = {}
    pod_entries: dict[str, _PodMemory] = {}

    def blocks(self) -> dict[str, tuple[Block, ...]]:
        """Return the blocks by pod uid. Where a pod has blocks of its own, its containers' are carved out of them."""
        of_containers = {uid: sum(containers.values(), ()) for uid, containers in self.entries.items()}
        return of_containers | {uid: entry.memory_blocks for uid, entry in self.pod_entries.items()}

    def zones(self, live: LivePods) -> dict[int, ZoneMemory]:
        assignments = {zone: state.number_of_assignments for zone, state in self.machine_state.items()}
        zones = {
            zone: ZoneMemory(
                {name: table.allocatable for name, table in state.memory_map.items()},
                {name: table.free for name, table in state.memory_map.items()},
                tuple(sorted(state.cells)),
            )
            for zone, state in self.machine_state.items()
        }
        for uid, blocks in self.blocks().items():
            for block in blocks if live is not None and uid not in live else ():
                left = block.size
                for zone in block.numa_affinity:  # the kubelet refills each zone in turn
                    memory = zones[zone]
                    returned = min(left, memory.allocatable[block.type] - memory.free[block.type])
                    memory.free[block.type] += returned
                    left -= returned
                    assignments[zone] -= 1
        for zone, memory in zones.items():
            if assignments[zone] <= 0:
                memory.group = ()
        return zones

    def held(self, zones: dict[int, ZoneMemory], live: LivePods) -> Held:
        """Return what pods hold by zone. The file does not say how a block is split, so each fills zones in turn."""
        used = {
            (zone, name): memory.allocatable[name] - free
            for zone, memory in zones.items()
            for name, free in memory.free.items()
        }
        held = Held()
        for uid, blocks in sorted(self.blocks().items()):
            for block in blocks if live is None or uid in live else ():
                left = block.size
                for zone in block.numa_affinity:
                    taken = min(left, used[zone, block.type])
                    used[zone, block.type] -= taken
                    left -= taken
                    held[uid, zone, block.type] += taken
        return held


def parse_memory_state(content: bytes) -> MemoryState:
    state = decode(_newest_copy(content), MemoryState)
    if state.policy_name == "Static" and not state.machine_state:
        raise BadInput("the policy is Static but no zone is listed")
    for zone, listed in state.machine_state.items():
        if any(table.free > table.allocatable for table in listed.memory_map.values()):
            raise BadInput(f"zone {zone} has more free than allocatable")
        if zone not in listed.cells or not state.machine_state.keys() >= set(listed.cells):
            raise BadInput(f"the cells of zone {zone} leave it out or name an unknown zone")
    for block in (block for blocks in state.blocks().values() for block in blocks):
        for zone in block.numa_affinity:
            if zone not in state.machine_state or block.type not in state.machine_state[zone].memory_map:
                raise BadInput(f"a block is on zone {zone}, which has no memory of its type")
    return state
