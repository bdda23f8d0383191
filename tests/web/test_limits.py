"""Each stated limit refuses at once and gives back what it held, and ordinary use meets none of them."""

import asyncio
import base64
import gzip
import json
import shutil
import socket
import subprocess
import time
import urllib.request
import zlib
from collections import Counter
from contextlib import AsyncExitStack
from types import SimpleNamespace

import aiohttp
import anyio
import pytest
from yarl import URL

from berthd.actors.messages import CACHE, AllocationRequest, KubeEvent, Subject
from berthd.actors.pacing import Pacer
from berthd.cluster.port import Reply
from berthd.web.common import MEBIBYTE, Right, Route, json_reply
from berthd.web.server import app, connections, limits
from tests.support.calls import all_routes, connected, head, status_from
from tests.support.certificates import Authority
from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node
from tests.support.usage import node_metric

REPORT = json.dumps(node_metric("n1")).encode()


@pytest.fixture
def budgets(monkeypatch):
    """The budgets of the daemon that the test starts, by right."""
    made, original = {}, limits.RequestLimits

    def recording(pacer):
        made.update((created := original(pacer)).budgets)
        return created

    monkeypatch.setattr(app, "RequestLimits", recording)
    return made


async def post(daemon, path, body, **headers):
    async with daemon.http.post(path, data=body, headers={k.replace("_", "-"): v for k, v in headers.items()}) as reply:
        return reply.status, await reply.text()


def open_connections(daemon):
    return daemon.hub.registry.get_sample_value("berthd_http_connections")


async def test_ordinary_clients_are_served_whatever_their_content_type():
    def with_urllib(url):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, REPORT) as reply:
            return reply.status

    sized = f"Content-Length: {len(REPORT)}"
    chunked = b"%x\r\n%s\r\n0\r\n\r\n" % (len(REPORT), REPORT)
    async with embedded_daemon() as daemon:
        assert await anyio.to_thread.run_sync(with_urllib, f"{daemon.url}/v1/metrics") == 200
        for request in (
            head("POST", "/v1/metrics", sized) + REPORT,
            head("POST", "/v1/metrics", sized, "Content-Type: text/plain; charset=nonsense") + REPORT,
            head("POST", "/v1/metrics", "Transfer-Encoding: chunked", "Accept-Encoding: gzip") + chunked,
            head("POST", "/v1/metrics?timeout=5s", sized, "Authorization: Bearer unknown") + REPORT,
            f"POST /v1/metrics HTTP/1.0\r\n{sized}\r\n\r\n".encode() + REPORT,
            head("HEAD", "/healthz"),
        ):
            async with connected(daemon, request) as (reader, _):
                assert await status_from(reader) == 200, request
        for encoding, body in (("gzip", gzip.compress(REPORT)), ("deflate", zlib.compress(REPORT))):
            assert (await post(daemon, "/v1/metrics", body, Content_Encoding=encoding))[0] == 200


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
async def test_curl_sends_a_large_list():
    """Above 1 MiB it asks first, with `Expect`."""
    items = [node_metric(f"n{i}", {f"p{j}": (1, "1Gi") for j in range(30)}) for i in range(500)]
    body = json.dumps({"kind": "List", "items": items}).encode()
    async with embedded_daemon() as daemon:
        command = ["curl", "-fsSv", "--noproxy", "*", "--data-binary", "@-", f"{daemon.url}/v1/metrics"]
        ran = await anyio.run_process(command, input=body, stderr=subprocess.PIPE)
    assert b"100 Continue" in ran.stderr and json.loads(ran.stdout)["accepted"] == 500


async def test_a_burst_of_pushes_on_many_connections_is_taken_whole():
    async with embedded_daemon() as daemon:
        async with aiohttp.ClientSession(daemon.url, connector=aiohttp.TCPConnector(limit=400)) as daemon.http:
            answers = await asyncio.gather(*(post(daemon, "/v1/metrics", REPORT) for _ in range(1500)))
        assert Counter(status for status, _ in answers) == {200: 1500}


