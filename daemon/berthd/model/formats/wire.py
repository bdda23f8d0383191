"""Decodes Kubernetes JSON into Structs that name only the fields that berthd reads."""

from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from berthd.model.formats.errors import BadInput
from berthd.model.formats.times import parse_time

T = TypeVar("T")


class Wire(Struct, rename="camel", gc=False, omit_defaults=True):
    """Part of a Kubernetes object, naming only the fields that berthd reads."""


class OwnerReference(Wire):
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class ObjectMeta(Wire):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[OwnerReference, ...] = ()

    @property
    def created_at(self) -> float:
        return parse_time(self.creation_timestamp) if self.creation_timestamp else 0.0

    @property
    def key(self) -> str:
        """The `namespace/name` of an object of a namespaced kind."""
        return f"{self.namespace or 'default'}/{self.name}"


class Condition(Wire):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


DECODED: ContextVar[list[tuple[object, Any]] | None] = ContextVar("decoded", default=None)
"""While it is set, `decode` appends each input and its shape. That shows which fields a kind's reader looks for."""


@cache
def _decoder(shape: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(shape)


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value if item is not None]
    return value


def decode(raw: bytes | str | msgspec.Raw, shape: type[T]) -> T:
    """Decode JSON or raise `BadInput`. A null counts as absent: Go writes it for nil, YAML for a key left empty."""
    decoder: msgspec.json.Decoder[T] = _decoder(shape)  # type: ignore[arg-type]
    if (decoded := DECODED.get()) is not None:
        decoded.append((raw, shape))
    try:
        try:
            return decoder.decode(raw)
        except msgspec.ValidationError as error:
            if "`null`" not in str(error):
                raise
            return decoder.decode(msgspec.json.encode(without_nulls(msgspec.json.decode(raw))))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BadInput(str(error)) from None
    except RecursionError:
        raise BadInput("JSON is nested too deeply") from None
