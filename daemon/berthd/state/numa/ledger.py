"""A node's topology reports, and what has happened on the node since they were written.

The ledger holds facts only: figures, which pods they include, and when each other pod came and went. What is free
follows from those, the node's pods and the policy, and is worked out in `decide.numa`.
"""

from collections.abc import Hashable, Mapping, Sequence
from math import inf
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from berthd.kubelet.demand import Demand, demand_of
from berthd.kubelet.verdicts import REJECTION_REASONS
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
_MIRROR = "kubernetes.io/config.mirror"


class Ledger(Struct, frozen=True, gc=False, eq=False):
    sources: tuple[ReportInUse, ...]
    """Best first."""
    merged: Merged | None
    """None on a node with no report."""
    basis: str
    """Changes when the figures do."""
    tenants: Mapping[str, TrackedPod]
    rejections: tuple[Rejection, ...]
    memo: dict[Hashable, Any] = {}
    """For what readers derive from this version. Nothing in it may refer back to the ledger."""

    __hash__ = object.__hash__

    def counts(self, tenant: TrackedPod, demand: Demand) -> bool:
        """Whether the figures of every resource in this part of the pod's demand include the pod."""
        return self.merged is None or _is_counted(tenant, demand, self.merged)

    def counts_part_of(self, tenant: TrackedPod, demand: Demand) -> bool:
        sources = self.merged.sources if self.merged else {}
        return any(sources.get(name) in tenant.counted_by for name, _ in demand.most)

    def lists(self, uid: str) -> bool:
        """Whether the reports name a pod that is not yet seen bound."""
        for source in self.sources:
            report = source.report
            if uid not in (report.listed or ()) and self.merged and report.kind in self.merged.sources.values():
                return False
        return True


def _is_counted(tenant: TrackedPod, demand: Demand, merged: Merged) -> bool:
    for name, _ in demand.most:
        if name in merged.sources and merged.sources[name] not in tenant.counted_by:
            return False
    return True


def was_rejected(pod: Pod) -> bool:
    """Whether its kubelet's resource managers refused it."""
    return pod.phase == "Failed" and pod.status_reason in REJECTION_REASONS


def advance(
    previous: Ledger | None, reports: tuple[Report, ...], pods: Mapping[str, Pod], ended: Sequence[Pod], now: float
) -> Ledger | None:
    """The ledger after a change to a node's reports or pods; `previous` itself if none of it matters.

    `pods` are those bound and unfinished, by uid. `ended` are the last versions of those that left since.
    """
    before = {source.report.kind: source for source in previous.sources} if previous else {}
    earlier = previous.tenants if previous else {}
    tenants = _observed(earlier, pods, ended, now, watching=bool(before)) if reports else {}
    sources = []
    for report in by_rank(reports):
        old = before.get(report.kind)
        source, fresh = _adopted(report, old, tenants, now)
        if fresh and old and _is_better_kept(old, source, tenants, pods):
            source, fresh = old if old.kept_since else replace(old, kept_since=now), False
        if not source.report.problem:
            source = _recount(source, tenants, pods, fresh, first=old is None or bool(old.report.problem))
        sources.append(source)
    same_reports = previous is not None and tuple(sources) == previous.sources
    if previous and same_reports:
        merged, basis = previous.merged, previous.basis
    else:
        merged = merge([source.report for source in sources]) if sources else None
        basis = "-".join(source.digest for source in sources)
    if merged:
        _forget_the_departed(tenants, merged)
    rejections = _rejections(previous, ended, basis, now)
    if previous and same_reports and tenants == previous.tenants and rejections == previous.rejections:
        return previous
    return Ledger(tuple(sources), merged, basis, tenants, rejections) if sources or rejections else None


def _observed(
    earlier: Mapping[str, TrackedPod], pods: Mapping[str, Pod], ended: Sequence[Pod], now: float, watching: bool
) -> dict[str, TrackedPod]:
    """`watching`: a pod that is new to the ledger has only just been bound."""
    tenants = dict(earlier)
    for pod in (*ended, *pods.values()):
        known = tenants.get(pod.uid)
        if known and known.gone and pod.uid in pods:
            known = None  # made again, with no uid to tell it from the old one
        if was_rejected(pod) and not (known and known.running):
            tenants.pop(pod.uid, None)
        elif tenant := known or _newcomer(pod, now, watching):
            tenants[pod.uid] = _progressed(tenant, pod, now)
    for uid, tenant in tenants.items():
        if uid not in pods and not tenant.gone:
            begun = tenant.departure.begun if tenant.departure else now - _STATUS_LAG_SECONDS
            arrival = Span(tenant.arrival.begun, min(tenant.arrival.done, now))
            tenants[uid] = replace(tenant, arrival=arrival, departure=Span(begun, now))
    _mark_contested(tenants, earlier, watching)
    return tenants


def _newcomer(pod: Pod, now: float, watching: bool) -> TrackedPod | None:
    demand = demand_of(pod.shape)
    if demand is None:
        return None
    prediction = prediction_of(pod)
    begun = min(prediction.placed_at, now) if prediction else now - _TICK_SECONDS if watching else 0.0
    return TrackedPod(pod.key, pod.annotations.get(_MIRROR, pod.uid), demand, prediction, Span(begun), running=False)


def _progressed(tenant: TrackedPod, pod: Pod, now: float) -> TrackedPod:
    if pod.phase == "Running" and not tenant.running:
        tenant = replace(tenant, running=True)
    if tenant.arrival.open and (tenant.running or pod.started_at is not None):
        tenant = replace(tenant, arrival=Span(tenant.arrival.begun, max(now, tenant.arrival.begun + _TICK_SECONDS)))
    if pod.terminating and tenant.departure is None:
        tenant = replace(tenant, departure=Span(now - _TICK_SECONDS))
    return tenant


