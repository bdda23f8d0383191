"""The lab's node and API server, as tests use them. `scripts/lab test` runs them inside the lab's network namespace."""

import http.client
import json
import os
import shlex
import subprocess
import time
from pathlib import Path

import yaml

from tests.support.api import Api, ApiError

NODE = "node1"
PATIENCE_SECONDS = 600
"""Emulation is some twenty times slower than hardware, and slower still on a busy machine."""

BERTHD = "/opt/berthd/bin/berthd"
POLICY, BASE_POLICY = "/etc/berthd/berthd.toml", "/root/base-policy.toml"
KUBELET_CONFIG = "/var/lib/kubelet/config.yaml"


def lab_directory():
    return Path(os.environ["BERTHD_LAB"])


def until(condition, what, timeout=PATIENCE_SECONDS):
    """Returns the first true value of `condition()`. It asks once a second, since asking costs the node CPU."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"waited {timeout}s for {what}"
        time.sleep(1)
    return outcome


def kubectl(*arguments):
    return subprocess.run(["kubectl", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


class LabCluster(Api):
    """The API server, with an administrator's rights."""

    def __init__(self):
        if not kubectl("-n", "kube-system", "get", "serviceaccount", "lab", "--ignore-not-found"):
            kubectl("-n", "kube-system", "create", "serviceaccount", "lab")
            kubectl(
                "create", "clusterrolebinding", "lab", "--clusterrole=cluster-admin", "--serviceaccount=kube-system:lab"
            )
        token = kubectl("-n", "kube-system", "create", "token", "lab", "--duration=24h").strip()
        super().__init__(6443, lab_directory() / "kubernetes/pki/ca.crt", token)

    def _connect(self, timeout=PATIENCE_SECONDS):
        return http.client.HTTPSConnection("10.77.0.1", self.port, context=self.tls, timeout=timeout)

    def pods(self, **query):
        """The pods of the namespace `default`, by name."""
        return {pod["metadata"]["name"]: pod for pod in self.list("pods", "default", **query)}

    def wait_phase(self, name, phase="Running"):
        """Returns the pod, and fails as soon as it has ended in another phase."""

        def reached():
            pod = self.get("pods", name)
            assert pod["status"]["phase"] in (phase, "Pending", "Running"), pod["status"]
            return pod if pod["status"]["phase"] == phase else None

        return until(reached, f"pod {name} to be {phase}")

    def wait_unschedulable(self, name, words=""):
        def refused():
            pod = self.get("pods", name)
            assert "nodeName" not in pod["spec"], f"{name} was bound"
            return (condition := scheduling_refusal(pod)) and words in condition["message"] and condition

        return until(refused, f"pod {name} to be refused with {words!r}")

    def logs(self, name, container="c0"):
        """What the container has written, or nothing if it has not started."""
        try:
            return self.call("GET", f"{self.path('pods', name)}/log?container={container}")
        except ApiError as error:
            if error.status != 400:
                raise
            return ""

    def allocatable(self):
        return self.get("nodes", NODE)["status"]["allocatable"]

    def events(self, name, reason):
        return self.list("events", "", fieldSelector=f"involvedObject.name={name},reason={reason}")

    def wipe(self):
        """Removes the workloads of the namespace `default`, and waits until the kubelet has ended their pods."""
        for kind in ("deployments", "replicasets", "jobs", "poddisruptionbudgets"):
            self.call("DELETE", self.path(kind, "default/"), {"propagationPolicy": "Background"})

        def is_empty():
            self.call("DELETE", self.path("pods", "default/"), {"gracePeriodSeconds": 1})
            return not self.pods()

        until(is_empty, "the pods to end")


def scheduling_refusal(pod):
    conditions = pod["status"].get("conditions", ())
    return next((found for found in conditions if (found["type"], found["status"]) == ("PodScheduled", "False")), None)


