"""Each case is a nearly empty node `a`, whose pods would go to `b` but for one checker."""

import pytest

from berthd.decide.moves.history import MOST_KEPT, expired
from berthd.model.formats.errors import BadInput
from berthd.model.formats.times import parse_time
from berthd.model.policy.load import parse_policy
from tests.support.moves import another, budget, moved, movement, policy, replica, replica_set, why_stays
from tests.support.objects import node, pod
from tests.support.planning import plan_of, session_of
from tests.support.queues import policy_with, queue

CLUSTER = [node("a"), node("b"), replica("anchor", "b", 5)]
STUCK = {"nodeSelector": {"no": "where"}}


def owned_by(kind):
    made = replica("p", "a")
    made["metadata"]["ownerReferences"][0]["kind"] = kind
    return made


def annotated(key, value):
    return replica("p", "a", annotations={key: value})


@pytest.mark.parametrize(
    ("candidate", "why", "allowing"),
    [
        (pod("p", on="a"), "no controller", None),
        (owned_by("Job"), "belongs to a Job", 'owner_kinds = ["Job", "ReplicaSet"]'),
        (owned_by("Workflow"), "belongs to a Workflow", 'owner_kinds = ["Workflow", "ReplicaSet"]'),
        (replica("p", "a", priority=2_000_000_000), "system-critical", 'allow = ["system-critical"]'),
        (replica("p", "a", priorityClassName="system-node-critical"), "system-critical", 'allow = ["system-critical"]'),
        (replica("p", "a", volumes=[{"name": "v", "emptyDir": {}}]), "local storage", 'allow = ["local-storage"]'),
        (replica("p", "a", volumes=[{"name": "v", "hostPath": {"path": "/"}}]), "local storage", None),
        (replica("p", "a", volumes=[{"name": "v", "ephemeral": {}}]), "local storage", None),
        (replica("p", "a", resourceClaims=[{"name": "gpu", "resourceClaimName": "c"}]), "ResourceClaim", None),
        (replica("p", "a", schedulerName="default-scheduler"), "extender_schedulers", 'allow = ["unsteered"]'),
        (annotated("scheduling.k8s.io/group-name", "g"), "gang", 'allow = ["gangs"]'),
        (annotated("godel.bytedance.com/pod-launcher", "node-manager"), "node manager", None),
        (annotated("berthd.io/do-not-move", "true"), "berthd.io/do-not-move", None),
        (annotated("godel.bytedance.com/exclude-from-rescheduling", "true"), "exclude-from-rescheduling", None),
        (annotated("descheduler.alpha.kubernetes.io/prefer-no-eviction", ""), "prefer-no-eviction", None),
        (annotated("descheduler.alpha.kubernetes.io/prefer-no-eviction", "false"), "prefer-no-eviction", None),
        (annotated("karpenter.sh/do-not-disrupt", "true"), "do-not-disrupt", None),
        (annotated("karpenter.sh/do-not-evict", "true"), "do-not-evict", None),
        (annotated("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"), "safe-to-evict", None),
        (annotated("scheduling.koordinator.sh/eviction-cost", "2147483647"), "eviction-cost", None),
    ],
)
def test_a_spared_pod_keeps_its_whole_node(candidate, why, allowing):
    objects = [*CLUSTER, candidate, replica("neighbour", "a")]
    plan = plan_of(objects, policy("checkers = []"))
    assert moved(plan) == {}
    assert why_stays(plan, "a", "p").startswith("protection: ")
    assert why in why_stays(plan, "a", "p")
    if allowing:
        assert moved(plan_of(objects, policy(allowing))) == {"p": "b", "neighbour": "b"}


@pytest.mark.parametrize(
    "candidate",
    [
        owned_by("StatefulSet"),
        annotated("cluster-autoscaler.kubernetes.io/safe-to-evict", "true"),
        annotated("karpenter.sh/do-not-disrupt", "false"),
        annotated("godel.bytedance.com/exclude-from-rescheduling", "false"),
    ],
)
def test_these_pods_move(candidate):
    assert moved(plan_of([*CLUSTER, candidate], policy())) == {"p": "b"}


def test_a_scheduler_that_asks_berthd_can_be_steered():
    objects = [*CLUSTER, replica("p", "a", schedulerName="volcano")]
    assert moved(plan_of(objects, policy(section='extender_schedulers = ["volcano"]'))) == {"p": "b"}


