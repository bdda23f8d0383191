"""Cuts the API server's lists and watch streams into objects, without parsing the objects.

It is written by hand because a pod then costs 2.6 µs to decode, against 548 through a client's generated models.
"""

import re
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct, field

from berthd.cluster.port import Delta
from berthd.model.formats.errors import BadInput

LONGEST_LINE_BYTES = 32 << 20
"""etcd stores 1.5 MiB an object by default, and JSON's escapes can make that six times as long."""
_DEEPEST_LEVEL = 100
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)

T = TypeVar("T")


class _Position(Struct, gc=False):
    version: str = field(default="", name="resourceVersion")
    token: str = field(default="", name="continue")


class _Versioned(Struct, gc=False):
    metadata: _Position


class _List(Struct, gc=False):
    metadata: _Position
    items: list[Raw] | None


class _Event(Struct, gc=False):
    type: str
    object: Raw


class WatchError(Struct, frozen=True):
    """The error with which the server ended a watch."""

    code: int = 500
    message: str = ""


class Listed(Struct, frozen=True):
    deltas: tuple[Delta, ...]
    version: str
    continue_token: str


class WatchEvents(Struct, frozen=True):
    deltas: tuple[Delta, ...] = ()
    version: str = ""
    """The resourceVersion to resume from; empty if there was no event."""
    error: WatchError | None = None


_LIST = msgspec.json.Decoder(_List)
_EVENT = msgspec.json.Decoder(_Event)
_VERSIONED = msgspec.json.Decoder(_Versioned)
_STATUS = msgspec.json.Decoder(WatchError)


def read_list(body: bytes) -> Listed:
    page = _decode(_LIST, body)
    return Listed(tuple(Delta(bytes(item)) for item in page.items or ()), page.metadata.version, page.metadata.token)


class EventStream:
    """Splits one watch's body into events. It is fed pieces that may end anywhere."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, piece: bytes) -> WatchEvents:
        """Return the events that this piece completes. After `BadInput` the position in the stream is unknown."""
        *lines, rest = piece.split(b"\n")
        if lines and self._partial:
            lines[0] = bytes(self._partial + lines[0])
            self._partial.clear()
        self._partial += rest
        if len(self._partial) > LONGEST_LINE_BYTES:
            raise BadInput(f"a watch event is longer than {LONGEST_LINE_BYTES >> 20} MiB")
        deltas, last, error = [], None, None
        for line in lines:
            if not line or line.isspace():
                continue
            event = _decode(_EVENT, line)
            if event.type == "ERROR":
                error = _decode(_STATUS, bytes(event.object))
                break
            last = bytes(event.object)
            if event.type in ("ADDED", "MODIFIED", "DELETED"):
                deltas.append(Delta(last, event.type == "DELETED"))
            elif event.type != "BOOKMARK":
                raise BadInput("a watch event is of an unknown type")
        return WatchEvents(tuple(deltas), "" if last is None else _decode(_VERSIONED, last).metadata.version, error)


def _decode(decoder: msgspec.json.Decoder[T], raw: bytes) -> T:
    try:
        try:
            return decoder.decode(raw)
        except RecursionError:
            return decoder.decode(_shallow(raw))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadInput(f"the server sent something unreadable: {error}") from None


def _shallow(raw: bytes) -> bytes:
    """Return the JSON with its deepest containers emptied.

    The server stores objects nested ten times deeper than Python can read, and one of them must not stop a whole kind.
    No field that berthd reads lies anywhere near this depth.
    """
    kept, start, level = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(raw):
        first = raw[token.start()]
        if first in b"[{":
            level += 1
            if level == _DEEPEST_LEVEL:
                kept.append(raw[start : token.end()])
        elif first in b"]}":
            if level == _DEEPEST_LEVEL:
                start = token.start()
            level -= 1
    return b"".join(kept) + raw[start:]
