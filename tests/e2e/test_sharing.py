"""Queue objects on the real control plane under the shipped RBAC, and beside the answers of a real Volcano."""

from collections import Counter

import pytest
import yaml

from tests.support.daemon import Berthd
from tests.support.extenders import VC_SCHEDULER, start_volcano
from tests.support.objects import node, pod
from tests.support.queues import pod_group, queue, queues_yaml
from tests.support.shares import KOORDINATOR, elastic_quota, koordinator_quota, volcano_queue
from tests.support.waiting import eventually, stays

QUEUES = "queues.scheduling.volcano.sh"
VOLCANO_POLICY = '[scheduler]\nnames = ["volcano"]\n[queues]\nobjects = "volcano"\nvolcano_config = "volcano.conf"'
# Reclaim asks the first tier that has an opinion, so `proportion` must be in it for shares to bound the victims.
VOLCANO_CONFIG = {
    "actions": "enqueue, allocate, reclaim, backfill",
    "tiers": [{"plugins": [{"name": name} for name in ("priority", "gang", "predicates", "proportion", "nodeorder")]}],
}


def bound_by_queue(cluster):
    pods = [found for found in cluster.list("pods") if "deletionTimestamp" not in found["metadata"]]
    return Counter(found["metadata"]["name"][0] for found in pods if found["spec"].get("nodeName"))


def create_queues(cluster, queues):
    """There is no Volcano controller here to open them."""
    cluster.require_crd(QUEUES)
    for made in queues:
        cluster.create(made)
        cluster.patch(QUEUES, made["metadata"]["name"], {"status": made["status"]}, "status")


def job(name, pods, **placement):
    meta = {"annotations": {"scheduling.k8s.io/group-name": name, "volcano.sh/preemptable": "true"}}
    members = [pod(f"{name}{n}", 1, None, meta=meta, schedulerName="volcano", **placement) for n in range(pods)]
    return [pod_group(name, 1, queue=name), *members]


SITUATIONS = {
    "weights": (
        [volcano_queue("a"), volcano_queue("b"), volcano_queue("c", 2)],
        (20, 2, 20),
        {"a": 6, "b": 2, "c": 12},
    ),
    "capability": ([volcano_queue("a", 9, capability=4), volcano_queue("b")], (20, 20), {"a": 4, "b": 16}),
    "fractions stay idle": ([volcano_queue(name) for name in "abc"], (20, 20, 20), {"a": 6, "b": 6, "c": 6}),
    "an idle guarantee": ([volcano_queue("a"), volcano_queue("b", guarantee=5)], (20,), {"a": 15}),
    "a guarantee below the fair part": (
        [volcano_queue("a", guarantee=2), volcano_queue("b", 3)],
        (20, 20),
        {"a": 5, "b": 15},
    ),
}


@pytest.fixture(params=["berthd", "volcano"])
def start_scheduler(request, cluster, berthd):
    if request.param == "berthd":
        return lambda: berthd(VOLCANO_POLICY, files={"volcano.conf": yaml.safe_dump(VOLCANO_CONFIG)})
    if not VC_SCHEDULER:
        pytest.skip("set VC_SCHEDULER to the path of Volcano's scheduler")
    return lambda: start_volcano(cluster, VOLCANO_CONFIG)


@pytest.mark.skipif(not VC_SCHEDULER, reason="set VC_SCHEDULER to the path of Volcano's scheduler")
@pytest.mark.parametrize("situation", SITUATIONS)
def test_volcano_and_berthd_give_the_same_shares(cluster, start_scheduler, situation):
    queues, demands, shares = SITUATIONS[situation]
    create_queues(cluster, queues)
    cluster.create(
        node("n1", 10), node("n2", 10), *(job(name, pods) for name, pods in zip("abc", demands, strict=False))
    )
    start_scheduler()
    eventually(lambda: bound_by_queue(cluster) == shares)
    stays(lambda: bound_by_queue(cluster) == shares, seconds=1.5)


def test_volcano_and_berthd_reclaim_the_same_shares(cluster, start_scheduler, kubelet):
    create_queues(cluster, [volcano_queue("a"), volcano_queue("b", 3)])
    cluster.create(node("n1", 4), node("n2", 4), job("a", 12))
    scheduler = start_scheduler()
    eventually(lambda: [found["status"]["phase"] for found in cluster.list("pods")].count("Running") == 8)
    cluster.create(job("b", 8))
    eventually(lambda: bound_by_queue(cluster) == {"a": 2, "b": 6})
    stays(lambda: len(cluster.list("pods")) == 14, "six evictions", seconds=1.5)
    if isinstance(scheduler, Berthd):
        eventually(
            lambda: cluster.get(QUEUES, "b")["status"].get("allocated") == {"cpu": "6", "memory": "0", "pods": "6"}
        )


@pytest.mark.parametrize(
    ("source", "quota"),
    [
        ("koordinator", koordinator_quota("default/default", 2, 2)),
        ("scheduler-plugins", elastic_quota("default", 2, 4)),
    ],
)
def test_an_elastic_quota_limits_its_namespace_and_shows_its_use(cluster, berthd, source, quota):
    kind = f"elasticquotas.{quota['apiVersion'].partition('/')[0]}"
    cluster.require_crd(kind)
    cluster.create(node("n1"), quota, [pod(f"a{n}") for n in range(3)])
    berthd(f'[queues]\nobjects = "{source}"')
    eventually(
        lambda: cluster.get(kind, "default").get("status") == {"used": {"cpu": "2", "memory": "2Gi", "pods": "2"}}
    )
    stored = cluster.get(kind, "default")
    assert (bound_by_queue(cluster), stored["spec"]) == ({"a": 2}, quota["spec"])
    assert (f"{KOORDINATOR}runtime" in stored["metadata"].get("annotations", {})) == (source == "koordinator")


def test_past_use_survives_a_change_of_leader(cluster, berthd):
    def submit(name):
        cluster.create([pod(f"{name}{n}", meta={"labels": {"queue": name}}) for n in range(12)])

    def past_cpus():
        histories = cluster.list("queuehistories.berthd.io")
        return histories[0].get("averageUse", {}).get("root.a", {}).get("cpu", 0) / 1000 if histories else 0

    files = {"queues.yaml": queues_yaml(queue("a", share_weight=1), queue("b"))}
    cluster.create(node("n1", 12))
    submit("a")
    first = berthd('[queues]\nfile = "queues.yaml"\nusage_half_life = "200ms"', files=files)
    eventually(lambda: past_cpus() > 11.99)
    first.stop()
    cluster.kubectl("delete", "pods", "--all", "--force", "--grace-period=0")
    submit("a")
    submit("b")
    berthd('[queues]\nfile = "queues.yaml"\nusage_half_life = "24h"', files=files)
    eventually(lambda: bound_by_queue(cluster) == {"a": 3, "b": 9})
