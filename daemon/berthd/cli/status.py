"""`berthd status`."""

import argparse

from berthd.cli.client import Client, add_client_options, path_of
from berthd.cli.source import add_output_option
from berthd.cli.terminal import print_document


def configure(parser: argparse.ArgumentParser) -> None:
    add_output_option(parser)
    add_client_options(parser)


def run(args: argparse.Namespace) -> int:
    print_document(Client(args).get(path_of("status")), args.output)
    return 0
