"""Runs an extender's fit checks under the pacer, so that no pod in a request holds the event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

from berthd.actors.hub import Hub
from berthd.actors.pacing import one_step
from berthd.model.pausing import TooCostly, limited
from berthd.state.session import Session
from berthd.state.views import Memo
from berthd.web.common import HttpError

T = TypeVar("T")

_MAX_PAUSES = 1000
"""About 3 s of work in one step. The caller gives up after 5 s, and its next calls would wait behind this one."""


class PodTooCostly(HttpError):
    def __init__(self) -> None:
        super().__init__(503, "berthd cannot evaluate this pod in time; it has too many terms or constraints")


class PacedChecks:
    """Runs one check at a time, since all of them share a memo."""

    def __init__(self, hub: Hub) -> None:
        self._hub, self._memo, self._lock = hub, Memo(), asyncio.Lock()

    @property
    def is_idle(self) -> bool:
        """Whether no check is under way, so that no session is half changed."""
        return not self._lock.locked()

    def session(self) -> Session:
        """Return a session on the newest snapshot. Check pods on it only inside `run`."""
        return self._hub.session(self._memo)

    async def run(self, check: Generator[Any, None, T]) -> T:
        async with self._lock:
            try:
                return await self._hub.pacer.run(limited(check, _MAX_PAUSES), placement=True)
            except TooCostly:
                raise PodTooCostly from None

    def call(self, check: Callable[..., T], *arguments: Any) -> Awaitable[T]:
        return self.run(one_step(check, *arguments))
