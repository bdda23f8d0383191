"""Batch pods' limits come before their containers, and outlast systemd, lagging replicas and reboots."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import anyio
import pytest

from berthd.agent.arrivals import CgroupWatch
from berthd.agent.batch_pods import KnownBatchPods
from berthd.agent.enforce import open_enforcer
from berthd.agent.node import LocalNode
from berthd.agent.service import Agent
from berthd.model.batch.push import BatchPod, NodeOrders
from tests.agent.simulated_systemd import SimulatedSystemd
from tests.agent.test_command import berthd
from tests.agent.test_enforce import limits
from tests.agent.test_push import BERTHD
from tests.support.node_tree import GI, write

ORDERS = NodeOrders(10, 100, (BatchPod("job", "jobs", "job", 2000, 1505, GI),))
LIMITED, UNLIMITED = (79, 1500, GI), (1, None, None)


@pytest.fixture
def systemd(tree):
    tree.add_pod("job", "jobs", "job", qos="besteffort")
    with SimulatedSystemd(tree) as started:
        yield started


@contextmanager
def running_agent(tree, orders=ORDERS):
    with open_enforcer(str(tree.root / "run/berthd-agent")) as enforcer:
        agent = Agent(LocalNode("n", tree.roots), enforcer, KnownBatchPods(str(tree.root / "var/lib/berthd-agent")))
        agent.step(0)
        if orders:
            agent.apply_orders(orders)
        yield agent


def annotations(agent):
    return json.loads(agent.body(with_usage=True))["items"][0]["metadata"]["annotations"]


def test_limits_outlast_a_reload_with_no_agent_running_and_so_does_undoing_them(tree, systemd):
    with running_agent(tree) as agent:
        assert annotations(agent) == {"berthd.io/agent-enforces": "true"}
    systemd.reload()
    assert limits(tree) == LIMITED
    assert berthd("agent", "--undo", *tree.flags()).stdout == "Settings restored: 3. Failed: 0.\n"
    systemd.reload()
    assert limits(tree) == UNLIMITED
    assert not list((tree.root / "var/lib/berthd-agent").iterdir())


def test_limits_that_the_first_release_wrote_to_files_alone_are_given_to_systemd(tree, systemd):
    write(tree.file("job", "memory.max"), f"{GI}\n")
    journal = {"job": {"memory-limit": {"original": (1 << 62) - 1, "ours": [GI]}}}
    write(tree.root / "run/berthd-agent/limits.json", json.dumps(journal))
    with running_agent(tree):
        systemd.reload()
    assert limits(tree) == LIMITED


def test_an_agent_that_systemd_refuses_says_that_it_does_not_enforce_and_tries_again(tree, systemd):
    systemd.refusing = True
    with running_agent(tree) as agent:
        assert annotations(agent)["berthd.io/agent-enforces"] == "false"
        assert "Access denied" in annotations(agent)["berthd.io/agent-lacks"]
        systemd.refusing = False
        agent.step(1)
        assert annotations(agent)["berthd.io/agent-enforces"] == "true"
    systemd.reload()
    assert limits(tree) == LIMITED


def test_an_agent_without_enforce_says_so(tree):
    agent = Agent(LocalNode("n", tree.roots), None)
    agent.step(0)
    assert annotations(agent) == {"berthd.io/agent-enforces": "false"}


def test_a_reply_that_leaves_out_a_running_pod_lifts_no_limit(tree, systemd):
    with running_agent(tree) as agent:
        agent.apply_orders(NodeOrders(10, 100))
        assert limits(tree) == LIMITED
        tree.remove_pod("job")
        agent.step(1)
    assert not list((tree.root / "var/lib/berthd-agent").iterdir())


def test_after_a_reboot_limits_return_with_the_cgroup_although_no_daemon_answers(tree, systemd):
    with running_agent(tree):
        pass
    tree.remove_pod("job")
    systemd.properties.clear()
    shutil.rmtree(tree.root / "run/berthd-agent")
    with running_agent(tree, orders=None) as agent:
        tree.add_pod("job", "jobs", "job", qos="besteffort")
        agent.step(0.1)
    systemd.reload()
    assert limits(tree) == LIMITED


async def test_a_new_cgroup_ends_the_wait(tree):
    watch, directories = CgroupWatch(), Agent(LocalNode("n", tree.roots), None).pod_directories
    assert not await watch.wait(directories, 0.01)
    tree.add_pod("job", "jobs", "job", qos="besteffort")
    with anyio.fail_after(60):
        assert await watch.wait(directories, 3600)


def test_undo_in_a_container_without_the_state_fails(tree):
    undone = berthd("agent", "--undo", *tree.flags())
    assert (undone.returncode, undone.stdout) == (2, "") and "run/berthd-agent is not there" in undone.stderr


def test_warnings_reach_the_journal_with_their_priority(tree, tmp_path):
    (tree.proc / "stat").unlink()
    with open(tmp_path / "journal", "w") as journal:
        stream = os.fstat(journal.fileno())
        environment = os.environ | {"JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}"}
        command = [*BERTHD, "agent", "--node", "n", "--print", *tree.flags()]
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=journal, env=environment, check=True)
    assert (tmp_path / "journal").read_text().startswith("<4>lacking the node's CPU use")
