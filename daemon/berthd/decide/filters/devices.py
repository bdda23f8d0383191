"""Checks that a node has the devices of a pod's ResourceClaims, as kube-scheduler's DynamicResources does."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple
from zlib import crc32

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from berthd.decide.devices.fragmentation import device_preference
from berthd.decide.devices.holdings import device_use, equal_devices_on
from berthd.decide.devices.locality import closest_picks
from berthd.decide.devices.refusals import (
    AllocatedElsewhere,
    DevicesBeingReleased,
    NotEnoughDevices,
    ResourceClaimUnusable,
)
from berthd.decide.devices.results import claim_assignment
from berthd.decide.devices.search import MAX_REQUESTS_PER_POD, DeviceSearch, Pick, WantedClaim, has_room, share_of
from berthd.decide.filters.base import Filter
from berthd.decide.queues.quota import quota_refusal
from berthd.decide.refusal import Refusal, Unsupported
from berthd.model.assignments import Assignment
from berthd.model.devices.charges import allocated_devices, charges_for, devices_of
from berthd.model.devices.claims import (
    EXTENDED_RESOURCES,
    MAX_CONSUMERS,
    ClaimAssignment,
    ClaimSpec,
    DeviceAssignment,
    DeviceRequest,
    ExtendedRequest,
    PodResourceClaim,
    ResourceClaim,
)
from berthd.model.devices.classes import DEVICE_CLASSES, DeviceClass
from berthd.model.devices.inventory import NodeDevices, extended_classes
from berthd.model.formats.quantity import CPU
from berthd.model.formats.selectors import EVERYTHING
from berthd.model.pod import Pod
from berthd.model.shape import NodeRule, with_device_requests
from berthd.model.topology.prediction import Prediction
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.table import Mask

_Extended = tuple[tuple[ExtendedRequest, DeviceRequest], ...]


class _Solution(NamedTuple):
    search: DeviceSearch
    wanted: list[WantedClaim]
    picks: list[Pick]
    extended: _Extended


def _usable_devices(state: NodeState, device_class: DeviceClass, request: DeviceRequest, idle: bool) -> int:
    """Return at least the number of the node's devices that the request could have: now, or if all were idle."""
    if state.devices is None:
        return 0
    matches = state.devices.matching(device_class.selectors + request.selectors)
    if matches.errors:
        return request.count or 1  # so that the exact check shows the error
    usable = 0
    for example, devices, left in equal_devices_on(state) if matches.devices else ():
        share = share_of(example, request)
        if share is not None and (idle or request.admin_access or has_room(share, left)):
            usable += len(devices.intersection(matches.devices))
    return usable


