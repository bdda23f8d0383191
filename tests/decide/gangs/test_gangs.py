import pytest

from berthd.decide.gangs.refusals import GangWouldBreak
from berthd.decide.granting import Granted, grant
from berthd.decide.placement.cycle import schedule
from berthd.decide.pod_group_status import status_changes
from berthd.decide.steps import Bind
from berthd.explain.plan import finish
from tests.support.objects import node
from tests.support.planning import placed, plan_of, session_of
from tests.support.queues import member, pod_group, policy_with, queue, tenant, why_pending


def members(group, count, cpu=1, **more):
    return [member(f"{group}{n}", group, cpu, **more) for n in range(count)]


@pytest.mark.parametrize("flavour", ["volcano", "godel", "coscheduling"])
@pytest.mark.parametrize(("room", "count"), [(2, 0), (3, 3), (4, 4)])
def test_all_that_a_gang_needs_are_placed_or_none(flavour, room, count):
    plan = plan_of([node("n", room), pod_group("g", 3, flavour), *members("g", 4, flavour=flavour)])
    assert (len(plan["placements"]), len(plan["pending"])) == (count, 4 - count)


def test_a_gang_that_cannot_fit_holds_nothing():
    plan = plan_of([node("n", 2), pod_group("g", 3), *members("g", 3), tenant("late", cpu=2, age=1)])
    assert placed(plan) == {"late": "n"}
    why = why_pending(plan_of([node("n", 2), pod_group("g", 3), *members("g", 3)]))["g0"]
    assert why.startswith("gang default/g cannot be placed whole: 2 of the 3 members it needs fit")


def test_two_gangs_whose_members_arrived_in_turn_do_not_split_the_room():
    pods = [member(f"{name}{n}", name, age=100 - 2 * n - (name == "b")) for n in range(3) for name in "ab"]
    assert set(placed(plan_of([node("n", 4), pod_group("a", 3), pod_group("b", 3), *pods]))) == {"a0", "a1", "a2"}


@pytest.mark.parametrize(
    ("groups", "why"),
    [
        ([], "its PodGroup does not exist (default/g in scheduling.volcano.sh)"),
        ([pod_group("g", 3)], "its gang has too few members (PodGroup default/g has 2 and needs 1 more)"),
        (
            [pod_group("g", 2, minTaskMember={"ps": 1})],
            "its gang has too few members (PodGroup default/g has 2 and needs 1 more, of task ps)",
        ),
        (
            [pod_group("g", 1, affinity={"podGroupAntiAffinity": {"required": [{}]}})],
            "berthd cannot evaluate the podGroupAntiAffinity of PodGroup default/g",
        ),
    ],
)
def test_members_say_what_they_wait_for(groups, why):
    assert why_pending(plan_of([node("n"), *groups, *members("g", 2)])) == {"g0": why, "g1": why}


def test_each_task_gets_its_minimum_before_any_gets_more():
    pods = [*members("g", 3, task="worker"), member("ps", "g", task="ps", age=1)]
    plan = plan_of([node("n", 3), pod_group("g", 3, minTaskMember={"ps": 1, "worker": 1}), *pods])
    assert set(placed(plan)) == {"g0", "g1", "ps"}


def test_unequal_members_are_packed_when_spreading_them_fails():
    pods = [member(f"g{n}", "g", cpu) for n, cpu in enumerate((3, 3, 2, 2, 2))]
    assert len(placed(plan_of([node("n1", 6), node("n2", 6), pod_group("g", 5), *pods]))) == 5


def test_members_above_the_minimum_take_turns_with_other_queues():
    groups = [pod_group(name, 1, queue=name) for name in "ab"]
    plan = plan_of([node("n"), *groups, *members("a", 8), *members("b", 8)], policy_with(queue("a", 1), queue("b", 1)))
    assert sorted(name[0] for name in placed(plan)) == list("aaaabbbb")


def test_a_gang_may_give_up_one_members_held_room_for_another_at_its_queues_maximum():
    nominated = member("g1", "g") | {"status": {"nominatedNodeName": "n"}}
    objects = [
        node("n"),
        pod_group("g", 1, queue="a", minTaskMember={"ps": 1}),
        member("g0", "g", task="ps"),
        nominated,
    ]
    session = session_of(objects, policy_with(queue("a", None, 1)))
    decision = next(schedule(session.fork(), [session.snapshot.pod("default/g0")]))
    assert [pod.name for pod in decision.pods] == ["g0"] and isinstance(grant(session, decision.transaction), Granted)


