"""Predicts whether the topology, device, CPU and memory managers of kubelet 1.36 admit a pod, and what it gets."""

from collections.abc import Iterable
from functools import lru_cache

from msgspec.structs import replace

from berthd.kubelet.demand import AlignmentDemand, AlignmentRequest, Amounts
from berthd.kubelet.distribution import pick_distributed
from berthd.kubelet.hints import Hints, MemoryHints, TooManyZones, fallback, least_width, preferred
from berthd.kubelet.layout import pick
from berthd.kubelet.machine import Free, Machine
from berthd.kubelet.verdicts import Admitted, Reason, Rejected, Share
from berthd.model.formats.cpuset import bits_of, ids_of
from berthd.model.formats.quantity import CPU
from berthd.model.pausing import checkpoint
from berthd.model.shape import Role
from berthd.model.topology.report import PodResources, TopologyPolicy

_NO_POLICY, _SINGLE_ZONE, _INIT = TopologyPolicy.NONE, TopologyPolicy.SINGLE_NUMA_NODE, Role.INIT  # enums are slow


class _Refused(Exception):
    def __init__(self, reason: Reason, asked: Amounts, width: int = 0) -> None:
        self.reason, self.asked, self.width = reason, asked, width


class _Admission:
    """The managers' state while one pod's containers go through them. What an init container took is reusable."""

    __slots__ = (
        *("machine", "cpus", "amounts", "groups", "exact", "devices_guessed", "reuses_last"),
        *("reusable_cpus", "reusable_devices", "reusable_memory"),
    )

    def __init__(self, machine: Machine, free: Free, reuses_last: bool) -> None:
        self.machine, self.reuses_last = machine, reuses_last
        self.cpus, self.amounts, self.groups = free.cpus, list(free.amounts), free.groups
        self.exact, self.devices_guessed = not machine.unmodelled, False
        self.reusable_cpus = 0
        self.reusable_devices: dict[str, list[int]] = {}
        self.reusable_memory: dict[int, dict[str, int]] = {}

    def free(self) -> Free:
        return Free(self.machine.canonical(self.cpus), tuple(self.amounts), self.groups)

    def _cpu_hints(self, wanted: int) -> Hints:
        asked, zone_cpus, pool = ((CPU, wanted),), self.machine.zone_cpus, self.cpus | self.reusable_cpus
        counts = tuple([(cpus & pool).bit_count() for cpus in zone_cpus])
        reused = self.reusable_cpus and bits_of(at for at, cpus in enumerate(zone_cpus) if cpus & self.reusable_cpus)
        return Hints(asked, *least_width(self.machine, asked), [(counts, wanted)], reused)

    def _device_hints(self, resource: str, wanted: int) -> Hints:
        asked, counts, reused = ((resource, wanted),), self.amounts[self.machine.rows[resource]], 0
        if reusable := self.reusable_devices.get(resource):
            counts = tuple(map(sum, zip(counts, reusable, strict=True)))
            reused = bits_of(zone for zone, count in enumerate(reusable) if count)
        return Hints(asked, *least_width(self.machine, asked), [(counts, wanted)], reused)

    def _memory_hints(self, asked: Amounts) -> MemoryHints:
        machine, reusable = self.machine, self.reusable_memory
        free = [(self.amounts[machine.rows[resource]], wanted) for resource, wanted in asked]
        bound = [
            (amounts, wanted - max((group.get(resource, 0) for group in reusable.values()), default=0))
            for (resource, wanted), (amounts, _) in zip(asked, free, strict=True)
        ]
        allocatable = [(machine.allocatable[machine.rows[resource]], wanted) for resource, wanted in asked]
        width, zones = least_width(machine, asked)
        return MemoryHints(
            asked, width, zones, bound, free=free, allocatable=allocatable, groups=self.groups, reusable=reusable
        )

    def align(self, request: AlignmentRequest) -> tuple[int, bool]:
        """Return the NUMA affinity that the topology manager chooses, or 0 for none, and whether it is preferred."""
        machine = self.machine
        if machine.policy is _NO_POLICY:
            return 0, False
        lists = [self._cpu_hints(request.cpus)] if request.cpus else []
        for device in request.devices:
            lists.append(self._device_hints(*device))
        if request.memory and (memory := self._memory_hints(request.memory)).exist():
            lists.append(memory)
        single = machine.policy is _SINGLE_ZONE
        if mask := preferred(machine, lists) if lists else machine.zones:
            return 0 if single and mask == machine.zones else mask, True
        if machine.strict:
            failing = next(([hints] for hints in lists if len(lists) > 1 and not preferred(machine, [hints])), lists)
            widths = {1} if single else {hints.preferred_width for hints in failing}
            asked = tuple(item for hints in failing for item in hints.asked)
            raise _Refused(Reason.TOPOLOGY_AFFINITY, asked, widths.pop() if len(widths) == 1 else 0)
        mask, exact = fallback(machine, lists)
        self.exact &= exact
        return mask, False

    def allocate(self, request: AlignmentRequest, affinity: int, is_preferred: bool) -> Share:
        """Take one container's devices, CPUs and memory, in the kubelet's order."""
        is_init = request.role is _INIT
        for resource, wanted in request.devices:
            self._take_devices(resource, wanted, affinity, is_init)
        cpus = self._take_cpus(request.cpus, affinity, is_init) if request.cpus else 0
        memory_zones = self._take_memory(request.memory, affinity, is_preferred, is_init) if request.memory else 0
        return Share(cpus, affinity, memory_zones)

    def _take_devices(self, resource: str, wanted: int, affinity: int, is_init: bool) -> None:
        row = self.machine.rows[resource]
        free = list(self.amounts[row])
        reusable = self.reusable_devices.setdefault(resource, [0] * len(free))
        if sum(free) + sum(reusable) < wanted:
            raise _Refused(Reason.UNEXPECTED_ADMISSION, ((resource, wanted),))
        taken = [0] * len(free)
        for stock, zones in ((reusable, self.machine.zones), (free, affinity), (free, self.machine.zones)):
            stocked = [zone for zone in ids_of(zones) if stock[zone]]
            self.devices_guessed |= len(stocked) > 1 and 0 < wanted < sum(stock[zone] for zone in stocked)
            for zone in stocked:
                amount = min(wanted, stock[zone])
                stock[zone], taken[zone], wanted = stock[zone] - amount, taken[zone] + amount, wanted - amount
        if is_init:
            reusable[:] = map(sum, zip(reusable, taken, strict=True))
        self.amounts[row] = tuple(free)

    def _pick(self, pool: int, count: int) -> int:
        machine = self.machine
        if self.reuses_last and pool & self.cpus not in (0, pool):
            fresh = self._pick(pool & self.cpus, count)
            return fresh | self._pick(pool & ~self.cpus, count - fresh.bit_count())
        if machine.distributes:
            return pick_distributed(machine.layout, pool, count, machine.threads_per_core if machine.full_cores else 1)
        return pick(machine.layout, pool, count)

    def _take_cpus(self, wanted: int, affinity: int, is_init: bool) -> int:
        machine, pool = self.machine, self.cpus | self.reusable_cpus
        if machine.full_cores and (
            wanted % machine.threads_per_core or wanted > (self.cpus & ~machine.reserved_cores).bit_count()
        ):
            raise _Refused(Reason.SMT_ALIGNMENT, ((CPU, wanted),))
        if pool.bit_count() < wanted:
            raise _Refused(Reason.UNEXPECTED_ADMISSION, ((CPU, wanted),))
        taken = self._pick(pool & machine.cpus_in(affinity), wanted)
        if rest := wanted - taken.bit_count():
            taken |= self._pick(pool ^ taken, rest)
        self.cpus &= ~taken
        self.reusable_cpus = self.reusable_cpus | taken if is_init else self.reusable_cpus & ~taken
        return taken

    def _take_memory(self, asked: Amounts, mask: int, is_preferred: bool, is_init: bool) -> int:
        rows = self.machine.rows

        def narrowest_with(zones: int) -> int:
            hints = self._memory_hints(asked)
            found = hints.narrowest((), zones)
            if not found or (is_preferred and found.bit_count() != hints.preferred_width):
                raise _Refused(Reason.UNEXPECTED_ADMISSION, asked, hints.preferred_width if is_preferred else 0)
            return found

        if not mask:
            mask = narrowest_with(0)
        if any(sum(self.amounts[rows[name]][zone] for zone in ids_of(mask)) < wanted for name, wanted in asked):
            mask = narrowest_with(mask)
        zones = ids_of(mask)
        if len(zones) > 1 and any(self.groups[zone] not in (0, mask) for zone in zones):
            raise _Refused(Reason.UNEXPECTED_ADMISSION, asked)
        reusable = self.reusable_memory.setdefault(mask, {})
        for resource, wanted in asked:
            reused, free = reusable.get(resource, 0), list(self.amounts[rows[resource]])
            owed = max(0, wanted - reused)
            for zone in zones:
                amount = min(owed, free[zone])
                free[zone], owed = free[zone] - amount, owed - amount
            self.amounts[rows[resource]] = tuple(free)
            reusable[resource] = max(reused, wanted) if is_init else max(0, reused - wanted)
        self.groups = tuple([mask if mask >> zone & 1 else group for zone, group in enumerate(self.groups)])
        return mask


