"""Random clusters and queue trees, judged by arithmetic that shares nothing with berthd's."""

import os
import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest

from tests.support.objects import node
from tests.support.planning import placed, plan_of
from tests.support.queues import budget, member, pod_group, policy_with, preempted, queue, tenant

CPU, GPU = "vcore", "nvidia.com/gpu"
SIZES = {CPU: 8, GPU: 4}
SEEDS = int(os.environ.get("BERTHD_PREEMPTION_SEEDS", "100"))


@dataclass(frozen=True)
class Queue:
    guaranteed: dict
    maximum: dict
    policy: str
    offset: int


@dataclass(frozen=True)
class Pod:
    name: str
    leaf: str
    asks: dict
    priority: int
    age: int
    node: str | None = None
    budgeted: bool = False
    gang: str | None = None


def lineage(leaf):
    return [leaf, leaf.partition(".")[0]] if "." in leaf else [leaf]


class World:
    def __init__(self, seed, with_gangs):
        rng = self.rng = random.Random(seed)
        self.nodes = [f"n{n}" for n in range(rng.randint(1, 4))]
        self.queues, self.pods, self.allowed = {}, [], rng.choice((0, 1, 2, 99))
        for top in "abc":
            children = {f"{top}.{name}": self._queue(None) for name in "xy"[: rng.choice((0, 2))]}
            self.queues |= children | {top: self._queue(children.values())}
        self.leaves = [path for path in self.queues if f"{path}.x" not in self.queues]
        self.gangs = {f"g-{leaf}": rng.randint(2, 3) for leaf in self.leaves if with_gangs and rng.random() < 0.5}
        crowded = rng.sample(self.leaves, 2)
        for number in range(12 * len(self.nodes)):
            pod = replace(
                self.new_pod(f"p{number}", rng.choice(crowded * 3 + self.leaves)), node=rng.choice(self.nodes)
            )
            if self.fits([*self.pods, pod], pod):
                self.pods.append(replace(pod, gang=f"g-{pod.leaf}" if f"g-{pod.leaf}" in self.gangs else None))
        self.gangs = {name: min(n, sum(pod.gang == name for pod in self.pods)) for name, n in self.gangs.items()}
        self.policy = policy_with(*(self._definition(top) for top in "abc"))

    def _queue(self, children):
        rng, scale = self.rng, len(self.nodes)
        below = sum((Counter(each.guaranteed) for each in children or ()), Counter())
        named = [name for name, chance in ((CPU, 0.8), (GPU, 0.3)) if rng.random() < chance]
        guaranteed = {name: below[name] + rng.randint(1, SIZES[name] * scale // 2) for name in named}
        least = max(guaranteed.get(CPU, 1), below[CPU])
        maximum = {CPU: least + rng.randint(0, 3)} if children and rng.random() < 0.5 else {}
        return Queue(guaranteed, maximum, rng.choice(["default"] * 8 + ["fence", "disabled"]), rng.choice((0, 0, 0, 1)))

    def _definition(self, path):
        each, children = self.queues[path], [child for child in self.queues if child.startswith(f"{path}.")]
        properties = {"preemption_policy": each.policy, "priority_offset": each.offset}
        name = path.rpartition(".")[2]
        return queue(name, each.guaranteed, each.maximum, map(self._definition, children), **properties)

    def new_pod(self, name, leaf):
        rng = self.rng
        asks = {CPU: rng.choice((1, 1, 2, 3))} | ({GPU: rng.randint(1, 2)} if rng.random() < 0.3 else {})
        return Pod(name, leaf, asks, rng.choice((0, 0, 0, 1)), rng.randint(100, 999), budgeted=rng.random() < 0.3)

    def plan(self, pods):
        objects = [node(name, SIZES[CPU], resources={GPU: SIZES[GPU]}) for name in self.nodes]
        objects += [budget("few", self.allowed, budgeted="True"), *(pod_group(*each) for each in self.gangs.items())]
        for pod in pods:
            more = {"on": pod.node, "age": pod.age, "priority": pod.priority, "labels": {"budgeted": str(pod.budgeted)}}
            more["resources"] = {GPU: pod.asks[GPU]} if GPU in pod.asks else None
            cpu = pod.asks[CPU]
            made = member(pod.name, pod.gang, cpu, queue=pod.leaf, **more) if pod.gang else None
            objects.append(made or tenant(pod.name, pod.leaf, cpu, **more))
        return plan_of(objects, self.policy)

    def used(self, pods, path, resource):
        return sum(pod.asks.get(resource, 0) for pod in pods if pod.node and path in lineage(pod.leaf))

    def short(self, pods, ask):
        """The resources in which the ask, which is among the pods, overfills its node or a maximum."""
        short = {r for r in ask.asks if sum(pod.asks.get(r, 0) for pod in pods if pod.node == ask.node) > SIZES[r]}
        maximums = [(path, *each) for path in lineage(ask.leaf) for each in self.queues[path].maximum.items()]
        return short | {resource for path, resource, most in maximums if self.used(pods, path, resource) > most}

    def fits(self, pods, ask):
        return not self.short(pods, ask)

    def is_entitled(self, pods, ask):
        path = next((path for path in lineage(ask.leaf) if self.queues[path].guaranteed), None)
        named = [(r, most) for r, most in self.queues[path].guaranteed.items() if r in ask.asks] if path else []
        return bool(named) and all(self.used(pods, path, resource) <= most for resource, most in named)

    def priority_below(self, pod, other):
        """As the lowest queue that has both pods sees it."""
        return pod.priority + sum(self.queues[p].offset for p in lineage(pod.leaf) if p not in lineage(other.leaf))

    def check(self, ask, victims):
        after = [pod for pod in self.pods if pod not in victims] + [ask]
        assert self.fits(after, ask) and self.is_entitled(after, ask)
        assert sum(victim.budgeted for victim in victims) <= self.allowed
        fences = [path for path in lineage(ask.leaf) if self.queues[path].policy == "fence"]
        for victim in victims:
            assert victim.leaf != ask.leaf
            assert all(self.queues[path].policy != "disabled" for path in lineage(victim.leaf))
            assert not fences or fences[0] in lineage(victim.leaf)
            shared_offset = sum(self.queues[p].offset for p in lineage(ask.leaf) if p in lineage(victim.leaf))
            assert self.priority_below(victim, ask) <= self.priority_below(ask, victim) + shared_offset
            left = sum(pod.gang == victim.gang for pod in after) if victim.gang else None
            assert not left or left >= self.gangs[victim.gang]
            is_whole_gang = left == 0 and self.gangs[victim.gang] > 1
            spared = after + ([pod for pod in victims if pod.gang == victim.gang] if is_whole_gang else [victim])
            assert not (self.fits(spared, ask) and self.is_entitled(spared, ask))
        for resource in self.short([*self.pods, ask], ask):
            for path, each in self.queues.items():
                floor = min(each.guaranteed.get(resource, 0), self.used(self.pods, path, resource))
                # A gang that ran partly on borrowed room can only go whole.
                gangs = (
                    [pod for pod in victims if pod.gang == name]
                    for name in self.gangs
                    if not any(pod.gang == name for pod in after)
                )
                was_borrowing = any(self.used(after + pods, path, resource) > floor for pods in gangs)
                assert self.used(after, path, resource) >= floor or was_borrowing


@pytest.mark.parametrize("with_gangs", [False, True])
def test_every_preemption_keeps_the_laws_and_has_no_victim_to_spare(with_gangs):
    counts = Counter()
    for seed in range(SEEDS):
        world = World(seed, with_gangs)
        for leaf in world.leaves:
            ask = world.new_pod("ask", leaf)
            for host, names in preempted(world.plan([*world.pods, ask])).values():
                world.check(replace(ask, node=host), [pod for pod in world.pods if pod.name in names])
                counts[min(len(names), 2)] += 1
    assert counts[1] > SEEDS / 5 and counts[2] > SEEDS / 20, "the worlds must call for preemption"


def test_repeated_passes_end_with_no_more_evictions():
    evicted = 0
    for seed in range(SEEDS):
        world = World(seed, with_gangs=False)
        pods = world.pods + [world.new_pod(f"ask{n}", world.rng.choice(world.leaves)) for n in range(10)]
        for _ in range(12):
            plan = world.plan(pods)
            moved = placed(plan) | {name: host for name, (host, _) in preempted(plan).items()}
            victims = [name for _, names in preempted(plan).values() for name in names]
            # A pod that was promised the room of others' victims binds once they are gone.
            waits = (each for each in plan["pending"] if "that are leaving" in each["why"])
            moved |= {each["pod"].removeprefix("default/"): each["why"].rpartition(" ")[2] for each in waits}
            if not moved:
                break
            evicted += len(victims)
            assert sum(pod.budgeted for pod in pods if pod.name in victims) <= world.allowed
            # Each victim's controller replaces it at once.
            pods = [replace(pod, node=None if pod.name in victims else moved.get(pod.name, pod.node)) for pod in pods]
            assert all(world.fits(pods, pod) for pod in pods if pod.node), seed
        else:
            pytest.fail(f"world {seed} goes round in circles")
    assert evicted > SEEDS / 2
