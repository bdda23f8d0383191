"""Reads Volcano's `Numatopology`, which has CPU ids, but no scope, no reserved set, no memory and no devices."""

from msgspec import Struct, field
from msgspec.structs import replace

from berthd.model.formats.cpuset import bits_of
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.quantity import CPU, Quantity
from berthd.model.formats.wire import Wire, decode
from berthd.model.topology import reading
from berthd.model.topology.reading import Contradiction, choice, cpus_within
from berthd.model.topology.report import Cpu, KubeletSettings, PodResources, Report, ReportedResources


class _CpuDetail(Struct, gc=False):
    numa: int = 0
    socket: int = 0
    core: int = 0


class _Pool(Wire):
    allocatable: str = ""


class _Container(Wire):
    allocations: dict[str, str] = {}


class _PodAllocation(Wire):
    uid: str = ""
    name: str = ""
    namespace: str = ""
    container_allocations: tuple[_Container, ...] = ()


class _Spec(Wire):
    policies: dict[str, str] = {}
    cpu_detail: dict[str, _CpuDetail] = {}
    numares: dict[str, _Pool] = {}
    res_reserved: dict[str, Quantity] = {}
    pod_allocations: tuple[_PodAllocation, ...] | None = None


class _Numatopology(Wire):
    spec: _Spec = field(default_factory=_Spec)


def _cpu(key: str, detail: _CpuDetail) -> Cpu:
    if not (key.isascii() and key.isdigit() and len(key) < 10):
        raise BadInput(f"cpuDetail: {quoted(key)} is not a CPU id")
    return Cpu(int(key), detail.core, detail.socket, detail.numa)


def _fill(report: Report, raw: bytes) -> Report:
    spec = decode(raw, _Numatopology).spec
    settings = KubeletSettings(
        policy=choice("TopologyManagerPolicy", spec.policies.get("TopologyManagerPolicy", ""), reading.POLICIES),
        pins_cpus=choice("CPUManagerPolicy", spec.policies.get("CPUManagerPolicy", ""), reading.CPU_POLICIES),
    )
    cpus = reading.checked_cpus(tuple(_cpu(key, detail) for key, detail in spec.cpu_detail.items()))
    if settings.pins_cpus and not cpus:
        raise Contradiction("CPUManagerPolicy is static but cpuDetail is empty")
    machine_cpus = reading.ids_of_cpus(cpus)
    free = cpus_within("numares.cpu.allocatable", spec.numares.get(CPU, _Pool()).allocatable, machine_cpus)
    reserved_count = reading.whole("resReserved.cpu", spec.res_reserved.get(CPU) or 0, round_up=True)
    if cpus and reserved_count > len(cpus):
        raise Contradiction(f"{reserved_count} CPUs are reserved, of {len(cpus)}")
    holdings = {}
    for pod in spec.pod_allocations or ():
        name, held = pod.uid or f"{pod.namespace or 'default'}/{pod.name}", 0
        for container in pod.container_allocations:
            held |= cpus_within(f"the allocation of pod {name}", container.allocations.get(CPU, ""), machine_cpus)
        holdings[name] = PodResources(held)
        free &= ~held
    figures = ReportedResources(settings, bits_of({cpu.zone for cpu in cpus}), cpus, None, reserved_count, free)
    listed = None if spec.pod_allocations is None else frozenset(holdings)
    return replace(report, figures=figures, listed=listed, holdings=holdings)


NUMATOPOLOGIES = reading.report_kind("Numatopology", "nodeinfo.volcano.sh", ("v1alpha1",), "numatopologies", _fill)
