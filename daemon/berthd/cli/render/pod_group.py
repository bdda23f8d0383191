"""Prints a gang as a row of a list, or with its explanation."""

from berthd.cli.render.figures import ABSENT, age, amounts, counted, some
from berthd.cli.render.terminal import Cell, Tone, Toned, fields, heading, listed, say
from berthd.model.replies.pod_groups import PodGroupExplanation, PodGroupRow, ReservationEntry

_MEMBERS, _NODES = 20, 8
_TONES = {"running": Tone.GOOD, "broken": Tone.BAD, "waiting": Tone.WARNING, "reserved": Tone.WARNING}


def _state(group: PodGroupRow) -> Cell:
    return Toned(group.state, _TONES.get(group.state, Tone.PLAIN))


def pod_group_row(group: PodGroupRow, now: float) -> dict[str, Cell]:
    return {
        "PODGROUP": group.name,
        "STATE": _state(group),
        ">MIN": group.min_member,
        ">PLACED": group.placed,
        ">PENDING": group.pending,
        ">AGE": age(group.created_at, now),
        "+KIND": group.kind,
        "+PHASE": group.phase or ABSENT,
        "+QUEUE": group.queue or ABSENT,
        "EXPECTED START": group.expected_start or ABSENT,
        "WHY": group.why or ABSENT,
    }


def show_reservation(reservation: ReservationEntry, wide: bool) -> None:
    heading("Reservation")
    nodes = some(reservation.nodes, None if wide else _NODES)
    fields(
        (
            ("For", reservation.pod),
            ("Room", f"{counted(reservation.pods, 'pod')} on {nodes}"),
            ("Expected start", reservation.expected_start or "unknown, since the pods there have no deadlines"),
            ("Lapses at", reservation.expires_at),
        ),
        indent=2,
    )


def show_pod_group(answer: PodGroupExplanation, now: float, wide: bool) -> None:
    group = answer.group
    fields(
        (
            ("PodGroup", f"{group.name} ({group.kind})"),
            ("State", _state(group)),
            ("Phase", group.phase),
            ("Members", f"{group.placed} placed, {group.pending} pending, needs {group.min_member}"),
            ("Min resources", amounts(answer.min_resources)),
            ("Queue", group.queue),
            ("Topology", answer.topology),
            ("Domain", answer.domain),
            ("Age", age(group.created_at, now) if group.created_at else None),
            ("Earliest start", answer.earliest_start and f"{answer.earliest_start}, if no other pod came first"),
        )
    )
    if group.why:
        heading("Why it waits")
        say(group.why, 2)
    if answer.domains:
        heading(f"Domains: the nearest {len(answer.domains)} of {answer.domains_tried}")
        listed(("DOMAIN", ">MEMBERS THAT FIT", "LACKS"), [(d.domain, d.fitting, d.lacks) for d in answer.domains], None)
    if answer.reservation:
        show_reservation(answer.reservation, wide)
    if answer.members:
        heading("Members")
        rows = [(m.pod, m.task or ABSENT, m.state, m.node or ABSENT, amounts(m.requests)) for m in answer.members]
        listed(("POD", "TASK", "STATE", "NODE", "REQUESTS"), rows, None if wide else _MEMBERS)
