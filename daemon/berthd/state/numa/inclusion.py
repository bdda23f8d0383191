"""Decides which pods a topology report's figures include. A pod that they do not include is charged on top of them.

A report may list its pods, or carry a fingerprint of their names. One that does neither is taken, when first seen, to
include the running pods, except those that berthd placed after it was written. A late report could slip past that
rule, so pods that arrived just before it must also be accounted for by what it shows as held.

A report whose fingerprint matches no likely set of the node's pods is passed over, for up to ten minutes, while an
earlier one did match. The API server dates a report only to the second, so pods that came as it was written may stay
charged twice until it is written again.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import combinations
from math import inf

from berthd.model.formats.quantity import CPU
from berthd.model.pod import Pod
from berthd.model.topology.node_resource import fingerprint_of
from berthd.model.topology.report import Report, ReportedResources, is_memory
from berthd.state.numa.entries import ReportInUse, TrackedPod

RECENT_SECONDS = 600.0
"""No report is taken to lag by more than this."""
_REWRITE_SECONDS = 60.0
_FINGERPRINT_LAG_PODS = 16
_FINGERPRINT_SWAPPED_PODS = 5


def _held_by_zone(figures: ReportedResources) -> Counter[tuple[str, int]]:
    held = Counter[tuple[str, int]]()
    unheld = figures.free_cpus | (figures.reserved_cpus or 0)
    held.update((CPU, cpu.zone) for cpu in figures.cpus if not unheld >> cpu.id & 1)
    for resource, zones in figures.supplies.items():
        held.update({(resource, zone): supply.allocatable - supply.free for zone, supply in zones.items()})
    return held


def _telling_resources(figures: ReportedResources, tracked_pods: Iterable[TrackedPod]) -> set[str]:
    """Return the resources whose figures are evidence. Nodes list memory even if they do not pin it."""
    listed = {CPU} if figures.cpus else set()
    for resource, zones in figures.supplies.items():
        if not is_memory(resource) or any(supply.free < supply.allocatable for supply in zones.values()):
            listed.add(resource)
    predictions = [tracked.prediction for tracked in tracked_pods if tracked.prediction]
    return listed | {
        name for prediction in predictions for name, _, _ in prediction.holding.amounts if name in figures.supplies
    }


def _asked(tracked_pods: Iterable[TrackedPod], resources: set[str]) -> Counter[str]:
    total = Counter[str]()
    for tracked in tracked_pods:
        total.update({name: amount for name, amount in tracked.demand.lasting if name in resources})
    return total


def _slack(figures: ReportedResources, tracked_pods: Iterable[TrackedPod], resources: set[str]) -> Counter[str]:
    """Return what is held beyond what these pods must hold. It is negative if they cannot all be included."""
    slack = Counter[str]()
    for (resource, _), amount in _held_by_zone(figures).items():
        slack[resource] += amount if resource in resources else 0
    slack.subtract(_asked(tracked_pods, resources))
    return slack


def unexplained(report: Report, tracked_pods: Iterable[TrackedPod]) -> dict[str, int]:
    """Return what the report shows as held by no pod that it is known to include."""
    counted = [tracked for tracked in tracked_pods if report.kind in tracked.counted_by]
    return dict(+_slack(report.figures, counted, _telling_resources(report.figures, counted)))


def _shows(figures: ReportedResources, tracked_pods: Iterable[TrackedPod]) -> bool:
    """Return whether each zone has at least as much held as was predicted for these pods."""
    held = _held_by_zone(figures)
    for tracked in tracked_pods:
        if tracked.prediction and not tracked.demand.has_init:
            holding = tracked.prediction.holding
            held.subtract((CPU, cpu.zone) for cpu in figures.cpus if holding.cpus >> cpu.id & 1)
            held.subtract({(name, zone): amount for name, zone, amount in holding.amounts if (name, zone) in held})
    return all(amount >= 0 for amount in held.values())


def _made_from(source: ReportInUse, tracked: TrackedPod) -> bool:
    """Return whether the pod was placed in view of these very figures, which have not been confirmed since."""
    prediction, written_at = tracked.prediction, source.report.written_at
    if prediction is None or source.digest not in prediction.basis:
        return False
    return written_at is None or written_at < min(prediction.placed_at + _REWRITE_SECONDS, tracked.arrival.done)


def _placed_after(source: ReportInUse, tracked: TrackedPod) -> bool:
    written_at = source.report.written_at
    later = tracked.prediction is not None and written_at is not None and tracked.prediction.placed_at > written_at
    return later or _made_from(source, tracked)


def by_list(source: ReportInUse, tracked_pods: Mapping[str, TrackedPod]) -> set[str]:
    """Return the uids of the pods that a report lists. A name does not stand for a later pod of that name."""
    listed, kind = source.report.listed or frozenset(), source.report.kind
    included = {uid for uid, tracked in tracked_pods.items() if tracked.kubelet_uid in listed and uid != tracked.key}
    named: dict[str, str] = {}
    for uid, tracked in sorted(tracked_pods.items(), key=lambda item: item[1].arrival.begun):
        if tracked.key in listed and tracked.arrival.begun <= source.seen_at and not _made_from(source, tracked):
            earlier = named.get(tracked.key)
            if earlier is None or (not tracked.arrival.open and kind not in tracked_pods[earlier].counted_by):
                named[tracked.key] = uid
    return included | set(named.values())


def by_fingerprint(
    source: ReportInUse, tracked_pods: Mapping[str, TrackedPod], pods: Mapping[str, Pod]
) -> set[str] | None:
    """Return the uids of the likely set of pods that has the report's fingerprint, or None if no set has it."""
    report = source.report
    if report.fingerprints_all_pods:
        present = list(pods.values())
    else:
        exclusive = {uid for uid, tracked in tracked_pods.items() if _is_exclusive(report.figures, tracked)}
        present = [pod for uid, pod in pods.items() if uid in exclusive]

    def arrived(pod: Pod) -> tuple[float, float]:
        known = tracked_pods[pod.uid].arrival if pod.uid in tracked_pods else None
        return known.begun if known and known.begun else pod.started_at or pod.created_at, pod.created_at

    # Names are hashed and uids are not, so a pod that came after these figures cannot be the one that they mean.
    present = [pod for pod in present if pod.uid not in tracked_pods or not _came_after(source, tracked_pods[pod.uid])]
    present.sort(key=arrived)
    gone = {tracked.key: uid for uid, tracked in tracked_pods.items() if tracked.gone}
    running = [pod for pod in present if pod.phase == "Running"]
    likely = [present, running, [pod for pod in running if not pod.terminating]]
    likely.append([pod for pod in present if pod.phase == "Running" or pod.started_at is not None])
    likely += [present[:-late] for late in range(1, min(len(present), _FINGERPRINT_LAG_PODS) + 1)]
    # Pods in flight are admitted in any order, so any of the newest may be missing.
    newest = [
        pod.uid for pod in present if pod.uid in tracked_pods and report.kind not in tracked_pods[pod.uid].counted_by
    ]
    newest = newest[-_FINGERPRINT_SWAPPED_PODS:]
    for missing in (uids for count in range(1, len(newest)) for uids in combinations(newest, count)):
        likely.append([pod for pod in present if pod.uid not in missing])
    for candidates in likely:
        by_name = {pod.key: pod.uid for pod in candidates}
        for named in (by_name, by_name | gone) if gone else (by_name,):
            if fingerprint_of(named) == report.fingerprint:
                return set(named.values())
    return None


