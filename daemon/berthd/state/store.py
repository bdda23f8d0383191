"""Provides a dictionary whose immutable versions are cheap to publish and to compare."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, Generic, TypeVar
from zlib import crc32

V = TypeVar("V")

_SHARDS = 1024
_SHORTEST_LOG = 4096
"""The log keeps removed keys alive, so beyond this it is at most half as long as the store is large."""


def _shard_of(key: str) -> int:
    # Not hash(), which would make the order of iteration differ from process to process.
    return crc32(key.encode("utf-8", "surrogatepass")) % _SHARDS


class Version(Mapping[str, V]):
    """One immutable version of a `Store`. It shares unchanged shards with the versions before and after it."""

    __slots__ = ("_log", "_logged", "_shards", "_size")

    def __init__(self, shards: tuple[dict[str, V], ...], size: int, log: list[str]) -> None:
        self._shards, self._size = shards, size
        # The store goes on appending to its log of written keys, but this version reads only what is there now.
        self._log, self._logged = log, len(log)

    def __getitem__(self, key: str) -> V:
        return self._shards[_shard_of(key)][key]

    def get(self, key: str) -> V | None:  # type: ignore[override]
        return self._shards[_shard_of(key)].get(key)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key in self._shards[_shard_of(key)]

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self._shards if self._size else ())

    def __len__(self) -> int:
        return self._size

    def values(self) -> Iterator[V]:  # type: ignore[override]
        return chain.from_iterable(map(dict.values, filter(None, self._shards) if self._size else ()))

    def changed_since(self, older: "Version[V]") -> list[str]:
        """Return the keys that were added, replaced or removed since the older version."""
        if not older:
            return list(self)
        if older._log is self._log and older._logged <= self._logged:
            written = dict.fromkeys(self._log[older._logged : self._logged])
            return [key for key in written if self.get(key) is not older.get(key)]
        keys: list[str] = []
        for new, old in zip(self._shards, older._shards, strict=True):
            if new is not old:
                keys += [key for key, value in new.items() if old.get(key) is not value]
                keys += [key for key in old if key not in new]
        return keys


EMPTY: Version[Any] = Version(({},) * _SHARDS, 0, [])


class Store(Generic[V]):
    """The mutable side of the dictionary. The first write to a shard after `publish` copies that shard alone."""

    def __init__(self) -> None:
        self._version: Version[V] = EMPTY
        self._shards = list(self._version._shards)
        self._copied: set[int] = set()
        self._size = 0
        self._log: list[str] = []

    def __len__(self) -> int:
        return self._size

    def get(self, key: str) -> V | None:
        return self._shards[_shard_of(key)].get(key)

    def put(self, key: str, value: V | None) -> V | None:
        """Set the key, or with None remove it. Returns what was there."""
        number = _shard_of(key)
        old = self._shards[number].get(key)
        if old is value:
            return old
        if number not in self._copied:
            self._copied.add(number)
            self._shards[number] = self._shards[number].copy()
        if value is None:
            del self._shards[number][key]
        else:
            self._shards[number][key] = value
        self._log.append(key)
        if old is None:
            self._size += 1
        elif value is None:
            self._size -= 1
        return old

    def publish(self) -> Version[V]:
        if self._copied:
            if len(self._log) > max(_SHORTEST_LOG, self._size // 2):
                self._log = []
            self._version = Version(tuple(self._shards), self._size, self._log)
            self._copied.clear()
        return self._version
