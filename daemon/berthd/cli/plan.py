"""`berthd plan` shows what berthd would do, and writes nothing."""

from typing import Any

import click

from berthd.cli.commands import FILE, output_option
from berthd.cli.render.plan import show_differences, show_plan
from berthd.cli.render.terminal import print_document
from berthd.cli.source import SourceOptions, open_source, source_options
from berthd.model.formats.errors import BadInput
from berthd.model.replies.plans import ChangedPlan, ClusterPlan


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE]...", type=click.Path(readable=False))
@output_option
@click.option("--drain", multiple=True, metavar="NODE", help="What if this node were drained? Repeatable.")
@click.option("--add-node", multiple=True, metavar="NODE[=COUNT]", help="What if there were more nodes like this one?")
@click.option(
    "--add",
    multiple=True,
    type=click.Path(readable=False),
    help="What if these objects were created? A workload or a job stands for its pods. Repeatable.",
)
@click.option("--compare", type=FILE, help="What if this policy replaced that of --config?")
@source_options
def plan(
    files: tuple[str, ...],
    output: str | None,
    drain: tuple[str, ...],
    add_node: tuple[str, ...],
    add: tuple[str, ...],
    compare: str | None,
    **options: Any,
) -> None:
    """Show what one pass of every planner would do or, with a what-if option, only what the change would alter.

    FILE is the same as -f FILE. With no source, the daemon is asked.

    \b
    Examples:
      # From saved objects
      berthd plan cluster.json --config berthd.toml
      # Where a node's pods would go
      berthd plan --kubeconfig ~/.kube/config --drain worker-1
      # Whether a Deployment fits with two more nodes
      berthd plan cluster.json --add web.yaml --add-node worker-1=2
      # What another policy would change
      berthd plan cluster.json --config berthd.toml --compare new.toml
    """
    options["filename"] += files
    origin = SourceOptions(**options)
    if drain or add_node or add or compare:
        if origin.asks_daemon():
            raise BadInput("a what-if is worked out here, not by the daemon; give files of objects, or --kubeconfig")
        from berthd.cli.what_if import plan_change

        answer: ClusterPlan = plan_change(origin, drain, add_node, add, compare)
    else:
        answer = open_source(origin).plan()
    if output in ("json", "yaml"):
        print_document(answer, output)
    elif isinstance(answer, ChangedPlan):
        show_differences(answer, output == "wide")
    else:
        show_plan(answer, output == "wide")
