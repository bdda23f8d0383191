"""Real workloads under berthd, made by kube-controller-manager's own controllers; and the way out again."""

import threading
from contextlib import contextmanager

from tests.support import storage as s
from tests.support.checks import overcommitted
from tests.support.control_plane import VOLUME_CONTROLLERS
from tests.support.daemon import run_berthd
from tests.support.objects import REPOSITORY, node, pod
from tests.support.waiting import eventually, stays
from tests.support.workloads import running_pods, workload

CONTROLLERS = ("statefulset", "deployment", "replicaset", "job", *VOLUME_CONTROLLERS)


def provision(cluster, claim, host):
    name, metadata = f"pv-{claim['metadata']['uid']}", claim["metadata"]
    reference = {"namespace": metadata["namespace"], "name": metadata["name"], "uid": metadata["uid"]}
    made = s.volume(
        name, claim["spec"]["storageClassName"], nodeAffinity=s.affinity(s.HOSTNAME, host), claimRef=reference
    )
    cluster.create({**made, "status": None})


def give_back(cluster, claim_name):
    """How a provisioner says that it has failed."""
    cluster.patch("persistentvolumeclaims", claim_name, {"metadata": {"annotations": {s.SELECTED_NODE: None}}})


def selected_node(claim):
    return claim["metadata"].get("annotations", {}).get(s.SELECTED_NODE)


@contextmanager
def provisioner(cluster, failing=()):
    """A stand-in that makes a volume on each selected node but the failing ones. Gives the nodes asked for."""
    stopping, asked, served = threading.Event(), [], set()

    def serve():
        while not stopping.wait(0.1):
            for claim in cluster.list("persistentvolumeclaims"):
                if (host := selected_node(claim)) and claim["metadata"]["uid"] not in served:
                    asked.append(host)
                    if host in failing:
                        give_back(cluster, claim["metadata"]["name"])
                    else:
                        provision(cluster, claim, host)
                        served.add(claim["metadata"]["uid"])

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield asked
    finally:
        stopping.set()
        thread.join()


def assert_volumes_are_where_their_pods_are(cluster):
    for each in cluster.list("pods"):
        for volume in each["spec"].get("volumes", ()):
            name = volume.get("persistentVolumeClaim", {}).get("claimName") or f"{each['metadata']['name']}-v0"
            held = cluster.get("persistentvolumes", cluster.get("persistentvolumeclaims", name)["spec"]["volumeName"])
            assert held["spec"]["nodeAffinity"] == s.affinity(s.HOSTNAME, each["spec"]["nodeName"])


def test_stateful_sets_a_deployment_and_a_job_run_and_outlive_berthd(cluster, berthd, kubelet):
    cluster.start_controllers(*CONTROLLERS)
    cluster.create([node(f"n{n}", cpu=16, labels={s.ZONE: zone}) for n, zone in enumerate("aabc")])
    cluster.create(s.storage_class("local"), s.storage_class("made", s.DRIVER, zones=("a", "b")))
    cluster.create([s.volume(f"disk-{n}", on=host) for n, host in enumerate(["n1", "n3", "n3", "n2"])])
    daemon = berthd()
    with provisioner(cluster) as asked:
        cluster.create(
            workload("StatefulSet", "db", 3, claims=[s.claim("data")]),
            workload("StatefulSet", "queue", 3, claims=[s.claim("data", "made")]),
            workload("Deployment", "web", 2, template=s.pod_with("", s.ephemeral("made"))),
            workload("Job", "report", 2),
        )
        eventually(lambda: len(running_pods(cluster)) == 10, "every pod to run")
    assert_volumes_are_where_their_pods_are(cluster)
    assert (len(asked), "n3" in asked, overcommitted(cluster)) == (5, False, [])

    before = cluster.get("pods", "db-1")
    cluster.delete("pods", "db-1")
    again = eventually(
        lambda: (p := running_pods(cluster).get("db-1")) and p["metadata"]["uid"] != before["metadata"]["uid"] and p
    )
    assert again["spec"]["nodeName"] == before["spec"]["nodeName"]
    for name in (name for name in running_pods(cluster) if name.startswith("report")):
        kubelet.finish(name)
    eventually(lambda: cluster.get("jobs", "report")["status"].get("succeeded") == 2, "the Job to succeed")

    # The uninstall in docs/workloads.md.
    refused = run_berthd("cleanup", "--config", daemon.policy_path)
    assert (refused.returncode, "Nothing was changed" in refused.stderr) == (1, True)
    assert daemon.stop() == 0
    cluster.patch("statefulsets", "db", {"spec": {"replicas": 4}})
    cluster.create(pod("ordinary", schedulerName="default-scheduler"))
    eventually(lambda: cluster.get("pods", "db-3"), "a pod that nobody schedules")
    cluster.start_scheduler((REPOSITORY / "config/kube-scheduler-fallback.yaml").read_text())
    cleaned = run_berthd("cleanup", "--config", daemon.policy_path, "--kubeconfig", cluster.admin_kubeconfig)
    assert cleaned.returncode == 0, cleaned.stderr
    assert all(name in cleaned.stdout for name in ("default/db", "default/queue", "default/web"))
    eventually(lambda: not cluster.list("pods", fieldSelector="status.phase=Pending"), "no pod to be left pending")
    assert len(running_pods(cluster)) == 10


