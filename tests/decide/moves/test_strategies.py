import pytest
from msgspec.structs import replace

from berthd.explain.moves import plan_moves
from berthd.explain.plan import finish
from berthd.model.batch.usage import NodeUsage
from berthd.state.recent_use import with_report
from scripts.benchmarks.rescheduling import TRACE, Trace, in_use
from tests.support.moves import another, budget, moved, movement, policy, replica, why_stays
from tests.support.objects import node, pod
from tests.support.planning import NOW, placed, plan_of, session_of
from tests.support.topology import GPU, aligned, node_topology
from tests.support.usage import node_metric

HOT = policy(strategy="hot-nodes", name="cool")
DEFRAG = policy(strategy="numa-defrag", name="defrag")


def unready(made):
    made["status"]["conditions"] = [{"type": "Ready", "status": "False"}]
    return made


def test_the_emptiest_nodes_are_emptied_whole_into_the_fullest():
    pods = [replica("p", "a"), replica("q", "b"), replica("r", "b"), replica("s", "c", 5), replica("t", "d", 7)]
    plan = plan_of([*map(node, "abcde"), *pods], policy("threshold = 0.5"))
    assert plan["moves"] == [
        {"pod": "default/p", "from": "a", "to": "d"},
        {"pod": "default/q", "from": "b", "to": "c"},
        {"pod": "default/r", "from": "b", "to": "c"},
    ]
    assert plan["rescheduling"][0]["summary"] == "3 moves in 1 batch to empty 2 nodes"
    assert why_stays(plan, "c") == "it is 62% full, above the threshold of 50%"


def test_ten_pods_and_one_free_slot_make_one_move():
    nodes = [node(f"n{i}", 1, "4Gi") for i in range(10)] + [node("big")]
    pods = [replica(f"p{i}", f"n{i}") for i in range(10)] + [pod("fixed", 7, "28Gi", on="big")]
    assert list(moved(plan_of(nodes + pods, policy("threshold = 1\ncheckers = []"))).values()) == ["big"]


def test_no_move_that_frees_nothing():
    plan = plan_of([*map(node, "abc"), replica("p", "a"), replica("q", "a"), replica("r", "b", 7)], policy())
    assert plan["moves"] == []
    why = "fit: no other node can take it, such as b: insufficient cpu (asks 1, 0 free: 8 of 8 requested)"
    assert why_stays(plan, "a", "q") == why


def test_a_node_at_exactly_the_threshold_is_emptied():
    objects = [node("a", 10, "40Gi"), node("b", 10, "40Gi"), replica("p", "a", 1, "20Gi"), replica("q", "b", 9, "1Gi")]
    assert moved(plan_of(objects, policy("threshold = 0.3"))) == {"p": "b"}


def test_pods_that_belong_to_their_node_or_are_leaving_do_not_keep_it():
    daemon, leaving = replica("daemon", "a"), pod("leaving", on="a", meta={"deletionTimestamp": "2026-01-15T12:00:00Z"})
    daemon["metadata"]["ownerReferences"][0]["kind"] = "DaemonSet"
    mirror = pod("mirror", "10m", on="a", meta={"annotations": {"kubernetes.io/config.mirror": "x"}})
    objects = [node("a"), node("b"), daemon, leaving, mirror]
    assert moved(plan_of([*objects, replica("p", "a"), replica("anchor", "b", 5)], policy())) == {"p": "b"}
    assert moved(plan_of([*objects, replica("p", "b")], policy())) == {}


@pytest.mark.parametrize(
    "target",
    [
        node("b", unschedulable=True, labels={"pool": "x"}),
        unready(node("b", labels={"pool": "x"})),
        node("b", labels={"pool": "other"}),
    ],
)
@pytest.mark.parametrize(
    "text", [policy('node_selector = { pool = "x" }'), '[cluster]\nnode_selector = { pool = "x" }\n' + policy()]
)
def test_these_nodes_take_nothing_even_from_a_pod_that_tolerates_all(target, text):
    pods = [replica("p", "a", tolerations=[{"operator": "Exists"}]), replica("anchor", "b", 5)]
    assert moved(plan_of([node("a", labels={"pool": "x"}), node("b", labels={"pool": "x"}), *pods], text)) == {"p": "b"}
    assert moved(plan_of([node("a", labels={"pool": "x"}), target, *pods], text)) == {}