def test_a_small_workload_or_one_with_a_pending_pod_stays():
    plan = plan_of([*CLUSTER, replica("p", "a"), replica_set("p", 1)], policy("min_replicas = 2"))
    assert why_stays(plan, "a", "p") == "protection: its ReplicaSet wants 1 replicas, and min_replicas is 2"
    plan = plan_of([*CLUSTER, replica("p", "a"), replica("q", None, app="p", **STUCK)], policy())
    assert why_stays(plan, "a", "p") == "protection: its ReplicaSet has a pending pod"


@pytest.mark.parametrize(
    ("queues", "why"),
    [
        ([queue("team", maximum=2)], None),
        ([queue("team", maximum=1)], "queue root.team would exceed its maximum of cpu"),
        ([queue("other")], "no placement rule gives it a leaf queue"),
    ],
)
def test_a_pod_stays_if_its_queue_would_not_admit_the_replacement(queues, why):
    objects = [*CLUSTER, *(replica(name, "a", labels={"queue": "root.team"}) for name in "pq")]
    plan = plan_of(objects, policy_with(*queues, more=policy()))
    assert moved(plan) == ({} if why else {"p": "b", "q": "b"})
    if why:
        assert why in why_stays(plan, "a", "p")


def test_a_spent_budget_or_two_budgets_stop_a_move():
    plan = plan_of([*CLUSTER, replica("p", "a"), budget("p", 0)], policy("checkers = []"))
    assert plan["rescheduling"][0]["moves"] == []
    assert why_stays(plan, "a", "p").startswith("budgets: PodDisruptionBudget default/p allows no more disruptions")
    plan = plan_of([*CLUSTER, replica("p", "a"), budget("p", 5), budget("p", 5, name="too")], policy())
    assert "several PodDisruptionBudgets" in why_stays(plan, "a", "p")


@pytest.mark.parametrize("phase", ["Running", "Pending"])
@pytest.mark.parametrize(("allowed", "moves"), [(0, {}), (1, {"p": "b"})])
def test_a_pod_that_is_not_ready_needs_a_disruption_too(phase, allowed, moves):
    lenient = budget("p", allowed)
    lenient["status"] |= {"currentHealthy": 1, "desiredHealthy": 1}  # so the Eviction API would let it go
    assert moved(plan_of([*CLUSTER, replica("p", "a") | {"status": {"phase": phase}}, lenient], policy())) == moves


def test_what_a_budget_does_not_allow_now_waits_for_it():
    web = [replica(f"w{i}", on, 0.5, app="web") for i, on in enumerate("acc")]
    plan = plan_of([*CLUSTER, node("c"), *web, budget("web", 1)], policy(section="at_once = { per_workload = 5 }"))
    assert moved(plan) == {"w0": "b"}
    whole = [(each["pod"], each["batch"], each["waitsFor"]) for each in plan["rescheduling"][0]["moves"]]
    assert whole == [("default/w0", 1, ""), ("default/w1", 2, "default/web"), ("default/w2", 3, "default/web")]


def test_policies_share_the_budgets():
    pools = [node(name, labels={"pool": name[0]}) for name in ("x1", "x2", "y1", "y2")]
    pods = [
        replica(on, on, cpu, app=app)
        for on, cpu, app in (("x1", 1, "web"), ("x2", 5, "x"), ("y1", 1, "web"), ("y2", 5, "y"))
    ]
    text = policy('node_selector = { pool = "x" }') + another('node_selector = { pool = "y" }', name="other")
    assert moved(plan_of([*pools, *pods, budget("web", 2)], text)) == {"x1": "x2", "y1": "y2"}
    assert moved(plan_of([*pools, *pods, budget("web", 1)], text)) == {"x1": "x2"}