def test_failed_provisioning_is_tried_on_other_nodes(cluster, berthd):
    cluster.start_controllers("persistentvolume-binder")
    cluster.create(node("big", cpu=64), node("small", cpu=2), s.storage_class("made", s.DRIVER))
    berthd()
    with provisioner(cluster, failing=["big"]) as asked:
        cluster.create(s.claim("data", "made"), s.pod_with("db", "data"))
        assert cluster.wait_bound("db") == "small"
    assert asked == ["big", "small"]


def test_room_is_held_while_a_volume_is_made_and_given_back_after_the_timeout(cluster, berthd):
    cluster.start_controllers("persistentvolume-binder")
    cluster.create(node("n1", cpu=2), s.storage_class("made", s.DRIVER))
    daemon = berthd('[volumes]\nbind_timeout = "1h"')
    cluster.create(s.claim("data", "made"), s.pod_with("db", "data", cpu=2))
    eventually(lambda: selected_node(cluster.get("persistentvolumeclaims", "data")), "the node to be selected")
    cluster.create(pod("web", 2))
    cluster.wait_pending("web", "insufficient cpu")

    daemon.write_policy('[volumes]\nbind_timeout = "1s"')
    daemon.restart()
    assert cluster.wait_bound("web") == "n1"
    cluster.delete("pods", "web")
    assert cluster.wait_pending("db", "no room held")["reason"] == "VolumeUnavailable"
    provision(cluster, cluster.get("persistentvolumeclaims", "data"), "n1")
    assert cluster.wait_bound("db") == "n1"


def test_claims_wait_for_what_they_lack_and_a_burst_shares_no_volume(cluster, berthd, proxy):
    cluster.start_controllers("persistentvolume-binder")
    cluster.create(node("n1", cpu=32), node("n2", cpu=32), s.claim("c0"), s.pod_with("p0", "c0"))
    berthd(kubeconfig=proxy.kubeconfig())
    assert cluster.wait_pending("p0", "StorageClass not found (claim c0, class local)")["reason"] != "Unschedulable"
    cluster.create(s.storage_class("local"))
    cluster.wait_pending("p0", "didn't find available persistent volumes to bind")

    proxy.lose_reply(r"^PATCH .*/persistentvolumes/")
    cluster.create_all([each for n in range(1, 12) for each in (s.claim(f"c{n}"), s.pod_with(f"p{n}", f"c{n}"))])
    cluster.create_all([s.volume(f"pv{n}", on=f"n{n % 2 + 1}") for n in range(6)])
    eventually(lambda: len(cluster.bound()) == 6, "a pod for each volume")
    stays(lambda: len(cluster.bound()) == 6, seconds=0.5)
    for name in {f"p{n}" for n in range(12)} - {key.partition("/")[2] for key in cluster.bound()}:
        cluster.delete("pods", name)
    assert_volumes_are_where_their_pods_are(cluster)
