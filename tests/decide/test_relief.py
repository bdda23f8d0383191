from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from berthd.decide.batch.pressure import pressure_on
from berthd.decide.eviction.budgets import Disruptions
from berthd.decide.relief import Relief, Victim, choose_victims, eviction_note, importance_of, relieve
from berthd.explain.plan import finish
from berthd.explain.pod import Recalled, explain_pod
from tests.support.objects import node, pod
from tests.support.planning import NOW, plan_of, session_of
from tests.support.usage import batch_pod, executor, from_agent, mid_pod, node_metric

POLICY = '[relief]\nenable = true\nsustained_for = "1m"\n'
PROD = {"labels": {"koordinator.sh/priority-class": "koord-prod"}}
FREE = {"labels": {"koordinator.sh/priority-class": "koord-free"}}


def follow(objects, reports, now=NOW):
    """The relief after the last of the reports, each of which is (its age at the end, the pods' use)."""
    pressure = None
    for position, (age, use) in enumerate(reports, 1):
        seen_at = now if position == len(reports) else NOW - age
        report = node_metric("n", use, system=(0, 0), total=(100, "100Gi"), at=NOW - age)
        session = session_of([node("n", 100, "100Gi"), *objects, report], POLICY, seen_at)
        pressure = pressure_on(session.states[0], pressure, session.policy, seen_at)
    return pressure and relieve(session, session.states[0], pressure, Disruptions(session))


def victims(objects, **use):
    relief = follow([pod("web", on="n"), *objects], [(60, use), (0, use)])
    return [victim.pod.name for victim in relief.evictions]


def cpu(**cores):
    return {name: (amount, 0) for name, amount in cores.items()}


HOT, CALM = cpu(web=70, a=25), cpu(web=60, a=25)


@pytest.mark.parametrize(
    ("reports", "now", "evicts"),
    [
        pytest.param([(60, HOT), (30, HOT), (0, HOT)], NOW, True, id="sustained"),
        pytest.param([(59, HOT), (0, HOT)], NOW, False, id="not yet"),
        pytest.param([(0, HOT)], NOW + 100, False, id="one report, however long ago"),
        pytest.param([(90, HOT), (45, CALM), (0, HOT)], NOW, False, id="a dip starts it afresh"),
        pytest.param([(300, HOT), (0, HOT)], NOW, False, id="so does a silence"),
        pytest.param([(60, HOT), (0, HOT)], NOW + 121, False, id="the agent has died"),
        pytest.param([(0, HOT), (-600, HOT)], NOW, False, id="the node's clock jumps ahead"),
        pytest.param(
            [(60, CALM), (0, CALM)], NOW, False, id="above the target, with no offer, but under the threshold"
        ),
    ],
)
def test_only_sustained_measured_pressure_evicts(reports, now, evicts):
    relief = follow([pod("web", on="n"), batch_pod("a", on="n")], reports, now)
    assert bool(relief and relief.evictions) == evicts


def running(*names, **options):
    return [batch_pod(name, on="n", **options) for name in names]


@pytest.mark.parametrize(
    ("pods", "use", "expected"),
    [
        pytest.param(running(*"abcd"), cpu(web=60, a=5, b=5, c=5, d=20), ["d"], id="one large, not three small"),
        pytest.param(running(*"ab"), cpu(web=50, a=30, b=15), ["b"], id="the smallest that is enough"),
        pytest.param(
            running("a", priority=5900) + running("b", "c", priority=5000),
            cpu(web=60, a=19, b=8, c=8),
            ["c", "b"],
            id="two unimportant before one important",
        ),
        pytest.param(
            running("a", priority=5900) + running("b", priority=5000),
            cpu(web=70, a=20, b=5),
            ["a"],
            id="an unimportant one that would not have been enough is spared",
        ),
        pytest.param(running("a") + running("b", meta=FREE), cpu(web=55, a=20, b=20), ["b"], id="free before batch"),
        pytest.param(running(*"ab"), cpu(web=90, a=5, b="10m"), ["a"], id="out of reach: the idle one is spared"),
        pytest.param(running("a"), cpu(web=95, a="500m"), [], id="out of reach, and nothing helps"),
        pytest.param([pod("dns", None, None, on="n")], cpu(web=70, dns=25), [], id="BestEffort is not batch"),
        pytest.param(running("a", meta=PROD), cpu(web=70, a=25), [], id="nor is a pod of class prod"),
        pytest.param(
            running(*"abc"),
            {"web": (65, "60Gi"), "a": (16, "1Gi"), "b": (1, "16Gi"), "c": (15, "14Gi")},
            ["a", "b"],
            id="cpu and memory at once",
        ),
    ],
)
def test_the_fewest_and_least_important_go(pods, use, expected):
    assert sorted(victims(pods, **use)) == sorted(expected)


