"""Stores the embedded cluster's objects, and the changes that its watch has yet to deliver."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import anyio
import msgspec

from berthd.cluster.port import Delta
from berthd.model.catalog import KINDS_BY_ID
from berthd.model.formats.wire import without_nulls

Json = dict[str, Any]

_UNWATCHED_KEPT = 10_000
"""Of each kind that nobody watches, such as Events, only this many of the newest are kept."""


class Objects:
    """Holds each object's JSON exactly as it was given, by `Resource.id` and key."""

    def __init__(self) -> None:
        self.raw: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
        self.undelivered: defaultdict[str, list[Delta]] = defaultdict(list)
        self.changed = anyio.Event()

    def get(self, kind_id: str, key: str) -> Json | None:
        raw = self.raw[kind_id].get(key)
        return None if raw is None else _editable(raw)

    def in_namespace(self, kind_id: str, namespace: str) -> Iterator[tuple[str, bytes]]:
        """Yield each object's key and JSON. An empty namespace means all namespaces."""
        return (
            (key, raw)
            for key, raw in list(self.raw[kind_id].items())
            if not namespace or key.startswith(f"{namespace}/")
        )

    def put(self, kind_id: str, key: str, value: Json | bytes) -> bytes:
        raw = value if isinstance(value, bytes) else msgspec.json.encode(value)
        held = self.raw[kind_id]
        held[key] = raw
        if kind_id in KINDS_BY_ID:
            self._announce(kind_id, Delta(raw))
        elif len(held) > _UNWATCHED_KEPT:
            del held[next(iter(held))]
        return raw

    def delete(self, kind_id: str, key: str) -> None:
        raw = self.raw[kind_id].pop(key, None)
        if raw is not None and kind_id in KINDS_BY_ID:
            self._announce(kind_id, Delta(raw, deleted=True))

    def _announce(self, kind_id: str, delta: Delta) -> None:
        self.undelivered[kind_id].append(delta)
        self.changed.set()


def _editable(raw: bytes) -> Json:
    value = msgspec.json.decode(raw)
    editable: Json = without_nulls(value) if b"null" in raw else value
    return editable


def merged(target: Any, patch: Any, by_type: bool = False) -> Any:
    """Apply a JSON merge patch. With `by_type`, lists of conditions merge by type, as in a strategic merge patch."""
    if not isinstance(patch, dict):
        return patch
    result = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        elif by_type and key == "conditions":
            conditions = {old.get("type"): old for old in result.get(key, ())}
            conditions |= {new["type"]: merged(conditions.get(new["type"]), new) for new in value}
            result[key] = list(conditions.values())
        else:
            result[key] = merged(result.get(key), value, by_type)
    return result
