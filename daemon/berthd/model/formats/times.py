"""Reads and writes instants, as seconds since the Unix epoch, and durations, as seconds."""

import re
from datetime import UTC, datetime
from functools import lru_cache

from berthd.model.formats.errors import BadInput, quoted

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_DURATION_PART = re.compile(r"([0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18})(ns|us|µs|ms|s|m|h)")
_DURATION = re.compile(f"(?:{_DURATION_PART.pattern}){{1,8}}")


@lru_cache(maxsize=4096)
def parse_time(text: str) -> float:
    try:
        instant = datetime.fromisoformat(text.upper())
        if instant.tzinfo is not None:
            return instant.astimezone(UTC).timestamp()
    except (ValueError, OverflowError):
        pass
    raise BadInput(f"{quoted(text)} is not an RFC 3339 time (such as 2026-01-15T12:00:00Z)")


def format_time(instant: float) -> str:
    return datetime.fromtimestamp(instant, UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def format_micro_time(instant: float) -> str:
    """Format an instant with exactly six decimals, which Events and Leases insist on."""
    return datetime.fromtimestamp(instant, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def parse_duration(text: str) -> float:
    """Return the seconds in a Go duration that is not negative.

    durationpy reads `1mm` as a month, takes `d`, `w` and `y`, which Go refuses, and rounds `1ns` to zero. The guards
    against that are as long as this function.
    """
    if text == "0":
        return 0.0
    if not _DURATION.fullmatch(text.removeprefix("+")):
        raise BadInput(f"{quoted(text)} is not a duration (such as 30s, 10m or 1h30m)")
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _DURATION_PART.findall(text))


def format_duration(seconds: float) -> str:
    """Format a duration for people, to the second once it is that long: `250ms`, `45s`, `1h30m`."""
    if 0 < seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    minutes, rest = divmod(max(0, round(seconds)), 60)
    parts = zip((*divmod(minutes, 60), rest), "hms", strict=True)
    return "".join(f"{count}{unit}" for count, unit in parts if count) or "0s"
