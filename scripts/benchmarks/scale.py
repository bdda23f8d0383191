"""berthd as the cluster grows to 5,000 nodes and 150,000 pods, on a real API server. The objects are made up.

    python -m scripts.benchmarks.scale [--quick]

At each size berthd is started afresh: start-up is the time until it is ready, and CPU per pod is that of a burst of
replicas created afterwards, with their Events. At the last size `stream.py` takes over.
"""

import sys
import time
from tempfile import TemporaryDirectory

from scripts.benchmarks import stream
from scripts.benchmarks.control_plane import print_table
from scripts.benchmarks.control_plane_load import Manifest, plain_nodes
from scripts.benchmarks.ingestion import PODS
from tests.support.control_plane import ControlPlane, why_unavailable
from tests.support.daemon import Berthd
from tests.support.waiting import eventually

_BURST = 2000
_REPLICAS = 50


def _resident(number: int, index: int) -> Manifest:
    """Every twentieth node is empty enough for bin-packing, and has pods of one CPU only."""
    name, on = f"node-{number}-{index}", f"node-{number}"
    return stream.replica(name, f"app-{number // _REPLICAS}-{index}", on, cpu=1 + (index < number % 20))


def grow(cluster: ControlPlane, old_count: int, new_count: int) -> None:
    cluster.create_all(plain_nodes(new_count)[old_count:])
    cluster.create_all([_resident(number, index) for number in range(old_count, new_count) for index in range(PODS)])


def _at_size(cluster: ControlPlane, node_count: int) -> list[str]:
    began_at = time.perf_counter()
    daemon = Berthd(cluster, "[election]\nenable = false", wait=False)
    daemon.wait_ready(600)
    ready_seconds, ready_cpu = time.perf_counter() - began_at, daemon.cpu_seconds()
    names = [f"burst-{node_count}-{index}" for index in range(_BURST)]
    cluster.create_all([stream.replica(name, f"burst-{node_count}-{index % 40}") for index, name in enumerate(names)])
    eventually(lambda: time.sleep(0.5) or daemon.metric("berthd_events_written_total") >= _BURST, "the burst", 600)
    microseconds = (daemon.cpu_seconds() - ready_cpu) / _BURST * 1e6
    megabytes = daemon.memory_bytes(peak=True) / 1e6
    daemon.stop()
    cluster.in_parallel(lambda name: cluster.delete("pods", name), names)
    figures = (node_count, node_count * PODS, ready_seconds, ready_cpu, megabytes, microseconds)
    return [f"{figure:,.{decimals}f}" for figure, decimals in zip(figures, (0, 0, 1, 1, 0, 0), strict=True)]


def run(quick: bool) -> None:
    if reason := why_unavailable():
        print(f"skipped: {reason}")
        return
    sizes = (100, 500) if quick else (500, 1500, 5000)
    rows = [["nodes", "pods", "start-up s", "start-up CPU s", "peak MB", "CPU µs/pod"]]
    with TemporaryDirectory() as directory, ControlPlane(directory) as cluster:
        for before, size in zip((0, *sizes), sizes, strict=False):
            grow(cluster, before, size)
            rows.append(_at_size(cluster, size))
        print_table("Growth", rows)
        stream.prepare(cluster, sizes[-1])
        stream.measure(cluster, sizes[-1], seconds=20 if quick else 90)


if __name__ == "__main__":
    run("--quick" in sys.argv)
