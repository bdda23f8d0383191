"""What actors tell the event publisher. Sending never waits: what finds no room is dropped and counted."""

import time
from typing import Protocol

from msgspec import Struct

from berthd.actors.mailbox import Address
from berthd.actors.messages import Barrier, Message
from berthd.decide.queues.quota import OverMaximum
from berthd.decide.steps import Preempted
from berthd.model.pod import Pod
from berthd.model.queues.tree import application_of
from berthd.model.records import Record, request_record


class Subject(Struct, frozen=True, gc=False, array_like=True):
    kind: str
    key: str
    uid: str
    api_version: str = "v1"


def about(pod: Pod) -> Subject:
    return Subject("Pod", pod.key, pod.uid)


class KubeEvent(Message, frozen=True):
    """Becomes a Kubernetes Event."""

    subject: Subject
    reason: str
    note: str
    action: str = "Scheduling"
    warning: bool = False
    urgent: bool = False
    """Written ahead of the others, and awaited by `Hub.flush_events`."""


class Recorded(Message, frozen=True):
    """Goes to the ring of records and, if it is a REQUEST about a pod, becomes an Event on that pod."""

    record: Record
    pod: Subject | None = None
    urgent: bool = False


PUBLISHER: Address[KubeEvent | Recorded | Barrier] = Address("publisher", KubeEvent | Recorded | Barrier, 8192)


class EventSink(Protocol):
    def __call__(self, message: KubeEvent | Recorded, /) -> None: ...


class EventRecorder:
    """The sending side. Each event's wording is built here or by its actor, never by the deciding code."""

    def __init__(self, sink: EventSink) -> None:
        self.send = sink

    def send_preempted(self, victim: Pod, cause: Preempted) -> None:
        application = f"application {cause.preemptor_application} in {cause.preemptor_queue}"
        message = f"Preempted by {cause.preemptor_uid} from {application}"
        record = request_record(victim, cause.victim_application, message, time.time_ns())
        self.send(Recorded(record, about(victim), urgent=True))

    def send_over_maximum(self, pod: Pod, refusal: OverMaximum) -> None:
        self._send_about_request(pod, f"Request {pod.uid} waits: {refusal}")

    def send_within_maximum(self, pod: Pod, queue_path: str) -> None:
        self._send_about_request(pod, f"Request {pod.uid} fits queue {queue_path} again")

    def send_no_victims(self, pod: Pod) -> None:
        self._send_about_request(pod, f"Request {pod.uid} needs one node, and no victims there would make room")

    def _send_about_request(self, pod: Pod, message: str) -> None:
        self.send(Recorded(request_record(pod, application_of(pod), message, time.time_ns()), about(pod)))