class LabNode:
    """The emulated machine, which runs the kubelet, berthd and its agent."""

    def attempt(self, script, stdin=""):
        """Runs a shell script as root, in the checkout."""
        command = ["ssh", "-F", lab_directory() / "ssh_config", NODE, f"cd berthd && bash -ec {shlex.quote(script)}"]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=6 * PATIENCE_SECONDS)

    def run(self, script, stdin=""):
        """Returns the output of a script that must succeed."""
        __tracebackhide__ = True
        ran = self.attempt(script, stdin)
        assert ran.returncode == 0, f"{script}\nexited {ran.returncode}:\n{ran.stdout}{ran.stderr}"
        return ran.stdout.strip()

    def write(self, path, text):
        self.run(f"cat > {path}", text)

    def get(self, route):
        """Returns the JSON that berthd answers. curl starts much sooner than berthd's own commands do here."""
        token = "$(cat /etc/berthd/credentials/admin.token)"
        return json.loads(self.run(f'curl -sSf -H "Authorization: Bearer {token}" http://127.0.0.1:8713{route}'))

    def berthd(self, arguments):
        return self.run(f"BERTHD_TOKEN_FILE=/etc/berthd/credentials/admin.token {BERTHD} {arguments}")

    def set_policy(self, more=""):
        """Reloads berthd with the guide's policy, followed by `more`."""
        self.run(f"cat {BASE_POLICY} - > {POLICY} && systemctl reload berthd", f"\n{more}\n")

    def unit(self, name, field):
        return self.run(f"systemctl show {name} --value -p {field}")

    def wait_leading(self):
        until(lambda: self.unit("berthd", "StatusText").startswith("leading"), "berthd to lead")

    def wait_reported(self, policy="single-numa-node", scope="container"):
        """Waits until berthd has a topology report of a kubelet with these settings."""

        def is_reported():
            topology = self.get(f"/v1/nodes/{NODE}")["topology"] or {}
            return (topology.get("policy"), topology.get("scope")) == (policy, scope)

        until(is_reported, "the agent's report")

    def configure_kubelet(self, **changes):
        """Restarts the kubelet with the lab's settings and these changes. The node must have no pods."""
        settings = yaml.safe_load((Path(__file__).parents[2] / f"scripts/node_lab/guest{KUBELET_CONFIG}").read_text())
        self.write(KUBELET_CONFIG, yaml.safe_dump(settings | changes))
        self.run("systemctl stop kubelet; rm -f /var/lib/kubelet/{cpu,memory}_manager_state")
        self.restart_kubelet()

    def restart_kubelet(self):
        """Returns once the new kubelet has admitted the node's pods again."""
        self.run("systemctl restart kubelet")
        log = f"journalctl -q _SYSTEMD_INVOCATION_ID={self.unit('kubelet', 'InvocationID')}"
        until(lambda: self.attempt(f"{log} -g 'Starting reconciler|Reconciler: start to sync'").stdout, "the kubelet")

    def slice_of(self, pod):
        """The directory of a BestEffort pod's cgroup, such as a batch pod's."""
        uid = pod["metadata"]["uid"].replace("-", "_")
        return f"/sys/fs/cgroup/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{uid}.slice"

    def limits_of(self, pod):
        """The contents of a BestEffort pod's `cpu.max` and `memory.max`."""
        return tuple(self.run(f"cat {self.slice_of(pod)}/{{cpu.max,memory.max}}").splitlines())

    def limit_and_start_seconds(self, pod):
        """How long after a batch pod's slice was made it had its memory limit, and its sandbox.

        systemd writes a file for each of these. Containers start after the sandbox.
        """
        cgroup = self.slice_of(pod)
        unit = cgroup.rpartition("/")[2]
        files = f"{unit} {unit}.d/50-MemoryMax.conf $(cd {cgroup}; echo *.scope)"
        made, limited, *scopes = map(float, self.run(f"cd /run/systemd/transient; stat -c %.3Y {files}").split())
        return limited - made, min(scopes) - made
