"""A sample's figures for the node and for its pods must be of the same moment."""

from berthd.agent.kubelet import Kubelet
from berthd.agent.sample import take_sample
from tests.support.node_tree import NodeTree

GI = 2**30


def test_a_pod_that_has_left_is_not_counted_as_the_systems_use(tmp_path):
    tree, uid = NodeTree(tmp_path, cpus=8, memory_bytes=32 * GI), "11111111-1111-1111-1111-111111111111"
    tree.add_pod(uid, "default", "job", memory_bytes=5 * GI)
    tree.advance(1)
    kubelet = Kubelet(tree.roots)
    kubelet.refresh(0)
    first = take_sample(tree.roots.proc, kubelet.cgroups, kubelet.pods(), 0)
    tree.remove_pod(uid)
    second = take_sample(tree.roots.proc, kubelet.cgroups, kubelet.pods(), 1, recent=first)
    assert first.memory.working_set_bytes - second.memory.working_set_bytes == 5 * GI
