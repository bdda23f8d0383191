"""The QueueHistory object, in which berthd keeps each queue's past use so that a new leader knows it."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import MAX_AMOUNT, Resources
from berthd.model.formats.times import format_micro_time, parse_time
from berthd.model.formats.wire import ObjectMeta, Wire, decode
from berthd.model.kinds import Kind


class QueueHistory(Struct, frozen=True):
    updated_at: float
    average_use: Mapping[str, Mapping[str, float]]
    """By queue path and resource, in berthd's units. Each half-life halves the weight of what came before it."""
    resource_version: str = ""

    def advanced(self, use: Mapping[str, Resources], now: float, half_life_seconds: float) -> "QueueHistory":
        """Return the history at `now`, given that the queues have used these amounts since it was updated."""
        kept = 0.5 ** (max(0.0, now - self.updated_at) / half_life_seconds)
        average_use = {}
        for path in sorted({*self.average_use, *use}):
            past, present = self.average_use.get(path, {}), use.get(path, {})
            averages = {
                name: kept * past.get(name, 0) + (1 - kept) * present.get(name, 0) for name in {*past, *present}
            }
            # A queue that has long been idle is forgotten, or the object would grow without bound.
            if remembered := {name: mean for name, mean in averages.items() if name in present or mean >= 0.01}:
                average_use[path] = {name: float(f"{mean:.7g}") for name, mean in sorted(remembered.items())}
        return QueueHistory(now, average_use, self.resource_version)

    def manifest(self, name: str) -> dict[str, Any]:
        version = {"resourceVersion": self.resource_version} if self.resource_version else {}
        return {
            "apiVersion": QUEUE_HISTORIES.api_version,
            "kind": QUEUE_HISTORIES.name,
            "metadata": {"name": name, **version},
            "updatedAt": format_micro_time(self.updated_at),
            "averageUse": self.average_use,
        }


class _HistoryJson(Wire):
    metadata: ObjectMeta
    updated_at: str
    average_use: dict[str, dict[str, float]] = {}


def read_queue_history(raw: bytes) -> QueueHistory:
    wire = decode(raw, _HistoryJson)
    if not all(0 <= mean <= 2 * MAX_AMOUNT for averages in wire.average_use.values() for mean in averages.values()):
        raise BadInput("averageUse holds an amount that is negative or too large")
    return QueueHistory(parse_time(wire.updated_at), wire.average_use, wire.metadata.resource_version)


QUEUE_HISTORIES = Kind(
    "QueueHistory", "berthd.io", ("v1alpha1",), "queuehistories", False, read_queue_history, custom=True
)
