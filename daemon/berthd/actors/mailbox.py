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
    """The `actor` label of the inbox's metrics."""
    messages: Any
    """The union of the message types. Listing an announcement here subscribes the actor to it."""
    capacity: int = 16
    delay_seconds: float = 0.0
    """How long frequent announcements wait, so that the actor neither delays a bind nor runs for each pod."""

    def accepts(self, message_type: type) -> bool:
        return issubclass(message_type, self.messages)


class Mailbox(Generic[M]):
    """The actor waits on an event and then drains the channel, which is cheaper than waiting on the channel itself."""

    def __init__(self, address: Address[M]) -> None:
        self.address = address
        self.received = 0
        """How many messages the actor has taken."""
        self._decode = msgspec.msgpack.Decoder(address.messages).decode
        self._sender, self._receiver = anyio.create_memory_object_stream[bytes](address.capacity)
        self._announced: dict[M, bool] = {}
        """The announcements that wait, and whether each found room on the channel."""
        self._wakeup = asyncio.Event()
        self._is_closed = False
        self._busy_since: float | None = None
        self._tick_timer: asyncio.TimerHandle | None = None

    async def send(self, message: M) -> None:
        """Send a message, waiting for room. A closed inbox drops it, since its actor has ended."""
        if not self.offer(message):
            with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                await self._sender.send(_encode(message))
                self.wake()

    def offer(self, message: M) -> bool:
        """Send a message without waiting. Return False if there is no room."""
        if was_sent := self._put(message):
            self.wake()
        return was_sent

    def announce(self, message: M, can_wait: bool = False) -> None:
        """Send a message that says only that something changed. It is never lost, and equal ones are merged."""
        if message in self._announced:
            return
        self._announced[message] = self._put(message)
        if can_wait and self.address.delay_seconds:
            asyncio.get_running_loop().call_later(self.address.delay_seconds, self.wake)
        else:
            self.wake()

    def wake(self) -> None:
        """Start another batch, even an empty one. An actor calls this on its own inbox when it has work left."""
        self._wakeup.set()

    def close(self) -> None:
        """Let the actor end after the messages already sent."""
        self._sender.close()
        self._is_closed = True
        self.wake()

    def dispose(self) -> None:
        self.close()
        self._receiver.close()
        if self._tick_timer:
            self._tick_timer.cancel()

    @property
    def depth(self) -> int:
        return self._sender.statistics().current_buffer_used

    @property
    def busy_seconds(self) -> float:
        """How long the actor has been at its present batch; 0 while it waits for one."""
        return 0.0 if self._busy_since is None else time.monotonic() - self._busy_since

    async def batches(self, tick_seconds: float = math.inf) -> AsyncIterator[list[M]]:
        """Yield all the waiting messages: at once, whenever there are more, and at each tick even if there are none."""
        self._tick(tick_seconds)
        while not self._is_closed or self.depth:
            await (asyncio.sleep(0) if self._wakeup.is_set() or self._is_closed else self._wakeup.wait())
            self._wakeup.clear()
            self._busy_since = time.monotonic()
            yield self._drain()
            self._busy_since = None

    def _put(self, message: M) -> bool:
        try:
            self._sender.send_nowait(_encode(message))
        except (anyio.WouldBlock, anyio.ClosedResourceError, anyio.BrokenResourceError):
            return False
        return True

    def _drain(self) -> list[M]:
        messages = [self._decode(self._receiver.receive_nowait()) for _ in range(self.depth)]
        messages += [message for message, found_room in self._announced.items() if not found_room]
        self._announced.clear()
        self.received += len(messages)
        return messages

    def _tick(self, seconds: float) -> None:
        self.wake()
        if seconds < math.inf:
            self._tick_timer = asyncio.get_running_loop().call_later(seconds, self._tick, seconds)
