"""Every file that the agent reads is damaged at random. BERTHD_FUZZ_ROUNDS asks for a longer run."""

import json
import os
import random
import re

import pytest

from berthd.agent.enforce import open_enforcer
from berthd.model.batch.push import BatchPod, NodeOrders
from berthd.model.batch.usage import NODE_METRICS
from berthd.model.topology import NODE_TOPOLOGIES
from tests.agent.watched import Watched
from tests.support.node_tree import GI, NodeTree

ROUNDS = int(os.environ.get("BERTHD_FUZZ_ROUNDS", "4"))
ORDERS = NodeOrders(10, 100, (BatchPod("job", "jobs", "job", 1000, 2000, GI),), 65)
CONFIG = {"cpuManagerPolicy": "static", "memoryManagerPolicy": "Static", "kubeReserved": {"cpu": "1"}}
WORDS = [
    *(b"", b"0", b"1", b"-1", b"63", b"9999", b"9" * 19, b"9" * 5000, b"1e999", b"nan", b"max", b"0-8191", b"null"),
    *(b"[]", b"{}", b'""', b"true", b"\0", b"\xff\xfe", b"\n", b"&a [*a]", b"!!binary x", b"\\ud800", b"\x1b[2J"),
    b"[" * 3000,
]


def build(root, version):
    tree = NodeTree(root, cpus=4, version=version, config=CONFIG)
    tree.start_kubelet(CONFIG, ["--config=/var/lib/kubelet/config.yaml", "--system-reserved=cpu=1", "--cgroup-root=/"])
    tree.add_pod("job", "jobs", "job", qos="besteffort", cpu_milli=900, memory_bytes=GI)
    tree.add_pod("db", "shop", "db", qos="guaranteed", cpu_milli=900, memory_bytes=GI)
    tree.pin_cpus({"db": {"app": "1"}, "ended": {"app": "3"}})
    tree.pin_memory({"db": ([0, 1], 20 * GI), "ended": ([0, 1], GI)})
    tree.add_pci_device("0000:3b:00.0", 1, "GPU-1")
    tree.set_devices({"nvidia.com/gpu": ["GPU-0", "GPU-1"]}, [("db", "nvidia.com/gpu", {0: ["GPU-0"]})])
    return tree


def damaged(content, chance):
    start = chance.randrange(len(content))
    match chance.randrange(5):
        case 0:
            return content[:start]
        case 1:
            return content[:start] + chance.randbytes(chance.randint(1, 3)) + content[start + 1 :]
        case 2:
            return content[:start] + content[chance.randrange(len(content)) :]
        case _:
            word = chance.choice(list(re.finditer(rb'[\w.]+|"[^"]*"|\[[^][]*]|{[^{}]*}', content)))
            return content[: word.start()] + chance.choice(WORDS) + content[word.end() :]


@pytest.mark.parametrize("version", [1, 2])
def test_no_damage_raises_or_yields_a_report_that_the_daemon_cannot_read(tmp_path, version):
    tree = build(tmp_path / "node", version)
    originals = {path: path.read_bytes() for path in sorted(tree.root.rglob("*")) if path.is_file()}
    noticed = 0
    for index, (path, original) in enumerate(originals.items()):
        for turn in range(ROUNDS * (8 if tree.kubelet in path.parents else 1)):
            content = damaged(original, random.Random(f"{version} {index} {turn}"))
            path.write_bytes(content)
            watched = Watched(tree, ORDERS).read()
            node = watched.node
            if node.pods and "job" in str(path.relative_to(tree.root)):
                with open_enforcer(str(tmp_path / "state")) as enforcer:
                    enforcer.enforce(node.kubelet.cgroups, node.pods, ORDERS, node.latest)
                    enforcer.undo(node.kubelet.cgroups, node.pods)
            usage = NODE_METRICS.read(json.dumps(watched.item("NodeMetric")).encode())
            assert usage.updated_at is None or usage.total[1] > 0, (path, content)
            if topology := watched.item("NodeTopology"):
                assert NODE_TOPOLOGIES.read(json.dumps(topology).encode()).problem == "", (path, content)
            else:
                assert "the topology: " in watched.lacks, (path, content)
            assert watched.lacks.replace("\n", "").isprintable()
            noticed += bool(watched.lacks)
        path.write_bytes(original)
    assert noticed > 20 * ROUNDS


@pytest.mark.parametrize("version", [1, 2])
def test_a_kernel_file_cut_anywhere_gives_the_true_figure_or_none(tmp_path, version):
    tree = build(tmp_path, version)
    tree.advance(100)
    names = ["memory.current", "cpu.stat"] if version == 2 else ["memory.usage_in_bytes", "cpuacct.usage"]
    truth = Watched(tree).read().use
    for path in [tree.proc / "meminfo", *(tree.file("db", name) for name in names)]:
        original = path.read_bytes()
        for length in range(len(original)):
            path.write_bytes(original[:length])
            use = Watched(tree).read().use
            assert use["node"][1] in (None, truth["node"][1])
            assert use.get("shop/db") in (None, truth["shop/db"])
        path.write_bytes(original)
