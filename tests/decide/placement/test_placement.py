"""Which node a pod gets, and what it is told when there is none."""

import gc
import json
import random
import weakref
from collections import Counter

import pytest

from berthd.decide.fit import fit_for
from berthd.decide.placement.cycle import Placed, is_still_too_large, schedule
from berthd.decide.placement.pod import place
from berthd.decide.refusal import Refusal
from berthd.state.session import Session
from tests.support.objects import DATA, node, pod
from tests.support.planning import NOW, placed, plan_of, session_of
from tests.support.queues import policy_with, queue

ZONE = "topology.kubernetes.io/zone"


def labelled(name, app, **more):
    return pod(name, meta={"labels": {"app": app}}, **more)


def pod_affinity(side, app, weight=None):
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": app}}}
    if weight is None:
        return {side: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    return {side: {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": weight, "podAffinityTerm": term}]}}


PREFERS_SSD = {
    "nodeAffinity": {
        "preferredDuringSchedulingIgnoredDuringExecution": [
            {"weight": 1, "preference": {"matchExpressions": [{"key": "disk", "operator": "Exists"}]}}
        ]
    }
}
SHUNNED = [{"key": "k", "effect": "PreferNoSchedule"}]
BUSY = [node("a"), node("b", labels={"disk": "ssd"}), labelled("db", "db", cpu=4, on="b")]


@pytest.mark.parametrize(
    ("objects", "policy", "expected"),
    [
        pytest.param([*BUSY, pod("p")], "", "a", id="spread takes the emptiest"),
        pytest.param([*BUSY, pod("p")], "[scheduler]\nstrategy = 'pack'", "b", id="pack takes the fullest"),
        pytest.param([*BUSY, pod("p", None, None)], "", "a", id="a pod that asks for nothing goes by pod count"),
        pytest.param([*BUSY, pod("p", affinity=PREFERS_SSD)], "", "b", id="preferred node affinity"),
        pytest.param(
            [*BUSY, pod("p", affinity=pod_affinity("podAffinity", "db", 1))], "", "b", id="preferred pod affinity"
        ),
        pytest.param([*BUSY, node("a", taints=SHUNNED), pod("p")], "", "b", id="PreferNoSchedule"),
        pytest.param(
            [*BUSY, pod("shy", "1m", on="a", affinity=pod_affinity("podAntiAffinity", "web", 1)), labelled("p", "web")],
            "",
            "b",
            id="a placed pod's preference",
        ),
        pytest.param([*BUSY, pod("p")], "[cluster]\nnode_selector = {disk = 'ssd'}", "b", id="only the pool's nodes"),
    ],
)
def test_the_best_node(objects, policy, expected):
    assert placed(plan_of(objects, policy)) == {"p": expected}


@pytest.mark.parametrize("own_constraint", [False, True])
def test_replicas_spread_over_zones_though_one_has_the_large_nodes(own_constraint):
    nodes = [node(f"{zone}{i}", 256 if zone == "a" else 8, "1Ti", {ZONE: zone}) for zone in "abc" for i in range(6)]
    anyway = {
        "maxSkew": 1,
        "topologyKey": ZONE,
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": {"app": "web"}},
    }
    more = {"topologySpreadConstraints": [anyway]} if own_constraint else {"owner": "web"}
    plan = plan_of([*nodes, *(labelled(f"p{i}", "web", **more) for i in range(6))])
    assert Counter(name[0] for name in placed(plan).values()) == {"a": 2, "b": 2, "c": 2}


def test_priority_goes_first_and_then_age():
    def born(name, second, priority):
        return pod(name, 4, meta={"creationTimestamp": f"2026-01-15T11:59:5{second}Z"}, priority=priority)

    assert list(placed(plan_of([node("n"), born("young", 2, 0), born("old", 1, 0), born("urgent", 3, 9)]))) == [
        "urgent",
        "old",
    ]


def test_a_pod_follows_a_companion_that_is_placed_after_it():
    plan = plan_of([node("n"), pod("a", affinity=pod_affinity("podAffinity", "db")), labelled("z", "db")])
    assert placed(plan) == {"a": "n", "z": "n"}


def test_a_node_without_the_label_does_not_hide_that_others_could_clear():
    even = {"maxSkew": 1, "minDomains": 2, "topologyKey": ZONE, "labelSelector": {"matchLabels": {"app": "web"}}}
    pods = [labelled("old", "web", on="b"), labelled("p", "web", topologySpreadConstraints=[even])]
    session = session_of([node("a"), node("b", labels={ZONE: "z"}), *pods])
    assert place(session, session.snapshot.pod("default/p")).resolvable_by_preemption


PINNED = {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}]}


@pytest.mark.parametrize(
    ("ask", "reason", "words"),
    [
        (pod("p", 9), "Unschedulable", "insufficient cpu (n: asks 9, 8 free: 0 of 8 requested)"),
        (
            pod("p", 9, affinity={"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": PINNED}}),
            "NodeUnavailable",
            "asks 9",
        ),
        (pod("p", resourceClaims=[{"name": "gpu"}]), "WaitingForResourceClaim", "create its ResourceClaim (gpu)"),
        (pod("p", schedulingGates=[{"name": "quota"}]), "SchedulingGated", "quota"),
    ],
)
def test_unschedulable_is_said_only_where_another_node_would_help(ask, reason, words):
    session = session_of([node("n"), ask])
    refusal = place(session, session.snapshot.pod("default/p"))
    assert refusal.condition_reason == reason
    assert words in str(refusal)


