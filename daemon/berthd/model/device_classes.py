"""Reads DeviceClasses, for the extended resources that DRA provides in place of a device plugin."""

from msgspec import field

from berthd.model.formats.wire import Wire, decode
from berthd.model.kinds import Kind

IMPLICIT_RESOURCE_PREFIX = "deviceclass.resource.kubernetes.io/"
"""Every DeviceClass can be requested as this followed by its name."""


class _DeviceClassSpec(Wire):
    extended_resource_name: str = ""


class _DeviceClassJson(Wire):
    spec: _DeviceClassSpec = field(default_factory=_DeviceClassSpec)


def _read_extended_resource(raw: bytes) -> str:
    return decode(raw, _DeviceClassJson).spec.extended_resource_name


# Like a custom kind it may be absent or forbidden, and berthd then goes on without it.
DEVICE_CLASSES = Kind(
    "DeviceClass", "resource.k8s.io", ("v1",), "deviceclasses", False, _read_extended_resource, custom=True
)
