"""The cache decodes what watches and pushes bring, and publishes it as facts."""

import logging
import time
from collections.abc import Generator, Mapping
from typing import Any, assert_never

import anyio
from msgspec import Struct
from prometheus_client import Counter

from berthd.actors.cache.clocks import FutureTimes
from berthd.actors.hub import Hub
from berthd.actors.messages import (
    ALLOCATOR,
    CACHE,
    FACTS,
    Barrier,
    HistoriesRecorded,
    Pushed,
    StatusPart,
    ToCache,
    first_few,
)
from berthd.cluster.port import Delta, Page, WatchHealth
from berthd.model.batch.usage import NODE_METRICS, check_usage
from berthd.model.catalog import KINDS, KINDS_BY_ID
from berthd.model.formats.errors import BadInput, printable
from berthd.model.formats.manifests import key_in, read_pushed
from berthd.model.formats.times import format_duration
from berthd.model.kinds import Kind
from berthd.model.node import NODES
from berthd.model.pod import Pod
from berthd.model.topology import REPORT_KINDS
from berthd.state.cache import Cache, Facts
from berthd.state.store import Store, Version

log = logging.getLogger(__name__)

_STATUS_SECONDS = 0.25
"""A failing watch sends nothing, so its health is also read by the clock."""
_FIRST_ELECTION_SECONDS = 1.0
"""A new leader needs listings from after its election, so one that wins at once need not list twice."""


async def run_watches(hub: Hub) -> None:
    with anyio.move_on_after(_FIRST_ELECTION_SECONDS):
        await hub.has_tried_lease.wait()
    await hub.cluster.watch(KINDS, hub.inbox(CACHE).send)


async def run_cache(hub: Hub) -> None:
    publish_facts, publish_status = hub.own(FACTS), hub.own_status("cache")
    reader, facts = _Reader(hub), Facts()
    barriers: list[Barrier] = []
    watches, watches_read_at = hub.cluster.health(), 0.0
    async for messages in hub.inbox(CACHE).batches(_STATUS_SECONDS):
        was_listing = bool(reader.unlisted)
        if messages:
            # Not even pushes wait for a turn, since the next pod would wait behind them.
            has_pages = any(type(message) is Page for message in messages)
            barriers += await hub.pacer.run(reader.handle(messages), placement=has_pages, in_turn=False)
        if messages and not reader.unlisted:
            publish_facts(facts := await hub.pacer.call(reader.cache.publish, time.time()))
        if not messages or was_listing or time.monotonic() - watches_read_at > _STATUS_SECONDS:
            watches, watches_read_at = hub.cluster.health(), time.monotonic()
        faults, reports_ahead = reader.faults.publish(), reader.future_times.reports_ahead.publish()
        publish_status(_CacheStatus(facts, faults, reports_ahead, reader.unlisted, watches))
        while barriers and not reader.unlisted:
            await hub.inbox(ALLOCATOR).send(barriers.pop(0))
        await hub.ease_off()


class _CacheStatus(Struct, frozen=True):
    facts: Facts
    faults: Version[str]
    reports_ahead: Version[float]
    unlisted: frozenset[str]
    watches: Mapping[str, WatchHealth]

    def render(self) -> StatusPart:
        unreadable = sorted(f"cannot read {name}: {why}" for name, why in self.faults.items())
        problems = list(first_few(unreadable, "unreadable objects"))
        ahead = [
            printable(f"{name} was dated {format_duration(round(seconds))} in the future; check the node's clock")
            for name, seconds in sorted(self.reports_ahead.items())
        ]
        problems += first_few(ahead, "clocks")
        problems += [f"watch of {kind}: {health.problem}" for kind, health in self.watches.items() if health.problem]
        if self.unlisted:
            problems.append(f"still listing {', '.join(sorted(self.unlisted))}")
        details = {
            "objects": {kind: len(objects) for kind, objects in sorted(self.facts.objects.items()) if objects},
            "absentKinds": sorted(kind for kind, health in self.watches.items() if not health.served_version),
            "unreadable": len(self.faults),
            "ghostNodes": len(self.facts.unknown_nodes),
        }
        return StatusPart(details, tuple(problems))


