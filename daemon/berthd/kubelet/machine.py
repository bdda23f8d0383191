"""Models a node as its kubelet's resource managers see it: a `Machine`, which stays, and what is `Free` on it.

Sequences by zone are indexed by zone id. Where a report gives only counts, CPUs get made-up ids.
"""

from functools import lru_cache

from msgspec import Struct

from berthd.kubelet.layout import Layout, layout_of, lowest, pick
from berthd.model.formats.cpuset import bits_of, ids_of
from berthd.model.formats.quantity import CPU
from berthd.model.policy.numa import NumaPool
from berthd.model.topology.report import Cpu, PodResources, ReportedResources, Supply, TopologyPolicy, is_memory

FULL_CORES = "full-pcpus-only"
DISTRIBUTE = "distribute-cpus-across-numa"
CLOSEST = "prefer-closest-numa-nodes"
# Neither of the last two changes admission.
_MODELLED_OPTIONS = (FULL_CORES, DISTRIBUTE, CLOSEST, "strict-cpu-reservation", "max-allowable-numa-nodes")

_NO_POOL = NumaPool()
_NOTHING = Supply(0, 0, 0)

ByZone = tuple[int, ...]


class Free(Struct, frozen=True, gc=False, cache_hash=True):
    cpus: int
    amounts: tuple[ByZone, ...] = ()
    """For each of the machine's `resources`."""
    groups: ByZone = ()
    """The zones of the memory pinned on each zone."""


class _Description(Struct, frozen=True, gc=False):
    policy: TopologyPolicy
    pod_scope: bool
    options: tuple[str, ...]
    zones: int
    layout: Layout
    has_ids: bool
    pins_cpus: bool
    reserved: int
    threads_per_core: int
    resources: tuple[str, ...]
    """Memory, hugepages and devices."""
    totals: tuple[ByZone, ...]
    allocatable: tuple[ByZone, ...]
    distances: tuple[ByZone, ...]


class Machine:
    """A node's hardware and kubelet settings. Like nodes share one, so it is compared by identity."""

    def __init__(self, described: _Description) -> None:
        self.policy, self.pod_scope, self.options = described.policy, described.pod_scope, described.options
        self.zones, self.layout, self.has_ids = described.zones, described.layout, described.has_ids
        self.reserved, self.threads_per_core = described.reserved, described.threads_per_core
        self.resources, self.totals, self.allocatable = described.resources, described.totals, described.allocatable
        self.zone_ids = ids_of(self.zones)
        self.zone_cpus = tuple(self.layout.zone_cpus.get(zone, 0) for zone in range(self.zones.bit_length()))
        self.rows = {resource: row for row, resource in enumerate(self.resources)}
        self.memory_rows = tuple(row for resource, row in self.rows.items() if is_memory(resource))
        self.aligned = frozenset((*self.resources, CPU) if described.pins_cpus else self.resources)
        self.strict = self.policy in (TopologyPolicy.RESTRICTED, TopologyPolicy.SINGLE_NUMA_NODE)
        self.full_cores = FULL_CORES in self.options
        self.distributes = DISTRIBUTE in self.options
        wants_closest = CLOSEST in self.options and self.policy is not TopologyPolicy.SINGLE_NUMA_NODE
        self.distances = described.distances if wants_closest else ()
        self.unmodelled = tuple(option for option in self.options if option.partition("=")[0] not in _MODELLED_OPTIONS)
        if wants_closest and not self.distances and len(self.zone_ids) > 2:
            self.unmodelled += (f"{CLOSEST} without distances",)
        self.reserved_cores = sum(core for core in self.layout.cores if core & self.reserved)
        no_groups = (0,) * len(self.zone_cpus) if self.memory_rows else ()
        self.empty = Free(self.layout.cpus & ~self.reserved, self.allocatable, no_groups)

    def by_zone(self, free: Free, resource: str) -> ByZone:
        if resource == CPU:
            return tuple([(cpus & free.cpus).bit_count() for cpus in self.zone_cpus])
        return free.amounts[self.rows[resource]]

    def total_by_zone(self, resource: str) -> ByZone:
        return self.by_zone(Free(self.layout.cpus, self.totals), resource)

    def cpus_in(self, zones: int) -> int:
        if zones & (zones - 1) == 0:
            return self.zone_cpus[zones.bit_length() - 1] if zones else 0
        return sum(self.zone_cpus[zone] for zone in ids_of(zones))

    def canonical(self, cpus: int) -> int:
        """Renumber made-up CPU ids, which are interchangeable, so that each zone's highest are the free ones."""
        if self.has_ids:
            return cpus
        return sum(zone & -(1 << zone.bit_length() - (zone & cpus).bit_count()) for zone in self.zone_cpus)

    def itemized(self, holding: PodResources) -> list[tuple[str, int, int]]:
        """List (resource, zone, amount) for all of a holding that this machine aligns, CPUs included."""
        items = [
            (CPU, zone, held.bit_count()) for zone in self.zone_ids if (held := self.zone_cpus[zone] & holding.cpus)
        ]
        return items + [item for item in holding.amounts if item[0] in self.aligned and self.zones >> item[1] & 1]

    def has(self, free: Free, holding: PodResources) -> bool:
        """Return whether all of a holding is free."""
        if self.has_ids and holding.cpus & ~free.cpus:
            return False
        return all(self.by_zone(free, name)[zone] >= amount for name, zone, amount in self.itemized(holding))

    def take(self, free: Free, holding: PodResources) -> Free:
        """Return what is left without a holding, or without as much of it as is there."""
        cpus, amounts, groups = free.cpus, [list(row) for row in free.amounts], list(free.groups)
        for resource, zone, amount in self.itemized(holding):
            if resource != CPU:
                amounts[self.rows[resource]][zone] = max(0, amounts[self.rows[resource]][zone] - amount)
                if is_memory(resource):
                    groups[zone] = groups[zone] or 1 << zone
            elif self.has_ids and holding.cpus:
                cpus &= ~holding.cpus
            else:
                cpus ^= pick(self.layout, cpus & self.zone_cpus[zone], amount)
        for group in holding.memory_groups if groups else ():
            for zone in ids_of(group & self.zones):
                groups[zone] = group & self.zones
        return Free(self.canonical(cpus), tuple(map(tuple, amounts)), tuple(groups))

    def give(self, free: Free, holding: PodResources, likely_cpus: int = 0) -> Free:
        """Return what is free once a holding is given back. CPUs known only by count come from `likely_cpus`."""
        cpus, amounts, groups = free.cpus, [list(row) for row in free.amounts], list(free.groups)
        touched = set()
        for resource, zone, amount in self.itemized(holding):
            if resource != CPU:
                row = self.rows[resource]
                amounts[row][zone] = min(self.allocatable[row][zone], amounts[row][zone] + amount)
                if is_memory(resource):
                    touched.add(groups[zone])
            elif self.has_ids and holding.cpus:
                cpus |= holding.cpus & self.empty.cpus
            else:
                held = self.zone_cpus[zone] & self.empty.cpus & ~cpus
                returned = pick(self.layout, held & likely_cpus, amount)
                cpus |= returned | lowest(held ^ returned, amount - returned.bit_count())
        for group in touched:
            zones = ids_of(group)
            if all(amounts[row][zone] == self.allocatable[row][zone] for row in self.memory_rows for zone in zones):
                groups = [0 if other == group else other for other in groups]
        return Free(self.canonical(cpus), tuple(map(tuple, amounts)), tuple(groups))


