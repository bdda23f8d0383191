"""Prints text, tables and documents. Control characters are written out, so no name can drive the terminal."""

import json
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any, NamedTuple

import click
import msgspec

from berthd.model.formats.errors import printable

_GAP = " " * 3
_NARROWEST_TEXT = 24
_UNLIMITED = 1 << 20
_NOT_PLAIN_ASCII = re.compile(r"[^\x00-\x7e]")


class Tone(Enum):
    """How text stands out, as arguments of `click.style`."""

    PLAIN = dict[str, Any]()
    STRONG = {"bold": True}
    FAINT = {"dim": True}
    BAD = {"fg": "red"}
    GOOD = {"fg": "green"}
    WARNING = {"fg": "yellow"}


class Toned(NamedTuple):
    text: str
    tone: Tone


Cell = str | int | Toned


def _toned(cell: Cell) -> Toned:
    text, tone = cell if isinstance(cell, Toned) else (str(cell), Tone.PLAIN)
    return Toned(printable(text), tone)


def _painted(text: str, tone: Tone) -> str:
    if tone is Tone.PLAIN or not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return click.style(text, **tone.value)


def _width() -> int:
    """Return the terminal's width. Piped output is never wrapped, so that each row stays one line for grep."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _UNLIMITED


def _wrapped(text: str, width: int) -> list[str]:
    return [text] if len(text) <= width else textwrap.wrap(text, max(width, 1), break_on_hyphens=False) or [""]


def say(cell: Cell = "", indent: int = 0) -> None:
    text, tone = _toned(cell)
    for line in _wrapped(text, _width() - indent):
        print(" " * indent + _painted(line, tone))


def heading(text: str) -> None:
    print()
    say(Toned(text, Tone.STRONG))


def warn(text: str) -> None:
    print(f"berthd: warning: {printable(text)}", file=sys.stderr)


def fields(pairs: Iterable[tuple[str, Cell | None]], indent: int = 0) -> None:
    """Print named values as `kubectl describe` shows them. Empty ones are left out."""
    table((), [(f"{name}:", value) for name, value in pairs if value is not None and value != ""], indent)


def listed(headers: Sequence[str], rows: Sequence[Sequence[Cell]], limit: int | None) -> None:
    """Print an indented table of at most `limit` rows, and say how many are left out."""
    table(headers, rows[:limit], indent=2)
    if limit is not None and len(rows) > limit:
        say(Toned(f"and {len(rows) - limit:,} more; -o wide lists all", Tone.FAINT), 2)


def table(
    headers: Sequence[str],
    rows: Iterable[Sequence[Cell]],
    indent: int = 0,
    titled: bool = True,
    after: Sequence[int] = (),
) -> list[int]:
    """Print columns as kubectl does. A header that starts with `>` aligns right. The last column wraps to fit.

    Returns the columns' widths, which `after` takes so that later rows line up with these.
    """
    from tabulate import simple_separated_format, tabulate

    body = [[_toned(cell) for cell in row] for row in rows]
    if headers and titled:
        body.insert(0, [Toned(printable(header.removeprefix(">")), Tone.FAINT) for header in headers])
    if not body:
        return []
    widths = [max(len(cell.text) for cell in column) for column in zip(*body, strict=True)]
    widths = list(map(max, widths, after or widths))
    room = max(_width() - indent - sum(widths[:-1]) - len(_GAP) * len(widths[:-1]), _NARROWEST_TEXT)
    lines = [["-" * width for width in (*widths[:-1], min(widths[-1], room))]]  # sets the widths, and is not printed
    for *leading, last in body:
        first, *rest = (_painted(piece, last.tone) for piece in _wrapped(last.text, room))
        lines += [[*(_painted(*cell) for cell in leading), first], *([""] * len(leading) + [piece] for piece in rest)]
    alignments = ["right" if header.startswith(">") else "left" for header in headers] or None
    text = tabulate(lines, tablefmt=simple_separated_format(_GAP), colalign=alignments, disable_numparse=True)
    print(textwrap.indent(text.partition("\n")[2], " " * indent))
    return widths


def print_document(value: Any, output: str) -> None:
    """Print a value as JSON or YAML, with all that is not plain ASCII escaped."""
    encoded = msgspec.json.encode(value)
    if output == "yaml":
        import yaml

        print(
            yaml.dump(msgspec.json.decode(encoded), Dumper=yaml.CSafeDumper, sort_keys=False, width=_UNLIMITED), end=""
        )
    else:
        text = msgspec.json.format(encoded, indent=2).decode()
        print(_NOT_PLAIN_ASCII.sub(lambda match: json.dumps(match[0])[1:-1].replace("\x7f", "\\u007f"), text))


@contextmanager
def progress(doing: str) -> Iterator[None]:
    """Show a spinner and the time so far, if standard error is a terminal. It leaves nothing behind."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as spinner:
        spinner.add_task(printable(doing))
        yield


def progress_bar(doing: str, work: Iterable[int], total: int) -> None:
    """Run work that yields how much more of `total` is done, with a bar on a terminal's standard error."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(doing, total=total)
        for done in work:
            bar.advance(task, done)
