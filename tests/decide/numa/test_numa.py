"""Situations on one or two nodes, from objects to verdicts. Unless said otherwise a node has two zones of 8 CPUs."""

import json

import pytest
from msgspec.structs import replace

from berthd.decide.filters.numa import predicted_cpusets, volcano_scores
from berthd.decide.fit import fit_for
from berthd.decide.numa.description import describe
from berthd.decide.numa.refusals import NotAdmitted, RejectedBefore, Unsettled
from berthd.decide.placeholders import placeholder_for
from berthd.decide.placement.pod import place
from berthd.model.assignments import annotations_of
from berthd.model.pod import Pod
from berthd.model.topology.node_resource import fingerprint_of
from berthd.model.topology.prediction import PREDICTION
from tests.support.numa_world import World, parsed
from tests.support.objects import node, pod
from tests.support.planning import fitting_nodes, placed, plan_of, session_of
from tests.support.topology import GPU, aligned, cpus_of, node_topology, numatopology, pod_of, zone_counts

N1, N2 = (node(name, 512, "1Ti", resources={GPU: "64"}) for name in ("n1", "n2"))
WIDE = cpus_of(2, 24)


def cpu_counts(*available, size=8, **attributes):
    return zone_counts("n1", {"cpu": [(size, size, each) for each in available]}, **attributes)


def cpusets(plan):
    return {each["pod"].removeprefix("default/"): each["cpusets"].get("app") for each in plan["placements"]}


def test_a_refusal_gives_the_container_the_resource_and_each_zone():
    (refusal,) = World(N1, node_topology("n1", "4-7,10-15")).schedule(aligned("p", 7))
    assert refusal.resolvable_by_preemption
    assert str(refusal) == (
        "0/1 nodes are available. 1 node: NUMA zones cannot align cpu: TopologyAffinityError "
        "(n1: container app asks 7 cpu in one zone; free cpu in zone 0: 4, zone 1: 6; policy "
        "single-numa-node, scope container)"
    )
    assert not World(N1, node_topology("n1")).schedule(aligned("p", 9))[0].resolvable_by_preemption


@pytest.mark.parametrize(
    ("free", "sizes", "expected"),
    [
        pytest.param("0-15", [4] * 8, ["0-3", "4-7", "8-11", "12-15"], id="room for four of eight"),
        pytest.param("0-15", [2, 4, 6], ["0-1", "2-5", "8-13"], id="shapes that fit in any order"),
        pytest.param("0-3,8-9", [4, 2], ["0-3"], id="the second would take the first one's only zone"),
        pytest.param("0-1,8-11", [4, 2], ["8-11", "0-1"], id="each has a zone of its own"),
    ],
)
def test_pods_in_flight_are_safe_in_any_order(free, sizes, expected):
    pods = [aligned(f"p{index}", size) for index, size in enumerate(sizes)]
    assert list(cpusets(plan_of([N1, node_topology("n1", free), *pods])).values()) == expected


def test_many_shapes_share_a_roomy_node():
    memory = {"memory": {"allocatable": "64Gi", "free": "64Gi"}}
    report = node_topology("n1", cpus=cpus_of(2, 64), zones=[{"id": zone, "resources": memory} for zone in (0, 1)])
    pods = [aligned(f"p{index}", 1 + index % 7, memory=f"{index + 1}00Mi") for index in range(24)]
    assert len(placed(plan_of([N1, report, *pods]))) == 24


def test_a_pod_that_waited_for_its_turn_goes_once_the_earlier_one_is_admitted():
    world = World(N1, node_topology("n1", "0-3,8-9", podUids=[]))
    _, waiting = world.schedule(aligned("a", 4), aligned("b", 2))
    assert isinstance(waiting.refused[0].example, Unsettled)
    assert (waiting.condition_reason, waiting.resolvable_by_preemption) == ("TopologyUnsettled", False)
    world.start("a")
    assert predicted_cpusets(world.schedule(aligned("b", 2))[0]) == {"app": "8-9"}


