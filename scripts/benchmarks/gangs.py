"""Gangs: how many are placed, what a large one costs, what backfill gains, and the same gangs beside Volcano.

    python -m scripts.benchmarks.gangs [--quick] [search|scale|stream|volcano]...

All clusters and jobs are generated. The row for Volcano needs VC_SCHEDULER and a control plane.
"""

import gc
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from berthd.decide.placement.cycle import Placed, schedule
from berthd.decide.queues.order import urgency
from scripts.benchmarks.control_plane import alternate, observe, print_table, spread
from tests.support.control_plane import ControlPlane, why_unavailable
from tests.support.daemon import Berthd
from tests.support.extenders import VC_SCHEDULER, start_volcano
from tests.support.gangs import GPU, REQUIRED, annotated, members, planted, small, split_exactly
from tests.support.job_stream import Simulation, jobs
from tests.support.objects import node
from tests.support.planning import plan_of, session_of
from tests.support.queues import member, pod_group, why_pending
from tests.support.waiting import eventually

_VOLCANO_CONFIG = {
    "actions": "enqueue, allocate, backfill",
    "tiers": [
        {"plugins": [{"name": name} for name in ("priority", "gang", "conformance")]},
        {
            "plugins": [
                {"name": name} for name in ("overcommit", "drf", "predicates", "proportion", "nodeorder", "binpack")
            ]
        },
    ],
}
_QUIET_SECONDS = 15


def search(quick: bool) -> None:
    rows, seeds = (
        [["nodes in a rack", "racks", "selectors", "preemption", "members", "placed", "CPU ms each"]],
        5 if quick else 25,
    )
    for nodes, racks, selectors in ((2, 1, False), (8, 1, True), (8, 8, True), (40, 4, True), (150, 1, True)):
        for preemption in (False, True):
            puzzles = [planted(seed, nodes, racks, selectors, preemption) for seed in range(seeds)]
            started_at = time.process_time()
            solved = sum(puzzle.is_solved_by(plan_of(puzzle.objects())) for puzzle in puzzles)
            milliseconds = (time.process_time() - started_at) * 1000 / seeds
            size = statistics.median(puzzle.minimum for puzzle in puzzles)
            rows.append(
                [*map(str, (nodes, racks, selectors, preemption, size)), f"{solved} of {seeds}", f"{milliseconds:.0f}"]
            )
    print_table("Gangs that need every usable GPU of one rack; the time includes reading the objects", rows)
    verdicts: Counter[str] = Counter()
    for seed in range(100 if quick else 1500):
        puzzle = small(seed)
        plan = plan_of(puzzle.objects())
        is_placed, is_possible = puzzle.is_solved_by(plan), puzzle.has_solution()
        gave_up = any("gave up" in why for why in why_pending(plan).values())
        verdicts[
            "differs" if is_placed != is_possible else "gave up" if gave_up else "placed" if is_placed else "refused"
        ] += 1
    counts = [[name, str(verdicts[name])] for name in ("placed", "refused", "gave up", "differs")]
    print_table("Small gangs, against an integer program", counts)


def _planning_seconds(node_count: int, member_count: int) -> float:
    """Return the CPU time of one scheduling pass on a fresh session, with no view built yet."""
    nodes = [node(f"n{n}", 128, "1Ti", {"rack": f"r{n % 4}"}, {GPU: 8}) for n in range(node_count)]
    pods = annotated(members("g", member_count, resources={GPU: 1}), {REQUIRED: "rack"})
    session = session_of([*nodes, pod_group("g", member_count), *pods])
    waiting = sorted(session.snapshot.unplaced.values(), key=urgency)
    gc.collect()
    gc.freeze()  # the objects above stand for the API server's, and are not berthd's to collect
    started_at = time.process_time()
    (decision,) = schedule(session, waiting)
    seconds = time.process_time() - started_at
    gc.unfreeze()
    assert isinstance(decision, Placed) and len(decision.pods) == member_count
    return seconds


def scale(quick: bool) -> None:
    node_count, sizes = (500, (100, 1000)) if quick else (5000, (1000, 10_000))
    seconds = alternate(
        {f"{size:,}": partial(_planning_seconds, node_count, size) for size in sizes}, 1 if quick else 3
    )
    first = statistics.median(next(iter(seconds.values())))
    rows = [[name, spread(runs, 3), f"{statistics.median(runs) / first:.1f}"] for name, runs in seconds.items()]
    print_table(f"Equal members in one of 4 racks, {node_count:,} nodes", [["members", "CPU s", "relative"], *rows])