def _is_exclusive(figures: ReportedResources, tracked: TrackedPod) -> bool:
    return any(name == CPU or is_memory(name) or name in figures.supplies for name, _ in tracked.demand.lasting)


def _came_after(source: ReportInUse, tracked: TrackedPod) -> bool:
    return tracked.prediction is not None and (tracked.arrival.begun > source.seen_at or _made_from(source, tracked))


def _just_came(source: ReportInUse, tracked: TrackedPod) -> bool:
    return tracked.arrival.begun > source.seen_at - RECENT_SECONDS


def by_totals(source: ReportInUse, tracked_pods: Mapping[str, TrackedPod], fresh: bool, first: bool) -> set[str]:
    """Infer the included pods from the amounts held, for a report that does not name them.

    `fresh` says that its figures are new, and `first` that there were none before them.
    """
    included, doubtful = _sorted_out(source, tracked_pods, fresh, first)
    leaving = {uid for uid in included if tracked_pods[uid].departure} if fresh else set()
    if not (doubtful or leaving or (fresh and not first)):
        return included
    figures, written_at = source.report.figures, source.report.written_at or -inf
    resources = _telling_resources(figures, tracked_pods.values())
    held = _slack(figures, (), resources)

    def slack(uids: Iterable[str]) -> Counter[str]:
        left = held.copy()
        left.subtract(_asked((tracked_pods[uid] for uid in uids), resources))
        return left

    # A fingerprint that no likely set of pods has is a sign of a report from before pods that are now forgotten.
    is_strange = bool(source.report.fingerprint) and not first
    suspect = _may_show_departed(source) or leaving or first or is_strange
    unproven = {uid for uid in doubtful if suspect and tracked_pods[uid].arrival.done > written_at}

    # Figures that add up to the unit are believed, also of pods that have not started yet.
    explained = (Counter[str](), Counter(source.unexplained))
    for count in range(len(doubtful), -1, -1):
        came = doubtful[:count]
        for present in (included, included - leaving) if leaving else (included,):
            if slack([*present, *came]) in explained and _shows(
                figures, map(tracked_pods.__getitem__, unproven & {*came})
            ):
                return {*present, *came}
    if not fresh:
        return included
    if -slack(included):
        included -= leaving
    if -slack(included) and not first:  # it has been overtaken on its way, and is from before some of them came
        return {uid for uid in included if not _just_came(source, tracked_pods[uid])}
    running = [uid for uid in doubtful if tracked_pods[uid].running and not _placed_after(source, tracked_pods[uid])]
    maybe_shown = [uid for uid, tracked in tracked_pods.items() if tracked.gone and _may_show_departed(source)]
    short = -slack([*included, *running, *maybe_shown])
    if is_strange or any(name in short for name in _asked((tracked_pods[uid] for uid in running), resources)):
        return included
    return included | set(running)


