"""Shared GPUs are packed and freed on the real control plane. No driver runs."""

from tests.support.devices import claim, device_class, request, resource_slice, results_of, shareable, template, using
from tests.support.moves import policy
from tests.support.objects import node, pod
from tests.support.waiting import eventually
from tests.support.workloads import workload

CLAIMS = ("resource.k8s.io/v1", "ResourceClaim")


def gpu_node(name):
    return node(name), resource_slice(name, [shareable("gpu-0"), shareable("gpu-1")])


def test_a_moved_share_frees_a_gpu_for_a_pod_that_needs_a_whole_one(cluster, berthd, kubelet):
    def start(name, share):
        cluster.create(claim(name, request(share=share)), pod(name, **using(name)))
        return cluster.wait_bound(name)

    def gpus_in_use():
        return [(held["pool"], held["device"]) for stored in cluster.list(CLAIMS) for held in results_of(stored)]

    cluster.create(device_class(), *gpu_node("a"), template("small", request(share=300)))
    cluster.start_controllers("deployment", "replicaset", "resourceclaim-controller", "garbagecollector")
    daemon = berthd('[scheduler]\nstrategy = "least-fragmentation"\n' + policy())
    assert start("whole-a", 1000) == "a"
    from_template = [{"name": "gpu", "resourceClaimTemplateName": "small"}]
    cluster.create(workload("Deployment", "web", 1, pod("", resourceClaims=from_template)))
    eventually(lambda: cluster.list("deployments")[0]["status"].get("readyReplicas"), "the replica to be ready")
    cluster.create(*gpu_node("b"))
    assert start("whole-b", 1000) == "b"
    on_b = {"kubernetes.io/hostname": "b"}
    cluster.create(claim("large", request(share=600)), pod("large", nodeSelector=on_b, **using("large")))
    cluster.wait_bound("large")
    assert len(set(gpus_in_use())) == 4

    daemon.post("/v1/reschedule/pack", None)
    (run,) = eventually(lambda: [run for run in daemon.get("/v1/moves")["runs"] if run["finishedAt"]], "a run")
    assert (run["results"], run["plan"]["summary"]) == ({"Succeeded": 1}, "1 move in 1 batch to free 1 shared GPU")
    assert not cluster.list("movements.berthd.io")[0]["spec"].get("emptiesSource")
    assert start("newcomer", 1000) == "a"
    assert (len(gpus_in_use()), len(set(gpus_in_use()))) == (5, 4)
