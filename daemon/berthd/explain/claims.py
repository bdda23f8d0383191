"""Describes a node's devices and who holds them, and the devices that a pod has."""

from collections import Counter, defaultdict

from berthd.decide.devices.holdings import allocations_of, device_use, holdings_on
from berthd.model.devices.classes import is_class_resource
from berthd.model.devices.slices import Device
from berthd.model.formats.quantity import BATCH_CPU, BATCH_MEMORY, MID_CPU, MID_MEMORY
from berthd.model.pod import HAS_DEVICES, Pod
from berthd.model.replies.nodes import DeviceHolder, DeviceOnNode, ResourceRoom
from berthd.model.replies.plans import AllocatedDevice
from berthd.state.node_state import NodeState
from berthd.state.session import Session

_NOT_DEVICES = (BATCH_CPU, BATCH_MEMORY, MID_CPU, MID_MEMORY)


def devices_of_pod(pod: Pod) -> dict[str, list[AllocatedDevice]]:
    """Return by each claim's name the devices that it has, or has been assigned."""
    return {
        key.partition("/")[2]: [AllocatedDevice(one.request, *one.device_id) for one in allocation.devices.results]
        for key, allocation in allocations_of(pod)
    }


def device_counts(state: NodeState) -> dict[str, ResourceRoom]:
    """Count a node's extended resources by name, and the devices of its own ResourceSlices by driver."""
    node = state.node
    counts = {
        name: ResourceRoom(amount, state.requested.get(name, 0))
        for name, amount in node.allocatable.items()
        if "/" in name and amount and name not in _NOT_DEVICES and name not in node.from_devices
    }
    if state.devices:
        held, local = holdings_on(state).by_device, [device.id for device in state.devices.devices if device.node]
        used = Counter(device[0] for device in local if device in held)
        counts |= {driver: ResourceRoom(total, used[driver]) for driver, total in Counter(d[0] for d in local).items()}
    return dict(sorted(counts.items()))


def shown_resources(state: NodeState) -> set[str]:
    """Return the resources that the node offers or is asked for, less the bounds that stand for devices."""
    offered = {name for name, amount in state.node.allocatable.items() if amount}
    return {name for name in offered | state.requested.keys() if not is_class_resource(name)} - state.node.from_devices


def describe_devices(session: Session, state: NodeState) -> list[DeviceOnNode]:
    if state.devices is None:
        return []
    users, holdings, taints = defaultdict(list), device_use(session).holdings, state.devices.taints
    is_local = all(device.node for device in state.devices.devices)
    for other in [state] if is_local else session.states:
        for pod in other.pods.values() if other.signature & HAS_DEVICES else ():
            for key, _ in allocations_of(pod):
                users[key].append(pod.key)

    def described(device: Device) -> DeviceOnNode:
        holders = [
            DeviceHolder(key, sorted(users[key]), {name: str(used) for name, used in result.consumed_capacity.items()})
            for (key, _), (result, _) in sorted(holdings.by_device.get(device.id, {}).items())
        ]
        problem = device.unsupported or ", ".join(f"tainted {taint}" for taint in taints.get(device.id, ()))
        return DeviceOnNode(*device.id, device.numa_zone, device.pcie_root, holders, problem)

    return [described(device) for device in state.devices.devices]
