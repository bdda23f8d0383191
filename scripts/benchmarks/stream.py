"""A steady stream of arrivals and departures on a large cluster, with every feature on. `scale.py` builds the cluster.

Pods arrive at a fixed rate, whether or not the earlier ones are bound, and leave a while later: replicas, aligned
pods, batch pods, pods with claims on devices, and gangs, all in queues. Meanwhile every node reports usage and
topology, batch capacity is offered at a risk, some pods try to preempt in vain, and bin-packing moves pods. The
kubelets, the agents and the ReplicaSets' controller are simulated.
"""

import asyncio
import multiprocessing
import random
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.sharedctypes import Synchronized

import msgspec
import uvloop

from scripts.benchmarks.control_plane import Binds, observe, print_table
from scripts.benchmarks.control_plane_load import Manifest
from scripts.benchmarks.ingestion import connect, push_body, push_template
from scripts.benchmarks.prediction import RISK_KEYS, warm_histories
from tests.support.control_plane import ControlPlane
from tests.support.daemon import Berthd
from tests.support.devices import claim, device_class, resource_slice, using
from tests.support.objects import pod
from tests.support.queues import queue, queues_yaml
from tests.support.topology import aligned
from tests.support.usage import batch_pod
from tests.support.waiting import eventually

ARRIVALS_PER_SECOND, LIFE_SECONDS = 20, 15
_READY = pod("any", on="any")["status"]
_KINDS = {"replica": 12, "aligned": 3, "batch": 2, "claim": 2, "gang": 1}
"""Each with its weight among the arrivals."""
_QUEUES, _GANG_PODS, _HOPELESS_PODS = 20, 4, 200
_FIRST_NUMBER = 10**6
_REPORT_SECONDS, _START_SECONDS, _PROBE_SECONDS = 10, 2, 0.02
_POLICY = f"""
[election]
enable = false
[queues]
file = "queues.yaml"
[batch]
enable = true
{RISK_KEYS}
[relief]
enable = true
[[rescheduling.policies]]
name = "pack"
strategy = "bin-packing"
threshold = 0.3
every = "5s"
"""


def _labels(workload: str) -> dict[str, str]:
    return {"app": workload, "queue": f"root.q{sum(workload.encode()) % _QUEUES}"}


def replica(name: str, workload: str, on: str = "", cpu: int = 1) -> Manifest:
    """With no grace period, since no kubelet would end it."""
    meta = {"labels": _labels(workload)}
    made: Manifest = pod(name, cpu, owner=workload, meta=meta, on=on, terminationGracePeriodSeconds=0)
    return made


def _arrival(kind: str, number: int) -> list[Manifest]:
    """Return the objects to create, in order. The last is the pod whose wait is measured."""
    name = f"{kind}-{number}"
    meta = {"labels": _labels(f"{kind}-of-{number // 100}")}
    if kind == "replica":
        return [replica(name, f"new-{number % 40}")]
    if kind == "aligned":
        return [pod(name, 2 + 2 * (number % 3), guaranteed=True, meta=meta)]
    if kind == "batch":
        return [batch_pod(name, meta=meta)]
    if kind == "claim":
        return [claim(name), pod(name, meta=meta, **using(name))]
    gang = {
        "gang.scheduling.koordinator.sh/name": name,
        "gang.scheduling.koordinator.sh/min-available": str(_GANG_PODS),
    }
    return [pod(f"{name}-{member}", 2, meta=meta | {"annotations": gang}) for member in range(_GANG_PODS)]


def _report_for_ever(port: int, node_count: int) -> None:
    async def report() -> None:
        templates, noise = [push_template(f"node-{number}") for number in range(node_count)], random.Random(1)
        agents, began_at = [await connect(port) for _ in range(100)], time.monotonic()
        async with asyncio.TaskGroup() as pushes:
            for number in range(1000 * node_count):
                await asyncio.sleep(began_at + number * _REPORT_SECONDS / node_count - time.monotonic())
                body = push_body(templates[number % node_count], noise)
                pushes.create_task(agents[number % len(agents)].call("/v1/metrics", body))

    uvloop.run(report())


