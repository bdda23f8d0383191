"""`berthd status` sums up a running daemon."""

import time
from typing import Any

import click

from berthd.cli.client import ClientOptions, DaemonClient, client_options, path_of
from berthd.cli.commands import output_option
from berthd.cli.render.figures import UNITS, age, amount, counted, share
from berthd.cli.render.terminal import Cell, Json, Tone, Toned, fields, heading, listed, print_document, say, table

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
    answer = client.get(path_of("status"))
    if output in ("json", "yaml"):
        print_document(answer, output)
        return
    _show_daemon(answer, client.url)
    _show_problems(answer, wide)
    if answer["ready"]:
        _show_totals(client.get(path_of("totals")))
        _show_pending(client.get(path_of("pending"), {"limit": 0}), wide)


def _role(status: Json) -> Cell:
    if not status["ready"]:
        return Toned("starting: it is still listing the cluster", Tone.WARNING)
    if status["dryRun"]:
        return Toned("dry run: it decides, and writes nothing", Tone.WARNING)
    if status["leader"]:
        return Toned("leader", Tone.GOOD)
    holder = status.get("election", {}).get("holder")
    return f"standby; the leader is {holder}" if holder else Toned("standby; there is no leader", Tone.WARNING)


def _show_daemon(status: Json, url: str) -> None:
    fields(
        (
            ("Daemon", f"berthd {status['version']} at {url}, up {age(status['startedAt'], time.time())}"),
            ("Role", _role(status)),
            ("Cluster", "embedded (simulated)" if status["cluster"] == "embedded" else "Kubernetes"),
            ("Policy", status["policy"]["path"] or "the defaults"),
        )
    )


def _show_problems(status: Json, wide: bool) -> None:
    problems = [*status["problems"], *status["policy"].get("warnings", ())]
    heading(counted(len(problems), "problem") if problems else "No problems")
    table((), [("-", Toned(problem, Tone.WARNING)) for problem in problems], indent=2)
    if wide and (degraded := status.get("batch", {}).get("degradedNodes")):
        heading("Nodes that offer no batch capacity")
        table(("NODE", "WHY"), [(each["node"], each["why"]) for each in degraded], indent=2)


def _show_totals(totals: Json) -> None:
    states = ", ".join(f"{count:,} {name}" for name, count in sorted(totals["byStatus"].items()))
    heading(f"{counted(totals['nodes'], 'node')}{states and f' ({states})'} with {counted(totals['pods'], 'pod')}")
    rows = []
    for key, resource in UNITS.items():
        figures = totals[key]
        whole, offered = figures["allocatable"], figures["batchOffered"]
        shares = [share(resource, figures[part], whole) for part in ("requested", "used")]
        batch = amount(resource, offered), share(resource, figures["batchRequested"], offered)
        rows.append((resource, amount(resource, whole), *shares, *batch))
    if totals["nodes"]:
        table(("", ">ALLOCATABLE", ">REQUESTED", ">USED", ">BATCH", ">BATCH-TAKEN"), rows, indent=2)
    if 0 < totals["measuredNodes"] < totals["nodes"]:
        say(Toned(f"Use is measured on {totals['measuredNodes']:,} of the nodes.", Tone.FAINT), 2)


def _show_pending(pending: Json, wide: bool) -> None:
    heading(counted(pending["total"], "pending pod") if pending["total"] else "No pod is waiting")
    if pending["total"]:
        rows = [(each["count"], each["reason"]) for each in pending["reasons"]]
        listed((">PODS", "REASON"), rows, None if wide else _REASONS)
