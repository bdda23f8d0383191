import json
import os
import subprocess

import pytest

from tests.agent.test_push import BERTHD
from tests.support.node_tree import GI


def berthd(*arguments, stdin=None):
    return subprocess.run([*BERTHD, *map(str, arguments)], input=stdin, capture_output=True, text=True, timeout=120)


def test_print_gives_this_machines_cpus_and_use_and_plan_accepts_it():
    printed = berthd("agent", "--node", "n", "--print")
    metric, topology = json.loads(printed.stdout)["items"]
    assert len(topology["spec"]["cpus"]) == os.sysconf("SC_NPROCESSORS_ONLN")
    assert {cpu["id"] for cpu in topology["spec"]["cpus"]} >= os.sched_getaffinity(0)
    use = metric["status"]["nodeMetric"]["nodeUsage"]["resources"]
    assert 0 < int(use["memory"]) < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert use["cpu"].removesuffix("m").isdigit()
    planned = berthd("plan", "-", "-o", "json", stdin=printed.stdout)
    assert (planned.returncode, json.loads(planned.stdout)["placements"]) == (0, [])


def test_each_root_can_be_set_on_its_own(tree, tmp_path):
    tree.add_pod("web", "shop", "web", memory_bytes=GI)
    moved = {
        "--cgroup-root": tree.cgroup,
        "--proc-root": tree.proc,
        "--sys-root": tree.sys,
        "--kubelet-config": tree.kubelet / "config.yaml",
        "--kubelet-root": tree.kubelet,
        "--pod-logs-root": tree.root / "var/log/pods",
    }
    flags = [word for flag, path in moved.items() for word in (flag, path.rename(tmp_path / flag.strip("-")))]
    printed = berthd("agent", "--node", "n", "--print", *tree.flags(), *flags)
    metric, topology = json.loads(printed.stdout)["items"]
    assert (printed.stderr, topology["spec"]["podUids"]) == ("", ["web"])
    assert metric["status"]["podsMetric"][0]["podUsage"]["resources"] == {"cpu": "0m", "memory": str(GI)}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--print"], "--node is missing"),
        (["--node", "Node_1", "--print"], "'Node_1' is not a node's name"),
        (["--node", "n"], "give --server"),
        (["--node", "n", "--print", "--proc-root", "absent"], "'--proc-root': Directory 'absent' does not exist"),
        (["--node", "n", "--server", "berthd.test:8713"], "is not a URL"),
        (["--node", "n", "--server", "https://berthd.test", "--token-file", "absent"], "absent: No such file"),
        (["--node", "n", "--server", "https://berthd.test", "--ca-file", __file__], "not PEM certificates"),
    ],
    ids=range(7),
)
def test_bad_input_exits_2_with_one_message(tree, arguments, words):
    result = berthd("agent", *tree.flags(), *arguments)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert words in result.stderr
