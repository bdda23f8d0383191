"""Describes how a kind of Kubernetes object is addressed and read. Each model module declares its own kinds."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property
from typing import Generic, TypeVar

T = TypeVar("T", covariant=True)


class Change(Flag):
    """What changed in the cluster, as far as a waiting pod cares."""

    NOTHING = 0
    NODES = auto()
    POD_LEFT = auto()
    POD_ARRIVED = auto()
    TOPOLOGY = auto()
    USAGE = auto()
    STORAGE = auto()
    DEVICES = auto()
    GROUPS = auto()
    BUDGETS = auto()
    NAMESPACES = auto()
    TIME = auto()

    __hash__ = object.__hash__  # Enum's own is written in Python, and changes are counted for every pod


@dataclass(frozen=True, eq=False)
class Resource:
    """A collection in the API."""

    name: str
    """As in an object's `kind`."""
    group: str
    versions: tuple[str, ...]
    """Best first; the first one that the server offers is used."""
    plural: str
    namespaced: bool

    @cached_property
    def id(self) -> str:
        """The collection's unique name, as kubectl spells it: `pods`, `podgroups.scheduling.volcano.sh`."""
        return f"{self.plural}.{self.group}" if self.group else self.plural

    @cached_property
    def api_version(self) -> str:
        return f"{self.group}/{self.versions[0]}".removeprefix("/")

    def key_of(self, namespace: str, name: str) -> str:
        return f"{namespace or 'default'}/{name}" if self.namespaced else name


@dataclass(frozen=True, eq=False)
class Kind(Resource, Generic[T]):
    """A collection that berthd watches."""

    read: Callable[[bytes], T]
    """One object's JSON as berthd's immutable value; raises `BadInput`."""
    change: Change = Change.NOTHING
    custom: bool = False
    """Defined by a CRD, which may be absent or installed later."""
    salvage: Callable[[bytes, str], T] | None = None
    """Given an object that `read` refused and why, a value that keeps its node on the safe side."""
