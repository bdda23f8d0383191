"""`berthd doctor` and `kubectl berthd`, on the real API server."""

import json
import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
import yaml

from berthd.model.formats.times import format_time
from scripts.render_chart import CHART
from tests.support.commands import berthd as run
from tests.support.control_plane import find_program
from tests.support.helm import helm
from tests.support.objects import REPOSITORY, node, pod
from tests.support.queues import queue, queues_yaml
from tests.support.usage import node_metric
from tests.support.waiting import eventually
from tests.support.workloads import workload

VOLCANO = """
actions: enqueue, allocate, shuffle
tiers:
- plugins: [{name: gang}, {name: drf}, {name: binpack}, {name: proportion}]
- plugins: [{name: nodeorder, arguments: {leastrequested.weight: 2}}]
"""
# No kubelet runs here, so this kubectl answers `port-forward` with the daemon's own port. The rest is the real one.
KUBECTL = """#!/bin/sh
case "$*" in
  *port-forward*) echo "$$ $*" >{log}; echo "Forwarding from 127.0.0.1:{port} -> 8713"; exec sleep 600 ;;
esac
exec {real} "$@"
"""


def diagnosis(kubeconfig, *flags):
    """The exit code, the checks that passed, and each finding's severity and subjects by its problem."""
    ran = run("doctor", "--kubeconfig", str(kubeconfig), "-o", "json", *flags)
    answer = json.loads(ran.out)
    return ran.code, answer["passed"], {f["problem"]: (f["severity"], f["subjects"]) for f in answer["findings"]}


def finding(findings, words):
    (found,) = (value for problem, value in findings.items() if words in problem)
    return found


def config_map(name, data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "namespace": "default"}, "data": data}


def own_pod(cluster, key, name, on, image="registry.example/berthd:0.1.0", waiting=""):
    made = pod(key, meta={"labels": {"app.kubernetes.io/name": name}}, nodeName=on, schedulerName="default-scheduler")
    made["spec"]["containers"][0]["image"] = image
    if name == "berthd-agent":
        owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": name, "uid": "u", "controller": True}
        made["metadata"]["ownerReferences"] = [owner]
    state = {"waiting": {"reason": waiting}} if waiting else {"running": {}}
    status = {"name": "app", "ready": not waiting, "state": state, "image": image, "imageID": "", "restartCount": 0}
    cluster.create(made | {"status": {"containerStatuses": [status]}})


