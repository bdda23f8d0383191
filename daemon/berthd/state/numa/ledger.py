"""Tracks which of a node's pods its topology reports include, so that no CPU is promised twice or lost.

Terms:

- A *report* says which CPUs, memory and devices were free in each NUMA zone at some past moment.
- A *tracked pod* asks for something that the kubelet aligns. It is on the node, or has left since the report.
- A report *counts* a pod if its figures already include what the pod holds. `inclusion.py` decides that.
- A pod's *arrival* and *departure* are spans of time: berthd knows only that the kubelet acted somewhere inside.
- The *basis* is a digest of the figures in use. A kubelet's rejection holds only until the basis changes.

Invariant: every pod on the node is either counted by the report or charged on top of it. When in doubt it is both,
and never neither. A pod that has left is remembered for as long as it can explain a figure, or the place of another.

Example, on a zone of 8 CPUs:

    what happens                         report says   tracked pods                     free
    a report lists pod A (4 CPUs)        4 free        A counted                        4
    berthd binds B (2 CPUs)              4 free        A counted, B not                 4 - 2 = 2
    A is deleted                         4 free        A counted but gone, B not        4 - 2 + 4 = 6
    a new report lists only B            6 free        B counted; A is forgotten        6

The ledger holds only the two middle columns. The last follows from them and the policy, in `decide.numa`.
"""

from collections.abc import Hashable, Mapping, Sequence
from math import inf
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from berthd.kubelet.demand import AlignmentDemand, demand_of
from berthd.kubelet.verdicts import REJECTION_REASONS
from berthd.model.annotations import MIRROR
from berthd.model.pod import Pod
from berthd.model.topology.merging import Merged, by_rank, digest_of, merge
from berthd.model.topology.prediction import prediction_of
from berthd.model.topology.report import Report
from berthd.state.numa import inclusion
from berthd.state.numa.entries import Rejection, ReportInUse, Span, TrackedPod

_MAX_REJECTIONS = 64
_REJECTION_MEMORY_SECONDS = 86400.0
_STATUS_LAG_SECONDS = 10.0
"""A pod that ends by itself frees what it held some time before its status says so."""
_TICK_SECONDS = 0.001


class Ledger(Struct, frozen=True, gc=False, eq=False):
    """One immutable version of a node's reports, tracked pods and recent kubelet rejections."""

    sources: tuple[ReportInUse, ...]
    """Best first."""
    merged: Merged | None
    """None on a node with no report."""
    basis: str
    """Changes when the figures do."""
    tracked_pods: Mapping[str, TrackedPod]
    rejections: tuple[Rejection, ...]
    memo: dict[Hashable, Any] = {}
    """For what readers derive from this version. Nothing in it may refer back to the ledger."""

    __hash__ = object.__hash__

    def counts(self, tracked: TrackedPod, demand: AlignmentDemand) -> bool:
        """Return whether the figures include the pod, for every resource in this part of its demand."""
        return self.merged is None or _is_counted(tracked, demand, self.merged)

    def counts_part_of(self, tracked: TrackedPod, demand: AlignmentDemand) -> bool:
        """Return whether the figures include the pod for at least one resource of the demand."""
        sources = self.merged.sources if self.merged else {}
        return any(sources.get(name) in tracked.counted_by for name, _ in demand.most)

    def lists(self, uid: str) -> bool:
        """Return whether the reports name a pod that berthd has not yet seen bound."""
        for source in self.sources:
            report = source.report
            if uid not in (report.listed or ()) and self.merged and report.kind in self.merged.sources.values():
                return False
        return True


def _is_counted(tracked: TrackedPod, demand: AlignmentDemand, merged: Merged) -> bool:
    for name, _ in demand.most:
        if name in merged.sources and merged.sources[name] not in tracked.counted_by:
            return False
    return True


def was_rejected(pod: Pod) -> bool:
    """Return whether the kubelet's resource managers refused the pod."""
    return pod.phase == "Failed" and pod.status_reason in REJECTION_REASONS


