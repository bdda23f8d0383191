"""Models the topology manager's hints, and how it merges them into one NUMA affinity.

Terms: a *mask* is a set of zones, as bits, and its *width* is their number. A *hint* is a mask that has enough of one
resource free. It is *preferred* if no narrower mask could hold the request even on an empty machine. The *narrowest*
mask has the fewest zones, and then the least value as an integer.

Invariant: the result is the kubelet's. The kubelet lists every mask for every resource and walks the product of the
lists. Here a list is a predicate, and masks are searched for narrowest first, so the usual answer costs one pass over
the zones.

Example: two zones of 8 CPUs have 2 and 6 free, and only zone 0 has a free GPU. For 4 CPUs the hints are {1}, which is
preferred, and {0, 1}. For the GPU they are {0}, preferred, and {0, 1}. No mask is preferred in both lists, so
`restricted` rejects the pod, and `best-effort` admits it with what `fallback` gives.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from msgspec import Struct

from berthd.kubelet.demand import Amounts
from berthd.kubelet.machine import ByZone, Machine
from berthd.model.formats.cpuset import bits_of, ids_of
from berthd.model.topology.report import TopologyPolicy

_SEARCH_STEPS = 20_000
_MERGED_ZONES = 10
"""Up to this many zones, a merge that is not preferred is exact."""

Need = tuple[ByZone, int]
"""What each zone has of something, and how much of it a mask must have."""


class TooManyZones(Exception):
    """Raised when a machine has so many zones that the search for a mask is given up."""


def masks(width: int, within: int, needs: Sequence[Need], covering: int = 0) -> Iterator[int]:
    """Yield, in ascending order, the masks of this width that lie `within`, meet all needs and hold `covering`."""
    if covering & ~within or covering.bit_count() > width:
        return
    zones, steps = ids_of(within & ~covering), _SEARCH_STEPS
    rows = [[amounts[zone] for zone in zones] for amounts, _ in needs]

    def extend(mask: int, more: int, below: int, lacking: list[int]) -> Iterator[int]:
        nonlocal steps
        if not more:
            if max(lacking) <= 0:
                yield mask
            return
        for highest in range(more - 1, below):
            if (steps := steps - 1) < 0:
                raise TooManyZones
            rest = [lack - row[highest] for lack, row in zip(lacking, rows, strict=True)]
            for lack, row in zip(rest, rows, strict=True):
                if lack > 0 and sum(sorted(row[:highest], reverse=True)[: more - 1]) < lack:
                    break
            else:
                yield from extend(mask | 1 << zones[highest], more - 1, highest, rest)

    covered = ids_of(covering)
    lacking = [wanted - sum(amounts[zone] for zone in covered) for amounts, wanted in needs]
    yield from extend(covering, width - len(covered), len(zones), lacking)


def _widths(within: int, needs: Sequence[Need]) -> range:
    """Return the widths at which each need alone can be met."""
    zones, least = ids_of(within), 1
    for amounts, wanted in needs:
        width = 0
        for amount in sorted((amounts[zone] for zone in zones), reverse=True):
            if wanted <= 0:
                break
            wanted, width = wanted - amount, width + 1
        least = max(least, width + 1 if wanted > 0 else width)
    return range(least, len(zones) + 1)


@lru_cache(maxsize=16384)
def least_width(machine: Machine, asked: Amounts) -> tuple[int, int]:
    """Return the width of a preferred hint, and the zones that hints are drawn from, for one resource or memory."""
    needs = [(machine.total_by_zone(resource), wanted) for resource, wanted in asked]
    if machine.rows.get(asked[0][0]) in machine.memory_rows:
        zones = machine.zones
    else:
        zones = bits_of(zone for zone, total in enumerate(needs[0][0]) if total)
    return next((width for width in _widths(zones, needs) if any(masks(width, zones, needs))), zones.bit_count()), zones


class Hints(Struct, gc=False):
    """The hints for CPUs or for one kind of device."""

    asked: Amounts
    preferred_width: int
    zones: int
    needs: list[Need]
    covering: int = 0

    def accepts(self, mask: int) -> bool:
        return not (mask & ~self.zones or self.covering & ~mask) and _meets(mask, self.needs)

    def of_width(self, width: int, covering: int = 0) -> Iterator[int]:
        return masks(width, self.zones, self.needs, self.covering | covering)

    def exist(self) -> bool:
        return self.accepts(self.zones)

    def narrowest(self, distances: Sequence[ByZone], covering: int = 0) -> int:
        """Return the narrowest hint that holds `covering`, or 0 if there is none."""
        for width in _widths(self.zones, self.needs):
            if found := _closest(self.of_width(width, covering), distances):
                return found
        return 0

    def family(self, zone_ids: Sequence[int]) -> int:
        """Return all hints as one integer: bit m is set if the zones at the positions in m are a hint."""
        return _family(zone_ids, self.zones, self.needs, self.covering)


class MemoryHints(Hints, gc=False, kw_only=True):
    """The hints for memory. A zone that holds pinned memory is offered only with the very group that it is pinned with.

    `needs` are a bound here: they count reusable memory as if it were in every mask.
    """

    free: list[Need]
    allocatable: list[Need]
    groups: ByZone
    reusable: Mapping[int, Mapping[str, int]]

    @property
    def _ungrouped(self) -> int:
        return bits_of(zone for zone, group in enumerate(self.groups) if not group) & self.zones

    def accepts(self, mask: int) -> bool:
        if any(self.groups[zone] not in (0, mask) for zone in ids_of(mask)):
            return False
        reusable = self.reusable.get(mask)
        if not reusable:
            return _meets(mask, self.free)
        pairs = zip(self.asked, self.free, strict=True)
        needs = [(amounts, wanted - reusable.get(resource, 0)) for (resource, wanted), (amounts, _) in pairs]
        return _meets(mask, needs + self.allocatable)

    def _accepted_groups(self) -> list[int]:
        return [group for group in {*self.groups, *self.reusable} if group and self.accepts(group)]

    def of_width(self, width: int, covering: int = 0) -> Iterator[int]:
        groups = [group for group in self._accepted_groups() if group.bit_count() == width and not covering & ~group]
        groups.sort(reverse=True)
        for mask in masks(width, self._ungrouped, self.free, covering):
            while groups and groups[-1] < mask:
                yield groups.pop()
            yield mask
        yield from reversed(groups)

    def exist(self) -> bool:
        return _meets(self._ungrouped, self.free) or bool(self._accepted_groups())

    def family(self, zone_ids: Sequence[int]) -> int:
        family = _family(zone_ids, self._ungrouped, self.free, 0)
        for group in self._accepted_groups():
            family |= 1 << _positions(group, zone_ids)
        return family


def _meets(mask: int, needs: Sequence[Need]) -> bool:
    zones = ids_of(mask)
    return all(sum([amounts[zone] for zone in zones]) >= wanted for amounts, wanted in needs)


def _closest(ascending: Iterator[int], distances: Sequence[ByZone]) -> int:
    """Return the first of some masks of one width, or with distances the most compact. 0 if there are none."""
    if not distances:
        return next(ascending, 0)

    def spread(mask: int) -> int:
        zones = ids_of(mask)
        return sum([distances[one][other] for one in zones for other in zones])

    return min(ascending, key=spread, default=0)


def preferred(machine: Machine, lists: Sequence[Hints]) -> int:
    """Return the narrowest mask that is a preferred hint in every list, or 0."""
    width = lists[0].preferred_width
    if width > 1 and machine.policy is TopologyPolicy.SINGLE_NUMA_NODE:
        return 0
    within, covering, needs, memory = machine.zones, 0, [], None
    for hints in lists:
        if hints.preferred_width != width:
            return 0
        if isinstance(hints, MemoryHints):
            memory = hints
        within, covering = within & hints.zones, covering | hints.covering
        needs += hints.needs
    found = _single_zones(within, needs, covering) if width == 1 else masks(width, within, needs, covering)
    return _closest(filter(memory.accepts, found) if memory else found, machine.distances)


def _single_zones(within: int, needs: Sequence[Need], covering: int) -> Iterator[int]:
    for zone in range(within.bit_length()):
        for amounts, wanted in needs:
            if amounts[zone] < wanted:
                break
        else:
            if within >> zone & 1 and covering in (0, 1 << zone):
                yield 1 << zone


def fallback(machine: Machine, lists: Sequence[Hints]) -> tuple[int, bool]:
    """Return the merge's result when nothing is preferred, and whether that result is exact."""
    lists = [hints for hints in lists if hints.exist()]
    if not lists:
        return machine.zones, True
    narrowest = [hints.narrowest(machine.distances) for hints in lists]
    widest = max(narrowest, key=int.bit_count)
    entries = sum(len(hints.asked) for hints in lists)  # memory enters the merge once for each type
    if entries == 1 or len(machine.zone_ids) > _MERGED_ZONES:
        return widest, entries == 1
    zone_ids = machine.zone_ids
    reached = 1 << (1 << len(zone_ids)) - 1
    for hints in lists:
        family = hints.family(zone_ids)
        for _ in hints.asked:
            reached = _intersections(reached, family, len(zone_ids))
    target = widest.bit_count()
    for width in (*range(target, 0, -1), *range(target + 1, len(zone_ids) + 1)):
        if found := reached & _of_width(len(zone_ids), width):
            ascending = (bits_of(zone_ids[at] for at in ids_of(positions)) for positions in ids_of(found))
            return _closest(ascending, machine.distances), True
    return machine.zones, True


