"""Batch capacity on the real control plane, under the shipped RBAC."""

import time

from berthd.model.formats.quantity import parse_amount
from tests.support.daemon import BERTHD, run_berthd
from tests.support.node_tree import GI, NodeTree
from tests.support.objects import node, pod
from tests.support.process import Process
from tests.support.usage import BATCH_CPU, BATCH_MEMORY, batch_pod, node_metric, zones_report
from tests.support.waiting import eventually, stays

ON = "[batch]\nenable = true\n"
TOPOLOGIES = "noderesourcetopologies.topology.node.k8s.io"


def offer(cluster, name="n"):
    status = cluster.get("nodes", name)["status"]
    assert status["capacity"].get(BATCH_CPU) == status["allocatable"].get(BATCH_CPU)
    return parse_amount(BATCH_CPU, status["capacity"][BATCH_CPU]) if BATCH_CPU in status["capacity"] else None


def test_a_pushed_metric_is_offered_and_used_and_a_stale_one_withdrawn(cluster, berthd):
    cluster.create(node("n", 10), batch_pod("first", 4000))
    daemon = berthd(ON)
    cluster.wait_pending("first", "no usage report")
    daemon.post("/v1/metrics", node_metric("n", system=(1, "1Gi"), at=time.time() - 90))
    assert cluster.wait_bound("first") == "n"
    assert offer(cluster) == 5000

    impatient = {"node.koordinator.sh/colocation-strategy": '{"degradeTimeMinutes": 1}'}
    cluster.patch("nodes", "n", {"metadata": {"annotations": impatient}})
    eventually(lambda: offer(cluster) == 4000, "the offer to fall to what is held")
    cluster.create(batch_pod("second", 100), pod("service"))
    cluster.wait_pending("second", "over the limit of 1m")
    assert cluster.wait_bound("service") == cluster.node_of("first") == "n"
    cluster.delete("pods", "first")
    eventually(lambda: offer(cluster) is None, "the offer to be withdrawn")
    assert BATCH_MEMORY not in cluster.get("nodes", "n")["status"]["allocatable"]
    eventually(lambda: cluster.events("n", "BatchWithdrawn"), "an Event on the node")


def test_koordlets_objects_give_node_and_zone_figures_and_cleanup_removes_them(cluster, berthd):
    cluster.require_crd("nodemetrics.slo.koordinator.sh")
    cluster.require_crd(TOPOLOGIES)
    report = zones_report("n", (5, "16Gi"), (5, "16Gi"))
    cluster.create(node("n", 10), node_metric("n", system=(1, "1Gi")), report)
    daemon = berthd(ON)

    def zone_offers():
        resources = (each for zone in cluster.get(TOPOLOGIES, "n")["zones"] for each in zone["resources"])
        return [each["available"] for each in resources if each["name"] == BATCH_CPU]

    eventually(lambda: offer(cluster) == 5000 and zone_offers() == ["2500", "2500"], "the figures")
    assert daemon.stop() == 0
    assert run_berthd("cleanup", "--config", daemon.policy_path).returncode == 0
    assert (offer(cluster), cluster.get(TOPOLOGIES, "n")["zones"]) == (None, report["zones"])


