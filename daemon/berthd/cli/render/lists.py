"""The tables of `berthd get`, as headers and a row for each item."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from berthd.cli.render.figures import ABSENT, UNITS, age, amount, amounts, percent
from berthd.cli.render.terminal import Cell, Json, Tone, Toned
from berthd.model.formats.quantity import CPU, MEMORY

_TONES = {
    "Ready": Tone.GOOD,
    "Succeeded": Tone.GOOD,
    "Cordoned": Tone.WARNING,
    "Misplaced": Tone.WARNING,
    "NotReady": Tone.BAD,
    "Failed": Tone.BAD,
}

Row = dict[str, Cell]
"""By header. A header that starts with `+` is for `-o wide` alone."""


class TableLayout(NamedTuple):
    route: str
    key: str
    """Where the reply has the items."""
    row: Callable[[Json, float], Row]
    none: str


def status_cell(status: str) -> Cell:
    return Toned(status, _TONES.get(status, Tone.PLAIN))


def _node(node: Json, now: float) -> Row:
    row: Row = {"NAME": node["name"], "STATUS": status_cell(node["status"]), ">PODS": node["pods"]}
    for (key, resource), name in zip(UNITS.items(), ("CPU", "MEM"), strict=True):
        figures = node[key]
        row |= {
            f">{name}": amount(resource, figures["allocatable"]),
            f">{name}-REQ": percent(figures["requested"], figures["allocatable"]),
            f">{name}-USE": percent(figures["used"], figures["allocatable"]),
        }
    for (key, resource), name in zip(UNITS.items(), ("CPU", "MEM"), strict=True):
        figures = node[key]
        row[f">BATCH-{name}"] = amount(resource, figures["batchOffered"])
        row[f"+>{name}-TAKEN"] = amount(resource, figures["batchRequested"])
    is_fault = node["batch"] not in ("offered", "not-enabled")
    batch = Toned(node["batch"], Tone.WARNING if is_fault else Tone.PLAIN)
    return row | {"+>ZONES": node.get("numaZones") or ABSENT, "BATCH": batch}


def _queue(queue: Json, now: float) -> Row:
    row: Row = {"QUEUE": queue["path"]}
    for resource, name in ((CPU, "CPU"), (MEMORY, "MEM")):
        row |= {
            f">{name}": amount(resource, queue["used"].get(resource, 0)),
            f">{name}-GUAR": amount(resource, queue["guaranteed"].get(resource)),
            f">{name}-MAX": amount(resource, queue["maximum"].get(resource)),
        }
    others = [
        f"{name} {'/'.join(amount(name, queue[part].get(name)) for part in ('used', 'guaranteed', 'maximum'))}"
        for name in {**queue["guaranteed"], **queue["maximum"]}
        if name not in (CPU, MEMORY)
    ]
    is_short = queue["belowGuarantee"] and queue["pendingPods"]
    return row | {
        ">PENDING": queue["pendingPods"],
        "+WAITS FOR": amounts(queue["pending"]) or ABSENT,
        "+OTHER USE/GUAR/MAX": ", ".join(others) or ABSENT,
        "STATE": Toned("below guarantee", Tone.WARNING) if is_short else ABSENT,
    }


def _pending(pod: Json, now: float) -> Row:
    return {
        "POD": pod["pod"],
        ">AGE": age(pod["createdAt"], now),
        ">PRIORITY": pod["priority"],
        "+QUEUE": pod["queue"] or ABSENT,
        "+REQUESTS": amounts(pod["requests"]) or ABSENT,
        "WHY": pod["why"],
    }


def _preemption(record: Json, now: float) -> Row:
    return {
        ">AGE": age(record["at"], now),
        "POD": record["pod"],
        "NODE": record["node"],
        "QUEUE": record["queue"] or ABSENT,
        "VICTIMS": ", ".join(record["victims"]) + " (dry run)" * record["dryRun"],
    }


def move_row(move: Json, now: float) -> Row:
    return {
        ">AGE": age(move["startedAt"], now),
        "POD": move["pod"],
        "FROM": move["from"],
        "TO": move["to"],
        "PHASE": status_cell(move["phase"]),
        "POLICY": move["policy"],
        "+REPLACEMENT": move["replacement"] or ABSENT,
        "+LANDED ON": move["landedOn"] or ABSENT,
        "WHY": "; ".join(filter(None, (move["reason"], move["message"]))),
    }


def event_row(event: Json, now: float) -> Row:
    return {
        ">AGE": age(event["at"], now),
        "+TIME": event["at"],
        "REASON": Toned(event["reason"], Tone.WARNING if event["warning"] or event["evicts"] else Tone.PLAIN),
        "OBJECT": f"{event['kind'].lower()}/{event['subject']}",
        "MESSAGE": event["note"],
    }


LISTINGS = {
    "nodes": TableLayout("nodes", "items", _node, "No nodes found."),
    "queues": TableLayout("queues", "items", _queue, "No queues: the policy names no queues file."),
    "pending": TableLayout("pending", "items", _pending, "No pod is waiting."),
    "preemptions": TableLayout("timeline", "preemptions", _preemption, "No preemption is on record."),
    "moves": TableLayout("timeline", "moves", move_row, "No move is on record."),
    "events": TableLayout("events", "items", event_row, "No events found."),
}


def columns(rows: Sequence[Row], wide: bool, without: str = "") -> tuple[list[str], list[list[Cell]]]:
    """Return the headers and cells that `table` takes. There must be a row."""
    keys = [key for key in rows[0] if (wide or not key.startswith("+")) and key != without]
    return [key.removeprefix("+") for key in keys], [[row[key] for key in keys] for row in rows]
