"""The harness itself: other tests trust its wipe, its kubelet and its checks."""

from tests.support.checks import overcommitted
from tests.support.objects import node, pod
from tests.support.waiting import eventually


def test_a_wipe_removes_what_was_added_and_restores_what_was_changed(cluster):
    cluster.create_namespace("team")
    cluster.create(node("n1"), pod("team/stuck", on="n1", meta={"finalizers": ["example.com/never"]}))
    cluster.delete("clusterroles", "cluster-admin")
    removed = [cluster.remove_crd(name)["metadata"]["name"] for name in list(cluster.crds)[:1]]

    cluster.wipe()

    assert cluster.list("pods") == cluster.list("nodes") == []
    assert cluster.get("namespaces", "team") is None
    assert cluster.get("clusterroles", "cluster-admin")
    assert all(cluster.list(name) == [] for name in removed)


def test_the_checker_sees_an_overfull_node(cluster):
    cluster.create(node("n1", cpu=2), pod("a", cpu="1500m", on="n1"), pod("b", cpu="500m", on="n1"))
    assert overcommitted(cluster) == []
    cluster.create(pod("c", cpu="100m", on="n1"))
    assert overcommitted(cluster) == ["n1: cpu 2.1 of 2"]


def test_a_deployment_runs_and_a_deleted_pod_is_replaced(cluster, kubelet):
    cluster.start_controllers("deployment", "replicaset")
    cluster.start_scheduler()
    cluster.create(node("n1"))
    cluster.create_priority_class("high", 10)
    cluster.kubectl("create", "deployment", "web", "--image=pause", "--replicas=2")
    eventually(lambda: cluster.get("deployments", "web")["status"].get("readyReplicas") == 2)

    victim = next(iter(cluster.bound()))
    cluster.delete("pods", victim, grace=30)

    eventually(lambda: len(kubelet.started) == 3 and cluster.get("pods", victim) is None)
    assert eventually(lambda: cluster.events(reason="Scheduled"))
