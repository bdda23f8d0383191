"""Reads recorded use from CSV, for `berthd replay`.

There are two layouts. One records real pods on real nodes. The other holds series in percent, with no sizes and no
nodes, as public traces do; it becomes a recording once sizes are made up for it.
"""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice

from msgspec import Struct

from berthd.model.batch.usage import Nanos
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.quantity import CPU, MEMORY, NANOS, parse_resource_nanos

POD_COLUMNS = ("time", "node", "pod", "cpu", "memory")
SERIES_COLUMNS = ("job", "day", "step", "cpu_pct", "mem_pct")
STEP_SECONDS = 300
_STEPS_PER_DAY = 24 * 3600 // STEP_SECONDS
_MAX_LINES_ABOVE_HEADER = 20
_LEAST_MEMORY_NANOS = NANOS << 20
_MEMORY_UNITS = tuple("ikMGT")
_NOT_MEASURED = ("", "nan", "null", "na", "n/a", "#n/a")
_DELIMITERS = ",;\t|"
_MAX_PERCENT = 100_000
_LAST_UNIX_SECOND = 10**11
_NUMBER = re.compile(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")

Sample = dict[str, Nanos]
"""The use of each pod on one node at one time. What runs outside pods has the empty name."""


class Recording(Struct):
    nodes: dict[str, dict[float, dict[str, Nanos | None]]] = {}
    """The rows as they were read: by node, time and pod, with None for a gap. `samples.py` makes samples of them."""
    requests: dict[str, Nanos] = {}
    """By pod, where known."""
    from_series: bool = False
    """Whether nodes and pods' sizes are made up."""
    recorded: tuple[bool, bool] = (True, True)
    """Whether it has CPU, and whether it has memory. A resource that it lacks reads as 0."""

    def add(self, node: str, time: float, pod: str, use: Nanos | None) -> None:
        self.nodes.setdefault(node, {}).setdefault(time, {})[pod] = use


class Sizes(Struct, frozen=True):
    """The sizes that have to be made up for series in percent."""

    pod: Nanos
    """Each series' request, which is also its 100%."""
    pods_per_node: int


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().strip("#\"'").strip().lower())


def _is_header(line: str) -> bool:
    names = set(map(_column_name, re.split(f"[{_DELIMITERS}]", line)))
    return names.issuperset(POD_COLUMNS) or names.issuperset(SERIES_COLUMNS)


class _Table:
    """The rows of a CSV file by column name. Titles above the header, comments and empty rows are skipped.

    The delimiter is the header's. `csv.Sniffer` would guess it from the rows, where decimal commas mislead it.
    """

    def __init__(self, text: str) -> None:
        lines = io.StringIO(text, newline=None)
        headers = (found for found in enumerate(islice(lines, _MAX_LINES_ABOVE_HEADER), 1) if _is_header(found[1]))
        self.line, header = next(headers, (0, ""))
        if not header:
            raise BadInput(
                f"no header line with the columns {', '.join(POD_COLUMNS)} (or {', '.join(SERIES_COLUMNS)}); "
                f"the file starts with {quoted(text.lstrip()[:200].splitlines()[0])}"
            )
        self._delimiter = max(_DELIMITERS, key=header.count)
        self.names = [_column_name(cell) for cell in header.split(self._delimiter)]
        self._reader = csv.DictReader(lines, self.names, delimiter=self._delimiter, skipinitialspace=True, strict=True)

    def has(self, columns: Sequence[str]) -> bool:
        return all(column in self.names for column in columns)

    def rows(self, columns: Sequence[str]) -> Iterator[list[str]]:
        """Yield these columns' cells for each row. `self.line` follows along, for errors."""
        for column in columns:
            if (count := self.names.count(column)) != 1:
                raise BadInput(f"the header has the column {column} {count} times")
        header_line = self.line
        for row in self._reader:
            self.line = header_line + self._reader.reader.line_num
            surplus, cells = row.pop(None, ()), [row[column] for column in columns]
            if not "".join(filter(None, row.values())).strip() or (row[self.names[0]] or "").startswith("#"):
                continue
            if None in cells or "".join(surplus).strip():
                raise BadInput(f"{'more' if surplus else 'fewer'} cells than the header's {len(self.names)}")
            if cells[0].strip().lower() != columns[0]:  # files joined with cat repeat their header
                yield [cell.strip() for cell in cells]

    def number(self, cell: str) -> str:
        """Return the cell with a decimal point for its decimal comma. A comma that might group thousands is refused."""
        if "," not in cell:
            return cell
        if self._delimiter == "," or re.search(r"^[1-9][0-9]{0,2},[0-9]{3}(?![0-9])", cell):
            raise BadInput(f"{quoted(cell)} is ambiguous; write numbers with a decimal point and no grouping")
        return cell.replace(",", ".")


