"""Prints a plan, or the differences between two."""

from collections import Counter
from collections.abc import Mapping

from berthd.cli.render.figures import ABSENT, amount, counted, some
from berthd.cli.render.pod_group import show_reservation
from berthd.cli.render.terminal import Cell, Tone, Toned, heading, listed, say
from berthd.model.formats.quantity import CPU, MEMORY
from berthd.model.formats.times import format_duration
from berthd.model.replies.plans import (
    BatchEntry,
    ChangedPlan,
    ClusterPlan,
    Fate,
    PlacementEntry,
    PolicyPlan,
    WorkloadVerdict,
    ZoneEntry,
)

_ROWS = 30
_STAYS = 10
_TONES = {
    "placed": Tone.GOOD,
    "pending": Tone.BAD,
    "preempts": Tone.WARNING,
    "preempted": Tone.WARNING,
    "evicted": Tone.WARNING,
}


def _counts(plan: ClusterPlan) -> str:
    return (
        f"{len(plan.placements):,} placed, {len(plan.pending):,} pending, "
        f"{counted(len(plan.preemptions), 'preemption')}, {counted(len(plan.moves), 'move')}"
        + (f", {counted(len(plan.relief), 'eviction')} for relief" if plan.relief else "")
    )


def _placement(entry: PlacementEntry) -> tuple[str, ...]:
    devices = ", ".join(allocated.device for claim in entry.devices.values() for allocated in claim)
    return entry.pod, entry.node, cpusets(entry.cpusets) or ABSENT, devices or ABSENT


def show_plan(plan: ClusterPlan, wide: bool) -> None:
    limit = None if wide else _ROWS
    say(Toned(f"Plan: {_counts(plan)}. Nothing was changed.", Tone.STRONG))
    if plan.placements:
        heading("Placements")
        headers = ("POD", "NODE", "OWN CPUS", *(["DEVICES"] if any(entry.devices for entry in plan.placements) else []))
        listed(headers, [_placement(entry)[: len(headers)] for entry in plan.placements], limit)
    if plan.pending:
        heading("Pending")
        listed(("POD", "WHY"), [(entry.pod, entry.why) for entry in plan.pending], limit)
    if plan.preemptions:
        heading("Preemptions")
        rows = [(entry.pod, entry.node, ", ".join(entry.victims) or ABSENT) for entry in plan.preemptions]
        listed(("POD", "NODE", "VICTIMS"), rows, limit)
        spared = [(one.pod, entry.pod, one.why) for entry in plan.preemptions for one in entry.spared]
        if spared:
            print()
            listed(("SPARED", "BY", "WHY"), spared, None if wide else _STAYS)
    if plan.relief:
        heading("Relief")
        evictions = [(entry.pod, entry.node, _when(entry.after_seconds), entry.why) for entry in plan.relief]
        listed(("POD", "NODE", "EVICTED", "WHY"), evictions, limit)
    for reservation in plan.reservations:
        show_reservation(reservation, wide)
    for policy in plan.rescheduling:
        _show_rescheduling(policy, wide)
    _show_batch(plan.batch, limit)


def _when(after_seconds: float) -> str:
    return f"if it lasts {format_duration(after_seconds)}" if after_seconds else "now"


def cpusets(by_container: Mapping[str, str]) -> str:
    return "; ".join(f"{container}: {cpus}" for container, cpus in by_container.items())


def _show_rescheduling(policy: PolicyPlan, wide: bool) -> None:
    heading(f"Rescheduling: {policy.policy} ({policy.strategy})")
    say(policy.summary, 2)
    moves = [(move.pod, move.source, move.to, move.batch, move.waits_for or ABSENT) for move in policy.moves]
    gains = [(gain.node, gain.what) for gain in policy.gains]
    stays: list[tuple[str, str, str]] = []
    for stay in policy.stays:
        stays.append((stay.node, ABSENT, stay.why))
        stays += [(stay.node, pod, why) for pod, why in stay.pods.items() if wide]
    for headers, rows, limit in (
        (("POD", "FROM", "TO", ">BATCH", "WAITS FOR BUDGET"), moves, _ROWS),
        (("NODE", "GAIN"), gains, _STAYS),
        (("NODE", "POD", "WHY IT STAYS"), stays, _STAYS),
    ):
        if rows:
            print()
            listed(headers, rows, None if wide else limit)