def stream(quick: bool) -> None:
    nodes, count, seeds = (8, 150, 1) if quick else (16, 600, 3)
    ways: dict[str, dict[str, Any]] = {
        "first in, first out": {"in_order": True},
        "no reservation": {"policy": "[queues]\nstarvation_hold = 0"},
        "reservation and backfill": {},
    }
    rows, baseline = [["", "utilization", "relative", "longest gang wait, h", "reservations", "late"]], 0.0
    for name, options in ways.items():
        runs = [Simulation(jobs(seed, count, nodes), nodes, **options).run() for seed in range(seeds)]
        done = [job for run in runs for job in run.jobs.values()]
        used = statistics.mean(run.utilization() for run in runs)
        baseline = baseline or used
        longest = max(job.started_at - job.arrives_at for job in done if job.pods > 1) / 3600
        promised = [job for job in done if job.promised_at]
        late = sum(job.started_at > job.promised_at for job in promised)
        rows.append([name, f"{used:.1%}", f"{used / baseline:.2f}", f"{longest:.1f}", str(len(promised)), str(late)])
    print_table(f"{seeds} streams of {count} jobs on {nodes} nodes of 8 GPUs, on a simulated clock", rows)


def _nodes_and_gangs(count: int, open_nodes: int, scheduler: str) -> list[dict[str, Any]]:
    """Each gang fills four 8-GPU nodes exactly. Half have equal members, and half have mixed sizes.

    With no `open_nodes` each selects a pool of four nodes. Otherwise all share that many.
    """
    rng = random.Random(0)
    objects = [node(f"n{n}", 64, "512Gi", {"pool": f"g{n // 4}"}, {GPU: "8"}) for n in range(open_nodes or 4 * count)]
    for number in range(count):
        name = f"g{number}"
        sizes = [gpus for _ in range(4) for gpus in split_exactly(rng, 8, (2, 3, 3, 4, 5) if number % 2 else (2,))]
        rng.shuffle(sizes)
        objects.append(pod_group(name, len(sizes), queue="default"))
        spec = {"schedulerName": scheduler, "nodeSelector": {} if open_nodes else {"pool": name}}
        objects += [member(f"{name}-{n}", name, resources={GPU: str(gpus)}, **spec) for n, gpus in enumerate(sizes)]
    for made in objects:
        made["metadata"].pop("uid", None)
    return objects


def _through_api_server(cluster: ControlPlane, scheduler: str, count: int, open_nodes: int) -> tuple[float, ...]:
    """Return the gangs bound whole, the pods bound, their rate from the first bind on, and the CPU ms for each."""
    cluster.wipe()
    objects = _nodes_and_gangs(count, open_nodes, scheduler)
    cluster.create_all(objects)
    sizes = {made["metadata"]["name"]: made["spec"]["minMember"] for made in objects if made["kind"] == "PodGroup"}
    with observe(cluster) as binds:
        process = Berthd(cluster, wait=False) if scheduler == "berthd" else start_volcano(cluster, _VOLCANO_CONFIG)
        eventually(lambda: binds.at, "the first bind", timeout=300)
        seen, cpu_seconds = 0, 0.0
        while seen < sum(sizes.values()) and time.perf_counter() - max(binds.at.values()) < _QUIET_SECONDS:
            if len(binds.at) > seen:
                seen, cpu_seconds = len(binds.at), process.cpu_seconds()
            time.sleep(0.1)
    process.kill()
    bound = Counter(name.rpartition("/")[2].partition("-")[0] for name in binds.at)
    whole = sum(bound[name] == size for name, size in sizes.items())
    return whole, seen, float(binds.rate()), cpu_seconds * 1000 / seen


def volcano(quick: bool) -> None:
    if reason := why_unavailable() or (None if VC_SCHEDULER else "VC_SCHEDULER names no vc-scheduler"):
        print(f"\nVolcano: skipped, because {reason}")
        return
    count, runs = (10, 1) if quick else (100, 3)
    with TemporaryDirectory() as directory, ControlPlane(directory) as cluster:
        for title, open_nodes in (("each in a pool that it fills", 0), (f"on {20 * count:,} open nodes", 20 * count)):
            measure = partial(_through_api_server, cluster, count=count, open_nodes=open_nodes)
            results = alternate({name: partial(measure, name) for name in ("berthd", "volcano")}, runs)
            rows = [["", "gangs", "pods", "pods/s", "CPU ms/pod, with start-up"]]
            rows += [
                [name, *(spread(column, 1) for column in zip(*found, strict=True))] for name, found in results.items()
            ]
            print_table(f"{count} gangs through a real API server, {title}; median (least to most)", rows)


PARTS = {part.__name__: part for part in (search, scale, stream, volcano)}


def run(quick: bool, parts: Sequence[str] = ()) -> None:
    for name in parts or PARTS:
        PARTS[name](quick)


if __name__ == "__main__":
    run("--quick" in sys.argv, [word for word in sys.argv[1:] if word in PARTS])
