"""A workload stays off a node whose kubelet keeps rejecting it, although that node looks empty."""

import json

import pytest

from berthd.model.formats.times import format_time
from berthd.model.pod import PODS
from berthd.state.cache import Cache
from berthd.state.rejections import KubeletRejection
from tests.support.objects import node, pod
from tests.support.planning import NOW, placed, plan_of


def rejected(name, reason, age_seconds, owner="web"):
    at = format_time(NOW - age_seconds)
    made = pod(name, 2, on="empty", owner=owner, meta={"creationTimestamp": at})
    return made | {"status": {"phase": "Failed", "reason": reason, "startTime": at}}


@pytest.mark.parametrize(
    ("ended", "owner", "chosen"),
    [
        pytest.param([rejected("a", "OutOfcpu", 3)], "web", "busy", id="out of a resource"),
        pytest.param([rejected("a", "NodeAffinity", 3)], "web", "busy", id="node affinity"),
        pytest.param([rejected("a", "UnexpectedAdmissionError", 3)], "web", "busy", id="a device plugin"),
        pytest.param([rejected("a", "OutOfpods", 3, None)], None, "busy", id="a bare pod like it"),
        pytest.param([rejected("a", "OutOfcpu", -9999)], "web", "busy", id="dated in the future"),
        pytest.param([rejected("a", "OutOfcpu", 400)], "web", "empty", id="once, a while ago"),
        pytest.param([rejected(f"a{n}", "OutOfcpu", 400 + n) for n in range(8)], "web", "busy", id="again and again"),
        pytest.param([rejected("a", "OutOfcpu", 3)], "api", "empty", id="another workload"),
        pytest.param([rejected("a", "DeadlineExceeded", 3)], "web", "empty", id="the pod's own failure"),
    ],
)
def test_where_the_next_pod_goes(ended, owner, chosen):
    cluster = [node("empty"), node("busy"), pod("other", 4, on="busy"), *ended]
    assert placed(plan_of([*cluster, pod("next", 2, owner=owner)])) == {"next": chosen}


def test_a_pod_with_no_other_node_is_told_until_when():
    plan = plan_of([node("empty"), rejected("a", "OutOfcpu", 3), pod("next", 2, owner="web")])
    assert "rejected a pod of this workload with OutOfcpu (empty: once; the workload stays off" in str(plan["pending"])


@pytest.mark.parametrize(("rejections", "is_placed"), [(1, True), (4, False)])
def test_the_only_node_is_tried_again_soon_after_one_rejection_but_not_after_many(rejections, is_placed):
    ended = [rejected(f"a{n}", "OutOfcpu", 30 + n) for n in range(rejections)]
    assert bool(placed(plan_of([node("empty"), *ended, pod("next", 2, owner="web")]))) == is_placed


def test_a_pod_that_names_its_node_is_not_kept_off_it():
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["empty"]}]}
    pinned = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    objects = [node("empty"), rejected("a", "NodeShutdown", 3), pod("next", 2, owner="web", affinity=pinned)]
    assert placed(plan_of(objects)) == {"next": "empty"}


def test_a_rejection_that_is_watched_counts_from_when_it_is_seen():
    cache = Cache()
    cache.publish(NOW)
    for seconds, name in ((1, "first"), (2, "with-it"), (20, "replacement")):
        cache.put(PODS, f"default/{name}", PODS.read(json.dumps(rejected(name, "OutOfcpu", 600)).encode()))
        facts = cache.publish(NOW + seconds)
    assert facts.rejections["uid-web"] == {"empty": KubeletRejection("OutOfcpu", NOW + 20, 2)}
