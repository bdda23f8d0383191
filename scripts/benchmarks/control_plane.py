"""berthd against kube-scheduler on a real API server. Linux only.

    python -m scripts.benchmarks.control_plane [--quick] [--runs N] [SCENARIO...]

In the burst scenarios all pods exist before the scheduler starts, so the load generator is no limit. The rate is
taken from the first bind to the last, by a watch that is the same for all. Work done before the first bind would hide
from that, so the time from the process's start is given too, and CPU is that of the whole process, start-up included,
until its Events are written. The order of contenders is reversed on every other run. There is no kubelet.
"""

import argparse
import math
import signal
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryDirectory
from typing import TypeVar

import anyio

from berthd.cluster.kubernetes import connect
from berthd.cluster.port import Request, Verb, request
from berthd.model.formats.times import format_micro_time
from berthd.model.kinds import Resource
from berthd.model.policy.cluster import ClusterSection
from scripts.benchmarks import control_plane_load as loads
from scripts.benchmarks.control_plane_load import Load, Manifest
from tests.support.checks import overcommitted
from tests.support.control_plane import ControlPlane, why_unavailable
from tests.support.daemon import Berthd
from tests.support.objects import pod
from tests.support.process import Process
from tests.support.waiting import eventually

T = TypeVar("T")

_SCHEDULER_NAMES = {"berthd": "berthd", "kube-scheduler": "default-scheduler"}
_PODS = Resource("Pod", "", ("v1",), "pods", namespaced=True)
_EVENTS = Resource("Event", "events.k8s.io", ("v1",), "events", namespaced=True)
_STALL_SECONDS = 12.0
"""Longer than kube-scheduler's longest back-off."""


@dataclass
class Burst:
    pods_per_second: float
    seconds_from_start: float
    cpu_microseconds_per_pod: float
    peak_megabytes: float
    placed: int
    events: int


class Binds:
    """When each pod was first seen bound."""

    def __init__(self) -> None:
        self.at: dict[str, float] = {}
        self.news = threading.Event()

    def wait_for(self, count: int) -> None:
        """Or until binds have stopped coming, since some pods may fit nowhere."""
        eventually(lambda: self.at, "the first bind")
        seen, seen_at = 0, 0.0
        while len(self.at) < count and (len(self.at) > seen or time.perf_counter() - seen_at < _STALL_SECONDS):
            if len(self.at) > seen:
                seen, seen_at = len(self.at), time.perf_counter()
            time.sleep(0.2)

    def rate(self) -> float:
        return (len(self.at) - 1) / (max(self.at.values()) - min(self.at.values()))


@contextmanager
def observe(cluster: ControlPlane) -> Iterator[Binds]:
    binds, done, hang_ups = Binds(), threading.Event(), []

    def follow(version: str) -> None:
        while not done.is_set():  # The API server drops a watcher that falls behind.
            query = {"resourceVersion": version, "fieldSelector": "spec.nodeName!="}
            with cluster.watch("pods", metadata_only=True, **query) as (events, hang_up):
                hang_ups.append(hang_up)
                for event in events:
                    version = event["object"]["metadata"]["resourceVersion"]
                    binds.at.setdefault(event["object"]["metadata"]["name"], time.perf_counter())
                    binds.news.set()

    listing = cluster.call("GET", "/api/v1/pods?limit=1")
    thread = threading.Thread(target=follow, args=[listing["metadata"]["resourceVersion"]], daemon=True)
    thread.start()
    eventually(lambda: hang_ups, "the watch")
    try:
        yield binds
    finally:
        done.set()
        while thread.is_alive():
            hang_ups[-1]()
            thread.join(0.1)


def _start(cluster: ControlPlane, scheduler: str) -> Process:
    if scheduler == "berthd":
        return Berthd(cluster, wait=False)
    return cluster.start_scheduler({"clientConnection": {"qps": 100_000, "burst": 100_000}})