def _may_show_departed(source: ReportInUse) -> bool:
    """Return whether the report may still show what a departed pod held, which could pass for a new pod's."""
    return source.last_departure > (source.report.written_at or -inf)


def _sorted_out(
    source: ReportInUse, tracked_pods: Mapping[str, TrackedPod], fresh: bool, first: bool
) -> tuple[set[str], list[str]]:
    """Return the pods that are taken to be included, and those that may be, oldest first."""
    kind, written_at = source.report.kind, source.report.written_at
    latest = written_at or inf
    if latest.is_integer():  # the API server keeps whole seconds
        latest += 1
    included = {
        uid for uid, tracked in tracked_pods.items() if kind in tracked.counted_by and not (fresh and tracked.gone)
    }
    doubtful = []
    for uid, tracked in sorted(tracked_pods.items(), key=lambda item: item[1].arrival.begun):
        if uid in included or tracked.gone or tracked.released or tracked.arrival.open:
            continue
        if tracked.arrival.begun > source.seen_at or _made_from(source, tracked):
            continue
        just_came = _just_came(source, tracked) and (tracked.prediction or not first)
        if fresh and tracked.running and not just_came and not _placed_after(source, tracked):
            included.add(uid)
        elif (tracked.arrival.done if _may_show_departed(source) else tracked.arrival.begun) <= latest:
            doubtful.append(uid)
    return included, doubtful
