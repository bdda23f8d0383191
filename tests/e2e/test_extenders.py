"""The real kube-scheduler, and Volcano's where there is one, with the shipped configurations."""

from collections import Counter

import pytest

from tests.support.extenders import VC_SCHEDULER, shipped, start_volcano, volcano_job
from tests.support.objects import node, pod
from tests.support.topology import aligned, cpus_of, node_topology, numatopology
from tests.support.waiting import eventually, stays

OPT_IN = {"berthd.io/extender": "1"}


def numa_nodes(cluster, kubelet, count):
    """Two zones of 16 CPUs each: five pods of 6 CPUs seem to fit, and four do."""
    cluster.create_all([node(f"n{i}", cpu=32) for i in range(count)])
    for i in range(count):
        kubelet.enforce(node_topology(f"n{i}", cpus=cpus_of(per_zone=16)))


def test_200_aligned_pods_where_120_fit(cluster, berthd, kubelet):
    numa_nodes(cluster, kubelet, 30)
    cluster.start_scheduler(shipped("kube-scheduler-second.yaml", berthd().url))
    cluster.create_all([aligned(f"p{i}", 6, schedulerName="berthd-kube") for i in range(200)])
    eventually(lambda: len(kubelet.started) >= 120, "120 pods to run", timeout=120)
    stays(lambda: len(cluster.bound()) == 120, "exactly 120 pods bound")
    assert kubelet.rejected == {}
    assert set(Counter(cluster.bound().values()).values()) == {4}


def test_only_pods_that_opt_in_depend_on_berthd_and_a_report_wakes_them(cluster, berthd):
    daemon = berthd()
    cluster.create(node("n", cpu=16), node_topology("n", "0-3,8-11"))
    cluster.start_scheduler(shipped("kube-scheduler.yaml", daemon.url))
    cluster.create(aligned("asks", 6, resources=OPT_IN, schedulerName="default-scheduler"))
    cluster.wait_pending("asks", saying="zone")
    daemon.post("/v1/metrics", node_topology("n"))
    assert cluster.wait_bound("asks") == "n"
    daemon.kill()
    cluster.create(pod("plain", schedulerName="default-scheduler"))
    assert cluster.wait_bound("plain") == "n"


@pytest.mark.skipif(not VC_SCHEDULER, reason="set VC_SCHEDULER to the path of Volcano's vc-scheduler")
def test_volcano_places_by_zone_and_carries_on_without_berthd(cluster, berthd):
    reports = [numatopology(f"n{i}", "0-31", cpus=cpus_of(per_zone=16)) for i in range(5)]
    cluster.create(*(node(f"n{i}", cpu=32) for i in range(5)), *reports)
    daemon = berthd()
    volcano = start_volcano(cluster, shipped("volcano-scheduler.yaml", daemon.url))
    cluster.create(volcano_job("aligned", [aligned(f"p{i}", 6) for i in range(25)]))
    eventually(lambda: volcano.check_running() or len(cluster.bound()) >= 20, "20 pods bound")
    stays(lambda: set(Counter(cluster.bound().values()).values()) == {4}, "four pods on each node", 4)
    daemon.kill()
    cluster.create(volcano_job("plain", [pod("plain")]))
    assert cluster.wait_bound("plain")
    volcano.check_running()