def _show_batch(batch: dict[str, BatchEntry], limit: int | None) -> None:
    offering = {node: offer for node, offer in batch.items() if not offer.degraded}
    if not offering:
        return
    heading("Batch capacity")
    rows = [
        (node, amount(CPU, offer.cpu_milli), amount(MEMORY, offer.memory_bytes), _zones(offer))
        for node, offer in offering.items()
    ]
    listed(("NODE", ">CPU", ">MEMORY", "ZONES"), rows, limit)
    if without := [node for node in batch if node not in offering]:
        say(f"None on {some(without, limit and _STAYS)}; `berthd explain node NAME` says why.", 2)


def _zones(figures: BatchEntry) -> str:
    return "; ".join(f"{zone}: {_offer(offer)}" for zone, offer in figures.zones.items()) or ABSENT


def _offer(figures: BatchEntry | ZoneEntry) -> str:
    if isinstance(figures, BatchEntry) and figures.degraded:
        return "none"
    return f"cpu {amount(CPU, figures.cpu_milli)}, memory {amount(MEMORY, figures.memory_bytes)}"


def _fate(fate: Fate, with_detail: bool) -> Cell:
    outcome, node = fate.outcome, fate.node
    words = {"absent": ABSENT, "stays": f"on {node}" if node else "unplaced", "moved": f"moved to {node}"}
    text = words.get(outcome) or (f"{outcome} on {node}" if node else outcome)
    detail = f": {fate.detail}" if fate.detail and with_detail else ""
    return Toned(text + detail, _TONES.get(outcome, Tone.PLAIN))


def _verdict(verdict: WorkloadVerdict, wide: bool) -> Toned:
    subject, why = f"{verdict.workload} ({counted(verdict.pods, 'pod')})", verdict.why.rstrip(".")
    if verdict.outcome == "now":
        part = f", with {verdict.placed:,} of its pods" if verdict.placed < verdict.pods else ""
        return Toned(f"{subject} would run now{part}.", Tone.GOOD)
    if verdict.outcome == "afterEvictions":
        victims = some(list(verdict.victims), None if wide else _STAYS)
        return Toned(f"{subject} would run after evicting {victims}.", Tone.WARNING)
    if verdict.outcome == "later":
        return Toned(f"{subject} would wait for other pods: {why}.", Tone.WARNING)
    return Toned(f"{subject} would never run in full, not even on an empty cluster: {why}.", Tone.BAD)


def show_differences(plan: ChangedPlan, wide: bool) -> None:
    for verdict in plan.workloads:
        say(_verdict(verdict, wide))
    pods, batch, limit = plan.differences.pods, plan.differences.batch, None if wide else _ROWS
    outcomes = Counter(change.after.outcome for change in pods)
    words = {"absent": "gone", "stays": "left alone", "preempts": "preempting"}
    parts = [f"{count:,} {words.get(outcome, outcome)}" for outcome, count in sorted(outcomes.items())]
    summary = [f"{counted(len(pods), 'pod')} would fare differently ({', '.join(parts)})."] if pods else []
    if batch:
        summary.append(f"Batch capacity would differ on {counted(len(batch), 'node')}.")
    say(Toned(" ".join(summary) or "The change would make no difference.", Tone.STRONG))
    if pods:
        print()
        worst_first = sorted(pods, key=lambda change: change.after.outcome in ("placed", "stays"))
        rows = [(change.pod, _fate(change.before, wide), _fate(change.after, True)) for change in worst_first]
        listed(("POD", "BEFORE", "AFTER"), rows, limit)
    if gangs := plan.differences.gangs:
        heading("Gangs")
        changes = [
            (gang.gang, gang.before, Toned(gang.after, Tone.BAD if gang.is_broken else Tone.PLAIN)) for gang in gangs
        ]
        listed(("GANG", "BEFORE", "AFTER"), changes, limit)
    if batch:
        heading("Batch capacity")
        offers = [(change.node, _offer(change.before), _offer(change.after)) for change in batch]
        listed(("NODE", "BEFORE", "AFTER"), offers, limit)
    if plan.notes:
        print()
    for note in plan.notes:
        say(f"Note: {note}.")