def test_a_burst_fills_the_node_whatever_the_order_in_which_its_pods_are_seen():
    world = World(N1, node_topology("n1", cpus=WIDE, podUids=[]))
    session = world.session()
    for each in reversed([place(session, parsed(aligned(f"p{index}", 2))) for index in range(23)]):
        world.put_pod(replace(each, binding=False, phase="Running"))
    world.restart()
    assert [isinstance(each, Pod) for each in world.schedule(aligned("x", 2), aligned("y", 2))] == [True, False]


def test_pods_of_a_burst_are_replaced_before_any_report():
    world = World(N1, node_topology("n1", cpus=WIDE, podUids=[]))
    world.schedule(*(aligned(f"p{index}", 2) for index in range(24)))
    for index in range(24):
        world.start(f"p{index}")
    for index in range(0, 24, 3):
        world.delete(f"p{index}")
    verdicts = world.schedule(*(aligned(f"q{index}", 2) for index in range(9)))
    assert [isinstance(each, Pod) for each in verdicts] == [True] * 8 + [False]


def reports_with(names, cpus):
    """Each format's report of two zones of 24, where these pods hold the first `cpus` and others hold zone 1."""
    free, uids = f"{cpus}-23", [f"uid-{name}" for name in names]
    held = [{"name": "app", "allocations": {"cpu": f"0-{cpus - 1}"}}]
    consumers = [{"consumer": f"default/{name}/uid-{name}", "requests": {"cpu": cpus}} for name in names]
    numa = [
        {"type": "Numa", "name": str(zone), "resources": {"allocatable": {"cpu": "24"}}, "allocations": allocations}
        for zone, allocations in enumerate([consumers, [{"consumer": "x/y/z", "requests": {"cpu": "24"}}]])
    ]
    fingerprint = fingerprint_of(f"default/{name}" for name in names)
    by_name = [{"name": name, "namespace": "default", "containerAllocations": held} for name in names]
    return {
        "uids": node_topology("n1", free, cpus=WIDE, podUids=uids),
        "unlisted": node_topology("n1", free, cpus=WIDE),
        "volcano by name": numatopology("n1", free, cpus=WIDE, podAllocations=by_name),
        "volcano unlisted": numatopology("n1", free, cpus=WIDE),
        "fingerprint": cpu_counts(24 - cpus, 0, size=24, nodeTopologyPodsFingerprint=fingerprint),
        "counts": cpu_counts(24 - cpus, 0, size=24),
        "katalyst": {
            "apiVersion": "node.katalyst.kubewharf.io/v1alpha1",
            "kind": "CustomNodeResource",
            "metadata": {"name": "n1"},
            "status": {
                "topologyPolicy": "SingleNUMANodeContainerLevel",
                "topologyZone": [{"type": "Socket", "name": "0", "children": numa}],
            },
        },
    }


def test_figures_of_unknown_pods_do_not_replace_those_of_known_ones_for_ever():
    world = World(N1, reports_with(["big"], 16)["fingerprint"], aligned("big", 16, on="n1"))
    world.put(reports_with(["long gone"], 20)["fingerprint"])
    assert world.free() == [8, 0]
    world.now += 601
    world.put(reports_with(["unheard of"], 18)["fingerprint"])
    assert world.free() == [6, 0]


def test_figures_that_are_too_small_for_a_new_pod_no_longer_include_it():
    world = World(N1, cpu_counts(8, 8))
    world.schedule(aligned("p", 4))
    world.start("p")
    world.put(cpu_counts(4, 8))
    assert world.free() == [4, 8]
    world.put(cpu_counts(8, 7))
    assert world.free() == [4, 7]


@pytest.mark.parametrize("form", reports_with([], 1))
def test_sixteen_out_and_eight_in_leaves_room_for_sixteen(form):
    world = World(N1, reports_with(["big"], 16)[form], aligned("big", 16, on="n1"))
    assert world.free() == [8, 0]
    world.delete("big")
    world.schedule(aligned("small", 8))
    world.start("small")
    assert not world.fits(aligned("p", 17))
    world.put(reports_with(["small"], 8)[form])
    assert world.free() == [16, 0]
    world.restart()
    assert world.free() == [16, 0]


