"""Parses Kubernetes quantities exactly, and does arithmetic on amounts of resources.

An *amount* is an integer: millicores for `cpu`, whole units (bytes, devices) for everything else.
"""

import re
from collections.abc import Mapping
from functools import lru_cache

from berthd.model.formats.errors import BadInput, quoted

Quantity = str | int | float
Resources = Mapping[str, int]

CPU = "cpu"
MEMORY = "memory"
POD_COUNT = "pods"
BATCH_CPU = "kubernetes.io/batch-cpu"
BATCH_MEMORY = "kubernetes.io/batch-memory"
MID_CPU = "kubernetes.io/mid-cpu"
MID_MEMORY = "kubernetes.io/mid-memory"

NANOS = 10**9
MAX_AMOUNT = 2**62 - 1
"""Larger amounts are capped, as Kubernetes caps them, so that any difference of two fits numpy's int64."""

_MAX_CHARACTERS = 100
_MAX_EXPONENT = 200
_SYNTAX = re.compile(r"([+-]?)([0-9]*)(?:\.([0-9]*))?(?:([KMGTPE]i)|[eE]([+-]?[0-9]+)|([numkMGTPE]))?")
_DECIMAL_EXPONENTS = {"n": -9, "u": -6, "m": -3, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_BINARY_SHIFTS = {"Ki": 10, "Mi": 20, "Gi": 30, "Ti": 40, "Pi": 50, "Ei": 60}


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@lru_cache(maxsize=16384, typed=True)
def parse_nanos(quantity: Quantity) -> int:
    """Return the quantity in billionths, rounded away from zero as Kubernetes rounds it."""
    text = str(quantity)
    match = _SYNTAX.fullmatch(text) if 0 < len(text) <= _MAX_CHARACTERS else None
    if match is None:
        raise BadInput(f"{quoted(quantity)} is not a quantity (such as 500m, 2 or 1.5Gi)")
    sign, whole, fraction, binary, exponent, decimal = match.groups("")
    power = max(-_MAX_EXPONENT, min(_MAX_EXPONENT, int(exponent or _DECIMAL_EXPONENTS.get(decimal, 0))))
    power += 9 - len(fraction)
    digits = int(whole + fraction or 0) << _BINARY_SHIFTS.get(binary, 0)
    nanos: int = digits * 10**power if power >= 0 else ceil_div(digits, 10**-power)
    return -nanos if sign == "-" else nanos


def nanos_to_amount(resource: str, nanos: int) -> int:
    return min(ceil_div(nanos, 10**6 if resource == CPU else NANOS), MAX_AMOUNT)


def parse_resource_nanos(resource: str, quantity: Quantity) -> int:
    """Parse as `parse_nanos` does, but refuse a negative quantity and name the resource in errors."""
    try:
        nanos = parse_nanos(quantity)
    except BadInput as error:
        raise BadInput(f"{resource}: {error}") from None
    if nanos < 0:
        raise BadInput(f"{resource}: {quoted(quantity)} is negative")
    return nanos


def parse_amount(resource: str, quantity: Quantity) -> int:
    return nanos_to_amount(resource, parse_resource_nanos(resource, quantity))


def parse_resources(quantities: Mapping[str, Quantity]) -> dict[str, int]:
    return {resource: parse_amount(resource, quantity) for resource, quantity in quantities.items()}


def added(total: Resources, change: Resources, times: int = 1) -> dict[str, int]:
    """Return `total + times * change`, without the resources that come to zero."""
    result = dict(total)
    for resource, amount in change.items():
        if summed := result.get(resource, 0) + times * amount:
            result[resource] = summed
        else:
            result.pop(resource, None)
    return result


def format_amount(resource: str, amount: int) -> str:
    """Format an amount for people: `1500m`, `4`, `1.5Gi`. Byte figures are rounded to four digits."""
    if resource == CPU:
        return f"{amount}m" if amount % 1000 else str(amount // 1000)
    if resource in (BATCH_CPU, MID_CPU):
        return f"{amount}m"
    if any(word in resource for word in ("memory", "storage", "hugepages")):
        for suffix, shift in reversed(_BINARY_SHIFTS.items()):
            if abs(amount) >= 1 << shift:
                return f"{amount / (1 << shift):.4g}{suffix}"
    return str(amount)


def format_quantity(resource: str, amount: int) -> str:
    """Return the amount as an exact Kubernetes quantity: `1500m`, `4`, `1536Mi`."""
    if resource == CPU:
        return format_amount(resource, amount)
    suffixes = (pair for pair in reversed(_BINARY_SHIFTS.items()) if amount >= 1 << 20 and not amount % (1 << pair[1]))
    suffix, shift = next(suffixes, ("", 0))
    return f"{amount >> shift}{suffix}"
