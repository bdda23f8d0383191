"""Reads and writes sets of CPU or zone ids, which are held as integers: id i is bit i."""

import re
from collections.abc import Iterable

from berthd.model.formats.errors import BadInput, quoted

MAX_CPU_ID = 8191
"""The Linux kernel's own limit."""

_RANGE = re.compile(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*")


def parse_cpuset(text: str) -> int:
    """Parse a set in the kernel's list format, such as `0-3,8`."""
    bits = 0
    for part in text.split(",") if text.strip() else ():
        match = _RANGE.fullmatch(part)
        if match is None or int(match[1]) > int(match[2] or match[1]):
            raise BadInput(f"{quoted(text)} is not a CPU list (such as 0-3,8)")
        first, last = int(match[1]), int(match[2] or match[1])
        if last > MAX_CPU_ID:
            raise BadInput(f"{quoted(text)} names CPU {last}; the highest possible id is {MAX_CPU_ID}")
        bits |= (2 << last) - (1 << first)
    return bits


def format_cpuset(bits: int) -> str:
    ranges = []
    while bits:
        lowest = bits & -bits
        carried = bits + lowest  # the carry runs to the end of the lowest run of ones
        first, last = lowest.bit_length() - 1, (carried & -carried).bit_length() - 2
        ranges.append(str(first) if first == last else f"{first}-{last}")
        bits &= carried
    return ",".join(ranges)


def ids_of(bits: int) -> list[int]:
    ids = []
    while bits:
        lowest = bits & -bits
        ids.append(lowest.bit_length() - 1)
        bits ^= lowest
    return ids


def bits_of(ids: Iterable[int]) -> int:
    bits = 0
    for number in ids:
        bits |= 1 << number
    return bits