@pytest.mark.parametrize("form", reports_with([], 1))
def test_a_pod_stays_charged_through_repeated_reports_and_a_restart(form):
    report = reports_with(["big"], 16)[form]
    world = World(N1, report, aligned("big", 16, on="n1"))
    world.schedule(aligned("small", 6))
    for step in (lambda: world.start("small"), lambda: world.put(report), world.restart):
        step()
        assert world.free() == [2, 0]


def test_pods_of_other_schedulers_count_until_a_report_has_them():
    world = World(N1, node_topology("n1", podUids=[]))
    world.put(aligned("other", 6, on="n1", schedulerName="default-scheduler"))
    assert world.free() == [2, 8]
    world.put(node_topology("n1", "0-9", podUids=["uid-other"]))
    assert world.free() == [8, 2]


def test_a_static_pod_is_known_by_its_hash():
    mirror = aligned("etcd", 2, on="n1", meta={"annotations": {"kubernetes.io/config.mirror": "hash"}})
    assert World(N1, node_topology("n1", "2-15", podUids=["hash"]), mirror).free() == [6, 8]


def test_a_report_that_was_overtaken_is_ignored():
    world = World(N1, node_topology("n1", "4-15", observedAt="2026-01-15T11:59:50Z"))
    world.put(node_topology("n1", observedAt="2026-01-15T11:59:40Z"))
    assert world.free() == [4, 8]


def test_writing_batch_figures_into_zones_is_not_a_new_report():
    report = cpu_counts(8, 8)
    world = World(N1, report)
    world.schedule(aligned("p", 6))
    world.start("p")
    figure = {"name": "kubernetes.io/batch-cpu", "capacity": "9", "allocatable": "9", "available": "9"}
    report["zones"][0]["resources"].append(figure)
    report["metadata"]["managedFields"] = [{"manager": "berthd", "time": "2026-01-15T13:00:00Z"}]
    world.put(report)
    assert world.free() == [2, 8]


@pytest.mark.parametrize("text", ["{", '{"version": 2}', '{"version":1,"node":"n1","placedAt":0,"basis":""}'])
def test_a_pod_with_a_useless_prediction_is_charged_all_the_same(text):
    forged = aligned("p", 6, on="n1", meta={"annotations": {PREDICTION: text}})
    assert World(N1, node_topology("n1", podUids=[]), forged).free() == [2, 8]


def test_a_stored_prediction_is_read():
    stored = {"version": 1, "node": "n1", "placedAt": 1.5, "basis": "0", "cpusets": {"app": "10-15"}, "later": True}
    running = aligned("p", 6, on="n1", meta={"annotations": {PREDICTION: json.dumps(stored)}})
    assert World(N1, node_topology("n1", podUids=[]), running).free() == [8, 2]


def test_cpus_that_an_init_container_keeps_are_not_taken_for_free():
    world = World(N1, cpu_counts(8, 0))
    world.schedule(pod_of("p", [{"name": "init", "cpu": 6, "init": True}, {"name": "app", "cpu": 2}]))
    world.start("p")
    world.put(cpu_counts(6, 0, nodeTopologyPodsFingerprint=fingerprint_of(["default/p"])))
    assert not world.fits(aligned("q", 3))


@pytest.mark.parametrize(
    ("free", "sizes", "removed", "wanted", "fits"),
    [
        pytest.param("6-7,12-15", [6, 4], [1], 8, True, id="only one assignment adds up"),
        pytest.param("", [4, 4, 8], [2], 8, True, id="either zone would do"),
        pytest.param("", [4, 4, 4, 4], [0, 1], 8, False, id="two of four may be in different zones"),
        pytest.param("", [4, 4, 4, 4], [0, 1, 2], 8, True, id="three of four empty some zone"),
        pytest.param("", [4], [0], 5, False, id="what nobody known holds is not given back"),
    ],
)
def test_what_removed_pods_give_back_is_inferred(free, sizes, removed, wanted, fits):
    running = [aligned(f"r{index}", size, on="n1") for index, size in enumerate(sizes)]
    session = session_of([N1, node_topology("n1", free), *running, aligned("p", wanted)])
    for index in removed:
        session.remove(session.snapshot.pod(f"default/r{index}"))
    assert fitting_nodes(session, "default/p") == ["n1"] * fits


