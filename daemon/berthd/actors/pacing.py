"""Shares one core among the actors: short slices for long decisions, duty cycles for repeated ones, and rate limits."""

import math
from collections import deque
from collections.abc import Generator
from time import perf_counter
from typing import Any, TypeVar

import anyio.lowlevel

T = TypeVar("T")

_SLICE_SECONDS = 0.003
_PAUSE_SECONDS = 0.001
_PAUSE_DURING_PLACEMENT_SECONDS = 0.03
"""While pods are being placed, other work gets about a tenth of the time."""
_PLACEMENT_LINGERS_SECONDS = 0.05


class Pacer:
    """Runs long decisions in short slices, so that the loop stays free for requests, watches and the Lease."""

    def __init__(self) -> None:
        self._turn = anyio.Semaphore(1, fast_acquire=True)
        self._placed_at = 0.0

    async def run(self, work: Generator[Any, None, T], placement: bool = False, in_turn: bool = True) -> T:
        """Advance the generator a slice at a time, and return its return value. What it yields is ignored.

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


class DutyCycle:
    """Limits repeated work to a share of the time: after each round it rests in proportion to what the round cost."""

    def __init__(self, rest_per_working_second: float, longest_seconds: float, shortest_seconds: float = 0.0) -> None:
        self._rest_per_working_second = rest_per_working_second
        self._longest_seconds, self._shortest_seconds = longest_seconds, shortest_seconds
        self._resting_since = -math.inf
        self._worked_seconds = 0.0

    @property
    def rest_seconds(self) -> float:
        """How long it is until the next round may start."""
        earned_seconds = max(self._worked_seconds * self._rest_per_working_second, self._shortest_seconds)
        return max(0.0, self._resting_since + min(earned_seconds, self._longest_seconds) - perf_counter())

    def start_round(self) -> None:
        self._resting_since, self._worked_seconds = perf_counter(), 0.0

    def charge(self, seconds: float) -> None:
        """Count working time towards the present round."""
        self._worked_seconds += seconds

    def skip_rest(self) -> None:
        self._resting_since = -math.inf

    def round(self, work: Generator[Any, None, T]) -> Generator[None, None, T]:
        """Run paced work as one round. Its pauses are not counted, and the rest begins when it ends."""
        self.start_round()
        while True:
            started_at = perf_counter()
            try:
                next(work)
            except StopIteration as end:
                result: T = end.value
                return result
            finally:
                self._resting_since = perf_counter()
                self.charge(self._resting_since - started_at)
            yield


class Allowance:
    """A rate limit that holds in any span of a minute."""

    def __init__(self) -> None:
        self._returns_at: deque[float] = deque()
        """For each unit that is spent, oldest first."""

    def take(self, count: int, per_minute: int, now: float) -> bool:
        """Spend `count` units if the limit allows it.

        More than a minute's worth is given when nothing is spent, and takes that much longer to come back.
        """
        while self._returns_at and self._returns_at[0] <= now:
            self._returns_at.popleft()
        if count and self._returns_at and len(self._returns_at) + count > per_minute:
            return False
        self._returns_at += [now + 60 * max(1, count / per_minute)] * count
        return True

    def give_back(self, count: int) -> None:
        for _ in range(min(count, len(self._returns_at))):
            self._returns_at.pop()
