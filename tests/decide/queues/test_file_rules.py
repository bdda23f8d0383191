"""What a queues.yaml enforces besides guarantees and maximums: ACLs, limits, sort policies and namespace quotas."""

import json
from collections import Counter

import pytest

from berthd.decide.granting import Granted, grant
from berthd.decide.queues.membership import queue_of
from berthd.decide.steps import Bind
from berthd.model.policy.load import parse_policy
from tests.support.objects import REPOSITORY, node
from tests.support.planning import placed, plan_of, session_of
from tests.support.queues import policy_with, preempted, queue, tenant, why_pending
from tests.support.shares import queued

SHIPPED = parse_policy(f'[queues]\nfile = "{REPOSITORY}/config/queues.yaml"')
TRUSTING = "trust_user_info = true"


def of_user(name, user, *groups, queue="a", application=None, **more):
    annotations = {"yunikorn.apache.org/user.info": json.dumps({"user": user, "groups": groups})}
    return tenant(name, queue, annotations=annotations, labels={"applicationId": application or name[-2:]}, **more)


def namespace(name, **annotations):
    annotations = {
        f"yunikorn.apache.org/namespace.{key.replace('_', '.')}": value for key, value in annotations.items()
    }
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "annotations": annotations}}


def test_in_the_shipped_file_no_label_or_annotation_chooses_the_queue():
    miner = of_user("guest/miner", "root", "system:serviceaccounts:shop", queue="services", cpu=32)
    services = [tenant(f"team-{team}/web", cpu=8, on="n", priority=100) for team in "abcd"]
    assert preempted(plan_of([node("n", 32), *services, miner], SHIPPED)) == {}
    squatter = tenant("guest/miner", "services", 64, on="n")
    plan = plan_of([node("n", 64), squatter, tenant("ml/train", cpu=16)], SHIPPED)
    assert preempted(plan) == {"ml/train": ("n", ["guest/miner"])}


@pytest.mark.parametrize(
    ("acl", "pod", "more", "admitted"),
    [
        pytest.param({"submitacl": " finance"}, tenant("x", "p.a"), TRUSTING, False, id="no user"),
        pytest.param(
            {"submitacl": " finance"}, of_user("x", "eve", "finance", queue="p.a"), "", False, id="its own word"
        ),
        pytest.param(
            {"submitacl": " finance"}, of_user("x", "ann", "finance", queue="p.a"), TRUSTING, True, id="a group"
        ),
        pytest.param(
            {"submitacl": " finance"},
            of_user("x", "finance", queue="p.a"),
            TRUSTING,
            False,
            id="a leading space means groups",
        ),
        pytest.param({"adminacl": "bob,ann ops"}, of_user("x", "ann", queue="p.a"), TRUSTING, True, id="an admin"),
        pytest.param({"submitacl": "*"}, tenant("x", "p.a"), "", True, id="everyone"),
        pytest.param({"submitacl": ""}, tenant("x", "p.a"), "", False, id="nobody"),
        pytest.param({"submitacl": " system:serviceaccounts:ml"}, tenant("ml/x", "p.a"), "", True, id="a namespace"),
        pytest.param(
            {"submitacl": " system:serviceaccounts:ml"},
            of_user("x", "eve", "system:serviceaccounts:ml", queue="p.a"),
            TRUSTING,
            False,
            id="another namespace's group",
        ),
        pytest.param({}, tenant("x", "p.a"), "", True, id="a file with no ACL is open"),
    ],
)
def test_an_acl_holds_for_the_queues_below_it(acl, pod, more, admitted):
    plan = plan_of([node("n"), pod], policy_with(queue("p", children=[queue("a")]) | acl, more=more))
    refusal = "the ACLs of queue root.p.a do not admit it (it names queue 'root.p.a')"
    assert list(why_pending(plan).values()) == ([] if admitted else [refusal])


def test_a_refused_pod_tries_the_next_rule_and_a_running_one_is_not_shielded():
    queues = queue("a", 8, preemption_policy="disabled") | {"submitacl": "ann"}, queue("default") | {"submitacl": "*"}
    session = session_of([node("n"), tenant("x", "a"), tenant("y", "a", on="n")], policy_with(*queues))
    assert [queue_of(session, session.snapshot.pod(f"default/{name}")).path for name in "xy"] == ["root.default"] * 2


def limit(most, **who):
    return {"maxresources": {"vcore": most}, **who}


@pytest.mark.parametrize(
    ("limits", "running"),
    [
        pytest.param([limit(1, users=["ann"])], {"ann": 1, "bob": 4, "cat": 4}, id="one user"),
        pytest.param(
            [limit(3, users=["ann"]), limit(1, users=["*"])], {"ann": 3, "bob": 1, "cat": 1}, id="each other user"
        ),
        pytest.param([limit(2, groups=["dev"])], {"ann": 2, "cat": 4}, id="a group together"),
        pytest.param(
            [limit(9, groups=["ops"]), limit(5, groups=["*"])],
            {"ann": 4, "bob": 1, "cat": 4},
            id="all other groups together",
        ),
        pytest.param([{"users": ["*"], "maxapplications": 2}], {"ann": 2, "bob": 2, "cat": 2}, id="applications"),
    ],
)
@pytest.mark.parametrize("level", ["leaf", "parent", "partition"])
def test_limits_hold_on_every_level(limits, running, level):
    given = {level: {"limits": limits}}
    parent = queue("p", children=[queue("a") | given.get("leaf", {})]) | given.get("parent", {})
    users = {"ann": "dev", "bob": "dev", "cat": "ops"}
    pods = [of_user(f"{user}{n}", user, group, queue="p.a") for user, group in users.items() for n in range(4)]
    plan = plan_of([node("n", 16), *pods], policy_with(parent, **given.get("partition", {})))
    assert Counter(name[:3] for name in placed(plan)) == running


