"""Every route gets damaged requests, and what it accepts meets every planner. BERTHD_FUZZ_ROUNDS asks for more."""

import copy
import gzip
import json
import logging
import os
import random
import re
from collections import Counter
from urllib.parse import quote

import anyio
import pytest
from yarl import URL

from tests.support import showcase
from tests.support.calls import all_routes, connected, head, status_from
from tests.support.embedded import embedded_daemon
from tests.support.objects import DATA, pod
from tests.support.topology import node_topology
from tests.support.usage import node_metric, zones_report
from tests.support.workloads import limit_range, quota, workload

ROUNDS = int(os.environ.get("BERTHD_FUZZ_ROUNDS", "4"))
POLICY = showcase.POLICY + "[[admission.profiles]]\nowner_kinds = ['Job']\n[relief]\nenable = true"
WORDS = [
    *(
        "",
        " ",
        "0",
        "-1",
        "1e999",
        "NaN",
        "9" * 19,
        "9" * 5000,
        "8Ei",
        "1n",
        "0-8191",
        "\u0663",
        "\u00b2",
        "\0",
        "\ud800",
    ),
    *("a/b/c", "..", "%", "\x1b[2J\n", "a in (", "a>b", "true", "0000-00-00T00:00:00Z", "9999-12-31T23:59:59Z"),
    *("telco-1", "shop", "api-0", "pack", "node-0", "Pod", "List"),
]
VALUES = [*WORDS, None, True, 0, -1, 2**31, 2**63, -(2**63), 10**30, 0.5, 1e308, [], {}, [None], [[]], [{}], {"": None}]
PARAMETERS = ("namespace", "labelSelector", "limit", "groupBy", "reason", "text", "warnings", "after", "start", "count")


def samples_for(path):
    """Bodies that the route takes."""
    if path == "/v1/objects":
        return showcase.objects()
    if path == "/v1/metrics":
        usage = node_metric("shared-1", {"shop/api-0": (1, "1Gi")}, total=(2, "2Gi"))
        reports = [usage, node_topology("telco-1"), zones_report("web-1", (4, "8Gi"), (4, "8Gi"))]
        return [*reports, {"kind": "List", "items": reports}]
    if path == "/v1/admission":
        owned = pod("p", meta={"ownerReferences": [{"kind": "Job", "name": "j", "controller": True}]})
        subjects = owned, workload("Job", "j", 1), quota({"requests.cpu": "4"}), limit_range(max={"cpu": "1"})
        request = {"uid": "u", "operation": "CREATE", "namespace": "default"}
        return [{"request": request | {"kind": {"kind": each["kind"]}, "object": each}} for each in subjects]
    verb = path.rpartition("/")[2]
    pattern = f"kube-scheduler/{verb}*.request.json" if path.startswith("/kube/") else f"volcano/{verb}*.json"
    files = sorted(DATA.glob(pattern)) or [DATA / "volcano/predicate.json", DATA / "volcano/jobReady.json"]
    return [json.loads(file.read_text() or "{}") for file in files]


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


def damaged_value(sample, chance):
    root = [copy.deepcopy(sample)]
    places = list(places_in(root))
    for holder, key in chance.choices(places, k=chance.randint(1, 3)):
        if isinstance(holder, dict) and chance.random() < 0.2:
            holder.pop(key, None)
        else:
            holder[key] = chance.choice(VALUES)
    return json.dumps(root[0]).encode()


def damaged_bytes(content, chance):
    start = chance.randrange(len(content))
    insert = chance.choice([b"", chance.randbytes(2), b"\r\n", b"\xff", b"[" * 5000, b'{"a":' * 5000, b"9" * 5000])
    return content[:start] + insert + content[start + chance.choice([0, 1, 9, len(content)]) :]


def damaged_target(path, chance):
    def word(*_):
        return quote(chance.choice(WORDS), safe="", errors="surrogatepass")

    query = "&".join(f"{name}={word()}" for name in chance.sample(PARAMETERS, chance.randrange(3)))
    return re.sub(r"\{\w+\}", word, path) + "?" + query


@pytest.fixture
async def daemon(tmp_path, caplog):
    (tmp_path / "queues.yaml").write_text(showcase.QUEUES)
    async with embedded_daemon(POLICY, tmp_path / "berthd.toml") as running:
        await running.put(*showcase.objects())
        await running.put(json.loads((DATA / "volcano/cluster.json").read_text()))
        yield running
        await running.get("/v1/plan")
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


async def answer(daemon, method, target, body=None):
    with anyio.fail_after(60):
        async with daemon.http.request(method, URL(target, encoded=True), data=body) as reply:
            assert reply.status < 500, (method, target, body)
            if "/stream" not in target:
                await reply.read()
            return reply.status


@pytest.mark.parametrize("seed", range(max(1, ROUNDS // 4)))
async def test_no_request_gets_a_500_or_hangs(daemon, seed, monkeypatch):
    monkeypatch.setattr("berthd.web.extender.kube._WATCH_LAG_SECONDS", 0.01)
    routes, answers = all_routes(), Counter()
    for route in sorted(routes, key=lambda each: each.method, reverse=True):
        chance = random.Random(f"{route.path} {seed}")
        samples = samples_for(route.path) if route.method == "POST" else None
        for _ in range(80 if route.path in ("/v1/objects", "/v1/metrics") else 40 if samples else 12):
            body = samples and damaged_value(chance.choice(samples), chance)
            if body and chance.random() < 0.2:
                body = damaged_bytes(body, chance)
            answers[await answer(daemon, route.method, damaged_target(route.path, chance), body)] += 1
    for name in daemon.objects("nodes"):
        await answer(daemon, "GET", f"/v1/nodes/{quote(name, safe='')}")
    for key in daemon.objects("pods"):
        await answer(daemon, "GET", f"/v1/pods/{quote(key)}")
    assert answers[200] > 200 and answers[400] > 200, "the damage must be neither harmless nor always fatal"


async def test_a_number_beyond_64_bits_is_bad_input(daemon):
    for subject in (pod("p", priority=10**30), pod("p", resources={"cpu": -(10**30)})):
        assert await answer(daemon, "POST", "/v1/objects", json.dumps(subject)) == 400


async def test_damaged_http_gets_a_refusal_or_a_closed_connection(daemon):
    body = json.dumps(node_metric("shared-1")).encode()
    packed, chance, answers = gzip.compress(body, mtime=0), random.Random(0), Counter()
    requests = [
        head("GET", "/v1/nodes/web-1?limit=1", "Origin: http://127.0.0.1", "Authorization: Bearer a.b.c"),
        head("GET", "http://127.0.0.1:1/v1/status", "Connection: upgrade", "Upgrade: h2c"),
        head("OPTIONS", "*"),
        head("CONNECT", "127.0.0.1:1"),
        head("POST", "/v1/metrics", "Transfer-Encoding: chunked") + b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body),
        head("POST", "/v1/metrics", "Content-Encoding: gzip", f"Content-Length: {len(packed)}") + packed,
    ]
    for _ in range(100 * ROUNDS):
        request = damaged_bytes(chance.choice(requests), chance)
        async with connected(daemon, request) as (reader, writer):
            await anyio.sleep(0.002)
            writer.write_eof()
            answers[status := await status_from(reader)] += 1
            assert status < 500, request
    assert answers[400] and answers[0]
