import json
import shutil
import tracemalloc

import pytest

from berthd.agent.node import LocalNode
from berthd.agent.sample import Interval, Use, take_sample
from berthd.agent.service import Agent
from berthd.agent.window import Window
from berthd.model.batch.push import BatchPod, NodeOrders
from berthd.model.batch.usage import NODE_METRICS, amounts_of
from berthd.model.formats.times import parse_time
from tests.agent.watched import EPOCH, Watched
from tests.support.node_tree import GI, NodeTree, write

WEB = "0b7c1f0e-5d1a-4c59-9a53-0d6f1f6f7a01"


def add_web(tree):
    tree.add_pod(WEB, "shop", "web", cpu_milli=2000, memory_bytes=4 * GI)


def test_node_system_and_pods_in_every_layout(any_tree):
    add_web(any_tree)
    any_tree.add_pod("5f" * 16, "kube-system", "etcd-n.example", qos="guaranteed", cpu_milli=100, memory_bytes=GI)
    any_tree.add_pod("a-b", "jobs", "crunch", qos="besteffort", cpu_milli=3000, memory_bytes=2 * GI)
    watched = Watched(any_tree).run()
    assert watched.use == {
        "node": (5600, 8 * GI),
        "system": (500, GI),
        "shop/web": (2000, 4 * GI),
        "kube-system/etcd-n.example": (100, GI),
        "jobs/crunch": (3000, 2 * GI),
    }
    assert watched.lacks == ""
    usage = NODE_METRICS.read(json.dumps(watched.item("NodeMetric")).encode())
    assert (usage.updated_at, amounts_of(usage.pods["shop/web"])) == (EPOCH + 5, (2000, 4 * GI))


@pytest.mark.parametrize("driver", ["systemd", "cgroupfs"])
def test_pods_under_the_kubelets_cgroup_root(tmp_path, driver):
    tree = NodeTree(tmp_path, driver=driver, config={"cgroupRoot": "/my-node/kubelet"})
    add_web(tree)
    assert Watched(tree).run().use["shop/web"] == (2000, 4 * GI)


def test_averages_follow_the_window(tree):
    add_web(tree)
    watched = Watched(tree).run(100)
    tree.set_use(WEB, cpu_milli=4000, memory_bytes=2 * GI)
    assert watched.run(50).use["shop/web"] == (3000, 3 * GI)
    assert watched.run(50).use["shop/web"] == (4000, 2 * GI)


def test_the_running_agent_follows_cpu_at_every_sample_and_memory_at_every_second(tree):
    add_web(tree)
    node = LocalNode("n", tree.roots)
    agent, seen = Agent(node, None), []
    agent.step(0)
    for step in range(1, 5):
        tree.set_use(WEB, cpu_milli=100 * step, memory_bytes=step * GI)
        tree.advance(5)
        agent.step(5 * step)
        seen.append(node.latest.pods[WEB])
    assert seen == [Use(100, 4 * GI), Use(200, 2 * GI), Use(300, 2 * GI), Use(400, 4 * GI)]


def test_a_pod_that_ended_is_not_taken_for_the_system(tree):
    add_web(tree)
    watched = Watched(tree).run(50)
    tree.remove_pod(WEB)
    assert watched.run(50).use == {"node": (1500, 3 * GI), "system": (500, GI)}


def test_a_new_pod_has_no_entry_until_it_has_a_rate(tree):
    watched = Watched(tree).run(50)
    add_web(tree)
    assert "shop/web" not in watched.run().use
    assert watched.run().use["shop/web"] == (2000, 4 * GI)


def test_two_pods_of_one_name_add_up(tree):
    add_web(tree)
    tree.add_pod("newer", "shop", "web", cpu_milli=100, memory_bytes=GI)
    assert Watched(tree).run().use["shop/web"] == (2100, 5 * GI)


def test_a_pod_without_a_name_counts_as_the_system_unless_the_orders_name_it(tree):
    add_web(tree)
    tree.add_pod("b", "jobs", "crunch", qos="besteffort", cpu_milli=3000, memory_bytes=GI)
    shutil.rmtree(tree.root / "var/log")
    watched = Watched(tree, NodeOrders(10, 100, (BatchPod("b", "jobs", "crunch"),))).run()
    assert watched.use == {"node": (5500, 6 * GI), "system": (2500, 5 * GI), "jobs/crunch": (3000, GI)}
    assert watched.status["podsMetric"][0]["priority"] == "koord-batch"
    assert "the names of 1 of the pods" in watched.lacks


@pytest.mark.parametrize("nanos", [0, 10**18], ids=["reset", "jump"])
def test_a_pods_counter_that_resets_or_jumps_leaves_its_average_alone(tree, nanos):
    add_web(tree)
    watched = Watched(tree).run(50)
    tree.pods[WEB].cpu_nanos = nanos
    assert watched.run().use["shop/web"] == (2000, 4 * GI)
    assert watched.run().use["shop/web"] == (2000, 4 * GI)


def test_the_nodes_counter_resets(tree):
    watched = Watched(tree).run(50)
    write(tree.proc / "stat", "cpu  1 0 0 0 0 0 0 0\ncpu0 1 0 0 0 0 0 0 0\nintr 0\n")
    assert watched.read().use["node"] == (500, GI)
    assert "reset" in watched.lacks
    assert parse_time(watched.status["updateTime"]) == EPOCH + 50


@pytest.mark.parametrize("name", ["cpu.stat", "memory.current", "memory.stat"])
@pytest.mark.parametrize("content", [None, "", "usage_usec 12", "12", "\0\0\n"])
def test_a_pod_with_an_unreadable_file_gets_no_entry(tree, name, content):
    add_web(tree)
    watched = Watched(tree)
    tree.advance(5)
    tree.file(WEB, name).unlink() if content is None else write(tree.file(WEB, name), content)
    assert watched.read().use == {"node": (2500, 5 * GI), "system": (2500, 5 * GI)}
    assert str(tree.file(WEB, name)) in watched.lacks


def test_a_cgroup_that_vanishes_after_it_was_listed_is_no_fault(any_tree):
    add_web(any_tree)
    kubelet = Watched(any_tree).node.kubelet
    listed = kubelet.pods()
    any_tree.remove_pod(WEB)
    sample = take_sample(str(any_tree.proc), kubelet.cgroups, listed, 5)
    assert (list(listed), sample.pods, sample.lacks) == ([WEB], {}, ())


def test_an_unreadable_node_file_ages_the_report_and_then_takes_its_time_away(tree):
    watched = Watched(tree).run(50)
    (tree.proc / "meminfo").unlink()
    assert parse_time(watched.read(30).status["updateTime"]) == EPOCH + 50
    assert "updateTime" not in watched.read(100).status
    assert watched.use["node"][1] is None
    assert "meminfo" in watched.lacks


def test_a_day_long_window_takes_no_more_memory_as_it_fills():
    window = Window()
    pods = {str(uid): Use(1.0, 1.0) for uid in range(10)}
    tracemalloc.start()
    for step in range(2000):
        window.add(Interval(50.0 * step, 50.0, 8, Use(20.0, 20.0), pods), pods, 86400)
    used_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used_bytes < 100_000
    assert window.averages().system == Use(10.0, 10.0)
