import pytest

from berthd.decide.eviction.protections import Spared
from berthd.decide.granting import Granted, grant
from berthd.decide.preemption.extender import allowed_victims
from berthd.decide.preemption.planning import Restraints, preempt
from berthd.decide.queues.quota import GuaranteeWouldBreak
from berthd.explain.plan import finish
from berthd.explain.preemptions import explain_preemption
from tests.support.objects import node
from tests.support.planning import plan_of, session_of
from tests.support.queues import budget, member, pod_group, policy_with, preempted, queue, tenant, why_pending
from tests.support.topology import node_topology

OPT_OUT = {"yunikorn.apache.org/allow-preemption": "false"}
TEAMS = policy_with(queue("a", 2), queue("b", 6))


def low(name, cpu=1, on="n1", **more):
    return tenant(name, None, cpu, on=on, **more)


def high(name="ask", cpu=1, **more):
    return tenant(name, None, cpu, priority=100, **more)


def leaving(pod):
    pod["metadata"]["deletionTimestamp"] = "2026-01-15T12:00:20Z"
    return pod


def nominated(pod, host):
    return pod | {"status": {"nominatedNodeName": host}}


def with_port(pod):
    pod["spec"]["containers"][0]["ports"] = [{"containerPort": 80, "hostPort": 80}]
    return pod


def term(kind, **labels):
    selector = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": labels}}
    return {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [selector]}}


SHY_CLASS = {"kind": "PriorityClass", "metadata": {"name": "shy", "annotations": OPT_OUT}, "value": 0}


@pytest.mark.parametrize(
    ("pods", "expected"),
    [
        pytest.param([low("x", 2, priority=5), low("y", 2, priority=1), high(cpu=2)], ["y"], id="lowest priority"),
        pytest.param([low("x", 2, age=9), low("y", 2), high(cpu=2)], ["x"], id="then newest"),
        pytest.param([low("x", 4, priority=100), high()], None, id="equal priority is safe"),
        pytest.param([low("x", 1, age=9), low("y", 3), high(cpu=3)], ["y"], id="a needless victim is put back"),
        pytest.param([low("x", 1, age=9), low("y", 2), high(cpu=2)], ["x"], id="free room counts"),
        pytest.param([low("x", 4), high(preemptionPolicy="Never")], None, id="policy Never"),
        pytest.param([low("x", 4, schedulerName="default-scheduler"), high()], ["x"], id="another scheduler's"),
        pytest.param([low("x", 4), high(nodeSelector={"no": "where"})], None, id="no eviction cures a selector"),
        pytest.param([leaving(low("x", 2)), low("y", 2), high(cpu=2)], None, id="a departure under way counts"),
        pytest.param([leaving(low("x", 2)), low("y", 1), low("z", 1, age=9), high(cpu=3)], ["z"], id="and in part"),
        pytest.param([low("x", 2, age=9, annotations=OPT_OUT), low("y", 2), high()], ["y"], id="opt-out goes last"),
        pytest.param(
            [SHY_CLASS, low("x", 2, age=9, priorityClassName="shy"), low("y", 2), high()], ["y"], id="by its class too"
        ),
        pytest.param(
            [budget("b", 0, app="x"), low("x", 2, age=9, labels={"app": "x"}), low("y", 2), high()],
            ["y"],
            id="a spent budget",
        ),
        pytest.param(
            [budget("b", 1, app="x"), *(low(n, 2, labels={"app": "x"}) for n in "xy"), high(cpu=4)],
            None,
            id="a budget that allows only part",
        ),
        pytest.param(
            [budget("b", 1, a="x"), low("x", 1, age=9, labels={"a": "x"}), low("y", 3, labels={"a": "x"}), high(cpu=3)],
            ["y"],
            id="a budget is not wasted on a small pod",
        ),
        pytest.param([with_port(low("x")), low("y", age=9), with_port(high())], ["x"], id="a host port"),
        pytest.param(
            [low("x", labels={"a": "x"}), low("y", age=9), high(affinity=term("podAntiAffinity", a="x"))],
            ["x"],
            id="anti-affinity",
        ),
        pytest.param(
            [low("x", 2, age=9, labels={"a": "x"}), low("y", 2), high(affinity=term("podAffinity", a="x"))],
            ["y"],
            id="a companion stays",
        ),
        pytest.param(
            [low("x", 3), with_port(low("y", priority=100)), with_port(high())], None, id="room, but the port stays"
        ),
    ],
)
def test_priority_preemption_on_one_node(pods, expected):
    assert preempted(plan_of([node("n1", 4), *pods])) == ({"ask": ("n1", expected)} if expected else {})


