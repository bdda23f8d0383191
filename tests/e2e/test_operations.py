"""Dry run, a flood of pushes, the manifests and the alert rules, on the real control plane."""

import json
import re
import shutil
import sys
from functools import partial

import yaml

from tests.support.calls import call
from tests.support.certificates import Authority
from tests.support.daemon import BERTHD
from tests.support.node_tree import NodeTree
from tests.support.objects import REPOSITORY, node, pod
from tests.support.process import Process, free_port
from tests.support.usage import node_metric
from tests.support.waiting import eventually, stays

FLOOD = """
import asyncio, sys

async def push(port, request):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(request)
    while await reader.read(65536):
        writer.write(request)

async def main(port, body):
    request = f"POST /v1/metrics HTTP/1.1\\r\\nHost: localhost\\r\\nContent-Length: {len(body)}\\r\\n\\r\\n{body}"
    await asyncio.gather(*(push(port, request.encode()) for _ in range(500)))

asyncio.run(main(int(sys.argv[1]), sys.argv[2]))
"""


def test_a_dry_run_decides_everything_with_read_rights_and_writes_nothing(cluster, berthd, proxy):
    cluster.create_priority_class("high", 1000)
    nodes = [node(name, labels={"pool": name[0]}) for name in ("a1", "b1", "c1", "c2")]
    cluster.create(
        *nodes,
        pod("fits", nodeSelector={"pool": "a"}),
        pod("huge", 64),
        pod("low", 8, on="b1", owner="low"),
        pod("urgent", 8, priorityClassName="high", nodeSelector={"pool": "b"}),
    )
    kubeconfig = proxy.kubeconfig(cluster.account("reader", "berthd-read"))
    daemon = berthd("[batch]\nenable = true", "--dry-run", kubeconfig=kubeconfig)
    daemon.post("/v1/metrics", node_metric("c1"))
    for line in ("would bind default/fits to a1", "would evict default/low"):
        eventually(lambda line=line: line in daemon.log, line)
    plan = daemon.get("/v1/plan")
    assert plan["batch"]["c1"]["cpuMilli"] > 0 and "default/huge" in [each["pod"] for each in plan["pending"]]
    assert daemon.get("/v1/pods/default/huge")["fits"] == []
    uid = cluster.get("pods", "fits")["metadata"]["uid"]
    assert (
        "dry run"
        in daemon.post("/kube/bind", {"PodName": "fits", "PodNamespace": "default", "PodUID": uid, "Node": "a1"})[
            "Error"
        ]
    )
    assert daemon.status()["dryRun"] and daemon.metric("berthd_leader") == 0
    stays(lambda: not proxy.seen("^(?!GET )"), "only reads")
    assert daemon.stop() == 0
    assert [each.line for each in proxy.calls if not each.line.startswith("GET ") or each.status == 403] == []
    assert cluster.bound() == {"default/low": "b1"} and not cluster.get("leases", "kube-system/berthd")


def test_a_flood_of_pushes_stops_neither_binds_nor_the_lease(cluster, berthd):
    cluster.create(node("n1", 64, "64Gi"))
    daemon = berthd("[batch]\nenable = true")
    report = json.dumps(node_metric("n1", {f"p{i}": (1, "1Gi") for i in range(100)}))
    cluster.processes.append(
        flood := Process([sys.executable, "-c", FLOOD, daemon.port, report], cluster.new_path("flood", "log"))
    )
    eventually(lambda: flood.check_running() or daemon.metric("berthd_pushes_total") > 1000, "the flood")
    pushes, renewals = daemon.metric("berthd_pushes_total"), set()
    for number in range(10):
        cluster.create(pod(f"web-{number}"))
        cluster.wait_bound(f"web-{number}")

    def renewed_thrice():
        renewals.add(cluster.get("leases", "kube-system/berthd")["spec"]["renewTime"])
        return len(renewals) > 3

    eventually(renewed_thrice, "renewals")
    assert flood.running and daemon.metric("berthd_pushes_total") > pushes + 500
    assert daemon.metric("berthd_leader_terms_total") == daemon.metric("berthd_leader") == 1
    assert daemon.memory_bytes(peak=True) < 512 << 20