def _positions(mask: int, zone_ids: Sequence[int]) -> int:
    return bits_of(at for at, zone in enumerate(zone_ids) if mask >> zone & 1)


def _family(zone_ids: Sequence[int], within: int, needs: Sequence[Need], covering: int) -> int:
    family = (1 << (1 << len(zone_ids))) - 2
    for at, zone in enumerate(zone_ids):
        if not within >> zone & 1:
            family &= ~_holding(len(zone_ids), at)
        if covering >> zone & 1:
            family &= _holding(len(zone_ids), at)
    for amounts, wanted in needs:
        sums = [0]
        for zone in zone_ids:
            sums += [total + amounts[zone] for total in sums]
        family &= int("".join(["1" if total >= wanted else "0" for total in reversed(sums)]), 2)
    return family


@lru_cache(maxsize=128)
def _holding(zones: int, position: int) -> int:
    return bits_of(mask for mask in range(1 << zones) if mask >> position & 1)


@lru_cache(maxsize=128)
def _of_width(zones: int, width: int) -> int:
    return bits_of(mask for mask in range(1 << zones) if mask.bit_count() == width)


def _intersections(these: int, those: int, zones: int) -> int:
    """Return the family of all `a & b`, found by settling one zone of `b` at a time."""
    if not those or not zones:
        return these if those else 0
    half, holding = 1 << zones - 1, _holding(_MERGED_ZONES, zones - 1)
    without_zone = these & ~holding | (these & holding) >> half
    return _intersections(these, those >> half, zones - 1) | _intersections(
        without_zone, those & (1 << half) - 1, zones - 1
    )
