"""Runs long decisions in short slices, so that the loop stays free for requests, watches and the Lease."""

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
_BATCH_SECONDS = 0.01
_FREE_BATCHES = 30
"""After this many in quick succession, batches are `_BATCH_SECONDS` apart."""


class Pacer:
    def __init__(self) -> None:
        self._turn = anyio.Semaphore(1, fast_acquire=True)
        self._placed_at = 0.0

    async def run(self, work: Generator[Any, None, T], placement: bool = False) -> T:
        """The generator's return value. It is advanced a slice at a time; what it yields is ignored.

        Placement never waits for a turn. All other work takes turns, with a pause after each slice.
        """
        while True:
            try:
                if placement:
                    self._placed_at = perf_counter()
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


class Breather:
    """For an actor whose batches cost much the same whatever their size. It delays nothing while work is sparse."""

    def __init__(self) -> None:
        self._rested_at = 0.0

    async def after_batch(self) -> None:
        now = perf_counter()
        self._rested_at = max(self._rested_at, now - _FREE_BATCHES * _BATCH_SECONDS) + _BATCH_SECONDS
        if self._rested_at > now:
            await anyio.sleep(self._rested_at - now)


def _advance(work: Generator[Any, None, Any]) -> None:
    deadline = perf_counter() + _SLICE_SECONDS
    next(work)
    while perf_counter() < deadline:
        next(work)
