"""Lays out the tables of `berthd get`: a row for each item, with the headers as its keys."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from berthd.cli.render.figures import ABSENT, age, amount, amounts, percent
from berthd.cli.render.pod_group import pod_group_row
from berthd.cli.render.terminal import Cell, Tone, Toned
from berthd.model.formats.quantity import CPU, MEMORY
from berthd.model.replies import Answer
from berthd.model.replies.events import Event, EventList, MoveRecord, Preemption, Timeline
from berthd.model.replies.nodes import NodeList, NodeRow
from berthd.model.replies.pod_groups import PodGroupList
from berthd.model.replies.pods import EmptyGroup, PendingList, PendingPod
from berthd.model.replies.queues import QueueList, QueueReport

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
_SHARES = "USE/SHARE/DEMAND"
"""A column that is shown only where some queue's share is not simply its guarantee."""
_OTHER_LIMITS = "OTHER USE/GUAR/MAX"
"""A column that is shown only where some queue limits another resource than CPU and memory, such as GPUs."""


class TableLayout(NamedTuple):
    route: str
    reply: type[Answer]
    key: str
    """The field of the reply that has the items."""
    row: Callable[[Any, float], Row]
    when_empty: str


def status_cell(status: str) -> Cell:
    return Toned(status, _TONES.get(status, Tone.PLAIN))


def _node(node: NodeRow, now: float) -> Row:
    row: Row = {"NAME": node.name, "STATUS": status_cell(node.status), ">PODS": node.pods}
    resources = (("CPU", CPU, node.cpu_milli), ("MEM", MEMORY, node.memory_bytes))
    for name, resource, figures in resources:
        row[f">{name}"] = amount(resource, figures.allocatable)
        row[f">{name}-REQ"] = percent(figures.requested, figures.allocatable)
        row[f">{name}-USE"] = percent(figures.used, figures.allocatable)
    for name, resource, figures in resources:
        row[f">BATCH-{name}"] = amount(resource, figures.batch_offered)
        row[f"+>{name}-TAKEN"] = amount(resource, figures.batch_requested)
    is_fault = node.batch not in ("offered", "not-enabled")
    batch = Toned(node.batch, Tone.WARNING if is_fault else Tone.PLAIN)
    devices = ", ".join(f"{name} {room.requested}/{room.allocatable}" for name, room in node.devices.items())
    return row | {"+>ZONES": node.numa_zones or ABSENT, "BATCH": batch, "DEVICES": devices or ABSENT}


def _queue(queue: QueueReport, now: float) -> Row:
    row: Row = {"QUEUE": queue.path}
    for resource, name in ((CPU, "CPU"), (MEMORY, "MEM")):
        row |= {
            f">{name}": amount(resource, queue.used.get(resource, 0)),
            f">{name}-GUAR": amount(resource, queue.guaranteed.get(resource)),
            f">{name}-MAX": amount(resource, queue.maximum.get(resource)),
        }
    others = [
        f"{name} {amount(name, queue.used.get(name, 0))}/"
        f"{amount(name, queue.guaranteed.get(name))}/{amount(name, queue.maximum.get(name))}"
        for name in {**queue.guaranteed, **queue.maximum}
        if name not in (CPU, MEMORY)
    ]
    shares = [
        f"{name} {'/'.join(amount(name, part.get(name, 0)) for part in (queue.used, queue.share, queue.demand))}"
        for name in queue.demand
        if name != "pods" and name in queue.share and queue.share != queue.guaranteed
    ]
    return row | {
        ">PENDING": queue.pending_pods,
        "+>WEIGHT": ABSENT if queue.weight is None else f"{queue.weight:g}",
        "+DEMAND": amounts(queue.demand) or ABSENT,
        "+WAITS FOR": amounts(queue.pending) or ABSENT,
        _OTHER_LIMITS: ", ".join(others) or ABSENT,
        "STATE": Toned(queue.state, Tone.PLAIN if queue.state == "above share" else Tone.WARNING)
        if queue.state
        else ABSENT,
        _SHARES: ", ".join(shares) or ABSENT,
    }


def _pending(pod: PendingPod, now: float) -> Row:
    return {
        "POD": pod.pod,
        ">AGE": age(pod.created_at, now),
        ">PRIORITY": pod.priority,
        "+QUEUE": pod.queue or ABSENT,
        "+REQUESTS": amounts(pod.requests) or ABSENT,
        "WHY": pod.why,
    }


def _preemption(record: Preemption, now: float) -> Row:
    return {
        ">AGE": age(record.at, now),
        "POD": record.pod,
        "NODE": record.node,
        "QUEUE": record.queue or ABSENT,
        "VICTIMS": ", ".join(record.victims) + (" (dry run)" if record.dry_run else ""),
        "+WHY": "; ".join(dict.fromkeys(record.reasons.values())),
    }


def empty_group_row(group: EmptyGroup, now: float) -> Row:
    return {"PODGROUP": group.group, ">AGE": age(group.created_at, now), "+QUEUE": group.queue, "WHY": group.why}


def move_row(move: MoveRecord, now: float) -> Row:
    return {
        ">AGE": age(move.started_at, now),
        "POD": move.pod,
        "FROM": move.source,
        "TO": move.to,
        "PHASE": status_cell(move.phase),
        "POLICY": move.policy,
        "+REPLACEMENT": move.replacement or ABSENT,
        "+LANDED ON": move.landed_on or ABSENT,
        "WHY": "; ".join(filter(None, (move.reason, move.message))),
    }


def event_row(event: Event, now: float) -> Row:
    return {
        ">AGE": age(event.at, now),
        "+TIME": event.at,
        "REASON": Toned(event.reason, Tone.WARNING if event.warning or event.evicts else Tone.PLAIN),
        "OBJECT": f"{event.kind.lower()}/{event.subject}",
        "MESSAGE": event.note,
    }


LISTINGS = {
    "nodes": TableLayout("nodes", NodeList, "items", _node, "No nodes found."),
    "queues": TableLayout("queues", QueueList, "items", _queue, "No queues: the policy names no queues file."),
    "pending": TableLayout("pending", PendingList, "items", _pending, "No pod is waiting."),
    "podgroups": TableLayout("podgroups", PodGroupList, "items", pod_group_row, "No gangs found."),
    "preemptions": TableLayout("timeline", Timeline, "preemptions", _preemption, "No preemption is on record."),
    "moves": TableLayout("timeline", Timeline, "moves", move_row, "No move is on record."),
    "events": TableLayout("events", EventList, "items", event_row, "No events found."),
}


def columns(rows: Sequence[Row], wide: bool, without: str = "") -> tuple[list[str], list[list[Cell]]]:
    """Return the headers and cells that `table` takes. There must be a row."""
    keys = [key for key in rows[0] if (wide or not key.startswith("+")) and key != without]
    keys = [key for key in keys if key not in (_SHARES, _OTHER_LIMITS) or any(row[key] != ABSENT for row in rows)]
    return [key.removeprefix("+") for key in keys], [[row[key] for key in keys] for row in rows]