def _instant(cell: str) -> float:
    if _NUMBER.fullmatch(cell):
        if float(cell) > _LAST_UNIX_SECOND:
            raise BadInput(f"time: {quoted(cell)} is too large for Unix seconds; is it in milliseconds?")
        return float(cell)
    try:
        instant = datetime.fromisoformat(cell.upper().removesuffix("UTC").strip())
        return (instant if instant.tzinfo else instant.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        raise BadInput(f"time: {quoted(cell)} is neither Unix seconds nor like 2026-01-15T12:00:00Z") from None


def _read_pods(table: _Table, _: Sizes) -> Recording:
    recording = Recording()
    request_columns = ("cpu_request", "memory_request")
    if not table.has(request_columns) and any(column in table.names for column in request_columns):
        raise BadInput("give both cpu_request and memory_request, or neither")
    columns = POD_COLUMNS + (request_columns if table.has(request_columns) else ())

    def quantity(resource: str, cell: str) -> int:
        nanos = parse_resource_nanos(resource, table.number(cell))
        if not nanos and "0" not in cell:  # Kubernetes reads a lone dash or unit as zero; here it marks a gap
            raise BadInput(f"{resource}: {quoted(cell)} has no number; write NaN for what was not measured")
        return nanos

    def nanos(cpu: str, memory: str) -> Nanos:
        return quantity(CPU, cpu), quantity(MEMORY, memory)

    tiny_memory: tuple[int, str] | None = None  # the line and text of the first figure that may lack its unit
    has_units = has_plausible_memory = False
    for time, node, pod, cpu, memory, *request in table.rows(columns):
        if not node:
            raise BadInput("node is empty")
        sample = recording.nodes.setdefault(node, {}).setdefault(_instant(time), {})
        if pod in sample:
            raise BadInput(f"a second row for {quoted(pod) if pod else 'the system'} on {quoted(node)} at {time}")
        if cpu.lower() in _NOT_MEASURED or memory.lower() in _NOT_MEASURED:
            sample[pod] = None
            continue
        use = sample[pod] = nanos(cpu, memory)
        has_unit = memory.endswith(_MEMORY_UNITS)
        has_units |= has_unit
        has_plausible_memory |= use[1] >= _LEAST_MEMORY_NANOS
        if not has_unit and 0 < use[1] < _LEAST_MEMORY_NANOS:
            tiny_memory = tiny_memory or (table.line, memory)
        request = ["" if cell.lower() in _NOT_MEASURED else cell for cell in request]
        if any(request):
            requested, before = nanos(request[0] or "0", request[1] or "0"), recording.requests.get(pod, (0, 0))
            require_memory_unit(requested, request[1])
            recording.requests[pod] = max(requested[0], before[0]), max(requested[1], before[1])
    # An export in bytes may well catch a pod that is just starting, so a tiny figure alone proves nothing.
    if tiny_memory and (has_units or not has_plausible_memory):
        table.line, cell = tiny_memory
        cause = "other rows have a unit" if has_units else "no pod uses 1Mi"
        raise BadInput(f"memory is in bytes, and {cause}: is a unit missing from {quoted(cell)}?")
    return recording


def require_memory_unit(size: Nanos, text: str) -> Nanos:
    """Return the size of a node or a request, unless its memory is too small to be meant in bytes."""
    if 0 < size[1] < _LEAST_MEMORY_NANOS:
        raise BadInput(f"memory is in bytes, and {quoted(text)} is under 1Mi: is a unit missing?")
    return size


def _read_series(table: _Table, sizes: Sizes) -> Recording:
    """Read series in percent, and deal each day's onto nodes in the order of their names."""

    def number(column: str, cell: str, below: float) -> float:
        text = table.number(cell).removesuffix("%").strip()
        if not _NUMBER.fullmatch(text) or float(text) >= below:
            raise BadInput(f"{column}: {quoted(cell)} is not a number from 0 to under {below}")
        return float(text)

    if not sizes.pods_per_node:
        raise BadInput("a pod of --pod-size does not fit a node of --node-size")
    days: dict[float, dict[str, dict[float, Nanos]]] = {}
    job = ""
    for job, day, step, cpu, memory in table.rows(SERIES_COLUMNS):
        if not job:
            raise BadInput("job is empty")
        series = days.setdefault(number("day", day, 10**6), {}).setdefault(job, {})
        time = number("step", step, _STEPS_PER_DAY) * STEP_SECONDS
        if time in series:
            raise BadInput(f"a second row for job {quoted(job)} on day {day} at step {step}")
        series[time] = (
            math.ceil(sizes.pod[0] * number("cpu_pct", cpu, _MAX_PERCENT) / 100),
            math.ceil(sizes.pod[1] * number("mem_pct", memory, _MAX_PERCENT) / 100),
        )
    if job.lower() in ("total", "totals", "sum") and len(series) == 1:
        raise BadInput(f"the last row, {quoted(job)}, is a sum and no job; remove it")
    recording = Recording(from_series=True)
    for day_number, jobs in sorted(days.items()):
        for position, job in enumerate(sorted(jobs)):
            node = recording.nodes.setdefault(f"day-{day_number:g}-node-{position // sizes.pods_per_node}", {})
            recording.requests[job] = sizes.pod
            for time, use in jobs[job].items():
                node.setdefault(time, {})[job] = use
    return recording


def read_recording(text: str, sizes: Sizes) -> Recording:
    if not text.strip():
        raise BadInput("it is empty; did the command that should have written it fail?")
    table = _Table(text)
    read: Callable[[_Table, Sizes], Recording] = _read_pods if table.has(POD_COLUMNS) else _read_series
    try:
        return read(table, sizes)
    except csv.Error as error:
        raise BadInput(f"line {table.line + 1}: {error}") from None
    except BadInput as error:
        raise BadInput(f"line {table.line}: {error}") from None