def test_cleanup_refuses_beside_a_berthd_then_removes_what_it_wrote_and_names_what_is_left(cluster, berthd):
    template = pod("web", meta={"labels": {"app": "web"}})
    spec = {
        "replicas": 0,
        "selector": {"matchLabels": {"app": "web"}},
        "template": {k: template[k] for k in ("metadata", "spec")},
    }
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec}
    annotations = {"berthd.io/numa-prediction": "{}", "berthd.io/woken-at": "then", "berthd.io/mine": "kept"}
    cluster.create(
        node("n"), deployment, batch_pod("job"), pod("pinned", nodeName="n", meta={"annotations": annotations})
    )
    before = cluster.get("nodes", "n")
    daemon = berthd(ON)
    daemon.post("/v1/metrics", node_metric("n"))
    cluster.wait_bound("job")

    refused = run_berthd("cleanup", "--config", daemon.policy_path)
    assert (refused.returncode, bool(offer(cluster))) == (1, True)
    assert "holds the Lease kube-system/berthd" in refused.stderr
    assert daemon.stop() == 0
    cluster.create(node("theirs", resources={BATCH_CPU: "777"}))

    as_admin = ("cleanup", "--kubeconfig", cluster.admin_kubeconfig)
    assert "Would remove batch figures and annotations from Nodes: 1" in run_berthd(*as_admin, "--dry-run").stdout
    assert offer(cluster)
    done = run_berthd(*as_admin)
    assert offer(cluster) == 1000 and "run cleanup again" in done.stdout, "what the running pod holds stays"
    cluster.delete("pods", "job")
    assert run_berthd(*as_admin).returncode == 0
    after = cluster.get("nodes", "n")
    assert (done.returncode, after["status"], after["metadata"].get("annotations")) == (0, before["status"], None)
    assert "default/job (on n)" in done.stdout and "Deployment default/web" in done.stdout
    assert cluster.get("pods", "pinned")["metadata"]["annotations"] == {"berthd.io/mine": "kept"}
    assert (cluster.get("leases", "kube-system/berthd"), offer(cluster, "theirs")) == (None, 777)
    again = run_berthd(*as_admin)
    assert (again.returncode, again.stdout.splitlines()[0]) == (0, "Nothing to remove.")


def test_use_falls_and_rises_and_the_agent_dies(cluster, berthd, kubelet, tmp_path):
    """The real agent, on a made-up node of 8 CPUs and 32Gi."""
    cluster.create_priority_class("batch-low", 5000)
    cluster.create_priority_class("batch-high", 5900)
    cluster.create(node("n", 8, "32Gi"), pod("web", 6, "24Gi"))
    cluster.create(*(batch_pod(name, 1500, "5Gi", priorityClassName=f"batch-{name}") for name in ("low", "high")))
    daemon = berthd(f"""{ON}
        metric_report_interval_seconds = 1
        metric_aggregate_duration_seconds = 1
        degrade_time_minutes = 0.1
        [relief]
        enable = true
        sustained_for = "2s"
        suppress_cpu_percent = 65
        starved_below_percent = 0  # the last pod gets 33% of its request, and one uneven sample would show under 30
        """)
    tree = NodeTree(tmp_path / "node", cpus=8, memory_bytes=32 * GI)

    def start(name, **use):
        cluster.wait_bound(name)
        uid = cluster.get("pods", name)["metadata"]["uid"]
        tree.add_pod(uid, "default", name, **use)
        return uid

    web = start("web", cpu_milli=5000, memory_bytes=20 * GI)
    with tree.running():
        command = [BERTHD, "agent", "--node", "n", "--server", daemon.url, "--enforce", *tree.flags()]
        agent = Process(command, tmp_path / "agent.log")
        cluster.processes.append(agent)
        cluster.wait_pending("low", "insufficient kubernetes.io/batch-")
        assert offer(cluster) < 1500

        tree.set_use(web, cpu_milli=500, memory_bytes=4 * GI)
        low, high = (start(name, qos="besteffort", cpu_milli=3000, memory_bytes=5 * GI) for name in ("low", "high"))
        eventually(lambda: (tree.cpu_limit_milli(low), tree.memory_limit_bytes(high)) == (1500, 5 * GI), "the limits")

        tree.set_use(web, cpu_milli=4200)
        eventually(lambda: tree.cpu_limit_milli(low) + tree.cpu_limit_milli(high) < 1000, "suppression")
        eventually(lambda: offer(cluster) == 3000, "the offer to fall to what is held")
        assert not kubelet.terminated

        tree.set_use(web, memory_bytes=17 * GI)  # with the system, 28Gi: over 85%, and 4Gi over the target
        eventually(lambda: kubelet.terminated, "relief")
        tree.remove_pod(low)
        assert "memory use is" in eventually(lambda: cluster.events("low", "PressureRelief"))[0]["note"]
        stays(lambda: len(kubelet.terminated) == 1, "one eviction being enough", seconds=3)
        agent.kill()

    eventually(lambda: daemon.status()["batch"]["degradedNodes"], "the offer to be withdrawn")
    assert offer(cluster) == 1500
    assert sorted(cluster.bound()) == ["default/high", "default/web"]
    assert "its usage report is" in daemon.status()["batch"]["degradedNodes"][0]["why"]