def _mark_contested(tenants: dict[str, TrackedPod], earlier: Mapping[str, TrackedPod], watching: bool) -> None:
    for uid, tenant in tenants.items():
        prediction = tenant.prediction
        if prediction is None or tenant.contested or (uid in earlier and not earlier[uid].arrival.open):
            continue
        others = [other for other in tenants.values() if other is not tenant]
        if watching:
            spans = [span for other in others for span in (other.arrival, other.departure) if span]
            contested = any(span.overlaps(tenant.arrival) for span in spans)
        else:
            # Nobody saw it arrive. A pod that was placed while it was in flight says so in its own prediction.
            unsure = [other.prediction.placed_at for other in others if other.prediction and other.prediction.uncertain]
            contested = any(0 <= placed_at - prediction.placed_at < inclusion.RECENT_SECONDS for placed_at in unsure)
        if contested or prediction.uncertain:
            tenants[uid] = replace(tenant, contested=True)


def _adopted(
    report: Report, old: ReportInUse | None, tenants: Mapping[str, TrackedPod], now: float
) -> tuple[ReportInUse, bool]:
    """The source to use, and whether it says something new. A report that was overtaken on its way is ignored."""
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
    unexplained = inclusion.unexplained(known, tenants.values())
    last_departure = max(
        (each.departure.done for each in tenants.values() if each.departure and each.gone), default=-inf
    )
    return ReportInUse(report, digest_of(report.figures), now, unexplained, last_departure), True


def _is_better_kept(
    old: ReportInUse, new: ReportInUse, tenants: Mapping[str, TrackedPod], pods: Mapping[str, Pod]
) -> bool:
    """Older figures whose pods are known beat newer ones whose pods are not, while fingerprints work."""
    if not (old.fingerprint_matched and new.report.fingerprint) or new.report.problem:
        return False
    has_waited = old.kept_since is not None and new.seen_at - old.kept_since > inclusion.RECENT_SECONDS
    return not has_waited and inclusion.by_fingerprint(new, tenants, pods) is None


def _recount(
    source: ReportInUse, tenants: dict[str, TrackedPod], pods: Mapping[str, Pod], fresh: bool, first: bool
) -> ReportInUse:
    """Note on each tenant whether this source includes it."""
    report = source.report
    if source.fingerprint_matched or (not fresh and all(report.kind in each.counted_by for each in tenants.values())):
        return source
    if report.listed is not None:
        included = inclusion.by_list(source, tenants)
    elif report.fingerprint and (matched := inclusion.by_fingerprint(source, tenants, pods)) is not None:
        included, source = matched, replace(source, fingerprint_matched=True)
    else:
        included = inclusion.by_totals(source, tenants, fresh, first)
    for uid, tenant in list(tenants.items()):
        was_counted = report.kind in tenant.counted_by
        if uid in included and not was_counted:
            # Being in a report proves that the pod was admitted.
            arrival = Span(tenant.arrival.begun, min(tenant.arrival.done, max(source.seen_at, tenant.arrival.begun)))
            tenants[uid] = replace(
                tenant, arrival=arrival, counted_by=tenant.counted_by | {report.kind}, released=False
            )
        elif uid not in included and tenant.gone and (fresh or was_counted):
            del tenants[uid]
        elif uid not in included and was_counted:
            released = tenant.departure is not None
            tenants[uid] = replace(tenant, counted_by=tenant.counted_by - {report.kind}, released=released)
    return source


def _forget_the_departed(tenants: dict[str, TrackedPod], merged: Merged) -> None:
    """Drop the pods that came and went unreported before any that is still unreported began to arrive."""
    passed, horizon = [], inf
    for uid, tenant in tenants.items():
        if tenant.gone and tenant.departure and (tenant.released or not _is_counted(tenant, tenant.demand, merged)):
            passed.append((tenant.departure.done, uid))
        elif tenant.gone and not any(name in merged.sources for name, _ in tenant.demand.most):
            passed.append((-inf, uid))
        elif not _is_counted(tenant, tenant.demand, merged):
            horizon = min(horizon, tenant.arrival.begun)
    for left_at, uid in sorted(passed, reverse=True):
        if left_at <= horizon or tenants[uid].released:
            del tenants[uid]
        else:
            horizon = min(horizon, tenants[uid].arrival.begun)


def _rejections(previous: Ledger | None, ended: Sequence[Pod], basis: str, now: float) -> tuple[Rejection, ...]:
    kept = {
        each.demand: each
        for each in (previous.rejections if previous else ())
        if each.basis == basis and each.at > now - _REJECTION_MEMORY_SECONDS
    }
    for pod in ended:
        if was_rejected(pod) and (demand := demand_of(pod.shape)):
            at = now if previous else min(now, pod.started_at or pod.created_at or now)
            prediction, last = prediction_of(pod), kept.pop(demand, None)
            # Pods that were already on their way when the first was refused are the same mistake, not a repeat.
            repeated = last is not None and (prediction.placed_at if prediction else at) > last.at
            count = (last.count if last else 1) + repeated
            if at > now - _REJECTION_MEMORY_SECONDS:
                kept[demand] = Rejection(demand, pod.status_reason, max(at, last.at) if last else at, count, basis)
    return tuple(kept.values())[-_MAX_REJECTIONS:]
