"""The agent reports a spike in memory at once, leaves huge pages out of use, and lets services burst."""

import json
import subprocess

import pytest
from msgspec.structs import replace

from berthd.agent.burst import Burster, quota_step
from berthd.agent.limits import batch_budget_milli
from berthd.agent.sample import Interval, Use
from berthd.model.batch.push import BatchPod, BurstPod, NodeOrders
from berthd.model.batch.usage import read_usage
from berthd.model.formats.quantity import NANOS
from tests.agent.test_push import BERTHD
from tests.agent.watched import ORDERS, Watched
from tests.support.embedded import embedded_daemon, until
from tests.support.node_tree import GI, NodeTree, write
from tests.support.objects import node, pod
from tests.support.usage import batch_pod


async def test_a_spike_evicts_the_batch_pod_without_waiting_for_the_next_report(tmp_path):
    tree = NodeTree(tmp_path)
    tree.add_pod("web", "default", "web", memory_bytes=4 * GI)
    tree.add_pod("job", "default", "job", qos="besteffort", memory_bytes=8 * GI)
    policy = "[batch]\nenable = true\nmetric_report_interval_seconds = 3600\n[relief]\nenable = true"
    async with embedded_daemon(policy) as daemon:
        job = batch_pod("job", 1000, "8Gi", on="n", meta={"uid": "job"})
        await daemon.put(node("n"), pod("web", on="n", meta={"uid": "web"}), job)
        command = [*BERTHD, "agent", "--node", "n", "--server", daemon.url, "--enforce", *tree.flags()]
        with tree.running(), subprocess.Popen(command) as agent:
            try:
                await until(lambda: tree.memory_limit_bytes("job"), 60)
                tree.set_use("web", memory_bytes=20 * GI)
                await until(lambda: "default/job" not in daemon.bound(), 60)
            finally:
                agent.terminate()
        usage = daemon.hub.snapshot.state("n").usage
        assert usage.pods["default/web"][1] < 20 * GI * NANOS == usage.newest_sample.pod_bytes["default/web"] * NANOS
        assert usage.newest_sample.service_cpu_milli > 0
        assert list(daemon.bound()) == ["default/web"]


@pytest.mark.parametrize(
    "lines",
    [f"Hugetlb: {8 << 20} kB\n", "HugePages_Total:    4096\nHugepagesize:       2048 kB\n"],
    ids=["of all sizes", "an old kernel"],
)
def test_huge_pages_are_reported_apart_from_use(tree, lines):
    tree.set_use(memory_bytes=9 * GI)
    tree.advance(5)
    write(tree.proc / "meminfo", (tree.proc / "meminfo").read_text() + lines)
    watched = Watched(tree).read()
    assert watched.use["system"][1] == GI
    assert read_usage(json.dumps(watched.item("NodeMetric")).encode()).system[1] == 9 * GI * NANOS


def interval(node_milli, **pods):
    return Interval(0, 5, 8, Use(node_milli, 0), {uid: Use(milli, 0) for uid, milli in pods.items()})


@pytest.mark.parametrize(
    ("node_milli", "changes", "budget_milli"),
    [(2000, {}, 3200), (2000, {"suppress_max_milli": 1000}, 1000), (7000, {"suppress_min_percent": 10}, 800)],
)
def test_suppression_has_a_cap_and_a_floor(node_milli, changes, budget_milli):
    assert batch_budget_milli((), NodeOrders(10, 100, (), 65, **changes), interval(node_milli)) == budget_milli


@pytest.mark.parametrize(
    ("latest", "changes", "step"),
    [
        pytest.param(interval(3000), {}, 1.2, id="idle"),
        pytest.param(interval(3800), {}, 1.0, id="nearly busy"),
        pytest.param(interval(4000), {}, 0.8, id="busy"),
        pytest.param(interval(7000, job=5000), {"batch_pods": (BatchPod("job", "a", "b"),)}, 1.2, id="with batch"),
        pytest.param(interval(3000, db=1000), {"pinned_milli": {"db": 4000}}, 0.8, id="the shared CPUs are busy"),
        pytest.param(interval(None), {}, 1.0, id="unknown"),
    ],
)
def test_quotas_grow_only_while_the_shared_cpus_are_idle(latest, changes, step):
    assert quota_step(latest, replace(ORDERS, **changes)) == step


BURSTING = (BurstPod("web", 1000, 150),)


@pytest.mark.parametrize(
    "limited", [["app"], ["app/container"], ["app", "app/container"]], ids=["runc", "crun", "crun, with both limited"]
)
def test_a_throttled_service_bursts_and_is_restored(any_tree, limited):
    tree, is_v2 = any_tree, any_tree.version == 2
    tree.add_pod("web", "shop", "web")
    quota_file, burst_file = ("cpu.max", "cpu.max.burst") if is_v2 else ("cpu.cfs_quota_us", "cpu.cfs_burst_us")
    of_pod = tree.file("web", quota_file).parent
    of_container, local = [of_pod / name for name in limited], Watched(tree).node
    (tree.root / "state").mkdir()

    def limit(directories, micros):
        for directory in directories:
            write(directory / quota_file, f"{micros} 100000\n" if is_v2 else f"{micros}\n")

    def figures(directory):
        return tuple(int((directory / name).read_text().split()[0]) // 1000 for name in (quota_file, burst_file))

    def steps(count, factor, pods=BURSTING, throttled=True):
        """With a new burster each time, as after a restart. Returns the container's figures, then the pod's."""
        burster = Burster(str(tree.root / "state"))
        for periods in range(count):
            write(of_container[-1] / "cpu.stat", f"nr_periods 99\nnr_throttled {periods if throttled else 0}\n")
            assert burster.apply(local.kubelet.cgroups, local.pods, pods, factor) == []
        (alike,) = set(map(figures, of_container))
        return [*alike, *figures(of_pod)]

    limit([of_pod / "app"], "max" if is_v2 else -1)
    limit(of_container, 100_000)
    limit([of_pod], 150_000)
    for directory in (*of_container, of_pod):
        write(directory / burst_file, "0\n")
        write(directory / "cpu.stat", "nr_throttled 0\n")
    assert steps(3, 1.2, throttled=False) == [100, 100, 150, 150]
    assert steps(2, 1.2) == [120, 100, 170, 150]
    assert steps(9, 1.2) == [150, 100, 200, 150]
    assert steps(1, 0.8) == [120, 100, 170, 150]
    limit(of_container, 200_000)  # the kubelet resizes it
    limit([of_pod], 250_000)
    assert steps(2, 1.2) == [240, 200, 290, 250]
    assert steps(1, 1.0, pods=()) == [200, 0, 250, 0]
    assert list((tree.root / "state").iterdir()) == []
