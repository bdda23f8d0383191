"""Shares, against progressive filling in exact fractions, and in a simulated cluster."""

import random
from math import floor

import pytest

from berthd.decide.queues.shares import shares_of
from tests.support.objects import node
from tests.support.planning import session_of
from tests.support.queues import policy_with, queue, tenant
from tests.support.shares import Simulation, fair_shares, koordinator_quota, queued, volcano_policy, volcano_queue

KOORDINATOR = '[queues]\nobjects = "koordinator"'
SOURCES = ("volcano", "koordinator", "file")


def random_siblings(rng, source, guaranteed, most, prefix="q", depth=1):
    """A valid tree: the floors of siblings fit `guaranteed`, and no maximum exceeds `most`."""
    siblings = []
    for number in range(rng.randint(2, 5 if depth == 1 else 3)):
        name, own = f"{prefix}{number}", rng.choice([0, 0, rng.randint(0, guaranteed // 2)])
        guaranteed -= own
        made = {"name": name, "weight": rng.choice([1, 1, 2, 3, 10]), "floor": own, "demand": 0}
        made |= {"base": 0, "keeps": True} if source == "volcano" else {"base": own}
        made["maximum"] = rng.choice([most, most, rng.randint(min(own + 1, most), most)])
        if source == "koordinator" and rng.random() < 0.2:
            made["keeps"] = True
        if source != "volcano" and depth < 3 and rng.random() < 0.3:
            made["children"] = random_siblings(rng, source, own, made["maximum"], f"{name}x", depth + 1)
        else:
            made["demand"] = rng.choice([0, rng.randint(1, 6), rng.randint(6, 30), 30])
        siblings.append(made)
    return siblings


def flattened(siblings, parent=""):
    for made in siblings:
        yield made, parent
        yield from flattened(made.get("children", ()), made["name"])


def objects_and_policy(source, siblings):
    def in_file(made):
        children = map(in_file, made.get("children", ()))
        return queue(made["name"], made["floor"], made["maximum"], children, share_weight=made["weight"])

    if source == "file":
        return [], policy_with(*map(in_file, siblings))
    if source == "volcano":
        objects = [
            volcano_queue(q["name"], q["weight"], guarantee=q["floor"], capability=q["maximum"]) for q in siblings
        ]
        return objects, volcano_policy()
    objects = []
    for made, parent in flattened(siblings):
        labels = {"parent": parent, "allow_lent_resource": "false" if made.get("keeps") else "true"}
        objects.append(koordinator_quota(made["name"], made["floor"], made["maximum"], made["weight"], **labels))
    return objects, KOORDINATOR


def random_case(source, seed):
    rng = random.Random(f"{source}{seed}")
    sizes = [rng.randint(3, 12) for _ in range(rng.randint(1, 4))]
    siblings = random_siblings(rng, source, sum(sizes), 100)
    objects, policy = objects_and_policy(source, siblings)
    demands = {made["name"]: made["demand"] for made, _ in flattened(siblings) if "children" not in made}
    nodes = [node(f"n{number}", cpus) for number, cpus in enumerate(sizes)]
    return rng, [*nodes, *objects], policy, demands, fair_shares(sum(sizes), siblings)


@pytest.mark.parametrize("source", SOURCES)
def test_random_trees_get_their_weighted_max_min_shares(source):
    for seed in range(60):
        _, objects, policy, demands, expected = random_case(source, seed)
        session = session_of([*objects, *(queued(name, name, cpus) for name, cpus in demands.items() if cpus)], policy)
        shares = {
            path.rpartition(".")[2]: shares_of(session).of(found) for path, found in session.queues.queues.items()
        }
        assert {name: shares[name]["cpu"] for name in expected} == {n: floor(s * 1000) for n, s in expected.items()}, (
            seed
        )


@pytest.mark.parametrize("by_reclaiming", [False, True], ids=["on an empty cluster", "by reclaiming"])
@pytest.mark.parametrize("source", SOURCES)
def test_each_queue_settles_within_one_pod_of_its_share(source, by_reclaiming, seeds=range(8)):
    evictions = 0
    for seed in seeds:
        rng, objects, policy, demands, expected = random_case(source, seed)
        simulation = Simulation(objects, policy)
        for name in rng.sample(sorted(demands), len(demands)):
            simulation.submit(name, demands[name])
            if by_reclaiming:
                simulation.settle()
        running = simulation.settle()
        missed = {name: running.get(name, 0) - min(expected[name], demand) for name, demand in demands.items()}
        # Nobody is evicted while there is free room, so a queue may keep more where another's guarantee stands idle.
        is_kept_idle = by_reclaiming and sum(expected[name] for name in expected if "x" not in name) > sum(
            min(expected[name], demand) for name, demand in demands.items()
        )
        assert all(pods >= -1 and (pods <= 1 or is_kept_idle) for pods in missed.values()), (seed, missed)
        assert not simulation.step(seconds=86400) and not simulation.step(), seed
        evictions += simulation.evictions
    assert bool(evictions) == by_reclaiming


def shares_in(objects, policy, demands, total=100):
    pods = [queued(name, name, cpus) for name, cpus in demands.items()]
    session = session_of([node("n", total), *objects, *pods], policy)
    return [shares_of(session).of(session.queues.queues[f"root.{name}"])["cpu"] / 1000 for name in demands]


def koordinator_example(lends):
    second = koordinator_quota("b", 40, 100, 1, allow_lent_resource=lends)
    return [koordinator_quota("a", 20, 100, 1), second, koordinator_quota("c", 20, 100, 4)]


@pytest.mark.parametrize(
    ("objects", "total", "demands", "shares"),
    [
        pytest.param(
            [volcano_queue("a"), volcano_queue("b"), volcano_queue("c", 2)],
            100,
            (100, 10, 100),
            [30, 10, 60],
            id="what one queue leaves goes to the others by weight",
        ),
        pytest.param(
            [volcano_queue("a", guarantee=50), volcano_queue("b"), volcano_queue("c")],
            90,
            (90, 90, 90),
            [50, 20, 20],
            id="a guarantee does not take the sum above the cluster",
        ),
        pytest.param(koordinator_example("true"), 100, (100, 10, 100), [30, 10, 60], id="an idle min is lent"),
        pytest.param(koordinator_example("false"), 100, (100, 10, 100), [24, 40, 36], id="a quota that does not lend"),
        pytest.param(
            [koordinator_quota("a", 150, 200), koordinator_quota("b", 50, 200)],
            100,
            (100, 100),
            [75, 25],
            id="mins above the cluster shrink in proportion",
        ),
        pytest.param(
            [koordinator_quota("a", 0, 300), koordinator_quota("b", 0, 100)],
            100,
            (100, 100),
            [75, 25],
            id="the weight defaults to max",
        ),
    ],
)
def test_worked_examples(objects, total, demands, shares):
    policy = volcano_policy() if objects[0]["kind"] == "Queue" else KOORDINATOR
    assert shares_in(objects, policy, dict(zip("abc", demands, strict=False)), total) == shares


@pytest.mark.parametrize(
    ("more", "shares"),
    [
        pytest.param([tenant("other", cpu=40, on="n", schedulerName="other")], [30, 30], id="another scheduler's pod"),
        pytest.param([node("cordoned", 100, unschedulable=True)], [50, 50], id="a cordoned node"),
        pytest.param([queued("gated", "c", 50, schedulingGates=[{"name": "x"}])], [50, 50], id="a gated pod"),
        pytest.param([volcano_queue("c", state="Closed"), queued("late", "c", 50)], [50, 50], id="a closed queue"),
    ],
)
def test_only_what_queues_can_use_is_divided(more, shares):
    queues = [volcano_queue(name) for name in "abc"]
    assert shares_in([*queues, *more], volcano_policy(), {"a": 100, "b": 100}) == shares


def test_each_resource_is_divided_separately():
    cluster = [
        node("gpus", 8, resources={"nvidia.com/gpu": "8"}),
        node("cpus", 64),
        volcano_queue("a"),
        volcano_queue("b", 3),
    ]
    simulation = Simulation(cluster, volcano_policy())
    simulation.submit("a", 8, resources={"nvidia.com/gpu": "1"})
    assert simulation.settle() == {"a": 8}
    # The node lacks CPUs as well as GPUs, and a's share of CPUs is all that it asks for.
    simulation.submit("b", 8, resources={"nvidia.com/gpu": "1"})
    assert (simulation.settle(), simulation.evictions) == ({"a": 2, "b": 6}, 6)


def test_many_small_overshoots_do_not_add_up_against_one_queue():
    simulation = Simulation([node("n", 21)], policy_with(*(queue(f"q{n}", share_weight=1) for n in range(10))))
    for number in range(7):
        simulation.submit(f"q{number}", 3)
    simulation.settle()
    for number in range(7, 10):
        simulation.submit(f"q{number}", 3)
    assert sorted(simulation.settle().values()) == [2] * 9 + [3]


@pytest.mark.parametrize("seed", range(8))
def test_pods_of_mixed_sizes_never_take_turns(seed):
    rng = random.Random(seed)
    policy = policy_with(*(queue(name, share_weight=rng.randint(1, 3)) for name in "abcd"))
    simulation = Simulation([node(f"n{number}", 8, "16Gi") for number in range(3)], policy)
    for name in "abcd":
        for _ in range(3):
            simulation.submit(name, rng.randint(1, 4), cpu=rng.randint(1, 5), memory=f"{rng.randint(1, 8)}Gi")
        simulation.settle()
    assert not simulation.step(seconds=86400) and not simulation.step()


@pytest.mark.parametrize("policy", [volcano_policy(), policy_with(*(queue(name, share_weight=1) for name in "abc"))])
def test_a_share_is_rounded_up_at_the_cost_of_a_queue_that_is_a_whole_pod_above_its_own(policy):
    simulation = Simulation([node("n", 8), *map(volcano_queue, "abc")], policy)
    simulation.submit("a", 8)
    simulation.settle()
    simulation.submit("b", 8)
    simulation.submit("c", 8)
    assert (simulation.settle(), simulation.evictions) == ({"a": 3, "b": 3, "c": 2}, 5)
