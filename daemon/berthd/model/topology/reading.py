"""Holds the checks and conversions that the readers of all report formats share.

A report that cannot be parsed is `BadInput`. One that parses but cannot be true becomes a `Report` with a `problem`,
which takes its own node out of aligned placement and nothing else.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from berthd.model.formats.cpuset import MAX_CPU_ID, bits_of, format_cpuset, parse_cpuset
from berthd.model.formats.errors import BadInput, printable, quoted
from berthd.model.formats.quantity import CPU, MAX_AMOUNT, NANOS, Quantity, format_amount, parse_nanos
from berthd.model.formats.times import parse_time
from berthd.model.formats.wire import Wire, decode
from berthd.model.kinds import Change, Kind
from berthd.model.topology.report import MAX_ZONES, NODE_RESOURCE_KIND, Cpu, Report, Supply, TopologyPolicy

T = TypeVar("T")

MAX_RESOURCES = 256

POLICIES = {policy.value: policy for policy in TopologyPolicy}
SCOPES = {"container": False, "pod": True}
CPU_POLICIES = {"none": False, "static": True}

_LEGACY_POLICIES = {
    "None": TopologyPolicy.NONE,
    "BestEffort": TopologyPolicy.BEST_EFFORT,
    "Restricted": TopologyPolicy.RESTRICTED,
    "SingleNUMANode": TopologyPolicy.SINGLE_NUMA_NODE,
}
_LEGACY_SCOPES = {"": None, "ContainerLevel": False, "PodLevel": True}
LEGACY_SETTINGS: dict[str, tuple[TopologyPolicy, bool | None]] = {
    name + level: (policy, pod_scope)
    for name, policy in _LEGACY_POLICIES.items()
    for level, pod_scope in _LEGACY_SCOPES.items()
}


class Contradiction(Exception):
    """A well-formed report that cannot be true."""


class _Manager(Wire):
    manager: str = ""
    time: str | None = None


class _Meta(Wire):
    name: str = ""
    managed_fields: tuple[_Manager, ...] = ()


class _Envelope(Struct):
    metadata: _Meta = field(default_factory=_Meta)


def report_kind(
    name: str, group: str, versions: tuple[str, ...], plural: str, fill: Callable[[Report, bytes], Report]
) -> Kind[Report]:
    """Declare a kind of report. `fill` reads each object into a report that so far has only its name and time."""

    def blank(raw: bytes, node: str, written_at: float | None) -> Report:
        if not node:
            raise BadInput("metadata.name is missing; a report is named after its node")
        return Report(node, name, written_at, raw=bytes(raw) if name == NODE_RESOURCE_KIND else b"")

    def read(raw: bytes) -> Report:
        meta = decode(raw, _Envelope).metadata
        # berthd itself writes batch figures into zones, which says nothing of the age of the rest.
        writes = [parse_time(entry.time) for entry in meta.managed_fields if entry.time and entry.manager != "berthd"]
        report = blank(raw, meta.name, max(writes, default=None))
        try:
            return fill(report, raw)
        except Contradiction as contradiction:
            return replace(report, problem=printable(f"its {name} contradicts itself: {contradiction}"))

    def salvage(raw: bytes, why: str) -> Report:
        report = blank(raw, decode(raw, _Envelope).metadata.name, None)
        return replace(report, problem=printable(f"its {name} cannot be read: {why}"))

    return Kind(name, group, versions, plural, False, read, Change.TOPOLOGY, custom=True, salvage=salvage)


def choice(place: str, value: str, known: Mapping[str, T]) -> T | None:
    """Return the member that the text names, or None for an empty text."""
    if value and value not in known:
        raise Contradiction(f"{place} {quoted(value)} is not one of {', '.join(known)}")
    return known.get(value)


def zone_id(number: int) -> int:
    if not 0 <= number < MAX_ZONES:
        raise Contradiction(f"zone id {quoted(number)} is not between 0 and {MAX_ZONES - 1}")
    return number


def distinct_zones(ids: Iterable[int]) -> int:
    zones = 0
    for zone in map(zone_id, ids):
        if zones >> zone & 1:
            raise Contradiction(f"zone {zone} is listed twice")
        zones |= 1 << zone
    return zones


@lru_cache(maxsize=256)
def checked_cpus(cpus: tuple[Cpu, ...]) -> tuple[Cpu, ...]:
    """Check a report's CPUs, and return them in order of id. Like machines share the result."""
    seen, zone_of_core = set(), dict[tuple[int, int], int]()
    for cpu in cpus:
        if not 0 <= cpu.id <= MAX_CPU_ID:
            raise Contradiction(f"CPU id {quoted(cpu.id)} is not between 0 and {MAX_CPU_ID}")
        if not all(-1 <= number < 2**31 for number in (cpu.core, cpu.socket)):
            raise Contradiction(f"CPU {cpu.id} has an impossible core or socket id")
        if cpu.id in seen:
            raise Contradiction(f"CPU {cpu.id} is listed twice")
        seen.add(cpu.id)
        if zone_of_core.setdefault((cpu.socket, cpu.core), zone_id(cpu.zone)) != cpu.zone:
            raise Contradiction(f"core {cpu.core} of socket {cpu.socket} is in two zones")
    return tuple(sorted(cpus, key=lambda cpu: cpu.id))


