"""The allocator's check of plans that were made on older snapshots."""

import json

import pytest

from berthd.decide.granting import Granted, grant
from berthd.decide.steps import Bind, Cause, Evict, Release, Reserve
from tests.support.objects import node, pod
from tests.support.planning import NOW, placed, plan_of, session_of

APART = {
    "podAntiAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {"topologyKey": "kubernetes.io/hostname", "labelSelector": {}}
        ]
    }
}
BUDGET = {
    "apiVersion": "policy/v1",
    "kind": "PodDisruptionBudget",
    "metadata": {"name": "one"},
    "spec": {"selector": {}},
    "status": {"disruptionsAllowed": 1},
}
OBJECTS = [
    node("n", cpu=8),
    node("empty", cpu=8),
    BUDGET,
    *(pod(name, 2, on="n", owner="web") for name in ("x", "y")),
    *(pod(name, 3) for name in ("a", "b")),
    pod("big", 6),
    pod("loner", affinity=APART),
]


def bind(name, to="n"):
    return Bind(f"default/{name}", f"default/{name}", to)


def evict(name):
    return Evict(f"default/{name}", f"default/{name}", Cause.PRIORITY, "")


def reserve(name, on="n", **more):
    return Reserve(f"default/{name}", f"default/{name}", on, NOW + 60, **more)


@pytest.mark.parametrize(
    ("groups", "verdicts"),
    [
        pytest.param([[bind("a")], [bind("b")]], ["", "insufficient cpu"], id="room is promised once"),
        pytest.param(
            [[bind("a"), bind("b")], [bind("b")]], ["insufficient cpu", ""], id="a refused group holds nothing"
        ),
        pytest.param([[bind("a")], [bind("a", "empty")]], ["", "no longer pending"], id="a pod is bound once"),
        pytest.param([[bind("a", "gone")]], ["node gone is gone"], id="a deleted node"),
        pytest.param(
            [[bind("loner", "empty")], [bind("a", "empty")]], ["", "anti-affinity"], id="affinity counts grants"
        ),
        pytest.param([[evict("x")], [evict("y")], [evict("x")]], ["", "PodDisruptionBudget", ""], id="evictions count"),
        pytest.param(
            [[reserve("big")], [evict("x"), reserve("big")]], ["insufficient", ""], id="held room counts on victims"
        ),
        pytest.param(
            [[evict("x"), reserve("big")], [bind("big")]], ["", "insufficient"], id="but a bind waits for them"
        ),
        pytest.param(
            [[reserve("a")], [bind("b")], [Release("default/a")], [bind("b")]],
            ["", "insufficient", "", ""],
            id="held room is refused to others until released",
        ),
        pytest.param(
            [[reserve("a")], [bind("a", "empty")], [bind("b")]], ["", "", ""], id="binding elsewhere frees it"
        ),
        pytest.param(
            [[reserve("x", "empty", for_owner=True)], [bind("big", "empty")], [bind("a", "empty")]],
            ["", "", "insufficient"],
            id="a move's room",
        ),
    ],
)
def test_granting(groups, verdicts):
    session = session_of(OBJECTS)
    for group, expected in zip(groups, verdicts, strict=True):
        verdict = grant(session, tuple(group))
        assert isinstance(verdict, Granted) == (not expected), verdict
        assert expected in str(verdict)


def test_a_nomination_holds_its_room_after_a_restart():
    nominated = pod("nominated", 6) | {"status": {"nominatedNodeName": "n"}}
    assert placed(plan_of([node("n"), nominated, pod("earlier", 6)])) == {"nominated": "n"}


@pytest.mark.parametrize(("checked", "is_granted"), [(True, False), (False, True)])
def test_room_can_be_reserved_for_a_key_with_no_pod_behind_it(checked, is_granted):
    session, template = session_of(OBJECTS), json.dumps(pod("template", 6)).encode()
    verdict = grant(session, (reserve("template", manifest=template, beneficiary="anyone", checked=checked),))
    assert isinstance(verdict, Granted) == is_granted
    held = [placeholder.reserved_for for placeholder in session.state("n").pods.values() if placeholder.reserved_for]
    assert held == (["anyone"] if is_granted else [])
