"""An actor's inbox: a bounded anyio memory channel that carries tagged Structs as msgpack."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import anyio
import msgspec

M = TypeVar("M")

_encode = msgspec.msgpack.Encoder().encode


@dataclass(frozen=True)
class Address(Generic[M]):
    """Names an inbox. `Hub.inbox` makes the mailbox at its first use."""

    name: str
    messages: Any = None
    """The union of the message types; None for an actor that only wakes."""
    capacity: int = 16


class Mailbox(Generic[M]):
    """The actor waits on a bell and then drains the channel, which is cheaper than waiting on the channel itself."""

    def __init__(self, address: Address[M]) -> None:
        self.address = address
        self._decode = msgspec.msgpack.Decoder(address.messages).decode
        self._sender, self._receiver = anyio.create_memory_object_stream[bytes](address.capacity)
        self._bell = asyncio.Event()
        self._is_closed = False
        self._busy_since: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def send(self, message: M) -> None:
        """Wait for room. Once the inbox is closed the message is dropped, since its actor has ended."""
        if not self.offer(message):
            with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                await self._sender.send(_encode(message))
                self.wake()

    def offer(self, message: M) -> bool:
        """Send without waiting; False if there is no room."""
        try:
            self._sender.send_nowait(_encode(message))
        except (anyio.WouldBlock, anyio.ClosedResourceError, anyio.BrokenResourceError):
            return False
        self.wake()
        return True

    def wake(self) -> None:
        """Have the actor look at the world again. Wake-ups coalesce."""
        self._bell.set()

    def close(self) -> None:
        """The actor ends after the messages already sent."""
        self._sender.close()
        self._is_closed = True
        self.wake()

    def dispose(self) -> None:
        self.close()
        self._receiver.close()
        if self._timer:
            self._timer.cancel()

    @property
    def depth(self) -> int:
        return self._sender.statistics().current_buffer_used

    @property
    def busy_seconds(self) -> float:
        """How long the actor has been at its present batch; 0 while it waits for one."""
        return 0.0 if self._busy_since is None else time.monotonic() - self._busy_since

    async def batches(self, tick_seconds: float = math.inf) -> AsyncIterator[list[M]]:
        """Everything that is waiting, at each wake. After a bare wake-up or a tick, the list is empty."""
        if tick_seconds < math.inf:
            self._tick(tick_seconds)
        while not self._is_closed or self.depth:
            await (asyncio.sleep(0) if self._bell.is_set() or self._is_closed else self._bell.wait())
            self._bell.clear()
            self._busy_since = time.monotonic()
            yield [self._decode(self._receiver.receive_nowait()) for _ in range(self.depth)]
            self._busy_since = None

    def _tick(self, seconds: float) -> None:
        self.wake()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._tick, seconds)
