"""Tracks which claims hold each device in a session."""

from collections import Counter
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence

from berthd.model.devices.claims import Allocation, ClaimAssignment, DeviceAssignment, DeviceResult
from berthd.model.devices.inventory import EqualDevices
from berthd.model.devices.slices import Device, DeviceId, qualified
from berthd.model.formats.quantity import parse_nanos
from berthd.model.pausing import shared_checkpoint
from berthd.model.pod import HAS_DEVICES, Pod
from berthd.state.devices import LooseClaim
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.store import EMPTY, Version
from berthd.state.views import PodIndex

_Holder = tuple[str, str]
"""A claim's key and the name of its request."""


def allocations_of(pod: Pod) -> Iterator[tuple[str, Allocation]]:
    """Yield the key and the allocation of each claim that a pod on a node has, or has been assigned."""
    if pod.assignments and (assigned := pod.assignment(DeviceAssignment)):
        yield from ((claim.key, claim.allocation) for claim in assigned.claims)
    else:
        yield from ((e.key, e.claim.allocation) for e in pod.resource_claims if e.claim and e.claim.allocation)


class Holdings:
    """Who has each device. An allocation may be added many times, by its pods and as a loose claim, and counts once."""

    def __init__(self) -> None:
        self.by_device: dict[DeviceId, dict[_Holder, tuple[DeviceResult, int]]] = {}

    def add(self, claim_key: str, allocation: Allocation, times: int = 1) -> None:
        for result in allocation.devices.results:
            if result.admin_access:
                continue
            holders, holder = self.by_device.setdefault(result.device_id, {}), (claim_key, result.request)
            # A share's id tells apart two shares that one request has of one device.
            holder = (claim_key, f"{result.request} {result.share_id}") if result.share_id else holder
            if count := holders.get(holder, (result, 0))[1] + times:
                holders[holder] = result, count
            else:
                del holders[holder]
                if not holders:
                    del self.by_device[result.device_id]

    def results_on(self, device: Device, ignored: Container[str] = ()) -> list[DeviceResult]:
        holders = self.by_device.get(device.id)
        return [result for (key, _), (result, _) in holders.items() if key not in ignored] if holders else []

    def left_of(self, device: Device, ignored: Container[str] = ()) -> Mapping[str, int] | None:
        """Return the billionths that are left of each capacity, or None if the device is taken whole."""
        results = self.results_on(device, ignored)
        if results and not (device.is_shareable and all(result.share_id for result in results)):
            return None
        left = {name: capacity.total for name, capacity in device.capacity.items()}
        for result in results:
            for name, amount in result.consumed_capacity.items():
                if (full_name := qualified(name, result.driver)) in left:
                    left[full_name] -= parse_nanos(amount)
        return left


def holdings_on(state: NodeState) -> Holdings:
    """Return what the node's own pods hold. Loose claims and other nodes' pods may hold more of its devices."""
    holdings = Holdings()
    for pod in state.pods.values() if state.signature & HAS_DEVICES else ():
        for key, allocation in allocations_of(pod):
            holdings.add(key, allocation)
    return holdings


def equal_devices_on(state: NodeState) -> Sequence[EqualDevices]:
    """Group the node's devices by what its own pods leave of them. It is done once for all the requests that ask."""
    if state.devices is None:
        return ()
    if state.devices.grouped[0] != state.stamp:
        holdings, groups = holdings_on(state), dict[Hashable, EqualDevices]()
        for device in state.devices.devices:
            left = holdings.left_of(device)
            amounts = None if left is None else tuple(left.values())
            key = device.id[0], device.is_shareable, amounts, *device.capacity.items()
            groups.setdefault(key, EqualDevices(device, set(), left)).devices.add(device)
        state.devices.grouped = state.stamp, tuple(groups.values())
    return state.devices.grouped[1]


class DeviceUse(PodIndex):
    signature = HAS_DEVICES

    def __init__(self) -> None:
        super().__init__()
        self.holdings = Holdings()
        self.being_released: set[str] = set()
        """The keys of the loose claims whose pods have ended."""
        self.users: Counter[str] = Counter()
        """By a claim's key: how many pods on nodes have it."""
        self._assigned: dict[str, dict[tuple[str, str], ClaimAssignment]] = {}
        self._loose: Version[LooseClaim] = EMPTY
        self._assumed: Mapping[str, ClaimAssignment] = {}

    def count(self, pod: Pod, times: int) -> None:
        if not pod.signature & HAS_DEVICES:
            return
        for key, allocation in allocations_of(pod):
            self.holdings.add(key, allocation, times)
            self.users[key] += times
            if not self.users[key]:
                del self.users[key]
        assigned = pod.assignment(DeviceAssignment)
        for claim in assigned.claims if assigned else ():
            if times > 0:
                self._assigned.setdefault(claim.key, {})[pod.uid, pod.node] = claim
            else:
                del self._assigned[claim.key][pod.uid, pod.node]
                if not self._assigned[claim.key]:
                    del self._assigned[claim.key]

    def assigned_to(self, claim_key: str) -> ClaimAssignment | None:
        """Return what berthd has chosen for a claim that the watch does not show allocated yet."""
        return next(iter(self._assigned.get(claim_key, {}).values()), None) or self._assumed.get(claim_key)

    def sync(self, loose: Version[LooseClaim], assumed: Mapping[str, ClaimAssignment]) -> None:
        for key in loose.changed_since(self._loose) if loose is not self._loose else ():
            shared_checkpoint()
            self.being_released.discard(key)
            if old := self._loose.get(key):
                self.holdings.add(key, old.allocation, -1)
            if new := loose.get(key):
                self.holdings.add(key, new.allocation)
                if new.is_being_released:
                    self.being_released.add(key)
        if assumed is not self._assumed:
            for claims, times in ((self._assumed, -1), (assumed, 1)):
                for claim in claims.values():
                    self.holdings.add(claim.key, claim.allocation, times)
        self._loose, self._assumed = loose, assumed


def device_use(session: Session) -> DeviceUse:
    """Return the session's holdings, which are up to date until it next changes."""
    use = session.view(DeviceUse, DeviceUse)
    use.sync(session.snapshot.facts.loose_claims, session.snapshot.assumed_claims)
    return use
