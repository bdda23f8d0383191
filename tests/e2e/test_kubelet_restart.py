"""A kubelet restart loses no batch pod, on the real API server."""

from tests.e2e.test_batch import ON, offer
from tests.support.daemon import run_berthd
from tests.support.objects import node
from tests.support.usage import BATCH_CPU, batch_pod, node_metric
from tests.support.waiting import eventually


def test_batch_pods_survive_it_after_a_spike_and_after_cleanup(cluster, berthd, kubelet):
    cluster.create(node("n", 10), batch_pod("first", 2000), batch_pod("second", 2000))
    daemon = berthd(ON)
    daemon.post("/v1/metrics", node_metric("n", system=(1, "1Gi")))
    eventually(lambda: len(kubelet.started) == 2)
    daemon.post("/v1/metrics", node_metric("n", system=(5, "1Gi")))
    eventually(lambda: offer(cluster) == 4000, "the Node to show what is held")
    kubelet.restart("n")
    assert daemon.stop() == 0
    assert run_berthd("cleanup", "--config", daemon.policy_path).returncode == 0
    kubelet.restart("n")
    assert kubelet.rejected == {}

    cluster.patch("nodes", "n", {"status": {"allocatable": {BATCH_CPU: "3000"}}}, "status")
    kubelet.restart("n")
    assert list(kubelet.rejected.values()) == [f"OutOf{BATCH_CPU}"], "less than is held does kill a pod"