async def test_a_body_above_its_route_s_limit_is_refused_before_it_is_sent():
    limits_by_path = {route.path: route.max_body_bytes for route in all_routes() if route.method == "POST"}
    stated = {"/v1/metrics": 64, "/v1/objects": 512, "/v1/admission": 8, "/kube/filter": 2048, "/predicate": 256}
    assert {path: limits_by_path[path] / MEBIBYTE for path in stated} == stated
    async with embedded_daemon() as daemon:
        for path, limit in limits_by_path.items():
            request = head("POST", path.replace("{name}", "a"), f"Content-Length: {limit + 1}", "Expect: 100-continue")
            async with connected(daemon, request) as (reader, _):
                assert await status_from(reader) == 413, path


async def test_a_body_is_limited_while_it_arrives_and_after_decompression(budgets):
    async def endless():
        for _ in range(9):
            yield b" " * MEBIBYTE

    bomb = gzip.compress(b" " * MEBIBYTE) * 65
    async with embedded_daemon() as daemon:
        assert await post(daemon, "/v1/admission", endless()) == (413, '{"error":"the body is larger than 8 MiB"}')
        status, text = await post(daemon, "/onSessionOpen", bomb, Content_Encoding="gzip")
        assert status == 413 and "64 MiB" in text
        assert (await post(daemon, "/v1/metrics", gzip.compress(REPORT)[:-9], Content_Encoding="gzip"))[0] == 400
        assert (await post(daemon, "/v1/metrics", REPORT, Content_Encoding="gzip"))[0] == 400
        assert (await post(daemon, "/v1/metrics", REPORT, Content_Encoding="br"))[0] == 415
        assert [(budget.requests, budget.held_bytes) for budget in budgets.values()] == [(0, 0)] * len(Right)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("[" * 100_000, "nested too deeply"),
        ("a: " + "[" * 201 + "]" * 201, "deeper than 200"),
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)), "aliases add over"),
        ("a: &a [*a]", "aliases add over"),
        ("a: &a " + "x" * 100_000 + "\nb: [" + "*a," * 5000 + "]", "aliases add over"),
    ],
    ids=["JSON nesting", "YAML nesting", "doubling aliases", "a circular alias", "aliases of a long string"],
)
async def test_nesting_and_aliases(body, cause):
    async with embedded_daemon() as daemon:
        for path in ("/v1/metrics", "/v1/objects"):
            status, text = await post(daemon, path, body)
            assert status == 400 and cause in text


async def test_a_push_is_limited_in_objects_and_in_the_size_of_each():
    bare = {"apiVersion": "slo.koordinator.sh/v1alpha1", "kind": "NodeMetric", "metadata": {"name": "n1"}}
    async with embedded_daemon() as daemon:
        for items, cause in (([bare] * 50_001, "50,000"), ([bare | {"more": " " * 4 * MEBIBYTE}], "4 MiB")):
            status, text = await post(daemon, "/v1/metrics", json.dumps({"kind": "List", "items": items}))
            assert status == 400 and cause in text


async def test_headers_are_limited():
    async with embedded_daemon() as daemon:
        for request in (
            head("GET", "/" + "a" * 8200),
            head("GET", "/", "A: " + "a" * 8200),
            head("GET", "/", *(f"A{i}: a" for i in range(129))),
        ):
            async with connected(daemon, request) as (reader, _):
                assert await status_from(reader) == 400


async def test_connections_are_limited_and_come_back(monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 5)
    async with embedded_daemon() as daemon:
        async with AsyncExitStack() as stack:
            for _ in range(5):
                await stack.enter_async_context(connected(daemon))
            async with connected(daemon) as (reader, _):
                assert await status_from(reader) == 503
        await until(lambda: open_connections(daemon) == 0)
        assert (await daemon.get("/v1/status"))["server"]["listeners"][0]["connections"] == 1


