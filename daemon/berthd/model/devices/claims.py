"""Reads ResourceClaims: the devices that they ask for, and those that they were allocated."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct, field

from berthd.model.assignments import Assignment
from berthd.model.devices.classes import SelectorJson, SpecEnvelope, Strict, device_kind
from berthd.model.devices.slices import DeviceId
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import MAX_AMOUNT, Quantity, parse_nanos
from berthd.model.formats.selectors import REMEMBERED_WORKLOADS, NodeSelector
from berthd.model.formats.wire import Condition, ObjectMeta, Wire, decode
from berthd.model.pod_json import Toleration

FINALIZER = "resource.kubernetes.io/delete-protection"
"""kube-controller-manager gives a claim's devices back only if the claim has it."""
MAX_DEVICES_PER_CLAIM = 32
MAX_CONSUMERS = 256
EXTENDED_RESOURCES = "extended resources"
"""The name, among a pod's claims, of the one that the scheduler makes for its extended resources."""

_Int64 = Annotated[int, Meta(ge=-MAX_AMOUNT, le=MAX_AMOUNT)]


class _Value(Struct, frozen=True, gc=False, rename="camel", omit_defaults=True):
    """Part of a claim's status, which berthd both reads and writes."""


class DeviceToleration(Toleration, frozen=True, rename="camel", omit_defaults=True):
    toleration_seconds: _Int64 | None = None


class _CapacityRequests(Strict):
    requests: dict[str, Quantity] = {}


class _OptionJson(Strict):
    device_class_name: str
    name: str = ""
    selectors: tuple[SelectorJson, ...] = ()
    allocation_mode: Literal["ExactCount", "All"] = "ExactCount"
    count: Annotated[int, Meta(ge=0, le=MAX_AMOUNT)] = 1
    admin_access: bool = False
    tolerations: tuple[DeviceToleration, ...] = ()
    capacity: _CapacityRequests = field(default_factory=_CapacityRequests)


class _RequestJson(Strict):
    name: str
    exactly: _OptionJson | None = None
    first_available: tuple[_OptionJson, ...] = ()


class DeviceConstraint(Struct, frozen=True, gc=False, rename="camel", forbid_unknown_fields=True):
    requests: tuple[str, ...] = ()
    match_attribute: str = ""
    distinct_attribute: str = ""


class _ClaimConfig(Strict):
    opaque: Raw
    requests: tuple[str, ...] = ()


class _DevicesJson(Strict):
    requests: tuple[_RequestJson, ...] = ()
    constraints: tuple[DeviceConstraint, ...] = ()
    config: tuple[_ClaimConfig, ...] = ()


class _ClaimSpecJson(Strict):
    devices: _DevicesJson = field(default_factory=_DevicesJson)


class DeviceRequest(Struct, frozen=True, gc=False, cache_hash=True):
    """A request, or one alternative of a request."""

    name: str
    """As results spell it: `request`, or `request/alternative`."""
    device_class: str
    count: int | None
    """None for all the devices that match."""
    selectors: tuple[str, ...] = ()
    capacity_nanos: tuple[tuple[str, int], ...] = ()
    tolerations: tuple[DeviceToleration, ...] = ()
    admin_access: bool = False

    def is_among(self, names: tuple[str, ...]) -> bool:
        """Return whether a constraint or a config that lists these requests applies. An empty list means all."""
        return not names or self.name in names or self.name.partition("/")[0] in names


class ClaimSpec(Struct, frozen=True, gc=False, eq=False):
    """Shared by the claims of one template, and compared by identity."""

    requests: tuple[tuple[DeviceRequest, ...], ...]
    """For each request its alternatives, best first."""
    constraints: tuple[DeviceConstraint, ...] = ()
    config: tuple[tuple[tuple[str, ...], bytes], ...] = ()
    """For each entry, the requests that it is for and its `opaque` as JSON."""
    unsupported: str = ""
    """Why berthd cannot read it."""

    __hash__ = object.__hash__


class DeviceResult(_Value, frozen=True):
    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool = False
    share_id: str = field(default="", name="shareID")
    """Set if others may have shares of the device too."""
    consumed_capacity: dict[str, Quantity] = {}
    tolerations: tuple[DeviceToleration, ...] = ()
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()

    @property
    def device_id(self) -> DeviceId:
        return self.driver, self.pool, self.device


class AllocatedDevices(_Value, frozen=True):
    results: tuple[DeviceResult, ...] = ()


class Allocation(_Value, frozen=True):
    devices: AllocatedDevices = field(default_factory=AllocatedDevices)
    node_selector: NodeSelector | None = None

    def has_same_devices(self, other: "Allocation") -> bool:
        ours, theirs = ({(held.request, held.device_id) for held in side.devices.results} for side in (self, other))
        return ours == theirs


class Consumer(_Value, frozen=True):
    resource: str = ""
    name: str = ""
    uid: str = ""
    api_group: str = ""

    @property
    def is_pod(self) -> bool:
        return self.resource == "pods" and not self.api_group


class _DeviceStatus(Wire):
    driver: str = ""
    pool: str = ""
    device: str = ""
    conditions: tuple[Condition, ...] = ()


class _ClaimStatus(Wire):
    allocation: Allocation | None = None
    reserved_for: tuple[Consumer, ...] = ()
    devices: tuple[_DeviceStatus, ...] = ()


class _ClaimMeta(ObjectMeta):
    finalizers: tuple[str, ...] = ()


