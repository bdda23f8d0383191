"""What berthd costs a scheduler that calls it, against an aiohttp extender that parses nothing.

    python -m scripts.benchmarks.extenders [--quick]

Aligned pods wait on 200 nodes of 64 CPUs before the scheduler starts; the rate runs from the first bind to the
last. Volcano's rows need VC_SCHEDULER.
"""

import statistics
import sys
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from scripts.benchmarks.control_plane import alternate, observe, print_table, spread
from tests.support.control_plane import ControlPlane, why_unavailable
from tests.support.daemon import Berthd
from tests.support.extenders import VC_SCHEDULER, shipped, start_volcano, volcano_job
from tests.support.objects import node
from tests.support.process import Process, free_port
from tests.support.topology import aligned, cpus_of, numatopology
from tests.support.waiting import eventually

_NODES = 200
_UNSCORED = "berthd, no prioritize"
_EMPTY_EXTENDER = """
import json, sys, uvloop
from aiohttp import web
names = [f"n{i}" for i in range(int(sys.argv[2]))]
replies = {"/prioritize": b'{"nodeScore":{}}', "/kube/prioritize": b"[]"}
replies["/kube/filter"] = json.dumps({"NodeNames": names}).encode()
async def answer(request):
    await request.read()
    return web.Response(body=replies.get(request.path, b"{}"), content_type="application/json")
app = web.Application(client_max_size=1 << 30)
app.router.add_post("/{verb:.*}", answer)
options = {"access_log": None, "loop": uvloop.new_event_loop(), "print": lambda _: print("up", flush=True)}
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), **options)
"""


def _start_extender(cluster: ControlPlane, kind: str) -> str:
    if kind.startswith("berthd"):
        daemon = Berthd(cluster)
        eventually(lambda: daemon.status()["leader"], "berthd to lead")
        return str(daemon.url)
    port = free_port()
    empty = Process([sys.executable, "-c", _EMPTY_EXTENDER, port, _NODES], cluster.new_path("empty", "log"))
    cluster.processes.append(empty)
    eventually(lambda: "up" in empty.log, "the empty extender")
    return f"http://127.0.0.1:{port}"


def _prepare(cluster: ControlPlane) -> None:
    cluster.wipe()
    cluster.create_all([node(f"n{i}", cpu=64, memory="256Gi") for i in range(_NODES)])
    cluster.create_all([numatopology(f"n{i}", "0-63", cpus=cpus_of(per_zone=32)) for i in range(_NODES)])


def _kube_scheduler(cluster: ControlPlane, extender: str, pod_count: int) -> float:
    _prepare(cluster)
    cluster.create_all([aligned(f"p{i}", 4, schedulerName="berthd-kube") for i in range(pod_count)])
    config = shipped("kube-scheduler-second.yaml", _start_extender(cluster, extender))
    config["clientConnection"] = {"qps": 100_000, "burst": 100_000}
    if extender == _UNSCORED:
        del config["extenders"][0]["prioritizeVerb"]
    if extender == "empty":
        del config["extenders"][0]["bindVerb"]  # it cannot bind without parsing, so kube-scheduler does
    with observe(cluster) as binds:
        cluster.start_scheduler(config)
        binds.wait_for(pod_count)
    return float(binds.rate())


def _volcano(cluster: ControlPlane, extender: str, pod_count: int) -> float:
    _prepare(cluster)
    policy = {"volcano.sh/numa-topology-policy": "single-numa-node"}
    for i in range(pod_count):
        cluster.create(volcano_job(f"job{i}", [aligned(f"p{i}", 4, meta={"annotations": dict(policy)})]))
    config: dict[str, Any] = shipped(
        "volcano-scheduler.yaml", "" if extender == "numa-aware" else _start_extender(cluster, extender)
    )
    if extender == "numa-aware":
        config["tiers"][0]["plugins"][-1] = {"name": "numa-aware"}
    with observe(cluster) as binds:
        start_volcano(cluster, config)
        binds.wait_for(pod_count)
    return float(binds.rate())


def _compare(title: str, measure: Callable[[str], float], extenders: list[str], runs: int) -> None:
    rates = alternate({name: partial(measure, name) for name in extenders}, runs)
    ours = statistics.median(rates["berthd"])
    rows = [[name, spread(each, 1), f"{ours / statistics.median(each):.2f}"] for name, each in rates.items()]
    print_table(f"{title}; median (least to most)", [["with", "pods/s", "berthd's rate / this"], *rows])


def run(quick: bool) -> None:
    if reason := why_unavailable():
        print(f"skipped: {reason}")
        return
    runs = 1 if quick else 3
    with TemporaryDirectory() as directory, ControlPlane(directory) as cluster:
        measure = partial(_kube_scheduler, cluster, pod_count=300 if quick else 1500)
        _compare(f"kube-scheduler on {_NODES} nodes", measure, ["berthd", _UNSCORED, "empty"], runs)
        if VC_SCHEDULER:
            measure = partial(_volcano, cluster, pod_count=20 if quick else 150)
            _compare(f"Volcano on {_NODES} nodes", measure, ["berthd", "empty", "numa-aware"], runs)
        else:
            print("\nVolcano: skipped, because VC_SCHEDULER names no vc-scheduler")


if __name__ == "__main__":
    run("--quick" in sys.argv)
