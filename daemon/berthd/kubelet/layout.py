"""Models how a machine's CPUs are arranged, and which of them the kubelet takes. A set of CPUs is an integer's bits."""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from msgspec import Struct

from berthd.model.topology.report import Cpu


class _Unit(Struct, frozen=True, gc=False):
    """A socket or a zone."""

    cpus: int
    id: int
    parts: "tuple[_Unit, ...]" = ()
    cores: tuple[int, ...] = ()
    """By size, then by lowest CPU."""


class Layout(Struct, frozen=True, gc=False, eq=False):
    cpus: int
    zone_cpus: dict[int, int]
    cores: tuple[int, ...]
    threads_per_core: int
    units: tuple[_Unit, ...]
    """Zones made of sockets or, on a machine with more zones than sockets, sockets made of zones."""
    smallest_unit: int
    """In CPUs."""

    __hash__ = object.__hash__


def _grouped(pairs: Iterable[tuple[int, int]]) -> dict[int, int]:
    groups: dict[int, int] = defaultdict(int)
    for key, cpu in pairs:
        groups[key] |= 1 << cpu
    return dict(sorted(groups.items()))


@lru_cache(maxsize=256)
def layout_of(cpus: tuple[Cpu, ...]) -> Layout:
    zones = _grouped((cpu.zone, cpu.id) for cpu in cpus)
    sockets = _grouped((cpu.socket, cpu.id) for cpu in cpus)
    by_core = _grouped(((cpu.socket << 32) + cpu.core, cpu.id) for cpu in cpus)
    cores = tuple(sorted(by_core.values(), key=lambda core: (core.bit_count(), core & -core)))
    upper, lower = (zones, sockets) if len(sockets) >= len(zones) else (sockets, zones)
    units = tuple(
        _Unit(
            outer,
            outer_id,
            tuple(
                _Unit(inner, inner_id, cores=tuple(core for core in cores if core & inner & outer))
                for inner_id, inner in lower.items()
                if inner & outer
            ),
        )
        for outer_id, outer in upper.items()
    )
    smallest = min((cpus.bit_count() for cpus in (*zones.values(), *sockets.values())), default=0)
    return Layout(sum(zones.values()), zones, cores, len(cpus) // len(cores) if cores else 1, units, smallest)


def _fullest_first(units: tuple[_Unit, ...], pool: int) -> list[_Unit]:
    present = [unit for unit in units if unit.cpus & pool]
    if len(present) > 1:
        present.sort(key=lambda unit: (unit.cpus & pool).bit_count())  # stable, so ties stay in order of id
    return present


def _upper_units(layout: Layout, pool: int) -> list[_Unit]:
    return _fullest_first(layout.units, pool)


def _lower_units(layout: Layout, pool: int) -> list[_Unit]:
    for unit in layout.units:
        if len(unit.parts) == 1 and pool & unit.cpus == pool:
            return list(unit.parts)
    return [part for unit in _fullest_first(layout.units, pool) for part in _fullest_first(unit.parts, pool)]


def lowest(cpus: int, count: int) -> int:
    """Return the `count` lowest CPUs of the set, or all of it."""
    rest = cpus
    for _ in range(min(count, cpus.bit_count())):
        rest &= rest - 1
    return cpus ^ rest


def pick(layout: Layout, pool: int, count: int) -> int:
    """Return the `count` CPUs that the kubelet takes from a pool of at least that many.

    It takes whole sockets and zones, then whole cores, then single threads, each time from the fullest parts first.
    """
    if count >= pool.bit_count():
        return pool
    left = pool
    for order in (_upper_units, _lower_units) if count >= layout.smallest_unit else ():
        for unit in order(layout, left):
            if left & unit.cpus == unit.cpus and unit.cpus.bit_count() <= count:
                left, count = left ^ unit.cpus, count - unit.cpus.bit_count()
    for unit in _lower_units(layout, left):
        for core in unit.cores:
            if left & core == core:
                if (size := core.bit_count()) > count:
                    break
                left, count = left ^ core, count - size
    if count:
        for unit in _lower_units(layout, left):
            for *_, threads in sorted(
                ((core & left).bit_count(), core & -core, core & left) for core in unit.cores if core & left
            ):
                taken = lowest(threads, count)
                left, count = left ^ taken, count - taken.bit_count()
                if not count:
                    return pool ^ left
    return pool ^ left


def zones_fullest_first(layout: Layout, pool: int) -> list[int]:
    """Return the CPUs of each zone that has some in the pool, in the order in which the kubelet considers zones."""
    zones_on_top = [unit.cpus for unit in layout.units] == list(layout.zone_cpus.values())
    units = _upper_units(layout, pool) if zones_on_top else _lower_units(layout, pool)
    return list(dict.fromkeys(unit.cpus for unit in units))


def default_reserved(cpus: tuple[Cpu, ...], count: int) -> int:
    """Return the CPUs that a kubelet without `reservedSystemCPUs` keeps, for a reservation of `count` CPUs."""
    layout = layout_of(cpus)
    return pick(layout, layout.cpus, count)
