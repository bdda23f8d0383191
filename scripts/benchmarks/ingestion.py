"""What nodes' reports cost the daemon: the real `berthd serve`, on the embedded cluster, with made-up nodes.

Each node has 64 CPUs and 30 pods, 5 of them batch pods, and pushes as the agent does: on a connection of its own, a
NodeMetric whose figures never repeat and a NodeTopology, which has changed in one push of ten. The daemon's whole CPU
time is counted: HTTP without TLS, decoding, the cache, the batch calculator, relief and the replies.
"""

import asyncio
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import uvloop

from berthd.model.formats.times import format_micro_time
from tests.support.objects import node, pod
from tests.support.process import Process, free_port
from tests.support.usage import batch_pod

PODS, BATCH_PODS, CPUS = 30, 5, 64
PUSHES_PER_SECOND = 500
POLICY = '[server]\nlisten = "127.0.0.1:{port}"\n[batch]\nenable = true\n{batch_keys}[relief]\nenable = true\n'


Annotate = Callable[[], dict[str, str]]


class PushCost(NamedTuple):
    push_seconds: float
    probe_seconds: float
    """Both are the daemon's CPU time for one call."""
    pushes_per_second: float
    push_bytes: int
    nodes_offering: int
    resident_bytes: int


def _objects(name: str, annotations: dict[str, str]) -> list[Any]:
    pods = [
        (batch_pod if i < BATCH_PODS else pod)(f"{name}-{i}", on=name, meta={"uid": f"{name}-{i}"}) for i in range(PODS)
    ]
    made = node(name, CPUS, "256Gi")
    made["metadata"]["annotations"] = annotations
    return [made, *pods]