def test_evicted_pods_stop_counting_while_the_nodes_average_still_shows_them():
    leaving = batch_pod("a", on="n", meta={"deletionTimestamp": "2026-01-15T12:00:00Z"})
    use = cpu(web=55, a=20, b=20)
    for gone in ([leaving], []):
        assert follow([pod("web", on="n"), *running("b"), *gone], [(60, use), (0, use)]) is None


def test_a_spent_budget_moves_the_choice_to_other_pods():
    budget = {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": "one"},
        "spec": {"selector": {"matchLabels": {"app": "x"}}},
        "status": {"disruptionsAllowed": 1},
    }
    pods = running("a", "b", meta={"labels": {"app": "x"}}) + running("c", "d")
    assert sorted(victims([*pods, budget], **cpu(web=69, a=9, b=8, c=5, d=4))) == ["a", "c", "d"]


def test_the_event_gives_the_numbers():
    relief = follow([pod("web", on="n"), *running("a")], [(60, HOT), (0, HOT)])
    assert eviction_note(relief.evictions[0]) == (
        "Evicted to relieve n, where cpu use is 95 of 100 (95%), has been over the threshold for 1m, and is 15 above "
        "the target. This batch pod used 25 cpu."
    )


PODS = {
    priority: next(iter(session_of([node("n"), batch_pod("p", on="n", priority=priority)]).states[0].pods.values()))
    for priority in (5000, 5001, 5002)
}
amounts = st.integers(0, 20)


@given(st.lists(st.tuples(st.sampled_from(list(PODS)), amounts, amounts), max_size=7), st.data())
def test_victims_suffice_and_none_can_be_spared(given_pods, data):
    pods = [
        Victim(replace(PODS[level], key=f"a/{i}"), tuple(use), importance_of(PODS[level], is_driver=False))
        for i, (level, *use) in enumerate(given_pods)
    ]
    need = tuple(data.draw(st.just(0) | st.integers(0, sum(each.used[i] for each in pods))) for i in (0, 1))

    def enough(some):
        return all(sum(each.used[i] for each in some) >= need[i] for i in (0, 1))

    def harm(some):
        return [sum(each.pod.shape.priority == level for each in some) for level in sorted(PODS, reverse=True)]

    chosen = choose_victims(pods, need)
    assert enough(chosen)
    assert not any(enough([each for each in chosen if each is not spared]) for spared in chosen)
    if 0 in need:
        subsets = (some for size in range(len(pods) + 1) for some in combinations(pods, size))
        assert harm(chosen) == min(map(harm, filter(enough, subsets)))


def judge(objects, report, policy=POLICY, earlier=()):
    """The relief after one report from a node of 32 CPUs and 128Gi, and after `earlier` ones if any."""
    pressure = None
    for usage in (*earlier, report):
        session = session_of([node("n", 32, "128Gi"), pod("web", on="n"), *objects, usage], policy)
        pressure = pressure_on(session.states[0], pressure, session.policy, NOW)
    return relieve(session, session.states[0], pressure, Disruptions(session)) if pressure else Relief()


def names(relief):
    return sorted(eviction.pod.name for eviction in relief.evictions)


def memory(**gibibytes):
    return node_metric("n", {name: (0, f"{size}Gi") for name, size in gibibytes.items()}, system=(0, "2Gi"), at=NOW)


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        pytest.param(memory(web=100, a=20), ["a"], id="one report is enough"),
        pytest.param(from_agent(memory(web=30, a=20), newest={"web": 100, "a": 20}), ["a"], id="a spike"),
        pytest.param(from_agent(memory(web=100, a=20), newest={"web": 30, "a": 20}), [], id="a spike that has passed"),
        pytest.param(from_agent(memory(web=30), newest={"web": 90, "a": 20}), ["a"], id="a pod with no mean yet"),
    ],
)
def test_memory_is_judged_at_once_on_the_newest_sample(report, expected):
    assert names(judge(running("a"), report)) == expected


def driver(**meta):
    return batch_pod("driver", 2000, on="n", meta=meta)


def ranked(priority):
    return {"annotations": {"koordinator.sh/eviction-priority": str(priority)}}


SPARK = [executor(name, on="n") for name in "abc"]
DRIVER_LABEL = {"labels": {"spark-role": "driver"}}


