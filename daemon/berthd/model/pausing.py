"""Lets a long computation be paused anywhere, so that no object holds the daemon's one loop, whatever its size.

Code calls `checkpoint()` in each loop whose length an object controls: the terms of a pod, the taints of a node. Under
the daemon's pacer that pauses the computation once its slice of time is over. Anywhere else it does nothing. A pause
never changes a result, and nothing here reads a clock.
"""

import math
from collections.abc import Callable, Generator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

PAUSE_IF_DUE: ContextVar[Callable[[], bool]] = ContextVar("pause_if_due", default=lambda: False)
"""Set by the pacer. It returns whether it has paused."""
_PAUSES_LEFT: ContextVar[float] = ContextVar("pauses_left", default=math.inf)


class TooCostly(BaseException):
    """A step has used up its limit. Like a cancellation, it passes the handlers that set a faulty pod aside."""


def checkpoint() -> None:
    """Pause if it is time to. Inside `limited` it may raise `TooCostly`, so leave nothing shared half changed."""
    if PAUSE_IF_DUE.get()():
        _PAUSES_LEFT.set(left := _PAUSES_LEFT.get() - 1)
        if left < 0:
            raise TooCostly


def shared_checkpoint() -> None:
    """Pause if it is time to, in work that all pods need and that therefore counts against no pod's limit."""
    PAUSE_IF_DUE.get()()


def limited(steps: Generator[T, None, R], max_pauses: float) -> Generator[T, None, R]:
    """Pass the items and the result on, but raise `TooCostly` inside a step that is paused more often than this."""
    while True:
        _PAUSES_LEFT.set(max_pauses)
        try:
            item = next(steps)
        except StopIteration as end:
            result: R = end.value
            return result
        finally:
            _PAUSES_LEFT.set(math.inf)
        yield item