def push_template(name: str) -> bytes:
    """With a %d for each figure and a %s for each time."""
    use = {"resources": {"cpu": "%dm", "memory": "%d"}}
    entries = [{"namespace": "default", "name": f"{name}-{i}", "podUsage": use} for i in range(PODS)]
    status = {"updateTime": "%s", "nodeMetric": {"nodeUsage": use, "systemUsage": use}, "podsMetric": entries}
    spec = {
        "kubelet": {"topologyPolicy": "single-numa-node", "cpuPolicy": "static", "memoryPolicy": "None"},
        "cpus": [{"id": i, "core": i % 32, "socket": i % 32 // 16, "zone": i % 32 // 16} for i in range(CPUS)],
        "reservedCpus": "0,32",
        "freeCpus": "1-31,33-63",
        "zones": [{"id": 0, "distances": [10, 21]}, {"id": 1, "distances": [21, 10]}],
        "podUids": [*(f"{name}-{i}" for i in range(PODS)), "passing-%d"],
        "observedAt": "%s",
    }
    items = [
        {
            "apiVersion": "slo.koordinator.sh/v1alpha1",
            "kind": "NodeMetric",
            "metadata": {"name": name},
            "status": status,
        },
        {"apiVersion": "berthd.io/v1alpha1", "kind": "NodeTopology", "metadata": {"name": name}, "spec": spec},
    ]
    return msgspec.json.encode({"apiVersion": "v1", "kind": "List", "items": items})


def push_body(template: bytes, noise: random.Random) -> bytes:
    now = format_micro_time(time.time()).encode()
    parts = [(400 + noise.getrandbits(7), (1 << 30) + noise.getrandbits(27)) for _ in range(PODS + 1)]
    total = map(sum, zip(*parts, strict=True))
    return template % (now, *total, *(figure for part in parts for figure in part), noise.random() < 0.05, now)


class _Connection:
    """The least of an HTTP client, so that the load takes little of the machine from the daemon."""

    def __init__(self, streams: tuple[asyncio.StreamReader, asyncio.StreamWriter]) -> None:
        self._reader, self.writer = streams
        self._turn = asyncio.Lock()

    async def call(self, path: str, body: bytes = b"") -> bytes:
        head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n"
        async with self._turn:
            self.writer.write(f"{head}Content-Type: application/json\r\n\r\n".encode() + body)
            headers = (await self._reader.readuntil(b"\r\n\r\n")).lower()
            reply = await self._reader.readexactly(int(headers.partition(b"content-length:")[2].split()[0]))
        if not headers.startswith(b"http/1.1 200"):
            raise ConnectionError(f"{path}: {reply[:500]!r}")
        return reply


async def connect(port: int) -> _Connection:
    return _Connection(await asyncio.open_connection("127.0.0.1", port))


async def _cost(daemon: Process, count: int, call: Callable[[int], Coroutine[Any, Any, Any]]) -> tuple[float, float]:
    """CPU seconds for each call, and the calls made each second."""
    cpu_before, started_at = daemon.cpu_seconds(), time.monotonic()
    in_flight = asyncio.Semaphore(64)
    async with asyncio.TaskGroup() as calls:
        for number in range(count):
            await asyncio.sleep(max(0, started_at + number / PUSHES_PER_SECOND - time.monotonic()))
            await in_flight.acquire()
            calls.create_task(call(number)).add_done_callback(lambda _: in_flight.release())
    rate = count / (time.monotonic() - started_at)
    await asyncio.sleep(0.5)
    return (daemon.cpu_seconds() - cpu_before) / count, rate


async def _measure(daemon: Process, port: int, node_count: int, push_count: int, annotate: Annotate) -> PushCost:
    names, noise = [f"node-{number:04}" for number in range(node_count)], random.Random(1)
    templates = [push_template(name) for name in names]
    while True:
        daemon.check_running()
        with suppress(OSError):
            await (operator := await connect(port)).call("/readyz")
            break
        await asyncio.sleep(0.2)
    for start in range(0, node_count, 250):
        objects = [each for name in names[start : start + 250] for each in _objects(name, annotate())]
        await operator.call("/v1/objects", msgspec.json.encode(objects))
    agents = [await connect(port) for _ in names]

    async def push(number: int) -> None:
        await agents[number % node_count].call("/v1/metrics", push_body(templates[number % node_count], noise))

    async def status() -> Any:
        return msgspec.json.decode(await operator.call("/v1/status"))

    await _cost(daemon, node_count, push)
    while (now := await status())["batch"]["degraded"] or now["writer"]["queuedWrites"]:
        await asyncio.sleep(1)  # the first figures are written to every Node, which is not the steady state
    for number, idle in enumerate(agents):  # on a busy machine, the daemon has closed them as idle by now
        idle.writer.close()
        agents[number] = await connect(port)
    await asyncio.sleep(2)
    each_push, rate = await _cost(daemon, push_count, push)
    each_probe, _ = await _cost(daemon, 1000, lambda number: agents[number % node_count].call("/healthz"))
    operator.writer.close()
    operator = await connect(port)
    offering = (await status())["batch"]["offering"]
    for connection in (operator, *agents):
        connection.writer.close()
    return PushCost(each_push, each_probe, rate, len(templates[0]), offering, daemon.memory_bytes())


def cost_of_pushes(node_count: int, push_count: int, batch_keys: str = "", annotate: Annotate = dict) -> PushCost:
    """Measure a new daemon, with more keys under `[batch]` and with annotations on its Nodes."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    port = free_port()
    with tempfile.TemporaryDirectory() as directory:
        policy = Path(directory, "berthd.toml")
        policy.write_text(POLICY.format(port=port, batch_keys=batch_keys))
        command = [Path(sys.executable).with_name("berthd"), "serve", "--config", policy]
        daemon = Process(command, Path(directory, "berthd.log"))
        try:
            return uvloop.run(_measure(daemon, port, node_count, push_count, annotate))
        finally:
            daemon.kill()


def run(quick: bool) -> None:
    nodes, pushes = (500, 2000) if quick else (5000, 10_000)
    cost = cost_of_pushes(nodes, pushes)
    probes, core_share = cost.push_seconds / cost.probe_seconds, cost.push_seconds * PUSHES_PER_SECOND
    print(
        f"ingestion: {nodes:,} nodes of {PODS} pods, "
        f"{cost.pushes_per_second:.0f} pushes/s of {cost.push_bytes / 1000:.1f} kB"
    )
    print(f"  CPU per push      {cost.push_seconds * 1e6:.0f} µs, {probes:.1f} times that of GET /healthz")
    print(f"  at {PUSHES_PER_SECOND} pushes/s   {core_share:.0%} of a core (5,000 nodes, every 10 s)")
    print(f"  nodes offering    {cost.nodes_offering:,} of {nodes:,}")
