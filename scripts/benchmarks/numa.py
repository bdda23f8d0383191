"""What NUMA placement costs, in CPU time: one verdict, and a burst of aligned pods against one of plain pods.

The nodes are made up: each is half used, in a different random pattern. A burst goes through both the scheduler's pass
and the allocator's second check, starting with nothing memoised; nothing is written anywhere.
"""

import json
import random
import time
from typing import Any

from berthd.decide.granting import Granted, grant
from berthd.decide.scheduling import Placed, schedule
from berthd.decide.steps import Bind
from berthd.kubelet.admission import admit
from berthd.kubelet.demand import demand_of, narrowed
from berthd.kubelet.machine import machine_of
from berthd.model.cpuset import bits_of, format_cpuset
from berthd.model.pod import read_pod
from berthd.model.topology import NODE_TOPOLOGIES
from berthd.state.session import Session
from tests.support.objects import node, pod
from tests.support.planning import session_of
from tests.support.topology import cpus_of, node_topology

MACHINES = ((2, 64), (4, 64), (8, 128))
"""Zones and CPUs."""
PODS_PER_NODE = 4


def _report(name: str, zones: int, cpus: int, rng: random.Random) -> Any:
    cores = rng.sample(range(1, cpus // 2), cpus // 4)
    free = format_cpuset(bits_of(2 * core + thread for core in cores for thread in (0, 1)))
    return node_topology(name, free, cpus=cpus_of(zones, cpus // zones), reservedCpus="0-1", podUids=[])


def _verdict_microseconds(zones: int, cpus: int, count: int) -> float:
    rng = random.Random(zones)
    reports = (NODE_TOPOLOGIES.read(json.dumps(_report("n", zones, cpus, rng)).encode()) for _ in range(count))
    nodes = [machine_of(report.figures) for report in reports]
    asked = demand_of(read_pod(json.dumps(pod("p", 4, guaranteed=True)).encode()).shape)
    demand = asked and narrowed(asked, nodes[0][0].aligned)
    assert demand
    started = time.process_time()
    for machine, free in nodes:
        admit.__wrapped__(machine, free, demand)
    return (time.process_time() - started) / count * 1e6


def _burst_microseconds(cluster: list[Any], sizes: tuple[int, ...], count: int, aligned: bool) -> tuple[float, int]:
    """For each pod placed, and how many those were."""
    pods = [pod(f"p{number}", sizes[number % len(sizes)], guaranteed=aligned) for number in range(count)]
    scheduler = session_of(cluster + pods)
    allocator = Session(scheduler.snapshot, scheduler.policy, scheduler.now)
    pending = sorted(scheduler.snapshot.unplaced.values(), key=lambda each: int(each.name[1:]))
    admit.cache_clear()
    started = time.process_time()
    placed = [each.pods[0] for each in schedule(scheduler, pending) if isinstance(each, Placed)]
    granted = sum(isinstance(grant(allocator, (Bind(each.key, each.uid, each.node),)), Granted) for each in placed)
    return (time.process_time() - started) / granted * 1e6, granted


def run(quick: bool) -> None:
    for zones, cpus in MACHINES:
        microseconds = _verdict_microseconds(zones, cpus, 200 if quick else 2000)
        print(f"one uncached verdict, 4 CPUs on {zones} zones of {cpus // zones}: {microseconds:.0f} µs")
    nodes, rng = 200 if quick else 1000, random.Random(1)
    cluster = [each for n in range(nodes) for each in (node(f"n{n}", 64, "256Gi"), _report(f"n{n}", 2, 64, rng))]
    for sizes in ((4,), (2, 4, 6, 8)):
        count = nodes * PODS_PER_NODE
        plain, _ = _burst_microseconds(cluster, sizes, count, aligned=False)
        aligned, placed = _burst_microseconds(cluster, sizes, count, aligned=True)
        print(
            f"{count} pods of {'/'.join(map(str, sizes))} CPUs on {nodes} NUMA nodes: plain {plain:.0f} µs each, "
            f"aligned {aligned:.0f} µs ({placed} placed): {plain / aligned:.2f} times the plain rate"
        )
