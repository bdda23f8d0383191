"""What NUMA placement costs, in CPU time: one verdict, and a burst of aligned pods against one of plain pods.

The nodes are made up: each is half used, in a different random pattern. A burst is timed through the whole daemon on
the embedded cluster, and then through the decisions alone: the scheduler's pass and the allocator's second check.
"""

import json
import random
import time
from typing import Any

import anyio

from berthd.decide.granting import Granted, grant
from berthd.decide.placement.cycle import Placed, schedule
from berthd.decide.steps import Bind
from berthd.kubelet.admission import admit
from berthd.kubelet.demand import demand_of, narrowed
from berthd.kubelet.machine import machine_of
from berthd.model.formats.cpuset import bits_of, format_cpuset
from berthd.model.pod import read_pod
from berthd.model.topology import NODE_TOPOLOGIES
from berthd.state.session import Session
from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node, pod
from tests.support.planning import session_of
from tests.support.topology import cpus_of, node_topology, pod_of

MACHINES = ((2, 64), (4, 64), (8, 128))
"""Zones and CPUs."""
PODS_PER_NODE = 4
_APP = {"name": "app", "cpu": 4}
ASKING = (pod_of("p", [_APP]), pod_of("p", [{"name": "init", "cpu": 2, "init": True}, _APP]))


def _report(name: str, zones: int, cpus: int, rng: random.Random) -> Any:
    cores = rng.sample(range(1, cpus // 2), cpus // 4)
    free = format_cpuset(bits_of(2 * core + thread for core in cores for thread in (0, 1)))
    return node_topology(name, free, cpus=cpus_of(zones, cpus // zones), reservedCpus="0-1", podUids=[])


def _verdict_microseconds(zones: int, cpus: int, count: int, asking: Any) -> float:
    rng = random.Random(zones)
    reports = (NODE_TOPOLOGIES.read(json.dumps(_report("n", zones, cpus, rng)).encode()) for _ in range(count))
    nodes = [machine_of(report.figures) for report in reports]
    asked = demand_of(read_pod(json.dumps(asking).encode()).shape)
    demand = asked and narrowed(asked, nodes[0][0].aligned)
    assert demand
    started = time.process_time()
    for machine, free in nodes:
        admit.__wrapped__(machine, free, demand)
    return (time.process_time() - started) / count * 1e6


def _pods(sizes: tuple[int, ...], count: int, aligned: bool) -> list[Any]:
    return [pod(f"p{number:05}", sizes[number % len(sizes)], guaranteed=aligned) for number in range(count)]


def _burst_microseconds(cluster: list[Any], sizes: tuple[int, ...], count: int, aligned: bool) -> float:
    scheduler = session_of(cluster + _pods(sizes, count, aligned))
    allocator = Session(scheduler.snapshot, scheduler.policy, scheduler.now)
    pending = sorted(scheduler.snapshot.unplaced.values(), key=lambda each: each.key)
    admit.cache_clear()
    started = time.process_time()
    placed = [each.pods[0] for each in schedule(scheduler, pending) if isinstance(each, Placed)]
    granted = sum(isinstance(grant(allocator, (Bind(each.key, each.uid, each.node),)), Granted) for each in placed)
    assert granted == count
    return (time.process_time() - started) / count * 1e6


async def _daemon_microseconds(cluster: list[Any], sizes: tuple[int, ...], count: int, aligned: bool) -> float:
    """For each pod, from its creation to its binding, the in-memory cluster's work included."""
    async with embedded_daemon() as daemon:
        await daemon.put(*cluster)
        pods = _pods(sizes, count, aligned)
        admit.cache_clear()
        started = time.process_time()
        await daemon.put(*pods)
        await until(lambda: not daemon.hub.snapshot.unplaced and not daemon.hub.snapshot.holds, 600)
        return (time.process_time() - started) / count * 1e6


def run(quick: bool) -> None:
    for zones, cpus in MACHINES:
        lone, longer = (_verdict_microseconds(zones, cpus, 200 if quick else 2000, each) for each in ASKING)
        print(
            f"one uncached verdict on {zones} zones of {cpus // zones} CPUs: {lone:.0f} µs for a container of 4 CPUs, "
            f"{longer:.0f} µs with an init container before it"
        )
    nodes, rng = 200 if quick else 1000, random.Random(1)
    cluster = [each for n in range(nodes) for each in (node(f"n{n}", 64, "256Gi"), _report(f"n{n}", 2, 64, rng))]
    for sizes in ((4,), (2, 4, 6, 8)):
        count = nodes * PODS_PER_NODE
        print(f"{count} pods of {'/'.join(map(str, sizes))} CPUs on {nodes} NUMA nodes, CPU time for each:")
        whole = [
            anyio.run(_daemon_microseconds, cluster, sizes, count, aligned, backend_options={"use_uvloop": True})
            for aligned in (False, True)
        ]
        decisions = [_burst_microseconds(cluster, sizes, count, aligned) for aligned in (False, True)]
        for part, (plain, aligned) in (("the daemon", whole), ("decisions alone", decisions)):
            print(f"  {part}: plain {plain:.0f} µs, aligned {aligned:.0f} µs: {plain / aligned:.2f} of the plain rate")
