"""Tells systemd of berthd's state: by its notify protocol, and by a file with the outcome of each reload."""

import logging
import os
import socket
import time
from collections.abc import MutableMapping
from pathlib import Path

import anyio

from berthd.actors.hub import Hub
from berthd.actors.messages import RELOADS, STUCK
from berthd.model.formats.errors import printable

log = logging.getLogger(__name__)

_STATUS_SECONDS = 1.0


class Systemd:
    """Does nothing unless systemd started this process."""

    def __init__(self, environment: MutableMapping[str, str]) -> None:
        # Taken out, or a kubeconfig's credential program would inherit them.
        address, microseconds, pid = (
            environment.pop(name, "") for name in ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
        )
        self._address = "\0" + address[1:] if address.startswith("@") else address
        is_watched = microseconds.isdecimal() and pid in ("", str(os.getpid()))
        self._watchdog_seconds = int(microseconds) / 1e6 if is_watched else 0.0
        self._runtime_directory = environment.pop("RUNTIME_DIRECTORY", "").partition(":")[0]
        self._is_ready = self._has_failed = False

    async def run(self, hub: Hub) -> None:
        """Say when berthd is ready and what it does, and feed the watchdog while no actor is stuck."""
        pause_seconds, said = min(_STATUS_SECONDS, self._watchdog_seconds / 4 or _STATUS_SECONDS), ""
        while self._address:
            if (summary := _summary(hub)) != said and self._send(f"STATUS={summary}"):
                said = summary
            if not hub.why_not_ready and not self._is_ready:
                self._is_ready = self._send("READY=1")
            if self._watchdog_seconds and not hub.read(STUCK):
                self._send("WATCHDOG=1")
            with anyio.move_on_after(pause_seconds):
                await (anyio.sleep_forever() if hub.synced.is_set() else hub.synced.wait())

    def reloading(self) -> None:
        if self._is_ready:
            self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def reloaded(self, error: str | None) -> None:
        """End a reload. The notify protocol cannot say that one failed, so the unit's `ExecReload` waits for a file."""
        if self._runtime_directory:
            try:
                Path(self._runtime_directory, "reloading").write_text(printable(error or ""))
                Path(self._runtime_directory, "reloading").replace(Path(self._runtime_directory, "reloaded"))
            except OSError as failure:
                log.warning("cannot tell systemd how the reload ended: %s", failure)
        if self._is_ready:
            self._is_ready = self._send("READY=1")

    def stopping(self) -> None:
        self._send("STOPPING=1\nSTATUS=stopping")

    def _send(self, message: str) -> bool:
        if not self._address:
            return False
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(message.encode(), socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            if not self._has_failed:
                log.warning("cannot notify systemd: %s", error)
            self._has_failed = True
            return False
        return True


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
