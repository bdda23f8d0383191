"""Reads ResourceSlices, in which drivers publish devices, and the DeviceTaintRules that taint them."""

from collections.abc import Mapping

from msgspec import Raw, Struct, field

from berthd.model.devices.classes import SpecEnvelope, Strict, device_kind
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import Quantity, ceil_div, parse_nanos
from berthd.model.formats.selectors import NodeSelector, NodeTerm, Requirement
from berthd.model.formats.wire import Wire, decode
from berthd.model.node import Taint

DeviceId = tuple[str, str, str]
"""A device's driver, pool and name."""
Counters = Mapping[tuple[str, str], int]
"""Billionths, by the name of the counter set and of the counter."""
Reach = tuple[NodeTerm, ...] | None
"""The nodes that can use a device: those that match any of the terms, or with None all."""

_NUMA_ATTRIBUTES = (
    "resource.kubernetes.io/numaNode",
    "dra.net/numaNode",
    "dra.cpu/numaNodeID",
    "gpu.amd.com/numaNode",
    "gpu.nvidia.com/numa",
)
_PCIE_ROOT = "resource.kubernetes.io/pcieRoot"


class Attribute(Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    """Exactly one field is set. Two attributes are equal if their types and values are."""

    integer: int | None = field(default=None, name="int")
    boolean: bool | None = field(default=None, name="bool")
    string: str | None = None
    version: str | None = None


class _Range(Strict):
    min: Quantity
    max: Quantity | None = None
    step: Quantity | None = None


class _RequestPolicy(Strict):
    default: Quantity | None = None
    valid_values: tuple[Quantity, ...] = ()
    valid_range: _Range | None = None


class _Value(Strict):
    value: Quantity
    request_policy: _RequestPolicy | None = None


class _Consumption(Strict):
    counter_set: str
    counters: dict[str, _Value] = {}


class _CounterSet(Strict):
    name: str
    counters: dict[str, _Value] = {}


class _Placement(Strict, kw_only=True):
    node_name: str = ""
    node_selector: NodeSelector | None = None
    all_nodes: bool = False

    def reach(self) -> Reach:
        if self.node_name:
            return (on_node(self.node_name),)
        if self.node_selector:
            return self.node_selector.terms()
        return None if self.all_nodes else ()


class _DeviceJson(_Placement):
    name: str
    attributes: dict[str, Attribute] = {}
    capacity: dict[str, _Value] = {}
    consumes_counters: tuple[_Consumption, ...] = ()
    taints: tuple[Taint, ...] = ()
    binds_to_node: bool = False
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()
    allow_multiple_allocations: bool = False


class _Pool(Wire):
    name: str
    generation: int = 0
    resource_slice_count: int = 1


class _SliceSpec(_Placement):
    driver: str
    pool: _Pool
    per_device_node_selection: bool = False
    devices: tuple[Raw, ...] = ()
    shared_counters: tuple[_CounterSet, ...] = ()


class _Outline(Wire):
    """What is still read of a slice or a device that has a field which berthd does not implement."""

    name: str = ""
    driver: str = ""
    pool: _Pool = field(default_factory=lambda: _Pool(""))
    node_name: str = ""
    devices: tuple["_Outline", ...] = ()


class DeviceCapacity(Struct, frozen=True, gc=False):
    """One capacity of a device, and how requests for a share of it are rounded. Amounts are billionths."""

    name: str
    """As the slice spells it."""
    total: int
    default: int
    valid_values: tuple[int, ...] = ()
    least: int = 0
    most: int | None = None
    step: int = 0

    def consumed_by(self, requested: int | None) -> int | None:
        """Return what a request takes of a shareable device, or None if the device's policy refuses it."""
        if requested is None:
            return self.default
        if self.valid_values:
            return min((value for value in self.valid_values if value >= requested), default=None)
        amount = max(requested, self.least)
        if self.step:
            amount = self.least + ceil_div(amount - self.least, self.step) * self.step
        return amount if self.most is None or amount <= self.most else None


class Device(Struct, frozen=True, gc=False, eq=False):
    id: DeviceId
    node: str
    """The only node that can use it, or "" if it is not local to one."""
    reach: Reach
    attributes: Mapping[str, Attribute] = {}
    """By `domain/name`."""
    capacity: Mapping[str, DeviceCapacity] = {}
    """By `domain/name`."""
    counters: Counters = {}
    taints: tuple[Taint, ...] = ()
    is_shareable: bool = False
    binds_to_node: bool = False
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()
    numa_zone: int | None = None
    pcie_root: str | None = None
    unsupported: str = ""
    """Why berthd cannot read it, and so never hands it out."""

    __hash__ = object.__hash__


class ResourceSlice(Struct, frozen=True, gc=False, eq=False):
    name: str
    pool: tuple[str, str]
    """The driver, and the pool's name."""
    generation: int
    slice_count: int
    node: str
    reach: Reach
    devices: tuple[Device, ...]
    counters: Counters = {}
    verdicts: dict[str, tuple[bool | str, ...]] = {}
    """A cache. By CEL expression: for each device whether it matches, or the error."""


def on_node(name: str) -> NodeTerm:
    return NodeTerm(match_fields=(Requirement("metadata.name", "In", (name,)),))


def reaches(reach: Reach, node: str, labels: Mapping[str, str]) -> bool:
    return reach is None or any(term.matches(node, labels) for term in reach)


def qualified(name: str, driver: str) -> str:
    """Return an attribute's or a capacity's name with its domain, which is the driver's unless it is given."""
    return name if "/" in name else f"{driver}/{name}"


def _capacity(name: str, wire: _Value) -> DeviceCapacity:
    total, policy = parse_nanos(wire.value), wire.request_policy or _RequestPolicy()
    bounds = policy.valid_range or _Range(0)
    return DeviceCapacity(
        name,
        total,
        default=total if policy.default is None else parse_nanos(policy.default),
        valid_values=tuple(map(parse_nanos, policy.valid_values)),
        least=parse_nanos(bounds.min),
        most=None if bounds.max is None else parse_nanos(bounds.max),
        step=parse_nanos(bounds.step or 0),
    )


def _counters(sets: Mapping[str, Mapping[str, _Value]]) -> Counters:
    return {(name, counter): parse_nanos(wire.value) for name, held in sets.items() for counter, wire in held.items()}


def _device(raw: Raw, spec: _SliceSpec, slice_reach: Reach) -> Device:
    try:
        wire = decode(raw, _DeviceJson)
        capacity = {qualified(name, spec.driver): _capacity(name, value) for name, value in wire.capacity.items()}
        counters = _counters({used.counter_set: used.counters for used in wire.consumes_counters})
        node, reach = (
            (wire.node_name, wire.reach()) if spec.per_device_node_selection else (spec.node_name, slice_reach)
        )
    except BadInput as error:
        device_id = spec.driver, spec.pool.name, decode(raw, _Outline).name
        return Device(device_id, spec.node_name, slice_reach, unsupported=str(error))
    attributes = {qualified(name, spec.driver): value for name, value in wire.attributes.items()}
    return Device(
        (spec.driver, spec.pool.name, wire.name),
        node,
        reach,
        attributes,
        capacity,
        counters,
        wire.taints,
        wire.allow_multiple_allocations,
        wire.binds_to_node,
        wire.binding_conditions,
        wire.binding_failure_conditions,
        numa_zone=next((attributes[name].integer for name in _NUMA_ATTRIBUTES if name in attributes), None),
        pcie_root=attributes[_PCIE_ROOT].string if _PCIE_ROOT in attributes else None,
    )


def _read_slice(raw: bytes) -> ResourceSlice:
    wire = decode(raw, SpecEnvelope)
    try:
        spec = decode(wire.spec, _SliceSpec)
        reach = None if spec.per_device_node_selection else spec.reach()
        counters = _counters({counter_set.name: counter_set.counters for counter_set in spec.shared_counters})
    except BadInput as error:
        return _unsupported_slice(wire.metadata.name, decode(wire.spec, _Outline), str(error))
    devices, pool = tuple(_device(device, spec, reach) for device in spec.devices), spec.pool
    pool_id = spec.driver, pool.name
    return ResourceSlice(
        wire.metadata.name,
        pool_id,
        pool.generation,
        pool.resource_slice_count,
        spec.node_name,
        reach,
        devices,
        counters,
    )


def _unsupported_slice(name: str, spec: _Outline, why: str) -> ResourceSlice:
    pool, reach = spec.pool, (on_node(spec.node_name),) if spec.node_name else None
    pool_id = spec.driver, pool.name
    devices = tuple(Device((*pool_id, device.name), spec.node_name, reach, unsupported=why) for device in spec.devices)
    return ResourceSlice(name, pool_id, pool.generation, pool.resource_slice_count, spec.node_name, reach, devices)


class _RuleSelector(Wire):
    """Fields that berthd does not know could only narrow it, so ignoring them taints too much and never too little."""

    driver: str = ""
    pool: str = ""
    device: str = ""


class DeviceTaintRule(Wire):
    device_selector: _RuleSelector | None = None
    taint: Taint = Taint()

    def selects(self, device: DeviceId) -> bool:
        if (selector := self.device_selector) is None:
            return False
        wanted = selector.driver, selector.pool, selector.device
        return all(part in ("", actual) for part, actual in zip(wanted, device, strict=True))


def _read_taint_rule(raw: bytes) -> DeviceTaintRule:
    return decode(decode(raw, SpecEnvelope).spec, DeviceTaintRule)


RESOURCE_SLICES = device_kind("ResourceSlice", "resourceslices", _read_slice)
TAINT_RULES = device_kind(
    "DeviceTaintRule", "devicetaintrules", _read_taint_rule, versions=("v1", "v1beta2", "v1alpha3")
)
