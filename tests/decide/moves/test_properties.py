"""Plans on random clusters, replayed on plain objects by rules that share no code with the planner."""

import copy
import random
from collections import Counter

import pytest

from berthd.decide.moves.batches import next_batch
from berthd.decide.moves.planning import plan
from berthd.decide.moves.strategies.packing import Packing
from berthd.decide.moves.values import Goal, PlanInputs
from berthd.explain.moves import describe
from berthd.explain.plan import finish
from berthd.model.pod import Pod
from tests.support.checks import amount, requests_of
from tests.support.moves import another, budget, policy, replica
from tests.support.objects import node
from tests.support.planning import NOW, plan_of, session_of
from tests.support.queues import policy_with, queue
from tests.support.topology import aligned, node_topology
from tests.support.usage import node_metric

HOST, ZONE = "kubernetes.io/hostname", "zone"
POLICIES = {
    "pack": policy("threshold = 0.6"),
    "pack all": policy("threshold = 1\ncheckers = []", section="at_once = { total = 5, per_workload = 3 }"),
    "cool": policy("threshold = 0.6", "hot-nodes"),
    "both": policy("threshold = 0.6", "hot-nodes", "cool") + another("threshold = 0.6"),
}


class World:
    def __init__(self, seed):
        chance = random.Random(seed)
        self.nodes, self.pods, self.use = {}, {}, {}
        for i in range(chance.randint(3, 12)):
            spec = chance.choice(
                [{}] * 6 + [{"unschedulable": True}, {"taints": [{"key": "t", "effect": "NoSchedule"}]}]
            )
            self.nodes[f"n{i}"] = node(f"n{i}", chance.choice([4, 8, 16]), labels={ZONE: chance.choice("xy")}, **spec)
        self.allowed = {f"app{i}": chance.randint(0, 3) for i in range(6) if chance.random() < 0.4}
        for app in (f"app{i}" for i in range(6)):
            own = {"labelSelector": {"matchLabels": {"app": app}}}
            apart = {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": HOST, **own}]}
            traits = [
                {"affinity": {"podAntiAffinity": apart}},
                {"nodeSelector": {ZONE: "x"}},
                {"topologySpreadConstraints": [{"topologyKey": ZONE, "maxSkew": 1, **own}]},
                {"annotations": {"berthd.io/do-not-move": "true"}},
            ]
            cpu, memory, spec = (
                chance.choice([0.5, 1, 3]),
                f"{chance.choice([1, 6])}Gi",
                chance.choice(traits + [{}] * 4),
            )
            for i in range(chance.randint(1, 6)):
                made = replica(f"{app}-{i}", chance.choice(list(self.nodes)), cpu, memory, app, **spec)
                if self.has_room(made, made["spec"]["nodeName"]):
                    self.pods[f"default/{app}-{i}"] = made
                    self.use[f"default/{app}-{i}"] = cpu * chance.choice([0.25, 1, 2])

    def on(self, name):
        return {key: each for key, each in self.pods.items() if each["spec"]["nodeName"] == name}

    def has_room(self, made, name):
        asked = sum(map(requests_of, self.on(name).values()), requests_of(made))
        return all(total <= amount(self.nodes[name]["status"]["allocatable"][each]) for each, total in asked.items())

    def objects(self):
        reports = [
            node_metric(name, {key: (self.use[key], "1Mi") for key in self.on(name)}, at=NOW) for name in self.nodes
        ]
        return [*self.nodes.values(), *self.pods.values(), *reports, *(budget(*each) for each in self.allowed.items())]

    def move(self, key, source, to):
        made = self.pods.pop(key)
        spec, app, target = made["spec"], app_of(key), self.nodes[to]
        zone, siblings = target["metadata"]["labels"][ZONE], [each for k, each in self.pods.items() if app_of(k) == app]
        assert spec["nodeName"] == source != to
        assert not made["metadata"]["annotations"]
        assert not target["spec"]
        assert self.has_room(made, to)
        assert spec.get("nodeSelector", {ZONE: zone}) == {ZONE: zone}
        if "affinity" in spec:
            assert to not in [each["spec"]["nodeName"] for each in siblings]
        if "topologySpreadConstraints" in spec:
            counts = Counter(self.nodes[each["spec"]["nodeName"]]["metadata"]["labels"][ZONE] for each in siblings)
            assert counts[zone] <= min(counts[each["metadata"]["labels"][ZONE]] for each in self.nodes.values())
        self.pods[key] = made | {"spec": spec | {"nodeName": to}}


def app_of(key):
    return key.removeprefix("default/").partition("-")[0]


@pytest.mark.parametrize("text", POLICIES.values(), ids=POLICIES)
def test_plans_are_valid_in_order_keep_to_budgets_and_come_to_rest(text):
    total_moves = 0
    for seed in range(40):
        world = World(seed)
        for _ in range(len(world.nodes) + 1):
            result, at_once = plan_of(world.objects(), text), copy.deepcopy(world)
            for move in result["moves"]:
                at_once.move(move["pod"], move["from"], move["to"])
            for app, count in Counter(app_of(move["pod"]) for move in result["moves"]).items():
                assert count <= world.allowed.get(app, count), seed
            for each in result["rescheduling"]:
                for move in each["moves"]:
                    world.move(move["pod"], move["from"], move["to"])
                for (app, _), count in Counter((app_of(m["pod"]), m["batch"]) for m in each["moves"]).items():
                    assert count <= world.allowed.get(app, count), seed
                if each["strategy"] == "bin-packing":
                    assert not any(world.on(move["from"]) for move in each["moves"]), seed
            moves = [move["pod"] for each in result["rescheduling"] for move in each["moves"]]
            assert len(moves) == len(set(moves)), seed
            total_moves += len(moves)
            if not moves:
                break
        else:
            pytest.fail(f"seed {seed} never comes to rest")
    assert total_moves > 25


@pytest.mark.parametrize("name", ["pack", "pack all", "cool"])
def test_batches_carry_out_the_whole_plan_in_the_order_shown(name):
    for seed in range(40):
        world = World(seed)
        session = session_of(world.objects(), POLICIES[name])
        (rule,) = session.policy.rescheduling.policies
        made, _ = finish(plan(session, rule, PlanInputs()))
        expected = {move.pod: move.batch for move in finish(describe(session, rule, made)).moves}
        goals, numbers, begun = made.goals, {}, set()
        while goals:
            batch = finish(next_batch(session_of(world.objects(), session.policy), rule, PlanInputs(), goals, begun))
            assert batch.moves, (seed, batch)
            assert not batch.dropped, seed
            number = max(numbers.values(), default=0) + 1
            for goal, move in batch.moves:
                world.move(move.pod.key, goal.node, move.to)
                numbers[move.pod.key] = number
                begun.add(goal.node)
            rest = (Goal(g.node, g.gain, tuple(m for m in g.moves if m.pod.key not in numbers)) for g in goals)
            goals = [goal for goal in rest if goal.moves]
        assert numbers.keys() == expected.keys(), seed
        if not any("topologySpreadConstraints" in each["spec"] for each in world.pods.values()):
            assert numbers == expected, seed


def test_indexes_that_an_earlier_run_used_do_not_change_the_plan():
    rules = policy_with(queue("default", maximum=20), more=POLICIES["pack all"])
    (rule,) = rules.rescheduling.policies
    for seed in range(20):
        objects = World(seed).objects()
        cold, warm = session_of(objects, rules), session_of(objects, rules)
        made, _ = finish(plan(warm, rule, PlanInputs()))
        again, expected = (finish(plan(each, rule, PlanInputs()))[0] for each in (warm, cold))
        assert len({str(finish(describe(cold, rule, each))) for each in (made, again, expected)}) == 1, seed


def test_the_order_of_the_input_does_not_change_the_plan():
    for seed in range(30):
        objects = World(seed).objects()
        shuffled = random.Random(seed).sample(objects, len(objects))
        assert plan_of(shuffled, POLICIES["both"]) == plan_of(objects, POLICIES["both"]), seed


def test_defragmenting_opens_a_zone_whichever_way_the_pods_really_lie():
    """Reports do not say which pod is in which zone. Here the test knows."""
    helped = 0
    for seed in range(60):
        chance, objects, free, lies = random.Random(seed), [], {}, {}
        for name in ("a", "b", "c"):
            free[name], uids = [8, 8], []
            for zone in (0, 1):
                for cpu in chance.choices([1, 2, 3], k=chance.randint(1, 2)):
                    uids.append(key := f"{name}{len(uids)}")
                    objects.append(aligned(key, cpu, on=name, owner=key, meta={"uid": key}))
                    lies[f"default/{key}"] = zone, cpu
                    free[name][zone] -= cpu
            cpus = f"{8 - free[name][0]}-7,{16 - free[name][1]}-15"
            objects += [node(name, 16), node_topology(name, cpus, podUids=uids)]
        result = plan_of([*objects, aligned("wide", 8)], policy(strategy="numa-defrag"))
        for move in result["moves"]:
            zone, cpu = lies[move["pod"]]
            free[move["from"]][zone] += cpu
            assert max(free[move["to"]]) >= cpu, seed
            free[move["to"]][free[move["to"]][0] < cpu] -= cpu
        if result["moves"]:
            (source,) = {move["from"] for move in result["moves"]}
            assert 8 in free[source], seed
            helped += 1
    assert helped > 30


@pytest.mark.parametrize("text", POLICIES.values(), ids=POLICIES)
def test_sharing_verdicts_between_equivalent_pods_does_not_change_the_plan(monkeypatch, text):
    def objects(seed):
        world = World(seed)
        pending = copy.deepcopy(list(world.pods.values()))
        for number, made in enumerate(pending):
            made["metadata"] |= {"name": f"new-{number}", "uid": f"new-{number}", "ownerReferences": []}
            made["spec"] |= {"nodeName": "", "priority": seed % 2}
            made["status"] = {}
        return [*world.objects(), *pending[: seed % 3 * 8]]

    shared = [plan_of(objects(seed), text) for seed in range(15)]
    assert all(any(made[part] for made in shared) for part in ("placements", "pending", "moves"))
    monkeypatch.setattr(Pod, "equivalence_key", property(lambda pod: (pod.uid, pod.reserved_for)))
    assert [plan_of(objects(seed), text) for seed in range(15)] == shared


def test_the_second_check_drops_a_goal_that_the_strategy_got_wrong(monkeypatch):
    attempt = Packing.attempt

    def forgetful(self, simulation, found):
        name, goal = yield from attempt(self, simulation, found)
        return name, Goal(goal.node, goal.gain, goal.moves[:1]) if isinstance(goal, Goal) else goal

    objects = [node("a"), node("b"), replica("p", "a"), replica("q", "a"), replica("large", "b", 5)]
    assert len(plan_of(objects, policy())["moves"]) == 2
    monkeypatch.setattr(Packing, "attempt", forgetful)
    made = plan_of(objects, policy())
    assert made["moves"] == []
    assert "its moves failed the second check" in made["rescheduling"][0]["stays"][0]["why"]
