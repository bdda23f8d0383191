"""`berthd get` lists objects as kubectl does."""

import sys
import time
from dataclasses import dataclass
from typing import Any, NoReturn

import click

from berthd.cli.client import DaemonError, Unreachable
from berthd.cli.commands import completing, output_option, refuse_together
from berthd.cli.render.lists import LISTINGS, columns, empty_group_row
from berthd.cli.render.terminal import print_document, table, warn
from berthd.cli.source import Source, SourceOptions, open_source, source_options
from berthd.model.formats.errors import BadInput, quoted, suggestion
from berthd.model.replies.pods import PendingList

_ALIASES = {name.removesuffix("s"): name for name in LISTINGS} | {"no": "nodes", "ev": "events", "movements": "moves"}
_ALIASES |= dict.fromkeys(("pg", "gang", "gangs"), "podgroups")
_NAME_KEYS = {"nodes": "name", "queues": "path"}
_WATCH_SECONDS = 1.0


@dataclass(frozen=True)
class _Listed:
    """What the user asked `get` to list, and how."""

    what: str
    names: tuple[str, ...]
    namespace: str
    selector: str
    output: str | None
    no_headers: bool
    watch: bool


@click.command()
@click.argument("what", metavar="|".join(LISTINGS), shell_complete=completing(*LISTINGS))
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option(
    "-n",
    "--namespace",
    default="",
    show_default=False,
    metavar="NAME",
    help="Only this namespace. Nodes and queues have none.",
)
@click.option("-A", "--all-namespaces", is_flag=True, help="Every namespace, which is the default.")
@click.option(
    "-l",
    "--selector",
    default="",
    show_default=False,
    help="For nodes, pending and events: such as a=b,c!=d,e in (f,g).",
)
@output_option
@click.option("--no-headers", is_flag=True, help="Leave out the row of column names.")
@click.option("-w", "--watch", is_flag=True, help="Go on, printing each item that is new or changed.")
@source_options
def get(what: str, all_namespaces: bool, **options: Any) -> None:
    """List nodes, queues, pending pods, podgroups, preemptions, moves or events.

    Nodes and queues can be chosen by NAME.

    \b
    Examples:
      # What waits in one namespace, and why
      berthd get pending -n shop
      # One pool's requested, used and batch capacity
      berthd get nodes -l pool=general -o wide
      # Follow events
      berthd get events --watch
    """
    options["what"] = what = _ALIASES.get(what.lower(), what.lower())
    listed = _Listed(**{key: options.pop(key) for key in _Listed.__dataclass_fields__})
    origin = SourceOptions(**options)
    refuse_together(namespace=listed.namespace, all_namespaces=all_namespaces)
    if what in ("pods", "pod", "po"):
        raise BadInput("`get pending` lists the pods that wait, and `explain pod NAMESPACE/NAME` takes any pod")
    if what not in LISTINGS:
        raise BadInput(f"cannot get {quoted(what)} (valid: {', '.join(LISTINGS)}){suggestion(what, LISTINGS)}")
    if listed.selector and what not in ("nodes", "pending", "events"):
        raise BadInput(f"{what} have no labels for -l to select")
    if listed.names and what not in _NAME_KEYS:
        raise BadInput(f"get {what} takes no names; use -n, or `explain pod NAMESPACE/NAME`")
    if listed.watch and not origin.asks_daemon():
        raise BadInput("--watch follows a daemon; files and --kubeconfig are read once")
    if what == "preemptions" and not origin.asks_daemon():
        raise BadInput("only a daemon keeps a list of preemptions; `get events` shows their victims")
    source = open_source(origin)
    reply = source.listing(LISTINGS[what], listed.namespace, listed.selector, "")
    items, cursor = _items_of(reply, listed)
    if listed.watch:
        _watch(source, listed, items, cursor)
    if listed.output in ("json", "yaml"):
        print_document({"items": items}, listed.output)
    elif items:
        _print(items, source.now, listed, [])
    else:
        print("Nothing matches." if listed.namespace or listed.selector else LISTINGS[what].when_empty, file=sys.stderr)
    if (
        isinstance(reply, PendingList)
        and reply.groups
        and listed.output not in ("json", "yaml")
        and not listed.no_headers
    ):
        print()
        table(*columns([empty_group_row(group, source.now) for group in reply.groups], listed.output == "wide"))


def _items_of(reply: Any, listed: _Listed) -> tuple[list[Any], str]:
    listing = LISTINGS[listed.what]
    items = getattr(reply, listing.key)
    if listed.names:
        items = _named(items, listed)
    return items[::-1] if listing.route == "timeline" else items, getattr(reply, "cursor", "")


def _named(items: list[Any], listed: _Listed) -> list[Any]:
    """Return the items with the given names. An unknown name is an error, unless a watch may yet see it."""
    by_name = {getattr(item, _NAME_KEYS[listed.what]): item for item in items}
    for name in listed.names:
        if name not in by_name and not listed.watch:
            among = " among those selected" if listed.selector else ""
            raise BadInput(f"there is no {listed.what[:-1]} {quoted(name)}{among}{suggestion(name, by_name)}")
    return [by_name[name] for name in listed.names if name in by_name]


def _print(items: list[Any], now: float, listed: _Listed, widths: list[int]) -> list[int]:
    """Print the items in line with earlier rows of these column widths, and return the new widths."""
    if listed.output in ("json", "yaml"):
        for item in items:  # one document each, as `kubectl get --watch` prints them
            print("---\n" if listed.output == "yaml" else "", end="")
            print_document(item, listed.output)
    else:
        rows = [LISTINGS[listed.what].row(item, now) for item in items]
        widths = table(*columns(rows, listed.output == "wide"), titled=not (widths or listed.no_headers), after=widths)
    sys.stdout.flush()
    return widths


def _watch(source: Source, listed: _Listed, items: list[Any], cursor: str) -> NoReturn:
    """Print each item that is new or changed, until interrupted. It outlasts a restart of the daemon."""
    known: set[str] = set()
    widths: list[int] = []
    is_lost = False
    while True:
        if changed := [item for item in items if repr(item) not in known]:
            widths = _print(changed, source.now, listed, widths)
        known = set(map(repr, items))
        time.sleep(_WATCH_SECONDS)
        try:
            items, cursor = _items_of(
                source.listing(LISTINGS[listed.what], listed.namespace, listed.selector, cursor), listed
            )
            is_lost = False
        except (Unreachable, DaemonError) as error:
            if isinstance(error, DaemonError) and error.status < 500:
                raise
            if not is_lost:
                warn(f"{error}; trying on")
            is_lost = True
