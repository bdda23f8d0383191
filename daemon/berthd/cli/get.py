"""`berthd get`."""

import argparse
import sys
import time
from typing import NoReturn

from berthd.cli.client import DaemonError, Unreachable
from berthd.cli.render.lists import LISTINGS, columns
from berthd.cli.render.terminal import Json, print_document, table, warn
from berthd.cli.source import Source, add_output_option, add_source_options, asks_daemon, open_source
from berthd.model.formats.errors import BadInput, quoted, suggestion

_ALIASES = {name.removesuffix("s"): name for name in LISTINGS} | {"no": "nodes", "ev": "events", "movements": "moves"}
_NAME_KEYS = {"nodes": "name", "queues": "path"}
_WATCH_SECONDS = 1.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", metavar="|".join(LISTINGS))
    parser.add_argument("names", nargs="*", metavar="NAME", help="for nodes and queues: only these")
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("-n", "--namespace", default="", help="only this namespace; nodes and queues have none")
    scope.add_argument("-A", "--all-namespaces", action="store_true", help="every namespace, which is the default")
    parser.add_argument(
        "-l", "--selector", default="", help="for nodes, pending and events: such as a=b,c!=d,e in (f,g)"
    )
    add_output_option(parser)
    parser.add_argument("--no-headers", action="store_true", help="leave out the row of column names")
    parser.add_argument("-w", "--watch", action="store_true", help="go on, printing each item that is new or changed")
    add_source_options(parser)


def run(args: argparse.Namespace) -> int:
    what = args.what = _ALIASES.get(args.what.lower(), args.what.lower())
    if what in ("pods", "pod", "po"):
        raise BadInput("`get pending` lists the pods that wait, and `explain pod NAMESPACE/NAME` takes any pod")
    if what not in LISTINGS:
        raise BadInput(f"cannot get {quoted(what)} (valid: {', '.join(LISTINGS)}){suggestion(what, LISTINGS)}")
    if args.selector and what not in ("nodes", "pending", "events"):
        raise BadInput(f"{what} have no labels for -l to select")
    if args.names and what not in _NAME_KEYS:
        raise BadInput(f"get {what} takes no names; use -n, or `explain pod NAMESPACE/NAME`")
    if args.watch and not asks_daemon(args):
        raise BadInput("--watch follows a daemon; files and --kubeconfig are read once")
    if what == "preemptions" and not asks_daemon(args):
        raise BadInput("only a daemon keeps a list of preemptions; `get events` shows their victims")
    source = open_source(args)
    items, cursor = _read(source, args, "")
    if args.watch:
        _watch(source, args, items, cursor)
    if args.output in ("json", "yaml"):
        print_document({"items": items}, args.output)
    elif items:
        _print(items, source.now, args, [])
    else:
        print("Nothing matches." if args.namespace or args.selector else LISTINGS[what].none, file=sys.stderr)
    return 0


def _read(source: Source, args: argparse.Namespace, cursor: str) -> tuple[list[Json], str]:
    listing = LISTINGS[args.what]
    reply = source.listing(listing.route, args.namespace, args.selector, cursor)
    items = reply[listing.key]
    if args.names:
        items = _named(items, args)
    return items[::-1] if listing.route == "timeline" else items, reply.get("cursor", "")


def _named(items: list[Json], args: argparse.Namespace) -> list[Json]:
    """A watch waits for a name to appear."""
    by_name = {item[_NAME_KEYS[args.what]]: item for item in items}
    for name in args.names:
        if name not in by_name and not args.watch:
            among = " among those selected" if args.selector else ""
            raise BadInput(f"there is no {args.what[:-1]} {quoted(name)}{among}{suggestion(name, by_name)}")
    return [by_name[name] for name in args.names if name in by_name]


def _print(items: list[Json], now: float, args: argparse.Namespace, widths: list[int]) -> list[int]:
    """`widths` are those of the rows printed so far, and so is the result."""
    if args.output in ("json", "yaml"):
        for item in items:  # one document each, as `kubectl get --watch` prints them
            print("---\n" if args.output == "yaml" else "", end="")
            print_document(item, args.output)
    else:
        rows = [LISTINGS[args.what].row(item, now) for item in items]
        widths = table(*columns(rows, args.output == "wide"), titled=not (widths or args.no_headers), after=widths)
    sys.stdout.flush()
    return widths


def _watch(source: Source, args: argparse.Namespace, items: list[Json], cursor: str) -> NoReturn:
    """It outlasts a restart of the daemon."""
    known: set[str] = set()
    widths: list[int] = []
    is_lost = False
    while True:
        if changed := [item for item in items if repr(item) not in known]:
            widths = _print(changed, source.now, args, widths)
        known = set(map(repr, items))
        time.sleep(_WATCH_SECONDS)
        try:
            items, cursor = _read(source, args, cursor)
            is_lost = False
        except (Unreachable, DaemonError) as error:
            if isinstance(error, DaemonError) and error.status < 500:
                raise
            if not is_lost:
                warn(f"{error}; trying on")
            is_lost = True
