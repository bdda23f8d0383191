"""Makes event records in the shape that YuniKorn's event API has."""

from enum import IntEnum

from msgspec import Struct, field

from berthd.model.formats.quantity import CPU, Resources
from berthd.model.pod import Pod

MAX_NOTE_BYTES = 1024


class RecordType(IntEnum):
    """Of YuniKorn's types, the one that berthd records."""

    REQUEST = 1


class Amount(Struct, frozen=True, gc=False, omit_defaults=True):
    value: int = 0


class RecordResource(Struct, frozen=True, gc=False, omit_defaults=True):
    resources: dict[str, Amount] = {}


class Record(Struct, frozen=True, gc=False, omit_defaults=True, rename="camel", kw_only=True):
    type: RecordType
    object_id: str = field(name="objectID")
    reference_id: str = field(default="", name="referenceID")
    message: str = ""
    timestamp_nano: int
    resource: RecordResource


def cut_note(text: str) -> str:
    """Shorten a message to the byte limit that Kubernetes and YuniKorn share."""
    encoded = text.encode(errors="replace")
    return text if len(encoded) <= MAX_NOTE_BYTES else encoded[: MAX_NOTE_BYTES - 3].decode(errors="ignore") + "..."


def record_resource(amounts: Resources) -> RecordResource:
    return RecordResource({"vcore" if name == CPU else name: Amount(amount) for name, amount in amounts.items()})


def request_record(pod: Pod, application: str, message: str, timestamp_nano: int) -> Record:
    return Record(
        type=RecordType.REQUEST,
        object_id=pod.uid,
        reference_id=application,
        message=cut_note(message),
        timestamp_nano=timestamp_nano,
        resource=record_resource(pod.shape.requests),
    )