def test_alerts_and_the_manual_name_only_what_exists(cluster, berthd):
    cluster.create(node("n1"), pod("web"))
    daemon = berthd()
    cluster.wait_bound("web")
    exposed = daemon.get("/metrics")
    names = {*re.findall(r"(?m)^# TYPE (\w+)", exposed), *re.findall(r"(?m)^\w+", exposed), "up"}
    (group,) = yaml.safe_load((REPOSITORY / "config/alerts.yaml").read_text())["groups"]
    for rule in group["rules"]:
        bare = re.sub(r"\{.*?\}|\[.*?\]|\b(by|on|ignoring) \(.*?\)|\w+\(|\b(and|or|sum|max)\b", " ", rule["expr"])
        assert (used := set(re.findall(r"[a-z]\w+", bare))) and used <= names, rule["alert"]
    runbook, manual = ((REPOSITORY / "docs" / name).read_text() for name in ("runbook.md", "operations.md"))
    assert re.findall(r"(?m)^## (\w+)$", runbook) == [rule["alert"] for rule in group["rules"]]
    assert set(re.findall(r"berthd_\w+", runbook + manual)) <= names
    described = set(re.findall(r"(?m)^# TYPE (berthd_\w+)", exposed))
    assert described - set(re.findall(r"berthd_\w+", manual)) == set()


def may(cluster, verb, resource, subresource="", group=""):
    attributes = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
    spec = {"user": "system:serviceaccount:kube-system:berthd", "resourceAttributes": attributes}
    return cluster.call("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})["status"][
        "allowed"
    ]


def container_of(workload):
    return workload["spec"]["template"]["spec"]["containers"][0]


def test_the_components_make_a_dry_run_without_write_rights_and_an_agent_that_can_undo(cluster, tmp_path):
    kustomization = shutil.copytree(REPOSITORY / "config", tmp_path / "config") / "kustomization.yaml"
    kustomization.write_text(re.sub(r"(?m)^# (- deploy/)", r"\1", kustomization.read_text()))
    assert may(cluster, "create", "pods", "binding")
    cluster.kubectl("apply", "-k", kustomization.parent)
    eventually(lambda: not may(cluster, "create", "pods", "binding"), "the right to bind to go")
    assert may(cluster, "watch", "pods")
    assert container_of(cluster.get("deployments", "kube-system/berthd"))["args"][-1] == "--dry-run"
    agent = container_of(cluster.get("daemonsets", "kube-system/berthd-agent"))
    assert agent["args"][-2:] == ["--enforce", "--no-enforce"]
    assert {each["name"] for each in agent["volumeMounts"] if not each.get("readOnly")} == {
        "cgroups",
        "state",
        "batch-pods",
    }


