"""Quotas on batch resources, Mid figures and Reservations on the real control plane, under the shipped RBAC."""

from tests.actors.test_reservation_objects import STRANGER, owner, reservation
from tests.support.objects import node
from tests.support.usage import BATCH_CPU, MID_CPU, batch_pod, mid_pod, node_metric
from tests.support.waiting import eventually

RESERVATIONS = "reservations.scheduling.koordinator.sh"
ANYTHING = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
VERSION = {"name": "v1alpha1", "served": True, "storage": True, "schema": ANYTHING, "subresources": {"status": {}}}
RESERVATION_CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": RESERVATIONS},
    "spec": {
        "group": "scheduling.koordinator.sh",
        "scope": "Cluster",
        "names": {"kind": "Reservation", "plural": "reservations"},
        "versions": [VERSION],
    },
}


def test_a_quota_that_kubernetes_does_not_count_holds_and_mid_figures_are_written(cluster, berthd):
    hard = {f"requests.{BATCH_CPU}": "2000"}
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "small"}, "spec": {"hard": hard}}
    cluster.create(node("n", 32), quota, batch_pod("large", 3000), mid_pod("flink", 3000))
    daemon = berthd("[batch]\nenable = true\nmid_unallocated_percent = 50")
    daemon.post("/v1/metrics", node_metric("n", system=(2, "1Gi")))
    assert cluster.wait_bound("flink") == "n"
    assert cluster.get("nodes", "n")["status"]["allocatable"][MID_CPU] == "15k"
    cluster.wait_pending("large", "exceeded ResourceQuota default/small")
    cluster.patch("resourcequotas", "small", {"spec": {"hard": {f"requests.{BATCH_CPU}": "3000"}}})
    assert cluster.wait_bound("large") == "n"


def test_a_reservation_waits_for_its_owner_and_is_then_closed(cluster, berthd):
    cluster.install_crds(RESERVATION_CRD)
    try:
        cluster.create(node("n", 32), reservation(), STRANGER)
        berthd()
        cluster.wait_pending("stranger", "cpu")
        cluster.create(owner("checkout", 8))
        assert cluster.wait_bound("checkout") == cluster.wait_bound("stranger") == "n"
        eventually(lambda: cluster.get(RESERVATIONS, "surge")["status"]["phase"] == "Succeeded", "it to be closed")
    finally:
        cluster.remove_crd(RESERVATIONS)