def _run(machine: Machine, free: Free, demand: AlignmentDemand, reuses_last: bool) -> Admitted | Rejected:
    admission, shares, container = _Admission(machine, free, reuses_last), [], None
    found = free
    try:
        of_pod = admission.align(demand.peak) if machine.pod_scope else None
        for container, request in enumerate(demand.requests):
            checkpoint()
            if container:
                found = admission.free()  # a refusal reports this, not what is left once the container has its CPUs
            shares.append(admission.allocate(request, *(of_pod or admission.align(request))))
    except _Refused as refused:
        return Rejected(refused.reason, container, refused.asked, found, refused.width)
    except TooManyZones:
        return Rejected(None, container, demand.peak.amounts, free)
    return _admitted(admission, free, shares)


def _admitted(admission: _Admission, before: Free, shares: Iterable[Share]) -> Admitted:
    machine, left = admission.machine, admission.free()
    cpus, zones, amounts, groups = before.cpus ^ admission.cpus, 0, [], set()
    for zone, zone_cpus in enumerate(machine.zone_cpus):
        if held := zone_cpus & cpus:
            zones |= 1 << zone
            if not machine.has_ids:
                amounts.append((CPU, zone, held.bit_count()))
    exact = admission.exact and not admission.devices_guessed and (machine.has_ids or zones.bit_count() < 2)
    for resource, row in machine.rows.items():
        if left.amounts[row] is not before.amounts[row]:
            for zone in machine.zone_ids:
                if amount := before.amounts[row][zone] - left.amounts[row][zone]:
                    zones |= 1 << zone
                    amounts.append((resource, zone, amount))
    if left.groups:
        groups = {share.memory_zones for share in shares if share.memory_zones}
    holding = PodResources(cpus if machine.has_ids else 0, tuple(sorted(amounts)), tuple(sorted(groups)))
    return Admitted(tuple(shares), holding, zones, left, exact, admission.devices_guessed)


