"""Shares API calls fairly among namespaces, so that a webhook which hangs in one cannot block the others.

Each namespace has a lane of waiting jobs, and the lanes take turns. A job that has run for a second is *stalled*: it
still counts against its own lane, but no longer against the pool. For a pool of 48:

    a lane runs at most                                    48 jobs, stalled or not
    the pool runs at most                                  48 that are not stalled, and 96 in all
    but a lane that runs nothing may start one, up to      64 that are not stalled, and 192 in all
"""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import TypeVar

from anyio.abc import TaskGroup

T = TypeVar("T")
Job = Callable[[], Awaitable[None]]

_STALLED_SECONDS = 1.0
_BACKED_UP_SECONDS = 5.0


@dataclass(slots=True, eq=False)
class _Lane:
    namespace: str
    waiting: OrderedDict[Hashable, tuple[Job, float]] = field(default_factory=OrderedDict)
    """Each job with the time at which it came."""
    running: int = 0


@dataclass(slots=True, eq=False)
class _Run:
    lane: _Lane
    job: Job
    started_at: float


class FairPool:
    def __init__(self, tasks: TaskGroup, size: int) -> None:
        self._tasks, self._size = tasks, size
        self._lanes: dict[str, _Lane] = {}
        self._turns: deque[_Lane] = deque()
        """The lanes that have waiting jobs."""
        self._prompt: dict[_Run, None] = {}
        """The running jobs that are not stalled, oldest first."""
        self._stalled: set[_Run] = set()
        self.waiting = 0

    def add(self, namespace: str, job: Job, key: Hashable = None) -> None:
        """Queue a job, in place of a waiting one with the same key if it has one. `dispatch` starts it."""
        lane = self._lanes.get(namespace) or self._lanes.setdefault(namespace, _Lane(namespace))
        if not lane.waiting:
            self._turns.append(lane)
        key = job if key is None else key
        if key not in lane.waiting:
            self.waiting += 1
        lane.waiting[key] = job, time.monotonic()

    def dispatch(self) -> None:
        """Start the jobs that may start. Call it after adding some, and often enough to notice stalls."""
        if not self._lanes:
            return
        stalled_before = time.monotonic() - _STALLED_SECONDS
        for run in list(takewhile(lambda run: run.started_at < stalled_before, self._prompt)):
            del self._prompt[run]
            self._stalled.add(run)
        while next_run := self._next_run():
            self._tasks.start_soon(self._work, next_run)

    async def run(self, namespace: str, call: Callable[[], Awaitable[T]]) -> T:
        """Make a call in the namespace's turn, and return its result. Cancelling withdraws it, unless it has begun."""
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        async def job() -> None:
            if not result.cancelled():
                value = await call()
                if not result.cancelled():
                    result.set_result(value)

        self.add(namespace, job)
        self.dispatch()
        return await result

    def slow_namespaces(self) -> set[str]:
        """Return the namespaces that have a stalled job, or one that has waited for long."""
        came_before = time.monotonic() - _BACKED_UP_SECONDS
        backed_up = (lane for lane in self._turns if next(iter(lane.waiting.values()))[1] < came_before)
        return {lane.namespace for lane in chain(backed_up, (run.lane for run in self._stalled))}

    async def _work(self, run: _Run | None) -> None:
        while run:
            await run.job()
            self._prompt.pop(run, None)
            self._stalled.discard(run)
            run.lane.running -= 1
            if not (run.lane.running or run.lane.waiting):
                del self._lanes[run.lane.namespace]
            run = self._next_run()

    def _next_run(self) -> _Run | None:
        size, prompt = self._size, len(self._prompt)
        running = prompt + len(self._stalled)
        if prompt >= size + size // 3 or running >= 4 * size:
            return None
        is_full = prompt >= size or running >= 2 * size
        for _ in range(len(self._turns)):  # it passes over only lanes that run something, which are few
            lane = self._turns[0]
            if lane.running >= size or (lane.running and is_full):
                self._turns.rotate(-1)
                continue
            run = _Run(lane, lane.waiting.popitem(last=False)[1][0], time.monotonic())
            self._turns.popleft()
            if lane.waiting:
                self._turns.append(lane)
            lane.running += 1
            self.waiting -= 1
            self._prompt[run] = None
            return run
        return None