def test_a_removed_pod_gives_back_its_memory_group_and_devices():
    resources = {"memory": {"allocatable": "8Gi", "free": "2Gi"}, GPU: {"allocatable": 1, "free": 0}}
    held = [{"id": zone, "resources": {"memory": "6Gi", GPU: 1}} for zone in (0, 1)]
    report = node_topology(
        "n1",
        "10-15",
        policy="restricted",
        zones=[{"id": zone, "memoryGroup": [0, 1], "resources": resources} for zone in (0, 1)],
        podAllocations=[{"uid": "uid-r", "cpus": "0-9", "zones": held}],
    )
    running = aligned("r", 10, on="n1", memory="12Gi", resources={GPU: "2"})
    session = session_of([N1, report, running, aligned("p", 2, resources={GPU: "1"})])
    assert fitting_nodes(session, "default/p") == []
    session.remove(session.snapshot.pod("default/r"))
    assert fitting_nodes(session, "default/p") == ["n1"]


@pytest.mark.parametrize(("free", "fits"), [("4-7", False), ("4-11", False), ("4-15", True)])
def test_room_held_for_a_preemptor_is_kept_while_its_victim_leaves(free, fits):
    report = node_topology("n1", free, podAllocations=[{"uid": "uid-victim", "cpus": "0-3"}])
    session = session_of([N1, report, aligned("victim", 4, on="n1"), aligned("p", 2)])
    victim, held = session.snapshot.pod("default/victim"), placeholder_for(parsed(aligned("big", 8)), "hold", "uid-big")
    session.remove(victim)
    held = replace(fit_for(session, held).placed(0), binding=False)
    session.add(replace(victim, evicting=True))
    session.add(held)
    assert fitting_nodes(session, "default/p") == ["n1"] * fits


def test_a_rejected_shape_stays_off_until_the_topology_changes_or_the_backoff_ends():
    world = World(N1, node_topology("n1", podUids=[]))

    def reject(name):
        assert isinstance(world.schedule(aligned(name, 4))[0], Pod)
        world.update(name, phase="Failed", status_reason="TopologyAffinityError", started_at=world.now)

    reject("first")
    assert isinstance(world.schedule(aligned("p", 4))[0].refused[0].example, RejectedBefore)
    assert (world.fits(aligned("p", 2)), world.free()) == (True, [8, 8])
    world.restart()
    world.put(node_topology("n1", podUids=["uid-of-a-plain-pod"]))
    assert not world.fits(aligned("p", 4))
    world.now += 301
    reject("second")
    world.now += 301
    assert not world.fits(aligned("p", 4))
    world.put(node_topology("n1", "2-15", podUids=[]))
    assert world.fits(aligned("p", 4))


def test_a_node_in_a_pool_takes_no_aligned_pod_until_it_reports():
    pool = '[[numa.pools]]\nselector = { "kubernetes.io/hostname" = "n1" }'
    session = session_of([N1, N2, aligned("p", 2), pod("plain")], pool)
    assert (fitting_nodes(session, "default/p"), fitting_nodes(session, "default/plain")) == (["n2"], ["n1", "n2"])


def test_a_report_that_contradicts_itself_harms_no_other_node_and_no_plain_pod():
    session = session_of([N1, N2, node_topology("n1", "0-99"), node_topology("n2"), aligned("p", 2), pod("plain")])
    assert (fitting_nodes(session, "default/p"), fitting_nodes(session, "default/plain")) == (["n2"], ["n1", "n2"])
    assert "16-99" in str(fit_for(session, session.snapshot.pod("default/p")).check(0))


