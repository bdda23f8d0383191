"""The agent against real HTTP servers on loopback, which answer as each test tells them to."""

import datetime
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import time
import uuid
from contextlib import asynccontextmanager

import anyio
import msgspec
import pytest
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from berthd.agent import push
from berthd.agent.batch_pods import KnownBatchPods
from berthd.agent.node import LocalNode
from berthd.agent.push import parse_retry_after, parse_server, push_to_server, retry_seconds
from berthd.agent.service import Agent
from berthd.model.batch.push import BatchPod, NodeOrders, PushReply
from berthd.model.formats.credentials import ClientCredentials
from berthd.model.formats.errors import BadInput
from berthd.model.formats.times import parse_time
from tests.support.node_tree import GI, write
from tests.support.process import free_port

BERTHD = [sys.executable, "-c", "import sys; from berthd.cli.main import main; sys.exit(main())"]
QUICK = NodeOrders(0.2, 1)


class Receiver:
    def __init__(self, host="127.0.0.1", port=0, orders=QUICK):
        self.socket = socket.socket()
        self.socket.bind((host, port))  # connections are refused until it serves
        self.port = self.socket.getsockname()[1]
        self.url = f"http://{host}:{self.port}"
        self.orders = orders
        self.answers = []
        self.pushes, self.requests, self.times = [], [], []

    async def _handle(self, request):
        self.pushes.append({item["kind"]: item for item in json.loads(await request.read())["items"]})
        self.requests.append(request)
        self.times.append(time.monotonic())
        return (
            self.answers.pop(0) if self.answers else web.Response(body=msgspec.json.encode(PushReply(2, self.orders)))
        )

    @asynccontextmanager
    async def serving(self, tls=None):
        app = web.Application()
        app.router.add_post("/v1/metrics", self._handle)
        runner = web.AppRunner(app)
        await runner.setup()
        await web.SockSite(runner, self.socket, ssl_context=tls).start()
        try:
            yield self
        finally:
            with anyio.CancelScope(shield=True):
                await runner.cleanup()


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.02)


@asynccontextmanager
async def pushing(tree, *urls, credentials=None):
    agent = Agent(LocalNode("n", tree.roots), None)
    agent.apply_orders(QUICK)
    for _ in range(2):
        agent.step(time.monotonic())
    async with anyio.create_task_group() as tasks:
        for url in urls:
            tasks.start_soon(push_to_server, parse_server(url), credentials or ClientCredentials(), agent)
        yield agent
        tasks.cancel_scope.cancel()


def resolving(monkeypatch, addresses):
    async def resolve(_):
        if not addresses:
            raise socket.gaierror("no such name")
        return set(addresses)

    monkeypatch.setattr(push, "resolve", resolve)


async def test_a_server_that_is_down_holds_up_no_other_and_gets_a_report_when_it_comes(tree, caplog):
    late = Receiver()
    async with Receiver().serving() as early, pushing(tree, late.url, early.url):
        await until(lambda: len(early.pushes) >= 4)
        async with late.serving():
            await until(lambda: late.pushes)
    assert list(late.pushes[0]) == ["NodeMetric", "NodeTopology"]
    assert late.requests[0].content_type == "application/json"
    assert caplog.text.count(f"cannot push to {late.url}") == 1


async def test_a_change_is_pushed_without_waiting_for_the_interval(tree):
    async with Receiver(orders=NodeOrders(3600, 3600)).serving() as server, pushing(tree, server.url) as agent:
        await until(lambda: agent.interval_seconds == 3600)
        tree.add_pod("new", "shop", "new")
        agent.step(time.monotonic())
        await until(lambda: len(server.pushes) == 2)
    assert list(server.pushes[1]) == ["NodeTopology"]
    assert server.pushes[1]["NodeTopology"]["spec"]["podUids"] == ["new"]


