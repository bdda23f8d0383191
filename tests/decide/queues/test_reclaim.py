"""Who a queue may reclaim from, what the allocator checks again, fairness over time, and what it all costs."""

import random
import sys

import pytest

from berthd.decide.eviction.protections import Eviction, Protected, Spared, eviction_refusal
from berthd.decide.eviction.victim_index import victim_index_of
from berthd.decide.preemption.victim_policy import victim_policy_for
from berthd.decide.steps import Cause
from berthd.explain.plan import finish, simulate
from berthd.explain.queue import explain_queue
from berthd.model.formats.times import format_time
from berthd.model.queues.history import QueueHistory
from tests.support.objects import node
from tests.support.planning import NOW, placed, plan_of, session_of
from tests.support.queues import policy_with, preempted, queue, why_pending
from tests.support.shares import Simulation, queued, volcano_policy, volcano_queue

WITHIN, ANY_PRIORITY = {"preemption_within-queue": "true"}, {"preemption_reclaim": "any-priority"}


def started(pod, seconds_ago):
    pod["status"]["startTime"] = format_time(NOW - seconds_ago)
    return pod


@pytest.mark.parametrize(
    ("properties", "victims"),
    [
        pytest.param({}, {}, id="not by default"),
        pytest.param(WITHIN, {"urgent": ("n", ["lowest"])}, id="where an ancestor allows it"),
        pytest.param(WITHIN | {"preemption_policy": "disabled"}, {}, id="not where pods are never victims"),
    ],
)
def test_preemption_within_a_queue(properties, victims):
    pods = [queued("lowest", "a", on="n", age=900), queued("low", "a", on="n", priority=1, age=1)]
    policy = policy_with(queue("p", children=[queue("a", 2)], **properties))
    assert preempted(plan_of([node("n", 2), *pods, queued("urgent", "a", priority=5)], policy)) == victims


@pytest.mark.parametrize(("guaranteed", "victim"), [(2, "borrowed"), (1, "own")])
def test_a_queue_reclaims_before_it_preempts_its_own_and_only_within_its_share(guaranteed, victim):
    pods = [queued("own", "a", on="n"), queued("borrowed", "b", on="n", priority=3), queued("urgent", "a", priority=5)]
    plan = plan_of([node("n", 2), *pods], policy_with(queue("a", guaranteed, **WITHIN), queue("b")))
    assert preempted(plan) == {"urgent": ("n", [victim])}


@pytest.mark.parametrize(("properties", "victims"), [({}, {}), (ANY_PRIORITY, {"owner": ("n", ["high"])})])
def test_reclaiming_whatever_the_borrowers_priority(properties, victims):
    pods = [queued("high", "a", on="n", priority=9, age=900), queued("higher", "a", on="n", priority=10)]
    plan = plan_of([node("n", 2), *pods, queued("owner", "b")], policy_with(queue("a"), queue("b", 1, **properties)))
    assert preempted(plan) == victims


@pytest.mark.parametrize(
    ("own", "default", "victim"),
    [
        pytest.param({}, "0", "young", id="none"),
        pytest.param({"preemption_min-runtime": "5m"}, "0", "old", id="the victim's queue sets it"),
        pytest.param({}, "5m", "old", id="the policy sets it"),
        pytest.param({"preemption_min-runtime": "0"}, "5m", "young", id="the queue overrides the policy"),
        pytest.param({}, "1h", None, id="everybody is young"),
    ],
)
def test_a_minimum_run_time_shields_young_pods(own, default, victim):
    pods = [started(queued("old", "a", on="n", age=2000), 600), started(queued("young", "a", on="n", age=1000), 60)]
    policy = policy_with(queue("a", **own), queue("b", 1), more=f'min_runtime = "{default}"')
    plan = plan_of([node("n", 2), *pods, queued("owner", "b")], policy)
    assert preempted(plan) == ({"owner": ("n", [victim])} if victim else {})
    assert victim or "minimum run time" in why_pending(plan)["owner"]


@pytest.mark.parametrize(
    ("borrower", "other_demand", "more", "why"),
    [
        pytest.param(volcano_queue("a"), 2, "", None, id="above its share"),
        pytest.param(volcano_queue("a", 9, guarantee=0), 0, "", Spared.WITHIN_SHARE, id="the demand has gone"),
        pytest.param(volcano_queue("a", reclaimable=False), 2, "", Spared.NOT_RECLAIMABLE, id="not reclaimable"),
        pytest.param(volcano_queue("a"), 2, 'min_runtime = "1h"', Spared.MIN_RUNTIME, id="too young"),
    ],
)
def test_the_allocator_checks_the_rules_of_reclaim_again(borrower, other_demand, more, why):
    pods = [
        queued("victim", "a", 2, on="n"),
        queued("owner", "b"),
        *(queued(f"b{n}", "b") for n in range(other_demand)),
    ]
    session = session_of([node("n", 3), borrower, volcano_queue("b"), *pods], volcano_policy(more=more))
    victim, owner = map(session.snapshot.pod, ("default/victim", "default/owner"))
    refusal = eviction_refusal(session, Eviction(Cause.QUEUE, [victim], [(owner, "n")]))
    assert refusal == (why and Protected("default/victim", why))


