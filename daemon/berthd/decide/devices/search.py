"""Searches one node for devices that serve all of a pod's unallocated claims together.

A claim has *requests*, and a request has one or more *alternatives*. A *pick* gives one device, or one share of it, to
an alternative. The search is depth first in the order of the claims, so a request gets its first alternative with which
everything after it succeeds, as in kube-scheduler.

The invariant: the picks so far break no constraint, and with the holdings of others exceed no capacity or counter.

Three things keep it short. A request first counts its candidates. It picks sets, never another order of one set. And
after a device has failed, it skips the devices of the same *kind*: those that no request or constraint can tell apart.
So two requests for 8 of 15 equal GPUs fail after 8 picks, where trying every set would take 6,435.
"""

from collections import Counter
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import NamedTuple

from berthd.decide.devices.holdings import Holdings
from berthd.decide.devices.refusals import AllocationFailed, NotEnoughDevices
from berthd.decide.refusal import Refusal
from berthd.model.devices.claims import MAX_DEVICES_PER_CLAIM, ClaimSpec, DeviceConstraint, DeviceRequest
from berthd.model.devices.classes import DeviceClass
from berthd.model.devices.inventory import NodeDevices
from berthd.model.devices.slices import Device, qualified
from berthd.model.pausing import checkpoint

MAX_REQUESTS_PER_POD = 128
MAX_DEVICES_PER_POD = 256
_MAX_STEPS = 20_000

Share = Mapping[str, int]
"""The billionths that a pick consumes of each capacity of a shareable device."""


class WantedClaim(NamedTuple):
    name: str
    spec: ClaimSpec


class Pick(NamedTuple):
    claim: int
    """A position among the wanted claims."""
    request: DeviceRequest
    device: Device
    share: Share


class Candidate(NamedTuple):
    device: Device
    share: Share
    left: Mapping[str, int]
    """Of each capacity, before the pod takes any."""


Preference = Callable[[Candidate], float]
"""Candidates with lower values are tried first."""


class _Abandoned(Exception):
    def __init__(self, what: str, detail: str) -> None:
        self.refusal = AllocationFailed(what, detail)


def share_of(device: Device, request: DeviceRequest) -> Share | None:
    """Return what the request would consume of the device, or None if the device could not serve it even when idle."""
    asked = {qualified(name, device.id[0]): amount for name, amount in request.capacity_nanos}
    if any(name not in device.capacity or amount > device.capacity[name].total for name, amount in asked.items()):
        return None
    share = {}
    for name, capacity in device.capacity.items() if device.is_shareable else ():
        consumed = capacity.consumed_by(asked.get(name))
        if consumed is None or consumed > capacity.total:
            return None
        share[name] = consumed
    return share


def has_room(share: Share, left: Mapping[str, int] | None) -> bool:
    return left is not None and all(amount <= left[name] for name, amount in share.items())


def best_fit(candidate: Candidate) -> float:
    """Prefer the shareable device that would have least left, so that others stay whole."""
    capacity = candidate.device.capacity
    return sum(
        (candidate.left[name] - amount) / (capacity[name].total or 1) for name, amount in candidate.share.items()
    )


class _Options(NamedTuple):
    """The devices that one alternative could have, and what became of the others that it selects."""

    candidates: list[Candidate]
    matched: int
    taken: int
    tainted: int


