"""Finds the fields of a manifest that were probably meant as fields that berthd reads.

berthd names only the fields that it reads and skips the rest, so it would take `resources.request` for one more field
that does not matter. The API server refuses such a manifest, but a file may never have been sent to one. A skipped
field is reported if it is spelt nearly like one that is read, or is a field that people often indent wrongly.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from functools import cache, lru_cache
from typing import Any

from msgspec import inspect

from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.wire import DECODED, decode

_PLACES = {
    **dict.fromkeys(("requests", "limits"), "resources"),
    **dict.fromkeys(("nodeAffinity", "podAffinity", "podAntiAffinity"), "the pod's spec.affinity"),
    **dict.fromkeys(("labels", "annotations", "namespace"), "metadata"),
    **dict.fromkeys(("affinity", "containers", "nodeName", "nodeSelector", "priorityClassName"), "the pod's spec"),
    **dict.fromkeys(("schedulerName", "tolerations", "topologySpreadConstraints"), "the pod's spec"),
    "resources": "a container",
}
"""Fields that are often indented wrongly, and where each belongs."""
_REAL_FIELDS = (
    "containerStatuses.allocatedResourcesStatus",
    "initContainerStatuses.allocatedResourcesStatus",
    "resources.limits",
    "spec.completionMode",
)
"""Fields of Kubernetes, with their parents, that only look like mistakes."""
_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_VALUES = {
    "taints.effect": _EFFECTS,
    "tolerations.effect": _EFFECTS,
    "tolerations.operator": ("Equal", "Exists", "Gt", "Lt"),
    "topologySpreadConstraints.whenUnsatisfiable": ("DoNotSchedule", "ScheduleAnyway"),
    "topologySpreadConstraints.nodeAffinityPolicy": ("Honor", "Ignore"),
    "topologySpreadConstraints.nodeTaintsPolicy": ("Honor", "Ignore"),
    "initContainers.restartPolicy": ("Always", "OnFailure", "Never"),
    "ports.protocol": ("TCP", "UDP", "SCTP"),
    "spec.preemptionPolicy": ("PreemptLowerPriority", "Never"),
    ".volumeBindingMode": ("Immediate", "WaitForFirstConsumer"),
}
"""The fields, with their parents, in which berthd would take any other value for the default."""
_LONGEST_FIELD = 64


@cache
def _fields(shape: Any) -> dict[str, Any]:
    """Return the types of a Struct's fields by their JSON names. Any other type has none."""
    info = inspect.type_info(shape)
    fields = info.fields if isinstance(info, inspect.StructType) else ()
    return {field.encode_name: _struct_in(field.type) for field in fields}


def _struct_in(info: inspect.Type) -> Any:
    """Return the Struct that a field holds, alone or as a list, if it holds one."""
    if isinstance(info, inspect.UnionType):
        return next(filter(None, map(_struct_in, info.types)), None)
    if isinstance(info, inspect.CollectionType):
        return _struct_in(info.item_type)
    return info.cls if isinstance(info, inspect.StructType) else None


@lru_cache(maxsize=4096)
def _nearest(shape: Any, key: str) -> str | None:
    by_letters = {name.lower(): name for name in _fields(shape)}
    return next((by_letters[near] for near in get_close_matches(key.lower(), by_letters, n=1, cutoff=0.8)), None)


def _mistakes(value: Any, shape: Any, path: str, parent: str) -> Iterator[str]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _mistakes(item, shape, f"{path}[{index}]", parent)
    fields = _fields(shape)
    for key, item in value.items() if isinstance(value, dict) else ():
        place = f"{path}.{key}".removeprefix(".")
        if (valid := _VALUES.get(f"{parent}.{key}")) and item and item not in valid:
            yield f"{quoted(place)} may not be {quoted(item)} (valid: {', '.join(valid)})"
        elif key in fields:
            yield from _mistakes(item, fields[key], place, key) if fields[key] else ()
        elif f"{parent}.{key}" in _REAL_FIELDS or len(key) > _LONGEST_FIELD:
            continue
        elif key in _PLACES:
            yield f"{quoted(place)} is ignored; it belongs under {_PLACES[key]}"
        elif meant := _nearest(shape, key):
            yield f"{quoted(place)} is ignored; did you mean {meant}?"


def misspelt_fields(raw: bytes, read: Callable[[bytes], object], path: str = "") -> list[str]:
    """Describe each field of the JSON object that `read` skips, though it was probably meant to be read."""
    decoded: list[tuple[object, Any]] = []
    token = DECODED.set(decoded)
    with suppress(BadInput):  # which is reported when the object is read in earnest
        read(raw)
    DECODED.reset(token)
    shape = next((shape for source, shape in decoded if source is raw), None)
    try:
        return list(_mistakes(decode(raw, dict[str, Any]), shape, path, "")) if shape else []
    except (BadInput, RecursionError):  # a skipped field may hold anything, such as 1e999
        return []
