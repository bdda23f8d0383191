"""The search for a gang's nodes, against generated gangs and an exact solver."""

import random
from collections import Counter

import pytest

from berthd.decide.fit import fit_for
from berthd.decide.gangs.demand import demands_for
from berthd.decide.gangs.members import gang_of
from berthd.decide.placement import gang_search
from berthd.decide.placement.space import Space
from berthd.explain.plan import finish
from tests.support.gangs import GPU, members, planted, pod_affinity, small
from tests.support.objects import node
from tests.support.planning import placed, plan_of, session_of
from tests.support.queues import member, pod_group, policy_with, queue, tenant, why_pending

HOST = "kubernetes.io/hostname"


@pytest.mark.parametrize("preemption", [False, True])
@pytest.mark.parametrize(("nodes", "racks", "selectors"), [(3, 1, False), (12, 1, True), (5, 4, True), (30, 2, True)])
def test_a_gang_built_around_a_solution_is_placed(nodes, racks, selectors, preemption):
    for seed in range(4):
        puzzle = planted(seed, nodes, racks, selectors, preemption)
        assert puzzle.is_solved_by(plan_of(puzzle.objects())), seed


def test_small_gangs_get_the_verdict_of_an_exact_solver():
    verdicts = Counter()
    for seed in range(120):
        puzzle = small(seed)
        plan = plan_of(puzzle.objects())
        assert puzzle.is_solved_by(plan) == puzzle.has_solution(), seed
        assert not any("gave up" in why for why in why_pending(plan).values()), seed
        verdicts["preempts" if plan["preemptions"] else bool(plan["placements"])] += 1
    assert min(verdicts[kind] for kind in ("preempts", True, False)) >= 5, verdicts


def fits_in_some_order(session, pods):
    """Try every member next, on every node."""
    for pod in pods:
        for row in fit_for(session, pod).fitting():
            with session.trial():
                session.add(pod.placed_on(session.table.names[row]))
                if fits_in_some_order(session, [other for other in pods if other is not pod]):
                    return True
    return not pods


def with_some_rule(rng):
    key, role = rng.choice(("rack", HOST)), rng.choice("xy")
    spread = {"maxSkew": 1, "topologyKey": key, "labelSelector": {"matchLabels": {"role": role}}}
    rules = [{"affinity": pod_affinity(side, key, role=role)} for side in ("podAffinity", "podAntiAffinity")]
    rule = rng.choice([*rules, {"topologySpreadConstraints": [spread]}, {}])
    return {"cpu": rng.randint(1, 3), "labels": {"role": rng.choice("xy")}, **rule}


def test_members_with_rules_about_each_other_are_placed_whenever_some_order_would_place_them():
    verdicts = Counter()
    for seed in range(200):
        rng = random.Random(seed)
        kinds, count = [with_some_rule(rng) for _ in range(rng.randint(1, 3))], rng.randint(2, 4)
        objects = [node(f"n{n}", rng.randint(2, 6), labels={"rack": rng.choice("ab")}) for n in range(3)]
        objects += [pod_group("g", count), *(member(f"g{n}", "g", **rng.choice(kinds)) for n in range(count))]
        objects.append(tenant("other", on="n0", labels={"role": rng.choice("xyz")}))
        session = session_of(objects)
        is_possible = fits_in_some_order(session, list(session.snapshot.unplaced.values()))
        assert bool(placed(plan_of(objects))) == is_possible, seed
        verdicts[is_possible] += 1
    assert min(verdicts[True], verdicts[False]) > 30


def test_mixed_sizes_fill_two_nodes_exactly():
    pods = [member(f"g{n}", "g", resources={GPU: gpus}) for n, gpus in enumerate((4, 3, 3, 2, 2, 2))]
    nodes = placed(plan_of([*(node(name, resources={GPU: 8}) for name in "ab"), pod_group("g", 6), *pods]))
    assert len(nodes) == 6 and nodes["g1"] == nodes["g2"] != nodes["g0"]


def test_the_member_with_a_selector_gets_the_only_node_that_matches():
    pods = [*members("g", 2, 8), member("leader", "g", 8, nodeSelector={HOST: "a"})]
    assert placed(plan_of([*map(node, "abc"), pod_group("g", 3), *pods]))["leader"] == "a"


def test_workers_that_must_join_their_leader_decide_where_it_goes():
    nodes = [
        node("a1", 8, labels={"zone": "a"}),
        node("b1", 5, labels={"zone": "b"}),
        node("b2", 5, labels={"zone": "b"}),
    ]
    workers = members("g", 2, 4, affinity=pod_affinity("podAffinity", "zone", role="leader"))
    plan = plan_of([*nodes, pod_group("g", 3), *workers, member("leader", "g", 1, labels={"role": "leader"})])
    assert sorted(host[0] for host in placed(plan).values()) == ["b", "b", "b"]


@pytest.mark.parametrize(("count", "is_placed"), [(2, True), (3, False)])
def test_members_that_shun_each_other_need_a_zone_each(count, is_placed):
    nodes = [node(f"{zone}{n}", labels={"zone": zone}) for zone in "ab" for n in range(20)]
    pods = members("g", count, labels={"job": "g"}, affinity=pod_affinity("podAntiAffinity", "zone", job="g"))
    plan = plan_of([*nodes, pod_group("g", count), *pods])
    assert len({host[0] for host in placed(plan).values()}) == (count if is_placed else 0)
    assert not any("gave up" in why for why in why_pending(plan).values())


def test_a_large_gang_of_equal_members_is_counted_and_not_searched():
    session = session_of([*(node(f"n{n}") for n in range(100)), pod_group("g", 300), *members("g", 300, 2)])
    gang = gang_of(session, session.snapshot.pod("default/g0"))
    (demand,) = demands_for(session, gang, gang.pending(session))
    nodes = Counter(pod.node for pod in finish(gang_search.GangSearch(Space(session), gang.group, demand).run()))
    assert (len(nodes), session.version) == (75, 300), "each member is tried once, and nodes are filled"


@pytest.mark.parametrize(
    ("objects", "words", "never"),
    [
        pytest.param(
            [tenant("x", cpu=6, on="a"), *members("g", 3, 4)], "2 of the 3 members it needs fit", False, id="not now"
        ),
        pytest.param(members("g", 3, 5), "2 of the 3 members it needs fit", True, id="larger than the cluster"),
        pytest.param(
            [*members("g", 2, 5), member("m", "g", 4)], "cannot be placed whole", True, id="enough only in total"
        ),
    ],
)
def test_the_refusal_tells_never_from_not_now(objects, words, never):
    why = why_pending(plan_of([node("a"), node("b"), pod_group("g", 3), *objects]))["g0"]
    assert words in why and ("It can never run on these nodes" in why) == never


def test_a_gang_above_its_queues_maximum_can_never_run():
    plan = plan_of([node("n"), pod_group("g", 2, queue="a"), *members("g", 2, 3)], policy_with(queue("a", None, 4)))
    assert why_pending(plan)["g0"].startswith(
        "gang default/g can never run: queue root.a would exceed its maximum of cpu "
        "(the gang needs 6, and the maximum is 4)"
    )


def test_a_search_that_runs_out_of_steps_says_so(monkeypatch):
    monkeypatch.setattr(gang_search, "SearchSteps", lambda steps, make=gang_search.SearchSteps: make(min(steps, 400)))
    puzzle = planted(0, 30, selectors=True)
    why = why_pending(plan_of(puzzle.objects()))["g0"]
    assert why.startswith("the search for gang default/g gave up after ") and "never" not in why
