"""Which domain a gang takes, however its topology is declared."""

import pytest

from tests.support.gangs import PREFERRED, REQUIRED, annotated, members, pod_affinity
from tests.support.moves import moved, policy, replica
from tests.support.objects import node
from tests.support.planning import placed, plan_of
from tests.support.queues import member, pod_group, preempted, tenant, why_pending

RACKS = {"a": ("x", 4), "b": ("x", 2), "c": ("y", 3), "d": ("y", 1)}
"""Each rack's block, and its number of nodes. A node holds one member."""
NODES = [
    node(f"{rack}{n}", 1, labels={"rack": rack, "block": block})
    for rack, (block, count) in RACKS.items()
    for n in range(count)
]


def hypernode(name, tier, *selectors, kind="Node"):
    spec = {"tier": tier, "tierName": ("", "leaf", "spine")[tier]}
    spec["members"] = [{"type": kind, "selector": selector} for selector in selectors]
    return {"apiVersion": "topology.volcano.sh/v1alpha1", "kind": "HyperNode", "metadata": {"name": name}, "spec": spec}


HYPERNODES = [
    hypernode("a", 1, {"regexMatch": {"pattern": "^a[0-9]+$"}}),
    hypernode("b", 1, {"exactMatch": {"name": "b0"}}, {"exactMatch": {"name": "b1"}}),
    *(hypernode(rack, 1, {"labelMatch": {"matchLabels": {"rack": rack}}}) for rack in "cd"),
    hypernode("x", 2, {"exactMatch": {"name": "a"}}, {"exactMatch": {"name": "b"}}, kind="HyperNode"),
    hypernode("y", 2, {"regexMatch": {"pattern": "^[cd]$"}}, kind="HyperNode"),
]
KUEUE_TOPOLOGY = {
    "apiVersion": "kueue.x-k8s.io/v1beta2",
    "kind": "Topology",
    "metadata": {"name": "default"},
    "spec": {"levels": [{"nodeLabel": "block"}, {"nodeLabel": "rack"}]},
}


def racks_of(plan):
    return "".join(sorted(host[0] for host in placed(plan).values()))


def volcano(count, **topology):
    return [*HYPERNODES, pod_group("g", count, networkTopology=topology), *members("g", count)]


def kueue(count, annotation, label="rack", minimum=None):
    return [pod_group("g", minimum or count), *annotated(members("g", count), {annotation: label})]


def native(count):
    spec = {"schedulingPolicy": {"gang": {"minCount": count}}, "schedulingConstraints": {"topology": [{"key": "rack"}]}}
    group = {"apiVersion": "scheduling.k8s.io/v1beta1", "kind": "PodGroup", "metadata": {"name": "g"}, "spec": spec}
    return [group, *(tenant(f"g{n}", schedulingGroup={"podGroupName": "g"}) for n in range(count))]


def by_affinity(count):
    affinity = pod_affinity("podAffinity", "rack", job="g")
    return [pod_group("g", count), *members("g", count, labels={"job": "g"}, affinity=affinity)]


ONE_RACK = {
    "Volcano's tier": lambda count: volcano(count, highestTierAllowed=1),
    "Volcano's tier name": lambda count: volcano(count, highestTierName="leaf"),
    "Kueue's annotation": lambda count: kueue(count, REQUIRED),
    "Kueue's annotation alone": lambda count: annotated(
        [tenant(f"g{n}", labels={"kueue.x-k8s.io/pod-group-name": "g"}) for n in range(count)],
        {REQUIRED: "rack", "kueue.x-k8s.io/pod-group-total-count": str(count)},
    ),
    "Kubernetes' PodGroup": native,
    "pod affinity": by_affinity,
}


@pytest.mark.parametrize("declare", ONE_RACK.values(), ids=ONE_RACK)
@pytest.mark.parametrize(("count", "racks"), [(2, "bb"), (3, "ccc"), (4, "aaaa"), (5, "")])
def test_a_gang_takes_the_tightest_rack_that_holds_it(declare, count, racks):
    assert racks_of(plan_of([*NODES, *declare(count)])) == racks


@pytest.mark.parametrize(
    ("objects", "racks"),
    [
        pytest.param(volcano(3, highestTierAllowed=2), "ccc", id="the lowest tier first"),
        pytest.param(volcano(5, highestTierAllowed=2), "aaaab", id="then the next"),
        pytest.param(volcano(7, highestTierAllowed=2), "", id="hard stops at its tier"),
        pytest.param(volcano(7, mode="soft", highestTierAllowed=1), "aaaabbc", id="soft reaches the cluster"),
        pytest.param(kueue(3, PREFERRED), "ccc", id="preferred"),
        pytest.param(kueue(7, PREFERRED), "aaaaccc", id="preferred splits over few racks"),
        pytest.param([KUEUE_TOPOLOGY, *kueue(6, PREFERRED)], "aaaabb", id="preferred climbs a Topology"),
        pytest.param([KUEUE_TOPOLOGY, *kueue(3, REQUIRED, "block")], "ccc", id="few racks inside a block"),
        pytest.param(kueue(3, REQUIRED, minimum=2), "ccc", id="an elastic gang leaves room for all its members"),
        pytest.param(kueue(9, REQUIRED, minimum=2), "aaaa", id="or for as many as possible"),
    ],
)
def test_levels_are_tried_from_the_narrowest(objects, racks):
    assert racks_of(plan_of([*NODES, *objects])) == racks