def advance(
    previous: Ledger | None, reports: tuple[Report, ...], pods: Mapping[str, Pod], ended: Sequence[Pod], now: float
) -> Ledger | None:
    """Return the ledger after a change to a node's reports or pods, or `previous` itself if none of it matters.

    `pods` are the bound and unfinished ones, by uid. `ended` are the last versions of those that have left since.
    """
    before = {source.report.kind: source for source in previous.sources} if previous else {}
    earlier = previous.tracked_pods if previous else {}
    tracked_pods = _observed(earlier, pods, ended, now, watching=bool(before)) if reports else {}
    sources = []
    for report in by_rank(reports):
        old = before.get(report.kind)
        source, fresh = _adopted(report, old, tracked_pods, now)
        if fresh and old and _is_better_kept(old, source, tracked_pods, pods):
            source, fresh = old if old.kept_since else replace(old, kept_since=now), False
        if not source.report.problem:
            source = _recount(source, tracked_pods, pods, fresh, first=old is None or bool(old.report.problem))
        sources.append(source)
    same_reports = previous is not None and tuple(sources) == previous.sources
    if previous and same_reports:
        merged, basis = previous.merged, previous.basis
    else:
        merged = merge([source.report for source in sources]) if sources else None
        basis = "-".join(source.digest for source in sources)
    if merged:
        _forget_the_departed(tracked_pods, merged)
    rejections = _rejections(previous, ended, basis, now)
    if previous and same_reports and tracked_pods == previous.tracked_pods and rejections == previous.rejections:
        return previous
    return Ledger(tuple(sources), merged, basis, tracked_pods, rejections) if sources or rejections else None


def _observed(
    earlier: Mapping[str, TrackedPod], pods: Mapping[str, Pod], ended: Sequence[Pod], now: float, watching: bool
) -> dict[str, TrackedPod]:
    """Update the tracked pods' arrivals and departures from the API's pods.

    `watching` says that the node was already followed, so a pod that is new to the ledger has only just been bound.
    """
    tracked_pods = dict(earlier)
    for pod in (*ended, *pods.values()):
        known = tracked_pods.get(pod.uid)
        if known and known.gone and pod.uid in pods:
            known = None  # made again, with no uid to tell it from the old one
        if was_rejected(pod) and not (known and known.running):
            tracked_pods.pop(pod.uid, None)
        elif tracked := known or _newcomer(pod, now, watching):
            tracked_pods[pod.uid] = _progressed(tracked, pod, now)
    for uid, tracked in tracked_pods.items():
        if uid not in pods and not tracked.gone:
            begun = tracked.departure.begun if tracked.departure else now - _STATUS_LAG_SECONDS
            arrival = Span(tracked.arrival.begun, min(tracked.arrival.done, now))
            tracked_pods[uid] = replace(tracked, arrival=arrival, departure=Span(begun, now))
    _mark_contested(tracked_pods, earlier, watching)
    return tracked_pods


def _newcomer(pod: Pod, now: float, watching: bool) -> TrackedPod | None:
    demand = demand_of(pod.shape)
    if demand is None:
        return None
    prediction = prediction_of(pod)
    begun = min(prediction.placed_at, now) if prediction else now - _TICK_SECONDS if watching else 0.0
    return TrackedPod(pod.key, pod.annotations.get(MIRROR, pod.uid), demand, prediction, Span(begun), running=False)


def _progressed(tracked: TrackedPod, pod: Pod, now: float) -> TrackedPod:
    if pod.phase == "Running" and not tracked.running:
        tracked = replace(tracked, running=True)
    if tracked.arrival.open and (tracked.running or pod.started_at is not None):
        tracked = replace(tracked, arrival=Span(tracked.arrival.begun, max(now, tracked.arrival.begun + _TICK_SECONDS)))
    if pod.terminating and tracked.departure is None:
        tracked = replace(tracked, departure=Span(now - _TICK_SECONDS))
    return tracked


def _mark_contested(tracked_pods: dict[str, TrackedPod], earlier: Mapping[str, TrackedPod], watching: bool) -> None:
    """Mark the pods that arrived while something else came or went, since their predictions may be wrong."""
    for uid, tracked in tracked_pods.items():
        prediction = tracked.prediction
        if prediction is None or tracked.contested or (uid in earlier and not earlier[uid].arrival.open):
            continue
        others = [other for other in tracked_pods.values() if other is not tracked]
        if watching:
            spans = [span for other in others for span in (other.arrival, other.departure) if span]
            contested = any(span.overlaps(tracked.arrival) for span in spans)
        else:
            # Nobody saw it arrive. A pod that was placed while it was in flight says so in its own prediction.
            unsure = [other.prediction.placed_at for other in others if other.prediction and other.prediction.uncertain]
            contested = any(0 <= placed_at - prediction.placed_at < inclusion.RECENT_SECONDS for placed_at in unsure)
        if contested or prediction.uncertain:
            tracked_pods[uid] = replace(tracked, contested=True)


