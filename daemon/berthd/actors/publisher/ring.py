"""Keeps the newest events, numbered, for the routes to read. Only the publisher appends."""

from typing import Generic, TypeVar
from uuid import uuid4

import anyio

T = TypeVar("T")


class Ring(Generic[T]):
    """Ids rise from 0; `instance` tells a client that they have started again."""

    def __init__(self, capacity: int) -> None:
        self.instance = str(uuid4())
        self.next_id = 0
        self._capacity = capacity
        self._slots: list[T] = []
        self._grown: anyio.Event | None = None

    @property
    def lowest_id(self) -> int:
        return self.next_id - len(self._slots)

    def append(self, item: T) -> None:
        if len(self._slots) < self._capacity:
            self._slots.append(item)
        else:
            self._slots[self.next_id % self._capacity] = item
        self.next_id += 1
        if self._grown:
            self._grown.set()
            self._grown = None

    def read(self, start_id: int, count: int) -> list[T]:
        """Those of the ids from `start_id` on that are still held."""
        ids = range(max(start_id, self.lowest_id), min(start_id + count, self.next_id))
        return [self._slots[item_id % self._capacity] for item_id in ids]

    async def wait_for(self, item_id: int) -> None:
        while self.next_id <= item_id:
            self._grown = self._grown or anyio.Event()
            await self._grown.wait()