class DeviceSearch:
    def __init__(
        self,
        devices: NodeDevices,
        classes: Mapping[str, DeviceClass],
        holdings: Holdings,
        ignored: Container[str] = (),
        preference: Preference = best_fit,
    ) -> None:
        """`ignored` has the keys of claims whose devices count as free."""
        self._devices, self._classes, self._holdings = devices, classes, holdings
        self._ignored, self._preference = ignored, preference
        self._options: dict[DeviceRequest, _Options] = {}
        self._counters_left: dict[tuple[str, str], Counter[tuple[str, str]]] = {}

    def run(
        self, claims: Sequence[WantedClaim], allows: Callable[[Device], bool] | None = None
    ) -> list[Pick] | Refusal:
        """Return a pick for every device that the claims need, among the devices that `allows` passes."""
        self._claims, self._allows = claims, allows
        self._requests = [(index, options) for index, claim in enumerate(claims) for options in claim.spec.requests]
        self._picks: list[Pick] = []
        self._steps, self._furthest = 0, (-1, -1)
        self._failure: tuple[int, DeviceRequest, int, str] | None = None
        try:
            return self._picks if self._serve(0) else self._shortage()
        except _Abandoned as abandoned:
            return abandoned.refusal

    def candidates(self, request: DeviceRequest) -> list[Candidate]:
        return self._options_for(request).candidates

    def _serve(self, position: int) -> bool:
        """Pick devices for this request and all that follow it."""
        if position == len(self._requests):
            return True
        claim, alternatives = self._requests[position]
        for request in alternatives:
            options = self._options_for(request)
            count = max(options.matched, 1) if request.count is None else request.count
            if count + sum(1 for pick in self._picks if pick.claim == claim) > MAX_DEVICES_PER_CLAIM:
                if "/" in request.name:
                    self._record_failure(position, request, 0)
                    continue
                raise _Abandoned(f"a claim may have {MAX_DEVICES_PER_CLAIM} devices", self._name(claim, request))
            if count + len(self._picks) > MAX_DEVICES_PER_POD:
                raise _Abandoned(
                    f"berthd gives a pod at most {MAX_DEVICES_PER_POD} devices", self._name(claim, request)
                )
            free = [found for found in options.candidates if self._is_free_for(claim, request, found)]
            self._record_failure(position, request, 0, needed_elsewhere=len(options.candidates) - len(free))
            if len(free) >= count and self._pick(position, request, free, count, count):
                return True
        return False

    def _pick(self, position: int, request: DeviceRequest, free: list[Candidate], missing: int, count: int) -> bool:
        if not missing:
            return self._serve(position + 1)
        claim, failed_kinds = self._requests[position][0], set[Hashable]()
        for index, candidate in enumerate(free[: len(free) - missing + 1]):
            checkpoint()
            self._steps += 1
            if self._steps > _MAX_STEPS:
                raise _Abandoned("berthd gave up its search", f"after {_MAX_STEPS} steps")
            if failed_kinds and self._kind(candidate) in failed_kinds:
                continue
            if broken := self._broken_constraint(claim, request, candidate.device):
                if request.count is None:
                    raise _Abandoned("the devices that match do not all meet a constraint", broken)
                self._record_failure(position, request, count - missing, broken)
            elif request.admin_access or self._counters_allow(candidate.device):
                self._picks.append(Pick(claim, request, candidate.device, candidate.share))
                if self._pick(position, request, free[index + 1 :], missing - 1, count):
                    return True
                self._picks.pop()
                failed_kinds.add(self._kind(candidate))
            else:
                self._record_failure(position, request, count - missing, "their shared counters")
        return False

    def _options_for(self, request: DeviceRequest) -> _Options:
        if request in self._options:
            return self._options[request]
        devices, holdings = self._devices, self._holdings
        matches = devices.matching(self._selectors(request))
        sees_taken = request.admin_access or request.count is None
        for device, error in matches.errors:
            if sees_taken or holdings.left_of(device, self._ignored) is not None:
                raise _Abandoned("a selector failed", f"request {request.name} on device {device.id[2]}: {error}")
        if request.count is None and (devices.doubt or devices.unsupported):
            raise _Abandoned("it is not known what all devices are", devices.doubt or self._unsupported())
        candidates, matched, taken, tainted = [], 0, 0, 0
        for device in matches.devices:
            checkpoint()
            if (share := share_of(device, request)) is None:
                continue
            matched += 1
            left = {} if request.admin_access else holdings.left_of(device, self._ignored)
            if not all(
                any(t.tolerates(taint) for t in request.tolerations) for taint in devices.taints.get(device.id, ())
            ):
                tainted += 1
            elif request.admin_access:
                candidates.append(Candidate(device, {}, {}))
            elif left is not None and has_room(share, left) and self._counters_allow(device, ()):
                candidates.append(Candidate(device, share, left))
            else:
                taken += 1
        # A device with binding conditions keeps its pod waiting, so it comes last.
        candidates.sort(key=lambda found: (bool(found.device.binding_conditions), self._preference(found)))
        return self._options.setdefault(request, _Options(candidates, matched, taken, tainted))

    def _selectors(self, request: DeviceRequest) -> tuple[str, ...]:
        return self._classes[request.device_class].selectors + request.selectors

    def _is_free_for(self, claim: int, request: DeviceRequest, candidate: Candidate) -> bool:
        """Return whether the picks of earlier requests leave the candidate to this one."""
        if self._allows and not self._allows(candidate.device):
            return False
        earlier = [pick for pick in self._picks if pick.device is candidate.device]
        if request.admin_access:
            return all(pick.claim != claim for pick in earlier)
        if not earlier or not candidate.device.is_shareable:
            return not earlier
        left = {
            name: amount - sum(pick.share.get(name, 0) for pick in earlier) for name, amount in candidate.left.items()
        }
        return has_room(candidate.share, left)

    def _counters_allow(self, device: Device, picks: Sequence[Pick] | None = None) -> bool:
        """Return whether the pool has the counters that the device consumes. A shared one consumes them once."""
        if not device.counters or self._holdings.results_on(device, self._ignored):
            return True
        pool_id = device.id[:2]
        if pool_id not in self._counters_left:
            pool = self._devices.pools[pool_id]
            self._counters_left[pool_id] = Counter(pool.counters)
            for partition in pool.partitions:
                if self._holdings.results_on(partition, self._ignored):
                    self._counters_left[pool_id].subtract(partition.counters)
        picked = {pick.device for pick in (self._picks if picks is None else picks) if not pick.request.admin_access}
        added = [
            other
            for other in picked | {device}
            if other.id[:2] == pool_id and not self._holdings.results_on(other, self._ignored)
        ]
        left = self._counters_left[pool_id]
        return all(sum(other.counters.get(name, 0) for other in added) <= left[name] for name in device.counters)

    def _constraints_on(self, claim: int, request: DeviceRequest) -> list[DeviceConstraint]:
        return [rule for rule in self._claims[claim].spec.constraints if request.is_among(rule.requests)]

    def _broken_constraint(self, claim: int, request: DeviceRequest, device: Device) -> str:
        for rule in self._constraints_on(claim, request):
            name = rule.match_attribute or rule.distinct_attribute
            bound = (pick for pick in self._picks if pick.claim == claim and pick.request.is_among(rule.requests))
            value, others = device.attributes.get(name), {pick.device.attributes[name] for pick in bound}
            if rule.match_attribute and (value is None or not others <= {value}):
                return f"matchAttribute {name}"
            if rule.distinct_attribute and (value is None or value in others):
                return f"distinctAttribute {name}"
        return ""

    def _kind(self, candidate: Candidate) -> Hashable:
        """Return a value that is equal for devices that could swap places in any solution."""
        device = candidate.device
        if device.counters or any(pick.device is device for pick in self._picks):
            return device
        requests = (request for _, alternatives in self._requests for request in alternatives)
        rules = (rule for claim in self._claims for rule in claim.spec.constraints)
        return (
            tuple(device in self._devices.matching(self._selectors(request)).devices for request in requests),
            tuple(device.attributes.get(rule.match_attribute or rule.distinct_attribute) for rule in rules),
            (device.is_shareable, *device.capacity.items(), *candidate.left.items()),
            (self._devices.taints.get(device.id), bool(self._holdings.results_on(device, self._ignored))),
        )

    def _record_failure(
        self, position: int, request: DeviceRequest, picked: int, constraint: str = "", needed_elsewhere: int = 0
    ) -> None:
        """Remember the furthest point that the search has reached, which is what a refusal describes."""
        if (position, picked) > self._furthest or (constraint and (position, picked) == self._furthest):
            self._furthest = position, picked
            self._failure = self._requests[position][0], request, needed_elsewhere, constraint

    def _shortage(self) -> Refusal:
        assert self._failure
        claim, request, needed_elsewhere, constraint = self._failure
        options = self._options_for(request)
        return NotEnoughDevices(
            self._claims[claim].name,
            request.name,
            request.device_class,
            request.count,
            options.matched,
            options.taken,
            options.tainted,
            needed_elsewhere,
            constraint,
            self._furthest[1],
            self._unsupported(),
            could_be_freed=any(found.taken for found in self._options.values()) and self._is_large_enough(),
        )

    def _is_large_enough(self) -> bool:
        """Return whether each request that was tried would have enough devices if none were taken."""
        for _, alternatives in self._requests:
            tried = [(request, self._options.get(request)) for request in alternatives]
            if not any(found is None or found.matched - found.tainted >= (r.count or 1) for r, found in tried):
                return False
        return True

    def _unsupported(self) -> str:
        devices = self._devices.unsupported
        return f"berthd cannot read {len(devices)} of the node's devices: {devices[0].unsupported}" if devices else ""

    def _name(self, claim: int, request: DeviceRequest) -> str:
        return f"claim {self._claims[claim].name}, request {request.name}"