def _submit(cluster: ControlPlane, load: Load) -> list[Manifest]:
    cluster.wipe()
    cluster.create_all(load.cluster)
    if load.deployments:
        cluster.create_all(load.deployments)
        controllers = cluster.start_controllers("deployment", "replicaset")
        eventually(lambda: cluster.count_stored("pods") == load.pod_count, "the Deployments' pods", timeout=600)
        controllers.kill()
    created: list[Manifest] = cluster.create_all(load.pods)
    _settled(partial(cluster.count_stored, "events"))
    return created


def _settled(count: Callable[[], int]) -> int:
    last = -1
    while last != (last := count()):
        time.sleep(1.5)
    return last


def _schedule(cluster: ControlPlane, scheduler: str, make_load: Callable[[str], Load]) -> Burst:
    load = make_load(_SCHEDULER_NAMES[scheduler])
    _submit(cluster, load)
    events_before = cluster.count_stored("events")
    with observe(cluster) as binds:
        began_at, process = time.perf_counter(), _start(cluster, scheduler)
        try:
            binds.wait_for(load.pod_count)
        except AssertionError:
            raise AssertionError(f"{scheduler} bound nothing:\n{process.log[-2000:]}") from None
        events = _settled(partial(cluster.count_stored, "events")) - events_before
        process.check_running()
        cpu_seconds, peak_bytes = process.cpu_seconds(), process.memory_bytes(peak=True)
        process.kill()
    if overfull := overcommitted(cluster):
        raise AssertionError(f"{scheduler} over-committed {overfull[:3]}")
    placed, seconds = len(binds.at), max(binds.at.values()) - began_at
    return Burst(binds.rate(), seconds, cpu_seconds / placed * 1e6, peak_bytes / 1e6, placed, events)


def _only_write(cluster: ControlPlane, make_load: Callable[[str], Load], with_events: bool) -> Burst:
    """What the API server allows: berthd's own client, binding pods to nodes in turn with no watch and no decision."""
    load = make_load("nobody")
    calls: list[Request] = []
    for index, made in enumerate(_submit(cluster, load)):
        name, target = made["metadata"]["name"], load.cluster[index % len(load.cluster)]["metadata"]["name"]
        metadata = {"name": name, "uid": made["metadata"]["uid"]}
        binding = {"metadata": metadata, "target": {"kind": "Node", "name": target}}
        calls.append(request(Verb.CREATE, _PODS, f"default/{name}", binding, "binding"))
        if with_events:
            event = {"metadata": {"name": name}, "regarding": {**metadata, "kind": "Pod", "namespace": "default"}}
            words = {"type": "Normal", "action": "Binding", "reason": "Scheduled", "note": f"Bound to {target}"}
            source = {"reportingController": "berthd", "reportingInstance": "benchmark"}
            body = {**event, **words, **source, "eventTime": format_micro_time(time.time())}
            calls.append(request(Verb.CREATE, _EVENTS, "default/", body))
    remaining, section = iter(calls), ClusterSection(kubeconfig=cluster.kubeconfig())

    async def write_all() -> None:
        async def write() -> None:
            for call in remaining:
                await adapter.send(call, lambda: True)  # As a gated write, like the daemon's.

        async with connect(section) as adapter, anyio.create_task_group() as tasks:
            for _ in range(64):
                tasks.start_soon(write)

    with observe(cluster) as binds:
        began_at, cpu_before = time.perf_counter(), time.thread_time()
        anyio.run(write_all, backend_options={"use_uvloop": True})
        cpu_seconds = time.thread_time() - cpu_before
        binds.wait_for(load.pod_count)
    placed, seconds = len(binds.at), max(binds.at.values()) - began_at
    return Burst(binds.rate(), seconds, cpu_seconds / placed * 1e6, math.nan, placed, cluster.count_stored("events"))


