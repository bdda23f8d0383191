"""Reads the Kubernetes objects in a file or a request body, as `kubectl get` prints them or people write them."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Raw, field

from berthd.model.catalog import find_kind
from berthd.model.formats.documents import json_documents, read_text
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.wire import Wire, decode
from berthd.model.kinds import Kind

MAX_FILE_BYTES = 2 << 30
_MAX_LIST_NESTING = 4


class Identity(Wire):
    name: str = ""
    namespace: str = ""
    generate_name: str = ""


class _Envelope(Wire):
    api_version: str = ""
    kind: str = ""
    metadata: Identity = field(default_factory=Identity)
    items: list[Raw] | None = None


@dataclass(frozen=True, slots=True)
class Manifest:
    kind_name: str
    kind: Kind[Any] | None
    """None for a kind that berthd does not read."""
    key: str
    raw: bytes
    place: str
    """Where it stands, for messages."""
    api_version: str = ""

    def read(self) -> Any:
        """Return berthd's value for the object, or None if it does not read this kind."""
        try:
            return self.kind.read(self.raw) if self.kind else None
        except BadInput as error:
            raise BadInput(f"{self.place}: {self.kind_name} {self.key}: {error}") from None


def _unpack(raw: bytes, place: str, parent: _Envelope, depth: int, generates_names: bool) -> Iterator[Manifest]:
    if depth > _MAX_LIST_NESTING:
        raise BadInput(f"{place}: Lists are nested deeper than {_MAX_LIST_NESTING} levels")
    try:
        envelope = _Envelope(kind="List", items=decode(raw, list[Raw])) if raw[:1] == b"[" else decode(raw, _Envelope)
    except BadInput as error:
        raise BadInput(f"{place}: not a Kubernetes object: {error}") from None
    # The items of the API's own lists, such as a PodList, name no kind.
    kind_name = envelope.kind or parent.kind.removesuffix("List")
    if kind_name.endswith("List") and (envelope.items is not None or not envelope.metadata.name):
        for number, item in enumerate(envelope.items or (), 1):
            yield from _unpack(bytes(item), f"{place}: item {number}", envelope, depth + 1, generates_names)
        return
    if not kind_name:
        raise BadInput(f"{place}: not a Kubernetes object: it has no `kind`")
    api_version = envelope.api_version or ("" if envelope.kind else parent.api_version)
    kind = find_kind(api_version, kind_name)
    name, namespace = envelope.metadata.name, envelope.metadata.namespace
    if generates_names and not name and envelope.metadata.generate_name:
        # The suffix differs between objects, as the API server's does, but is the same in each run.
        name = f"{envelope.metadata.generate_name}{crc32(place.encode(errors='replace')) >> 12:05x}"
        whole = decode(raw, dict[str, Any])
        raw = msgspec.json.encode(whole | {"metadata": whole["metadata"] | {"name": name}})
    if kind and not name:
        raise BadInput(f"{place}: this {kind_name} has no metadata.name")
    if kind and "/" in name + namespace:
        raise BadInput(f"{place}: {kind_name} {quoted(name)}: a name or namespace may not contain a slash")
    yield Manifest(kind_name, kind, kind.key_of(namespace, name) if kind else name, raw, place, api_version)


def manifests_in(text: str, source: str, most: int = sys.maxsize - 1, generates_names: bool = False) -> list[Manifest]:
    documents = json_documents(text, source)
    found = (
        manifest
        for number, raw in enumerate(documents, 1)
        for manifest in _unpack(
            raw, f"{source}: document {number}" if len(documents) > 1 else source, _Envelope(), 0, generates_names
        )
    )
    manifests = list(islice(found, most + 1))
    if len(manifests) > most:
        raise BadInput(f"{source}: it holds more than {most:,} objects")
    return manifests


def read_manifests(path: str, may_be_empty: bool = False) -> list[Manifest]:
    source, text = "standard input" if path == "-" else path, read_text(path, MAX_FILE_BYTES)
    if (not text or text.isspace()) and not may_be_empty:
        raise BadInput(f"{source} is empty; did the command that should have written it fail?")
    return manifests_in(text, source, generates_names=True)


class _Named(Wire):
    metadata: Identity


def key_in(kind: Kind[Any], raw: bytes) -> str:
    identity = decode(raw, _Named).metadata
    return kind.key_of(identity.namespace, identity.name)


_REMEMBERED_OBJECTS = 512
_LARGEST_REMEMBERED_BYTES = 128 << 10


@lru_cache(maxsize=_REMEMBERED_OBJECTS)
def _remembered(kind: Kind[Any], raw: bytes) -> Any:
    return kind.read(raw)


def read_pushed(kind: Kind[Any], raw: bytes) -> Any:
    """Return `kind.read(raw)`, remembered so that the route and the cache decode a pushed report only once."""
    return _remembered(kind, raw) if len(raw) <= _LARGEST_REMEMBERED_BYTES else kind.read(raw)
