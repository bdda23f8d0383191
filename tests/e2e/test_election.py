"""Leader election, as an operator meets it."""

import os
import signal
import sys

from berthd.model.formats.times import parse_time
from berthd.model.policy.cluster import ClusterSection, ElectionSection
from tests.support.objects import node, pod
from tests.support.waiting import eventually

SHORT_LEASE = '[election]\nlease_duration = "2s"\nrenew_deadline = "1.5s"\nretry_period = "200ms"\n'

# Loaded by Python before berthd. SIGUSR2 holds the main loop, as a planner that never pauses would.
HOLD_THE_LOOP = """
import os, signal, time

def hold(*_):
    open(os.environ["HOLD_WHILE"], "w").close()
    while os.path.exists(os.environ["HOLD_WHILE"]):
        time.sleep(0.01)

signal.signal(signal.SIGUSR2, hold)
"""


def problems(daemon):
    return "\n".join(daemon.status()["problems"])


def test_each_pool_has_its_own_leader_once_its_lease_is_allowed(cluster, berthd):
    daemons = {pool: berthd(f'[cluster]\nnode_selector = {{ pool = "{pool}" }}', wait=False) for pool in "ab"}
    for pool, daemon in daemons.items():
        cluster.create(node(pool, labels={"pool": pool}), pod(pool, nodeSelector={"pool": pool}))
        key = ElectionSection().lease_key(ClusterSection(node_selector={"pool": pool}))
        unready = (503, f"may not hold the Lease {key}\n")
        eventually(lambda daemon=daemon, unready=unready: daemon.request("GET", "/readyz") == unready)
        assert f"cannot use the Lease {key}: 403" in problems(daemon) and not daemon.status()["ready"]
        allow = {"op": "add", "path": "/rules/1/resourceNames/-", "value": key.partition("/")[2]}
        cluster.patch("roles", "kube-system/berthd-lease", [allow], style="json")
        daemon.wait_ready()
    assert [cluster.wait_bound(pool) for pool in daemons] == ["a", "b"]
    assert all(daemon.status()["leader"] for daemon in daemons.values())


def test_a_first_leader_lists_the_pods_once_and_a_later_one_again_after_its_election(cluster, berthd, proxy):
    def listings():
        return len(proxy.seen(r"^GET /api/v1/pods\?(?!.*watch=)"))

    cluster.create(node("n"), pod("early"))
    first = berthd(kubeconfig=proxy.kubeconfig())
    cluster.wait_bound("early")
    assert listings() == 1
    berthd(kubeconfig=proxy.kubeconfig())
    first.stop()
    cluster.create(pod("late"))
    cluster.wait_bound("late")
    assert listings() == 3


def test_a_holder_that_cannot_see_pods_leaves_the_lease_to_one_that_can(cluster, berthd, proxy):
    proxy.refuse("^GET /api/v1/pods", 403)
    blind = berthd(SHORT_LEASE, kubeconfig=proxy.kubeconfig(), wait=False)
    eventually(lambda: cluster.get("leases", "kube-system/berthd"))
    berthd(SHORT_LEASE)
    cluster.create(node("n1"), pod("web"))
    assert cluster.wait_bound("web") == "n1"
    assert "not contending for the Lease while it cannot watch pods" in problems(blind)


def test_a_standby_that_could_never_take_over_is_not_ready(berthd, proxy):
    leader = berthd()
    proxy.refuse("^PUT .*/leases", 403)
    standby = berthd(kubeconfig=proxy.kubeconfig(), wait=False)
    eventually(lambda: standby.request("GET", "/readyz") == (503, "may not hold the Lease kube-system/berthd\n"))
    assert berthd().status()["election"]["holder"] == leader.status()["election"]["identity"]


def test_a_replica_whose_lease_has_no_namespace_is_not_ready(berthd, cluster):
    daemon = berthd('[election]\nnamespace = "absent"', kubeconfig=cluster.admin_kubeconfig, wait=False)
    eventually(lambda: daemon.request("GET", "/readyz") == (503, "may not hold the Lease absent/berthd\n"))


def test_the_lease_is_renewed_while_the_main_loop_is_held(cluster, berthd, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HOLD_THE_LOOP)
    held, renewals = tmp_path / "held", set()
    environment = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "HOLD_WHILE": str(held)}
    daemon = berthd(
        '[election]\nlease_duration = "4s"\nrenew_deadline = "3s"\nretry_period = "200ms"', environment=environment
    )
    eventually(lambda: daemon.status()["leader"])
    daemon.signal(signal.SIGUSR2)
    eventually(held.exists)

    def has_outlasted_the_deadline():
        renewals.add(cluster.get("leases", "kube-system/berthd")["spec"]["renewTime"])
        return parse_time(max(renewals)) - parse_time(min(renewals)) > 3.5

    eventually(has_outlasted_the_deadline)
    held.unlink()
    cluster.create(node("n1"), pod("web"))
    assert cluster.wait_bound("web") == "n1"
    assert daemon.metric("berthd_leader_terms_total") == 1
