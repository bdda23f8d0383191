"""The real `berthd serve`, as a child process on a test's control plane."""

import json
import re
import signal
import subprocess
import sys
import tomllib
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from tests.support.process import Process, free_port
from tests.support.waiting import eventually

BERTHD = str(Path(sys.executable).with_name("berthd"))


class Berthd(Process):
    """`policy` is the policy file's text. Unless it says otherwise, berthd listens on a free port and acts as its own
    service account under the shipped RBAC. `files` (name to text) are put beside the policy. With `is_open`, its first
    listener asks for no credential.
    """

    def __init__(
        self, cluster, policy="", *flags, files=None, kubeconfig=None, environment=None, wait=True, is_open=True
    ):
        self.is_open = is_open
        self.cluster, self.port = cluster, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.kubeconfig = kubeconfig or cluster.kubeconfig()
        self.directory = cluster.new_path("berthd", "d")
        self.directory.mkdir()
        self.policy_path = self.directory / "berthd.toml"
        self.write_policy(policy, files)
        command = [BERTHD, "serve", "--config", self.policy_path, *flags]
        super().__init__(command, self.directory / f"{self.directory.stem}.log", environment)
        cluster.processes.append(self)
        if wait:
            self.wait_ready()

    def write_policy(self, policy, files=None):
        for name, text in (files or {}).items():
            (self.directory / name).write_text(text)
        policy = _with_default(policy, "server", "listen", f"127.0.0.1:{self.port}")
        if self.is_open and not re.search(r"(?m)^\[server\][^\[]*^rights", policy):
            policy = _with_default(policy, "server", "anonymous", ["read", "push", "write"])
        self.policy_path.write_text(_with_default(policy, "cluster", "kubeconfig", str(self.kubeconfig)))

    def reload(self, policy, files=None):
        self.write_policy(policy, files)
        self.signal(signal.SIGHUP)

    def wait_ready(self, timeout=90):
        eventually(lambda: self.check_running() or self.request("GET", "/readyz")[0] == 200, "/readyz", timeout)

    def restart(self):
        """Start again, after `kill -9` if it still runs. A lone berthd is spared the wait for its old Lease."""
        self.kill()
        if not any(isinstance(other, Berthd) and other.running for other in self.cluster.processes):
            for lease in self.cluster.list("leases", "kube-system"):
                if lease["metadata"]["name"].startswith("berthd"):
                    self.cluster.delete("leases", f"kube-system/{lease['metadata']['name']}")
        self.launch()
        self.wait_ready()

    def request(self, method, path, body=None, headers=None):
        """The status, or 0 if there was no reply, and the body: parsed if it is JSON, else as text."""
        payload = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        try:
            with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
                connection.request(method, path, payload, {"Content-Type": "application/json", **(headers or {})})
                reply = connection.getresponse()
                text = reply.read().decode()
        except (OSError, HTTPException) as error:
            return 0, repr(error)
        return reply.status, json.loads(text) if text and "json" in reply.getheader("Content-Type", "") else text

    def get(self, path):
        return self._succeed("GET", path)

    def post(self, path, body):
        return self._succeed("POST", path, body)

    def status(self):
        return self.get("/v1/status")

    def metric(self, name):
        """The sum of the samples in /metrics of `name`, or of one series, `name{label="value"}`."""
        samples = (line.rpartition(" ") for line in self.get("/metrics").splitlines() if not line.startswith("#"))
        return sum(float(value) for series, _, value in samples if name in (series, series.partition("{")[0]))

    def _succeed(self, method, path, body=None):
        status, reply = self.request(method, path, body)
        assert 200 <= status < 300, f"{method} {path}: {status} {reply}"
        return reply


def run_berthd(*arguments, stdin=None):
    """Another berthd command, to its end: `.returncode`, `.stdout`, `.stderr`."""
    return subprocess.run([BERTHD, *map(str, arguments)], input=stdin, capture_output=True, text=True, timeout=120)


def _with_default(policy, table, key, value):
    try:
        if key in tomllib.loads(policy).get(table, {}):
            return policy
    except tomllib.TOMLDecodeError:
        return policy  # A test of a broken policy.
    line = f"{key} = {json.dumps(value)}"
    policy, found = re.subn(rf"(?m)^\s*\[{table}\].*$", lambda header: f"{header[0]}\n{line}", policy, count=1)
    return policy if found else f"{policy}\n[{table}]\n{line}\n"
