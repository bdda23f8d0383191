"""Who is preempted under default settings. The outcomes are model-labelled."""

import pytest

from berthd.decide.gangs.refusals import GangWouldBreak
from berthd.decide.granting import grant
from berthd.decide.preemption.planning import Restraints, preempt
from berthd.decide.steps import Cause, Evict
from berthd.explain.plan import finish
from berthd.model.formats.times import format_time
from berthd.state.holds import Holds
from tests.support.objects import node
from tests.support.planning import NOW, placed, plan_of, session_of
from tests.support.queues import member, pod_group, policy_with, preempted, queue, tenant

CRITICAL = 2_000_000_000
OPT_OUT = {"yunikorn.apache.org/allow-preemption": "false"}
DATABASE = tenant("db", on="n", priority=1_000_000)
DNS = tenant("kube-system/dns", priority=CRITICAL, age=0)


def of_daemon_set(made):
    made["metadata"]["ownerReferences"] = [{"kind": "DaemonSet", "name": "ds", "uid": "ds", "controller": True}]
    return made


def deleted(made, seconds_ago):
    made["metadata"]["deletionTimestamp"] = format_time(NOW - seconds_ago)
    return made


@pytest.mark.parametrize(
    ("other", "policy", "victim"),
    [
        pytest.param(tenant("x", on="n", schedulerName="default-scheduler"), "", "x", id="another scheduler's pod"),
        pytest.param(
            tenant("x", on="n", schedulerName="default-scheduler"),
            "[preemption]\nspare_other_schedulers = true",
            "db",
            id="unless the policy spares those",
        ),
        pytest.param(tenant("x", on="n", priority=-10, annotations=OPT_OUT), "", "x", id="priority before the opt-out"),
        pytest.param(tenant("x", on="n", priority=1_000_000, age=1, annotations=OPT_OUT), "", "db", id="a tie"),
        pytest.param(of_daemon_set(tenant("x", on="n")), "", "db", id="a DaemonSet's pod is the last resort"),
    ],
)
def test_the_victim_of_a_critical_pod(other, policy, victim):
    assert preempted(plan_of([node("n", 2), DATABASE, other, DNS], policy)) == {"kube-system/dns": ("n", [victim])}


@pytest.mark.parametrize(("namespace", "passes"), [("kube-system", True), ("guest", False)])
def test_a_system_class_passes_queues_only_in_kube_system(namespace, passes):
    policy, pods = (
        policy_with(queue("default", maximum=1)),
        [tenant("x", on="n"), tenant(f"{namespace}/p", priority=CRITICAL)],
    )
    assert bool(placed(plan_of([node("n", 8), *pods], policy))) == passes
    assert bool(preempted(plan_of([node("n", 1), *pods], policy))) == passes


def test_an_application_ends_at_its_namespace():
    policy, labels = policy_with(queue("a", 1), queue("b")), {"applicationId": "etl"}
    for namespace, expected in (("guest", {"new": ("n", ["guest/job"])}), ("default", {})):
        pods = [tenant(f"{namespace}/job", "b", on="n", labels=labels), tenant("new", "a", labels=labels)]
        assert preempted(plan_of([node("n", 1), *pods], policy)) == expected


@pytest.mark.parametrize(("seconds_ago", "expected"), [(60, {}), (7 * 86400, {"new": ("n2", ["x"])})])
def test_a_pod_long_past_its_deletion_time_frees_no_room(seconds_ago, expected):
    pods = [deleted(tenant("stuck", on="n1"), seconds_ago), tenant("x", on="n2"), tenant("new", priority=9)]
    assert preempted(plan_of([node("n1", 1), node("n2", 1), *pods])) == expected


def test_a_pod_becomes_overdue_though_nothing_else_changes():
    facts, holds = session_of([node("n", 1), deleted(tenant("stuck", on="n"), 0)]).snapshot.facts, Holds()
    overdue = [holds.publish(facts, NOW + later).states[0].pods["uid-stuck"].overdue for later in (0, 299, 301)]
    assert overdue == [False, False, True]


def test_a_plan_survives_a_victim_that_leaves_by_itself():
    rest = [node("n", 2), tenant("x", on="n"), tenant("new", cpu=2, priority=9)]
    session = session_of([*rest, tenant("y", on="n")])
    planned = finish(preempt(session, session.snapshot.pod("default/new"), Restraints()))
    granted = grant(session_of(rest), planned.transaction)
    assert ([step.pod for step, _ in granted.holds], granted.already_gone) == (["default/x", "default/new"], ("uid-y",))


def test_the_allocator_refuses_to_break_a_gang():
    session = session_of([node("n", 2), pod_group("g", 2), member("g0", "g", on="n"), member("g1", "g", on="n")])
    first, second = (Evict(f"default/{name}", f"uid-{name}", Cause.PRIORITY, "") for name in ("g0", "g1"))
    assert grant(session, (first,)) == GangWouldBreak("default/g")
    assert len(grant(session, (first, second)).holds) == 2