def _latencies(cluster: ControlPlane, scheduler: str, node_count: int, pod_count: int) -> list[float]:
    """Milliseconds from sending each pod to seeing it bound. The first pod waits for start-up, and is not counted."""
    _submit(cluster, Load(loads.plain_nodes(node_count)))
    process, milliseconds = _start(cluster, scheduler), []
    with observe(cluster) as binds:
        for index in range(pod_count + 1):
            name, sent_at = f"pod-{index}", time.perf_counter()
            binds.news.clear()
            cluster.create(pod(name, schedulerName=_SCHEDULER_NAMES[scheduler]))
            if not binds.news.wait(120):
                raise AssertionError(f"{scheduler} did not bind {name}:\n{process.log[-2000:]}")
            milliseconds.append((binds.at[name] - sent_at) * 1000)
            time.sleep(0.03 if index else 2.0)
    return milliseconds[1:]


def _takeover_seconds(cluster: ControlPlane, ending: signal.Signals) -> float:
    """From the signal to the bind of a pod that is created once the leader has stopped leading."""
    _submit(cluster, Load(loads.plain_nodes(100), [pod(f"old-{index}") for index in range(500)]))
    leader = Berthd(cluster)
    eventually(lambda: len(cluster.bound()) == 500, "the leader to bind")
    Berthd(cluster)
    signalled_at = time.perf_counter()
    leader.signal(ending)
    eventually(lambda: leader.request("GET", "/healthz")[0] == 0, "the leader to stop")
    cluster.create(pod("new"))
    cluster.wait_bound("new")
    return time.perf_counter() - signalled_at


