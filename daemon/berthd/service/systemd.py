"""Tells systemd of berthd's state: by its notify protocol, and by a file with the outcome of each reload."""

import logging
import os
import time
from collections.abc import MutableMapping
from pathlib import Path

import anyio

from berthd.actors.hub import Hub
from berthd.actors.messages import RELOADS, STUCK
from berthd.model.formats.errors import printable
from berthd.service.notify import Notifier

log = logging.getLogger(__name__)

_STATUS_SECONDS = 1.0


class Systemd:
    """Does nothing unless systemd started this process."""

    def __init__(self, environment: MutableMapping[str, str]) -> None:
        self._notifier = Notifier(environment)
        microseconds, pid = (environment.pop(name, "") for name in ("WATCHDOG_USEC", "WATCHDOG_PID"))
        is_watched = microseconds.isdecimal() and pid in ("", str(os.getpid()))
        self._watchdog_seconds = int(microseconds) / 1e6 if is_watched else 0.0
        self._runtime_directory = environment.pop("RUNTIME_DIRECTORY", "").partition(":")[0]
        self._is_ready = False

    async def run(self, hub: Hub) -> None:
        """Say when berthd is ready and what it does, and feed the watchdog while no actor is stuck."""
        pause_seconds, said = min(_STATUS_SECONDS, self._watchdog_seconds / 4 or _STATUS_SECONDS), ""
        while self._notifier.address:
            if (summary := _summary(hub)) != said and self._notifier.send(f"STATUS={summary}"):
                said = summary
            if not hub.why_not_ready and not self._is_ready:
                self._is_ready = self._notifier.send("READY=1")
            if self._watchdog_seconds and not hub.read(STUCK):
                self._notifier.send("WATCHDOG=1")
            with anyio.move_on_after(pause_seconds):
                await (anyio.sleep_forever() if hub.synced.is_set() else hub.synced.wait())

    def reloading(self) -> None:
        if self._is_ready:
            self._notifier.send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def reloaded(self, error: str | None) -> None:
        """End a reload. The notify protocol cannot say that one failed, so the unit's `ExecReload` waits for a file."""
        if self._runtime_directory:
            try:
                Path(self._runtime_directory, "reloading").write_text(printable(error or ""))
                Path(self._runtime_directory, "reloading").replace(Path(self._runtime_directory, "reloaded"))
            except OSError as failure:
                log.warning("cannot tell systemd how the reload ended: %s", failure)
        if self._is_ready:
            self._is_ready = self._notifier.send("READY=1")

    def stopping(self) -> None:
        self._notifier.send("STOPPING=1\nSTATUS=stopping")


def _summary(hub: Hub) -> str:
    if stuck := hub.read(STUCK):
        return stuck[0]
    if not hub.synced.is_set():
        return "listing the cluster"
    if hub.why_not_ready:
        return hub.why_not_ready
    role = "dry run" if hub.gate.dry_run else "leading" if hub.leading else "standing by"
    failed = "; the last reload failed" if hub.read(RELOADS).error else ""
    return f"{role}, {len(hub.snapshot.table)} nodes{failed}"
