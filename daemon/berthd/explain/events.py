"""Events about pods and nodes, whether from the daemon's memory or from Kubernetes Event objects."""

from msgspec import Struct, field

from berthd.explain.query import Query
from berthd.model.formats.times import format_micro_time, parse_time
from berthd.model.formats.wire import Wire, decode
from berthd.model.replies.events import Event
from berthd.state.snapshot import Snapshot


class EventQuery(Struct, frozen=True):
    objects: Query
    """A selector matches only pods and nodes that still exist."""
    text: str = ""
    warnings_only: bool = False

    def wants(self, event: Event, snapshot: Snapshot) -> bool:
        if not self.objects.wants_key(event.subject) or (self.warnings_only and not (event.warning or event.evicts)):
            return False
        if self.objects.selector.requirements:
            state = snapshot.state(event.subject) if event.kind == "Node" else None
            subject = snapshot.pod(event.subject) if event.kind == "Pod" else state.node if state else None
            if subject is None or not self.objects.selector.matches(subject.labels):
                return False
        return not self.text or self.text.lower() in f"{event.reason} {event.subject} {event.note}".lower()


class _Reference(Wire):
    kind: str = ""
    namespace: str = ""
    name: str = ""
    uid: str = ""


class _Times(Wire):
    creation_timestamp: str | None = None
    last_observed_time: str | None = None


class _EventJson(Wire):
    """An Event of either `v1` or `events.k8s.io/v1`."""

    metadata: _Times = field(default_factory=_Times)
    series: _Times = field(default_factory=_Times)
    event_time: str | None = None
    last_timestamp: str | None = None
    deprecated_last_timestamp: str | None = None
    regarding: _Reference | None = None
    involved_object: _Reference = field(default_factory=_Reference)
    type: str = ""
    reason: str = ""
    action: str = ""
    note: str = ""
    message: str = ""


def read_event(raw: bytes) -> Event:
    wire = decode(raw, _EventJson)
    about, note = wire.regarding or wire.involved_object, wire.note or wire.message
    last = wire.series.last_observed_time or wire.last_timestamp or wire.deprecated_last_timestamp
    at = last or wire.event_time or wire.metadata.creation_timestamp
    return Event(
        format_micro_time(parse_time(at) if at else 0.0),
        about.kind,
        f"{about.namespace}/{about.name}".removeprefix("/"),
        about.uid,
        wire.reason,
        note,
        wire.type == "Warning",
        wire.action == "Evicting" or note.startswith("Preempted by "),
    )