def test_maxapplications_lets_running_applications_grow_and_is_checked_again():
    policy = policy_with(queue("p", children=[queue("a"), queue("b")]) | {"maxapplications": 2})
    pods = [
        of_user("running", "ann", queue="p.a", application="one", on="n"),
        of_user("more", "ann", queue="p.a", application="one"),
    ]
    pods += [of_user(name, "ann", queue="p.b", application=name) for name in ("second", "third")]
    why = "queue root.p would exceed its limit of running applications (asks 1: 2 of 2 used)"
    assert why_pending(plan_of([node("n"), *pods], policy)) == {"third": why}
    session = session_of([node("n"), *pods], policy)
    assert isinstance(grant(session, (Bind("default/third", "uid-third", "n"),)), Granted)
    assert str(grant(session, (Bind("default/second", "uid-second", "n"),))) == why


@pytest.mark.parametrize(
    ("properties", "running"),
    [
        pytest.param({}, {"high": 1, "old": 5}, id="fifo"),
        pytest.param({"application_sort_policy": "fair"}, {"high": 1, "old": 3, "new": 2}, id="fair"),
        pytest.param({"application_sort_priority": "disabled"}, {"old": 6}, id="without priority"),
    ],
)
def test_sort_policies_are_inherited(properties, running):
    pods = [of_user("high-0", "ann", queue="p.a", application="high", age=1, priority=5)]
    for name, age in (("old", 900), ("new", 500)):
        pods += [of_user(f"{name}-{n}", "ann", queue="p.a", application=name, age=age) for n in range(6)]
    plan = plan_of([node("n", 6), *pods], policy_with(queue("p", children=[queue("a")], **properties)))
    assert Counter(name.partition("-")[0] for name in placed(plan)) == running


@pytest.mark.parametrize(("more", "chosen"), [("", "fuller"), ('[scheduler]\nstrategy = "spread"', "empty")])
def test_binpacking_applies_unless_the_policy_names_a_strategy(more, chosen):
    policy = policy_with(queue("a"), more=more, nodesortpolicy={"type": "binpacking"})
    objects = [node("empty"), node("fuller"), tenant("there", "a", 4, on="fuller"), tenant("x", "a")]
    assert placed(plan_of(objects, policy)) == {"x": chosen}


@pytest.mark.parametrize(
    ("annotations", "running", "why"),
    [
        ({"quota": '{"cpu": "2"}'}, 2, "would exceed its maximum of cpu"),
        ({"max_cpu": "1500m", "max_memory": "1Gi"}, 1, "would exceed its maximum of cpu"),
        ({"quota": '{"cpu": 3}', "max_cpu": "1"}, 3, "would exceed its maximum of cpu"),
        ({"maxApps": "2"}, 2, "would exceed its limit of running applications"),
        ({"quota": "cpu: 2"}, 0, "is invalid: its Namespace's annotation yunikorn.apache.org/namespace.quota: JSON"),
    ],
)
def test_a_namespace_sets_the_quota_of_the_queue_that_is_created_for_it(annotations, running, why):
    policy = policy_with(queue("a"), placementrules=[{"name": "tag", "value": "namespace", "create": True}])
    pods = [of_user(f"{name}/{name}{n}", "ann") for name in ("ml", "web") for n in range(4)]
    plan = plan_of([node("n", 16), namespace("ml", **annotations), *pods], policy)
    assert len(placed(plan)) == running + 4
    assert why_pending(plan)["ml/ml3"].startswith(f"queue root.ml {why}")


def test_a_namespace_can_be_guaranteed_room():
    policy = policy_with(queue("a"), placementrules=[{"name": "tag", "value": "namespace", "create": True}])
    objects = [node("n", 2), namespace("ml", guaranteed='{"cpu": "2"}'), tenant("web/x", cpu=2, on="n"), tenant("ml/y")]
    assert preempted(plan_of(objects, policy)) == {"ml/y": ("n", ["web/x"])}


@pytest.mark.parametrize(
    ("queues", "running"),
    [
        pytest.param([queue("a", 1), queue("b", 1)], {"a": 4, "b": 4}, id="equal guarantees"),
        pytest.param([queue("a"), queue("b")], {"a": 4, "b": 4}, id="no guarantees"),
        pytest.param([queue("a", share_weight=3), queue("b")], {"a": 6, "b": 2}, id="the default weight is 1"),
        pytest.param([queue("a", 2, share_weight=0), queue("b")], {"a": 2, "b": 6}, id="weight 0 leaves the guarantee"),
        pytest.param(
            [queue("p", children=[queue("a"), queue("c")]), queue("b")],
            {"a": 2, "b": 4, "c": 2},
            id="siblings on each level",
        ),
    ],
)
def test_siblings_share_what_is_not_guaranteed(queues, running):
    pods = [queued(f"{name}{n}", name, age=900 - 100 * turn) for turn, name in enumerate("abc") for n in range(8)]
    assert Counter(name[0] for name in placed(plan_of([node("n", 8), *pods], policy_with(*queues)))) == running
