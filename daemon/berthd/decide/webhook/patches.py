"""Applies strategic merge patches to a pod's JSON, and writes the JSON Patch between two versions of it."""

from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

_MERGE_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "env", "volumes", "imagePullSecrets"), "name"),
    **dict.fromkeys(("schedulingGates", "resourceClaims"), "name"),
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
    "ownerReferences": "uid",
}
"""The lists of a pod whose items are merged by a key. A patch replaces any other list."""


class UnsupportedPatch(Exception):
    pass


def strategic_merge(target: Any, patch: Any, field: str = "") -> Any:
    """Return the patched value, leaving `target` as it is. Of the directives, only `$patch` is understood."""
    if isinstance(patch, list):
        present = target if isinstance(target, list) else []
        if field == "finalizers":
            return [*present, *(name for name in patch if name not in present)]
        return _merge_items(present, patch, field) if field in _MERGE_KEYS else patch
    if not isinstance(patch, dict):
        return patch
    directive = patch.get("$patch", "merge")
    merged = dict(target) if isinstance(target, dict) and directive == "merge" else {}
    for key, value in patch.items() if directive != "delete" else ():
        if value is None:
            merged.pop(key, None)
        elif not key.startswith("$"):
            merged[key] = strategic_merge(merged.get(key), value, key)
        elif key != "$patch":
            raise UnsupportedPatch(f"the directive {key} is not supported")
    return merged


def _merge_items(present: list[Any], patch: list[Any], field: str) -> list[Any]:
    """Merge two lists by key. As in Kubernetes, a new item goes before the items that the patch does not name."""
    key = _MERGE_KEYS[field]
    if (replace := {"$patch": "replace"}) in patch:
        return [item for item in patch if item != replace]
    if not all(isinstance(item, dict) and key in item for item in patch):
        raise UnsupportedPatch(f"an item of {field} has no {key}")
    items, position = list(present), 0
    for change in patch:
        same = [index for index, item in enumerate(items) if isinstance(item, dict) and item.get(key) == change[key]]
        if change.get("$patch") == "delete":
            items = [item for index, item in enumerate(items) if index not in same]
        elif same:
            items[same[0]], position = strategic_merge(items[same[0]], change), same[0] + 1
        else:
            items.insert(position, strategic_merge(None, change))
            position += 1
    return items


def with_metadata(pod: Json, **additions: dict[str, str]) -> Json:
    """Return the pod with more `labels` or `annotations`."""
    merged: Json = strategic_merge(pod, {"metadata": additions})
    return merged


def json_patch(old: Any, new: Any, path: str = "") -> Iterator[Json]:
    """Yield the operations that turn `old` into `new`. All are `add`, which also replaces a member of an object."""
    if old == new:
        return
    if _is_extended(old, new):
        for key, value in new.items():
            yield from json_patch(old.get(key), value, f"{path}/{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and all(map(_is_extended, old, new)):
        for position, (before, after) in enumerate(zip(old, new, strict=True)):
            yield from json_patch(before, after, f"{path}/{position}")
    else:
        yield {"op": "add", "path": path, "value": new}


def _is_extended(old: Any, new: Any) -> bool:
    """Return whether both are objects, no member was removed, and every key can stand in a path as it is."""
    return isinstance(old, dict) and isinstance(new, dict) and old.keys() <= new.keys() and all(map(str.isalnum, new))