def random_queues(rng, is_weighted, guaranteed=16, prefix="q", depth=1):
    for number in range(rng.randint(2, 3)):
        own = rng.choice([0, rng.randint(0, guaranteed // 2)])
        guaranteed -= own
        options = [WITHIN, ANY_PRIORITY, {"priority_policy": "fence"}, {"preemption_policy": "fence"}]
        options += [{"priority_offset": rng.randint(-2, 2)}] * 2 + [
            {"share_weight": rng.randint(0, 2)}
        ] * 2 * is_weighted
        properties = {key: value for option in options if rng.random() < 0.2 for key, value in option.items()}
        has_children = depth < 3 and rng.random() < 0.4
        children = random_queues(rng, is_weighted, own, f"{prefix}{number}x", depth + 1) if has_children else ()
        yield queue(f"{prefix}{number}", own, None, children, **properties)


def test_the_columns_rule_out_exactly_the_pods_that_the_rules_do():
    answers = set()
    for seed in range(60):
        rng = random.Random(seed)
        policy = policy_with(*random_queues(rng, is_weighted=seed % 2))
        leaves = [path for path, found in policy.queue_file.queues.items() if found.is_leaf]
        pods = [
            queued(
                f"p{n}", rng.choice(leaves), rng.randint(1, 3), priority=rng.randint(0, 3), on="n" if n > 5 else None
            )
            for n in range(20)
        ]
        session = session_of([node("n", 24), *pods], policy)
        for preemptor in session.snapshot.unplaced.values():
            session.remove(rng.choice(list(session.states[0].pods.values())))  # the columns must follow changes
            index, rules = finish(victim_index_of(session)), victim_policy_for(session, preemptor)
            in_reach = rules.classes_in_reach(index)
            for victim_class, number in index.victim_classes.items():
                why = rules.why_out_of_reach(victim_class.queue, victim_class.priority)
                assert in_reach[number] == (why is None), (seed, preemptor.key, victim_class, why)
                answers.add(why)
    assert len(answers) >= 7


def calls_made(work):
    """Count calls of Python functions, which unlike time does not depend on the machine."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"

    sys.setprofile(count)
    try:
        result = work()
    finally:
        sys.setprofile(None)
    return calls, result


@pytest.mark.parametrize("is_hopeless", [False, True], ids=["they find victims", "every victim outranks them"])
@pytest.mark.parametrize("properties", [{}, {"share_weight": 1}], ids=["guarantees", "weights"])
def test_ten_times_the_queues_cost_about_ten_times_the_work(properties, is_hopeless):
    def work_for(pairs):
        queues = [queue(f"{name}{n}", 1, **properties) for name in "ab" for n in range(pairs)]
        objects = [node(f"n{n}", 2) for n in range(pairs)] + [queued(f"b{n}", f"b{n}") for n in range(pairs)]
        objects += [
            queued(f"a{n}-{k}", f"a{n}", on=f"n{n}", priority=int(is_hopeless)) for n in range(pairs) for k in "xy"
        ]
        session = session_of(objects, policy_with(*queues))
        calls, plan = calls_made(lambda: finish(simulate(session)))
        assert len(plan.preemptions) == (0 if is_hopeless else pairs)
        return calls

    assert work_for(100) < 12 * work_for(10)


def test_past_use_lowers_a_weight_but_not_a_guarantee():
    past = QueueHistory(NOW, {"root.a": {"cpu": 12_000}}).manifest("berthd")
    pods = [queued(f"{name}{n}", name) for name in "ab" for n in range(12)]

    def placed_in_a(guarantee, more):
        policy = policy_with(queue("a", guarantee, share_weight=1), queue("b"), more=more)
        return sum(name[0] == "a" for name in placed(plan_of([node("n", 12), past, *pods], policy)))

    remembering = 'usage_half_life = "24h"'
    assert (placed_in_a(0, ""), placed_in_a(0, remembering), placed_in_a(8, remembering)) == (6, 3, 9)


@pytest.mark.parametrize("cpus", [3, 9, 12])
def test_with_a_history_steady_demand_settles_at_the_weights(cpus):
    simulation = Simulation(
        [node("n", cpus), None], policy_with(queue("a", share_weight=1), queue("b"), more='usage_half_life = "1h"')
    )
    history, evictions = QueueHistory(NOW, {"root.a": {"cpu": cpus * 1000}}), []
    simulation.submit("a", cpus)
    simulation.submit("b", cpus)
    for _ in range(60):
        simulation.objects[-1] = history.manifest("berthd")
        simulation.step(seconds=1200)
        use = {f"root.{name}": {"cpu": pods * 1000} for name, pods in simulation.running().items()}
        history = history.advanced(use, simulation.now, 3600)
        evictions.append(simulation.evictions)
    assert all(abs(pods - cpus / 2) <= 1 for pods in simulation.running().values())
    assert evictions[20] == evictions[-1] <= cpus / 4


def test_the_explanation_has_the_share_the_loans_and_the_first_victims():
    queues = [volcano_queue("a"), volcano_queue("b", 3), volcano_queue("c")]
    pods = [queued(f"a{n}", "a", on="n", age=900 - n) for n in range(8)] + [queued("c0", "c", on="n")]
    pods += [queued(f"b{n}", "b") for n in range(8)]
    session = session_of([node("n", 9), *queues, *pods], volcano_policy())
    lender, borrower, modest = (finish(explain_queue(session, name)) for name in ("b", "root.a", "c"))
    [cpu] = lender.resources
    assert (cpu.used, cpu.demand, cpu.share, cpu.pool, lender.queue.state) == (0, 8000, 6000, 9000, "below share")
    assert cpu.why == "by its weight 75% of the 8 left for the 2 queues that want more"
    assert [(loan.lender, loan.borrower, loan.amount) for loan in lender.loans] == [("root.b", "root.a", 6000)]
    assert (borrower.loans, borrower.queue.state) == (lender.loans, "above share")
    assert borrower.first_victims[:1] == lender.preemption.victims != []
    assert (modest.resources[0].why, modest.loans, modest.first_victims) == ("all that it demands", [], [])
