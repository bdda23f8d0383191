"""Batch pods on a real kernel: their limits, services' CPU, relief, and the usage that all of it rests on."""

import time

import pytest

from berthd.model.formats.quantity import parse_amount
from berthd.model.formats.times import parse_time
from tests.node import pods
from tests.node.machine import NODE, until
from tests.support.usage import BATCH_MEMORY

MI = 1 << 20
OVERREACH = "dd if=/dev/zero of=/dev/null bs=300M count=1"


def peak_bytes_until_oom(node, cluster, name):
    """Returns the most memory that a pod ever had. Its work must be `OVERREACH`, and then something that lasts."""
    cgroup = node.slice_of(cluster.wait_phase(name))
    until(lambda: "oom_kill 0" not in node.run(f"cat {cgroup}/memory.events"), "the OOM kill")
    return int(node.run(f"cat {cgroup}/memory.peak"))


def greedy(name):
    """A batch pod of 100Mi whose first container takes 300Mi at once. The second keeps the pod's cgroup alive."""
    made = pods.batch(name, 500, "90Mi", OVERREACH)
    made["spec"]["containers"].append(pods.batch("", 500, "10Mi")["spec"]["containers"][0] | {"name": "c1"})
    return made


def test_limits_are_set_before_the_first_container_runs_and_outlast_systemd(cluster, node, figure):
    node.set_policy(pods.BATCH_POLICY)
    margins = []
    for name in ("greedy-1", "greedy-2", "greedy-3"):
        cluster.create(greedy(name))
        assert peak_bytes_until_oom(node, cluster, name) <= 100 * MI
        stored = cluster.get("pods", name)
        limited, started = node.limit_and_start_seconds(stored)
        margins.append(f"{limited:.1f} s against {started:.1f} s")
    figure(f"from a batch pod's cgroup to its limit, against to its sandbox: {', '.join(margins)}")

    node.run("systemctl stop berthd-agent")
    try:
        node.run("systemctl daemon-reload; systemctl daemon-reexec")
        assert node.limits_of(stored) == ("100000 100000", str(100 * MI))
    finally:
        node.run("systemctl start berthd-agent")


def test_usage_agrees_with_the_kubelets_summary(cluster, node, figure):
    node.set_policy(pods.BATCH_POLICY)
    cluster.create(pods.batch("steady", 300, "400Mi", f"{pods.hold_memory(200)} & {pods.SPIN}"))
    cluster.wait_phase("steady")
    time.sleep(40)  # for the averaging window to fill

    def summary():
        whole = cluster.call("GET", f"/api/v1/nodes/{NODE}/proxy/stats/summary?only_cpu_and_memory=true")
        return next(entry for entry in whole["pods"] if entry["podRef"]["name"] == "steady")

    before = summary()
    time.sleep(30)
    after, explained = summary(), node.get(f"/v1/nodes/{NODE}")
    used = next(entry["used"] for entry in explained["pods"] if entry["pod"] == "default/steady")
    seconds = parse_time(after["cpu"]["time"]) - parse_time(before["cpu"]["time"])
    cpu_milli = (after["cpu"]["usageCoreNanoSeconds"] - before["cpu"]["usageCoreNanoSeconds"]) / seconds / 1e6
    memory_bytes = after["memory"]["workingSetBytes"]
    figure(
        f"a pod's use by the agent: {used['cpu']}m, {used['memory'] / MI:.1f}Mi; "
        f"by the kubelet's summary: {cpu_milli:.0f}m, {memory_bytes / MI:.1f}Mi"
    )
    assert used["cpu"] == pytest.approx(cpu_milli, rel=0.15)
    assert used["memory"] == pytest.approx(memory_bytes, rel=0.05)


def test_a_service_that_wakes_up_gets_its_cpu_back(cluster, node, figure):
    """The emulated CPUs share the host's few real ones, so batch pods slow the service as they would through shared
    cores, caches and memory. CPU weights cannot help with that; only suppression does."""
    count = "while :; do i=0; while [ $i -lt 2000 ]; do i=$((i+1)); done; echo; done"
    node.set_policy(f"{pods.BATCH_POLICY}\n[relief]\nsuppress_cpu_percent = 15")

    def throughput(name):
        cluster.create(pods.service(name, "1", work=count))
        cluster.wait_phase(name)
        time.sleep(20)  # a few of the agent's samples
        lines, began_at = len(cluster.logs(name)), time.monotonic()
        time.sleep(40)
        rate = (len(cluster.logs(name)) - lines) / (time.monotonic() - began_at)
        cluster.delete("pods", name, grace=1)
        until(lambda: not cluster.get("pods", name), "the service to end")
        return rate

    alone = throughput("alone")
    cluster.create(pods.batch("hog", 4000, work=" & ".join([f"({pods.SPIN})"] * 4)))
    hog = cluster.wait_phase("hog")
    suppressed = throughput("suppressed")
    node.run("systemctl stop berthd-agent; /opt/berthd/bin/berthd agent --undo")
    try:
        assert node.limits_of(hog) == ("max 100000", "max")
        unlimited = throughput("unlimited")
    finally:
        node.run("systemctl start berthd-agent")
    figure(
        f"a service's rounds a second: {alone:.1f} alone, {unlimited:.1f} beside a batch pod without the agent, "
        f"{suppressed:.1f} with it"
    )
    assert suppressed > unlimited


def test_relief_evicts_a_batch_pod_under_real_memory_pressure(cluster, node):
    relief = "enable = true\ncpu_threshold_percent = 100\nmemory_threshold_percent = 45\nmemory_target_percent = 42"
    node.set_policy(f"{pods.BATCH_POLICY.replace('= 90', '= 45')}\n[relief]\n{relief}")
    cluster.create(pods.batch("large", 2000, "1400Mi", pods.hold_memory(1200)), pods.batch("small"))
    for name in ("large", "small"):
        cluster.wait_phase(name)
    cluster.create(pods.service("web", work=pods.hold_memory(1200)))
    (event, *_) = until(lambda: cluster.events("large", "PressureRelief"), "relief")
    assert "memory use is" in event["message"]
    until(lambda: not cluster.get("pods", "large"), "the victim to end")
    assert cluster.get("pods", "web")["status"]["phase"] == "Running"


def test_a_kubelet_restart_kills_no_batch_pod_whose_figure_has_fallen(cluster, node):
    node.set_policy(pods.BATCH_POLICY)
    cluster.create(*(pods.batch(name, 1000, "1Gi") for name in ("first", "second")))
    before = {name: cluster.wait_phase(name)["status"]["containerStatuses"] for name in ("first", "second")}
    lowered = pods.BATCH_POLICY.replace(
        "memory_reclaim_threshold_percent = 90", "memory_reclaim_threshold_percent = 30"
    )
    for policy in (lowered, ""):
        node.set_policy(policy)
        until(
            lambda: parse_amount(BATCH_MEMORY, cluster.allocatable()[BATCH_MEMORY]) == 2048 * MI, "the figure to fall"
        )
        node.restart_kubelet()
        cluster.create(pods.batch("late"), pods.service("marker"))
        cluster.wait_phase("marker")
        cluster.wait_unschedulable("late")
        assert {name: cluster.wait_phase(name)["status"]["containerStatuses"] for name in before} == before
        for name in ("late", "marker"):
            cluster.delete("pods", name)
    assert "which is what its pods hold" in " ".join(node.berthd(f"explain node {NODE}").split())
