"""Keeps the totals of a node's last usage reports, packed, since every node's are in every snapshot."""

import struct
from collections.abc import Iterator

from berthd.model.batch.usage import NodeUsage, amounts_of

KEPT_REPORTS = 60
"""The most that a `hot-nodes` policy may ask to be high in a row."""

_REPORT = struct.Struct("<3d")


def with_report(recent_use: bytes, usage: NodeUsage | None) -> bytes:
    """Return the series with the report at its end, if that is newer. A report without totals ends the series."""
    if usage is None or usage.updated_at is None or usage.total is None:
        return b""
    if recent_use and usage.updated_at <= _REPORT.unpack(recent_use[-_REPORT.size :])[0]:
        return recent_use
    return (recent_use + _REPORT.pack(usage.updated_at, *amounts_of(usage.total)))[-KEPT_REPORTS * _REPORT.size :]


def unbroken_run(recent_use: bytes, longest_gap_seconds: float) -> Iterator[tuple[float, float]]:
    """Yield each report's millicores and bytes, newest first, back to the last gap between two reports."""
    later_time = None
    for time, cpu_milli, memory_bytes in reversed(list(_REPORT.iter_unpack(recent_use))):
        if later_time is not None and later_time - time > longest_gap_seconds:
            return
        later_time = time
        yield cpu_milli, memory_bytes