async def test_one_address_has_only_a_share_of_the_connections(monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS_PER_PEER", 2)
    async with AsyncExitStack() as stack:
        monkeypatch.setattr("berthd.model.policy.server.Listener.is_loopback", False)
        policy = '[server]\nlisten = "127.0.0.1:0"\ninsecure = true\nanonymous = ["read"]'
        daemon = await stack.enter_async_context(embedded_daemon(policy))
        for _ in range(2):
            await stack.enter_async_context(connected(daemon))
        async with connected(daemon) as (reader, _):
            assert await status_from(reader) == 503


@pytest.mark.parametrize("sent", [b"", b"GET /healthz HTTP/1.1\r\nHost: "], ids=["nothing", "half a head"])
async def test_a_silent_connection_is_closed(monkeypatch, sent):
    monkeypatch.setattr(connections, "_IDLE_SECONDS", 0.1)
    async with embedded_daemon() as daemon, connected(daemon, sent) as (reader, _):
        assert await status_from(reader) == 0
        await until(lambda: open_connections(daemon) == 0)


@pytest.mark.parametrize("sent", [b"", b"\x16\x03\x01", head("GET", "/")], ids=["nothing", "a start", "plain HTTP"])
async def test_a_failed_handshake_gives_its_place_back(monkeypatch, tmp_path, sent):
    monkeypatch.setattr(connections, "_HANDSHAKE_SECONDS", 0.1)
    Authority(tmp_path).issue("berthd", "own")
    policy = '[server]\nlisten = "127.0.0.1:0"\ncert_file = "own.crt"\nkey_file = "own.key"'
    async with embedded_daemon(policy, tmp_path / "berthd.toml") as daemon, connected(daemon, sent) as (reader, _):
        assert await status_from(reader) == 0
        await until(lambda: open_connections(daemon) == 0)


async def test_a_body_that_stalls_or_is_abandoned_gives_its_room_back(monkeypatch, budgets):
    started = head("POST", "/v1/metrics", "Content-Length: 100") + b"{"
    async with embedded_daemon() as daemon:
        budget = budgets[Right.PUSH]
        async with connected(daemon, started):
            await until(lambda: (budget.requests, budget.held_bytes) == (1, 1))
        await until(lambda: (budget.requests, budget.held_bytes) == (0, 0))
        monkeypatch.setattr(limits, "GRACE_SECONDS", 0.1)
        async with connected(daemon, started) as (reader, _):
            assert await status_from(reader) == 408
        assert (budget.requests, budget.held_bytes) == (0, 0)


@pytest.mark.parametrize(("limit", "value"), [("max_requests", 1), ("max_bytes", 1000)])
async def test_a_full_budget_refuses_its_own_kind_only(budgets, limit, value):
    async with embedded_daemon() as daemon:
        setattr(budgets[Right.PUSH], limit, value)
        async with connected(daemon, head("POST", "/v1/metrics", "Content-Length: 1000") + b" " * 999):
            await until(lambda: budgets[Right.PUSH].held_bytes)
            async with daemon.http.post("/v1/metrics", data=REPORT) as reply:
                assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
            await daemon.put(node("n1"))
            await daemon.get("/v1/status")


async def test_a_reader_that_stops_is_cut_off_and_its_reply_is_dropped(monkeypatch, budgets):
    async def large(request):
        return json_reply("x" * 32 * MEBIBYTE)

    monkeypatch.setattr(app, "ROUTE_MAKERS", [lambda hub: [Route("GET", "/large", large, Right.READ, "")]])
    async with embedded_daemon() as daemon:
        assert len(await daemon.get("/large")) == 32 * MEBIBYTE
        monkeypatch.setattr(limits, "_SLOWEST_BYTES_PER_SECOND", 1 << 30)
        monkeypatch.setattr(limits, "GRACE_SECONDS", 0.5)
        with socket.create_connection(("127.0.0.1", int(daemon.url.rpartition(":")[2]))) as idle:
            idle.sendall(head("GET", "/large"))
            await until(lambda: budgets[Right.READ].held_bytes)
            await until(lambda: (budgets[Right.READ].held_bytes, open_connections(daemon)) == (0, 1))


async def test_streams_are_limited():
    async with embedded_daemon() as daemon, AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(daemon.http.get("/ws/v1/events/stream")) for _ in range(16)]
        assert [stream.status for stream in streams] == [200] * 15 + [503]


