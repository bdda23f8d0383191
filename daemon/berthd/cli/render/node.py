"""Prints the answer of `explain node`."""

from berthd.cli.render.figures import ABSENT, age, amount, amounts, counted, share, zone_amount
from berthd.cli.render.forecast import show_forecast
from berthd.cli.render.lists import status_cell
from berthd.cli.render.pod import show_events
from berthd.cli.render.terminal import Cell, Tone, Toned, fields, heading, listed, say, table
from berthd.model.formats.quantity import BATCH_CPU, BATCH_MEMORY, CPU, MEMORY, MID_CPU, MID_MEMORY
from berthd.model.replies.nodes import (
    BatchFigure,
    DeviceOnNode,
    NodeBatch,
    NodeExplanation,
    PodOnNode,
    Term,
    TopologyDescription,
)

_PODS = 20
_DEVICES = 32


def show_node(node: NodeExplanation, now: float, wide: bool) -> None:
    summary, reported_at = node.summary, node.usage_reported_at
    fields(
        (
            ("Node", Toned(node.node, Tone.STRONG)),
            ("Status", status_cell(summary.status)),
            ("Batch offer", _offer(node.batch)),
            ("Usage report", f"{age(reported_at, now)} old" if reported_at else "none"),
            ("Taints", ", ".join(node.taints)),
            ("Labels", ", ".join(f"{name}={value}" for name, value in node.labels.items() if wide)),
        )
    )
    heading("Resources")
    used = {CPU: summary.cpu_milli.used, MEMORY: summary.memory_bytes.used}
    rows = [
        (
            name,
            amount(name, room.allocatable),
            share(name, room.requested, room.allocatable),
            share(name, used.get(name), room.allocatable),
        )
        for name, room in node.resources.items()
    ]
    table(("RESOURCE", ">ALLOCATABLE", ">REQUESTED", ">USED"), rows, indent=2)
    _show_batch(node.batch, wide)
    for forecast in node.batch.forecasts:
        show_forecast(forecast)
    if node.topology:
        _show_topology(node.topology)
    if node.devices:
        heading("Devices")
        listed(("DEVICE", "DRIVER", "HELD BY"), list(map(_device, node.devices)), None if wide else _DEVICES)
    if node.pods:
        _show_pods(node.pods, wide)
    show_events(node.events, now, wide)


def _device(device: DeviceOnNode) -> tuple[str, str, str]:
    holders = []
    for holder in device.holders:
        share = ", ".join(f"{name} {quantity}" for name, quantity in holder.consumed.items())
        holders.append((", ".join(holder.pods) or f"claim {holder.claim}") + (f" ({share})" if share else ""))
    return device.device, device.driver, "; ".join(filter(None, (*holders, device.problem))) or ABSENT


def _offer(batch: NodeBatch) -> Cell:
    if batch.cpu_milli is None or batch.memory_bytes is None:
        return Toned(f"none: {batch.why}", Tone.WARNING)
    parts = []
    for resource, figure in ((CPU, batch.cpu_milli), (MEMORY, batch.memory_bytes)):
        largest = min(figure.terms, key=lambda term: term.amount)
        cause = f" (largest deduction: {largest.name}, {amount(resource, -largest.amount)})"
        parts.append(f"{resource} {amount(resource, figure.amount)}{cause if largest.amount < 0 else ''}")
    return ", ".join(parts)


def _show_batch(batch: NodeBatch, wide: bool) -> None:
    padded = batch.padded
    if not batch.degraded or padded or batch.layers or batch.warnings or batch.zones:
        heading("Batch capacity")
    if batch.cpu_milli and batch.memory_bytes:
        _show_terms(batch.cpu_milli, batch.memory_bytes)
        figures = {BATCH_CPU: batch.cpu_milli.amount, BATCH_MEMORY: batch.memory_bytes.amount}
        if batch.on_node and batch.on_node != figures and not padded:
            shown = " and ".join(amount(name, value) for name, value in batch.on_node.items())
            say(f"The Node object shows {shown}; it follows a change beyond the sync threshold, or in time.", 2)
    if padded:
        say(
            f"The Node object shows {amounts(padded)}, which is what its pods hold, so that a restarting kubelet keeps "
            "them. New pods are fitted against the figure.",
            2,
        )
    if batch.layers:
        say(f"Settings from: {', '.join(batch.layers)}.", 2)
    for warning in batch.warnings:
        say(Toned(f"Warning: {warning}.", Tone.WARNING), 2)
    if batch.mid:
        heading("Mid capacity")
        _show_terms(batch.mid.cpu_milli, batch.mid.memory_bytes, "Mid")
    for name, zone in batch.zones.items():
        if wide:
            heading(f"Batch capacity of the zone {name}")
            _show_terms(zone.cpu_milli, zone.memory_bytes)
        else:
            say(f"Zone {name}: {amounts({CPU: zone.cpu_milli.amount, MEMORY: zone.memory_bytes.amount})}", 2)