def test_the_best_node_is_found_among_many():
    crowd = [each for n in range(60) for each in (node(f"n{n}", 2), low(f"p{n}", 2, f"n{n}", priority=5, age=n))]
    halves = [node("m1", 2), low("x", on="m1"), low("y", on="m1")]
    assert preempted(plan_of([*crowd, *halves, high(cpu=2)])) == {"ask": ("m1", ["x", "y"])}
    whole = [node("m2", 2), low("z", 2, "m2", age=999)]
    assert preempted(plan_of([*crowd, *halves, *whole, high(cpu=2)])) == {"ask": ("m2", ["z"])}


def test_one_zone_is_freed_though_the_node_has_room_in_total():
    def aligned(name, cpu, **more):
        return tenant(name, None, cpu, memory="128Mi", guaranteed=True, **more)

    empty = [node("n1", 16), node_topology("n1", podUids=[])]
    running = [aligned("x", 4, on="n1", age=900), aligned("y", 6, on="n1", priority=100), low("shared", "500m", age=1)]
    assert preempted(plan_of([*empty, *running, aligned("ask", 5, priority=100)])) == {"ask": ("n1", ["x"])}


def test_a_nominated_pod_waits_for_its_victims_and_after_a_crash_finishes_its_evictions():
    rest = [node("n1", 4), node("n2", 4), low("other", 4, "n2", age=1), nominated(high(cpu=4), "n1")]
    plan = plan_of([*rest, leaving(low("x", 2)), leaving(low("y", 2))])
    assert (preempted(plan), "room is held for it (on n1, which 2 pods" in why_pending(plan)["ask"]) == ({}, True)
    assert preempted(plan_of([*rest, leaving(low("x", 2)), low("y", 2)])) == {"ask": ("n1", ["y"])}


def test_many_small_pods_take_exactly_the_shortfall():
    running = [tenant(f"a{n}", "a", on=f"n{n % 2}", age=600 + n) for n in range(10)]
    plan = plan_of([node("n0", 5), node("n1", 5), *running, *(tenant(f"b{n}", "b") for n in range(9))], TEAMS)
    assert sorted(name for _, names in preempted(plan).values() for name in names) == [f"a{n}" for n in range(6)]
    assert "it would take queue root.b above its guarantee of cpu (by 1)" in why_pending(plan)["b8"]


def test_one_large_victim_may_not_take_its_queue_below_its_guarantee():
    plan = plan_of([node("n1", 4), tenant("big", "a", 4, on="n1"), tenant("ask", "b")], TEAMS)
    assert why_pending(plan)["ask"].endswith("(1 on n1: losing it would take a queue below its guarantee)")


def test_no_victim_comes_from_the_same_application():
    running = [tenant(f"a{n}", "a", on="n1") for n in range(4)]
    assert preempted(plan_of([node("n1", 4), *running, tenant("ask", "b", labels={"applicationId": "a"})], TEAMS)) == {}


def test_victims_come_from_other_nodes_when_both_the_node_and_a_maximum_are_short():
    policy = policy_with(queue("p", None, 5, [queue("a"), queue("b", 4)]))
    pods = [tenant("x", "p.a", 2, on="n1"), tenant("y", "p.a", 3, on="n2"), tenant("ask", "p.b", 4)]
    assert preempted(plan_of([node("n1", 4), node("n2", 3), *pods], policy)) == {"ask": ("n1", ["x", "y"])}


def test_the_allocator_refuses_victims_whose_queue_has_shrunk_meanwhile():
    rest = [node("n1", 2), node("n2", 1), tenant("x", "a", on="n1"), tenant("y", "a", on="n1"), tenant("ask", "b")]
    session = session_of([*rest, tenant("z", "a", on="n2", age=999)], TEAMS)
    plan = finish(preempt(session, session.snapshot.pod("default/ask"), Restraints()))
    assert grant(session_of(rest, TEAMS), plan.transaction) == GuaranteeWouldBreak("root.a", "cpu")
    assert isinstance(grant(session, plan.transaction), Granted)


def gang(name, count, min_member, cpu=1, **more):
    return [pod_group(name, min_member), *(member(f"{name}{n}", name, cpu, **more) for n in range(count))]


