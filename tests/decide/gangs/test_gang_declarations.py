"""Every way to declare a gang, and what its minimums and priority mean."""

import json

import pytest

from berthd.decide.placement.recovery import slot_reservations
from berthd.decide.pod_group_status import status_changes
from berthd.explain.plan import finish
from berthd.model.formats.times import format_time
from tests.support.gangs import REQUIRED, annotated, members
from tests.support.objects import node
from tests.support.planning import NOW, placed, plan_of, session_of
from tests.support.queues import member, pod_group, policy_with, preempted, queue, tenant, why_pending

KOORDINATOR = "gang.scheduling.koordinator.sh/"
OLD_LABEL = "pod-group.scheduling.sigs.k8s.io"


def custom(api_version, kind, name="g", **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "namespace": "default"}, **fields}


def pods(count=3, prefix="g", **more):
    return [tenant(f"{prefix}{n}", **more) for n in range(count)]


def native_group(version="v1beta1", **spec):
    return custom(
        f"scheduling.k8s.io/{version}", "PodGroup", spec={"schedulingPolicy": {"gang": {"minCount": 3}}, **spec}
    )


def task_groups(name="driver", executors=2, style="Hard", **more):
    groups = [
        {"name": "driver", "minMember": 1, "minResource": {"cpu": "1"}},
        {"name": "executor", "minMember": executors, "minResource": {"cpu": "1"}},
    ]
    annotations = {
        "yunikorn.apache.org/task-groups": json.dumps(groups),
        "yunikorn.apache.org/task-group-name": "driver",
        "yunikorn.apache.org/schedulingPolicyParameters": f"placeholderTimeoutInSeconds=60 gangSchedulingStyle={style}",
    }
    return tenant(name, labels={"applicationId": "app"}, annotations=annotations, **more)


def executors(count):
    return pods(
        count, "e", labels={"applicationId": "app"}, annotations={"yunikorn.apache.org/task-group-name": "executor"}
    )


def of_job(count):
    made = annotated(pods(count), {REQUIRED: "kubernetes.io/hostname"})
    for pod in made:
        pod["metadata"]["ownerReferences"] = [{"kind": "Job", "name": "g", "uid": "job", "controller": True}]
    return made


WORKLOAD = custom(
    "scheduling.k8s.io/v1alpha1", "Workload", spec={"podGroups": [{"name": "w", "policy": {"gang": {"minCount": 3}}}]}
)
GANGS_OF_THREE = {
    "workloadRef": [WORKLOAD, *pods(workloadRef={"name": "g", "podGroup": "w"})],
    "schedulingGroup, 1.36": [native_group("v1alpha2"), *pods(schedulingGroup={"podGroupName": "g"})],
    "schedulingGroup, 1.37": [native_group(), *pods(schedulingGroup={"podGroupName": "g"})],
    "Koordinator's PodGroup": [
        custom("scheduling.sigs.k8s.io/v1alpha1", "PodGroup", spec={"minMember": 3}),
        *pods(labels={OLD_LABEL: "g"}),
    ],
    "Koordinator's labels": pods(labels={f"{OLD_LABEL}/name": "g", f"{OLD_LABEL}/min-available": "3"}),
    "Koordinator's annotations": pods(annotations={f"{KOORDINATOR}name": "g", f"{KOORDINATOR}min-available": "3"}),
    "Koordinator's gang group": [
        pod
        for name, count in (("a", 1), ("b", 2))
        for pod in pods(
            count,
            name,
            annotations={
                f"{KOORDINATOR}name": name,
                f"{KOORDINATOR}min-available": str(count),
                f"{KOORDINATOR}groups": '["default/a", "default/b"]',
            },
        )
    ],
    "YuniKorn's task groups": [task_groups(), *executors(2)],
    "a Job with Kueue's topology": [custom("batch/v1", "Job", spec={"parallelism": 3}), *of_job(3)],
}


