"""`berthd status` sums up a running daemon."""

import time
from typing import Any

import click

from berthd.cli.client import ClientOptions, DaemonClient, client_options, path_of
from berthd.cli.commands import output_option
from berthd.cli.render.figures import age, amount, counted, share
from berthd.cli.render.terminal import Cell, Tone, Toned, fields, heading, listed, print_document, say, table
from berthd.model.formats.quantity import CPU, MEMORY
from berthd.model.replies.nodes import Totals
from berthd.model.replies.pods import PendingList
from berthd.model.replies.status import DetailedStatus

_REASONS = 10


@click.command()
@output_option
@client_options
def status(output: str | None, **options: Any) -> None:
    """Show the daemon's role, its problems and the cluster's totals.

    \b
    Examples:
      # The daemon on this machine
      berthd status
      # Another one
      berthd status --server https://control-1:8713
    """
    client, wide = DaemonClient(ClientOptions(**options)), output == "wide"
    if output in ("json", "yaml"):
        print_document(client.get(path_of("status"), dict[str, Any]), output)  # with every actor's own key
        return
    answer = client.get(path_of("status"), DetailedStatus)
    _show_daemon(answer, client.url)
    _show_problems(answer, wide)
    if answer.ready:
        _show_totals(client.get(path_of("totals"), Totals))
        _show_pending(client.get(path_of("pending"), PendingList, {"limit": 0}), wide)


def _role(status: DetailedStatus) -> Cell:
    if not status.ready:
        return Toned("starting: it is still listing the cluster", Tone.WARNING)
    if status.dry_run:
        return Toned("dry run: it decides, and writes nothing", Tone.WARNING)
    if status.leader:
        return Toned("leader", Tone.GOOD)
    holder = status.election.holder
    return f"standby; the leader is {holder}" if holder else Toned("standby; there is no leader", Tone.WARNING)


def _show_daemon(status: DetailedStatus, url: str) -> None:
    fields(
        (
            ("Daemon", f"berthd {status.version} at {url}, up {age(status.started_at, time.time())}"),
            ("Role", _role(status)),
            ("Cluster", "embedded (simulated)" if status.cluster == "embedded" else "Kubernetes"),
            ("Policy", status.policy.path or "the defaults"),
        )
    )


def _show_problems(status: DetailedStatus, wide: bool) -> None:
    problems = [*status.problems, *status.policy.warnings]
    heading(counted(len(problems), "problem") if problems else "No problems")
    table((), [("-", Toned(problem, Tone.WARNING)) for problem in problems], indent=2)
    if wide and (degraded := status.batch.degraded_nodes):
        heading("Nodes that offer no batch capacity")
        table(("NODE", "WHY"), [(node.node, node.why) for node in degraded], indent=2)


def _show_totals(totals: Totals) -> None:
    states = ", ".join(f"{count:,} {name}" for name, count in sorted(totals.by_status.items()))
    heading(f"{counted(totals.nodes, 'node')}{states and f' ({states})'} with {counted(totals.pods, 'pod')}")
    rows = []
    for resource, figures in ((CPU, totals.cpu_milli), (MEMORY, totals.memory_bytes)):
        whole, offered = figures.allocatable, figures.batch_offered
        shares = [share(resource, part, whole) for part in (figures.requested, figures.used)]
        batch = amount(resource, offered), share(resource, figures.batch_requested, offered)
        rows.append((resource, amount(resource, whole), *shares, *batch))
    if totals.nodes:
        table(("", ">ALLOCATABLE", ">REQUESTED", ">USED", ">BATCH", ">BATCH-TAKEN"), rows, indent=2)
    if 0 < totals.measured_nodes < totals.nodes:
        say(Toned(f"Use is measured on {totals.measured_nodes:,} of the nodes.", Tone.FAINT), 2)


def _show_pending(pending: PendingList, wide: bool) -> None:
    heading(counted(pending.total, "pending pod") if pending.total else "No pod is waiting")
    if pending.total:
        rows = [(group.count, group.reason) for group in pending.reasons]
        listed((">PODS", "REASON"), rows, None if wide else _REASONS)
