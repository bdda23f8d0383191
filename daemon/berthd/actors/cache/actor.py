"""The cache actor: decodes what watches and pushes bring, and publishes the facts."""

import logging
import time
from collections.abc import Generator
from typing import Any, assert_never

from prometheus_client import Counter

from berthd.actors.hub import Hub, StatusPart, first_few
from berthd.actors.messages import ALLOCATOR, CACHE, Barrier, Pushed
from berthd.cluster.port import Delta, Page
from berthd.model.batch.usage import NODE_METRICS, check_usage
from berthd.model.catalog import KINDS, KINDS_BY_ID
from berthd.model.formats.errors import BadInput
from berthd.model.formats.manifests import key_in, read_pushed
from berthd.model.kinds import Kind
from berthd.model.pod import Pod
from berthd.state.cache import Cache

log = logging.getLogger(__name__)


async def run_watches(hub: Hub) -> None:
    await hub.cluster.watch(KINDS, hub.inbox(CACHE).send)


async def run_cache(hub: Hub) -> None:
    reader = _Reader(hub)
    hub.status["cache"] = reader.status
    barriers: list[Barrier] = []
    async for waiting in hub.inbox(CACHE).batches():
        # Not even pushes wait for a turn, since the next pod would wait behind them.
        has_pages = any(type(each) is Page for each in waiting)
        barriers += await hub.pacer.run(reader.take(waiting), placement=has_pages, in_turn=False)
        if reader.is_whole:
            hub.facts = reader.cache.publish(time.time())
            hub.inbox(ALLOCATOR).wake()
            while barriers:
                await hub.inbox(ALLOCATOR).send(barriers.pop(0))
        await hub.ease_off()


class _Reader:
    def __init__(self, hub: Hub) -> None:
        self.cache = Cache()
        self._hub = hub
        self._unlisted = {kind.id for kind in KINDS}
        self._unconfirmed: dict[str, set[str]] = {}
        """For each kind being listed, the keys known before that the listing has not shown yet."""
        self._faults: dict[tuple[str, str], str] = {}
        self._skipped = Counter(
            "berthd_objects_unreadable", "Objects that could not be decoded.", ["kind"], registry=hub.registry
        )

    @property
    def is_whole(self) -> bool:
        return not self._unlisted

    def take(self, messages: list[Page | Pushed | Barrier]) -> Generator[None, None, list[Barrier]]:
        barriers = []
        for message in messages:
            match message:
                case Page():
                    yield from self._take_page(message)
                case Pushed(kind_id, raw):
                    self.cache.push(KINDS_BY_ID[kind_id], read_pushed(KINDS_BY_ID[kind_id], raw))
                    yield
                case Barrier():
                    barriers.append(message)
                case _:
                    assert_never(message)
        return barriers

    def _take_page(self, page: Page) -> Generator[None, None, None]:
        kind = KINDS_BY_ID[page.kind]
        if page.starts_listing:
            self._unconfirmed[kind.id] = self.cache.keys(kind) | {key for of, key in self._faults if of == kind.id}
        unconfirmed = self._unconfirmed.get(kind.id, set())
        for delta in page.deltas:
            unconfirmed.discard(self._take_delta(kind, delta))
            yield
        if page.ends_listing:
            for key in self._unconfirmed.pop(kind.id, ()):
                self._faults.pop((kind.id, key), None)
                self.cache.put(kind, key, None)
                yield
            self._unlisted.discard(kind.id)

    def _take_delta(self, kind: Kind[Any], delta: Delta) -> str:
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
            if self._faults.get((kind.id, key)) != fault:
                log.warning("cannot read %s %s: %s", kind.name, key, fault)
            self._skipped.labels(kind.id).inc()
            self._faults[kind.id, key] = fault
        elif self._faults:
            self._faults.pop((kind.id, key), None)
        if delta.deleted and isinstance(value, Pod):
            self.cache.put(kind, key, value)  # its last state may say that the kubelet refused it
        self.cache.put(kind, key, None if delta.deleted else value)
        return key

    def status(self) -> StatusPart:
        unreadable = [f"cannot read {kind} {key}: {why}" for (kind, key), why in self._faults.items()]
        faults = list(first_few(unreadable, "unreadable objects"))
        watches = self._hub.cluster.health()
        faults += [f"watch of {kind}: {health.problem}" for kind, health in watches.items() if health.problem]
        if self._unlisted:
            faults.append(f"still listing {', '.join(sorted(self._unlisted))}")
        facts = self._hub.snapshot.facts
        details = {
            "objects": {kind: len(objects) for kind, objects in sorted(facts.objects.items()) if objects},
            "absentKinds": sorted(kind for kind, health in watches.items() if not health.served_version),
            "unreadable": len(self._faults),
            "ghostNodes": len(facts.unknown_nodes),
        }
        return StatusPart(details, tuple(faults))


def _salvage(kind: Kind[Any], raw: bytes, fault: str) -> tuple[str, Any]:
    key = ""
    try:
        key = key_in(kind, raw)
        return key, kind.salvage(raw, fault) if kind.salvage else None
    except BadInput:
        return key, None
