"""What every command shares: help, one-line refusals, and quiet ends."""

import json
import os
import signal
import subprocess
import sys
from functools import partial

import pytest

from berthd import __version__
from berthd.cli.commands import COMMANDS
from tests.support.commands import berthd
from tests.support.daemon import BERTHD
from tests.support.objects import node, pod


@pytest.mark.parametrize("word", ["--version", "-V", "version"])
def test_version(word):
    assert berthd(word) == (0, f"berthd {__version__}\n", "")


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_listed_and_has_help_with_examples(name):
    assert f"\n  {name} " in berthd("--help").out
    ran = berthd("help", name)
    assert ran.code == 0
    assert f"  berthd {name}" in ran.out.partition("Examples:")[2]


def test_help_loads_no_library():
    program = "import sys; from berthd.cli.main import main; main(['--help']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "aiohttp", "anyio", "msgspec", "rich", "yaml"}.intersection(loaded)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("explian", "unknown command 'explian'; did you mean explain"),
        ("plan x.json --confg", "No such option '--confg'. (Did you mean one of: '--config'"),
        ("plan x.json -o xml", "'xml' is not one of 'json', 'yaml', 'wide'. See berthd plan --help."),
        ("plan missing.json", "missing.json: No such file or directory"),
        ("plan broken.json", "broken.json: line 1, column 10: invalid JSON"),
        ("plan empty", "empty: this folder has no .json, .yaml, .yml file"),
        ("plan x.json --now noon", "--now: 'noon' is not an RFC 3339 time"),
        ("plan x.json --config bad.toml", "bad.toml: scheduler.stratgy: unknown key"),
        ("plan --config good.toml", "the policy names no cluster"),
        ("plan x.json --kubeconfig k", "give either files or --kubeconfig, not both"),
        ("plan x.json --server s", "give either --server or files, not both"),
        ("plan --now 2026-01-01T00:00:00Z", "a daemon has its own policy and clock"),
        ("plan --kubeconfig missing.conf", "missing.conf"),
        ("plan --drain n1", "a what-if is worked out here"),
        ("plan x.json --drain n2", "there is no node 'n2'"),
        ("plan x.json --add-node n1=0", "--add-node: 'n1=0' is not NODE or NODE=COUNT"),
        ("check-config bad.toml", "did you mean strategy?"),
        ("check-config", "Missing argument 'FILE'"),
        ("explain job q", "cannot explain 'job'"),
        ("explain pod", "explain pod needs a NAMESPACE/NAME"),
        ("explain pod a/b/c", "explain pod needs a NAMESPACE/NAME, not 'a/b/c'"),
        ("explain pod a/b -n c", "'a/b' is not in the namespace 'c'"),
        ("explain pod shop/wbe-0 -f x.json", "there is no pod 'shop/wbe-0'; did you mean shop/web-0?"),
        ("explain pod web-0 -f x.json", "there is no pod 'default/web-0'; did you mean shop/web-0?"),
        ("explain node n11 -f x.json", "there is no node 'n11'; did you mean n1?"),
        ("get nodes -n a -A", "give either --namespace or --all-namespaces, not both"),
        ("completion", "Choose from: bash, zsh, fish"),
        ("get pods", "`get pending` lists the pods that wait"),
        ("get events a", "get events takes no names"),
        ("describe pod a", "unknown command 'describe'; did you mean explain"),
        ("get nods", "cannot get 'nods' (valid: nodes, queues, pending, podgroups, preemptions, moves, events)"),
        ("get nodes -f x.json -l a=b,,", "cannot read the label selector at ','"),
        ("get queues -l a=b", "queues have no labels"),
        ("get nodes -f x.json --watch", "--watch follows a daemon"),
        ("status --server ftp://x", "--server: 'ftp://x' is not a URL"),
        ("status --server http://[", "is not a URL"),
    ],
)
def test_bad_input_gets_one_message(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BERTHD_SERVER", "not://asked")
    (tmp_path / "x.json").write_text(json.dumps([node("n1"), pod("shop/web-0")]))
    (tmp_path / "broken.json").write_text('{"kind": ]')
    (tmp_path / "bad.toml").write_text('[scheduler]\nstratgy = "pack"')
    (tmp_path / "good.toml").write_text("")
    (tmp_path / "empty").mkdir()
    assert message in berthd(*words.split()).refusal


def test_check_config_passes_warnings_on(tmp_path):
    (tmp_path / "colocation.json").write_text('{"enable": true, "enabel": true}')
    (tmp_path / "berthd.toml").write_text('[batch]\ncolocation_config = "colocation.json"')
    ran = berthd("check-config", tmp_path / "berthd.toml")
    assert (ran.code, "is valid" in ran.out, "enabel" in ran.err) == (0, True, True)
    ran = berthd("check-config", tmp_path / "berthd.toml", "--strict")
    assert (ran.code, "is valid" in ran.out, "--strict allows none" in ran.out) == (1, False, True)


def test_a_closed_pipe_ends_it_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    ran = subprocess.run([BERTHD, "--help"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ran.returncode, ran.stderr) == (141, b"")


def test_a_full_disk_gets_one_message():
    with open("/dev/full", "w") as full:
        ran = subprocess.run([BERTHD, "--help"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (ran.returncode, ran.stderr) == (1, "berthd: [Errno 28] No space left on device\n")


def test_ctrl_c_ends_it_quietly(tmp_path):
    os.mkfifo(tmp_path / "objects")
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs inherit "ignore"
    with subprocess.Popen([BERTHD, "plan", tmp_path / "objects"], stderr=subprocess.PIPE, preexec_fn=heed) as child:
        with open(tmp_path / "objects", "w"):  # opens once the command is reading
            child.send_signal(signal.SIGINT)
        assert (child.stderr.read(), child.wait(60)) == (b"", 130)


def test_standard_input_and_a_locale_without_unicode():
    objects = json.dumps([node("n\u00e9"), pod("web")]).encode("utf-16")
    ran = subprocess.run(
        [BERTHD, "plan", "-"], input=objects, capture_output=True, env={**os.environ, "PYTHONIOENCODING": "ascii"}
    )
    assert (ran.returncode, ran.stderr) == (0, b"")
    assert [b"default/web", b"n\\xe9", b"-"] in [line.split() for line in ran.stdout.splitlines()]