def test_the_refusal_names_the_nearest_domain_and_what_it_lacks():
    why = why_pending(plan_of([*NODES, tenant("x", on="a0"), tenant("y", on="a1"), *kueue(4, REQUIRED)]))["g0"]
    assert "3 of the 4 members it needs fit in rack=c, the nearest of 4 domains, which lacks 1 of cpu" in why


def test_a_hard_tier_without_hypernodes_places_nobody():
    plan = plan_of([*NODES, pod_group("g", 2, networkTopology={"highestTierAllowed": 1}), *members("g", 2)])
    assert "keeps to one HyperNode of tier 1, and there is none" in why_pending(plan)["g0"]


@pytest.mark.parametrize("minimum", [1, 2])
def test_a_replacement_keeps_to_the_rack_even_if_it_must_preempt(minimum):
    pods = annotated([member("g0", "g", on="b0", priority=5), member("g1", "g", priority=5)], {REQUIRED: "rack"})
    objects = [*NODES, pod_group("g", minimum), *pods]
    assert placed(plan_of(objects)) == {"g1": "b1"}
    assert preempted(plan_of([*objects, tenant("low", on="b1")])) == {"g1": ("b1", ["low"])}


def test_a_gang_preempts_in_the_rack_with_the_lowest_victims():
    running = [tenant(f"on-{n['metadata']['name']}", on=n["metadata"]["name"], priority=2) for n in NODES]
    for pod in running[6:8]:
        pod["spec"]["priority"] = 1
    pods = annotated(members("g", 2, priority=5), {REQUIRED: "rack"})
    assert sorted(preempted(plan_of([*NODES, *running, pod_group("g", 2), *pods])).values()) == [
        ("c0", ["on-c0"]),
        ("c1", ["on-c1"]),
    ]


def partitioned(count, size, min_subgroups, **spec):
    policy = {"name": "part", "matchLabelKeys": ["part"], "subGroupSize": size, "minSubGroups": min_subgroups}
    policy["networkTopology"] = {"highestTierAllowed": 1}
    pods = [member(f"g{n}", "g", labels={"part": str(n // size)}) for n in range(count)]
    return [*HYPERNODES, pod_group("g", size * min_subgroups, subGroupPolicy=[policy], **spec), *pods]


@pytest.mark.parametrize(
    ("objects", "count"),
    [
        pytest.param(partitioned(6, 2, 3, networkTopology={"highestTierAllowed": 2}), 6, id="inside the job's domain"),
        pytest.param(partitioned(6, 3, 2, networkTopology={"highestTierAllowed": 2}), 0, id="no block holds both"),
        pytest.param(partitioned(6, 3, 2), 6, id="anywhere"),
        pytest.param(partitioned(10, 2, 5), 0, id="room in total, but not for each subgroup"),
        pytest.param(partitioned(10, 2, 2), 8, id="further subgroups go whole or not at all"),
        pytest.param(partitioned(5, 2, 1), 4, id="a subgroup that lacks pods waits"),
    ],
)
def test_each_subgroup_keeps_to_one_domain(objects, count):
    nodes, size = (
        placed(plan_of([*NODES, *objects])),
        objects[len(HYPERNODES)]["spec"]["subGroupPolicy"][0]["subGroupSize"],
    )
    assert len(nodes) == count
    assert len({(int(name[1:]) // size, host[0]) for name, host in nodes.items()}) == count // size


def test_only_the_pod_set_that_asks_keeps_to_a_rack():
    workers = annotated(members("g", 4), {REQUIRED: "rack"})
    nodes = placed(plan_of([*NODES, pod_group("g", 5), member("launcher", "g"), *workers]))
    assert (
        sorted(name for name, host in nodes.items() if host[0] == "a") == ["g0", "g1", "g2", "g3"] and len(nodes) == 5
    )


@pytest.mark.parametrize(("annotations", "target"), [({}, "far"), ({REQUIRED: "rack"}, "near")])
def test_a_move_keeps_to_the_rack(annotations, target):
    nodes = [node(name, labels={"rack": rack}) for name, rack in (("a", "1"), ("near", "1"), ("far", "2"))]
    moving = annotated([replica("p", "a")], {"scheduling.k8s.io/group-name": "g", **annotations})
    objects = [*nodes, pod_group("g", 1), *moving, replica("x", "near", 5), replica("y", "far", 6)]
    assert moved(plan_of(objects, policy())) == {"p": target}
