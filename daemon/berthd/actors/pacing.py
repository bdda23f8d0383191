"""Shares one core among the actors: short slices for long decisions, duty cycles for repeated ones, and rate limits."""

import math
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from contextvars import ContextVar
from time import perf_counter, thread_time
from typing import Any, Generic, TypeVar

import anyio.lowlevel
from greenlet import getcurrent, greenlet

from berthd.model.pausing import PAUSE_IF_DUE

T = TypeVar("T")

_SLICE_SECONDS = 0.003
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.001, 0.03
_PAUSE_PER_PLACING_SECOND = 4
"""So other work gets about a tenth of the time once placement takes a quarter, and much more below that."""
_QUIET_SECONDS = 0.001
"""A pod passes a dozen steps from arrival to bind, each on a turn of the loop, and less than this apart."""
_MAX_SPARE_STACKS = 8

_CLOCK: ContextVar[Callable[[], float]] = ContextVar("working_clock", default=thread_time)


def _serve_stack() -> None:
    """Run one piece of work after another. Stacks are reused, since making one maps fresh memory."""
    while True:
        _switch_to_loop()()


def _switch_to_loop() -> Any:
    parent = getcurrent().parent
    assert parent is not None
    return parent.switch()


class _SlicedWork(Generic[T]):
    """A generator on a stack of its own, so that it can be paused at a `checkpoint` as well as where it yields."""

    result: T

    def __init__(self, steps: Generator[Any, None, T], spare_stacks: list[greenlet]) -> None:
        if not spare_stacks:
            spare_stacks.append(greenlet(_serve_stack))
            spare_stacks[-1].switch()
        self._steps, self._spare_stacks, self._stack = steps, spare_stacks, spare_stacks.pop()
        self._pause_at = self._paused_seconds = 0.0
        self._is_done = False

    def advance(self) -> bool:
        """Run one slice, and return whether there is more to do."""
        self._pause_at = perf_counter() + _SLICE_SECONDS
        self._stack.switch(self._run)
        return not self._is_done

    def close(self) -> None:
        if not self._is_done:
            self._stack.throw()
            self._steps.close()
        elif len(self._spare_stacks) < _MAX_SPARE_STACKS:
            self._spare_stacks.append(self._stack)
        self._stack.gr_context = None  # it refers back to this object, and through it to a whole snapshot

    def _clock(self) -> float:
        return thread_time() - self._paused_seconds

    def _run(self) -> None:
        PAUSE_IF_DUE.set(self._pause_if_due)
        _CLOCK.set(self._clock)
        try:
            while True:
                next(self._steps)
                self._pause_if_due()
        except StopIteration as end:
            self.result, self._is_done = end.value, True

    def _pause_if_due(self) -> bool:
        if perf_counter() < self._pause_at:
            return False
        paused_at = thread_time()
        _switch_to_loop()
        self._paused_seconds += thread_time() - paused_at
        return True


def working_clock() -> float:
    """Return the CPU seconds on a clock that stands still while the pacer has paused the caller."""
    return _CLOCK.get()()


def one_step(function: Callable[..., T], *arguments: Any) -> Generator[None, None, T]:
    """Wrap a plain function for the pacer, which then pauses it at its checkpoints."""
    yield from ()
    return function(*arguments)


class Pacer:
    """Runs long decisions in short slices, so that the loop stays free for requests and watches."""

    def __init__(self) -> None:
        self._turn = anyio.Semaphore(1, fast_acquire=True)
        self._placing_seconds = 0.0
        """What placement has taken since the last pause began."""
        self._hurried_at = self._turn_ended_at = -math.inf
        self._spare_stacks: list[greenlet] = []

    async def run(self, steps: Generator[Any, None, T], placement: bool = False, in_turn: bool = True) -> T:
        """Advance the generator a slice at a time, and return its return value. What it yields is ignored.

        Work takes turns, with a pause after each slice. Placement does not, and its own time lengthens those pauses.
        """
        with closing(_SlicedWork(steps, self._spare_stacks)) as work:
            while await (self._advance_at_once(work, placement) if placement or not in_turn else self._take_turn(work)):
                pass
            return work.result

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function without waiting for a turn, and pause it at its checkpoints if it takes long."""
        return await self.run(one_step(function, *arguments), in_turn=False)

    def should_give_way(self, waiting_since: float) -> bool:
        """Return whether work that can wait, and has since that `perf_counter`, would now delay work that cannot."""
        now = perf_counter()
        return now - self._hurried_at < _QUIET_SECONDS and now - waiting_since < _LONGEST_PAUSE_SECONDS

    async def _advance_at_once(self, work: _SlicedWork[T], placement: bool) -> bool:
        began_at, has_more = perf_counter(), work.advance()
        self._hurried_at = perf_counter()
        if placement:
            self._placing_seconds += self._hurried_at - began_at
        if has_more:
            await anyio.lowlevel.checkpoint()
        return has_more

    async def _take_turn(self, work: _SlicedWork[T]) -> bool:
        async with self._turn:
            while self.should_give_way(self._turn_ended_at):
                await anyio.sleep(_QUIET_SECONDS)
            has_more, self._turn_ended_at = work.advance(), perf_counter()
            if has_more:
                earned_seconds, self._placing_seconds = self._placing_seconds * _PAUSE_PER_PLACING_SECOND, 0.0
                await anyio.sleep(min(_SHORTEST_PAUSE_SECONDS + earned_seconds, _LONGEST_PAUSE_SECONDS))
            return has_more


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
        started_at = working_clock()
        result = yield from work
        self._resting_since = perf_counter()
        self.charge(working_clock() - started_at)
        return result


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

    def charge(self, count: int, now: float) -> None:
        """Spend `count` more units for what `take` has just allowed. They come back with those."""
        self._returns_at += [self._returns_at[-1] if self._returns_at else now + 60] * count

    def give_back(self, count: int) -> None:
        for _ in range(min(count, len(self._returns_at))):
            self._returns_at.pop()
