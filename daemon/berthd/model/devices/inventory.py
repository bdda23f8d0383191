"""Gathers the devices that one node can use, and finds those that selectors match."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from berthd.model.devices.classes import IMPLICIT_RESOURCE_PREFIX, DeviceClass, quota_resource
from berthd.model.devices.slices import Counters, Device, DeviceId, DeviceTaintRule, ResourceSlice, reaches
from berthd.model.formats.quantity import POD_COUNT
from berthd.model.node import Node, Taint
from berthd.model.pausing import checkpoint

_REMEMBERED_SELECTORS = 128
_BLOCKING_EFFECTS = ("NoSchedule", "NoExecute")


class Matches(NamedTuple):
    devices: tuple[Device, ...]
    errors: tuple[tuple[Device, str], ...]
    """The devices on which a selector failed."""


class EqualDevices(NamedTuple):
    """Devices of one node that have the same capacities, and as much left of each."""

    example: Device
    devices: set[Device]
    left: Mapping[str, int] | None
    """None if they are taken whole."""


class DevicePool(NamedTuple):
    counters: Counters
    partitions: tuple[Device, ...]
    """Its devices that consume counters, on whichever node."""


class NodeDevices:
    """The newest generation of each pool that reaches the node. Only its caches change."""

    def __init__(self, node: Node, slices: Iterable[ResourceSlice], rules: Sequence[DeviceTaintRule]) -> None:
        by_pool: defaultdict[tuple[str, str], list[ResourceSlice]] = defaultdict(list)
        for resource_slice in sorted(slices, key=lambda found: (found.pool, found.name)):
            by_pool[resource_slice.pool].append(resource_slice)
        self.pools: dict[tuple[str, str], DevicePool] = {}
        self.doubt = ""
        """Why it is not known what all the node's devices are."""
        self._slices: list[ResourceSlice] = []
        for pool, versions in by_pool.items():
            self._add_pool(pool, versions)
        self.devices = tuple(
            device
            for resource_slice in self._slices
            for device in resource_slice.devices
            if device.node == node.name or (not device.node and reaches(device.reach, node.name, node.labels))
        )
        self.unsupported = tuple(device for device in self.devices if device.unsupported)
        self.taints: dict[DeviceId, tuple[Taint, ...]] = {}
        for device in self.devices:
            checkpoint()
            taints = (*device.taints, *(rule.taint for rule in rules if rule.selects(device.id)))
            if blocking := tuple(taint for taint in taints if taint.effect in _BLOCKING_EFFECTS):
                self.taints[device.id] = blocking
        self._usable = {device for device in self.devices if not device.unsupported}
        self._matches: dict[tuple[str, ...], Matches] = {}
        self.grouped: tuple[int, Sequence[EqualDevices]] = 0, ()
        """The stamp of the node's state whose devices were last grouped, and those groups."""

    def _add_pool(self, pool: tuple[str, str], versions: list[ResourceSlice]) -> None:
        generation = max(version.generation for version in versions)
        slices = [version for version in versions if version.generation == generation]
        devices = [device for resource_slice in slices for device in resource_slice.devices]
        if len({device.id for device in devices}) < len(devices):
            self.doubt = f"pool {pool[1]} of {pool[0]} lists a device twice"
            return
        if len(slices) != slices[0].slice_count:
            self.doubt = f"pool {pool[1]} of {pool[0]} has {len(slices)} of its {slices[0].slice_count} ResourceSlices"
        self._slices += slices
        counters = {name: amount for resource_slice in slices for name, amount in resource_slice.counters.items()}
        # A partition that berthd has not seen or cannot read may be in use, so what is left of a counter is unknown.
        is_known = len(slices) == slices[0].slice_count and not any(device.unsupported for device in devices)
        self.pools[pool] = DevicePool(counters if is_known else {}, tuple(d for d in devices if d.counters))

    def matching(self, selectors: tuple[str, ...]) -> Matches:
        """Return the devices that meet all the selectors. Each runs only on the devices that those before it passed."""
        found = self._matches.get(selectors)
        if found is None:
            devices, errors = [], []
            for resource_slice in self._slices:
                passing = [index for index, device in enumerate(resource_slice.devices) if device in self._usable]
                for expression in selectors:
                    verdicts = _verdicts(resource_slice, expression) if passing else ()
                    errors += [(resource_slice.devices[i], why) for i in passing if isinstance(why := verdicts[i], str)]
                    passing = [index for index in passing if verdicts[index] is True]
                devices += [resource_slice.devices[index] for index in passing]
            if len(self._matches) >= _REMEMBERED_SELECTORS:
                self._matches.clear()
            found = self._matches[selectors] = Matches(tuple(devices), tuple(errors))
        return found


def _verdicts(resource_slice: ResourceSlice, expression: str) -> tuple[bool | str, ...]:
    verdicts = resource_slice.verdicts.get(expression)
    if verdicts is None:
        from berthd.model.devices.cel import evaluate

        verdicts = evaluate(expression, resource_slice.devices)
        if len(resource_slice.verdicts) >= _REMEMBERED_SELECTORS:
            resource_slice.verdicts.clear()
        resource_slice.verdicts[expression] = verdicts
    return verdicts


def extended_classes(classes: Mapping[str, DeviceClass]) -> dict[str, DeviceClass]:
    """Return the class that provides each extended resource. Of two, the newer wins, and then the first by name."""
    ordered = sorted(classes.values(), key=lambda found: (-found.created_at, found.name), reverse=True)
    providers = {found.extended_resource: found for found in ordered if found.extended_resource}
    return providers | {IMPLICIT_RESOURCE_PREFIX + found.name: found for found in ordered}


def class_allocatable(node: Node, devices: NodeDevices, providers: Mapping[str, DeviceClass]) -> dict[str, int]:
    """Return how many devices of each class the node could hand out, under each name that counts them.

    It is an upper bound for arithmetic on requests: classes may overlap, and a shareable device counts once for each
    pod that the node can run. A device plugin's resource takes precedence over a class's.
    """
    allocatable = {}
    for resource, device_class in providers.items():
        matching = () if device_class.unsupported else devices.matching(device_class.selectors).devices
        count = sum(node.allocatable.get(POD_COUNT, 1) if device.is_shareable else 1 for device in matching)
        if count and not node.allocatable.get(resource):
            allocatable[resource] = allocatable[quota_resource(device_class.name)] = count
    return allocatable
