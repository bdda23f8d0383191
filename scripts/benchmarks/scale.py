"""berthd as the cluster grows to 5,000 nodes and 150,000 pods, on a real API server. The objects are made up.

    python -m scripts.benchmarks.scale [--quick]

At each size berthd is started afresh: start-up is the time until it is ready, and CPU per pod is that of a burst of
replicas created afterwards, with their Events. At the last size every actor is given work: each node pushes usage and
topology every 10 s, 200 pods try to preempt in vain, and a bin-packing policy runs every 5 s. Meanwhile a client calls
the extender's filter with every node's name, and creates pods one at a time.
"""

import asyncio
import multiprocessing
import random
import statistics
import sys
import time
from tempfile import TemporaryDirectory

import aiohttp
import msgspec
import uvloop

from scripts.benchmarks.control_plane import observe, print_table
from scripts.benchmarks.control_plane_load import Manifest, plain_nodes
from scripts.benchmarks.ingestion import PODS, push_body, push_template
from tests.support.control_plane import ControlPlane, why_unavailable
from tests.support.daemon import Berthd
from tests.support.objects import pod
from tests.support.topology import aligned
from tests.support.waiting import eventually

_BURST = 2000
_REPLICAS = 50
_BUSY_POLICY = """
[batch]
enable = true
[relief]
enable = true
[[rescheduling.policies]]
name = "pack"
strategy = "bin-packing"
min_replicas = 1
threshold = 0.3
every = "5s"
"""


def _replica(name: str, workload: str, on: str = "", cpu: int = 1) -> Manifest:
    made: Manifest = pod(f"team/{name}", cpu, owner=workload, meta={"labels": {"app": workload}})
    made["spec"]["nodeName"] = on
    return made


def _grow(cluster: ControlPlane, old_count: int, new_count: int) -> None:
    cluster.create_all(plain_nodes(new_count)[old_count:])
    cluster.create_all(
        [
            _replica(
                f"node-{number}-{i}", f"app-{number // _REPLICAS}-{i}", on=f"node-{number}", cpu=1 + (i < number % 20)
            )
            for number in range(old_count, new_count)
            for i in range(PODS)
        ]
    )


def _at_size(cluster: ControlPlane, node_count: int) -> list[str]:
    began_at = time.perf_counter()
    daemon = Berthd(cluster, "[election]\nenable = false", wait=False)
    daemon.wait_ready(600)
    ready_seconds, ready_cpu = time.perf_counter() - began_at, daemon.cpu_seconds()
    cluster.create_all([_replica(f"burst-{node_count}-{i}", f"burst-{node_count}-{i % 40}") for i in range(_BURST)])
    eventually(lambda: time.sleep(0.5) or daemon.metric("berthd_events_written_total") >= _BURST, "the burst", 600)
    microseconds = (daemon.cpu_seconds() - ready_cpu) / _BURST * 1e6
    megabytes = daemon.memory_bytes(peak=True) / 1e6
    daemon.stop()
    figures = (node_count, node_count * PODS, ready_seconds, ready_cpu, megabytes, microseconds)
    return [f"{figure:,.{decimals}f}" for figure, decimals in zip(figures, (0, 0, 1, 1, 0, 0), strict=True)]


def _push_for_ever(url: str, node_count: int) -> None:
    async def push() -> None:
        templates, noise = [push_template(f"node-{number}") for number in range(node_count)], random.Random(1)
        async with aiohttp.ClientSession(url) as http:
            began_at = time.monotonic()
            for number in range(60 * node_count):
                await asyncio.sleep(began_at + number * 10 / node_count - time.monotonic())
                async with http.post("/v1/metrics", data=push_body(templates[number % node_count], noise)) as reply:
                    await reply.read()

    uvloop.run(push())


def _when_busy(cluster: ControlPlane, node_count: int, samples: int) -> None:
    cluster.create_priority_class("high", 1000)
    daemon = Berthd(cluster, _BUSY_POLICY + "[election]\nenable = false", wait=False)
    daemon.wait_ready(600)
    pusher = multiprocessing.get_context("spawn").Process(target=_push_for_ever, args=(daemon.url, node_count))
    pusher.start()
    try:
        cluster.create_all([pod(f"hopeless-{i}", 65 + i, priorityClassName="high") for i in range(200)])
        eventually(lambda: time.sleep(1) or daemon.status()["batch"]["offering"] == node_count, "batch figures", 300)
        eventually(lambda: time.sleep(1) or not daemon.status()["writer"]["queuedWrites"], "their writes", 300)
        names = [f"node-{number}" for number in range(node_count)]
        ask = msgspec.json.encode({"Pod": aligned("guest", 4, schedulerName="default-scheduler"), "NodeNames": names})
        milliseconds: dict[str, list[float]] = {"extender filter": [], "creation to bind": []}
        with observe(cluster) as binds:
            for number in range(samples):
                sent_at = time.perf_counter()
                daemon.post("/kube/filter", ask)
                milliseconds["extender filter"].append((time.perf_counter() - sent_at) * 1000)
                name, sent_at = f"single-{number}", time.perf_counter()
                cluster.create(_replica(name, f"single-{number // _REPLICAS}"))
                while name not in binds.at:
                    if not binds.news.wait(60):
                        raise AssertionError(f"{name} was not bound:\n{daemon.log[-2000:]}")
                    binds.news.clear()
                milliseconds["creation to bind"].append((binds.at[name] - sent_at) * 1000)
                time.sleep(0.05)
    finally:
        pusher.kill()
    cuts = {name: statistics.quantiles(each, n=100, method="inclusive") for name, each in milliseconds.items()}
    rows = [[name, f"{each[49]:.1f}", f"{each[98]:.1f}"] for name, each in cuts.items()]
    megabytes = daemon.memory_bytes(peak=True) / 1e6
    title = f"All actors busy on {node_count:,} nodes, {samples} calls each; peak {megabytes:.0f} MB"
    print_table(title, [["", "median ms", "99th percentile ms"], *rows])


def run(quick: bool) -> None:
    if reason := why_unavailable():
        print(f"skipped: {reason}")
        return
    sizes = (100, 500) if quick else (500, 1500, 5000)
    rows = [["nodes", "pods", "start-up s", "start-up CPU s", "peak MB", "CPU µs/pod"]]
    with TemporaryDirectory() as directory, ControlPlane(directory) as cluster:
        cluster.create_namespace("team", {})
        for before, size in zip((0, *sizes), sizes, strict=False):
            _grow(cluster, before, size)
            rows.append(_at_size(cluster, size))
        print_table("Growth", rows)
        _when_busy(cluster, sizes[-1], 100 if quick else 500)


if __name__ == "__main__":
    run("--quick" in sys.argv)