@pytest.mark.parametrize(
    ("pods", "report", "expected"),
    [
        pytest.param([driver(), *SPARK], memory(web=69, driver=15, a=8, b=8, c=8), "ab", id="it owns the executors"),
        pytest.param(
            [driver(**DRIVER_LABEL), *running(*"abc")], memory(web=69, driver=15, a=8, b=8, c=8), "ab", id="its label"
        ),
        pytest.param([driver(), *SPARK], memory(web=90, driver=15, a=4, b=4, c=4), "abc", id="under the threshold"),
        pytest.param([driver(), SPARK[0]], memory(web=90, driver=20, a=4), ["driver"], id="executors will not do"),
        pytest.param([driver(**ranked(-1)), *SPARK], memory(web=69, driver=15, a=8, b=8, c=8), ["driver"], id="asked"),
        pytest.param(
            running("a", meta=ranked(10), priority=1) + running("b", priority=2),
            memory(web=70, a=20, b=20),
            "b",
            id="eviction priority comes before priority",
        ),
        pytest.param(
            running("a", meta=ranked("high"), priority=1) + running("b", priority=2),
            memory(web=70, a=20, b=20),
            "a",
            id="unless it is no number",
        ),
        pytest.param(
            running("a", meta={"labels": {"koordinator.sh/priority": "9"}}) + running("b"),
            memory(web=70, a=20, b=20),
            "b",
            id="Koordinator's sub-priority breaks ties",
        ),
        pytest.param([mid_pod("a", on="n"), *running("b", priority=9)], memory(web=70, a=20, b=20), "b", id="Mid last"),
    ],
)
def test_drivers_and_eviction_priorities(pods, report, expected):
    assert names(judge(pods, report)) == list(expected)


SUPPRESSING = POLICY + "suppress_cpu_percent = 65\n"


def suppressed(web, each_executor, age=0):
    use = {"web": (web, 0), "driver": ("10m", 0)} | dict.fromkeys("abc", (each_executor, 0))
    return node_metric("n", use, system=(0, 0), at=NOW - age)


@pytest.mark.parametrize(
    ("web", "each_executor", "lasted", "policy", "evicted"),
    [
        pytest.param(23, "10m", 60, SUPPRESSING, 3, id="nothing is left for them"),
        pytest.param(23, "10m", 59, SUPPRESSING, 0, id="not for long enough"),
        pytest.param(23, "10m", 60, SUPPRESSING + 'starved_for = "2m"', 0, id="a time of its own"),
        pytest.param("17800m", 1, 60, SUPPRESSING, 2, id="3 CPUs do for one executor"),
        pytest.param("17800m", "100m", 60, SUPPRESSING, 0, id="idle pods are not starved"),
        pytest.param("14800m", 2, 60, SUPPRESSING, 0, id="slowed, but above the threshold"),
        pytest.param(23, "1500m", 60, SUPPRESSING, 0, id="nothing is throttling them"),
        pytest.param(23, "10m", 60, SUPPRESSING + "suppress_min_percent = 20", 0, id="a floor feeds them"),
        pytest.param(23, "10m", 60, SUPPRESSING + "starved_below_percent = 0", 0, id="switched off"),
        pytest.param(23, "10m", 60, POLICY, 0, id="no suppression"),
    ],
)
def test_starved_pods_are_evicted(web, each_executor, lasted, policy, evicted):
    relief = judge(SPARK, suppressed(web, each_executor), policy, [suppressed(web, each_executor, lasted)])
    assert [eviction.cause.event_reason for eviction in relief.evictions] == ["BatchStarved"] * evicted


def test_a_starved_driver_stays_and_is_reported():
    relief = judge([driver(), *SPARK], suppressed(23, "10m"), SUPPRESSING, [suppressed(23, "10m", 60)])
    assert names(relief) == ["a", "b", "c"]
    assert relief.unresolved.startswith("suppression leaves batch pods 0 of the 14 cpu that they request (0%)")


@pytest.mark.parametrize(
    ("report", "after_seconds", "pod_says"),
    [
        pytest.param(memory(web=100, a=20), 0, "Relief would evict it now: memory use is 122Gi of 128Gi", id="memory"),
        pytest.param(node_metric("n", cpu(web=20, a=9), at=NOW), 60, "if this lasts for 1m in all: cpu", id="cpu"),
    ],
)
def test_relief_shows_in_plans_and_explanations(report, after_seconds, pod_says):
    objects = [node("n", 32, "128Gi"), pod("web", on="n"), *running("a"), report]
    shown = [(entry["pod"], entry["node"], entry["afterSeconds"]) for entry in plan_of(objects, POLICY)["relief"]]
    assert shown == [("default/a", "n", after_seconds)]
    assert pod_says in finish(explain_pod(session_of(objects, POLICY), "default/a", Recalled())).why