@pytest.mark.parametrize(
    ("throttles", "past", "why"),
    [
        ('{ label = "app", moves = 2 }', [], None),
        ('{ label = "app", moves = 1 }', [], "throttle: moves of app=web in 1h: 1 of 1 allowed"),
        ('{ label = "app", moves = 2 }', [movement("m", "web")], "throttle: moves of app=web in 1h: 2 of 2 allowed"),
        ('{ label = "app", moves = 2 }', [movement("m", "web", ago=3601), movement("n", "db")], None),
        ('{ label = "app", moves = 2 }', [movement("m", "web", "Cancelled")], None),
        ('{ label = "absent", moves = 0 }', [], None),
        ('{ label = "app", moves = 0 }, { label = "app", moves = 2, can_be_preempted = true }', [], None),
        ('{ label = "app", moves = 0, can_be_preempted = false }', [], None),
        ('{ label = "app", plans = 1 }', [], None),
        ('{ label = "app", plans = 2 }', [movement(name, "web", plan="one") for name in "mno"], None),
        (
            '{ label = "app", plans = 1, window = "5m" }',
            [movement("m", "web")],
            "group-throttle: earlier plans with moves of app=web in 5m: 1 of 1 allowed",
        ),
    ],
)
def test_throttles(throttles, past, why):
    preemptible = {"godel.bytedance.com/can-be-preempted": "true"}
    objects = [*CLUSTER, *past, *(replica(name, "a", app="web", annotations=preemptible) for name in "pq")]
    plan = plan_of(objects, policy(f"throttles = [{throttles}]"))
    assert len(plan["moves"]) == (0 if why else 2)
    if why:
        assert list(plan["rescheduling"][0]["stays"][0]["pods"].values()) == [why]


@pytest.mark.parametrize(
    ("limits", "moves"),
    [
        ("max_pending_pods = 2", 1),
        ("max_pending_pods = 1", 0),
        ("max_pending_pods = 1\nmax_pending_pods_in = { red = 2 }", 1),
        ("max_pending_pods_in = { red = 1 }", 0),
        ("max_pending_pods_in = { blue = 0 }", 1),
    ],
)
def test_pending_pods_are_counted_by_sub_cluster(limits, moves):
    nodes = [node(name, labels={"team": "red"}) for name in "ab"]
    pending = [pod(f"{team}{i}", 99, nodeSelector={"team": team}) for team in ("red", "blue") for i in range(2)]
    objects = [*nodes, *pending, replica("anchor", "b", 5), replica("p", "a", nodeSelector={"team": "red"})]
    assert len(plan_of(objects, policy(limits, section='sub_cluster_label = "team"'))["moves"]) == moves


def test_the_bin_packing_checker_wants_a_target_no_emptier_than_the_source():
    objects = [node("a"), node("b"), pod("fixed", "100m", "1Mi", on="b"), replica("p", "a", 2), replica("q", "a", 1)]
    why = "bin-packing: no other node can take it, such as b: it is 1% full, and the pod's own node would still be 12%"
    assert why_stays(plan_of(objects, policy()), "a", "p") == why
    assert moved(plan_of(objects, policy("checkers = []"))) == {"p": "b", "q": "b"}


@pytest.mark.parametrize(
    ("affinity", "target"),
    [
        ({}, "far"),
        ({"required": [{"topologyKey": "rack"}]}, "near"),
        ({"preferred": [{"topologyKey": "rack"}]}, "near"),
        (
            {"nodeSelector": {"nodeSelectorTerms": [{"matchExpressions": [{"key": "fast", "operator": "Exists"}]}]}},
            "near",
        ),
    ],
)
def test_a_gang_member_stays_in_its_topology(affinity, target):
    group = {
        "apiVersion": "scheduling.godel.kubewharf.io/v1alpha1",
        "kind": "PodGroup",
        "metadata": {"name": "g"},
        "spec": {"minMember": 2, "affinity": {"podGroupAffinity": affinity}},
    }
    nodes = [node("a", labels={"rack": "1"}), node("near", labels={"rack": "1", "fast": ""}), node("far")]
    pods = [replica("x", "near", 5), replica("y", "far", 6), annotated("godel.bytedance.com/pod-group-name", "g")]
    assert moved(plan_of([group, *nodes, *pods], policy('allow = ["gangs"]'))) == {"p": target}


