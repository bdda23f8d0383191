"""`berthd plan`."""

import argparse

from berthd.cli.render.plan import show_differences, show_plan
from berthd.cli.render.terminal import print_document
from berthd.cli.source import add_output_option, add_source_options, asks_daemon, open_source
from berthd.model.formats.errors import BadInput


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", metavar="FILE", help="the same as -f; with no source, the daemon is asked")
    add_output_option(parser)
    group = parser.add_argument_group("what if (shows only the differences; all but --compare are repeatable)")
    for flag, metavar, purpose in (
        ("--drain", "NODE", "this node were drained"),
        ("--add-node", "NODE[=COUNT]", "there were more nodes like this one"),
        ("--add", "FILE", "these objects were created; a Deployment, StatefulSet or Job stands for its pods"),
    ):
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=purpose)
    group.add_argument("--compare", metavar="FILE", help="this policy replaced that of --config")
    add_source_options(parser)


def run(args: argparse.Namespace) -> int:
    args.filename = [*args.filename, *args.files]
    if args.drain or args.add_node or args.add or args.compare:
        if asks_daemon(args):
            raise BadInput("a what-if is worked out here, not by the daemon; give files of objects, or --kubeconfig")
        from berthd.cli.what_if import plan_change

        plan, show = plan_change(args), show_differences
    else:
        plan, show = open_source(args).plan(), show_plan
    if args.output in ("json", "yaml"):
        print_document(plan, args.output)
    else:
        show(plan, args.output == "wide")
    return 0