def _in_first_zone(machine: Machine, free: Free, wanted: int) -> Admitted | None:
    """Admit a lone container that asks only for CPUs, without merging hints, if one zone has them."""
    if machine.full_cores and (wanted % machine.threads_per_core or free.cpus & machine.reserved_cores):
        return None
    for zone, zone_cpus in enumerate(machine.zone_cpus):
        if (pool := zone_cpus & free.cpus).bit_count() >= wanted:
            cpus, mask = pick(machine.layout, pool, wanted), 1 << zone
            share = Share(cpus, 0 if mask == machine.zones and machine.policy is _SINGLE_ZONE else mask, 0)
            holding = PodResources(cpus) if machine.has_ids else PodResources(amounts=((CPU, zone, wanted),))
            left = Free(machine.canonical(free.cpus ^ cpus), free.amounts, free.groups)
            return Admitted((share,), holding, mask, left, not machine.unmodelled, False)
    return None


@lru_cache(maxsize=16384)
def admit(machine: Machine, free: Free, demand: AlignmentDemand) -> Admitted | Rejected:
    """Return the kubelet's verdict on a demand that is `narrowed` to what the machine aligns."""
    request = demand.requests[0]
    simple = len(demand.requests) == 1 and not (
        request.memory or request.devices or machine.distances or machine.distributes
    )
    if simple and machine.policy is not _NO_POLICY and (admitted := _in_first_zone(machine, free, request.cpus)):
        return admitted
    verdict = _run(machine, free, demand, reuses_last=False)
    if machine.has_ids or isinstance(verdict, Rejected) or not demand.has_init:
        return verdict
    # Which cores are free decides how much of an init container's set is reused. Counts do not tell, so the pod must
    # also pass if as little is reused as can be.
    worst = _run(machine, free, demand, reuses_last=True)
    if isinstance(worst, Rejected):
        return worst
    return verdict if worst.left == verdict.left else replace(worst, exact=False)
