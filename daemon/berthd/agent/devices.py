"""Counts devices in each zone, from the kubelet's device checkpoint.

The checkpoint gives the zone of a device only while a pod holds it. For a free one the zone comes from its PCI address,
or from the last time it was held.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import cache

from msgspec import Struct, field

from berthd.agent.files import Roots
from berthd.agent.kernel import Hardware, read_gpu_addresses, read_pci_zone
from berthd.agent.kubelet_state import Held, LivePods
from berthd.model.formats.errors import quoted
from berthd.model.formats.wire import decode

_NO_ZONE = -1


class _Entry(Struct, rename="pascal"):
    pod_uid: str = field(name="PodUID")
    resource_name: str
    by_zone: dict[int, tuple[str, ...]] = field(name="DeviceIDs")


class DeviceState(Struct, rename="pascal"):
    registered_devices: dict[str, tuple[str, ...]]
    """The healthy ones only."""
    pod_device_entries: tuple[_Entry, ...] = ()


class _Checkpoint(Struct, rename="pascal"):
    data: DeviceState


class KubeletDevices(Struct, frozen=True):
    total: Mapping[int, int]
    free: Mapping[int, int]
    held: Held


def parse_device_state(content: bytes) -> DeviceState:
    return decode(content, _Checkpoint).data


class DeviceZones:
    """Remembers where each device that the kubelet still lists was seen."""

    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._seen: dict[tuple[str, str], frozenset[int]] = {}

    def count(
        self, state: DeviceState, hardware: Hardware, live: LivePods
    ) -> tuple[dict[str, KubeletDevices], list[str]]:
        """Return the counts by resource, and a sentence for each resource that had to be left out."""
        placed: defaultdict[tuple[str, str], frozenset[int]] = defaultdict(frozenset)
        holders: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for entry in state.pod_device_entries:
            for zone, ids in entry.by_zone.items():
                for device in ids:
                    placed[entry.resource_name, device] |= {zone}
                if live is None or entry.pod_uid in live:
                    holders[entry.resource_name].update(dict.fromkeys(ids, entry.pod_uid))
        known = self._seen | placed
        self._seen = {}
        gpu_addresses = cache(lambda: read_gpu_addresses(self._roots.proc))  # read only if there is a GPU to place
        counts, lacks = {}, []
        for resource in sorted(state.registered_devices.keys() | holders.keys()):
            healthy = set(state.registered_devices.get(resource, ()))
            zones = {}
            for device in healthy | holders[resource].keys():
                found = known.get((resource, device)) or self._locate(device, gpu_addresses)
                self._seen[resource, device] = zones[device] = found
            if not zones or any(found == {_NO_ZONE} for found in zones.values()):
                continue  # its plugin reports no zones, so the kubelet does not align it
            zone_of = {device: min(found) for device, found in zones.items() if len(found) == 1}
            if len(zone_of) == len(zones) and set(zone_of.values()) <= set(hardware.zones):
                free = Counter(zone_of[device] for device in healthy - holders[resource].keys())
                held = Held((uid, zone_of[device], resource) for device, uid in holders[resource].items())
                counts[resource] = KubeletDevices(Counter(zone_of.values()), free, held)
            elif len(hardware.zones) > 1:
                lacks.append(f"the zones of {quoted(resource)}: not every device is known to be in exactly one")
        return counts, lacks

    def _locate(self, device: str, gpu_addresses: Callable[[], Mapping[str, str]]) -> frozenset[int]:
        physical = device.partition("::")[0]  # a time-sliced GPU is listed as UUID::0, UUID::1 and so on
        address = gpu_addresses().get(physical, "") if physical.startswith("GPU-") else physical
        zone = read_pci_zone(self._roots.sys, address)
        return frozenset(() if zone is None else (zone,))