def _show_terms(cpu_figure: BatchFigure, memory_figure: BatchFigure, tier: str = "batch") -> None:
    """Print the terms of the batch figures. Memory is also given in bytes, so that they add up exactly."""
    cpu, memory = ({term.name: term for term in figure.terms} for figure in (cpu_figure, memory_figure))

    def row(name: str, milli: int, size: int, note: str, tone: Tone = Tone.PLAIN) -> list[Cell]:
        return [Toned(text, tone) for text in (name, amount(CPU, milli), amount(MEMORY, size), str(size), note)]

    rows = []
    for name in {**cpu, **memory}:
        terms = cpu.get(name, Term(name, 0)), memory.get(name, Term(name, 0))
        notes = {resource: term.note for resource, term in zip((CPU, MEMORY), terms, strict=True) if term.note}
        differing = "; ".join(f"{resource}: {note}" for resource, note in notes.items())
        note = differing if len(set(notes.values())) > 1 else next(iter(notes.values()), "")
        rows.append(row(name, terms[0].amount, terms[1].amount, note))
    rows.append(row(f"= offered to {tier}", cpu_figure.amount, memory_figure.amount, "", Tone.STRONG))
    table(("TERM", ">CPU", ">MEMORY", ">BYTES", "NOTE"), rows, indent=2)


def _show_topology(topology: TopologyDescription) -> None:
    heading("NUMA zones")
    if topology.problem:
        say(Toned(f"No aligned pod goes here: {topology.problem}.", Tone.WARNING), 2)
        return
    unmodelled = ", ".join(topology.unmodelled_options)
    fields(
        (
            ("Policy", f"{topology.policy}, {topology.scope} scope"),
            ("Options", ", ".join(topology.options)),
            ("Uncertain", unmodelled and Toned(f"berthd does not model {unmodelled}", Tone.WARNING)),
            ("Reports", ", ".join(topology.reports)),
            ("Not reported yet", ", ".join(topology.unreported_pods)),
            ("Held for", ", ".join(topology.held_for)),
        ),
        indent=2,
    )
    zones = topology.zones
    room = [
        (zone.id, name, zone_amount(name, held.free), zone_amount(name, held.allocatable))
        for zone in zones
        for name, held in zone.resources.items()
    ]
    owners = [
        (zone.id, cpus.owner if cpus.reported else f"{cpus.owner} (predicted)", cpus.count, cpus.cpus or ABSENT)
        for zone in zones
        for cpus in zone.cpu_owners
    ]
    for headers, rows in ((("ZONE", "RESOURCE", ">FREE", ">OF"), room), (("ZONE", "OWNER", ">CPUS", "IDS"), owners)):
        if rows:
            print()
            table(headers, rows, indent=2)


def _show_pods(pods: list[PodOnNode], wide: bool) -> None:
    def requested(pod: PodOnNode, *resources: str) -> int:
        return next(filter(None, map(pod.requests.get, resources)), 0)

    heading(counted(len(pods), "pod"))
    rows = [
        (
            pod.pod,
            pod.state,
            "batch" if pod.batch else pod.qos,
            amount(CPU, requested(pod, CPU, BATCH_CPU, MID_CPU)),
            amount(CPU, pod.used.get(CPU)),
            amount(MEMORY, requested(pod, MEMORY, BATCH_MEMORY, MID_MEMORY)),
            amount(MEMORY, pod.used.get(MEMORY)),
        )
        for pod in sorted(pods, key=lambda pod: -requested(pod, CPU, BATCH_CPU, MID_CPU))
    ]
    listed(("POD", "STATE", "CLASS", ">CPU-REQ", ">CPU-USE", ">MEM-REQ", ">MEM-USE"), rows, None if wide else _PODS)
