"""What Volcano's Queues and the two kinds of ElasticQuota mean."""

import pytest

from berthd.decide.queues.membership import queue_of
from berthd.model.queues.volcano import VOLCANO_QUEUES
from berthd.state.cache import Facts
from berthd.state.holds import Holds
from berthd.state.session import Session
from tests.support.moves import policy as packing_policy
from tests.support.moves import replica
from tests.support.objects import node
from tests.support.planning import NOW, placed, plan_of, session_of
from tests.support.queues import member, pod_group, policy_with, preempted, queue, tenant, why_pending
from tests.support.shares import (
    KOORDINATOR,
    Simulation,
    elastic_quota,
    koordinator_quota,
    queued,
    volcano_policy,
    volcano_queue,
)

VOLCANO, KOORDINATOR_POLICY, PLUGINS = (
    f'[queues]\nobjects = "{name}"' for name in ("volcano", "koordinator", "scheduler-plugins")
)
HIERARCHY = volcano_policy("capacity", enableHierarchy=True)
NODE_GROUPS = {"nodeGroupAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": ["gpu"]}}


def in_namespace(name, namespace, **more):
    return tenant(f"{namespace}/{name}", **more)


def one_after_another(objects, policy, *demands, cpus=10, **options):
    """Return the running pods after each queue's arrival."""
    simulation, outcomes = Simulation([node("n", cpus), *objects], policy, **options), []
    for name, pods, *priority in demands:
        simulation.submit(name, pods, priority=sum(priority))
        outcomes.append(simulation.settle())
    return outcomes


def test_capacity_lends_up_to_the_ceiling_and_reclaims_what_is_deserved():
    queues = [volcano_queue("a", deserved=6, guarantee=2), volcano_queue("b", deserved=4)]
    assert one_after_another(queues, volcano_policy("capacity"), ("b", 10, 100), ("a", 10)) == [
        {"b": 8},
        {"a": 6, "b": 4},
    ]


@pytest.mark.parametrize(
    ("policy", "borrower", "after"),
    [
        pytest.param(volcano_policy(), volcano_queue("a"), {"a": 5, "b": 5}, id="reclaim ignores priority"),
        pytest.param(VOLCANO, volcano_queue("a"), {"a": 10}, id="Volcano's default actions evict nobody"),
        pytest.param(volcano_policy(actions="allocate, preempt"), volcano_queue("a"), {"a": 10}, id="no reclaim"),
        pytest.param(volcano_policy(), volcano_queue("a", reclaimable=False), {"a": 10}, id="not reclaimable"),
    ],
)
def test_whether_a_volcano_queue_is_reclaimed(policy, borrower, after):
    assert one_after_another([borrower, volcano_queue("b")], policy, ("a", 10, 100), ("b", 10))[-1] == after


@pytest.mark.parametrize(
    ("actions", "victims"), [("allocate, preempt", {"urgent": ("n", ["low"])}), ("allocate, reclaim", {})]
)
def test_the_preempt_action_works_within_a_queue(actions, victims):
    pods = [queued("low", "a", on="n"), queued("mid", "a", on="n", priority=5), queued("urgent", "a", priority=9)]
    plan = plan_of([node("n", 8), volcano_queue("a", capability=2), *pods], volcano_policy(actions=actions))
    assert preempted(plan) == victims


def test_a_queue_of_higher_priority_is_served_first_and_reclaimed_last():
    queues = [volcano_queue("high", priority=1), volcano_queue("low"), volcano_queue("owner", deserved=1)]
    pending = [queued("old", "low", age=900, priority=7), queued("new", "high")]
    assert placed(plan_of([node("n", 1), *queues, *pending], volcano_policy("capacity"))) == {"new": "n"}
    running = [queued("old", "low", on="n", age=900), queued("new", "high", on="n"), queued("back", "owner")]
    assert preempted(plan_of([node("n", 2), *queues, *running], volcano_policy("capacity"))) == {"back": ("n", ["old"])}


def test_a_hierarchy_limits_every_level_and_keeps_pods_out_of_parents():
    queues = [volcano_queue("root"), volcano_queue("p", capability=4, parent="root")]
    queues += [volcano_queue(name, parent="p") for name in "ab"]
    outcomes = one_after_another(queues, HIERARCHY, ("a", 3), ("b", 3), ("p", 1))
    assert outcomes[-1] == {"a": 3, "b": 1}
    assert one_after_another(queues, volcano_policy("capacity"), ("a", 3), ("b", 3), ("p", 1))[-1] == {
        "a": 3,
        "b": 3,
        "p": 1,
    }


