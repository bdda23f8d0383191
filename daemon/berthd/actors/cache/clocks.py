"""Keeps the times in objects from running ahead of berthd's own clock.

A report dated next year would hide every later one, and never grow stale. So a time in the future counts as the moment
at which berthd first saw it.
"""

from typing import Any

from msgspec.structs import replace

from berthd.model.batch.usage import NodeUsage
from berthd.model.groups import PodGroup
from berthd.model.movement import Movement
from berthd.model.pod import Pod
from berthd.model.topology.report import Report
from berthd.state.store import Store

_PAST_TIMES: dict[type, tuple[str, ...]] = {
    NodeUsage: ("updated_at",),
    Report: ("written_at",),
    Pod: ("created_at", "started_at"),
    PodGroup: ("created_at",),
    Movement: ("created_at", "started_at", "finished_at"),
}
"""The fields that say when something has happened."""
_NOTABLE_SECONDS = 30.0


class FutureTimes:
    def __init__(self) -> None:
        self._first_seen: dict[str, dict[float, float]] = {}
        """By object: from each time in it that was in the future to when that was first seen."""
        self.reports_ahead: Store[float] = Store()
        """By kind and node: how many seconds ahead its last report was dated, if that is notable."""

    def corrected(self, name: str, value: Any, now: float) -> Any:
        """Return the object with no time after `now`. The same object is corrected alike when it is listed again."""
        known = self._first_seen.pop(name, None) if self._first_seen else None
        changes = {}
        for field_name in _PAST_TIMES.get(type(value), ()):
            claimed = getattr(value, field_name)
            if claimed is not None and (claimed > now or (known and claimed in known)):
                changes[field_name] = self._first_seen.setdefault(name, {})[claimed] = (known or {}).get(claimed, now)
        if changes or known:
            ahead_seconds = max((claimed - seen for claimed, seen in self._first_seen.get(name, {}).items()), default=0)
            is_notable = isinstance(value, NodeUsage | Report) and ahead_seconds > _NOTABLE_SECONDS
            self.reports_ahead.put(name, ahead_seconds if is_notable else None)
        return replace(value, **changes) if changes else value

    def forget(self, name: str) -> None:
        self.corrected(name, None, 0.0)
