"""Both units under systemd, from the manual's commands to the uninstall."""

import pytest

from tests.node import pods
from tests.node.guide import OFFLINE_INSTALL, commands
from tests.node.machine import BASE_POLICY, BERTHD, POLICY, until

SECRETS = (
    "/etc/kubernetes/admin.conf",
    "/etc/kubernetes/kubelet.conf",
    "/etc/kubernetes/pki/ca.key",
    "/etc/berthd/credentials/kubeconfig",
    "/run/credentials/berthd.service/kubeconfig",
    "/var/lib/kubelet/pki/kubelet.key",
    "/var/lib/containerd/io.containerd.metadata.v1.bolt/meta.db",
    "/root/.kube/config",
    "/etc/shadow",
)


def test_the_agent_can_read_no_credential_but_its_own(node):
    as_agent = f"nsenter -m -t {node.unit('berthd-agent', 'MainPID')} setpriv --bounding-set=-all --inh-caps=-all"
    node.run(f"cat {' '.join(SECRETS)} > /dev/null")
    paths = " ".join([*SECRETS, "/etc/berthd/agent.token"])
    readable = node.run(f"for path in {paths}; do if {as_agent} cat $path >/dev/null 2>&1; then echo $path; fi; done")
    assert readable == "/etc/berthd/agent.token"


def test_a_reload_fails_exactly_when_berthd_keeps_its_last_policy(node):
    node.run("systemctl reload berthd")
    failed = node.attempt(
        "mv /etc/berthd/agents.crt /root; trap 'mv /root/agents.crt /etc/berthd' EXIT; systemctl reload berthd"
    )
    assert failed.returncode == 1
    until(lambda: "agents.crt" in node.run("journalctl -q -u berthd -p err -n 10"), "the cause in the journal")
    node.run("systemctl reload berthd")
    assert node.unit("berthd", "ActiveState") == "active"


@pytest.mark.parametrize(("unit", "signal"), [("berthd-agent", "KILL"), ("berthd", "KILL"), ("berthd", "STOP")])
def test_systemd_restarts_a_unit_that_is_killed_or_misses_its_watchdog(node, unit, signal):
    pid = node.unit(unit, "MainPID")
    node.run(f"kill -{signal} {pid}")
    until(
        lambda: node.unit(unit, "MainPID") not in (pid, "0") and node.unit(unit, "SubState") == "running", "a restart"
    )
    node.wait_reported()
    if signal == "STOP":
        assert "Watchdog timeout" in node.run("journalctl -q -u berthd -n 200")
        assert "cannot push" in node.run("journalctl -q -u berthd-agent -p warning -n 20")
        node.wait_leading()


def test_an_upgrade_from_the_first_release_keeps_pods_and_makes_their_limits_last(cluster, node):
    node.run(f"""
        systemctl stop berthd berthd-agent
        cp -a /etc/berthd /root/berthd-configuration
        ln -sf $(cat /root/released/program) {BERTHD}
        cp /root/released/systemd/* /etc/systemd/system/
        sed 's|^#kubeconfig = .*|kubeconfig = "/run/credentials/berthd.service/kubeconfig"|' \\
          /root/released/config/berthd.toml > {POLICY}
        sed -n '/^\\[election\\]/,$p' {BASE_POLICY} >> {POLICY}
        sed -i 's/$/ --enforce/' /etc/berthd/agent.env
        rm -r /var/lib/berthd-agent
        systemctl daemon-reload""")
    node.run(f"cat >> {POLICY}; systemctl start berthd berthd-agent", pods.BATCH_POLICY)
    cluster.create(pods.guaranteed("pinned", 4), pods.batch("job", 200))
    job, limits = cluster.wait_phase("job"), ("20000 100000", str(100 << 20))
    cluster.wait_phase("pinned")
    until(lambda: node.limits_of(job) == limits, "the released agent's limits")

    node.run(commands("install.md", "try-restart").replace("scripts/install", OFFLINE_INSTALL))
    assert node.run(f"readlink {BERTHD}") != node.run("cat /root/released/program")
    unit = node.slice_of(job).rpartition("/")[2]
    until(lambda: node.unit(unit, "MemoryMax") == limits[1], "the new agent to tell systemd")
    node.run("systemctl daemon-reload")
    assert node.limits_of(job) == limits
    cluster.create(pods.guaranteed("no-room", 4), pods.guaranteed("room", 2))
    cluster.wait_phase("room")
    cluster.wait_unschedulable("no-room")
    assert {cluster.get("pods", name)["status"]["phase"] for name in ("pinned", "job")} == {"Running"}
    node.run(
        "cp -a /root/berthd-configuration/. /etc/berthd; rm -r /root/berthd-configuration; systemctl restart berthd"
    )


def test_the_uninstall_leaves_nothing_but_the_configuration(cluster, node):
    node.set_policy(pods.BATCH_POLICY)
    cluster.create(pods.batch("job"))
    cluster.wait_phase("job")
    cluster.wipe()
    cluster.create(pods.guaranteed("pinned", 1))
    cluster.wait_phase("pinned")

    node.run(commands("install.md", "scripts/install --uninstall"))
    left = node.run("find /etc /opt /run /var/lib -name '*berthd*' -prune")
    assert sorted(left.split()) == ["/etc/berthd", "/etc/systemd/system/berthd.service.d"]
    listed = "nodes,pods,leases,crds,clusterroles,clusterrolebindings,roles,rolebindings,serviceaccounts"
    remains = node.run(f"kubectl get {listed} -A -o yaml").replace("schedulerName: berthd", "")
    assert [line for line in remains.splitlines() if "berthd" in line or "kubernetes.io/batch" in line] == []
