"""Merges several reports of one node. For each fact, the best report that states it wins."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import astuple, replace
from xxhash import xxh32_hexdigest

from berthd.model.formats.quantity import CPU
from berthd.model.topology.report import (
    KINDS_BY_RANK,
    OWN_KIND,
    KubeletSettings,
    Report,
    ReportedResources,
    Supply,
    is_memory,
)


class Merged(Struct, frozen=True, gc=False):
    figures: ReportedResources
    sources: Mapping[str, str]
    """For each resource, the kind of the report that its figures come from."""
    problem: str = ""


def by_rank(reports: Iterable[Report]) -> list[Report]:
    return sorted(reports, key=lambda report: KINDS_BY_RANK.index(report.kind))


def digest_of(figures: ReportedResources) -> str:
    """Return a hash of the kubelet's settings and of what is free. It is the same in every process."""
    supplies = sorted((name, sorted(zones.items())) for name, zones in figures.supplies.items())
    stated = (figures.settings, len(figures.cpus), figures.reserved_cpus, figures.reserved_cpu_count, figures.free_cpus)
    return xxh32_hexdigest(repr((stated, supplies, sorted((figures.memory_groups or {}).items()))).encode())


def merge(reports: Sequence[Report]) -> Merged:
    """Merge one or more reports, best first. Only a sound `NodeTopology` outweighs a broken report of another kind."""
    sound = [report for report in reports if not report.problem]
    if len(sound) < len(reports) and not (sound and sound[0].kind == OWN_KIND):
        return Merged(ReportedResources(), {}, next(report.problem for report in reports if report.problem))
    stated = zip(*(astuple(report.figures.settings) for report in sound), strict=True)
    settings = KubeletSettings(*(next((value for value in values if value is not None), None) for values in stated))
    first = next((report for report in sound if report.figures.zones), sound[0])
    figures = first.figures
    sources = {CPU: first.kind} if figures.cpus else {}
    supplies: dict[str, Mapping[int, Supply]] = {}
    distances = figures.distances
    for report in sound:
        if report.figures.zones & ~figures.zones and figures.cpus and first.kind == OWN_KIND:
            continue  # it describes some other machine
        for resource, zones in report.figures.supplies.items():
            if resource not in sources and not (is_memory(resource) and settings.pins_memory is False):
                sources[resource], supplies[resource] = report.kind, zones
        figures = replace(figures, zones=figures.zones | report.figures.zones)
        distances = distances or report.figures.distances
    return Merged(replace(figures, settings=settings, supplies=supplies, distances=distances), sources)
