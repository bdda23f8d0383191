"""What an open status page costs the daemon, and how soon `berthd --help` ends. The cluster is made up.

The real `berthd serve` runs on the embedded cluster, and Chromium keeps one view open at a time. Every node reports
once a minute throughout, so that no answer stays true. A view's cost is the daemon's CPU time above that with no page.
"""

import random
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tests.support.daemon import BERTHD
from tests.support.objects import node, pod
from tests.support.showcase import Served, serving
from tests.support.usage import node_metric
from tests.support.waiting import eventually

PODS_PER_NODE = 30
WAITING_PODS = 500
POLICY = '[batch]\nenable = true\n[queues]\nfile = "queues.yaml"'
VIEWS = ("", "nodes", "nodes/node-0007", "queues", "pending", "pods/team/large-0", "timeline", "events")

_REPORT_SECONDS = 60
_NODES_PER_POST = 250


def _pod_count(number: int) -> int:
    return random.Random(number).randint(2, 2 * PODS_PER_NODE - 2)


def _report(number: int, noise: random.Random) -> Any:
    pods = {f"team/app-{number}-{i}": (f"{noise.randint(100, 600)}m", "2Gi") for i in range(_pod_count(number))}
    return node_metric(f"node-{number:04}", pods)


def _node_objects(number: int) -> list[Any]:
    name, labels = f"node-{number:04}", {"topology.kubernetes.io/zone": f"zone-{'abc'[number % 3]}"}
    pods = [pod(f"team/app-{number}-{i}", 1, "3Gi", on=name) for i in range(_pod_count(number))]
    return [node(name, 64, "256Gi", labels, unschedulable=number % 211 == 5), *pods, _report(number, random.Random(0))]


def fill(daemon: Served, node_count: int) -> None:
    for start in range(0, node_count, _NODES_PER_POST):
        numbers = range(start, min(start + _NODES_PER_POST, node_count))
        daemon.post("/v1/objects", [each for number in numbers for each in _node_objects(number)])
    daemon.post("/v1/objects", [pod(f"team/large-{i}", 100) for i in range(WAITING_PODS)])
    eventually(lambda: daemon.get("/v1/pending?limit=0")["total"] == WAITING_PODS, "the pending pods", 300)


@contextmanager
def _reporting(daemon: Served, node_count: int) -> Iterator[None]:
    stopped, noise = threading.Event(), random.Random(1)

    def report() -> None:
        second, began_at = 0, time.monotonic()
        while not stopped.wait(began_at + second - time.monotonic()):
            due = range(second % _REPORT_SECONDS, node_count, _REPORT_SECONDS)
            daemon.post("/v1/metrics", [_report(number, noise) for number in due])
            second += 1

    reporter = threading.Thread(target=report)
    reporter.start()
    try:
        yield
    finally:
        stopped.set()
        reporter.join()


def _core_share(daemon: Served, seconds: float) -> float:
    cpu_before, began_at = daemon.cpu_seconds(), time.monotonic()
    time.sleep(seconds)
    return float((daemon.cpu_seconds() - cpu_before) / (time.monotonic() - began_at))


def _seconds_to_run(*command: str) -> float:
    def once() -> float:
        began_at = time.perf_counter()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - began_at

    return statistics.median(once() for _ in range(11))


def run(quick: bool) -> None:
    bare = _seconds_to_run(sys.executable, "-c", "")
    print(f"berthd --help: {_seconds_to_run(BERTHD, '--help'):.3f} s, of which Python alone takes {bare:.3f} s")
    chromium = shutil.which("chromium")
    if chromium is None:
        print("the page is not measured: chromium is not on PATH")
        return
    from playwright.sync_api import sync_playwright

    node_count, seconds = (500, 6) if quick else (5000, 30)
    with TemporaryDirectory() as folder, serving(Path(folder), POLICY) as daemon, sync_playwright() as playwright:
        fill(daemon, node_count)
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        with _reporting(daemon, node_count):
            time.sleep(seconds)
            without_page = _core_share(daemon, seconds)
            print(f"{node_count:,} nodes, {daemon.get('/v1/totals')['pods']:,} pods, {WAITING_PODS} pending")
            print(f"{'no page':<20}{without_page:7.1%} of a core")
            for view in VIEWS:
                began_at = time.perf_counter()
                page.goto(f"{daemon.url}/#/{view}")
                page.wait_for_selector("main:not([aria-busy])", timeout=300_000)
                shown_seconds = time.perf_counter() - began_at
                extra = _core_share(daemon, seconds) - without_page
                print(f"{'/' + view:<20}{extra:+7.1%}   first shown in {shown_seconds:.2f} s", flush=True)


if __name__ == "__main__":
    run("--quick" in sys.argv)