def test_a_cluster_before_the_move(cluster, proxy, tmp_path):
    for crd in ("queues.scheduling.volcano.sh", "nodemetrics.slo.koordinator.sh"):
        cluster.require_crd(crd)
    assert diagnosis(cluster.admin_kubeconfig, "--strict")[:2] == (
        0,
        ["CRDs", "permissions", "agents", "other schedulers", "other systems' settings"],
    )

    cluster.remove_crd("movements.berthd.io")
    rules = cluster.get("clusterroles", "berthd-read")["rules"]
    cluster.patch("clusterroles", "berthd-read", {"rules": [r for r in rules if r["resources"] != ["jobs"]]})
    shared = {"volcano.sh/gpu-memory": "1"}
    cluster.create(
        node("n1"),
        node("n2"),
        pod("train", nodeName="n1", schedulerName="volcano"),
        pod("infer", nodeName="n2", schedulerName="koord-scheduler", resources=shared),
        config_map("volcano-scheduler-configmap", {"volcano-scheduler.conf": VOLCANO}),
        config_map("slo-controller-config", {"resource-qos-config": '{"clusterStrategy": {"lsClass": {}}}'}),
        config_map("yunikorn-configs", {"queues.yaml": "partitions: [", "log.level": "INFO"}),
        config_map("yunikorn-defaults", {"service.disableGangScheduling": "true"}),
        {
            "apiVersion": "scheduling.volcano.sh/v1beta1",
            "kind": "Queue",
            "metadata": {"name": "team"},
            "spec": {"weight": 2, "extendClusters": [{"name": "far"}]},
        },
        workload("Deployment", "volcano-scheduler", 1, pod("")),
        {"apiVersion": "slo.koordinator.sh/v1alpha1", "kind": "NodeMetric", "metadata": {"name": "n1"}},
    )
    for kind, key, status in (
        ("deployments", "volcano-scheduler", {"replicas": 1, "readyReplicas": 1}),
        ("nodemetrics.slo.koordinator.sh", "n1", {"updateTime": format_time(time.time() - 7200)}),
    ):
        cluster.patch(kind, key, {"status": status}, "status")
    (policy := tmp_path / "berthd.toml").write_text('[scheduler]\nnames = ["volcano"]\n[election]\nname = "pool"')
    code, passed, found = diagnosis(proxy.kubeconfig(cluster.token), "--config", str(policy))

    assert (code, passed) == (1, ["policy"])
    assert finding(found, "CRDs are missing") == ("error", ["movements.berthd.io"])
    assert finding(found, "rights of berthd-read") == ("error", ["list, watch on jobs.batch"])
    assert finding(found, "rights of berthd-lease")[1] == [
        "get, update on leases.coordination.k8s.io pool in kube-system"
    ]
    assert finding(found, "NodeMetrics are stale")[1][0].startswith("n1 (2h")
    assert finding(found, "Only the daemon knows") == ("skipped", ["n2"])
    assert finding(found, "has pods on these nodes too") == finding(found, "koord-scheduler has") == ("warning", ["n2"])
    assert finding(found, "gives its name, volcano, to berthd")[0] == "warning"
    assert finding(found, "parts of the ConfigMap default/volcano")[1] == [
        "the action shuffle",
        "the argument leastrequested.weight of nodeorder",
        'the plugin binpack (use strategy = "pack" under [scheduler])',
        "the plugin drf",
    ]
    assert "resource-qos-config is ignored, with lsClass" in finding(found, "parts of the ConfigMap default/slo")[1]
    assert finding(found, "parts of the ConfigMap default/yunikorn")[1] == ["the key service.disableGangScheduling"]
    assert finding(found, "cannot read the ConfigMap default/yunikorn-configs")
    assert finding(found, "does not read these Queue objects")[1] == ["team"]
    assert finding(found, "fields of Volcano's Queues")[1] == ["spec.extendClusters of team"]
    assert finding(found, "Volcano GPU sharing")[1] == ["default/infer"]
    changes = {call.line.split()[1] for call in proxy.calls if not call.line.startswith("GET ")}
    assert changes == {"/apis/authorization.k8s.io/v1/subjectaccessreviews"}

    # On a control node there are only berthd's own credentials.
    policy.write_text(f'[cluster]\nkubeconfig = "{cluster.kubeconfig()}"')
    ran = run("doctor", "--config", str(policy))
    assert ran.code == 1 and "- list, watch on jobs.batch" in ran.out and "skipped: The check of daemon" in ran.out


@pytest.fixture
def plugin(cluster, tmp_path):
    """Return a function that runs `kubectl berthd`, with the program that the package declares."""
    module, function = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["scripts"][
        "kubectl-berthd"
    ].split(":")
    program = tmp_path / "kubectl-berthd"
    program.write_text(f"#!{sys.executable}\nimport {module}\nraise SystemExit({module}.{function}())")
    program.chmod(0o755)
    # The context is in one file, and its user in another.
    config = yaml.safe_load(cluster.admin_kubeconfig.read_text())
    (tmp_path / "users").write_text(yaml.safe_dump({"users": config.pop("users")}))
    (tmp_path / "contexts").write_text(yaml.safe_dump(config))
    (tmp_path / "tmp").mkdir()
    environment = os.environ | {
        "PATH": os.pathsep.join([str(tmp_path), str(Path(find_program("kubectl")).parent), os.environ["PATH"]]),
        "KUBECONFIG": f"{tmp_path / 'users'}:{tmp_path / 'contexts'}",
        "KUBECACHEDIR": str(tmp_path / "cache"),
        "TMPDIR": str(tmp_path / "tmp"),
    }
    command = [find_program("kubectl"), "berthd"]
    return lambda *words: subprocess.run([*command, *words], env=environment, capture_output=True, text=True)


