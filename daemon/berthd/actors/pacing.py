"""Shares out time: runs long decisions in short slices, times them, and limits how often things are done."""

from collections import deque
from collections.abc import Generator
from time import perf_counter
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

T = TypeVar("T")

_SLICE_SECONDS = 0.003
_PAUSE_SECONDS = 0.001
_PAUSE_DURING_PLACEMENT_SECONDS = 0.03
"""While pods are being placed, other work gets about a tenth of the time."""
_PLACEMENT_LINGERS_SECONDS = 0.05


class Pacer:
    def __init__(self) -> None:
        self._turn = anyio.Semaphore(1, fast_acquire=True)
        self._placed_at = 0.0

    async def run(self, work: Generator[Any, None, T], placement: bool = False, in_turn: bool = True) -> T:
        """The generator's return value. It is advanced a slice at a time; what it yields is ignored.

        Work takes turns, with a pause after each slice. Placement does not, and makes those pauses longer.
        """
        while True:
            try:
                if placement:
                    self._placed_at = perf_counter()
                if placement or not in_turn:
                    _advance(work)
                    await anyio.lowlevel.checkpoint()
                    continue
                async with self._turn:
                    _advance(work)
                    placing = perf_counter() - self._placed_at < _PLACEMENT_LINGERS_SECONDS
                    await anyio.sleep(_PAUSE_DURING_PLACEMENT_SECONDS if placing else _PAUSE_SECONDS)
            except StopIteration as end:
                result: T = end.value
                return result


def _advance(work: Generator[Any, None, Any]) -> None:
    deadline = perf_counter() + _SLICE_SECONDS
    next(work)
    while perf_counter() < deadline:
        next(work)


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = 0.0

    def timing(self, work: Generator[Any, None, T]) -> Generator[None, None, T]:
        while True:
            started_at = perf_counter()
            try:
                next(work)
            except StopIteration as end:
                result: T = end.value
                return result
            finally:
                self.seconds += perf_counter() - started_at
            yield


class Allowance:
    def __init__(self) -> None:
        self._returns_at: deque[float] = deque()
        """For each unit that is spent, oldest first."""

    def take(self, count: int, per_minute: int, now: float) -> bool:
        """More than a minute's worth is given when nothing is spent, and takes that much longer to come back."""
        while self._returns_at and self._returns_at[0] <= now:
            self._returns_at.popleft()
        if count and self._returns_at and len(self._returns_at) + count > per_minute:
            return False
        self._returns_at += [now + 60 * max(1, count / per_minute)] * count
        return True

    def give_back(self, count: int) -> None:
        for _ in range(min(count, len(self._returns_at))):
            self._returns_at.pop()
