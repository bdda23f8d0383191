"""Bounds on what callers may take of the daemon's memory and time."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass

from berthd.web.common import MEBIBYTE, HttpError, Right

_MAX_RATE_KEYS = 50_000
_ROUND_SECONDS = 0.003
_MAX_ROUND_CALLS = 16
_MAX_ROUND_BYTES = 256 * 1024
"""A round is sized by what the last one cost, which says nothing about larger bodies."""


@dataclass
class RequestBudget:
    """Requests that share limits. Each right has its own, so that a flood of one kind leaves room for the others."""

    max_requests: int
    max_bytes: int
    requests: int = 0
    held_bytes: int = 0

    def hold(self, size_bytes: int) -> None:
        if self.held_bytes + size_bytes > self.max_bytes:
            raise HttpError(503, "too many large bodies are under way", retry_after_seconds=1)
        self.held_bytes += size_bytes


def lane_for(right: Right) -> RequestBudget:
    return {
        Right.NONE: RequestBudget(1024, 64 * MEBIBYTE),
        Right.READ: RequestBudget(256, 256 * MEBIBYTE),
        Right.PUSH: RequestBudget(8192, 256 * MEBIBYTE),
        Right.WRITE: RequestBudget(4096, 3072 * MEBIBYTE),
    }[right]


class Rates:
    """A token bucket for each key, kept as the time at which it will be full again."""

    def __init__(self, per_second: float, burst: int) -> None:
        self._step_seconds, self._burst_seconds = 1 / per_second, burst / per_second
        self._full_at: dict[str, float] = {}

    def take(self, key: str) -> bool:
        now = time.monotonic()
        full_at = max(now, self._full_at.get(key, now)) + self._step_seconds
        if full_at - now > self._burst_seconds:
            return False
        if len(self._full_at) >= _MAX_RATE_KEYS:
            self._full_at.clear()
        self._full_at[key] = full_at
        return True


class Turns:
    """Lets callers through a few milliseconds' worth at a time, and then rests for as long as they took.

    The loop runs everything that is ready before it polls again. Without this, each step of a bind or of a Lease
    renewal would wait behind every push that had arrived.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[tuple[asyncio.Future[None], int]] = deque()
        self._is_running = False
        self._calls_per_round = 1
        self._started_at = 0.0

    def turn(self, body_bytes: int) -> asyncio.Future[None]:
        """What the caller does from awaiting this until it next waits is counted."""
        self._waiting.append((future := self._loop.create_future(), body_bytes))
        if not self._is_running:
            self._is_running = True
            self._loop.call_soon(self._round)
        return future

    def _round(self) -> None:
        self._is_running = bool(self._waiting)
        if not self._is_running:
            return
        # Callbacks run in order, so the callers' steps come exactly between this one and the rest.
        self._loop.call_soon(self._start_clock)
        calls = round_bytes = 0
        while self._waiting and calls < self._calls_per_round and round_bytes < _MAX_ROUND_BYTES:
            future, body_bytes = self._waiting.popleft()
            calls, round_bytes = calls + 1, round_bytes + body_bytes
            if not future.done():
                future.set_result(None)
        self._loop.call_soon(self._rest, calls)

    def _start_clock(self) -> None:
        self._started_at = time.thread_time()

    def _rest(self, calls: int) -> None:
        spent_seconds = max(time.thread_time() - self._started_at, 1e-6)
        self._calls_per_round = max(1, min(_MAX_ROUND_CALLS, int(calls * _ROUND_SECONDS / spent_seconds)))
        self._loop.call_later(spent_seconds, self._round)