async def test_a_node_that_reports_too_often_slows_only_itself(tmp_path):
    (tmp_path / "tokens").write_text(f"n1 {'1' * 16}\nn2 {'2' * 16}")
    policy = (
        '[server]\nlisten = "127.0.0.1:0"\nanonymous = []\nclients = [{node_tokens_file = "tokens", rights = ["push"]}]'
    )
    async with embedded_daemon(policy, tmp_path / "berthd.toml") as daemon:

        async def push(number):
            report = json.dumps(node_metric(f"n{number}"))
            return (await post(daemon, "/v1/metrics", report, Authorization=f"Bearer {number * 16}"))[0]

        answers = Counter(await asyncio.gather(*(push("1") for _ in range(400))))
        assert set(answers) == {200, 429} and answers[200] >= 100
        assert await push("2") == 200


async def test_turns_let_other_work_in_between():
    turns, order = limits.TurnTaker(Pacer()), []

    async def push():
        await turns.turn(100)
        order.append("push")

    async def renew():
        for _ in range(5):
            await asyncio.sleep(0)
        order.append("renewal")

    await asyncio.gather(*(push() for _ in range(500)), renew())
    assert len(order) == 501 and order.index("renewal") < 50


async def test_large_bodies_never_share_a_round():
    turns, loop, order = limits.TurnTaker(Pacer()), asyncio.get_running_loop(), []

    async def push(body_bytes):
        await turns.turn(body_bytes)
        if body_bytes:
            order.append("push")
            loop.call_soon(order.append, "other work")

    await asyncio.gather(*(push(size) for size in [0] * 100 + [MEBIBYTE] * 5))
    assert order == ["push", "other work"] * 5


async def test_there_are_at_most_100_streams_from_all_addresses():
    async def stream_from(address):
        reader, writer = await asyncio.open_connection("127.0.0.1", URL(daemon.url).port, local_addr=(address, 0))
        stack.callback(writer.transport.abort)
        writer.write(head("GET", "/ws/v1/events/stream"))
        return await status_from(reader), writer

    async with embedded_daemon() as daemon, AsyncExitStack() as stack:
        streams = [await stream_from(f"127.0.0.{2 + number // 10}") for number in range(101)]
        assert [status for status, _ in streams] == [200] * 100 + [503]
        await daemon.get("/v1/status")
        streams[0][1].transport.abort()
        with anyio.fail_after(30):
            while (await stream_from("127.0.0.20"))[0] != 200:
                await anyio.sleep(0.1)


async def test_a_stream_s_reader_that_stops_is_cut_off_and_another_misses_nothing(monkeypatch):
    monkeypatch.setattr("berthd.web.events._STUCK_WRITE_SECONDS", 0.5)
    async with embedded_daemon() as daemon, daemon.http.get("/ws/v1/events/stream") as attentive:
        await attentive.content.readline()
        with socket.create_connection(("127.0.0.1", URL(daemon.url).port)) as stopped:
            stopped.sendall(head("GET", "/ws/v1/events/stream"))
            await until(lambda: open_connections(daemon) == 2)
            for number in range(2000):  # 60 MB, far more than the sockets' buffers hold
                subject = Subject("Pod", "default/p", f"{number:030000}")
                daemon.hub.send_event(KubeEvent(subject, "Informational", "", allocation=AllocationRequest("app", {})))
                assert int(json.loads(await attentive.content.readline())["objectID"][-4:]) == number
            await until(lambda: open_connections(daemon) == 1)