def test_a_broken_gang_gets_its_missing_member_before_more_urgent_pods():
    pods = [member("g0", "g", on="n"), member("g1", "g", age=1), tenant("old", age=999)]
    assert placed(plan_of([node("n", 2), pod_group("g", 2), *pods])) == {"g1": "n"}


def test_members_that_have_succeeded_count():
    done = member("g0", "g", on="n") | {"status": {"phase": "Succeeded"}}
    assert placed(plan_of([node("n"), pod_group("g", 2), done, member("g1", "g")])) == {"g1": "n"}


def test_the_allocator_binds_no_part_of_a_gang():
    session = session_of([node("n"), pod_group("g", 2), *members("g", 2)])
    assert grant(session, (Bind("default/g0", "uid-g0", "n"),)) == GangWouldBreak("default/g")


def test_a_gang_counts_whole_against_the_queue_that_its_group_names():
    policy = policy_with(queue("default"), queue("org", children=[queue("small", None, 2)]))
    plan = plan_of([node("n"), pod_group("g", 3, queue="small"), *members("g", 3)], policy)
    assert placed(plan) == {}
    assert "queue root.org.small would exceed its maximum of cpu" in why_pending(plan)["g0"]


@pytest.mark.parametrize(
    ("affinity", "count", "racks"),
    [
        ({"required": [{"topologyKey": "rack"}]}, 3, {"b"}),
        ({"required": [{"topologyKey": "rack"}]}, 5, set()),
        ({"preferred": [{"topologyKey": "rack"}]}, 3, {"b"}),
        ({"preferred": [{"topologyKey": "rack"}]}, 5, {"a", "b"}),
        (
            {
                "nodeSelector": {
                    "nodeSelectorTerms": [{"matchExpressions": [{"key": "rack", "operator": "In", "values": ["a"]}]}]
                }
            },
            2,
            {"a"},
        ),
    ],
)
def test_godel_affinity_keeps_members_together(affinity, count, racks):
    nodes = [node(name, 2, labels={"rack": name[0]}) for name in ("a1", "b1", "b2")]
    group = pod_group("g", count, "godel", affinity={"podGroupAffinity": affinity})
    plan = plan_of([*nodes, group, *members("g", count, flavour="godel")])
    assert {host[0] for host in placed(plan).values()} == racks


def phases(objects, policy=""):
    changes = finish(status_changes(session_of([node("n", 4), *objects], policy), {}))
    return {each.group.key.removeprefix("default/"): each.status.phase for each in changes}


def asking(name, cpu, **spec):
    return pod_group(name, 2, minResources={"cpu": cpu, "count/pods": 2, "limits.cpu": 99}, **spec)


def test_groups_are_admitted_while_their_minimums_fit_together():
    assert phases([asking("a", 3), asking("b", 3), asking("c", 1)]) == {"a": "Inqueue", "b": "Pending", "c": "Inqueue"}
    assert phases([asking("a", 3)], "[queues]\nadmit_pod_groups = false") == {}


def test_a_group_is_admitted_to_a_full_cluster_only_if_it_could_preempt():
    policy = policy_with(queue("a"), queue("b", 2), queue("c", None, 1))
    groups = [asking("a", 2, queue="a"), asking("b", 2, queue="b"), asking("lost", 1, queue="nowhere")]
    full = tenant("x", "a", 4, on="n")
    assert phases([full, *groups], policy) == {"a": "Pending", "b": "Inqueue"}
    assert phases([asking("c", 2, queue="c")], policy) == {"c": "Pending"}
    urgent = {"kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 9}
    groups = [asking("a", 2), asking("b", 2, priorityClassName="urgent")]
    assert phases([full, urgent, *groups]) == {"a": "Pending", "b": "Inqueue"}


def test_the_phase_follows_the_members_unless_they_are_another_schedulers():
    running = pod_group("g", 2) | {"status": {"phase": "Running"}}
    assert phases([pod_group("g", 2), *members("g", 2, on="n")]) == {"g": "Running"}
    assert phases([running, *members("g", 1, on="n")]) == {"g": "Unknown"}
    done = [each | {"status": {"phase": "Succeeded"}} for each in members("g", 2, on="n")]
    assert phases([running, *done]) == {"g": "Completed"}
    assert phases([pod_group("g", 2), *members("g", 2, on="n", schedulerName="volcano")]) == {}
    assert phases([pod_group("g", 2, "godel"), *members("g", 2, on="n", flavour="godel")]) == {"g": "Scheduled"}
