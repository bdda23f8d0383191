"""The commands against a running daemon."""

import os
import socket
import subprocess

import pytest

from berthd.cli.main import main
from tests.support.certificates import Authority
from tests.support.commands import berthd
from tests.support.daemon import BERTHD
from tests.support.objects import node
from tests.support.process import free_port
from tests.support.showcase import serving, showcase
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with showcase(tmp_path_factory.mktemp("daemon")) as running:
        yield running


@pytest.fixture(autouse=True)
def _server(daemon, monkeypatch):
    monkeypatch.setenv("BERTHD_SERVER", daemon.url)


def test_status(daemon):
    ran = berthd("status")
    assert ["Role:", "leader"] in ran.rows
    assert "node shared-2 offers no batch capacity: its usage report is 2h" in ran.out
    assert "7 nodes (1 Cordoned, 6 Ready)" in ran.out
    assert "3 pending pods" in ran.out
    assert berthd("-o", "json", "status").json["nodes"] == berthd("status", "-o=json").json["nodes"] == 7


@pytest.mark.parametrize(
    ("words", "start"),
    [
        ("explain pod telco/upf-2", "telco/upf-2 is pending: 0/7 nodes are available."),
        (
            "explain pod lab/train-1",
            "lab/train-1 is gone: it was preempted on team-1 by search/index-0, from application",
        ),
        ("explain pod shop/web-2", "shop/web-2 is gone: the policy pack moved it off web-2"),
        ("plan", "Plan: 0 placed, 3 pending, 0 preemptions, 0 moves."),
    ],
)
def test_the_first_line_is_the_answer(words, start):
    assert berthd(*words.split()).out.startswith(start)


def test_lists():
    assert berthd("get", "preemptions").rows[1][1:] == ["search/index-0", "team-1", "root.search", "lab/train-1"]
    assert berthd("get", "moves").rows[1][1:6] == ["shop/web-2", "web-2", "web-1", "Succeeded", "pack"]
    assert berthd("get", "moves", "-n", "lab").err == "Nothing matches.\n"
    assert {each["subject"] for each in berthd("get", "events", "-l", "app=etl", "-o", "json").json["items"]} == {
        "data/etl-0",
        "data/etl-1",
    }
    assert ["0", "telco/upf-0", "(predicted)", "4", "2-5"] in berthd("explain", "node", "telco-1").rows


def test_the_daemons_refusal_is_passed_on():
    assert berthd("explain", "node", "web1").refusal.startswith("there is no node 'web1'; did you mean web-1")
    assert berthd("explain", "node", "a b?#%\udcff").refusal.startswith("there is no node 'a b?#%")


def test_an_unreachable_server_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert berthd("status", "-s", address).refusal == f"cannot reach berthd at http://{address}: Connection refused"


def test_the_wrong_scheme_or_path_is_pointed_out(daemon):
    assert "does it use http" in berthd("status", "-s", daemon.url.replace("http", "https")).refusal
    assert "no route" in berthd("status", "-s", f"{daemon.url}/elsewhere").refusal


def test_a_token(tmp_path):
    (tmp_path / "token").write_text("a-token-of-a-good-length-for-reading\r\n")
    access = 'anonymous = []\n[[server.clients]]\nrights = ["read"]\ntoken_file = "token"'
    with serving(tmp_path, "", server=access) as guarded:
        assert "give --token-file" in berthd("status", "-s", guarded.url).refusal
        assert berthd("status", "-s", guarded.url, "--token-file", tmp_path / "token").code == 0


def test_tls_with_a_client_certificate(tmp_path):
    authority, port = Authority(tmp_path), free_port()
    (served, served_key), (mine, my_key) = authority.issue("server"), authority.issue("ann")
    access = f"""clients = [{{ common_name = "ann", rights = ["read"] }}]
[[server.listeners]]
listen = "127.0.0.1:{port}"
anonymous = []
cert_file = "{served}"
key_file = "{served_key}"
client_ca_file = "ca.crt"
"""
    ask, trust = ("status", "-s", f"https://127.0.0.1:{port}"), ("--certificate-authority", tmp_path / "ca.crt")
    with serving(tmp_path, "", server=access):
        assert "name its CA with --certificate-authority" in berthd(*ask).refusal
        assert "give --token-file or --client-certificate" in berthd(*ask, *trust).refusal
        assert "does it use https?" in berthd("status", "-s", f"127.0.0.1:{port}").refusal
        assert ["Role:", "leader"] in berthd(*ask, *trust, "--client-certificate", mine, "--client-key", my_key).rows


def test_watch_prints_changes_and_outlasts_a_restart(tmp_path):
    output = tmp_path / "output"
    with serving(tmp_path, "") as watched, output.open("w") as file:
        watched.post("/v1/objects", [node("first")])
        child = subprocess.Popen([BERTHD, "get", "nodes", "-w", "-s", watched.url], stdout=file, stderr=file)
        try:
            eventually(lambda: "first" in output.read_text(), "the first row")
            watched.kill()
            eventually(lambda: "trying on" in output.read_text(), "the warning")
            watched.launch()
            watched.wait_ready()
            watched.post("/v1/objects", [node("second")])
            eventually(lambda: "second" in output.read_text(), "the second row")
        finally:
            child.kill()
            child.wait()
    assert [line.split()[0] for line in output.read_text().splitlines()] == ["NAME", "first", "berthd:", "second"]


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("berthd ex", ["explain"]),
        ("berthd get p", ["pending", "podgroups", "preemptions"]),
        ("berthd get nodes --wa", ["--watch"]),
        ("berthd get nodes -o ", ["json", "yaml", "wide"]),
        ("berthd explain node web", ["web-1", "web-2"]),
        ("berthd explain pod te", ["telco/upf-2"]),
        ("berthd explain -n data pod ", ["etl-1"]),
        ("berthd plan --config ", [""]),
    ],
)
def test_completion(line, offered, monkeypatch, capfd):
    words = {"_BERTHD_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    for name, value in words.items():
        monkeypatch.setenv(name, value)
    assert main([]) == 0
    assert [each.partition(",")[2] for each in capfd.readouterr().out.split()] == offered


def test_the_bash_script_completes():
    program = "source <(berthd completion bash); COMP_WORDS=(berthd sta) COMP_CWORD=1; _berthd_completion berthd"
    environment = {**os.environ, "PATH": f"{os.path.dirname(BERTHD)}:{os.environ['PATH']}"}
    ran = subprocess.run(["bash", "-c", program + '; echo "${COMPREPLY[@]}"'], env=environment, capture_output=True)
    assert ran.stdout == b"status\n"
