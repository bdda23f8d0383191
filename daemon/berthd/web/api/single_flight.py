"""Computes the read API's answers once for all readers who ask the same thing at the same time."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import anyio
import msgspec
from aiohttp import web
from cachetools import LRUCache

from berthd.actors.hub import Hub
from berthd.state.session import Session
from berthd.state.views import Memo
from berthd.web.common import error_reply

Work = Callable[[Session], Generator[None, None, Any]]

MAX_WAITING = 256
_KEPT_BYTES = 32 << 20
_KEPT_ANSWERS = 64
_SECONDS_PER_SECOND_OF_WORK = 100
"""A reader that accepts old answers, as the page does, costs about 1% of a core for each question."""
_OLDEST_SECONDS = 60.0


@dataclass(frozen=True)
class _Answered:
    body: bytes
    begun_at: float
    reusable_until: float

    def cache_cost(self) -> int:
        """Return its size, within bounds that limit the number of answers and let even the largest be kept."""
        return min(max(len(self.body), _KEPT_BYTES // _KEPT_ANSWERS), _KEPT_BYTES)


class SingleFlight:
    """Computes one answer at a time, in the pacer's slices. Readers who ask meanwhile share the next answer."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._memo = Memo()
        self._turn = anyio.Lock()
        self._answered = LRUCache[str, _Answered](_KEPT_BYTES, getsizeof=_Answered.cache_cost)

    async def reply(self, request: web.Request, work: Work) -> web.Response:
        """Reply with an answer that reflects all that reached berthd before the request, unless `max-stale` is set."""
        if not self._hub.synced.is_set():
            return error_reply(503, "berthd is still listing the cluster; try again shortly", retry_after_seconds=1)
        key = request.path_qs
        answered = self._answered.get(key)
        may_be_old = "max-stale" in request.headers.get("Cache-Control", "")
        if not (answered and may_be_old and perf_counter() < answered.reusable_until):
            if self._turn.statistics().tasks_waiting >= MAX_WAITING:
                return error_reply(
                    503, f"over {MAX_WAITING} readers are waiting; try again shortly", retry_after_seconds=1
                )
            await self._hub.settle()
            settled_at = perf_counter()
            async with self._turn:
                answered = self._answered.get(key)
                if answered is None or answered.begun_at < settled_at:
                    answered = await self._hub.pacer.run(self._answer(work))
                    self._answered[key] = answered
        headers = {"Cache-Control": "no-store"}
        if may_be_old:
            headers["Age"] = str(int(perf_counter() - answered.begun_at))
        return web.Response(body=answered.body, content_type="application/json", headers=headers)

    def _answer(self, work: Work) -> Generator[None, None, _Answered]:
        begun_at = resumed_at = perf_counter()
        worked_seconds = 0.0
        steps = work(self._hub.session(self._memo))
        try:
            while True:
                next(steps)
                worked_seconds += perf_counter() - resumed_at
                yield
                resumed_at = perf_counter()
        except StopIteration as end:
            body = msgspec.json.encode(end.value)
        now = perf_counter()
        worked_seconds += now - resumed_at
        return _Answered(body, begun_at, now + min(worked_seconds * _SECONDS_PER_SECOND_OF_WORK, _OLDEST_SECONDS))
