"""Renders an event in the two shapes in which the publisher hands it out: a Kubernetes Event, and YuniKorn's record."""

import msgspec

from berthd.actors.messages import AllocationRequest, KubeEvent
from berthd.cluster.port import Request, Verb, request
from berthd.model.formats.quantity import CPU
from berthd.model.formats.times import format_micro_time
from berthd.model.kinds import Resource
from berthd.model.records import cut_note

EVENTS = Resource("Event", "events.k8s.io", ("v1",), "events", True)

_REQUEST_RECORD = 1
"""Of YuniKorn's record types, the one that berthd has."""


def namespace_of(event: KubeEvent) -> str:
    return event.subject.key.rpartition("/")[0] or "default"


def creation(event: KubeEvent, name: str, instance: str) -> Request:
    subject = event.subject
    namespace, _, subject_name = subject.key.rpartition("/")
    regarding = {"apiVersion": subject.api_version, "kind": subject.kind, "namespace": namespace, "name": subject_name}
    body = {
        "apiVersion": EVENTS.api_version,
        "kind": EVENTS.name,
        "metadata": {"name": name},
        "eventTime": format_micro_time(event.at),
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "action": event.action,
        "note": cut_note(event.note),
        "regarding": regarding | {"uid": subject.uid},
        "reportingController": "berthd",
        "reportingInstance": instance,
    }
    return request(Verb.CREATE, EVENTS, f"{namespace_of(event)}/", body)


def repetition(event: KubeEvent, name: str, count: int) -> Request:
    patch = {"series": {"count": count, "lastObservedTime": format_micro_time(event.at)}}
    return request(Verb.MERGE_PATCH, EVENTS, f"{namespace_of(event)}/{name}", patch)


def yunikorn_record(event: KubeEvent, allocation: AllocationRequest) -> bytes:
    """Return the record as JSON. It is rendered once, since each of up to 100 streams sends it."""
    amounts = {"vcore" if name == CPU else name: {"value": amount} for name, amount in allocation.resources.items()}
    record = {
        "type": _REQUEST_RECORD,
        "objectID": event.subject.uid,
        "referenceID": allocation.application,
        "message": cut_note(event.note),
        "timestampNano": round(event.at * 1e9),
        "resource": {"resources": amounts},
    }
    return msgspec.json.encode(record)
