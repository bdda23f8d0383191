"""`berthd reschedule` has the daemon run one rescheduling policy now."""

import time
from collections.abc import Sequence
from typing import Any

import click

from berthd.cli.client import ClientOptions, DaemonClient, client_options, path_of
from berthd.cli.commands import output_option
from berthd.cli.render.terminal import Cell, heading, print_document, progress, say, table
from berthd.model.formats.errors import BadInput
from berthd.model.replies.plans import Accepted, Moves, PolicyPlan, Run, StayEntry

_FIRST_POLL_SECONDS = 0.05
_LONGEST_POLL_SECONDS = 2.0
_LOST_AFTER_SECONDS = 10.0
_ROWS = 20


@click.command()
@click.argument("name")
@click.option("--wait", is_flag=True, help="Wait until the last move has ended, and exit 1 if the plan stops.")
@output_option
@client_options
def reschedule(name: str, wait: bool, output: str | None, **options: Any) -> int:
    """Run one of the daemon's [[rescheduling.policies]] now.

    \b
    Examples:
      # The policy named pack
      berthd reschedule pack
    """
    client = DaemonClient(ClientOptions(**options))
    accepted = client.post(path_of("reschedule", name), Accepted)
    with progress(f"running {name}" if wait else f"planning {name}"):
        result = _await_run(client, name, accepted.after_run, wait)
    if output in ("json", "yaml"):
        print_document(result, output)
    else:
        _show(result, None if output == "wide" else _ROWS)
    return 1 if result.state == "stopped" else 0


def _await_run(client: DaemonClient, name: str, after_run: int, until_finished: bool) -> Run:
    pause_seconds, seen_at = _FIRST_POLL_SECONDS, time.monotonic()
    while time.monotonic() < seen_at + _LOST_AFTER_SECONDS:
        time.sleep(pause_seconds)
        pause_seconds = min(pause_seconds * 1.5, _LONGEST_POLL_SECONDS)
        state = client.get(path_of("moves"), Moves)
        ours = next((run for run in state.runs if run.policy == name and run.number > after_run), None)
        if ours and (ours.finished_at or (ours.plan and not until_finished)):
            return ours
        if ours or name in state.queued:
            seen_at = time.monotonic()
    raise BadInput(f"{client.url} no longer has the request: it restarted, lost the Lease, or dropped the policy")


def _show(result: Run, most_rows: int | None) -> None:
    plan = result.plan or PolicyPlan(result.policy, "", "no plan", [], [], [])
    say(f"{result.policy}: {plan.summary}")
    if moves := plan.moves:
        say()
        notes = {move.pod: f"waits for budget {move.waits_for}" for move in moves if move.waits_for}
        notes = {} if result.finished_at and result.state != "dry run" else notes
        notes |= {pod: f"not moved: {why}" for pod, why in result.dropped.items()}
        rows = [(move.batch, move.pod, move.source, move.to, notes.get(move.pod, "")) for move in moves]
        _listed(("BATCH", "POD", "FROM", "TO", "NOTE"), sorted(rows), most_rows)
    if stays := plan.stays:
        heading("Why the other pods stay")
        why = [(stay.node, "; ".join(_reasons(stay))) for stay in sorted(stays, key=lambda stay: not stay.pods)]
        _listed(("NODE", "WHY"), why, most_rows)
    if moves or result.message:
        counts = ", ".join(f"{n} {phase.lower()}" for phase, n in result.results.items())
        say()
        if result.state == "moving":
            say("Under way; follow it with `berthd get moves`.")
        else:
            say(": ".join(filter(None, (result.state.capitalize(), result.message, counts))) + ".")


def _reasons(stay: StayEntry) -> list[str]:
    return [f"{pod}: {why}" for pod, why in stay.pods.items()] or [stay.why]


def _listed(headers: tuple[str, ...], rows: Sequence[Sequence[Cell]], most: int | None) -> None:
    table(headers, rows[:most])
    if most and len(rows) > most:
        say(f"and {len(rows) - most} more; -o wide shows them all")
