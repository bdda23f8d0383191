"""Prints the answer of `explain pod`: the verdict first, then the evidence."""

import re
import sys

from berthd.cli.render.figures import age, amounts, counted, some, zone_amount
from berthd.cli.render.lists import columns, event_row, move_row
from berthd.cli.render.plan import cpusets
from berthd.cli.render.terminal import Tone, Toned, fields, heading, listed, say, table
from berthd.model.replies.events import Event
from berthd.model.replies.pods import PodExplanation, PreemptionReport, RefusalGroup

_NODES_PER_REASON = 3
_NAMES = 10
_SETTLED = ("bound", "binding", "placeable", "finished")
_NEXT_GROUP_OF_NODES = re.compile(r"(?<=[.;]) (?=\d+ nodes?: )")


def show_pod(pod: PodExplanation, now: float, wide: bool) -> None:
    state, gang = pod.state, pod.gang
    _show_answer(f"{pod.pod} is {state}: {pod.why}.", Tone.GOOD if state in _SETTLED else Tone.WARNING)
    if state != "gone":
        print()
        fields(
            (
                ("Node", pod.node),
                ("Requests", amounts(pod.requests) or "nothing"),
                ("Own CPUs", cpusets(pod.cpusets)),
                ("Priority", f"{pod.priority}, {pod.qos}"),
                ("Queue", pod.queue),
                (
                    "Gang",
                    f"{gang.name}: {gang.placed} placed, {gang.pending} pending, needs {gang.min_member}"
                    if gang
                    else None,
                ),
                ("Owner", pod.owner),
                ("Scheduler", pod.scheduler),
                ("Age", pod.created_at and age(pod.created_at, now)),
            )
        )
    if wide or state in ("pending", "preempting", "placeable"):
        _show_fits(pod, wide)
        for group in pod.refused:
            _show_refusals(group, wide)
    if pod.preemption:
        _show_preemption(pod.preemption, wide)
    if pod.rescheduling:
        heading("Rescheduling")
    for line in pod.rescheduling:
        say(line, 2)
    if pod.preemptions:
        heading("Preempted for it")
        table(("VICTIM", "BECAUSE"), [pair for record in pod.preemptions for pair in record.reasons.items()], indent=2)
    if pod.moves:
        heading("Moves")
        table(*columns([move_row(move, now) for move in pod.moves], wide), indent=2)
    # The answer above is the present form of every FailedScheduling.
    repeated = "FailedScheduling" if state == "pending" and not wide else None
    show_events([event for event in pod.events if event.reason != repeated], now, wide)


def _show_answer(answer: str, tone: Tone) -> None:
    """Print the verdict, with a line for each group of nodes. In a pipe it stays one line."""
    headline, *causes = _NEXT_GROUP_OF_NODES.split(answer) if sys.stdout.isatty() else [answer]
    say(Toned(headline, tone))
    table((), [("-", cause.rstrip(".;")) for cause in causes], indent=2)


def show_events(events: list[Event], now: float, wide: bool) -> None:
    if events:
        heading("Events")
        rows = [event_row(event, now) for event in (events if wide else events[-_NAMES:])]
        table(*columns(rows, wide, without="OBJECT"), indent=2)


def _show_fits(pod: PodExplanation, wide: bool) -> None:
    if not pod.fits:
        return
    without = ", not even the rest of its gang" if pod.gang and pod.state == "pending" else ""
    heading(f"Fits on {counted(len(pod.fits), 'node')}, with nothing else placed{without}")
    say(some(pod.fits, None if wide else _NAMES), 2)
    print()
    rows = [
        (
            node.node,
            f"{node.total:,.10g}",
            ", ".join(f"{name} {n:,.10g}" for name, n in node.points.items() if n)
            + (" (last resort: just emptied)" if node.last_resort else ""),
        )
        for node in pod.best
    ]
    table(("BEST", ">SCORE", "OF WHICH"), rows, indent=2)


def _show_refusals(group: RefusalGroup, wide: bool) -> None:
    heading(f"{counted(group.count, 'node')}: {group.reason}")
    rows = []
    shown = group.nodes if wide else group.nodes[:_NODES_PER_REASON]
    for node in shown:
        lines = [node.figures] if node.figures else []
        if numa := node.numa:
            lines += [f"zone {zone.id} has free: {zone_amounts(zone.free)}" for zone in numa.zones]
            lines += [f"uncertain: berthd does not model {option}" for option in numa.unmodelled_options]
        lines += [f"also {reason}" for reason in node.also]
        lines.append("evicting pods could cure this" if node.curable else "evicting pods would not cure this")
        rows += [("" if number else node.node, line) for number, line in enumerate(lines)]
    table((), rows, indent=2)
    if (more := group.count - len(shown)) > 0:
        say(Toned(f"and {more:,} more; -o wide lists all", Tone.FAINT), 2)


def zone_amounts(free: dict[str, int]) -> str:
    return ", ".join(f"{name} {zone_amount(name, value)}" for name, value in free.items())


def _show_preemption(preemption: PreemptionReport, wide: bool) -> None:
    heading("Preemption")
    if preemption.why:
        say(preemption.why, 2)
    if victims := preemption.victims:
        rows = [(victim.pod, victim.node, victim.priority, victim.queue or "-") for victim in victims]
        table(("VICTIM", "NODE", ">PRIORITY", "QUEUE"), rows, indent=2)
    if spared := [(kept.pod, kept.node, kept.why) for kept in preemption.spared]:
        print()
        listed(("SPARED", "NODE", "WHY"), spared, None if wide else _NAMES)
