"""Aligned pods on the real API server. Every node has two zones of 8 CPUs, of which 7 and 8 can be pinned."""

import json
from collections import Counter

from berthd.model.formats.cpuset import parse_cpuset
from berthd.model.topology import NODE_TOPOLOGIES
from berthd.model.topology.prediction import PREDICTION
from tests.support.admitting import SimulatedKubelet
from tests.support.numa_world import parsed
from tests.support.objects import node, pod
from tests.support.topology import GPU, node_topology
from tests.support.waiting import eventually, stays

ROOM_PER_NODE = 3
"""For pods of 4 CPUs. By requests alone there is room for 16."""


def report(name):
    return node_topology(name, reservedCpus="0", podUids=[])


def add_nodes(cluster, count):
    cluster.create_all([each for n in range(count) for each in (node(f"n{n}", 64), report(f"n{n}"))])


def pods(numbers):
    return [pod(f"p{number}", 4, "128Mi", guaranteed=True) for number in numbers]


def assert_full_and_admissible(cluster, nodes):
    room = nodes * ROOM_PER_NODE
    eventually(lambda: len(cluster.bound()) >= room, f"{room} bound pods")
    stays(lambda: len(cluster.bound()) == room, "no more are bound")
    kubelets = {f"n{n}": SimulatedKubelet(json.dumps(report(f"n{n}")).encode()) for n in range(nodes)}
    predicted = Counter()
    for each in cluster.list("pods"):
        if name := each["spec"].get("nodeName"):
            assert kubelets[name].admit(parsed(each)) is None
            predicted[name] += parse_cpuset(json.loads(each["metadata"]["annotations"][PREDICTION])["cpusets"]["app"])
    assert {cpus.bit_count() for cpus in predicted.values()} == {4 * ROOM_PER_NODE}


def test_with_room_for_n_pods_exactly_n_of_2n_are_bound(cluster, berthd, kubelet):
    add_nodes(cluster, 8)
    berthd()
    cluster.create_all(pods(range(2 * 8 * ROOM_PER_NODE)))
    assert_full_and_admissible(cluster, 8)
    bound = cluster.bound()
    waiting = next(f"default/p{n}" for n in range(48) if f"default/p{n}" not in bound)
    cluster.wait_pending(waiting, "free cpu in zone 0: 3, zone 1: 0")
    cluster.delete("pods", next(iter(bound)))
    eventually(lambda: cluster.bound().keys() - bound.keys(), "the freed CPUs to be used before any new report")
    stays(lambda: len(cluster.bound()) == len(bound))


def test_a_kill_in_mid_burst_over_commits_no_zone(cluster, berthd, kubelet):
    add_nodes(cluster, 40)
    daemon = berthd()
    cluster.create_all(pods(range(20)))
    eventually(cluster.bound)

    def create(number):
        cluster.create(*pods([number]))
        if number == 70:
            daemon.kill()

    cluster.in_parallel(create, range(20, 240))
    assert 0 < len(cluster.bound()) < 40 * ROOM_PER_NODE
    daemon.restart()
    assert_full_and_admissible(cluster, 40)


def test_the_crd_keeps_every_field(cluster):
    resources = {"memory": {"allocatable": "8Gi", "free": "8Gi"}, GPU: {"allocatable": 2, "free": 2}}
    zones = [{"id": zone, "resources": resources, "distances": [10, 10]} for zone in (0, 1)]
    first = node_topology("n1", zones=zones, options=["prefer-closest-numa-nodes"], policy="restricted")
    stand_in = SimulatedKubelet(json.dumps(first).encode())
    stand_in.admit(parsed(pod("p", 2, guaranteed=True, resources={GPU: "1"})))
    cluster.create(json.loads(stand_in.report(5.0)))
    stored = cluster.get("nodetopologies", "n1")
    assert NODE_TOPOLOGIES.read(json.dumps(stored).encode()) == NODE_TOPOLOGIES.read(stand_in.report(5.0))
