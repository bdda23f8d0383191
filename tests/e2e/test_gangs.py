"""Gangs' topology, declarations and reservations on the real control plane."""

from berthd.model.pod import RESERVED_CONDITION
from tests.support.gangs import REQUIRED
from tests.support.objects import node, pod
from tests.support.queues import pod_group
from tests.support.waiting import eventually, stays
from tests.support.workloads import workload


def in_gang(name, cpu, **spec):
    return pod(name, cpu, meta={"annotations": {"scheduling.k8s.io/group-name": "g"}}, **spec)


def condition(cluster, name, kind):
    conditions = cluster.get("pods", name)["status"].get("conditions", ())
    return next((found for found in conditions if found["type"] == kind), {})


def test_hypernodes_and_koordinators_pod_group_are_watched(cluster, berthd):
    for crd in (
        "podgroups.scheduling.volcano.sh",
        "podgroups.scheduling.sigs.k8s.io",
        "hypernodes.topology.volcano.sh",
    ):
        cluster.require_crd(crd)
    for rack in "ab":
        members = [{"type": "Node", "selector": {"regexMatch": {"pattern": f"^{rack}"}}}]
        hypernode = {"kind": "HyperNode", "metadata": {"name": rack}, "spec": {"tier": 1, "members": members}}
        cluster.create({"apiVersion": "topology.volcano.sh/v1alpha1", **hypernode})
    cluster.create([node(name, 2) for name in ("a1", "b1", "b2")])
    cluster.create(pod_group("g", 2, networkTopology={"highestTierAllowed": 1}), in_gang("g0", 2), in_gang("g1", 2))
    berthd()
    assert {cluster.wait_bound("g0"), cluster.wait_bound("g1")} == {"b1", "b2"}
    cluster.create(pod_group("k", 3) | {"apiVersion": "scheduling.sigs.k8s.io/v1alpha1"})
    cluster.create([pod(f"k{n}", meta={"labels": {"pod-group.scheduling.sigs.k8s.io": "k"}}) for n in range(3)])
    eventually(lambda: "2 of the 3 members" in condition(cluster, "k0", "PodScheduled").get("message", ""))
    assert condition(cluster, "k0", "PodScheduled")["reason"] == "Unschedulable" and len(cluster.bound()) == 2


def test_a_jobs_pods_share_the_rack_that_holds_them_all(cluster, berthd):
    cluster.create([node(name, 2, labels={"rack": name[0]}) for name in ("a1", "b1", "b2")])
    berthd()
    cluster.start_controllers("job")
    job = workload("Job", "train", 4)
    job["spec"]["template"]["metadata"]["annotations"] = {REQUIRED: "rack"}
    cluster.create(job)
    eventually(lambda: len(cluster.bound()) == 4)
    assert {host[0] for host in cluster.bound().values()} == {"b"}


def test_a_reservation_outlives_kill_9(cluster, berthd, kubelet):
    cluster.require_crd("podgroups.scheduling.volcano.sh")
    cluster.create(node("n", 4), pod("running", on="n"), pod_group("g", 2), in_gang("g0", 2), in_gang("g1", 2))
    first = berthd('[queues]\nstarvation_after = "1s"')
    eventually(lambda: condition(cluster, "g0", RESERVED_CONDITION).get("status") == "True")
    first.kill()
    cluster.create(pod("small"))
    berthd('[queues]\nstarvation_after = "1s"')
    eventually(lambda: "set aside" in condition(cluster, "small", "PodScheduled").get("message", ""))
    stays(lambda: len(cluster.bound()) == 1, "the reservation", seconds=0.5)
    cluster.delete("pods", "running")
    assert cluster.wait_bound("g0") == cluster.wait_bound("g1") == "n"
    eventually(lambda: condition(cluster, "g0", RESERVED_CONDITION)["status"] == "False")