def ids_of_cpus(cpus: Iterable[Cpu]) -> int:
    return bits_of(cpu.id for cpu in cpus)


def cpus_within(place: str, text: str, machine_cpus: int) -> int:
    try:
        cpus = parse_cpuset(text)
    except BadInput as error:
        if re.fullmatch(r"[0-9, -]*", text) and any(int(n) > MAX_CPU_ID for n in re.findall("[0-9]{1,18}", text)):
            raise Contradiction(f"{place} {quoted(text)} names CPUs that the machine lacks") from None
        raise BadInput(f"{place}: {error}") from None
    if outside := cpus & ~machine_cpus:
        raise Contradiction(f"{place} names CPUs that the machine lacks: {quoted(format_cpuset(outside))}")
    return cpus


def whole(place: str, quantity: Quantity, round_up: bool = False) -> int:
    """Return a quantity as whole CPUs, bytes or devices."""
    try:
        nanos = parse_nanos(quantity)
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None
    if nanos < 0:
        raise Contradiction(f"{place} is negative")
    return min((nanos + (NANOS - 1) * round_up) // NANOS, MAX_AMOUNT // MAX_ZONES)


def add_supply(supplies: dict[str, dict[int, Supply]], resource: str, zone: int, supply: Supply) -> None:
    scale = 1000 if resource == CPU else 1
    for less, more, wording in (
        (supply.free, supply.allocatable, "free but {} allocatable"),
        (supply.allocatable, supply.total, "allocatable but {} in all"),
    ):
        if less > more:
            amounts = [format_amount(resource, amount * scale) for amount in (less, more)]
            raise Contradiction(f"zone {zone} has {amounts[0]} {resource} {wording.format(amounts[1])}")
    if (
        resource == CPU
        and supply.total + sum(supply.total for supply in supplies.get(CPU, {}).values()) > MAX_CPU_ID + 1
    ):
        raise Contradiction(f"its zones have more than {MAX_CPU_ID + 1} CPUs")
    if zone in supplies.setdefault(resource, {}):
        raise Contradiction(f"zone {zone} lists {resource} twice")
    if len(supplies) > MAX_RESOURCES:
        raise Contradiction(f"its zones list more than {MAX_RESOURCES} resources")
    supplies[resource][zone] = supply


def distance(number: int) -> int:
    if not 0 <= number < 2**31:
        raise Contradiction(f"{quoted(number)} is not a distance between zones")
    return number
