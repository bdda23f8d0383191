"""What the shipped units and the DaemonSet show the agent, and how the daemon's unit reloads."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.calls import call
from tests.support.objects import REPOSITORY
from tests.support.process import Process, free_port
from tests.support.waiting import eventually


def agent_sees(path):
    """Whether the agent's unit, and its DaemonSet, show this path of the node. The mount nearest to it decides."""
    unit, shown = (REPOSITORY / "systemd/berthd-agent.service").read_text(), {"/": True}
    for key, paths in re.findall(r"(?m)^(TemporaryFileSystem|BindReadOnlyPaths|InaccessiblePaths)=(.*)", unit):
        shown |= {word.removeprefix("-").partition(":")[0]: key == "BindReadOnlyPaths" for word in paths.split()}
    *_, daemon_set = yaml.safe_load_all((REPOSITORY / "config/deploy/agent.yaml").read_text())
    mounts = daemon_set["spec"]["template"]["spec"]["containers"][0]["volumeMounts"]
    mounted = {"/": False} | {mount["mountPath"].removeprefix("/host"): mount["name"] != "nothing" for mount in mounts}
    return tuple(table[max(filter(Path(path).is_relative_to, table), key=len)] for table in (shown, mounted))


@pytest.mark.parametrize(
    "path",
    [
        "/etc/kubernetes/admin.conf",
        "/etc/kubernetes/pki/ca.key",
        "/etc/berthd/credentials/kubeconfig",
        "/etc/rancher/k3s/k3s.yaml",
        "/run/credentials/berthd.service/kubeconfig",
        "/run/containerd/containerd.sock",
        "/var/lib/etcd/member",
        "/var/lib/kubelet/pods/uid/volumes",
        "/var/lib/kubelet/plugins/kubernetes.io/csi",
        "/var/lib/rancher/rke2/server/token",
    ],
)
def test_the_agent_is_shown_no_credentials(path):
    assert agent_sees(path) == (False, False)


@pytest.mark.parametrize(
    "path",
    [
        "/var/lib/kubelet/config.yaml",
        "/etc/kubernetes/kubelet/config.json.d/40-nodeadm.conf",
        "/home/kubernetes/kubelet-config.yaml",
        "/var/lib/rancher/rke2/agent/etc/kubelet.conf.d/00-rke2-defaults.conf",
        "/run/dbus/system_bus_socket",
    ],
)
def test_the_agent_is_shown_the_kubelets_settings_and_systemds_bus(path):
    assert agent_sees(path) == (True, True)


def test_systemctl_reload_fails_when_the_daemons_reload_does(tmp_path):
    """Runs the unit's own ExecReload lines. The policy stays valid; a file that it names goes missing."""
    unit = (REPOSITORY / "systemd/berthd.service").read_text().replace("/run/berthd", str(tmp_path))
    (tmp_path / "token").write_text("t" * 32)
    client = '[[server.clients]]\ntoken_file = "token"\nrights = ["read"]'
    (tmp_path / "berthd.toml").write_text(f'[server]\nlisten = "127.0.0.1:{(port := free_port())}"\n{client}')
    command = [sys.executable, "-m", "berthd", "serve", "--config", tmp_path / "berthd.toml"]
    daemon = Process(command, tmp_path / "log", {"RUNTIME_DIRECTORY": str(tmp_path)})
    script = "\n".join(re.findall(r"(?m)^ExecReload=(.*)", unit)).replace("/bin/kill", "kill")
    reload = ["sh", "-ec", script.replace("$MAINPID", str(daemon.pid))]
    try:
        eventually(lambda: daemon.check_running() or call(port, "GET", "/readyz")[0] == 200)
        assert subprocess.run(reload).returncode == 0
        (tmp_path / "token").unlink()
        failed = subprocess.run(reload, capture_output=True, text=True)
        assert failed.returncode == 1 and "token" in failed.stdout
    finally:
        daemon.kill()
