"""What berthd writes about alignment, and what a daemon that has just started makes of it."""

import json

import pytest

from berthd.model.topology.known import ALIGNS_ANNOTATION
from berthd.model.topology.prediction import PREDICTION
from tests.actors.test_batch import push
from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node, pod
from tests.support.planning import placed, plan_of
from tests.support.topology import aligned, node_topology

GATE = "PodLevelResourceManagers"


def mark(daemon, name="n"):
    return daemon.objects("nodes")[name]["metadata"].get("annotations", {}).get(ALIGNS_ANNOTATION)


async def test_a_node_that_pushed_a_report_takes_no_aligned_pod_after_a_restart_until_it_pushes_again():
    async with embedded_daemon() as daemon:
        await daemon.put(node("n", 64), node("stored", 1), node_topology("stored"))
        await push(daemon, node_topology("n"))
        assert json.loads(await until(lambda: mark(daemon))) == {"version": 1, "resources": ["cpu"]}
        assert mark(daemon, "stored") is None
        marked = node("n", 64)
        marked["metadata"]["annotations"] = {ALIGNS_ANNOTATION: mark(daemon)}

    async with embedded_daemon() as daemon:
        await daemon.put(marked, aligned("wide", 9), aligned("narrow", 2), aligned("shared", "500m"))
        await until(daemon.bound)
        await daemon.hub.wait_for_scheduler()
        assert list(daemon.bound()) == ["default/shared"]
        await until(lambda: "known to align pods" in "".join(daemon.hub.status("numa").problems))
        await push(daemon, node_topology("n"))
        await until(lambda: sorted(daemon.bound()) == ["default/narrow", "default/shared"])

        unaligned = node_topology("n")
        unaligned["spec"]["kubelet"] |= {"cpuPolicy": "none", "topologyPolicy": "none"}
        await push(daemon, unaligned)
        await until(lambda: mark(daemon) is None)


@pytest.mark.parametrize(("names", "uncertain"), [("a", False), ("ab", True)])
async def test_a_prediction_is_uncertain_once_another_pod_is_in_flight_beside_it(names, uncertain):
    async with embedded_daemon() as daemon:
        await daemon.put(node("n", 64), node_topology("n", podUids=[]))
        await daemon.put(*(aligned(name, 2) for name in names))
        await until(lambda: len(daemon.bound()) == len(names))

        def marks():
            annotations = (stored["metadata"]["annotations"] for stored in daemon.objects("pods").values())
            return {json.loads(found[PREDICTION]).get("uncertain", False) for found in annotations}

        await until(lambda: marks() == {uncertain})


@pytest.mark.parametrize(
    ("options", "scope", "pod_cpus", "container_cpus", "is_placed"),
    [
        pytest.param([], "pod", 9, None, True, id="without the gate nothing is aligned"),
        pytest.param([GATE], "pod", 9, None, False, id="the pod's pool fits no zone"),
        pytest.param([GATE], "pod", 8, None, True, id="it fits one"),
        pytest.param([GATE], "pod", "9500m", None, True, id="a fraction gets no exclusive CPUs"),
        pytest.param([GATE], "container", 12, None, True, id="containers without requests share the node's CPUs"),
        pytest.param([GATE], "container", 12, 9, False, id="a Guaranteed container is aligned by itself"),
    ],
)
def test_pod_level_resources_under_the_kubelets_feature_gate(options, scope, pod_cpus, container_cpus, is_placed):
    made = pod("p", container_cpus, container_cpus and "1Gi", guaranteed=True)
    made["spec"]["resources"] = dict.fromkeys(("requests", "limits"), {"cpu": str(pod_cpus), "memory": "2Gi"})  # noqa: RUF024
    plan = plan_of([node("n", 64), node_topology("n", scope=scope, options=options), made])
    assert bool(placed(plan)) == is_placed