@pytest.fixture(scope="module")
def real_cluster():
    cases = (DATA / "fit/cases.jsonl").read_text().splitlines()
    return json.loads((DATA / "fit/cluster.json").read_text())["items"], [json.loads(line)["pod"] for line in cases]


@pytest.mark.parametrize("seed", range(3))
def test_a_session_s_remembered_columns_give_the_verdicts_of_a_plain_check(real_cluster, seed):
    """After each placement, removal or undo: columns with a history, against one node at a time with none."""
    draw, (cluster, asks) = random.Random(seed), real_cluster
    session = session_of([*cluster, *asks])
    waiting = sorted(session.snapshot.unplaced.values(), key=lambda each: each.key)
    draw.shuffle(waiting)
    watched, marks = waiting[:12], [0]
    for each in waiting[12:80]:
        marks.append(session.mark())
        if isinstance(place(session, each), Refusal):
            victims = [pod for state in session.states for pod in state.pods.values()]
            session.remove(draw.choice(victims))
        if draw.random() < 0.1:
            session.undo(draw.choice(marks))
        plain = Session(session.snapshot, session.policy, NOW)
        for row, state in enumerate(session.states):
            plain.put(row, state)
        for ask in draw.sample(watched, 4):
            one_by_one = [row for row in range(len(plain.table)) if fit_for(plain, ask).check(row) is None]
            assert fit_for(session, ask).fitting() == one_by_one


def test_the_order_of_objects_does_not_change_the_plan(real_cluster):
    objects = [*real_cluster[0], *real_cluster[1][:100]]
    assert plan_of(objects) == plan_of(random.Random(1).sample(objects, len(objects)))


def test_a_session_is_freed_without_the_cycle_collector():
    session = session_of([node("n"), pod("p")], policy_with(queue("default")))
    assert isinstance(next(schedule(session, session.snapshot.unplaced.values())), Placed)
    gone = weakref.ref(session)
    gc.disable()
    try:
        del session
        assert gone() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("wanted_cpus", "after", "skipped"),
    [
        pytest.param(6, [node("n", 8), pod("a", 3, on="n")], True, id="the room that came free is too little"),
        pytest.param(5, [node("n", 8), pod("a", 3, on="n")], False, id="it is just enough"),
        pytest.param(9, [node("n", 8)], True, id="larger than every node"),
        pytest.param(9, [node("n", 9), pod("a", 3, on="n")], False, id="a node has grown, so evictions would help"),
    ],
)
def test_a_retry_is_skipped_only_if_it_is_in_vain(wanted_cpus, after, skipped):
    before = session_of([node("n", 8), pod("a", 3, on="n"), pod("b", 4, on="n"), pod("p", wanted_cpus)])
    (waiting,) = schedule(before, before.snapshot.unplaced.values())
    assert is_still_too_large(session_of([*after, pod("p", wanted_cpus)]), waiting) == skipped
