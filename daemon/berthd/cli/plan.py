"""`berthd plan`."""

import argparse

from berthd.cli.source import add_output_option, add_source_options, open_source
from berthd.cli.terminal import print_document


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", metavar="FILE", help="the same as -f; with no source, the daemon is asked")
    add_output_option(parser)
    add_source_options(parser)


def run(args: argparse.Namespace) -> int:
    args.filename = [*args.filename, *args.files]
    print_document(open_source(args).plan(), args.output)
    return 0
