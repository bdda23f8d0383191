"""`explain node` as text."""

from berthd.cli.render.figures import ABSENT, UNITS, age, amount, amounts, counted, share, zone_amount
from berthd.cli.render.lists import status_cell
from berthd.cli.render.pod import show_events
from berthd.cli.render.terminal import Cell, Json, Tone, Toned, fields, heading, listed, say, table
from berthd.model.formats.quantity import BATCH_CPU, BATCH_MEMORY, CPU, MEMORY

_PODS = 20


def show_node(node: Json, now: float, wide: bool) -> None:
    summary, reported_at = node["summary"], node["usageReportedAt"]
    fields(
        (
            ("Node", Toned(node["node"], Tone.STRONG)),
            ("Status", status_cell(summary["status"])),
            ("Batch offer", _offer(node["batch"])),
            ("Usage report", f"{age(reported_at, now)} old" if reported_at else "none"),
            ("Taints", ", ".join(node["taints"])),
            ("Labels", ", ".join(f"{name}={value}" for name, value in node["labels"].items() if wide)),
        )
    )
    heading("Resources")
    used = {resource: summary[key]["used"] for key, resource in UNITS.items()}
    rows = [
        (
            name,
            amount(name, room["allocatable"]),
            share(name, room["requested"], room["allocatable"]),
            share(name, used.get(name), room["allocatable"]),
        )
        for name, room in node["resources"].items()
    ]
    table(("RESOURCE", ">ALLOCATABLE", ">REQUESTED", ">USED"), rows, indent=2)
    _show_batch(node["batch"], wide)
    if node["topology"]:
        _show_topology(node["topology"])
    if node["pods"]:
        _show_pods(node["pods"], wide)
    show_events(node["events"], now, wide)


def _offer(batch: Json) -> Cell:
    if batch["degraded"]:
        return Toned(f"none: {batch['why']}", Tone.WARNING)
    parts = []
    for key, resource in UNITS.items():
        largest = min(batch[key]["terms"], key=lambda term: term["amount"])
        cause = f" (largest deduction: {largest['name']}, {amount(resource, -largest['amount'])})"
        parts.append(f"{resource} {amount(resource, batch[key]['amount'])}{cause * (largest['amount'] < 0)}")
    return ", ".join(parts)


def _show_batch(batch: Json, wide: bool) -> None:
    padded = batch.get("padded")
    if not batch["degraded"] or padded or batch["layers"] or batch["warnings"] or batch["zones"]:
        heading("Batch capacity")
    if not batch["degraded"]:
        _show_terms(batch)
        figures = {BATCH_CPU: batch["cpuMilli"]["amount"], BATCH_MEMORY: batch["memoryBytes"]["amount"]}
        if batch["onNode"] and batch["onNode"] != figures and not padded:
            shown = " and ".join(amount(name, value) for name, value in batch["onNode"].items())
            say(f"The Node object shows {shown}; it follows a change beyond the sync threshold, or in time.", 2)
    if padded:
        say(
            f"The Node object shows {amounts(padded)}, which is what its pods hold, so that a restarting kubelet keeps "
            "them. New pods are fitted against the figure.",
            2,
        )
    if batch["layers"]:
        say(f"Settings from: {', '.join(batch['layers'])}.", 2)
    for warning in batch["warnings"]:
        say(Toned(f"Warning: {warning}.", Tone.WARNING), 2)
    for name, zone in batch["zones"].items():
        if wide:
            heading(f"Batch capacity of the zone {name}")
            _show_terms(zone)
        else:
            say(f"Zone {name}: {amounts({resource: zone[key]['amount'] for key, resource in UNITS.items()})}", 2)


def _show_terms(figures: Json) -> None:
    """Memory is also given in bytes, so that the printed terms add up exactly."""
    cpu, memory = ({term["name"]: term for term in figures[key]["terms"]} for key in UNITS)

    def row(name: str, milli: int, size: int, note: str, tone: Tone = Tone.PLAIN) -> list[Cell]:
        return [Toned(text, tone) for text in (name, amount(CPU, milli), amount(MEMORY, size), str(size), note)]

    rows = []
    for name in {**cpu, **memory}:
        terms = [each.get(name, {"amount": 0, "note": ""}) for each in (cpu, memory)]
        notes = {resource: term["note"] for resource, term in zip((CPU, MEMORY), terms, strict=True) if term["note"]}
        differing = "; ".join(f"{resource}: {note}" for resource, note in notes.items())
        note = differing if len(set(notes.values())) > 1 else next(iter(notes.values()), "")
        rows.append(row(name, terms[0]["amount"], terms[1]["amount"], note))
    rows.append(
        row("= offered to batch", figures["cpuMilli"]["amount"], figures["memoryBytes"]["amount"], "", Tone.STRONG)
    )
    table(("TERM", ">CPU", ">MEMORY", ">BYTES", "NOTE"), rows, indent=2)


def _show_topology(topology: Json) -> None:
    heading("NUMA zones")
    if topology["problem"]:
        say(Toned(f"No aligned pod goes here: {topology['problem']}.", Tone.WARNING), 2)
        return
    unmodelled = ", ".join(topology["unmodelledOptions"])
    fields(
        (
            ("Policy", f"{topology['policy']}, {topology['scope']} scope"),
            ("Options", ", ".join(topology["options"])),
            ("Uncertain", unmodelled and Toned(f"berthd does not model {unmodelled}", Tone.WARNING)),
            ("Reports", ", ".join(topology["reports"])),
            ("Not reported yet", ", ".join(topology["unreportedPods"])),
            ("Held for", ", ".join(topology["heldFor"])),
        ),
        indent=2,
    )
    zones = topology["zones"]
    room = [
        (zone["id"], name, zone_amount(name, each["free"]), zone_amount(name, each["allocatable"]))
        for zone in zones
        for name, each in zone["resources"].items()
    ]
    owners = [
        (zone["id"], each["owner"] + " (predicted)" * (not each["reported"]), each["count"], each["cpus"] or ABSENT)
        for zone in zones
        for each in zone["cpuOwners"]
    ]
    for headers, rows in ((("ZONE", "RESOURCE", ">FREE", ">OF"), room), (("ZONE", "OWNER", ">CPUS", "IDS"), owners)):
        if rows:
            print()
            table(headers, rows, indent=2)


def _show_pods(pods: list[Json], wide: bool) -> None:
    def asked(pod: Json, resource: str, batch: str) -> int:
        return int(pod["requests"].get(resource) or pod["requests"].get(batch, 0))

    heading(counted(len(pods), "pod"))
    rows = [
        (
            pod["pod"],
            pod["state"],
            "batch" if pod["batch"] else pod["qos"],
            amount(CPU, asked(pod, CPU, BATCH_CPU)),
            amount(CPU, pod["used"].get(CPU)),
            amount(MEMORY, asked(pod, MEMORY, BATCH_MEMORY)),
            amount(MEMORY, pod["used"].get(MEMORY)),
        )
        for pod in sorted(pods, key=lambda pod: -asked(pod, CPU, BATCH_CPU))
    ]
    listed(("POD", "STATE", "CLASS", ">CPU-REQ", ">CPU-USE", ">MEM-REQ", ">MEM-USE"), rows, None if wide else _PODS)
