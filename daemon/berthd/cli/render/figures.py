"""Formats amounts and ages as the commands print them."""

from collections.abc import Mapping

from berthd.model.formats.quantity import BATCH_CPU, CPU, format_amount
from berthd.model.formats.times import parse_time

ABSENT = "-"
_AGE_UNITS = (("d", 86400), ("h", 3600), ("m", 60))


def amount(resource: str, value: int | None) -> str:
    """Format an amount. CPU is in cores, to the millicore, so that a column of figures has one unit."""
    if value is None:
        return ABSENT
    if resource in (CPU, BATCH_CPU):
        return f"{value / 1000:.3f}".rstrip("0").rstrip(".")
    return format_amount(resource, value)


def amounts(values: Mapping[str, int]) -> str:
    return ", ".join(f"{name.removeprefix('kubernetes.io/')} {amount(name, value)}" for name, value in values.items())


def zone_amount(resource: str, value: int) -> str:
    """Format an amount of a NUMA zone, which counts CPUs whole and not in millicores."""
    return str(value) if resource == CPU else amount(resource, value)


def percent(part: int | None, whole: int | None) -> str:
    return ABSENT if part is None or not whole else f"{part / whole:.0%}"


def share(resource: str, part: int | None, whole: int | None) -> str:
    return amount(resource, part) + (f" ({percent(part, whole)})" if part is not None and whole else "")


def age(instant: str | None, now: float) -> str:
    if not instant:
        return ABSENT
    seconds = max(0, int(now - parse_time(instant)))
    return next((f"{seconds // size}{unit}" for unit, size in _AGE_UNITS if seconds >= 2 * size), f"{seconds}s")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: list[str], limit: int | None) -> str:
    more = len(names) - limit if limit is not None else 0
    return ", ".join(names[:limit]) + (f" and {more:,} more" if more > 0 else "")
