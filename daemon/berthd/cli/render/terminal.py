"""Text for people. All of it passes `_painted`, so no name or message can drive the terminal."""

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

import msgspec
from rich.cells import cell_len, chop_cells

from berthd.model.formats.errors import printable

Json = dict[str, Any]

_GAP = 3
_NARROWEST_TEXT, _ROOMY_TEXT = 24, 36
_UNLIMITED = 1 << 20
_NOT_PLAIN_ASCII = re.compile(r"[^\x00-\x7e]")


class Tone(Enum):
    PLAIN = ""
    STRONG = "1"
    FAINT = "2"
    BAD = "31"
    GOOD = "32"
    WARNING = "33"


class Toned(NamedTuple):
    text: str
    tone: Tone


Cell = str | int | Toned


def _toned(cell: Cell) -> Toned:
    return (
        Toned(printable(cell.text), cell.tone) if isinstance(cell, Toned) else Toned(printable(str(cell)), Tone.PLAIN)
    )


def _painted(text: str, tone: Tone) -> str:
    text = printable(text)
    has_colour = (
        tone.value and sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )
    return f"\x1b[{tone.value}m{text}\x1b[0m" if has_colour else text


def _width() -> int:
    """Piped output is never wrapped, so that each row stays one line for grep."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _UNLIMITED


def _wrapped(text: str, width: int) -> list[str]:
    if cell_len(text) <= width:
        return [text]
    lines = textwrap.wrap(text, max(width, 1), break_on_hyphens=False)
    return [piece for line in lines for piece in chop_cells(line, max(width, 2))]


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
    """Named values, as `kubectl describe` shows them. Empty ones are left out."""
    table((), [(f"{name}:", value) for name, value in pairs if value is not None and value != ""], indent)


def listed(headers: Sequence[str], rows: Sequence[Sequence[Cell]], limit: int | None) -> None:
    """A table under a heading, of at most `limit` rows."""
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
    """Columns as kubectl prints them. A header that starts with `>` aligns right, and `?` may be dropped for room.

    Where that is not enough, the last column wraps, or moves below its row. Names are never cut.
    It returns the columns' widths, to give as `after` for further rows. rich's own tables take seconds for 5,000 rows.
    """
    body = [[_toned(cell) for cell in row] for row in rows]
    if headers and titled:
        body.insert(0, [Toned(printable(header.lstrip("?>")), Tone.FAINT) for header in headers])
    if not body:
        return []
    widths = [max(cell_len(cell.text) for cell in column) for column in zip(*body, strict=True)]
    widths = list(map(max, widths, after or widths))
    marks = [header[: len(header) - len(header.lstrip("?>"))] for header in headers] or [""] * len(widths)
    shown, room = list(range(len(widths))), _width() - indent

    def needed() -> int:
        return sum(widths[column] + _GAP for column in shown[:-1]) + min(widths[shown[-1]], _ROOMY_TEXT)

    for column in range(len(widths)):
        if "?" in marks[column] and needed() > room:
            shown.remove(column)
    *leading, last = shown
    start = sum(widths[column] + _GAP for column in leading)
    below = bool(leading) and room - start < min(widths[last], _NARROWEST_TEXT)

    def padded(cell: Toned, column: int) -> str:
        padding, text = " " * (widths[column] - cell_len(cell.text)), _painted(*cell)
        return padding + text if ">" in marks[column] else text + padding

    for row in body:
        line = " " * indent + "".join(padded(row[column], column) + " " * _GAP for column in leading)
        hang = 2 if below else start
        pieces = [_painted(piece, row[last].tone) for piece in _wrapped(row[last].text, room - hang)]
        if not below:
            first = pieces.pop(0)
            line += padded(row[last], last) if ">" in marks[last] else first
        print("\n".join([line.rstrip(), *(" " * (indent + hang) + piece for piece in pieces if piece)]))
    return widths


def print_document(value: Any, output: str) -> None:
    """As JSON or YAML, with all that is not plain ASCII escaped."""
    if output == "yaml":
        import yaml

        print(yaml.dump(value, Dumper=yaml.CSafeDumper, sort_keys=False, width=_UNLIMITED), end="")
    else:
        text = msgspec.json.format(msgspec.json.encode(value), indent=2).decode()
        print(_NOT_PLAIN_ASCII.sub(lambda match: json.dumps(match[0])[1:-1].replace("\x7f", "\\u007f"), text))


@contextmanager
def progress(doing: str) -> Iterator[None]:
    """A spinner and the time so far, on a terminal's standard error only. It leaves nothing behind."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as spinner:
        spinner.add_task(printable(doing))
        yield
