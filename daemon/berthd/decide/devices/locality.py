"""Improves a pod's devices, so that they share a PCIe root or a NUMA zone with each other and with its CPUs."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

from msgspec.structs import replace

from berthd.decide.devices.search import DeviceSearch, Pick, WantedClaim
from berthd.model.devices.slices import Device

_Test = Callable[[Device], bool]


def closest_picks(
    search: DeviceSearch, claims: Sequence[WantedClaim], picks: list[Pick], cpu_zones: Collection[int]
) -> list[Pick]:
    """Return picks for the same alternatives that lie closest together. A device that names no place fits any."""
    if len(picks) < 2 and not cpu_zones:
        return picks
    chosen = {(pick.claim, pick.request) for pick in picks}
    narrowed = []
    for index, (name, spec) in enumerate(claims):
        requests = tuple(tuple(option for option in options if (index, option) in chosen) for options in spec.requests)
        narrowed.append(WantedClaim(name, replace(spec, requests=requests)))
    free = {found.device for _, request in chosen for found in search.candidates(request)}
    for allows in _neighbourhoods(free, cpu_zones, several=len(picks) > 1):
        if isinstance(closer := search.run(narrowed, allows), list):
            return closer
    return picks


def _neighbourhoods(free: Collection[Device], cpu_zones: Collection[int], several: bool) -> Iterator[_Test]:
    """Yield ever wider sets of devices. The one with the fewest free comes first, so that others stay whole."""
    roots = Counter(device.pcie_root for device in free if device.pcie_root is not None)
    zones = Counter(device.numa_zone for device in free if device.numa_zone is not None)
    by_root = [_on_root(root) for root in sorted(roots, key=lambda root: (roots[root], root))] if several else []
    if cpu_zones and zones:
        near_cpus = _in_zones(cpu_zones)
        yield from (_both(on_root, near_cpus) for on_root in by_root)
        yield near_cpus
    if len(roots) > 1:
        yield from by_root
    if several and len(zones) > 1:
        yield from (_in_zones([zone]) for zone in sorted(zones, key=lambda zone: (zones[zone], zone)))


def _on_root(root: str) -> _Test:
    return lambda device: device.pcie_root in (None, root)


def _in_zones(zones: Collection[int]) -> _Test:
    return lambda device: device.numa_zone is None or device.numa_zone in zones


def _both(first: _Test, second: _Test) -> _Test:
    return lambda device: first(device) and second(device)