@pytest.mark.parametrize(
    ("objects", "policy", "why"),
    [
        ([volcano_queue("a", state="Closed")], VOLCANO, "queue root.a is Closed"),
        ([volcano_queue("p", state="Closing"), volcano_queue("a", parent="p")], HIERARCHY, "queue root.p is Closing"),
        ([], VOLCANO, "the Queue that it names does not exist (it names queue 'a')"),
        ([volcano_queue("a", capability=1)], VOLCANO, "queue root.a would exceed its maximum of cpu (asks 2, 1 left"),
        ([volcano_queue("a", 1), volcano_queue("c", guarantee=6)], VOLCANO, "guarantees that other queues keep"),
        (
            [volcano_queue("a"), volcano_queue("c", 9), queued("big", "c", 7, age=1)],
            VOLCANO,
            "would exceed its share of cpu",
        ),
        (
            [volcano_queue("a", capability="lots")],
            VOLCANO,
            "is invalid: spec.capability: cpu: 'lots' is not a quantity",
        ),
        ([volcano_queue("a", "heavy")], VOLCANO, "queue root.a is invalid: Expected `int`, got `str` - at `$.weight`"),
        (
            [volcano_queue("a", guarantee=4, capability=3)],
            VOLCANO,
            "spec.guarantee (cpu 4) exceeds spec.capability (3)",
        ),
        ([volcano_queue("a", parent="gone")], HIERARCHY, "is invalid: its parent 'gone' does not exist"),
        ([volcano_queue("a", parent="a")], HIERARCHY, "its parent 'a' does not lead to the root"),
        ([volcano_queue("a", affinity=NODE_GROUPS)], volcano_policy("nodegroup"), "cannot evaluate the required node"),
        ([koordinator_quota("a", 4, 3)], KOORDINATOR_POLICY, "is invalid: spec.min (cpu 4) exceeds spec.max (3)"),
        ([koordinator_quota("a", 1, 3, is_parent="true")], KOORDINATOR_POLICY, "queue root.a is a parent"),
        ([koordinator_quota("a", 1, 3, tree_id="t")], KOORDINATOR_POLICY, "berthd has one quota tree"),
    ],
)
def test_a_refusal_names_its_cause_and_touches_no_other_queue(objects, policy, why):
    healthy = [
        volcano_queue("b") if policy != KOORDINATOR_POLICY else koordinator_quota("b", 1, 8),
        queued("fine", "b", "100m"),
    ]
    plan = plan_of([node("n", 7), *objects, *healthy, queued("x", "a", 2)], policy)
    assert "fine" in placed(plan)
    assert why in why_pending(plan)["x"]


def test_an_invalid_queue_loses_no_pods():
    queues = [volcano_queue("a", guarantee="?"), volcano_queue("b")]
    assert (
        preempted(plan_of([node("n", 2), *queues, queued("x", "a", 2, on="n"), queued("y", "b")], volcano_policy()))
        == {}
    )


def test_a_pod_that_names_no_queue_is_in_default_even_without_its_object():
    assert placed(plan_of([node("n"), tenant("x")], VOLCANO)) == {"x": "n"}
    assert placed(plan_of([node("n"), volcano_queue("default", capability="500m"), tenant("x")], VOLCANO)) == {}


@pytest.mark.parametrize(
    ("pod", "path"),
    [
        pytest.param(tenant("home/x", labels={f"{KOORDINATOR}name": "lister"}), "root.p.lister", id="its label"),
        pytest.param(tenant("home/x"), "root.home", id="the quota in and named after its namespace"),
        pytest.param(tenant("listed/x"), "root.p.lister", id="the quota that lists its namespace"),
        pytest.param(tenant("other/x"), "root.koordinator-default-quota", id="the default quota"),
    ],
)
def test_which_koordinator_quota_a_pod_is_in(pod, path):
    quotas = [koordinator_quota("home/home", 1, 2), koordinator_quota("p", 1, 2, is_parent="true")]
    quotas += [koordinator_quota("lister", 1, 2, namespaces=["listed", "home"], parent="p")]
    session = session_of([node("n"), *quotas, pod], KOORDINATOR_POLICY)
    assert [queue_of(session, found).path for found in session.snapshot.unplaced.values()] == [path]


