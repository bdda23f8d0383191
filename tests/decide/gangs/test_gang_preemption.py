"""Preemption for gangs and of gangs."""

import pytest

from berthd.decide.granting import Granted, grant
from berthd.decide.preemption.catching_up import caught_up
from berthd.decide.preemption.planning import Restraints, preempt
from berthd.explain.plan import finish
from tests.support.gangs import GPU, members
from tests.support.objects import node
from tests.support.planning import plan_of, session_of
from tests.support.queues import budget, member, pod_group, policy_with, preempted, queue, tenant


def victims(objects, policy=""):
    return sorted(name for _, names in preempted(plan_of(objects, policy)).values() for name in names)


def running_gang(name, hosts, minimum=None, cpu=2, **more):
    pods = [member(f"{name}{n}", name, cpu, on=host, **more) for n, host in enumerate(hosts)]
    return [pod_group(name, minimum or len(hosts), queue=more.get("queue", "")), *pods]


def spark(host, executor_host):
    pods = [tenant(f"executor{n}", cpu=2, on=executor_host) for n in range(2)]
    for pod in pods:
        pod["metadata"]["ownerReferences"] = [
            {"kind": "Pod", "name": "driver", "uid": "uid-driver", "controller": True}
        ]
    return [tenant("driver", cpu=4, on=host, age=1), *pods]


PREEMPTORS = {
    "pod": [tenant("urgent", cpu=4, priority=99)],
    "gang": [pod_group("urgent", 2), *members("urgent", 2, 2, priority=99)],
}


@pytest.mark.parametrize("preemptor", PREEMPTORS.values(), ids=PREEMPTORS)
@pytest.mark.parametrize(
    ("running", "expected"),
    [
        pytest.param(
            [tenant("mid", cpu=4, on="a", priority=50), *running_gang("low", "bb", priority=1)],
            ["low0", "low1"],
            id="the lowest priority, though it is a gang",
        ),
        pytest.param(
            [tenant("lone", cpu=4, on="a"), *running_gang("g", "bb")],
            ["lone"],
            id="among equals a lone pod before a gang",
        ),
        pytest.param(
            [
                *running_gang("rigid", "aa"),
                *running_gang("elastic", "b", cpu=4, minimum=2)[:2],
                member("x", "elastic", 0, on="a"),
                member("y", "elastic", 0, on="a"),
            ],
            ["elastic0"],
            id="members above the minimum before a whole gang",
        ),
        pytest.param(spark("a", "b"), ["executor0", "executor1"], id="executors before their driver"),
        pytest.param(
            [*running_gang("g", "ab", cpu=4, labels={"app": "g"}), budget("one", 1, app="g")],
            [],
            id="a budget keeps a gang from going whole",
        ),
    ],
)
def test_the_order_of_victims(preemptor, running, expected):
    assert victims([node("a", 4), node("b", 4), *running, *preemptor]) == expected


def test_one_large_victim_makes_room_for_several_members():
    plan = plan_of([node("n"), tenant("low", cpu=8, on="n"), pod_group("g", 3), *members("g", 3, 2, priority=9)])
    assert preempted(plan) == {"g0": ("n", ["low"]), "g1": ("n", []), "g2": ("n", [])}


def test_one_gang_is_enough_where_two_are_interleaved():
    running = [*running_gang("x", "ac", cpu=4), *running_gang("y", "bd", cpu=4)]
    gone = victims([*(node(name, 4) for name in "abcd"), *running, pod_group("g", 2), *members("g", 2, 4, priority=9)])
    assert gone in (["x0", "x1"], ["y0", "y1"])


def test_a_launcher_without_gpus_shares_its_gangs_guarantee():
    running = [tenant(f"b{n}", "b", 2, on="n", resources={GPU: 1}) for n in range(2)]
    gang = [pod_group("g", 3, queue="a"), member("launcher", "g"), *members("g", 2, resources={GPU: 1})]
    policy = policy_with(queue("a", {GPU: 2}), queue("b"))
    assert victims([node("n", 4, resources={GPU: 2}), *running, *gang], policy) == ["b0", "b1"]


@pytest.mark.parametrize(
    "preemptor",
    [[tenant("want", "b", 2)], [pod_group("want", 2, queue="b"), *members("want", 2, 1)]],
    ids=["pod", "gang"],
)
@pytest.mark.parametrize(
    ("guaranteed", "others", "expected"),
    [
        pytest.param(1, [], ["hog0", "hog1"], id="a gang on borrowed room goes whole"),
        pytest.param(8, [], [], id="a gang within its guarantee stays"),
        pytest.param(1, [node("c", 2), tenant("lone", "c", 2, on="c")], ["lone"], id="only as the last resort"),
    ],
)
def test_a_queue_takes_its_guarantee_back_from_one_large_gang(preemptor, guaranteed, others, expected):
    objects = [node("a", 4), node("b", 4), *running_gang("hog", "ab", cpu=4, queue="a"), *others, *preemptor]
    assert victims(objects, policy_with(queue("a", guaranteed), queue("b", 4), queue("c"))) == expected


def test_a_gang_makes_headroom_under_a_shared_maximum():
    policy = policy_with(queue("org", None, 4, [queue("a", 1), queue("b", 2)]))
    running = [tenant(f"a{n}", "org.a", on="a") for n in range(4)]
    assert len(victims([node("a"), *running, pod_group("g", 2, queue="b"), *members("g", 2)], policy)) == 2


@pytest.mark.parametrize(("priority", "is_granted"), [(0, True), (99, False)])
def test_a_plan_catches_up_with_a_pod_that_has_replaced_a_victim(priority, is_granted):
    objects = [
        node("a", 2),
        node("b", 2),
        tenant("x", cpu=2, on="a"),
        pod_group("g", 2),
        *members("g", 2, 2, priority=9),
    ]
    before = session_of([*objects, tenant("ended", cpu=2, on="b")])
    plan = finish(preempt(before, before.snapshot.pod("default/g0"), Restraints()))
    after = session_of([*objects, tenant("new", cpu=2, on="b", priority=priority)])
    assert not isinstance(grant(after.fork(), plan.transaction), Granted)
    plan = finish(caught_up(after, before.snapshot, plan, ()))
    assert isinstance(grant(after, plan.transaction), Granted) == is_granted
    assert ("default/new" in plan.reasons) == is_granted