class _DevicesFound(Filter):
    exact = False

    def __init__(
        self, session: Session, pod: Pod, claims: list[tuple[str, ResourceClaim]], extended: _Extended
    ) -> None:
        self._session, self._pod, self._claims, self._extended = session, pod, claims, extended
        self._classes = session.snapshot.objects(DEVICE_CLASSES)
        self._is_shared = {entry.name for entry in pod.resource_claims if entry.is_shared}
        self._must_use_devices = any(entry.name == EXTENDED_RESOURCES for entry in pod.resource_claims)
        self._last: tuple[int, int, _Solution | Refusal] | None = None
        """A row, the session's version, and the verdict then."""

    def _settled(self, name: str, claim: ResourceClaim) -> ClaimAssignment | None:
        """Return the claim's allocation if it has one, or if another pod has just been given one for it."""
        if claim.allocation:
            return ClaimAssignment(claim.key, claim.uid, claim.allocation, None)
        return device_use(self._session).assigned_to(claim.key) if name in self._is_shared else None

    def _counts(self, request: DeviceRequest, idle: bool) -> NDArray[np.int64]:
        device_class = self._classes[request.device_class]
        plain = replace(request, name="", tolerations=())
        key = _usable_devices, device_class, plain, idle
        return self._session.column(
            key, lambda state: _usable_devices(state, device_class, plain, idle), ignores_use=True
        )

    def _mask(self, idle: bool) -> Mask:
        table = self._session.table
        mask = table.everywhere()
        for name, claim in self._claims:
            if settled := self._settled(name, claim):
                if selector := settled.allocation.node_selector:
                    mask &= table.matching(NodeRule(EVERYTHING, selector.node_selector_terms))
                continue
            for alternatives in claim.spec.requests:
                mask &= np.logical_or.reduce([self._counts(one, idle) >= (one.count or 1) for one in alternatives])
        return mask

    def mask(self) -> Mask:
        return self._mask(idle=False)

    def nearest(self, refused: Mask) -> int:
        """Return a node that has the devices at all, so that the example shows whether preemption could help."""
        equipped = refused & self._session.column(NodeDevices, lambda state: state.devices is not None, np.bool_)
        return int(next(rows for rows in (refused & self._mask(idle=True), equipped, refused) if rows.any()).argmax())

    def check(self, row: int) -> Refusal | None:
        solution = self._solution(row)
        return solution if isinstance(solution, Refusal) else None

    def _solution(self, row: int) -> _Solution | Refusal:
        if self._last is None or self._last[:2] != (row, self._session.version):
            self._last = row, self._session.version, self._solve(row)
        return self._last[2]

    def _solve(self, row: int) -> _Solution | Refusal:
        state = self._session.states[row]
        node, wanted = state.node, []
        for name, claim in self._claims:
            if (settled := self._settled(name, claim)) is None:
                wanted.append(WantedClaim(name, claim.spec))
            elif (selector := settled.allocation.node_selector) and not any(
                term.matches(node.name, node.labels) for term in selector.node_selector_terms
            ):
                return AllocatedElsewhere(claim.key)
        extended = tuple(
            pair for pair in self._extended if self._must_use_devices or pair[0].resource_name in node.from_devices
        )
        if extended:
            wanted.append(WantedClaim(EXTENDED_RESOURCES, _extended_spec(extended)))
        use, devices = device_use(self._session), state.devices or NodeDevices(node, (), ())
        preference = device_preference(self._session, self._pod, row)
        search = DeviceSearch(devices, self._classes, use.holdings, preference=preference)
        picks = search.run(wanted)
        if isinstance(picks, list):
            return self._quota_refusal(wanted, picks) or _Solution(search, wanted, picks, extended)
        if use.being_released and isinstance(picks, NotEnoughDevices) and picks.could_be_freed:
            later = DeviceSearch(devices, self._classes, use.holdings, use.being_released).run(wanted)
            return DevicesBeingReleased() if isinstance(later, list) else picks
        return picks

    def _charges(self, wanted: list[WantedClaim], picks: list[Pick]) -> Counter[str]:
        charges, users = Counter[str](), device_use(self._session).users
        for index, (name, _) in enumerate(wanted):
            counts = devices_of(pick.request for pick in picks if pick.claim == index)
            charges += charges_for(counts, self._classes, as_extended=name != EXTENDED_RESOURCES)
        for name, claim in self._claims:
            if claim.key not in users and (settled := self._settled(name, claim)):
                counts = allocated_devices(claim.spec, settled.allocation)
                charges += charges_for(counts, self._classes, as_extended=name != EXTENDED_RESOURCES)
        return charges

    def _quota_refusal(self, wanted: list[WantedClaim], picks: list[Pick]) -> Refusal | None:
        """Ask the queues again if the pod gets more than it was charged in advance, as with `All` or alternatives."""
        session, shape = self._session, self._pod.shape
        if session.queues is None:
            return None
        charges = self._charges(wanted, picks)
        if all(amount <= shape.device_requests.get(name, 0) for name, amount in charges.items()):
            return None
        return quota_refusal(session, [replace(self._pod, shape=with_device_requests(shape, charges))], victims=())

    def assign(self, pod: Pod, row: int, earlier: Sequence[Assignment]) -> Assignment | None:
        solution = self._solution(row)
        if isinstance(solution, Refusal) or not (self._claims or solution.extended):
            return None
        cpu_zones = _cpu_zones(self._session.states[row], earlier)
        picks = closest_picks(solution.search, solution.wanted, solution.picks, cpu_zones)
        node, own = self._session.table.names[row], {entry.name: entry.claim for entry in pod.resource_claims}
        assigned = [settled for name, claim in self._claims if (settled := self._settled(name, claim))]
        for index, (name, spec) in enumerate(solution.wanted):
            claim = own.get(name)
            key, uid = (claim.key, claim.uid) if claim else (_extended_claim_key(pod), "")
            picked = [pick for pick in picks if pick.claim == index]
            assigned.append(claim_assignment(key, uid, spec, picked, node, self._classes))
        return DeviceAssignment(tuple(assigned), dict(self._charges(solution.wanted, picks)), solution.extended)