@pytest.mark.parametrize(
    ("past", "until"),
    [
        ([("Misplaced", 60)], "12:14:00"),
        ([("Misplaced", 901)], None),
        ([("Failed", 9000), ("Misplaced", 901)], "12:14:59"),
        ([("Failed", 9000), ("Failed", 5000), ("Misplaced", 60)], "12:59:00"),
        ([("Failed", 9000), ("Succeeded", 5000), ("Misplaced", 901)], None),
        ([("Cancelled", 1)], None),
    ],
)
def test_a_workload_whose_move_failed_is_left_alone_for_a_growing_time(past, until):
    movements = [movement(f"m{ago}", "p", phase, ago) for phase, ago in past]
    plan = plan_of([*CLUSTER, replica("p", "a"), *movements], policy())
    assert len(plan["moves"]) == (until is None)
    if until:
        assert why_stays(plan, "a", "p").endswith(f"left alone until 2026-01-15T{until}Z")


@pytest.mark.parametrize("limit", ["total", "per_node", "per_namespace", "per_workload"])
def test_a_limit_never_leaves_a_node_half_emptied(limit):
    objects = [*CLUSTER, replica("p", "a", app="web"), replica("q", "a", app="web")]
    assert moved(plan_of(objects, policy(f"limits = {{ {limit} = 1 }}"))) == {}
    assert len(plan_of(objects, policy(f"limits = {{ {limit} = 2 }}"))["moves"]) == 2


def test_movements_are_kept_while_anything_needs_them():
    past = [
        movement("old", "x", ago=7200),
        movement("throttled", "x", ago=3000),
        movement("failed", "x", "Failed", ago=7200),
        movement("open", "x", "Evicted", ago=99999),
        movement("other-pool", "x", ago=7200, source="theirs"),
    ]
    text = '[cluster]\nnode_selector = { pool = "ours" }\n'
    text += policy('throttles = [{ label = "app", moves = 1 }]', section='keep_for = "1s"')
    assert [each.name for each in expired(session_of([node("theirs"), *past], text))] == ["old"]
    many = [movement(f"m{i}", "x", ago=i) for i in range(MOST_KEPT)]
    assert [each.name for each in expired(session_of([*many, past[2]]))] == [f"m{MOST_KEPT - 1}"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            policy(strategy="tetris"),
            r"policies\[0\].strategy: unknown value 'tetris' \(valid: bin-packing, hot-nodes, numa",
        ),
        (policy('checkers = ["pdb"]'), r"checkers\[0\]: unknown value 'pdb' \(valid: bin-packing, budgets, group"),
        (policy("resources = { cpus = 1 }"), r"unknown resource 'cpus' \(valid: cpu, memory.*did you mean cpu"),
        (policy('resources = { "nvidia.com/gpu" = 1 }', "hot-nodes"), r"\(valid: cpu, memory\)"),
        (policy("resources = { cpu = 0 }"), "weight of cpu"),
        (policy("resources = { cpu = nan }"), "weight of cpu"),
        (policy("resources = {}"), "resources is empty"),
        (policy("threshold = 50"), r"threshold: .*\(valid: 0 to 1\)"),
        (policy("threshold = -0.1"), r"threshold: .*\(valid: 0 to 1\)"),
        (policy("threshold = nan"), r"threshold: .*\(valid: 0 to 1\)"),
        (policy("threshold = 0.5", "numa-defrag"), "valid for: bin-packing, hot-nodes"),
        (policy('every = "0s"'), "every is out of range"),
        (policy('at = ["24:00"]'), "not a time of day"),
        (policy('signal = "SIGKILL"'), r"\(valid: SIGUSR1, SIGUSR2\)"),
        (policy('owner_kinds = ["DaemonSet"]'), "cannot move"),
        (policy('throttles = [{ label = "app" }]'), "needs `moves` or `plans`"),
        (policy(name="a/b"), "letters and digits"),
        (policy() + another(), "two policies are named 'pack'"),
    ],
)
def test_a_bad_policy_is_refused_with_the_valid_choices(text, message):
    with pytest.raises(BadInput, match=message):
        parse_policy(text)


@pytest.mark.parametrize(
    ("triggers", "due"),
    [
        ('every = "10m"', "2026-01-15T12:10:00Z"),
        ('at = ["12:00"]', "2026-01-16T12:00:00Z"),
        ('at = ["2:30", "23:59"]\nevery = "24h"', "2026-01-15T23:59:00Z"),
    ],
)
def test_when_a_policy_is_next_due(triggers, due):
    (rule,) = parse_policy(policy(triggers)).rescheduling.policies
    assert rule.next_run(parse_time("2026-01-15T12:00:00Z")) == parse_time(due)
