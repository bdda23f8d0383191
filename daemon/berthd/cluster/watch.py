"""Keeps one kind in sync, as client-go's Reflector does: list, watch from there, and list again after a 410."""

import logging
import random
import time
from typing import Any
from urllib.parse import quote

import aiohttp
import anyio
from aiohttp.http import HttpProcessingError
from tenacity import AsyncRetrying, RetryCallState, retry_if_result, wait_random_exponential

from berthd.cluster.client import ApiClient, no_reply
from berthd.cluster.framing import EventStream
from berthd.cluster.listing import Deliver, Listing, empty_listing, list_kind, means_absent, problem_of
from berthd.cluster.port import Page, Reply, Request, Verb, WatchHealth
from berthd.model.formats.errors import BadInput
from berthd.model.kinds import Kind

log = logging.getLogger(__name__)

_WATCH_SECONDS = (45, 75)
"""The server is asked to end each watch after about a minute. Bookmarks are no heartbeat; this is one."""
_WATCH_GRACE_SECONDS = 15
_HEALTHY_WATCH_SECONDS = 1.0
_BACKOFF = wait_random_exponential(multiplier=0.1, min=0.05, max=5)
_LONGEST_RETRY_AFTER_SECONDS = 30.0
_SHORTEST_ABSENCE_SECONDS = 1.0
"""Most clusters lack some twenty of the kinds, and asking for them again at once would slow the first binds."""
_GONE = 410


def _pause_seconds(retry: RetryCallState) -> float:
    asked_seconds = retry.outcome.result().retry_after_seconds if retry.outcome else 0.0
    return max(_BACKOFF(retry), min(asked_seconds, _LONGEST_RETRY_AFTER_SECONDS))


class Reflector:
    def __init__(self, client: ApiClient, kind: Kind[Any], deliver: Deliver, is_serving: bool) -> None:
        """`is_serving` says that the server has just answered, so that a first "not found" can be believed."""
        self.kind = kind
        self.served_version = ""
        self._client = client
        self._deliver = deliver
        self._resume_from: str | None = None
        self._absent, self._is_confirming_absence = False, is_serving
        self._heard_at = 0.0
        self._problem = ""
        self._round = anyio.CancelScope()
        self.listed = anyio.Event()

    def health(self) -> WatchHealth:
        return WatchHealth(self.served_version, self._heard_at, self._problem)

    def list_again(self) -> anyio.Event:
        """Abandon the current list or watch. The event is set once a later listing has been delivered."""
        self._round.cancel()
        if self.listed.is_set():
            self.listed = anyio.Event()
        return self.listed

    async def run(self) -> None:
        while True:
            self._resume_from = None
            with anyio.CancelScope() as self._round:
                while True:
                    await AsyncRetrying(retry=retry_if_result(bool), wait=_pause_seconds)(self._list_and_watch)

    async def _list_and_watch(self) -> Reply | None:
        """List if that is needed, and make one watch. Returns the reply that calls for a pause before the next."""
        if self._resume_from is None and (error := await self._list()):
            return error
        return await self._watch()

    async def _list(self) -> Reply | None:
        outcome = await list_kind(self._client.send, self.kind, self._deliver)
        is_believed = self._absent or self._is_confirming_absence
        if isinstance(outcome, Reply) and means_absent(self.kind, outcome) and not is_believed:
            # A server that is starting forbids everything, and a proxy with no server behind it may find nothing.
            # Believing either would throw away, say, every topology report.
            if not await self._client.is_serving():
                return self._record(outcome)
            outcome, is_believed = await list_kind(self._client.send, self.kind, self._deliver), True
        # A server that sheds load seldom answers so many calls in a row, so the next attempt does not start over.
        is_shed = isinstance(outcome, Reply) and outcome.status in (429, 500)
        self._is_confirming_absence = is_believed and is_shed and not self.served_version
        if isinstance(outcome, Listing):
            if self._absent:
                log.info("%s is now served, as %s", self.kind.id, outcome.api_version)
            self._absent, self.served_version = False, outcome.api_version
            self._resume_from, self._heard_at = outcome.resource_version, time.time()
            self._announce_listing()
            return None
        if not means_absent(self.kind, outcome):
            return self._record(outcome)
        if not self._absent or self.served_version:
            await self._deliver(empty_listing(self.kind))
        self._absent, self.served_version = True, ""
        self._announce_listing()
        self._record(outcome if outcome.status == 403 else None)
        return Reply(outcome.status, retry_after_seconds=_SHORTEST_ABSENCE_SECONDS)

    def _announce_listing(self) -> None:
        if not self._round.cancel_called:  # Or the listing is older than the call that now waits for one.
            self.listed.set()

    async def _watch(self) -> Reply | None:
        seconds, began_at = random.randint(*_WATCH_SECONDS), time.monotonic()
        query = f"watch=1&allowWatchBookmarks=true&timeoutSeconds={seconds}"
        query += f"&resourceVersion={quote(self._resume_from or '')}"
        request = Request(Verb.GET, self.served_version, self.kind.plural, query=query)
        opened = await self._client.stream(request, seconds + _WATCH_GRACE_SECONDS)
        error = opened if isinstance(opened, Reply) else await self._read(opened)
        if error and (error.status in (_GONE, 404) or means_absent(self.kind, error)):
            self._resume_from = None
        if error and error.status != _GONE:
            self._record(error)
        was_healthy = not isinstance(opened, Reply) and time.monotonic() - began_at >= _HEALTHY_WATCH_SECONDS
        return None if was_healthy else error or Reply(200)

    async def _read(self, response: aiohttp.ClientResponse) -> Reply | None:
        """Deliver the watch's events. Returns why it ended, unless it ended cleanly."""
        stream = EventStream()
        async with response:
            self._record(None)
            while True:
                try:
                    if not (piece := await response.content.readany()):
                        return None
                    events = stream.feed(piece)
                except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
                    return no_reply(error)
                except BadInput as error:
                    self._resume_from = None
                    return no_reply(error)
                self._heard_at = time.time()
                if events.deltas:
                    await self._deliver(Page(self.kind.id, events.deltas))
                self._resume_from = events.version or self._resume_from
                if events.error is not None:
                    if events.error.code != 429:
                        self._resume_from = None
                    return Reply(events.error.code, events.error.message.encode(errors="replace"))

    def _record(self, error: Reply | None) -> Reply | None:
        """Record how the last attempt went, and log only changes."""
        problem = "" if error is None else problem_of(self.kind, error)
        if error is None or error.status > 0:
            self._heard_at = time.time()
        if problem and problem != self._problem:
            log.warning("failed to watch %s: %s", self.kind.id, problem)
        elif self._problem and not problem:
            log.info("watching %s again", self.kind.id)
        self._problem = problem
        return error