def test_an_installed_berthd_through_the_plugin(cluster, berthd, plugin, tmp_path):
    cluster.create(*(node(f"n{i}") for i in range(1, 6)))
    ran = plugin("get", "nodes")
    assert "n5" in ran.stdout and "no Deployment of berthd; reading the cluster instead" in ran.stderr

    cluster.kubectl("delete", "-f", REPOSITORY / "config/rbac.yaml")
    values = {"dryRun": False, "policy": {"queues": {"file": "q.yaml"}}}
    values["files"] = {"q.yaml": queues_yaml(queue("default", maximum=2))}
    helm("install", "b", CHART, "-n=platform", "--create-namespace", values=values, kubeconfig=cluster.admin_kubeconfig)
    clients = '[[server.clients]]\nservice_account = "platform/berthd-reader"\nrights = ["read"]'
    policy = f'[server]\nrights = ["read", "push"]\nanonymous = ["push"]\n{clients}\n[election]\nnamespace = "platform"'
    daemon = berthd(policy, kubeconfig=cluster.kubeconfig(cluster.token_for("platform/berthd")))
    daemon.post("/v1/metrics", node_metric("n1"))
    (tmp_path / "kubectl").write_text(
        KUBECTL.format(log=tmp_path / "log", port=daemon.port, real=find_program("kubectl"))
    )
    (tmp_path / "kubectl").chmod(0o755)
    for name in ("a", "b"):
        own_pod(cluster, f"platform/berthd-{name}", "berthd", "n1")
    lease = {"metadata": {"name": "other"}, "spec": {"holderIdentity": "berthd-b_0a1b2c3d"}}
    cluster.call("POST", "/apis/coordination.k8s.io/v1/namespaces/platform/leases", lease)
    own_pod(cluster, "platform/agent-1", "berthd-agent", "n1", image="registry.example/berthd:0.0.9")
    own_pod(cluster, "platform/agent-2", "berthd-agent", "n2")
    own_pod(cluster, "platform/agent-3", "berthd-agent", "n3", waiting="CrashLoopBackOff")

    ran = plugin("--context=test", "doctor", "-o", "json")
    answer = json.loads(ran.stdout)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert {"policy", "CRDs", "permissions", "other schedulers"} <= set(answer["passed"])
    found = {found["problem"]: found["subjects"] for found in answer["findings"]}
    assert finding(found, "do not run the daemon's image") == ["n1 (registry.example/berthd:0.0.9)"]
    assert finding(found, "no recent report") == ["n2"]
    assert finding(found, "agents are not ready") == ["n3 (CrashLoopBackOff)"]
    assert finding(found, "have no agent") == ["n4", "n5"]

    assert json.loads(plugin("status", "-o=json").stdout)["nodes"] == 5
    forwarder, *arguments = (tmp_path / "log").read_text().split()
    assert arguments == ["--namespace=platform", "port-forward", "--address=127.0.0.1", "pod/berthd-b", ":8713"]
    eventually(lambda: not Path(f"/proc/{forwarder}").exists() and not any((tmp_path / "tmp").iterdir()), "tidiness")

    (tmp_path / "large.json").write_text(json.dumps(pod("large", 4)))
    assert "root.default" in plugin("plan", "--add", str(tmp_path / "large.json")).stdout, "the installed queues apply"
    (tmp_path / "new.toml").write_text("")
    _, passed, _ = diagnosis(cluster.admin_kubeconfig, "--config", str(tmp_path / "new.toml"))
    assert "permissions" in passed, "the chart chooses the Lease, whatever the policy to be tried says"
    cluster.patch("configmaps", "platform/berthd-policy", {"data": {"q.yaml": "partitions: ["}})
    code, passed, found = diagnosis(cluster.admin_kubeconfig)
    assert code == 1 and "permissions" in passed and finding(found, "does not load: q.yaml")[0] == "error"
    ran = plugin("status", "--context", "tset")
    assert ran.returncode == 2 and "tset" in ran.stderr
