"""Wakes the agent when the kubelet makes a pod's cgroup, which it does before it starts any of the pod's containers."""

import logging
from collections.abc import Iterable
from contextlib import suppress

import anyio
from inotify_simple import INotify, flags

log = logging.getLogger(__name__)


class CgroupWatch:
    """An inotify watch on the directories that hold pods' cgroups."""

    def __init__(self) -> None:
        self._inotify: INotify | None = None
        self._has_warned = False

    async def wait(self, directories: Iterable[str], seconds: float) -> bool:
        """Wait at most `seconds`, and return whether something was made in one of the directories."""
        with anyio.move_on_after(seconds):
            inotify = self._watch(directories)
            await (anyio.wait_readable(inotify.fileno()) if inotify else anyio.sleep_forever())
        return bool(self._inotify and self._inotify.read(timeout=0))

    def _watch(self, directories: Iterable[str]) -> INotify | None:
        """Watch each directory that exists. That is repeated every time, since the kubelet may make them anew."""
        try:
            self._inotify = self._inotify or INotify()
            for directory in directories:
                with suppress(FileNotFoundError, NotADirectoryError, ValueError):
                    self._inotify.add_watch(directory, flags.CREATE | flags.ONLYDIR)
        except OSError as error:  # the node's other programs can use up root's share of inotify
            if not self._has_warned:
                log.warning("cannot watch for new pods, so their limits may come a second late: %s", error)
            self._has_warned = True
        return self._inotify
