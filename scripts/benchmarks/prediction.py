"""Measures what offering at a risk gains on public traces, and what it costs the daemon.

The gains come from `berthd replay`, and the cost from the real daemon under the ingestion benchmark's load. The traces
belong to others, so without them only the cost is measured.
"""

import csv
import gzip
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from berthd.decide.batch.calibration import with_error
from berthd.model.batch.history import HISTORY_ANNOTATION, ResourceHistory, UsageHistory, write_history
from berthd.model.formats.quantity import CPU, MEMORY, parse_resource_nanos
from scripts.benchmarks.ingestion import PUSHES_PER_SECOND, Annotate, cost_of_pushes
from tests.support.commands import berthd
from tests.support.objects import SHARED

BITBRAINS = SHARED / "traces" / "usage" / "bitbrains-2013-week.csv.gz"
GOOGLE = SHARED / "traces" / "usage" / "google-2011-jobs.csv.gz"
RISK_KEYS = "cpu_overload_risk_percent = 0.1\nmemory_overload_risk_percent = 0.1\n"

Rows = list[list[str]]


def read_trace(path: Path) -> tuple[list[str], Rows]:
    with gzip.open(path, "rt") as lines:
        header, *rows = csv.reader(lines)
    return header, rows


def deal_machines(rows: Rows, seed: int) -> dict[str, int]:
    """Return a node of 32 CPUs and 128Gi for each Bitbrains machine, by first fit in a shuffled order."""
    sizes = {row[2]: row[5:7] for row in rows}
    free: list[tuple[int, int]] = []
    nodes = {}
    for name in random.Random(seed).sample(sorted(sizes), len(sizes)):
        cpu, memory = map(parse_resource_nanos, (CPU, MEMORY), sizes[name])
        free.append((parse_resource_nanos(CPU, "32"), parse_resource_nanos(MEMORY, "128Gi")))
        node = nodes[name] = next(node for node, left in enumerate(free) if left[0] >= cpu and left[1] >= memory)
        free[node] = free[node][0] - cpu, free[node][1] - memory
    return nodes


def _recordings(quick: bool) -> Iterator[tuple[str, Rows]]:
    """Yield each trace whole, and then its second half, with no history, dealt onto nodes in other ways."""
    seeds = () if quick else (1, 2, 3)
    header, rows = read_trace(BITBRAINS)
    yield "Bitbrains, the week", [header, *rows]
    middle = (int(rows[0][0]) + max(int(row[0]) for row in rows)) / 2
    for seed in seeds:
        nodes = deal_machines(rows, seed)
        dealt = ([row[0], f"n{nodes[row[2]]}", *row[2:]] for row in rows if int(row[0]) > middle)
        yield f"  second half, deal {seed}", [header, *dealt]
    header, rows = read_trace(GOOGLE)
    yield "Google, ten days", [header, *rows]
    for seed in seeds:
        jobs = sorted({row[0] for row in rows})
        new_names = dict(zip(jobs, random.Random(seed).sample(jobs, len(jobs)), strict=True))  # replay deals by name
        yield f"  days 6-10, deal {seed}", [header, *([new_names[row[0]], *row[1:]] for row in rows if int(row[1]) > 5)]


def _print_gains(folder: Path, quick: bool) -> None:
    (folder / "berthd.toml").write_text(f"[batch]\nenable = true\n{RISK_KEYS}")
    print(f"{'at a risk of 0.1%':<32}{'offered':>9}{'best threshold':>17}{'ratio':>7}{'overloaded':>12}")
    for name, rows in _recordings(quick):
        with (folder / "usage.csv").open("w") as file:
            csv.writer(file).writerows(rows)
        flags = "--config", folder / "berthd.toml", "--node-size", "32,128Gi", "--thresholds", "60", "-o", "json"
        result = berthd("replay", folder / "usage.csv", *flags).json
        for best in result["recommended"]:
            predicted, fixed_percent = result["policy"][best["resource"]], best["bestThreshold"]["offeredPercent"]
            print(
                f"{name:<25}{best['resource']:<7}{predicted['offeredPercent']:8.1f}%"
                f"{fixed_percent:10.1f}% at {best['bestThresholdPercent']}"
                f"{predicted['offeredPercent'] / fixed_percent:7.2f}{predicted['exceededPercent']:11.3f}%",
                flush=True,
            )


def warm_histories() -> Annotate:
    noise, errors = random.Random(1), ResourceHistory().errors
    for _ in range(500):
        errors = with_error(errors, noise.expovariate(50), 1.0)

    def warm_history() -> dict[str, str]:
        """Return a stored history whose next step falls due at a random time, as in a daemon that has run for long."""
        now, past = time.time(), ResourceHistory(errors=errors)
        history = UsageHistory(1, 3600, now - 86400, now - noise.uniform(0, 300), (past, past))
        return {HISTORY_ANNOTATION: write_history(history)}

    return warm_history


def _print_cost(quick: bool) -> None:
    nodes, pushes = (500, 2000) if quick else (5000, 15_000)
    plain, predicting = cost_of_pushes(nodes, pushes), cost_of_pushes(nodes, pushes, RISK_KEYS, warm_histories())
    added_core = (predicting.push_seconds - plain.push_seconds) * PUSHES_PER_SECOND
    print(
        f"{nodes:,} nodes: a push costs {plain.push_seconds * 1e6:.0f} µs, "
        f"and {predicting.push_seconds * 1e6:.0f} with prediction"
    )
    print(f"  prediction adds {added_core:.1%} of a core at {PUSHES_PER_SECOND} pushes/s")
    print(f"  and {(predicting.resident_bytes - plain.resident_bytes) / 1e6:.0f} MB, before its charts have filled")


def run(quick: bool) -> None:
    if BITBRAINS.exists() and GOOGLE.exists():
        with tempfile.TemporaryDirectory() as folder:
            _print_gains(Path(folder), quick)
    else:
        print(f"the gains are not measured: {BITBRAINS.name} or {GOOGLE.name} is not in {GOOGLE.parent}")
    _print_cost(quick)