async def test_at_most_20_000_reports_wait_for_the_cache_and_none_of_them_is_lost(monkeypatch):
    def reports(count):
        return json.dumps({"kind": "List", "items": [node_metric(f"n{number}") for number in range(count)]})

    async with embedded_daemon() as daemon:
        with monkeypatch.context() as patch:
            inbox, offer = daemon.hub.inbox(CACHE), type(daemon.hub.inbox(CACHE)).offer
            patch.setattr(type(inbox), "offer", lambda self, message: self is not inbox and offer(self, message))
            patch.setattr("berthd.web.ingest._SETTLE_SECONDS", 0)
            assert [(await post(daemon, "/v1/metrics", reports(count)))[0] for count in (19_999, 1)] == [200, 200]
            async with daemon.http.post("/v1/metrics", data=REPORT) as reply:
                assert (reply.status, reply.headers["Retry-After"]) == (503, "5")
        await until(lambda: len(daemon.hub.snapshot.facts.unknown_nodes) == 19_999)
        assert (await post(daemon, "/v1/metrics", REPORT))[0] == 200


async def test_one_address_gets_a_burst_of_100_token_reviews_and_then_5_a_second(monkeypatch):
    clock, reviewed = SimpleNamespace(now=1000.0, thread_time=time.thread_time), []
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(limits, "time", clock)
    account = "system:serviceaccount:kube-system:agent"
    claims = base64.urlsafe_b64encode(json.dumps({"sub": account, "aud": ["berthd"], "exp": 2**32}).encode()).decode()

    async def review(request):
        reviewed.append(token := json.loads(request.body)["spec"]["token"])
        status = {"authenticated": token.endswith(".good"), "audiences": ["berthd"], "user": {"username": account}}
        return Reply(201, json.dumps({"status": status}).encode())

    async def statuses(*signatures, address="127.0.0.1"):
        found = []
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(local_addr=(address, 0))) as http:
            for signature in signatures:
                headers = {"Authorization": f"Bearer e30.{claims}.{signature}"}
                async with http.get(f"{daemon.url}/v1/status", headers=headers) as reply:
                    found.append(reply.status)
        return found

    clients = 'clients = [{ service_account = "kube-system/agent", rights = ["read"] }]'
    async with embedded_daemon(f'[server]\nlisten = "127.0.0.1:0"\nanonymous = []\n{clients}') as daemon:
        monkeypatch.setattr(daemon.hub.cluster, "send", review)
        assert await statuses("good", *range(120)) == [200] + [401] * 99 + [429] * 21
        assert len(reviewed) == 100
        assert await statuses("good") + await statuses("other", address="127.0.0.2") == [200, 401]
        clock.now += 1.01
        assert await statuses(*range(6)) == [401] * 5 + [429]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        pytest.param(["Content-Length: 1000000"], 401, id="no credential"),
        pytest.param(["Content-Length: 1048577", f"Authorization: Bearer {'1' * 16}"], 413, id="above a node's limit"),
        pytest.param(["Content-Length: 9", "Content-Encoding: br", f"Authorization: Bearer {'1' * 16}"], 415, id="br"),
    ],
)
async def test_a_refusal_does_not_wait_for_the_body_or_invite_it(tmp_path, budgets, headers, status):
    (tmp_path / "tokens").write_text(f"n1 {'1' * 16}")
    clients = 'clients = [{ node_tokens_file = "tokens", rights = ["push"] }]'
    policy = f'[server]\nlisten = "127.0.0.1:0"\nanonymous = []\n{clients}'
    async with embedded_daemon(policy, tmp_path / "berthd.toml") as daemon:
        async with connected(daemon, head("POST", "/v1/metrics", "Expect: 100-continue", *headers)) as (reader, _):
            assert await status_from(reader) == status
        assert (budgets[Right.PUSH].requests, budgets[Right.PUSH].held_bytes) == (0, 0)