def test_reports_complete_each_other_and_pools_fill_in_the_rest():
    counts = zone_counts("n1", {"cpu": [(8, 8, 0)] * 2, GPU: [(1, 1, 0), (1, 1, 1)]}, topologyManagerScope="pod")
    objects = [N1, numatopology("n1", "0-15"), counts, aligned("p", 2, resources={GPU: "1"})]
    pool = '[[numa.pools]]\nscope = "container"\nreserved_cpus = "8-9"'
    assert cpusets(plan_of(objects, pool)) == {"p": "10-11"}
    session = session_of(objects, pool)
    assert describe(session.states[0], session.policy.numa).scope == "pod"
    assert cpusets(plan_of([*objects, node_topology("n1", "12-15")], pool)) == {"p": "12-13"}


def test_the_reserved_set_follows_from_a_count():
    report = numatopology("n1", "0-15", resReserved={"cpu": "1500m"})
    assert cpusets(plan_of([N1, report, aligned("p", 2)])) == {"p": "2-3"}


@pytest.mark.parametrize(
    ("asked", "guaranteed", "nodes"),
    [
        ("single-numa-node", True, ["n1"]),
        ("restricted", True, []),
        ("none", True, ["n1", "n2"]),
        ("restricted", False, ["n1", "n2"]),
        ("single-numa", True, []),
    ],
)
def test_volcanos_policy_annotation(asked, guaranteed, nodes):
    asking = pod("p", 2, guaranteed=guaranteed, meta={"annotations": {"volcano.sh/numa-topology-policy": asked}})
    assert fitting_nodes(session_of([N1, N2, node_topology("n1"), asking]), "default/p") == nodes


def test_volcanos_score():
    assert [volcano_scores(zones, 4) for zones in (1, 2, 4)] == [75, 50, 0]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param("5-10", "8-15", id="fewest zones, even at the cost of a larger hole"),
        pytest.param("0-7", "0-3", id="the smallest hole that holds it"),
    ],
)
def test_scores_outweigh_an_emptier_node(first, second):
    reports = [node_topology(name, free, policy="best-effort") for name, free in (("n1", first), ("n2", second))]
    objects = [node("n1", 16), node("n2", 16), *reports, pod("busy", 11, on="n2"), aligned("p", 4)]
    assert placed(plan_of(objects)) == {"p": "n2"}


def test_a_description_names_owners_and_unmodelled_options():
    allocations = [{"uid": "uid-r", "cpus": "2-3"}]
    report = node_topology("n1", "6-15", reservedCpus="0-1", podAllocations=allocations, options=["align-by-socket"])
    world = World(N1, report, aligned("r", 2, on="n1"))
    (bound,) = world.schedule(aligned("p", 1))
    described = describe(world.session().states[0], world.policy.numa)
    assert [(each.owner, each.cpus, each.reported) for each in described.zones[0].cpu_owners] == [
        ("reserved", "0-1", True),
        ("default/r", "2-3", True),
        ("default/p", "6", False),
        ("unknown", "4-5", True),
        ("free", "7", True),
    ]
    assert described.unmodelled_options == ("align-by-socket",)
    assert json.loads(annotations_of(bound.assignments)[PREDICTION])["uncertain"]


@pytest.mark.parametrize("policy", ["none", "best-effort", "restricted", "single-numa-node"])
def test_sixty_four_zones_get_an_answer(policy):
    zones = [
        {
            "id": zone,
            "resources": {
                "memory": {"allocatable": "4Gi", "free": f"{4 - zone % 2 * 3}Gi"},
                GPU: {"allocatable": 1, "free": zone % 2},
            },
        }
        for zone in range(64)
    ]
    options = ["prefer-closest-numa-nodes", "distribute-cpus-across-numa"]
    report = node_topology("n1", cpus=cpus_of(64, 4), policy=policy, zones=zones, options=options)
    huge = aligned("huge", 81, memory="81Gi", resources={GPU: "21"})
    session = session_of([N1, report, aligned("small", 2), huge])
    assert fitting_nodes(session, "default/small") == ["n1"]
    assert isinstance(fit_for(session, session.snapshot.pod("default/huge")).check(0), NotAdmitted)
