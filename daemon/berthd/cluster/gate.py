"""Every write passes this gate, which is open only while berthd holds the Lease, and never in a dry run.

A Lease fences nothing. The gate is checked just before a write's bytes go to the kernel, so a frozen leader sends
nothing that it had queued. One write can still be late if the freeze begins between that check and the system call.
"""

import math
import time

from berthd.cluster.port import NOT_SENT, Cluster, Reply, Request, Verb

_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def gate_clock() -> float:
    """Return the seconds on a clock that never goes back, and that runs on while the machine is suspended."""
    return time.clock_gettime(_CLOCK)


class Gate:
    def __init__(self, cluster: Cluster, dry_run: bool) -> None:
        self._cluster = cluster
        self.dry_run = dry_run
        self.term = 0
        """The number of times that the gate has opened afresh. What was granted in an earlier term is void."""
        self._open_until = -math.inf
        self._has_shut = True
        """Set by whoever first finds the gate shut, so that an `extend` from another thread cannot undo that."""

    def open(self, until: float = math.inf) -> None:
        """Lead until that time on `gate_clock`. Open a closed gate only when the cache is known to be current."""
        if not self.is_open():
            self.term += 1
        self._open_until, self._has_shut = until, False

    def extend(self, until: float) -> None:
        """Keep an open gate open until that time. Any thread may call this, or `close`."""
        if self.is_open():
            self._open_until = until

    def close(self) -> None:
        self._has_shut = True

    def is_open(self) -> bool:
        """Return whether this process decides. In a dry run it does, though nothing is written."""
        if gate_clock() >= self._open_until:
            self._has_shut = True
        return not self._has_shut

    async def send(self, request: Request) -> Reply:
        if request.verb is Verb.GET:
            return await self._cluster.send(request)
        if self.dry_run:
            return Reply(NOT_SENT, b"this is a dry run")
        if not self.is_open():
            return Reply(NOT_SENT, b"this berthd does not hold the Lease")
        term = self.term
        return await self._cluster.send(request, lambda: self.is_open() and self.term == term)
