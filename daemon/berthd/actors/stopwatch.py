"""How long a paced decision worked, leaving out its pauses."""

from collections.abc import Generator
from time import perf_counter
from typing import Any, TypeVar

T = TypeVar("T")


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