async def test_every_address_of_a_name_is_reached_as_they_come_and_go(tree, monkeypatch, caplog):
    first = Receiver()
    second = Receiver("127.0.0.2", first.port)
    addresses = []
    resolving(monkeypatch, addresses)
    async with first.serving(), second.serving(), pushing(tree, f"http://berthd.test:{first.port}"):
        await until(lambda: "cannot resolve" in caplog.text)
        addresses[:] = ["127.0.0.1", "127.0.0.2"]
        await until(lambda: first.pushes and second.pushes)
        addresses[:] = ["127.0.0.2"]
        await until(lambda: len(second.pushes) > len(first.pushes) + 3)
        addresses.clear()
        seen = len(second.pushes)
        await until(lambda: len(second.pushes) > seen + 2)
    assert second.requests[0].host == f"berthd.test:{first.port}"


async def test_bad_answers_are_named_and_outlived(tree, caplog):
    async with Receiver().serving() as elsewhere, Receiver().serving() as server:
        server.answers = [
            web.Response(status=429, headers={"Retry-After": "1"}),
            web.Response(status=400, text="no such\x1b[2J node"),
            web.Response(status=307, headers={"Location": f"{elsewhere.url}/v1/metrics"}),
            web.Response(text="<html>"),
            web.Response(text='{"orders": {"reportIntervalSeconds": -1}}'),
            web.Response(body=b" " * (2 << 20)),
        ]
        async with pushing(tree, server.url):
            await until(lambda: len(server.pushes) >= 8)
    assert server.times[1] - server.times[0] >= 1  # a lower bound, which load cannot break
    assert elsewhere.pushes == []
    for words in ("HTTP 429", "no such\\x1b[2J node", "HTTP 307", "not berthd's", "reportIntervalSeconds", "1 MiB"):
        assert words in caplog.text


def self_signed(path, name):
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write(path, (certificate.public_bytes(pem) + secret).decode())
    return str(path)


async def test_tls_checks_the_name_and_follows_rotated_credentials(tree, tmp_path, monkeypatch, caplog):
    served, trusted = self_signed(tmp_path / "server.pem", "berthd.test"), self_signed(tmp_path / "good.pem", "n")
    client, token = self_signed(tmp_path / "client.pem", "stranger"), tmp_path / "token"
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=trusted)
    tls.load_cert_chain(served)
    tls.verify_mode = ssl.CERT_REQUIRED
    write(token, "first\n")
    resolving(monkeypatch, ["127.0.0.1"])
    async with Receiver().serving(tls) as server:
        urls = [f"https://{name}:{server.port}" for name in ("berthd.test", "other.test")]
        async with pushing(tree, *urls, credentials=ClientCredentials(str(token), served, client)):
            await until(lambda: all(f"cannot push to {url}" in caplog.text for url in urls))
            assert server.pushes == []
            write(tmp_path / "client.pem", (tmp_path / "good.pem").read_text())
            await until(lambda: server.pushes)
            write(token, "\ufeffsecond\r\n")
            await until(lambda: server.requests[-1].headers["Authorization"] == "Bearer second")
    assert server.requests[0].headers["Authorization"] == "Bearer first"
    assert {request.host for request in server.requests} == {f"berthd.test:{server.port}"}


async def test_a_clock_that_jumps_moves_the_time_and_nothing_else(tree, monkeypatch, caplog):
    agent = Agent(LocalNode("n", tree.roots), None)
    agent.step(time.monotonic() - 5)
    agent.step(time.monotonic())
    before = json.loads(agent.body(True))["items"][0]["status"]
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() - 7200)
    agent.step(time.monotonic() - 5)  # too soon for a new sample
    after = json.loads(agent.body(True))["items"][0]["status"]
    assert parse_time(before.pop("updateTime")) - parse_time(after.pop("updateTime")) == pytest.approx(7200, abs=60)
    assert before == after
    assert "the clock jumped" in caplog.text


