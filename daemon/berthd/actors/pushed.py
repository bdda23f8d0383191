"""Reading a pushed object, which happens twice in quick succession: to check it, and again in the cache."""

from functools import lru_cache
from typing import Any

from berthd.model.kinds import Kind

_REMEMBERED_OBJECTS = 512
_LARGEST_REMEMBERED_BYTES = 128 << 10


@lru_cache(maxsize=_REMEMBERED_OBJECTS)
def _remembered(kind: Kind[Any], raw: bytes) -> Any:
    return kind.read(raw)


def read_pushed(kind: Kind[Any], raw: bytes) -> Any:
    """`kind.read(raw)`. Values are immutable, so the second reader may share the first one's."""
    return _remembered(kind, raw) if len(raw) <= _LARGEST_REMEMBERED_BYTES else kind.read(raw)
