"""What a pod is charged while it is being resized, as in Kubernetes 1.37, and when pods share a shape."""

import json

import pytest

from berthd.model.formats.selectors import REMEMBERED_WORKLOADS
from berthd.model.pod import read_pod
from tests.support.objects import pod

DEFERRED, INFEASIBLE = (
    {"conditions": [{"type": "PodResizePending", "status": "True", "reason": why}]}
    for why in ("Deferred", "Infeasible")
)
OLD = {"cpu": "6", "memory": "4Gi"}
NEW = {"cpu": "2", "memory": "24Gi"}
HELD = {"allocatedResources": OLD, "resources": {"requests": OLD}}
RESTARTING = {"containerStatuses": [{"name": "app", "allocatedResources": OLD}]}


@pytest.mark.parametrize(
    ("pod_level", "status", "spec", "cpus", "gibibytes"),
    [
        pytest.param(True, {}, {}, 2, 24, id="pod-level, not resized"),
        pytest.param(True, DEFERRED | HELD, {}, 6, 24, id="pod-level, deferred"),
        pytest.param(True, INFEASIBLE | HELD, {}, 6, 4, id="pod-level, infeasible"),
        pytest.param(True, {"allocatedResources": NEW, "resources": {"requests": OLD}}, {}, 6, 24, id="in progress"),
        pytest.param(True, DEFERRED | HELD, {"overhead": {"cpu": "1"}}, 7, 24, id="overhead comes on top"),
        pytest.param(False, DEFERRED | HELD, {}, 6, 24, id="only the pod's status has the figures"),
        pytest.param(False, DEFERRED | RESTARTING, {}, 6, 24, id="a restarting container, deferred"),
        pytest.param(False, INFEASIBLE | RESTARTING, {}, 6, 4, id="a restarting container, infeasible"),
        pytest.param(False, INFEASIBLE | {"containerStatuses": [{"name": "app"}]}, {}, 2, 24, id="no figures at all"),
    ],
)
def test_a_resize_is_charged_the_most_that_the_pod_may_hold(pod_level, status, spec, cpus, gibibytes):
    made = pod("p", None, None, on="n", **spec)
    (made["spec"] if pod_level else made["spec"]["containers"][0])["resources"] = {"requests": NEW}
    made["status"] |= status
    assert read_pod(json.dumps(made).encode()).shape.requests == {
        "cpu": cpus * 1000,
        "memory": gibibytes << 30,
        "pods": 1,
    }


def test_a_shape_is_shared_however_many_other_pods_are_read_meanwhile():
    def shape_of(name, cpu_milli):
        return read_pod(json.dumps(pod(name, f"{cpu_milli}m")).encode()).shape

    first = shape_of("first", 1)
    others = [shape_of("other", 2 + number) for number in range(2 * REMEMBERED_WORKLOADS)]
    assert shape_of("replica", 1) is first
    assert [shape.requests["cpu"] for shape in others] == list(range(2, 2 + len(others)))