def test_a_later_quota_cannot_take_over_a_name():
    first, later = koordinator_quota("z/a", 1, 1), koordinator_quota("b/a", 1, 100)
    later["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z"
    tree = session_of([first, later], KOORDINATOR_POLICY).queues
    assert tree.queues["root.a"].settings.maximum == {"cpu": 1000}
    assert tree.problems == {"b/a": "it is ignored, because z/a already defines that queue"}


def test_non_preemptible_pods_must_fit_min():
    pods = [queued(name, "a", 2, labels={f"{KOORDINATOR}preemptible": "false"}) for name in "xy"]
    plan = plan_of([node("n"), koordinator_quota("a", 3, 8), *pods, queued("z", "a", 2)], KOORDINATOR_POLICY)
    why = "queue root.a would exceed its limit of cpu for non-preemptible pods (asks 2: 2 of 3 used)"
    assert (sorted(placed(plan)), why_pending(plan)) == (["x", "z"], {"y": why})


def test_scheduler_plugins_quotas_borrow_within_the_sum_of_mins():
    quotas = [elastic_quota("a/quota", 2, 8), elastic_quota("b/quota", 4, 8)]
    outcomes = one_after_another(quotas, PLUGINS, ("a", 9, 100), ("free", 3), ("b", 9), make_pod=in_namespace)
    assert outcomes == [{"a": 6}, {"a": 6, "free": 3}, {"a": 2, "b": 4, "free": 3}]


GROUP_IN_A = [pod_group("g", 1, queue="a"), member("x", "g")]


@pytest.mark.parametrize(
    ("objects", "policy", "why"),
    [
        pytest.param(
            [volcano_queue("a"), *GROUP_IN_A], "", 'a; under [queues], set objects = "volcano"', id="a PodGroup"
        ),
        pytest.param([volcano_queue("a"), queued("x", "a")], "", 'objects = "volcano"', id="an annotation"),
        pytest.param([koordinator_quota("a", 1, 1), queued("x", "a")], "", 'objects = "koordinator"', id="a label"),
        pytest.param(
            [elastic_quota("q", 1, 1), tenant("x")], VOLCANO, 'objects = "scheduler-plugins"', id="a namespace"
        ),
        pytest.param(
            [volcano_queue("default", state="Closed"), queued("x", "default")],
            "",
            "does not read",
            id="default, closed",
        ),
        pytest.param(GROUP_IN_A, policy_with(queue("default")), "no placement rule gives it the leaf", id="a typo"),
        pytest.param([volcano_queue("default"), queued("x", "default")], "", None, id="default, with no limit"),
        pytest.param([volcano_queue("a"), *GROUP_IN_A], '[queues]\nobjects = "ignore"', None, id="told to ignore them"),
        pytest.param([volcano_queue("a"), *GROUP_IN_A], policy_with(queue("a")), None, id="the file has that queue"),
        pytest.param(GROUP_IN_A, "", None, id="there is no such object"),
    ],
)
def test_a_pod_under_an_object_that_berthd_does_not_read(objects, policy, why):
    plan = plan_of([node("n"), *objects], policy)
    assert why in why_pending(plan)["x"] if why else placed(plan) == {"x": "n"}


def test_only_a_changed_definition_makes_a_new_tree():
    first = session_of([volcano_queue("a")], VOLCANO)

    def tree_with(changed):
        objects = {VOLCANO_QUEUES.id: session_of([changed]).snapshot.objects(VOLCANO_QUEUES)}
        return Session(Holds().publish(Facts(objects=objects), NOW), first.policy, NOW, first.memo).queues

    assert first.queues is tree_with(volcano_queue("a") | {"status": {"allocated": {"cpu": "1"}}})
    assert first.queues is not tree_with(volcano_queue("a", 2))


def test_a_queue_that_could_preempt_its_own_says_that_it_is_at_its_share():
    pods = [queued(name + state, name, on="n" if state == "0" else None) for name in "ab" for state in "01"]
    plan = plan_of([node("n", 2), volcano_queue("a"), volcano_queue("b"), *pods], volcano_policy())
    assert why_pending(plan)["a1"].endswith("No preemption: it would take queue root.a above its share of cpu (by 1)")


@pytest.mark.parametrize(
    ("state", "section", "moves"),
    [("Open", VOLCANO, 1), ("Closed", VOLCANO, 0), ("Open", "", 0)],
    ids=["an open queue", "a closed queue", "a Queue that is not read"],
)
def test_a_pod_is_moved_only_if_its_replacement_would_be_placed(state, section, moves):
    moved = replica("x", "emptier", annotations={"scheduling.volcano.sh/queue-name": "a"})
    objects = [node("emptier"), node("fuller"), volcano_queue("a", state=state), moved, replica("y", "fuller", 5)]
    assert len(plan_of(objects, f"{section}\n{packing_policy()}")["moves"]) == moves
