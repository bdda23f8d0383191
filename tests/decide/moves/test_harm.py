"""Moves that would take a workload down, and moves that must not be missed. The outcomes are model-labelled."""

import pytest

from berthd.decide.moves.batches import next_batch
from berthd.decide.moves.planning import plan
from berthd.decide.moves.values import PlanInputs
from berthd.explain.plan import finish
from berthd.model.formats.times import format_time
from tests.support.moves import budget, moved, movement, policy, replica, replica_set, why_stays
from tests.support.objects import node, pod
from tests.support.planning import NOW, placed, plan_of, session_of
from tests.support.usage import node_metric

DEFAULTS = '[[rescheduling.policies]]\nname = "pack"\nstrategy = "bin-packing"\n'
NODES = [node("a"), node("b", 16, "64Gi"), pod("anchor", 9, "36Gi", on="b")]
HOT = policy(strategy="hot-nodes")


def unready(made, seconds=7200, restarts=0):
    condition = {"type": "Ready", "status": "False", "lastTransitionTime": format_time(NOW - seconds)}
    statuses = [{"name": "app", "restartCount": restarts}]
    return made | {"status": {"phase": "Running", "conditions": [condition], "containerStatuses": statuses}}


@pytest.mark.parametrize(
    ("objects", "more", "expected"),
    [
        pytest.param([replica("p", "a"), replica_set("p", 1)], "", {}, id="the only replica"),
        pytest.param([replica("p", "a")], "", {}, id="the only replica, with its controller not in the file"),
        pytest.param([replica("p", "a"), replica_set("p", 1)], "min_replicas = 1", {"p": "b"}, id="an accepted outage"),
        pytest.param(
            [replica("p", "a"), unready(replica("q", "b", app="p")), replica_set("p", 2)],
            "",
            {},
            id="the other is down",
        ),
        pytest.param(
            [replica("p", "a"), replica("q", "b", app="p"), replica_set("p", 2)],
            "",
            {"p": "b"},
            id="the other is ready",
        ),
        pytest.param(
            [unready(replica("p", "a")), replica("q", "b", app="p"), replica_set("p", 2)],
            "",
            {"p": "b"},
            id="the one that is down may move",
        ),
    ],
)
def test_a_workload_keeps_its_last_ready_pod(objects, more, expected):
    assert moved(plan_of([*NODES, *objects], DEFAULTS + more)) == expected


def test_a_batch_leaves_one_ready_pod_whatever_at_once_allows():
    replicas = [replica(f"p{number}", "a", app="p") for number in range(3)]
    text = f"[rescheduling]\nat_once = {{ per_workload = 9 }}\n{DEFAULTS}"
    session = session_of([*NODES, *replicas, replica_set("p", 3)], text)
    (packing,) = session.policy.rescheduling.policies
    made, _ = finish(plan(session, packing, PlanInputs()))
    assert len(finish(next_batch(session, packing, PlanInputs(), made.goals, set())).moves) == 2
    forecast = plan_of([*NODES, *replicas, replica_set("p", 3)], text)["rescheduling"][0]["moves"]
    assert [move["batch"] for move in forecast] == [1, 1, 2]


@pytest.mark.parametrize(
    ("seconds", "restarts", "moves"),
    [
        pytest.param(20, 0, False, id="just started"),
        pytest.param(900, 1, False, id="restarted once, and slow"),
        pytest.param(20, 40, True, id="crashing over and over"),
        pytest.param(7200, 0, True, id="not ready for hours"),
    ],
)
def test_a_starting_pod_stays(seconds, restarts, moves):
    made = plan_of([*NODES, unready(replica("p", "a"), seconds, restarts)], policy())
    assert bool(moved(made)) == moves
    assert moves or why_stays(made, "a", "p") == "protection: it is still starting"


@pytest.mark.parametrize(("unhealthy", "count"), [("AlwaysAllow", 3), ("IfHealthyBudget", 0)])
def test_a_budget_may_let_crashing_pods_go(unhealthy, count):
    crashing = [unready(replica(f"p{number}", "a", app="p"), restarts=40) for number in range(3)]
    objects = [*NODES, *crashing, budget("p", 0, unhealthyPodEvictionPolicy=unhealthy)]
    assert len(moved(plan_of(objects, policy()))) == count


def test_a_limit_applies_though_checkers_does_not_list_it():
    limited = policy('checkers = []\nthrottles = [{ label = "app", moves = 1 }]')
    made = plan_of([*NODES, replica("p", "a"), movement("earlier", "p")], limited)
    assert why_stays(made, "a", "p").startswith("throttle: ")


def needs(app, key="kubernetes.io/hostname"):
    term = {"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}}
    return {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def hot_cluster(*pods, zones=("z1", "z2")):
    """Node `a` is hot. Moving `cache` would end that with the least harm, and moving `other` would too."""
    use = {"cache": (2, "1Gi"), "other": (3, "1Gi")}
    nodes = [node(name, labels={"zone": zone}) for name, zone in zip("ab", zones, strict=True)]
    reports = [node_metric("a", use, total=("7.5", "4Gi"), at=NOW), node_metric("b", total=(0, "1Gi"), at=NOW)]
    return [*nodes, *reports, replica("other", "a"), *pods]


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        pytest.param(hot_cluster(replica("cache", "a")), "cache", id="nobody needs it"),
        pytest.param(
            hot_cluster(replica("cache", "a"), replica("app", "a", affinity=needs("cache"))), "other", id="it is needed"
        ),
        pytest.param(
            hot_cluster(
                replica("cache", "a"), replica("c2", "a", app="cache"), pod("x", on="a", affinity=needs("cache"))
            ),
            "cache",
            id="another like it stays",
        ),
        pytest.param(
            hot_cluster(replica("cache", "a"), replica("app", "a", affinity=needs("cache", "zone")), zones=("z", "z")),
            "cache",
            id="it stays in the zone",
        ),
    ],
)
def test_a_move_keeps_the_affinity_of_pods_that_stay(objects, expected):
    assert moved(plan_of(objects, HOT)) == {expected: "b"}


def disk(mode="ReadWriteOnce", attach_required=True):
    source = {"driver": "disk.example.com", "volumeHandle": "data"}
    spec = {"capacity": {"storage": "1Gi"}, "accessModes": [mode], "csi": source}
    bound = {"name": "data", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    return [
        {"kind": "CSIDriver", "metadata": {"name": "disk.example.com"}, "spec": {"attachRequired": attach_required}},
        {"kind": "PersistentVolume", "metadata": {"name": "pv"}, "spec": spec},
        {"kind": "PersistentVolumeClaim", "metadata": bound, "spec": {"accessModes": [mode], "volumeName": "pv"}},
    ]


MOUNTS = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}


@pytest.mark.parametrize(
    ("storage", "mover", "newcomer_on"),
    [
        pytest.param(disk(), "other", "a", id="attached to one node"),
        pytest.param(disk("ReadWriteMany"), "cache", "b", id="shared"),
        pytest.param(disk(attach_required=False), "cache", "b", id="never attached"),
    ],
)
def test_the_users_of_a_disk_stay_on_one_node(storage, mover, newcomer_on):
    objects = [*hot_cluster(replica("cache", "a", **MOUNTS), pod("writer", on="a", **MOUNTS)), *storage]
    assert moved(plan_of(objects, HOT)) == {mover: "b"}
    assert placed(plan_of([*objects, pod("backup", **MOUNTS)])) == {"backup": newcomer_on}
