"""Preemption and moves with a real kubelet's grace periods, and real budgets."""

from berthd.model.formats.times import parse_time
from tests.node import pods
from tests.node.machine import NODE, until
from tests.support import objects
from tests.support.moves import budget
from tests.support.workloads import workload

GRACE_SECONDS = 20


def test_the_preemptor_waits_out_the_grace_period_and_gets_the_victims_cpus(cluster, node):
    """Zone 0 has three CPUs to give and zone 1 four. The pod in zone 1 has a budget, so the other is the victim."""
    node.wait_reported()
    cluster.apply(
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "high"}, "value": 1000}
    )
    cluster.create(pods.guaranteed("victim", 3, on_term="", terminationGracePeriodSeconds=GRACE_SECONDS))
    cluster.wait_phase("victim")
    victim_cpus = until(lambda: cluster.logs("victim"), "its log").strip()
    cluster.create(pods.guaranteed("guarded", 3, labels={"app": "guarded"}), budget("guarded", minAvailable=1))
    until(lambda: cluster.get("poddisruptionbudgets", "guarded")["status"]["currentHealthy"], "the budget")

    cluster.create(pods.guaranteed("urgent", 3, priorityClassName="high"))
    killed_at = until(lambda: cluster.get("pods", "victim")["metadata"].get("deletionTimestamp"), "the eviction")
    urgent = cluster.wait_phase("urgent")
    assert parse_time(urgent["status"]["startTime"]) >= parse_time(killed_at) - 2, "it waited for the grace period"
    assert until(lambda: cluster.logs("urgent"), "its log").strip() == victim_cpus
    assert sorted(cluster.pods()) == ["guarded", "urgent"]


def test_a_move_opens_a_zone_only_once_the_budget_allows_it(cluster, node):
    """One pod of 1 CPU in each zone leaves two and three CPUs free, and a pod of 4 needs all of zone 1."""
    node.wait_reported()
    cluster.create(pods.guaranteed("filler", 2))
    cluster.wait_phase("filler")
    template = pods.guaranteed("", 1, restartPolicy="Always", terminationGracePeriodSeconds=10, on_term="")
    cluster.create(workload("Deployment", "web", 2, template), budget("web", minAvailable=2))
    until(lambda: cluster.get("poddisruptionbudgets", "web")["status"]["currentHealthy"] == 2, "both replicas")
    cluster.delete("pods", "filler", grace=1)
    until(lambda: not cluster.get("pods", "filler"), "the filler to end")
    replicas = set(cluster.pods())

    # A move needs another node. This one has no kubelet, so the replacement is bound there and never runs.
    cluster.create(objects.node("spare"))
    cluster.create(pods.guaranteed("wide", 4, nodeSelector={"kubernetes.io/hostname": NODE}))
    cluster.wait_unschedulable("wide", "TopologyAffinityError")
    node.set_policy('[[rescheduling.policies]]\nname = "zones"\nstrategy = "numa-defrag"\nevery = "10s"')
    until(lambda: node.get("/v1/moves")["runs"], "a run")
    assert set(cluster.pods()) == replicas | {"wide"} and not cluster.list("movements")

    cluster.patch("poddisruptionbudgets", "web", {"spec": {"minAvailable": 1}})
    cluster.wait_phase("wide")
    assert until(lambda: cluster.logs("wide"), "its log").strip() == "4-7"
    assert len(replicas & set(cluster.pods())) == 1
    (replacement,) = until(lambda: cluster.pods(fieldSelector="spec.nodeName=spare"), "the replacement")
    cluster.delete("nodes", "spare")
    cluster.delete("pods", replacement)
    cluster.call("DELETE", cluster.path("movements", ""))