class _ClaimJson(Wire):
    metadata: _ClaimMeta
    spec: Raw = field(default_factory=lambda: Raw(b"{}"))
    status: _ClaimStatus = field(default_factory=_ClaimStatus)


class ResourceClaim(Struct, frozen=True, gc=False):
    key: str
    uid: str
    spec: ClaimSpec
    resource_version: str = ""
    owner_uid: str = ""
    terminating: bool = False
    finalizers: tuple[str, ...] = ()
    allocation: Allocation | None = None
    reserved_for: tuple[Consumer, ...] = ()
    true_conditions: tuple[tuple[DeviceId, str], ...] = ()
    """What drivers report of its devices."""


class PodResourceClaim(Struct, frozen=True, gc=False):
    """One entry of a pod's `resourceClaims`. The cache fills in the claim."""

    name: str
    key: str
    """The ResourceClaim's, or "" until it has been made from its template."""
    template: str = ""
    claim: ResourceClaim | None = None
    is_shared: bool = False
    """Whether another pod names the claim too."""

    @property
    def is_generated(self) -> bool:
        """Whether the claim is made for this pod, and so usable only if the pod owns it."""
        return bool(self.template) or self.name == EXTENDED_RESOURCES

    def equivalence_key(self, pod_uid: str) -> Hashable:
        """Return a value that is equal for entries which the same devices would serve."""
        claim = self.claim
        if claim is None or claim.allocation or claim.terminating or self.is_shared:
            return pod_uid
        return pod_uid if self.is_generated and claim.owner_uid != pod_uid else (self.name, claim.spec)


class ClaimAssignment(Struct, frozen=True, gc=False, array_like=True):
    key: str
    uid: str
    """Empty for the claim of extended resources, until berthd has created it."""
    allocation: Allocation
    config: bytes | None
    """The allocation's `config` as JSON; None if the claim had its allocation already."""


class ExtendedRequest(_Value, frozen=True):
    """One container's extended resource, as a request of the claim that serves it."""

    container_name: str
    resource_name: str
    request_name: str


class DeviceAssignment(Assignment, frozen=True):
    claims: tuple[ClaimAssignment, ...]
    charges: dict[str, int]
    """What the pod's claims add to its requests."""
    extended: tuple[tuple[ExtendedRequest, DeviceRequest], ...] = ()
    """The requests of the claim that must be created, which is the last of `claims`."""


def _request(name: str, wire: _OptionJson) -> DeviceRequest:
    return DeviceRequest(
        name,
        wire.device_class_name,
        None if wire.allocation_mode == "All" else wire.count or 1,
        tuple(selector.cel.expression for selector in wire.selectors),
        tuple(sorted((capacity, parse_nanos(amount)) for capacity, amount in wire.capacity.requests.items())),
        wire.tolerations,
        wire.admin_access,
    )


def _alternatives(wire: _RequestJson) -> tuple[DeviceRequest, ...]:
    if bool(wire.exactly) == bool(wire.first_available):
        raise BadInput(f"request {wire.name} needs one of `exactly` and `firstAvailable`")
    if wire.exactly:
        return (_request(wire.name, wire.exactly),)
    return tuple(_request(f"{wire.name}/{option.name}", option) for option in wire.first_available)


@lru_cache(maxsize=REMEMBERED_WORKLOADS)
def _interned_spec(raw: bytes) -> ClaimSpec:
    try:
        devices = decode(raw, _ClaimSpecJson).devices
        requests = tuple(map(_alternatives, devices.requests))
    except BadInput as error:
        return ClaimSpec((), unsupported=str(error))
    return ClaimSpec(requests, devices.constraints, tuple((e.requests, bytes(e.opaque)) for e in devices.config))


def _read_claim(raw: bytes) -> ResourceClaim:
    wire = decode(raw, _ClaimJson)
    meta, status = wire.metadata, wire.status
    if status.allocation:
        for result in status.allocation.devices.results:
            for amount in result.consumed_capacity.values():
                parse_nanos(amount)
        if status.allocation.node_selector:
            status.allocation.node_selector.terms()
    owner = next((reference for reference in meta.owner_references if reference.controller), None)
    return ResourceClaim(
        key=meta.key,
        uid=meta.uid or meta.key,
        spec=_interned_spec(bytes(wire.spec)),
        resource_version=meta.resource_version,
        owner_uid=(owner.uid or f"{meta.namespace or 'default'}/{owner.name}") if owner else "",
        terminating=meta.deletion_timestamp is not None,
        finalizers=meta.finalizers,
        allocation=status.allocation,
        reserved_for=status.reserved_for,
        true_conditions=tuple(
            ((device.driver, device.pool, device.device), condition.type)
            for device in status.devices
            for condition in device.conditions
            if condition.status == "True"
        ),
    )


class _TemplateSpec(Wire):
    spec: Raw = field(default_factory=lambda: Raw(b"{}"))


def _read_template(raw: bytes) -> ClaimSpec:
    return _interned_spec(bytes(decode(decode(raw, SpecEnvelope).spec, _TemplateSpec).spec))


RESOURCE_CLAIMS = device_kind("ResourceClaim", "resourceclaims", _read_claim, namespaced=True)
CLAIM_TEMPLATES = device_kind("ResourceClaimTemplate", "resourceclaimtemplates", _read_template, namespaced=True)
"""Only what-ifs read them: in a cluster, kube-controller-manager makes the claims."""