def _probe_for_ever(port: int, longest_seconds: "Synchronized[float]") -> None:
    """No step can have held berthd's loop for longer than the longest wait here, plus the pause between probes."""

    async def probe() -> None:
        connection = await connect(port)
        while True:
            sent_at = time.perf_counter()
            await connection.call("/healthz")
            longest_seconds.value = max(longest_seconds.value, time.perf_counter() - sent_at)
            await asyncio.sleep(_PROBE_SECONDS)

    uvloop.run(probe())


@dataclass
class _Stream:
    cluster: ControlPlane
    sent: dict[str, tuple[str, float]] = field(default_factory=dict)
    """By name: each measured pod's kind, and when it was sent."""
    living: deque[list[Manifest]] = field(default_factory=deque)

    def send_firsts(self, binds: Binds) -> list[float]:
        """Send one of each kind, which pays for the indexes that its kind needs. Return their waits in ms."""
        waits = []
        for kind in _KINDS:
            self.arrive(kind, _FIRST_NUMBER)
            name, (_, sent_at) = self.sent.popitem()
            waits.append((eventually(partial(binds.at.get, name), f"the first {kind}") - sent_at) * 1000)
        return waits

    def arrive(self, kind: str, number: int) -> None:
        *first, last = objects = _arrival(kind, number)
        self.cluster.create(first)
        self.sent[last["metadata"]["name"]] = kind, time.perf_counter()
        self.cluster.create(last)
        self.living.append(objects)

    def flow(self, seconds: int) -> None:
        chance, began_at = random.Random(1), time.perf_counter()
        for number, kind in enumerate(
            chance.choices(*zip(*_KINDS.items(), strict=True), k=seconds * ARRIVALS_PER_SECOND)
        ):
            time.sleep(max(0.0, began_at + number / ARRIVALS_PER_SECOND - time.perf_counter()))
            self.arrive(kind, number)
            if len(self.living) > LIFE_SECONDS * ARRIVALS_PER_SECOND:
                time.sleep(max(0.0, began_at + (number + 0.5) / ARRIVALS_PER_SECOND - time.perf_counter()))
                self.depart()

    def depart(self) -> None:
        for made in reversed(self.living.popleft()):
            if made["kind"] == "ResourceClaim":
                self.cluster.patch(made["kind"], made["metadata"]["name"], {"metadata": {"finalizers": None}})
            self.cluster.delete(made["kind"], made["metadata"]["name"])

    def milliseconds(self, binds: Binds) -> dict[str, list[float]]:
        by_kind = defaultdict(list)
        for name, (kind, sent_at) in self.sent.items():
            by_kind[kind].append((binds.at[name] - sent_at) * 1000)
        return {"all": [each for waits in by_kind.values() for each in waits], **dict(sorted(by_kind.items()))}


@contextmanager
def _replacing_moved_pods(cluster: ControlPlane) -> Iterator[list[str]]:
    """Do the part of the ReplicaSets and the kubelets for the pods that were there at the start."""
    replaced: list[str] = []

    def replace(metadata: Manifest) -> None:
        replaced.append(name := f"{metadata['name']}-moved")
        cluster.create(replica(name, metadata["labels"]["app"]))
        time.sleep(_START_SECONDS)
        cluster.wait_bound(name)
        cluster.patch("pods", name, {"status": _READY}, "status")

    def follow() -> None:
        for event in events:
            if event["type"] == "DELETED" and event["object"]["metadata"]["name"].startswith("node-"):
                workers.submit(replace, event["object"]["metadata"])

    version = cluster.call("GET", "/api/v1/pods?limit=1")["metadata"]["resourceVersion"]
    with (
        cluster.watch("pods", metadata_only=True, resourceVersion=version) as (events, hang_up),
        ThreadPoolExecutor(32) as workers,
    ):
        following = workers.submit(follow)
        try:
            yield replaced
        finally:
            hang_up()
            wait([following])


