"""Turns a pod's claims into requests, so that queues, gangs and preemption count devices as they count CPUs."""

from collections import Counter
from collections.abc import Iterable, Mapping

from berthd.model.devices.claims import Allocation, ClaimSpec, DeviceRequest
from berthd.model.devices.classes import DeviceClass, quota_resource


def least_devices(spec: ClaimSpec) -> Counter[str]:
    """Return by class the fewest devices that the claim can be allocated."""
    counts: Counter[str] = Counter()
    for alternatives in spec.requests:
        first = alternatives[0]
        if not first.admin_access and all(other.device_class == first.device_class for other in alternatives):
            counts[first.device_class] += min(option.count or 1 for option in alternatives)
    return counts


def allocated_devices(spec: ClaimSpec, allocation: Allocation) -> Counter[str]:
    """Return by class the devices that the claim has."""
    options = {option.name: option for alternatives in spec.requests for option in alternatives}
    results = allocation.devices.results
    return devices_of(options[result.request] for result in results if result.request in options)


def devices_of(requests: Iterable[DeviceRequest]) -> Counter[str]:
    """Count by class, given one request for each device. Admin access takes a device from nobody."""
    return Counter(request.device_class for request in requests if not request.admin_access)


def charges_for(
    counts: Mapping[str, int], classes: Mapping[str, DeviceClass], as_extended: bool = True
) -> Counter[str]:
    """Return devices by class as resources. As in a ResourceQuota, they count as the extended resource too."""
    charges: Counter[str] = Counter()
    for name, count in counts.items():
        charges[quota_resource(name)] += count
        if as_extended and (device_class := classes.get(name)) and device_class.extended_resource:
            charges[device_class.extended_resource] += count
    return charges
