"""On a real kernel, a batch pod goes before a service is hurt, and a service may burst."""

import json
import time

from tests.node import pods
from tests.node.machine import until

MI = 1 << 20
POLICY = """
[batch]
enable = true
cpu_reclaim_threshold_percent = 100
memory_reclaim_threshold_percent = {percent}
metric_report_interval_seconds = {interval}
metric_aggregate_duration_seconds = 300

[relief]
enable = true
cpu_threshold_percent = 100
memory_threshold_percent = {percent}
memory_target_percent = {target}
"""
EXECUTOR_MI, DRIVER_MI = 300, 50
KUBELET_RESERVED_MI = 1024


def memory_mi(node):
    """The node's capacity, and its use as the agent measures it."""
    sizes = {line.split(":")[0]: int(line.split()[1]) // 1024 for line in node.run("cat /proc/meminfo").splitlines()}
    return sizes["MemTotal"], sizes["MemTotal"] - sizes["MemFree"] - sizes["Inactive(file)"]


def cgroup_of(node, pod):
    """The directory of the cgroup in which crun runs a pod's first container."""
    container = pod["status"]["containerStatuses"][0]["containerID"].partition("//")[2]
    return node.run(f"find /sys/fs/cgroup/kubepods.slice -type d -path '*{container}*/container'")


def oom_kills(node):
    return int(node.run("sed -n 's/^oom_kill //p' /proc/vmstat"))


def test_a_services_sudden_growth_evicts_an_executor_and_the_service_lives(cluster, node, figure):
    capacity, idle = memory_mi(node)
    idle = max(idle, KUBELET_RESERVED_MI)
    # The threshold leaves room for the job and 500Mi more. The target is 3% lower, so one executor is enough.
    percent = -(-(idle + 2 * EXECUTOR_MI + DRIVER_MI + 500) * 100 // capacity)
    assert percent < 90, f"the node already uses {idle}Mi of {capacity}Mi"
    node.set_policy(POLICY.format(percent=percent, target=percent - 3, interval=10))

    size_file = "/tmp/grow"
    work = f"until [ -s {size_file} ]; do sleep 1; done; " + pods.hold_memory(f"$(cat {size_file})")
    cluster.create(pods.service("web", work=work))
    web = cluster.wait_phase("web")
    job = {"driver": DRIVER_MI, "executor-1": EXECUTOR_MI, "executor-2": EXECUTOR_MI}
    for name, size in job.items():
        labels = {"spark-role": name.partition("-")[0]}
        cluster.create(pods.batch(name, 100, f"{size + 30}Mi", pods.hold_memory(size), labels=labels))
    for name, size in job.items():
        current = f"cat {node.slice_of(cluster.wait_phase(name))}/memory.current"
        until(lambda current=current, size=size: int(node.run(current)) > size * MI, f"{name} to fill its memory")

    # From its next reply on, the agent reports every ten minutes, so only a spike can bring a report in time.
    node.set_policy(POLICY.format(percent=percent, target=percent - 3, interval=600))
    time.sleep(30)
    assert set(cluster.pods()) == {"web", *job}

    kills, growth_mi = oom_kills(node), capacity * percent // 100 - memory_mi(node)[1] + 80
    cgroup = cgroup_of(node, web)
    node.run(
        f"root=/proc/$(head -1 {cgroup}/cgroup.procs)/root; mkdir -p $root/tmp; echo {growth_mi} > $root{size_file}"
    )
    began = time.monotonic()

    def relieved():
        records = node.get("/v1/timeline")["relief"]
        return [record for record in records if record["pod"].removeprefix("default/") in job]

    evicted = until(relieved, "relief to evict", timeout=240)
    figure(f"an executor was evicted {time.monotonic() - began:.0f} s after a service began to grow by {growth_mi}Mi")
    assert all(record["pod"].startswith("default/executor") for record in evicted), json.dumps(evicted)
    victim = evicted[0]["pod"].removeprefix("default/")
    until(lambda: victim not in cluster.pods(), "the executor to end")
    assert "memory use is" in cluster.events(victim, "PressureRelief")[0]["message"]

    for name in ("web", "driver"):
        survivor = cluster.get("pods", name)
        assert (survivor["status"]["phase"], survivor["metadata"].get("deletionTimestamp")) == ("Running", None)
    held = f"cat {cgroup}/memory.current"
    until(lambda: int(node.run(held)) > growth_mi * MI, "the service to hold what it grew to")
    assert oom_kills(node) == kills


def test_a_throttled_service_bursts_until_the_policy_says_otherwise(cluster, node):
    burst = {"clusterStrategy": {"policy": "auto", "cfsQuotaBurstPercent": 200, "sharePoolThresholdPercent": 100}}
    colocation = {"enable": True, "metricReportIntervalSeconds": 10}
    data = {"colocation-config": json.dumps(colocation), "cpu-burst-config": json.dumps(burst)}
    node.write("/etc/berthd/slo.json", json.dumps({"kind": "ConfigMap", "data": data}))
    node.set_policy('[batch]\ncolocation_config = "slo.json"')
    resources = {"requests": {"cpu": "50m"}, "limits": {"cpu": "100m"}}
    cluster.create(pods.pod("web", pods.container("c0", resources, pods.SPIN)))
    cgroup = cgroup_of(node, cluster.wait_phase("web"))

    def quota_and_burst():
        return node.run(f"cat {cgroup}/{{cpu.max,cpu.max.burst}} {cgroup}/../../cpu.max").splitlines()

    until(lambda: quota_and_burst() == ["20000 100000", "10000", "20000 100000"], "the quota to double", timeout=300)
    node.set_policy(pods.BATCH_POLICY)
    until(lambda: quota_and_burst() == ["10000 100000", "0", "10000 100000"], "the limit to be restored", timeout=300)
    node.run("rm /etc/berthd/slo.json")