def prepare(cluster: ControlPlane, node_count: int) -> None:
    """Add devices to a tenth of the nodes, usage histories to all, and the hopeless pods."""
    cluster.create(device_class())
    cluster.create_all([resource_slice(f"node-{number}", 8) for number in range(0, node_count, 10)])
    annotate = warm_histories()
    cluster.in_parallel(
        lambda number: cluster.patch("nodes", f"node-{number}", {"metadata": {"annotations": annotate()}}),
        range(node_count),
    )
    cluster.create_priority_class("high", 1000)
    meta = {"labels": _labels("hopeless")}
    cluster.create_all(
        [pod(f"hopeless-{n}", 65 + n, meta=meta, priorityClassName="high") for n in range(_HOPELESS_PODS)]
    )


def _filter_milliseconds(daemon: Berthd, node_count: int) -> Iterator[float]:
    names = [f"node-{number}" for number in range(node_count)]
    call = msgspec.json.encode({"Pod": aligned("guest", 4, schedulerName="default-scheduler"), "NodeNames": names})
    for _ in range(200):
        sent_at = time.perf_counter()
        daemon.post("/kube/filter", call)
        yield (time.perf_counter() - sent_at) * 1000
        time.sleep(0.05)


def measure(cluster: ControlPlane, node_count: int, seconds: int) -> None:
    queues = queues_yaml(*(queue(f"q{number}", guaranteed=2 * node_count) for number in range(_QUEUES)))
    daemon = Berthd(cluster, _POLICY, files={"queues.yaml": queues}, wait=False)
    daemon.wait_ready(600)
    spawn, stream = multiprocessing.get_context("spawn"), _Stream(cluster)
    longest_seconds = spawn.Value("d", 0.0)
    agents = spawn.Process(target=_report_for_ever, args=(daemon.port, node_count))
    prober = spawn.Process(target=_probe_for_ever, args=(daemon.port, longest_seconds))
    try:
        agents.start()
        prober.start()
        with _replacing_moved_pods(cluster) as moved:
            eventually(lambda: time.sleep(2) or daemon.status()["batch"]["offering"] == node_count, "offers", 300)
            eventually(lambda: time.sleep(2) or not daemon.status()["writer"]["queuedWrites"], "their writes", 300)
            with observe(cluster) as binds:
                longest_seconds.value, moved_before = 0.0, len(moved)
                began_at, cpu_before = time.perf_counter(), daemon.cpu_seconds()
                firsts = stream.send_firsts(binds)
                stream.flow(seconds)
                eventually(lambda: stream.sent.keys() <= binds.at.keys(), "the last binds")
                core_share = (daemon.cpu_seconds() - cpu_before) / (time.perf_counter() - began_at)
                longest_milliseconds, moves = longest_seconds.value * 1000, len(moved) - moved_before
            waits = stream.milliseconds(binds) | {"the first of each kind, beforehand": firsts}
        waits["the extender's filter, afterwards"] = list(_filter_milliseconds(daemon, node_count))
        if not (agents.is_alive() and prober.is_alive()):
            raise AssertionError("berthd refused a report or a probe")
        megabytes = daemon.memory_bytes(peak=True) / 1e6
    finally:
        for process in (agents, prober, daemon):
            process.kill()
        while stream.living:
            stream.depart()
    rows = [["", "count", "median ms", "99th percentile ms", "longest ms"]]
    for name, each in waits.items():
        cuts = statistics.quantiles(each, n=100, method="inclusive")
        rows.append([name, str(len(each)), *(f"{figure:.1f}" for figure in (cuts[49], cuts[98], max(each)))])
    print_table(f"A stream of {ARRIVALS_PER_SECOND} arrivals a second on {node_count:,} nodes, creation to bind", rows)
    print(f"  {moves} moves; berthd used {core_share:.0%} of a core, and {megabytes:.0f} MB at its peak")
    print(f"  the longest wait for /healthz, asked every {_PROBE_SECONDS * 1000:.0f} ms: {longest_milliseconds:.0f} ms")
