"""Each program of the node restarts under load, and then the node reboots."""

import json

from berthd.model.formats.cpuset import parse_cpuset
from tests.node import pods
from tests.node.machine import NODE, until

LIMITS = ("20000 100000", str(100 << 20))


def start_load(cluster, node):
    node.set_policy(pods.BATCH_POLICY)
    own_limits = {"restartPolicy": "Always"}
    cluster.create(pods.guaranteed("pinned", 2, **own_limits), pods.batch("job", 200, work=pods.SPIN, **own_limits))
    return {name: cluster.wait_phase(name) for name in ("pinned", "job")}


def containers(found):
    return {
        name: [status["containerID"] for status in pod["status"]["containerStatuses"]] for name, pod in found.items()
    }


def assert_berthd_is_right(cluster, node):
    """Its free CPUs are the kubelet's, and a new pod of each class starts as it says."""

    def agrees():
        zones = (node.get(f"/v1/nodes/{NODE}")["topology"] or {}).get("zones", ())
        free = sum(
            parse_cpuset(held["cpus"]) for zone in zones for held in zone["cpuOwners"] if held["owner"] == "free"
        )
        shared = json.loads(node.run("cat /var/lib/kubelet/cpu_manager_state"))["defaultCpuSet"]
        return free == parse_cpuset(shared) & ~1  # CPU 0 is reserved

    until(agrees, "berthd to have the kubelet's free CPUs")
    cluster.create(pods.guaranteed("new-pinned", 3), pods.batch("new-job", 200))
    assert node.limits_of(cluster.wait_phase("new-job")) == LIMITS
    predicted = pods.prediction_of(cluster.wait_phase("new-pinned"))["cpusets"]["c0"]
    assert until(lambda: cluster.logs("new-pinned"), "its log").strip() == predicted
    for name in ("new-pinned", "new-job"):
        cluster.delete("pods", name, grace=1)
    until(lambda: len(cluster.pods()) == 2, "the new pods to end")


def test_no_pod_is_lost_and_no_limit_lapses_when_a_program_restarts(cluster, node):
    running = start_load(cluster, node)
    cgroup = node.slice_of(running["job"])
    sample = (
        f"while read cpu < {cgroup}/cpu.max && read memory < {cgroup}/memory.max; do echo $cpu $memory; sleep 0.5; done"
    )
    node.write("/root/sample", sample)
    node.run("systemd-run --collect --unit sample -p StandardOutput=truncate:/root/samples sh /root/sample")

    node.restart_kubelet()
    node.run("systemctl restart containerd")
    assert_berthd_is_right(cluster, node)
    node.run("systemctl restart berthd-agent berthd; systemctl daemon-reload")
    assert_berthd_is_right(cluster, node)

    assert set(node.run("systemctl stop sample; cat /root/samples").splitlines()) == {" ".join(LIMITS)}
    assert containers(cluster.pods()) == containers(running)


def test_a_pod_that_waits_for_a_zone_still_waits_after_berthd_restarts(cluster, node):
    node.wait_reported()
    cluster.create(pods.guaranteed("wide", 5))
    cluster.wait_unschedulable("wide", "TopologyAffinityError")
    node.run("systemctl stop berthd-agent; systemctl restart berthd")
    try:
        cluster.create(pods.guaranteed("narrow", 1), pods.service("unaligned"))
        cluster.wait_phase("unaligned")
        for name in ("wide", "narrow"):
            cluster.wait_unschedulable(name, "no NUMA topology report yet")
    finally:
        node.run("systemctl start berthd-agent")
    cluster.wait_phase("narrow")
    cluster.wait_unschedulable("wide", "TopologyAffinityError")


def test_after_a_reboot_pods_return_with_their_limits_before_berthd_does(cluster, node, figure):
    running = start_load(cluster, node)
    boot_id = node.run("systemctl disable berthd; cat /proc/sys/kernel/random/boot_id")
    try:
        # Each boot divides the memory between the zones a little differently, and the kubelet then refuses its file.
        node.run("systemctl stop kubelet; rm /var/lib/kubelet/memory_manager_state; sync")
        node.attempt("systemctl reboot --force")
        until(
            lambda: node.attempt("cat /proc/sys/kernel/random/boot_id").stdout.strip() not in ("", boot_id), "the boot"
        )

        def restarted():
            found = cluster.pods()
            statuses = [pod["status"]["containerStatuses"][0] for pod in found.values()]
            return all(status["restartCount"] and status["ready"] for status in statuses) and found

        job = until(restarted, "the pods to run again")["job"]
        assert job["metadata"]["uid"] == running["job"]["metadata"]["uid"]
        assert node.limits_of(job) == LIMITS
        limited, started = node.limit_and_start_seconds(job)
        figure(f"after a reboot, from the cgroup to its limit: {limited:.1f} s; to its sandbox: {started:.1f} s")
        assert limited < started
    finally:
        until(lambda: node.attempt("systemctl enable --now berthd").returncode == 0, "berthd")
    node.wait_leading()
    assert_berthd_is_right(cluster, node)