def _cpu_zones(state: NodeState, assignments: Sequence[Assignment]) -> set[int]:
    """Return the NUMA zones of the CPUs that the pod is predicted to have to itself."""
    held = next((chosen.holding for chosen in assignments if isinstance(chosen, Prediction)), None)
    if held is None or state.ledger is None or state.ledger.merged is None:
        return set()
    by_id = {cpu.zone for cpu in state.ledger.merged.figures.cpus if held.cpus >> cpu.id & 1}
    return by_id | {zone for resource, zone, _ in held.amounts if resource == CPU}


def _extended_claim_key(pod: Pod) -> str:
    """Return the same key at each attempt, so that a crash leaves no second claim behind."""
    return f"{pod.namespace}/{pod.name[:200].rstrip('.-')}-extended-resources-{crc32(pod.uid.encode()):08x}"


@lru_cache(maxsize=1024)
def _extended_spec(extended: _Extended) -> ClaimSpec:
    return ClaimSpec(tuple((request,) for _, request in extended))


def _extended_requests(pod: Pod, providers: Mapping[str, DeviceClass]) -> _Extended:
    found = []
    for position, container in enumerate(pod.shape.containers):
        provided = sorted(item for item in container.requests.items() if item[0] in providers and item[1])
        for number, (resource, count) in enumerate(provided):
            name = f"container-{position}-request-{number}"
            found.append(
                (ExtendedRequest(container.name, resource, name), DeviceRequest(name, providers[resource].name, count))
            )
    return tuple(found)


def _usable_claim(pod: Pod, entry: PodResourceClaim) -> ResourceClaim | Refusal:
    claim = entry.claim
    if not entry.key:
        return ResourceClaimUnusable("waiting for kube-controller-manager to create its ResourceClaim", entry.name)
    if claim is None:
        return ResourceClaimUnusable("its ResourceClaim does not exist", entry.key)
    if claim.terminating:
        return ResourceClaimUnusable("its ResourceClaim is being deleted", entry.key)
    if entry.is_generated and claim.owner_uid not in (pod.uid, pod.key):
        return ResourceClaimUnusable("its ResourceClaim was not created for this pod", entry.key)
    if len(claim.reserved_for) >= MAX_CONSUMERS and all(consumer.uid != pod.uid for consumer in claim.reserved_for):
        return ResourceClaimUnusable(f"its ResourceClaim is reserved for {MAX_CONSUMERS} other pods", entry.key)
    if claim.spec.unsupported and not claim.allocation:
        return Unsupported(f"ResourceClaim {entry.key}: {claim.spec.unsupported}")
    return claim


def _class_refusal(classes: Mapping[str, DeviceClass], requests: Sequence[DeviceRequest]) -> Refusal | None:
    for request in requests:
        if (device_class := classes.get(request.device_class)) is None:
            return ResourceClaimUnusable("a DeviceClass that it asks for does not exist", request.device_class)
        if device_class.unsupported:
            return Unsupported(f"DeviceClass {device_class.name}: {device_class.unsupported}")
    return None


def device_filter(session: Session, pod: Pod) -> Filter | Refusal | None:
    classes = session.snapshot.objects(DEVICE_CLASSES)
    if not (pod.resource_claims or classes):
        return None
    claims: dict[str, tuple[str, ResourceClaim]] = {}
    for entry in pod.resource_claims:
        if entry.name == EXTENDED_RESOURCES and entry.claim is None:
            continue  # it is still to be created
        if isinstance(claim := _usable_claim(pod, entry), Refusal):
            return claim
        claims.setdefault(claim.key, (entry.name, claim))
    has_extended_claim = any(name == EXTENDED_RESOURCES for name, _ in claims.values())
    extended = () if has_extended_claim else _extended_requests(pod, session.derived(DEVICE_CLASSES, extended_classes))
    if not (claims or extended):
        return None
    requests = [options for _, claim in claims.values() if not claim.allocation for options in claim.spec.requests]
    if len(requests) + len(extended) > MAX_REQUESTS_PER_POD:
        return Unsupported(f"more than {MAX_REQUESTS_PER_POD} device requests in one pod")
    named = [*(request for options in requests for request in options), *(request for _, request in extended)]
    return _class_refusal(classes, named) or _DevicesFound(session, pod, list(claims.values()), extended)