def opted_out(key):
    made = node("a")
    made["metadata"]["annotations"] = {key: "true"}
    return made


def test_these_nodes_are_not_emptied():
    yarn = {"apiVersion": "node.godel.kubewharf.io/v1alpha1", "kind": "NMNode", "metadata": {"name": "a"}}
    for objects, why in (
        ([opted_out("cluster-autoscaler.kubernetes.io/scale-down-disabled")], "annotation"),
        ([opted_out("karpenter.sh/do-not-disrupt")], "annotation"),
        ([opted_out("berthd.io/do-not-move")], "annotation"),
        ([unready(node("a"))], "not ready"),
        ([node("a"), yarn], "manager"),
    ):
        assert why in why_stays(plan_of([*objects, node("b"), replica("p", "a"), replica("q", "b", 5)], policy()), "a")


def test_gpus_are_packed_by_weight_and_nodes_without_them_are_skipped():
    nodes = [node(name, resources={GPU: "8"}) for name in "ab"] + [node("plain")]
    pods = [replica("p", "a", 6, resources={GPU: "1"}), replica("q", "b", resources={GPU: "6"}), replica("r", "plain")]
    plan = plan_of(nodes + pods, policy(f'resources = {{ "{GPU}" = 9, cpu = 1 }}'))
    assert moved(plan) == {"p": "b"}
    assert why_stays(plan, "plain") == f"it has no {GPU}"


def test_what_a_pod_itself_asks_for_outranks_fullness():
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "db"}}}
    soft = {
        "podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "podAffinityTerm": term}]}
    }
    objects = [*map(node, "abc"), replica("db", "b", 7), replica("other", "c", 5)]
    assert moved(plan_of([*objects, replica("p", "a")], policy())) == {"p": "b"}
    assert moved(plan_of([*objects, replica("p", "a", affinity=soft)], policy())) == {"p": "c"}


