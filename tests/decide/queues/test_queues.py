from collections import Counter

from berthd.decide.granting import Granted, grant
from berthd.decide.queues.quota import OverMaximum
from berthd.decide.queues.usage import usage_of
from berthd.decide.steps import Bind
from berthd.explain.queues import describe_queues
from berthd.model.groups import VOLCANO_GROUPS
from berthd.state.holds import Holds
from berthd.state.session import Session
from tests.support.objects import node
from tests.support.planning import NOW, placed, plan_of, session_of
from tests.support.queues import member, pod_group, policy_with, queue, tenant, why_pending


def test_a_maximum_holds_on_every_level_and_says_what_is_left():
    policy = policy_with(queue("p", None, 4, [queue("a", None, 2), queue("b")]))
    pods = [tenant("a0", "p.a", on="n"), tenant("a1", "p.a", 2), tenant("b0", "p.b", 3), tenant("b1", "p.b", age=1)]
    plan = plan_of([node("n", 16), *pods], policy)
    assert placed(plan) == {"b0": "n"}
    assert why_pending(plan)["a1"].startswith("queue root.p.a would exceed its maximum of cpu (asks 2, 1 left: 1 of 2")
    assert why_pending(plan)["b1"].startswith("queue root.p would exceed its maximum of cpu (asks 1, 0 left: 4 of 4")


def test_the_allocator_checks_the_maximum_again():
    session = session_of([node("n"), tenant("x", "a"), tenant("y", "a")], policy_with(queue("a", None, 1)))
    assert isinstance(grant(session, (Bind("default/x", "uid-x", "n"),)), Granted)
    assert grant(session, (Bind("default/y", "uid-y", "n"),)) == OverMaximum("root.a", "cpu", 1000, 1000, 1000)


def test_the_queue_furthest_below_its_guarantee_goes_first():
    policy = policy_with(queue("a", 4), queue("b", 8), queue("c"))
    pods = [tenant(f"{name}{n}", name, age=age) for name, age in (("c", 900), ("a", 800), ("b", 1)) for n in range(9)]
    assert Counter(name[0] for name in placed(plan_of([node("n", 6), *pods], policy))) == {"a": 2, "b": 4}
    assert Counter(name[0] for name in placed(plan_of([node("n", 14), *pods], policy))) == {"a": 4, "b": 8, "c": 2}


def test_above_their_guarantees_priority_offsets_decide():
    policy = policy_with(queue("a"), queue("b", priority_offset=10))
    assert placed(plan_of([node("n", 1), tenant("x", "a", priority=5), tenant("y", "b", age=1)], policy)) == {"y": "n"}


def test_a_pod_with_no_queue_waits_with_the_reason():
    plan = plan_of([node("n"), tenant("x", "typo")], policy_with(queue("a")))
    why = "no placement rule gives it a leaf queue, and there is no root.default (it names queue 'root.typo')"
    assert why_pending(plan) == {"x": why}


def test_the_report_has_created_queues_and_leaves_out_other_schedulers():
    rules = [{"name": "provided"}, {"name": "tag", "value": "namespace", "create": True}]
    pods = [tenant("x", "a", on="n"), tenant("y", "a", 2), tenant("web/z", on="n")]
    foreign = tenant("foreign", "a", on="n", schedulerName="other")
    reports = describe_queues(session_of([node("n"), *pods, foreign], policy_with(queue("a", 2), placementrules=rules)))
    assert [(r.path, r.dynamic, r.used["cpu"], r.pending_pods, r.below_guarantee) for r in reports] == [
        ("root", False, 2000, 1, False),
        ("root.a", False, 1000, 1, True),
        ("root.web", True, 1000, 0, False),
    ]


def test_usage_follows_a_pod_group_to_another_queue():
    policy, rest = policy_with(queue("a"), queue("b")), [node("n"), member("x", "g", on="n")]
    first = session_of([*rest, pod_group("g", 1, queue="a")], policy)
    assert usage_of(first).charged["root.a", "cpu"] == 1000
    facts = first.snapshot.facts
    moved = session_of([pod_group("g", 1, queue="b")]).snapshot.objects(VOLCANO_GROUPS)
    facts = type(facts)(facts.nodes, facts.pending, {**facts.objects, VOLCANO_GROUPS.id: moved})
    charged = usage_of(Session(Holds().publish(facts, NOW), policy, NOW, first.memo)).charged
    assert (charged["root.a", "cpu"], charged["root.b", "cpu"]) == (0, 1000)