@pytest.mark.parametrize("objects", GANGS_OF_THREE.values(), ids=GANGS_OF_THREE)
def test_three_members_are_placed_together_or_not_at_all(objects):
    assert len(placed(plan_of([node("n", 3), *objects]))) == 3
    assert placed(plan_of([node("n", 2), *objects])) == {}


@pytest.mark.parametrize("name", GANGS_OF_THREE.keys() - {"YuniKorn's task groups"})
def test_a_gang_waits_for_its_last_pod(name):
    assert all(
        "too few members" in why for why in why_pending(plan_of([node("n"), *GANGS_OF_THREE[name][:-1]])).values()
    )
    assert placed(plan_of([node("n"), *GANGS_OF_THREE[name][:-1]])) == {}


def test_each_replica_key_of_a_workload_is_a_gang():
    replicas = [
        pod
        for key in "ab"
        for pod in pods(3, key, workloadRef={"name": "g", "podGroup": "w", "podGroupReplicaKey": key})
    ]
    assert set(placed(plan_of([node("n", 5), WORKLOAD, *replicas]))) == {"a0", "a1", "a2"}


def test_a_basic_group_is_no_gang():
    group = native_group(schedulingPolicy={"basic": {}})
    assert len(placed(plan_of([node("n", 2), group, *pods(schedulingGroup={"podGroupName": "g"})]))) == 2


@pytest.mark.parametrize(
    ("annotations", "why"),
    [
        ({f"{KOORDINATOR}name": "g", f"{KOORDINATOR}min-available": "two"}, "which is not a count"),
        ({f"{KOORDINATOR}name": "g", f"{KOORDINATOR}min-available": "1", f"{KOORDINATOR}groups": "a"}, "a JSON list"),
        ({"yunikorn.apache.org/task-groups": "[{}]"}, "missing required field `name`"),
        ({"yunikorn.apache.org/task-groups": '[{"name": "a", "minMember": 99999999}]'}, "add up to 0 to 10000"),
        ({f"{KOORDINATOR}name": "g"}, "its PodGroup does not exist"),
    ],
)
def test_a_bad_declaration_keeps_its_own_pods_pending(annotations, why):
    plan = plan_of([node("n"), tenant("bad", annotations=annotations), tenant("other")])
    assert why in why_pending(plan)["bad"] and placed(plan) == {"other": "n"}


def test_a_lone_driver_starts_only_with_room_held_for_its_executors():
    assert placed(plan_of([node("n", 2), task_groups()])) == {}
    assert placed(plan_of([node("n", 3), task_groups(), tenant("later", age=1)])) == {"driver": "n"}
    policy = policy_with(queue("default", None, 2))
    assert "can never run" in why_pending(plan_of([node("n"), task_groups()], policy))["driver"]


def test_a_driver_preempts_for_its_executors_too():
    plan = plan_of([node("n", 4), *pods(4, "low", on="n"), task_groups(priority=9)])
    assert len(preempted(plan)["driver"][1]) == 3


def test_slots_are_restored_until_their_timeout_and_only_executors_may_use_them():
    objects = [node("n", 3), task_groups(on="n", age=30)]
    assert placed(plan_of([*objects, tenant("older", age=999), *executors(1)])) == {"e0": "n"}
    assert len(slot_reservations(session_of([node("n", 9), task_groups(on="n", age=61)]))) == 0


@pytest.mark.parametrize(("style", "age", "count"), [("Soft", 59, 0), ("Soft", 61, 1), ("Hard", 61, 0)])
def test_a_soft_gang_goes_singly_after_its_timeout(style, age, count):
    assert len(placed(plan_of([node("n", 2), task_groups(style=style, age=age)]))) == count


def test_an_elastic_jobs_replicas_are_no_minimum():
    group = pod_group("g", 4, minTaskMember={"worker": 8})
    assert len(placed(plan_of([node("n", 6), group, *members("g", 8, task="worker")]))) == 6