def test_a_pod_follows_its_companion():
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "db"}}}
    follower = replica(
        "p", "a", 2, affinity={"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    )
    plan = plan_of([node("a"), node("b"), follower, replica("db", "a"), replica("anchor", "b", 5)], policy())
    assert list(moved(plan)) == ["db", "p"]


@pytest.mark.parametrize(("ago", "chosen"), [(60, "busy"), (1801, "emptied")])
def test_an_emptied_node_scores_last_for_a_time(ago, chosen):
    past = movement("m", "x", ago=ago, source="emptied", emptiesSource=True)
    objects = [node("emptied"), node("busy"), replica("anchor", "busy", 5), past, pod("small"), pod("z-large", 6)]
    assert placed(plan_of(objects)) == {"small": chosen, "z-large": "emptied"}


@pytest.mark.skipif(not TRACE.exists(), reason="the openb trace is absent")
def test_the_openb_trace_is_packed_to_within_a_tenth_of_the_lower_bound():
    trace = Trace(every=3)
    start = trace.spread_and_halved(seed=7)
    end, _, _ = trace.packed(start, policy("threshold = 0.8"))
    assert trace.lower_bound(start) <= in_use(end) <= 1.1 * trace.lower_bound(start) < in_use(start) / 2


def hot_cluster(cool_cpu=1, at=NOW):
    uses = {"big": 4, "mid": 1.5, "small": 1}
    report = node_metric("hot", {name: (cpu, "1Gi") for name, cpu in uses.items()}, at=at)
    pods = [replica(name, "hot") for name in uses]
    return [
        node("hot"),
        node("cool"),
        node("silent"),
        *pods,
        report,
        node_metric("cool", system=(cool_cpu, "1Gi"), at=NOW),
    ]


def test_a_hot_node_sheds_the_least_pod_that_is_enough():
    plan = plan_of(hot_cluster(), HOT)
    assert moved(plan) == {"mid": "cool"}
    assert plan["rescheduling"][0]["gains"] == [
        {"node": "hot", "what": "lowers the cpu use of hot from 94% to 75%, going by one report"}
    ]


def test_no_move_makes_another_node_hot_or_rests_on_an_old_report():
    plan = plan_of(hot_cluster(cool_cpu=5.5), HOT)
    assert moved(plan) == {}
    assert why_stays(plan, "hot", "mid").endswith("such as cool: its cpu use would be 88%, and the limit is 75%")
    assert why_stays(plan_of(hot_cluster(at=NOW - 3600), HOT), "hot") == "it has no recent usage report"


def test_a_report_that_still_lists_a_pod_that_left_moves_no_other():
    objects = [each for each in hot_cluster() if each["metadata"]["name"] != "mid"]
    why = "its cpu use is 75% without the pods that have left, not above the threshold of 80%"
    assert why_stays(plan_of(objects, HOT), "hot") == why


@pytest.mark.parametrize(
    ("cpus_by_minutes_ago", "moves"),
    [
        pytest.param({4: 9, 3: 9, 2: 9, 1: 9, 0: 9}, 1, id="five high reports"),
        pytest.param({3: 9, 2: 9, 1: 9, 0: 9}, 0, id="four"),
        pytest.param({5: 9, 4: 9, 3: 5, 2: 9, 1: 9, 0: 9}, 0, id="a low one between"),
        pytest.param({9: 9, 8: 9, 2: 9, 1: 9, 0: 9}, 0, id="a gap between"),
    ],
)
def test_the_daemon_wants_several_high_reports_in_a_row(cpus_by_minutes_ago, moves):
    session, recent_use = session_of(hot_cluster(), HOT), b""
    for minutes, cpus in cpus_by_minutes_ago.items():
        recent_use = with_report(recent_use, NodeUsage("hot", NOW - 60 * minutes, total=(cpus * 10**9, 0)))
    session.put(session.table.rows["hot"], replace(session.state("hot"), recent_use=recent_use))
    assert len(finish(plan_moves(session, [])).moves) == moves


def test_packing_does_not_heat_a_node_that_another_policy_would_cool():
    reports = [node_metric("a", {"p": (2, "1Gi")}, at=NOW), node_metric("b", {"q": (4, "1Gi")}, at=NOW)]
    objects = [node("a"), node("b"), replica("p", "a"), replica("q", "b", 5), *reports]
    assert moved(plan_of(objects, policy())) == {"p": "b"}
    assert moved(plan_of(objects, policy() + another(strategy="hot-nodes", name="cool"))) == {}


def fragmented(name, cpus, free, movable=True):
    """A node of two zones of 8 CPUs, with aligned pods of these sizes."""
    pods = [aligned(f"{name}{i}", cpu, on=name, owner=movable and f"{name}{i}") for i, cpu in enumerate(cpus)]
    return [node(name, 16), node_topology(name, free, podUids=[each["metadata"]["uid"] for each in pods]), *pods]


def test_defragmenting_takes_the_fewest_moves():
    needs_two = fragmented("a", [2, 2, 2, 2], "4-7,12-15")
    needs_one = fragmented("b", [3, 5], "3-7,13-15")
    spare = fragmented("c", [2, 2], "2-7,10-15", movable=False)
    plan = plan_of([*needs_two, *needs_one, *spare, aligned("wide", 8)], DEFRAG)
    assert [each["pod"] for each in plan["pending"]] == ["default/wide"]
    assert list(moved(plan)) == ["b0"]
    assert plan["rescheduling"][0]["gains"] == [{"node": "b", "what": "opens a NUMA zone of b for default/wide"}]


def test_defragmenting_moves_nothing_in_vain():
    source, spare = fragmented("b", [3, 5], "3-7,13-15"), fragmented("c", [2, 2], "2-7,10-15", movable=False)
    made_room = movement("m", "x", makesRoomFor={"namespace": "default", "name": "wide", "uid": "uid-wide"})
    assert moved(plan_of([*source, *spare], DEFRAG)) == {}
    assert moved(plan_of([*source, aligned("wide", 8)], DEFRAG)) == {}
    assert moved(plan_of([*source, *spare, aligned("wide", 8, nodeSelector={"no": "where"})], DEFRAG)) == {}
    assert moved(plan_of([*source, *spare, aligned("wide", 8), made_room], DEFRAG)) == {}


def test_defragmenting_turns_to_another_pod_when_a_budget_is_spent():
    source, spare = fragmented("b", [3, 5], "3-7,13-15"), fragmented("c", [2, 2], "2-7,10-15", movable=False)
    source[2]["metadata"]["labels"] = {"app": "kept"}
    assert moved(plan_of([*source, *spare, aligned("wide", 8), budget("kept", 0)], DEFRAG)) == {"b1": "c"}