async def test_the_program_limits_suppresses_stops_and_undoes(tree):
    tree.add_pod("job", "jobs", "job", qos="besteffort", cpu_milli=4000)
    tree.add_pod("web", "shop", "web", cpu_milli=500)
    orders = NodeOrders(0.4, 1, (BatchPod("job", "jobs", "job", 1000, 3000, GI),), 65)
    command = [*BERTHD, "agent", "--node", "n", *tree.flags()]
    with tree.running():
        async with Receiver(orders=orders).serving() as server:
            with subprocess.Popen([*command, "--server", server.url, "--enforce"]) as process:
                try:
                    await until(lambda: tree.memory_limit_bytes("job") == GI)
                    tree.set_use("web", cpu_milli=6000)
                    await until(lambda: (tree.cpu_limit_milli("job") or 3000) < 100)
                finally:
                    process.send_signal(signal.SIGTERM)
    assert (process.returncode, tree.cpu_limit_milli("job")) == (0, 3000)
    undone = subprocess.run([*command, "--undo"], capture_output=True, text=True, check=True)
    assert undone.stdout == "Settings restored: 3. Failed: 0.\n"
    assert (tree.cpu_weight("job"), tree.cpu_limit_milli("job"), tree.memory_limit_bytes("job")) == (1, None, None)


def test_after_a_reboot_systemd_hears_of_readiness_once_the_known_pods_are_limited(tree, tmp_path):
    tree.add_pod("job", "jobs", "job", qos="besteffort")
    (state := tmp_path / "agent-state").mkdir()
    known = KnownBatchPods(str(state))
    known.update((BatchPod("job", "jobs", "job", 1000, 3000, GI),), {"job": None})
    known.save()
    flags = [*tree.flags(), "--state-dir", state, "--server", f"http://127.0.0.1:{free_port()}", "--enforce"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0{(name := uuid.uuid4())}")
        manager.settimeout(60)
        environment = os.environ | {"NOTIFY_SOCKET": f"@{name}"}
        with subprocess.Popen([*BERTHD, "agent", "--node", "n", *flags], env=environment) as process:
            try:
                assert (manager.recv(64), tree.memory_limit_bytes("job")) == (b"READY=1", GI)
            finally:
                process.terminate()


def test_without_enforce_orders_change_no_cgroup(tree):
    tree.add_pod("job", "jobs", "job", qos="besteffort")
    agent = Agent(LocalNode("n", tree.roots), None)
    agent.step(0)
    agent.apply_orders(NodeOrders(10, 100, (BatchPod("job", "jobs", "job", 1000, 3000, GI),), 0))
    agent.step(5)
    assert (tree.cpu_limit_milli("job"), tree.memory_limit_bytes("job")) == (None, None)


def test_retries_back_off_with_jitter_to_under_one_interval():
    assert [retry_seconds(failures, 10, 0, 1) for failures in (0, 1, 2, 5, 10**9)] == [0.5, 1, 2, 9, 9]
    assert (retry_seconds(9, 600, 0, 0), retry_seconds(9, 600, 0, 1), retry_seconds(0, 10, 20, 0)) == (15, 30, 20.25)


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("7", 7), ("9" * 400, 300), ("Thu, 01 Jan 1970 00:01:00 GMT", 50), ("", 0), ("-1", 0), ("nan", 0), ("²", 0)],
    ids=range(7),
)
def test_retry_after(header, seconds):
    assert parse_retry_after(header, now=10) == seconds


@pytest.mark.parametrize("text", ["http://a:1", "http://a:1/", "http://a:1/v1/metrics"])
def test_server_urls(text):
    assert str(parse_server(text)) == "http://a:1/v1/metrics"


@pytest.mark.parametrize(
    "text", ["", "a:1", "ftp://a", "http://", "http://a:x", "http://[", "http://u:p@a", "http://a..b"]
)
def test_bad_server_urls(text):
    with pytest.raises(BadInput, match="--server"):
        parse_server(text)