_machine = lru_cache(maxsize=1024)(Machine)


@lru_cache(maxsize=256)
def _made_up_layout(capacities: ByZone) -> Layout:
    """Make up a layout for a report of counts, in which each zone is one socket of single-thread cores."""
    zones = [zone for zone, capacity in enumerate(capacities) for _ in range(capacity)]
    return layout_of(tuple(Cpu(cpu, cpu, zone, zone) for cpu, zone in enumerate(zones)))


def _cpus_of(figures: ReportedResources, pool: NumaPool, zones: range) -> tuple[Layout, int, int]:
    """Return the layout, the reserved CPUs and the free CPUs."""
    if figures.cpus:
        layout = layout_of(figures.cpus)
        reserved = figures.reserved_cpus if figures.reserved_cpus is not None else pool.reserved_cpus
        if reserved is None:
            reserved = pick(layout, layout.cpus, figures.reserved_cpu_count)
        return layout, int(reserved) & layout.cpus, figures.free_cpus & ~reserved
    supplies = [figures.supplies.get(CPU, {}).get(zone, _NOTHING) for zone in zones]
    layout = _made_up_layout(tuple(supply.total for supply in supplies))
    reserved = free = 0
    for zone, cpus in layout.zone_cpus.items():
        reserved |= lowest(cpus, supplies[zone].total - supplies[zone].allocatable)
        free |= cpus ^ lowest(cpus, supplies[zone].total - supplies[zone].free)
    return layout, reserved, free


def machine_of(figures: ReportedResources, pool: NumaPool | None = None) -> tuple[Machine, Free]:
    """Return the machine that these figures describe, and what is free. The pool supplies missing settings."""
    pool, settings, zones = pool or _NO_POOL, figures.settings, range(figures.zones.bit_length())
    layout, reserved, free_cpus = _cpus_of(figures, pool, zones)
    pins_cpus = pool.cpu_policy != "none" if settings.pins_cpus is None else settings.pins_cpus
    pins_memory = pool.memory_policy != "None" if settings.pins_memory is None else settings.pins_memory
    options = settings.options
    if options is None:
        options = tuple(sorted({*pool.options, FULL_CORES} if pool.full_pcpus_only else set(pool.options)))
    supplies = {
        resource: [listed.get(zone, _NOTHING) for zone in zones]
        for resource, listed in sorted(figures.supplies.items())
        if resource != CPU and (pins_memory if is_memory(resource) else any(supply.total for supply in listed.values()))
    }
    distances: tuple[ByZone, ...] = ()
    if CLOSEST in options and bits_of(figures.distances) == figures.zones:
        distances = tuple(tuple(figures.distances.get(one, {}).get(other, 0) for other in zones) for one in zones)
    machine = _machine(
        _Description(
            settings.policy or TopologyPolicy(pool.policy or "none"),
            pool.scope == "pod" if settings.pod_scope is None else settings.pod_scope,
            options,
            figures.zones,
            layout,
            bool(figures.cpus),
            pins_cpus and bool(layout.cpus),
            reserved,
            layout.threads_per_core if figures.cpus else pool.threads_per_core,
            tuple(supplies),
            tuple(tuple(supply.total for supply in row) for row in supplies.values()),
            tuple(tuple(supply.allocatable for supply in row) for row in supplies.values()),
            distances,
        )
    )
    amounts = tuple(tuple(supply.free for supply in row) for row in supplies.values())

    def group_of(zone: int) -> int:
        if figures.memory_groups is not None:
            return figures.memory_groups.get(zone, 0)
        # Groups are not published. Memory that is in use is most likely pinned to its zone alone.
        in_use = any(amounts[row][zone] < machine.allocatable[row][zone] for row in machine.memory_rows)
        return 1 << zone if in_use else 0

    return machine, Free(free_cpus, amounts, tuple(map(group_of, zones)) if machine.memory_rows else ())