def _adopted(
    report: Report, old: ReportInUse | None, tracked_pods: Mapping[str, TrackedPod], now: float
) -> tuple[ReportInUse, bool]:
    """Return the report to use, and whether it says something new. One that was overtaken on its way is ignored."""
    if old is None:
        return ReportInUse(report, digest_of(report.figures), now), True
    known = old.report
    if report is known:
        return old, False
    if report.written_at is not None and known.written_at is not None and report.written_at < known.written_at <= now:
        return old, False
    if replace(report, written_at=known.written_at, raw=known.raw) == known:
        # Figures that are written again later may include other pods, if the report does not say which.
        silent = report.listed is None and not report.fingerprint
        if not (silent and (report.written_at or 0.0) > (known.written_at or 0.0)):
            return replace(old, report=report), False
    unexplained = inclusion.unexplained(known, tracked_pods.values())
    last_departure = max(
        (known_pod.departure.done for known_pod in tracked_pods.values() if known_pod.departure and known_pod.gone),
        default=-inf,
    )
    return ReportInUse(report, digest_of(report.figures), now, unexplained, last_departure), True


def _is_better_kept(
    old: ReportInUse, new: ReportInUse, tracked_pods: Mapping[str, TrackedPod], pods: Mapping[str, Pod]
) -> bool:
    """Return whether to keep older figures whose pods are known, over newer ones whose fingerprint matches none."""
    if not (old.fingerprint_matched and new.report.fingerprint) or new.report.problem:
        return False
    has_waited = old.kept_since is not None and new.seen_at - old.kept_since > inclusion.RECENT_SECONDS
    return not has_waited and inclusion.by_fingerprint(new, tracked_pods, pods) is None


def _recount(
    source: ReportInUse, tracked_pods: dict[str, TrackedPod], pods: Mapping[str, Pod], fresh: bool, first: bool
) -> ReportInUse:
    """Record on each tracked pod whether this report includes it."""
    report = source.report
    if source.fingerprint_matched or (
        not fresh and all(report.kind in known_pod.counted_by for known_pod in tracked_pods.values())
    ):
        return source
    if report.listed is not None:
        included = inclusion.by_list(source, tracked_pods)
    elif report.fingerprint and (matched := inclusion.by_fingerprint(source, tracked_pods, pods)) is not None:
        included, source = matched, replace(source, fingerprint_matched=True)
    else:
        included = inclusion.by_totals(source, tracked_pods, fresh, first)
    for uid, tracked in list(tracked_pods.items()):
        was_counted = report.kind in tracked.counted_by
        if uid in included and not was_counted:
            # Being in a report proves that the pod was admitted.
            arrival = Span(tracked.arrival.begun, min(tracked.arrival.done, max(source.seen_at, tracked.arrival.begun)))
            tracked_pods[uid] = replace(
                tracked, arrival=arrival, counted_by=tracked.counted_by | {report.kind}, released=False
            )
        elif uid not in included and tracked.gone and (fresh or was_counted):
            del tracked_pods[uid]
        elif uid not in included and was_counted:
            released = tracked.departure is not None
            tracked_pods[uid] = replace(tracked, counted_by=tracked.counted_by - {report.kind}, released=released)
    return source


def _forget_the_departed(tracked_pods: dict[str, TrackedPod], merged: Merged) -> None:
    """Drop the pods that came and went unreported before any that is still unreported began to arrive."""
    passed, horizon = [], inf
    for uid, tracked in tracked_pods.items():
        if (
            tracked.gone
            and tracked.departure
            and (tracked.released or not _is_counted(tracked, tracked.demand, merged))
        ):
            passed.append((tracked.departure.done, uid))
        elif tracked.gone and not any(name in merged.sources for name, _ in tracked.demand.most):
            passed.append((-inf, uid))
        elif not _is_counted(tracked, tracked.demand, merged):
            horizon = min(horizon, tracked.arrival.begun)
    for left_at, uid in sorted(passed, reverse=True):
        if left_at <= horizon or tracked_pods[uid].released:
            del tracked_pods[uid]
        else:
            horizon = min(horizon, tracked_pods[uid].arrival.begun)


def _rejections(previous: Ledger | None, ended: Sequence[Pod], basis: str, now: float) -> tuple[Rejection, ...]:
    """Return the kubelet's recent rejections under these figures, one for each demand."""
    kept = {
        rejection.demand: rejection
        for rejection in (previous.rejections if previous else ())
        if rejection.basis == basis and rejection.at > now - _REJECTION_MEMORY_SECONDS
    }
    for pod in ended:
        if was_rejected(pod) and (demand := demand_of(pod.shape)):
            at = now if previous else min(now, pod.started_at or pod.created_at or now)
            prediction, last = prediction_of(pod), kept.pop(demand, None)
            # Pods that were already on their way when the first was refused are the same mistake, not a repeat.
            repeated = last is not None and (prediction.placed_at if prediction else at) > last.at
            count = last.count if last else 1
            if repeated:
                count += 1
            if at > now - _REJECTION_MEMORY_SECONDS:
                kept[demand] = Rejection(demand, pod.status_reason, max(at, last.at) if last else at, count, basis)
    return tuple(kept.values())[-_MAX_REJECTIONS:]
