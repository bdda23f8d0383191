"""`berthd serve` as systemd runs it: notifications on a real socket, signals, reloads and logs."""

import json
import logging
import os
import signal
import socket
import time
import uuid

import pytest

from berthd.cli.logs import JsonFormatter, TextFormatter
from tests.support.calls import call
from tests.support.daemon import BERTHD, run_berthd
from tests.support.objects import node, pod
from tests.support.process import Process, free_port
from tests.support.showcase import QUEUES, serving
from tests.support.waiting import eventually


class Manager:
    """systemd's end of the notify socket."""

    def __init__(self, address):
        self.environment, self.heard = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "400000"}, []
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(address.replace("@", "\0"))
        self.socket.settimeout(60)

    def wait_for(self, start):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            self.heard.append(message := self.socket.recv(4096).decode())
            if message.startswith(start):
                return message
        raise AssertionError(f"no {start} among {set(self.heard)}")


@pytest.fixture
def start(tmp_path):
    started = []

    def started_daemon(policy, address, *flags):
        manager, port = Manager(address), free_port()
        (tmp_path / "berthd.toml").write_text(
            f'{policy}\n[server]\nlisten = "127.0.0.1:{port}"\nanonymous = ["read", "write"]'
        )
        command = [BERTHD, "serve", "--config", "berthd.toml", *flags]
        started.append((daemon := Process(command, tmp_path / "log", manager.environment), manager))
        return daemon, manager, port

    yield started_daemon
    for daemon, manager in started:
        daemon.kill()
        manager.socket.close()


def test_a_life_under_systemd(start, tmp_path_factory):
    daemon, manager, port = start("", str(tmp_path_factory.mktemp("n") / "s"), "--log-format=json")
    manager.wait_for("READY=1")
    assert call(port, "GET", "/readyz")[0] == 200
    call(port, "POST", "/v1/objects", node("n1"))
    manager.wait_for("STATUS=leading, 1 nodes")
    for _ in range(3):
        manager.wait_for("WATCHDOG=1")
    before = time.monotonic_ns() // 1000
    daemon.signal(signal.SIGHUP)
    assert int(manager.wait_for("RELOADING=1\nMONOTONIC_USEC=").rpartition("=")[2]) >= before
    manager.wait_for("READY=1")
    daemon.signal(signal.SIGTERM)
    manager.wait_for("STOPPING=1")
    assert daemon.child.wait(60) == 0
    entries = [json.loads(line) for line in daemon.log.splitlines()]
    assert {entry["level"] for entry in entries} == {"info"} and entries[-1]["message"] == "stopped"


def test_without_its_api_server_it_is_alive_but_not_ready_and_stops_cleanly(start, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        kubeconfig = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"https://127.0.0.1:{deaf.getsockname()[1]}"}}],
            "users": [{"name": "c", "user": {"token": "secret-token"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
        daemon, manager, port = start('[cluster]\nkubeconfig = "kubeconfig"', f"@{uuid.uuid4()}", "--log-level=debug")
        manager.wait_for("STATUS=listing the cluster")
        daemon.signal(signal.SIGHUP)
        eventually(lambda: "reloaded" in daemon.log, "the reload")
        for _ in range(15):
            manager.wait_for("WATCHDOG=1")
        assert [call(port, "GET", path)[0] for path in ("/healthz", "/readyz", "/metrics")] == [200, 503, 200]
        assert "READY=1" not in manager.heard
        assert "secret-token" not in daemon.log + call(port, "GET", "/v1/status")[1]
        assert daemon.stop() == 0


def test_an_address_in_use_is_one_message(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        (tmp_path / "p.toml").write_text(f'[server]\nlisten = "{address}"')
        ran = run_berthd("serve", "--config", tmp_path / "p.toml")
    assert (ran.returncode, ran.stderr) == (2, f"berthd: cannot listen on {address}: Address already in use\n")


def test_a_reload_takes_all_or_nothing_and_names_what_needs_a_restart(tmp_path):
    policy, queues = tmp_path / "served.toml", tmp_path / "queues.yaml"
    with serving(tmp_path, '[queues]\nfile = "queues.yaml"') as daemon:

        def reload(counter):
            before = daemon.get("/v1/status")["reload"][counter]
            daemon.signal(signal.SIGHUP)
            eventually(lambda: daemon.get("/v1/status")["reload"][counter] > before, f"a reload that {counter}")
            return " ".join(daemon.get("/v1/status")["problems"])

        def is_bound():
            return daemon.get("/v1/pods/default/p")["state"] == "bound"

        daemon.post(
            "/v1/objects", [node("n1"), pod("p", schedulerName="other", meta={"labels": {"queue": "root.default"}})]
        )
        good = '[scheduler]\nnames = ["other"]\n' + policy.read_text()
        policy.write_text(good)
        queues.write_text("partitions: [")
        assert "the last good policy stays" in (problems := reload("failed")) and "queues.yaml" in problems
        assert "berthd_reload_failed 1.0" in daemon.get("/metrics").decode()
        assert "queues.yaml" in run_berthd("status", "--server", daemon.url).stdout

        queues.write_text(QUEUES.replace("research", "studies"))
        policy.write_text(good.replace("names", "name"))
        assert "scheduler.name: unknown key" in reload("failed")
        policy.unlink()
        assert "No such file" in reload("failed")
        os.mkfifo(policy)
        assert "only a regular file" in reload("failed")
        policy.unlink()
        assert not is_bound() and "studies" not in json.dumps(daemon.get("/v1/queues"))

        policy.write_text(good.replace(str(daemon.port), str(free_port())) + '\n[election]\nname = "new"')
        assert "until a restart: server.listen, election.name" in reload("succeeded")
        assert "studies" in json.dumps(daemon.get("/v1/queues"))
        eventually(is_bound, "the new policy to place the pod")
        policy.write_text(good)
        assert "reload" not in (problems := reload("succeeded")) and "restart" not in problems


def test_no_message_forges_a_line_and_the_journal_gets_priorities():
    record = logging.makeLogRecord(
        {"msg": "a\n<0>b\x1b[2J", "levelno": logging.WARNING, "levelname": "WARNING", "created": 0}
    )
    assert TextFormatter(for_journal=True).format(record) == "<4>a\\n<0>b\\x1b[2J"
    assert TextFormatter(for_journal=False).format(record) == "1970-01-01T00:00:00.000Z WARNING a\\n<0>b\\x1b[2J"
    assert (line := JsonFormatter().format(record)).isprintable() and json.loads(line)["message"] == record.msg