def test_members_that_succeeded_and_were_deleted_go_on_counting():
    group = pod_group("g", 4) | {"status": {"phase": "Running", "running": 1, "succeeded": 2}}
    objects = [node("n"), group, member("g2", "g", on="n"), member("retry", "g")]
    assert placed(plan_of(objects)) == {"retry": "n"}
    assert [change.status.succeeded for change in finish(status_changes(session_of(objects), {}))] == [2]
    # A job that starts again with all its pods needs them all.
    assert placed(plan_of([node("n", 3), group, *members("g", 4)])) == {}


def drivers(**spec):
    groups = [pod_group(name, 1, minResources={"cpu": 2}, **spec) for name in "ab"]
    return [*groups, member("a", "a", age=99), member("b", "b", age=9)]


def test_a_driver_starts_only_if_its_executors_will_have_room():
    assert set(placed(plan_of([node("n"), *drivers(queue="q")], policy_with(queue("q", None, 2))))) == {"a"}
    assert set(placed(plan_of([node("n", 3), *drivers()]))) == {"a"}
    assert set(placed(plan_of([node("n", 4), *drivers()]))) == {"a", "b"}


def priority_class(name, value, **fields):
    return {"kind": "PriorityClass", "metadata": {"name": name}, "value": value, **fields}


@pytest.mark.parametrize("order", [1, -1], ids=["pods last", "pods first"])
def test_a_groups_priority_class_counts_for_its_pods(order):
    groups = [priority_class("high", 1000), pod_group("old", 2), pod_group("new", 2, priorityClassName="high")]
    waiting = [*members("old", 2, age=99), *members("new", 2, age=9)]
    assert set(placed(plan_of([node("n", 2), *groups, *waiting][::order]))) == {"new0", "new1"}
    running = [*members("old", 2, on="n"), *members("new", 2)]
    assert set(preempted(plan_of([node("n", 2), *groups, *running][::order]))) == {"new0", "new1"}


@pytest.mark.parametrize(
    "named",
    [priority_class("c", 1000, preemptionPolicy="Never"), priority_class("c", 2_000_001_000)],
    ids=["never", "system"],
)
def test_some_classes_let_no_group_preempt(named):
    objects = [named, pod_group("g", 2, priorityClassName="c"), *members("g", 2), tenant("low", cpu=2, on="n")]
    assert preempted(plan_of([node("n", 2), *objects])) == {}


@pytest.mark.parametrize(("mode", "victims"), [("Pod", 1), ("PodGroup", 4), ({"all": {}}, 4)])
def test_a_group_that_is_disrupted_whole_loses_no_single_member(mode, victims):
    running = pods(4, on="n", schedulingGroup={"podGroupName": "g"})
    plan = plan_of([node("n", 4), native_group(disruptionMode=mode), *running, tenant("urgent", priority=9)])
    assert len(preempted(plan)["urgent"][1]) == victims


def test_a_gated_member_keeps_its_gang_waiting_without_calling_for_nodes():
    gated = member("gated", "g", schedulingGates=[{"name": "kueue.x-k8s.io/topology"}], priority=9)
    plan = plan_of([node("n", 2), tenant("low", on="n"), pod_group("g", 2), member("g0", "g", priority=9), gated])
    assert "kueue.x-k8s.io/topology" in why_pending(plan)["g0"] and "never" not in why_pending(plan)["g0"]
    assert plan["placements"] == plan["preemptions"] == []


@pytest.mark.parametrize(
    ("cpu", "age", "maximum", "phase"),
    [
        pytest.param(4, 1, None, "Pending", id="waiting may be enough"),
        pytest.param(4, 31, None, "Inqueue", id="it has waited"),
        pytest.param(16, 1, None, "Inqueue", id="larger than the cluster"),
        pytest.param(16, 31, 8, "Pending", id="more nodes would not help"),
    ],
)
def test_a_group_that_more_nodes_would_hold_gets_its_pods(cpu, age, maximum, phase):
    group = pod_group("g", 2, minResources={"cpu": cpu})
    group["metadata"]["creationTimestamp"] = format_time(NOW - age)
    session = session_of([node("n", 4), tenant("x", on="n"), group], policy_with(queue("default", None, maximum)))
    assert [change.status.phase for change in finish(status_changes(session, {}))] == [phase]