def test_the_manifests_give_two_replicas_and_agents_that_report_for_their_own_nodes(cluster, berthd, tmp_path):
    """No kubelet runs the pods, so the test starts their programs with the policy, flags and tokens they would get."""
    cluster.create(*(node(name, labels={"kubernetes.io/os": "linux"}) for name in ("n1", "n2")))
    kustomization = shutil.copytree(REPOSITORY / "config", tmp_path / "config") / "kustomization.yaml"
    kustomization.write_text(re.sub(r"(?m)^- deploy/dry-run.*\n", "", kustomization.read_text()))
    cluster.kubectl("apply", "-k", kustomization.parent)
    programs = [cluster.start_controllers("deployment", "replicaset", "daemonset"), cluster.start_scheduler()]

    def placed(name):
        pods = cluster.list("pods", "kube-system", labelSelector=f"app.kubernetes.io/name={name}")
        by_node = {each["spec"].get("nodeName"): each for each in pods}
        return by_node if set(by_node) == {"n1", "n2"} else None

    replica, agent = (
        eventually(lambda name=name: placed(name), name, 120)["n1"] for name in ("berthd", "berthd-agent")
    )
    for program in programs:
        program.kill()

    assert replica["spec"]["serviceAccountName"] == "berthd", "the account that the daemon below runs as"
    assert cluster.get("roles", "kube-system/berthd-lease")["rules"][1]["resourceNames"] == ["berthd"]
    authority, port, own_port = Authority(tmp_path), free_port(), free_port()
    authority.issue("berthd", "tls")
    policy = cluster.get("configmaps", f"kube-system/{replica['spec']['volumes'][0]['configMap']['name']}")["data"][
        "berthd.toml"
    ]
    for shipped, here in {
        "127.0.0.1:8713": f"127.0.0.1:{own_port}",
        '":8714"': f'"127.0.0.1:{port}"',
        "/run/berthd/tls": str(tmp_path),
        "in_cluster = true": "",
    }.items():
        assert shipped in policy
        policy = policy.replace(shipped, here)
    daemon = berthd(policy, *replica["spec"]["containers"][0]["args"][3:], wait=False)
    tls = authority.client()
    probe = replica["spec"]["containers"][0]["readinessProbe"]["httpGet"]["path"]
    eventually(lambda: daemon.check_running() or call(port, "GET", probe, tls=tls)[0] == 200, probe, 120)
    cluster.create(pod("web"))
    assert cluster.wait_bound("web"), "the rendered RBAC lets the replica's own service account lead and bind"

    projected = agent["spec"]["volumes"][0]["projected"]["sources"][0]["serviceAccountToken"]
    account = f"kube-system/{agent['spec']['serviceAccountName']}"
    bound_to = {"kind": "Pod", "name": agent["metadata"]["name"], "uid": agent["metadata"]["uid"]}

    def token(of=account, audience=projected["audience"], **spec):
        return cluster.token_for(of, audiences=[audience], **spec)

    def push(name, bearer):
        return call(port, "POST", "/v1/metrics", node_metric(name), bearer, tls)[0]

    reader = token("kube-system/berthd-reader")
    assert call(own_port, "GET", "/v1/status")[0] == 401
    (tmp_path / "token").write_text(own := token(boundObjectRef=bound_to))
    flags = [
        each.replace("$(NODE_NAME)", "n1").replace("/run/berthd", str(tmp_path))
        for each in agent["spec"]["containers"][0]["args"]
        if not each.startswith(("--server", "--root"))
    ]
    tree = NodeTree(tmp_path / "node")
    with tree.running():
        command = [BERTHD, *flags, f"--server=https://127.0.0.1:{port}", *tree.flags()]
        cluster.processes.append(running := Process(command, tmp_path / "agent.log"))
        accepted = re.compile(r'berthd_pushes_total\{result="accepted"\} [1-9]')
        scrape = partial(call, own_port, "GET", "/metrics", None, reader)
        eventually(lambda: running.check_running() or accepted.search(scrape()[1]), "a push")

    assert (push("n1", own), push("n2", own)) == (200, 403)
    assert call(port, "GET", "/v1/nodes", None, own, tls)[0] == 403
    assert call(own_port, "POST", "/kube/bind", {})[0] == 403
    assert push("n1", token()) == 403, "bound to no node"
    assert push("n1", token(audience="https://127.0.0.1", boundObjectRef=bound_to)) == 401, "meant for the API server"
    assert push("n1", token("kube-system/berthd")) == 401, "another account's"
    assert push("n1", own[:-10] + "A" * 10) == 401, "not signed by the API server"

    cluster.delete("clusterrolebindings", "berthd-review")
    eventually(lambda: push("n1", token(boundObjectRef=bound_to)) == 503, "reviews to be forbidden")
    assert push("n1", own) == 200
    status = call(own_port, "GET", "/v1/status", None, reader)[1]
    assert "cannot review service accounts' tokens" in status and own not in status + daemon.log
