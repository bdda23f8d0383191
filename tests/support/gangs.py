"""Generated gangs, a check of their plans that shares no code with berthd, and an exact solver."""

import random
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tests.support.objects import node
from tests.support.planning import placed
from tests.support.queues import member, pod_group, preempted, tenant

GPU = "nvidia.com/gpu"
REQUIRED = "kueue.x-k8s.io/podset-required-topology"
PREFERRED = "kueue.x-k8s.io/podset-preferred-topology"
GANG_PRIORITY = 10


def members(group, count, cpu=1, **more):
    return [member(f"{group}{n}", group, cpu, **more) for n in range(count)]


def annotated(pods, annotations):
    for pod in pods:
        pod["metadata"]["annotations"] = pod["metadata"].get("annotations", {}) | annotations
    return pods


def pod_affinity(side, key, **labels):
    term = {"topologyKey": key, "labelSelector": {"matchLabels": labels}}
    return {side: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


@dataclass
class Host:
    name: str
    rack: str
    pool: str
    size: tuple
    """CPUs and GPUs."""


@dataclass
class Task:
    name: str
    size: tuple
    pool: str | None = None
    role: str = "worker"
    host: str | None = None
    priority: int = GANG_PRIORITY


@dataclass
class Puzzle:
    hosts: list = field(default_factory=list)
    running: list = field(default_factory=list)
    members: list = field(default_factory=list)
    minimum: int = 0
    min_leaders: int = 0
    one_rack: bool = False
    apart: bool = False
    """No two members share a node."""

    def objects(self):
        made = [
            node(host.name, host.size[0], labels={"rack": host.rack, "pool": host.pool}, resources={GPU: host.size[1]})
            for host in self.hosts
        ]
        made.append(pod_group("g", self.minimum, minTaskMember={"leader": self.min_leaders}))
        for task in self.running:
            made.append(tenant(task.name, cpu=task.size[0], on=task.host, **_spec(task)))
        apart = {"affinity": pod_affinity("podAntiAffinity", "kubernetes.io/hostname", job="g")} if self.apart else {}
        pods = [
            member(task.name, "g", task.size[0], task=task.role, labels={"job": "g"}, **_spec(task), **apart)
            for task in self.members
        ]
        return made + annotated(pods, {REQUIRED: "rack"} if self.one_rack else {})

    def is_solved_by(self, plan):
        """Return whether the plan gives the gang room. A plan that does so invalidly fails an assertion."""
        nodes = placed(plan) | {name: host for name, (host, _) in preempted(plan).items()}
        victims = {name for _, names in preempted(plan).values() for name in names}
        if not nodes:
            assert not victims
            return False
        hosts, chosen = {host.name: host for host in self.hosts}, [task for task in self.members if task.name in nodes]
        assert len(chosen) >= self.minimum and sum(task.role == "leader" for task in chosen) >= self.min_leaders
        assert all(task.pool in (None, hosts[nodes[task.name]].pool) for task in chosen)
        assert not self.one_rack or len({hosts[name].rack for name in nodes.values()}) == 1
        assert not self.apart or len(set(nodes.values())) == len(nodes)
        free = {host.name: np.array(host.size) for host in self.hosts}
        for task in chosen + [task for task in self.running if task.name not in victims]:
            free[task.host or nodes[task.name]] -= task.size
        assert all((amounts >= 0).all() for amounts in free.values())
        for task in self.running:
            if task.name in victims:
                assert task.priority < GANG_PRIORITY
                assert (free[task.host] < task.size).any() or len(chosen) > self.minimum, "a needless victim"
        return True

    def has_solution(self):
        """Solve it as an integer program, with a variable for each member and node."""
        from scipy.optimize import LinearConstraint, milp

        for rack in {host.rack for host in self.hosts} if self.one_rack else [None]:
            hosts = [host for host in self.hosts if rack in (None, host.rack)]
            allowed = np.array([[task.pool in (None, host.pool) for host in hosts] for task in self.members], float)
            per_member, per_host = np.kron(np.eye(len(self.members)), np.ones(len(hosts))), np.eye(len(hosts))
            leaders = np.array([task.role == "leader" for task in self.members], float)
            rules = [
                LinearConstraint(per_member, 0, 1),
                LinearConstraint(per_member.sum(axis=0), self.minimum),
                LinearConstraint(leaders @ per_member, self.min_leaders),
                LinearConstraint(np.tile(per_host, len(self.members)), 0, 1 if self.apart else np.inf),
            ]
            for resource in (0, 1):
                taken = Counter()
                for task in self.running:
                    taken[task.host] += task.size[resource] if task.priority >= GANG_PRIORITY else 0
                sizes = np.array([task.size[resource] for task in self.members])
                room = [host.size[resource] - taken[host.name] for host in hosts]
                rules.append(LinearConstraint(np.kron(sizes, per_host), 0, room))
            if milp(np.zeros(allowed.size), constraints=rules, integrality=1, bounds=(0, allowed.ravel())).success:
                return True
        return False


def _spec(task):
    selector = {"nodeSelector": {"pool": task.pool}} if task.pool else {}
    return {"priority": task.priority, "resources": {GPU: task.size[1]} if task.size[1] else None, **selector}


def split_exactly(rng, total, sizes):
    """Return sizes that add up to exactly the total."""
    while True:
        parts = []
        while sum(parts) < total:
            parts.append(rng.choice(sizes))
        if sum(parts) == total:
            return parts


def planted(seed, nodes_per_rack, racks=1, selectors=False, preemption=False):
    """Return a gang that takes every usable GPU of one rack. The other racks have as many, split otherwise."""
    rng, puzzle = random.Random(seed), Puzzle(one_rack=racks > 1)
    home = rng.randrange(racks)
    for rack in range(racks):
        for number in range(nodes_per_rack):
            host = Host(f"n{rack}-{number}", f"r{rack}", rng.choice("abc"), (64, 8))
            puzzle.hosts.append(host)
            usable = rng.choice((8, 8, 8, 7, 6, 5))
            if usable < 8:
                puzzle.running.append(Task(f"fixed-{host.name}", (4, 8 - usable), host=host.name, priority=99))
            for at, gpus in enumerate(split_exactly(rng, usable, (1, 2, 3, 4)) if preemption else ()):
                if rng.random() < 0.8:
                    filler = Task(f"low-{host.name}-{at}", (4, gpus), host=host.name, priority=rng.randrange(3))
                    puzzle.running.append(filler)
            for gpus in split_exactly(rng, usable, (2, 3, 3, 4, 5)) if rack == home else ():
                pool = host.pool if selectors and rng.random() < 0.3 else None
                puzzle.members.append(Task("", (gpus * rng.choice((4, 7)), gpus), pool))
    rng.shuffle(puzzle.members)
    for number, task in enumerate(puzzle.members):
        task.name = f"g{number}"
    puzzle.minimum = len(puzzle.members)
    return puzzle


def small(seed):
    """Return a small gang that may or may not fit."""
    rng = random.Random(seed)
    puzzle = Puzzle(one_rack=rng.random() < 0.4, apart=rng.random() < 0.15)
    for number in range(rng.randint(2, 6)):
        host = Host(f"n{number}", rng.choice("rs"), rng.choice("ab"), (rng.choice((8, 12)), rng.choice((4, 8, 8))))
        puzzle.hosts.append(host)
        for at in range(rng.randint(0, 2)):
            size = rng.randint(1, 3), rng.randint(0, 2)
            puzzle.running.append(Task(f"run{number}-{at}", size, host=host.name, priority=rng.choice((0, 1, 99, 99))))
    sizes = [(rng.randint(1, 5), rng.randint(0, 5)) for _ in range(rng.randint(1, 5))]
    for number in range(rng.randint(2, 2 * len(puzzle.hosts) + 1)):
        pool, role = rng.choice((None, None, None, "a", "b")), rng.choice(("worker", "worker", "leader"))
        puzzle.members.append(Task(f"g{number}", rng.choice(sizes), pool, role))
    puzzle.minimum = max(2, len(puzzle.members) - rng.choice((0, 0, 1, 2)))
    puzzle.min_leaders = min(rng.randint(0, 2), sum(task.role == "leader" for task in puzzle.members))
    return puzzle
