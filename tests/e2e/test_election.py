"""Leader election, as an operator meets it."""

from berthd.model.policy.cluster import ClusterSection, ElectionSection
from tests.support.objects import node, pod
from tests.support.waiting import eventually

SHORT_LEASE = '[election]\nlease_duration = "2s"\nrenew_deadline = "1.5s"\nretry_period = "200ms"\n'


def problems(daemon):
    return "\n".join(daemon.status()["problems"])


def test_each_pool_has_its_own_leader_once_its_lease_is_allowed(cluster, berthd):
    daemons = {pool: berthd(f'[cluster]\nnode_selector = {{ pool = "{pool}" }}', wait=False) for pool in "ab"}
    for pool, daemon in daemons.items():
        cluster.create(node(pool, labels={"pool": pool}), pod(pool, nodeSelector={"pool": pool}))
        daemon.wait_ready()
        key = ElectionSection().lease_key(ClusterSection(node_selector={"pool": pool}))
        eventually(lambda daemon=daemon, key=key: f"cannot use the Lease {key}: 403" in problems(daemon))
        allow = {"op": "add", "path": "/rules/1/resourceNames/-", "value": key.partition("/")[2]}
        cluster.patch("roles", "kube-system/berthd-lease", [allow], style="json")
    assert [cluster.wait_bound(pool) for pool in daemons] == ["a", "b"]
    assert all(daemon.status()["leader"] for daemon in daemons.values())


def test_a_holder_that_cannot_see_pods_leaves_the_lease_to_one_that_can(cluster, berthd, proxy):
    proxy.refuse("^GET /api/v1/pods", 403)
    blind = berthd(SHORT_LEASE, kubeconfig=proxy.kubeconfig(), wait=False)
    eventually(lambda: cluster.get("leases", "kube-system/berthd"))
    berthd(SHORT_LEASE)
    cluster.create(node("n1"), pod("web"))
    assert cluster.wait_bound("web") == "n1"
    assert "not contending for the Lease while it cannot follow pods" in problems(blind)
