"""Reads what the daemon remembers beside its snapshot: events, preemptions and the scheduler's last refusals."""

import logging
from collections.abc import Generator

import anyio

from berthd.actors.hub import Hub
from berthd.actors.messages import DECLINED, RUNS, WAITING, KubeEvent
from berthd.cluster.events import about, list_events
from berthd.explain.events import EventQuery, read_event
from berthd.explain.pod import Recalled
from berthd.explain.runs import why_not_moved
from berthd.model.formats.errors import BadInput
from berthd.model.formats.times import format_micro_time
from berthd.model.replies.events import Event, EventList, Preemption
from berthd.state.session import Session

log = logging.getLogger(__name__)

_EVENTS_PER_OBJECT = 50
_LISTING_SECONDS = 3.0


def _event(event: KubeEvent) -> Event:
    at, subject = format_micro_time(event.at), event.subject
    return Event(at, subject.kind, subject.key, subject.uid, event.reason, event.note, event.warning, event.evicts)


def events_about(hub: Hub, kind: str, key: str) -> list[Event]:
    found = {
        id(event): event
        for ring in (hub.histories.evictions, hub.histories.events)
        for event in ring.read(0, ring.next_id)
        if event.subject.key == key and event.subject.kind == kind
    }
    return [_event(event) for event in sorted(found.values(), key=lambda event: event.at)[-_EVENTS_PER_OBJECT:]]


async def stored_events(hub: Hub, key: str) -> list[Event]:
    """Return the Events that an earlier leader wrote about a pod that is gone or terminating, if they can be listed."""
    pod = hub.snapshot.pod(key)
    is_leaving = pod is None or pod.terminating or pod.finished
    if hub.policy.cluster.is_embedded or not is_leaving or any(event.evicts for event in events_about(hub, "Pod", key)):
        return []
    with anyio.move_on_after(_LISTING_SECONDS):
        try:
            stored = map(read_event, await list_events(hub.gate.send, *about("Pod", key)))
            return sorted(stored, key=lambda event: event.at)[-_EVENTS_PER_OBJECT:]
        except BadInput as error:
            log.debug("no stored events about a pod: %s", error)
    return []


def recent_events(
    hub: Hub, session: Session, query: EventQuery, after: str, limit: int | None
) -> Generator[None, None, EventList]:
    """Return the matching events after a cursor. A cursor from before a restart gives all of them."""
    ring = hub.histories.events
    instance, _, position = after.rpartition(".")
    start = int(position) if instance == ring.instance and position.isdecimal() and len(position) < 20 else 0
    cursor, items = f"{ring.instance}.{ring.next_id}", list[Event]()
    for recorded in reversed(ring.read(start, ring.next_id)):
        if len(items) == limit:
            break
        if query.wants(event := _event(recorded), session.snapshot):
            items.append(event)
        yield
    return EventList(items[::-1], cursor)


def preemptions(hub: Hub) -> list[Preemption]:
    ring = hub.histories.evictions
    return [event.preemption for event in reversed(ring.read(0, ring.next_id)) if event.preemption]


def recall(hub: Hub, key: str, stored: list[Event]) -> Recalled:
    pod = hub.snapshot.pod(key)
    waiting = hub.read(WAITING).get(pod.uid) if pod else None
    return Recalled(
        stored or events_about(hub, "Pod", key),
        waiting.refusal if waiting else None,
        why_not_moved(hub.read(RUNS), pod) if pod and pod.node and hub.leading else None,
        hub.read(DECLINED).get(pod.uid) if pod else None,
        [record for record in preemptions(hub) if record.uid == pod.uid] if pod else [],
    )
