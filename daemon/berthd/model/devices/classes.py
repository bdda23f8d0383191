"""Reads DeviceClasses, and names the resources under which a class's devices are counted."""

from collections.abc import Callable
from typing import TypeVar

from msgspec import Raw, Struct, field

from berthd.model.formats.errors import BadInput
from berthd.model.formats.wire import ObjectMeta, Wire, decode
from berthd.model.kinds import Change, Kind

T = TypeVar("T")

IMPLICIT_RESOURCE_PREFIX = "deviceclass.resource.kubernetes.io/"
"""A container may request a class's devices as this followed by the class's name."""
_QUOTA_SUFFIX = ".deviceclass.resource.k8s.io/devices"


def quota_resource(class_name: str) -> str:
    """Return the name by which a ResourceQuota counts the class's devices. berthd's queues use it too."""
    return class_name + _QUOTA_SUFFIX


def is_class_resource(resource: str) -> bool:
    return resource.endswith(_QUOTA_SUFFIX) or resource.startswith(IMPLICIT_RESOURCE_PREFIX)


class Strict(Wire, forbid_unknown_fields=True):
    """Part of an object in which a field that berthd does not know could change who may have a device."""


class _Cel(Strict):
    expression: str


class SelectorJson(Strict):
    cel: _Cel


class _ClassConfig(Strict):
    opaque: Raw


class _ClassSpec(Strict):
    selectors: tuple[SelectorJson, ...] = ()
    config: tuple[_ClassConfig, ...] = ()
    extended_resource_name: str = ""


class SpecEnvelope(Wire):
    metadata: ObjectMeta
    spec: Raw = field(default_factory=lambda: Raw(b"{}"))


class DeviceClass(Struct, frozen=True, gc=False, cache_hash=True):
    name: str
    created_at: float
    selectors: tuple[str, ...] = ()
    """CEL expressions, all of which a device must meet."""
    config: tuple[bytes, ...] = ()
    """Each entry's `opaque`, as JSON."""
    extended_resource: str = ""
    unsupported: str = ""
    """Why berthd cannot read its spec."""


def _read_class(raw: bytes) -> DeviceClass:
    wire = decode(raw, SpecEnvelope)
    name, created_at = wire.metadata.name, wire.metadata.created_at
    try:
        spec = decode(wire.spec, _ClassSpec)
    except BadInput as error:
        return DeviceClass(name, created_at, unsupported=str(error))
    selectors = tuple(selector.cel.expression for selector in spec.selectors)
    config = tuple(bytes(entry.opaque) for entry in spec.config)
    return DeviceClass(name, created_at, selectors, config, spec.extended_resource_name)


def device_kind(
    name: str, plural: str, read: Callable[[bytes], T], namespaced: bool = False, versions: tuple[str, ...] = ("v1",)
) -> Kind[T]:
    """Declare a kind of `resource.k8s.io`. Where it is absent or forbidden, only pods with claims have to wait."""
    return Kind(name, "resource.k8s.io", versions, plural, namespaced, read, Change.DEVICES, custom=True)


DEVICE_CLASSES = device_kind("DeviceClass", "deviceclasses", _read_class)
