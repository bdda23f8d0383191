"""The `berthd` command. Only the chosen command's module is imported, so that each starts quickly."""

import argparse
import sys
from importlib import import_module

from berthd import __version__
from berthd.model.errors import BadInput, printable

COMMANDS = {
    "serve": "run the daemon",
    "plan": "show what one pass of every planner would do",
    "check-config": "validate a policy file",
    "agent": "run the node agent",
    "replay": "try a batch policy on recorded usage",
    "cleanup": "remove what berthd wrote to a cluster",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="berthd")
    parser.add_argument("--version", action="version", version=f"berthd {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if sys.argv[1:2] == [name]:
            module = import_module(f"berthd.cli.{name.replace('-', '_')}")
            module.configure(command)
    args = parser.parse_args()
    try:
        return int(module.run(args))
    except BadInput as error:
        print(f"berthd: {printable(str(error))}", file=sys.stderr)
        return 2