class _Reader:
    def __init__(self, hub: Hub) -> None:
        self.cache = Cache(keeps_recent_use=True)
        self.unlisted = frozenset(kind.id for kind in KINDS)
        self.faults: Store[str] = Store()
        """Why each unreadable object cannot be read, by its kind's id and its key, with a space between."""
        self.future_times = FutureTimes()
        self._unconfirmed: dict[str, set[str]] = {}
        """For each kind being listed, the keys known before that the listing has not shown yet."""
        self._skipped = Counter(
            "berthd_objects_unreadable", "Objects that could not be decoded.", ["kind"], registry=hub.registry
        )

    def handle(self, messages: list[ToCache]) -> Generator[None, None, list[Barrier]]:
        """Apply pages and pushes to the cache, and return the barriers among the messages."""
        barriers = []
        for message in messages:
            match message:
                case Page():
                    yield from self._apply_page(message)
                case Pushed(kind_id, raw):
                    report = read_pushed(KINDS_BY_ID[kind_id], raw)
                    report = self.future_times.corrected(f"{kind_id} {report.node}", report, time.time())
                    self.cache.push(KINDS_BY_ID[kind_id], report)
                    yield
                case HistoriesRecorded(histories):
                    for node, history in histories.items():
                        self.cache.put_history(node, history)
                    yield
                case Barrier():
                    barriers.append(message)
                case _:
                    assert_never(message)
        return barriers

    def _apply_page(self, page: Page) -> Generator[None, None, None]:
        kind = KINDS_BY_ID[page.kind]
        if page.starts_listing:
            unreadable = (name.partition(" ") for name in self.faults.publish())
            self._unconfirmed[kind.id] = self.cache.keys(kind) | {key for of, _, key in unreadable if of == kind.id}
        unconfirmed = self._unconfirmed.get(kind.id, set())
        for delta in page.deltas:
            unconfirmed.discard(self._apply_delta(kind, delta))
            yield
        if page.ends_listing:
            for key in self._unconfirmed.pop(kind.id, ()):
                self.faults.put(f"{kind.id} {key}", None)
                self._remove(kind, key)
                yield
            self.unlisted -= {kind.id}

    def _apply_delta(self, kind: Kind[Any], delta: Delta) -> str:
        """Put one object in the cache or take it out, and return its key."""
        fault = None
        try:
            value = kind.read(delta.raw)
            if kind is NODE_METRICS:
                check_usage(value, time.time())
            key = value.key if isinstance(value, Pod) else key_in(kind, delta.raw)
        except Exception as error:  # whatever one object holds, the rest of the cluster must go on
            fault = str(error) if isinstance(error, BadInput) else repr(error)
            key, value = _salvage(kind, delta.raw, fault)
        if fault and not delta.deleted:
            if self.faults.put(f"{kind.id} {key}", fault) != fault:
                log.warning("cannot read %s %s: %s", kind.name, key, fault)
            self._skipped.labels(kind.id).inc()
        elif self.faults:
            self.faults.put(f"{kind.id} {key}", None)
        value = self.future_times.corrected(f"{kind.id} {key}", value, time.time())
        if delta.deleted and isinstance(value, Pod):
            self.cache.put(kind, key, value)  # its last state may say that the kubelet refused it
        if delta.deleted:
            self._remove(kind, key)
        else:
            self.cache.put(kind, key, value)
        return key

    def _remove(self, kind: Kind[Any], key: str) -> None:
        self.cache.put(kind, key, None)
        for reported in (
            (NODE_METRICS, *REPORT_KINDS) if kind is NODES else (kind,)
        ):  # pushed reports go with their node
            self.future_times.forget(f"{reported.id} {key}")


def _salvage(kind: Kind[Any], raw: bytes, fault: str) -> tuple[str, Any]:
    """Return the key of an unreadable object, and as much of it as its kind can use."""
    key = ""
    try:
        key = key_in(kind, raw)
        return key, kind.salvage(raw, fault) if kind.salvage else None
    except BadInput:
        return key, None