@pytest.mark.parametrize(
    ("pods", "expected"),
    [
        pytest.param([*gang("g", 3, 3, on="n1", age=9), low("x"), high()], ["x"], id="a lone pod before a gang"),
        pytest.param([*gang("g", 4, 3, on="n1"), high()], ["g3"], id="a member that it can spare"),
        pytest.param([*gang("g", 4, 3, on="n1"), high(cpu=2)], ["g0", "g1", "g2", "g3"], id="otherwise all"),
        pytest.param(
            [*gang("g", 1, 2, 4, on="n1"), node("n2", 1), member("far", "g", on="n2"), high(cpu=4)],
            ["far", "g0"],
            id="on every node",
        ),
        pytest.param(
            [*gang("g", 1, 2, 4, on="n1"), node("n2", 1), member("far", "g", on="n2", priority=100), high(cpu=4)],
            None,
            id="or none if one is protected",
        ),
    ],
)
def test_a_running_gang_is_taken_whole_and_last(pods, expected):
    assert preempted(plan_of([node("n1", 4), *pods])) == ({"ask": ("n1", expected)} if expected else {})


def test_a_gang_preempts_for_all_its_members_or_not_at_all():
    cluster = [node("n1", 2), node("n2", 2), node("n3", 2), low("x", 2)]
    asks = gang("g", 3, 3, 2, priority=100)
    plan = plan_of([*cluster, low("y", 2, "n2"), *asks])
    assert sorted(preempted(plan).values()) == [("n1", ["x"]), ("n2", ["y"]), ("n3", [])]
    plan = plan_of([*cluster, low("y", 2, "n2", priority=100), *asks])
    assert (plan["preemptions"], plan["placements"], len(plan["pending"])) == ([], [], 3)


def test_a_gang_must_be_entitled_as_a_whole():
    cluster = [node("n1", 10), *(tenant(f"a{n}", "a", 2, on="n1") for n in range(5))]
    assert len(preempted(plan_of([*cluster, *gang("g", 6, 6, queue="b")], TEAMS))) == 6
    assert preempted(plan_of([*cluster, *gang("g", 7, 7, queue="b")], TEAMS)) == {}


def test_a_later_members_victim_spares_an_earlier_ones():
    plan = plan_of([node("n1", 5), low("small", age=9), low("large", 4), *gang("g", 2, 2, priority=100)])
    assert [name for _, names in preempted(plan).values() for name in names] == ["large"]


def test_the_explanation_says_why_each_pod_was_spared():
    pods = [
        tenant("victim", "a", on="n1", age=50),
        tenant("older", "a", on="n1"),
        tenant("shy", "a", on="n1", annotations=OPT_OUT),
        tenant("proud", "a", on="n1", priority=9),
        tenant("budgeted", "a", on="n1", age=40, labels={"app": "x"}),
        tenant("peer", "b", on="n1"),
        tenant("foreign", on="n1", schedulerName="other"),
    ]
    session = session_of([node("n1", 7), budget("b", 0, app="x"), *pods, tenant("ask", "b")], TEAMS)
    report = finish(explain_preemption(session, session.snapshot.pod("default/ask")))
    assert (report.node, [(each.pod, each.queue) for each in report.victims]) == ("n1", [("default/victim", "root.a")])
    assert {each.pod.removeprefix("default/"): Spared(each.why) for each in report.spared} == {
        "older": Spared.NOT_NEEDED,
        "shy": Spared.OPTED_OUT,
        "proud": Spared.PRIORITY,
        "budgeted": Spared.BUDGET,
        "peer": Spared.SAME_QUEUE,
        "foreign": Spared.NO_QUEUE,
    }
    assert session.version == 0


def test_another_schedulers_victims_are_safe_even_if_all_of_them_go():
    theirs = {"schedulerName": "volcano", "on": "n1"}
    pods = [
        *(tenant(f"a{n}", "a", on="n1") for n in range(3)),
        *(tenant(f"web{n}", labels={"app": "web"}, **theirs) for n in range(2)),
        *(member(f"g{n}", "g", **theirs) for n in range(3)),
        tenant("proud", priority=9, **theirs),
        leaving(tenant("going", **theirs)),
    ]
    others = [node("n1", 16), pod_group("g", 2), budget("b", 1, app="web"), tenant("ask", schedulerName="volcano")]
    session = session_of([*others, *pods], TEAMS)
    candidates = [session.snapshot.pod(f"default/{each['metadata']['name']}") for each in pods]
    allowed = allowed_victims(session, session.snapshot.pod("default/ask"), candidates)
    assert [each.name for each in allowed] == ["a0", "web0", "g0"]