def alternate(contenders: dict[str, Callable[[], T]], runs: int) -> dict[str, list[T]]:
    results: dict[str, list[T]] = {name: [] for name in contenders}
    for run_index in range(runs):
        for name in list(contenders)[:: -1 if run_index % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def spread(values: Sequence[float], decimals: int = 0) -> str:
    median, least, most = (f"{pick(values):,.{decimals}f}" for pick in (statistics.median, min, max))
    return "-" if math.isnan(values[0]) else median if least == most else f"{median} ({least} to {most})"


def print_table(title: str, rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n{title}")
    for row in rows:
        print("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip(), flush=True)


def _report(title: str, load: Load, results: dict[str, list[Burst]]) -> None:
    rows = [["", "pods/s", "s from start", "CPU µs/pod", "peak MB", "placed", "Events"]]
    medians = {}
    for name, bursts in results.items():
        columns = list(zip(*(vars(burst).values() for burst in bursts), strict=True))
        rows.append([name, *(spread(column, decimals=int(index == 1)) for index, column in enumerate(columns))])
        medians[name] = Burst(*map(statistics.median, columns))
    node_count = sum(item["kind"] == "Node" for item in load.cluster)
    print_table(f"{title}: {load.pod_count:,} pods on {node_count:,} nodes; median (least to most)", rows)
    (name, ours), *others = medians.items()
    for other_name, other in others:
        rate = ours.pods_per_second / other.pods_per_second
        cpu = ours.cpu_microseconds_per_pod / other.cpu_microseconds_per_pod
        memory = (
            "" if math.isnan(other.peak_megabytes) else f", memory {ours.peak_megabytes / other.peak_megabytes:.2f}"
        )
        print(f"  {name} / {other_name}: pods/s {rate:.2f}, CPU per pod {cpu:.2f}{memory}", flush=True)


def openb(cluster: ControlPlane, quick: bool, runs: int) -> None:
    if not loads.OPENB.exists():
        print(f"\nopenb: skipped, because the trace cannot be shipped and is not in {loads.OPENB}")
        return
    load = partial(loads.openb, keep_one_in=10 if quick else 1)
    contenders = {name: partial(_schedule, cluster, name, load) for name in _SCHEDULER_NAMES}
    contenders["only binds"] = partial(_only_write, cluster, load, with_events=False)
    contenders["only binds and Events"] = partial(_only_write, cluster, load, with_events=True)
    _report("openb", load(""), alternate(dict(contenders), runs))


def deployments(cluster: ControlPlane, quick: bool, runs: int) -> None:
    load = partial(loads.deployments, node_count=100 if quick else 1000, each=3 if quick else 30)
    results = alternate({name: partial(_schedule, cluster, name, load) for name in _SCHEDULER_NAMES}, runs)
    _report("Deployments with default spread, anti-affinity and spread constraints", load(""), results)


def operator(cluster: ControlPlane, quick: bool, runs: int) -> None:
    load = partial(loads.operator_pods, node_count=100 if quick else 1000)
    contenders = {name: partial(_schedule, cluster, name, load) for name in _SCHEDULER_NAMES}
    _report("Large pods that all differ", load(""), alternate(dict(contenders), runs))


def small(cluster: ControlPlane, quick: bool, runs: int) -> None:
    contenders = {name: partial(_schedule, cluster, name, loads.few_pods) for name in _SCHEDULER_NAMES}
    _report("A small cluster", loads.few_pods(""), alternate(dict(contenders), runs))


def numa(cluster: ControlPlane, quick: bool, runs: int) -> None:
    load = partial(loads.numa, node_count=100 if quick else 1000, pod_count=500 if quick else 5000)
    contenders: dict[str, Callable[[], Burst]] = {
        "aligned pods": lambda: _schedule(cluster, "berthd", lambda _: load(aligned=True)),
        "plain pods": lambda: _schedule(cluster, "berthd", lambda _: load(aligned=False)),
    }
    _report("berthd on NUMA nodes", load(aligned=True), alternate(contenders, runs))


def devices(cluster: ControlPlane, quick: bool, runs: int) -> None:
    load = partial(loads.with_claims, node_count=100 if quick else 1000)
    contenders = {name: partial(_schedule, cluster, name, load) for name in _SCHEDULER_NAMES}
    _report("Claims on nodes of 8 devices", load(""), alternate(dict(contenders), runs))


def latency(cluster: ControlPlane, quick: bool, runs: int) -> None:
    node_count, pod_count = (100, 50) if quick else (1000, 500)
    measure = partial(_latencies, cluster, node_count=node_count, pod_count=pod_count)
    rows = [["", "median ms", "99th percentile ms"]]
    for name, samples in alternate({name: partial(measure, name) for name in _SCHEDULER_NAMES}, runs).items():
        percentiles = [statistics.quantiles(sample, n=100, method="inclusive") for sample in samples]
        rows.append([name, *(spread([cuts[index] for cuts in percentiles], decimals=1) for index in (49, 98))])
    print_table(f"One pod at a time, creation to bind: {pod_count} pods on {node_count:,} idle nodes", rows)


def failover(cluster: ControlPlane, quick: bool, runs: int) -> None:
    endings = {ending.name: partial(_takeover_seconds, cluster, ending) for ending in (signal.SIGKILL, signal.SIGTERM)}
    rows = [[name, spread(seconds, decimals=1)] for name, seconds in alternate(endings, runs).items()]
    print_table("Seconds from the leader's end to a standby's bind: default Lease, 500 pods on 100 nodes", rows)


SCENARIOS = {each.__name__: each for each in (openb, deployments, operator, small, numa, devices, latency, failover)}


def run(quick: bool, scenarios: Sequence[str] = (), runs: int = 0) -> None:
    if reason := why_unavailable():
        print(f"skipped: {reason}")
        return
    with TemporaryDirectory() as directory, ControlPlane(directory) as cluster:
        for name in scenarios or SCENARIOS:
            SCENARIOS[name](cluster, quick, runs or (1 if quick else 3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"{', '.join(SCENARIOS)}; by default all")
    parser.add_argument("--quick", action="store_true", help="a tenth of the size, once")
    parser.add_argument("--runs", type=int, default=0, help="for each contender; by default 3")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - SCENARIOS.keys():
        parser.error(f"no scenario {', '.join(sorted(unknown))}; choose from {', '.join(SCENARIOS)}")
    run(arguments.quick, arguments.scenarios, arguments.runs)
