"""A simulated day on shared nodes: berthd's own decisions, on a made-up cluster and a clock that moves by the minute.

Services follow recorded series of use, with seeded surges on top, and are replaced now and then as in a rollout.
Spark-like jobs of a driver and executors keep arriving, and replace the executors that they lose. Agents die and come
back. Reports hold five-minute means and the newest memory sample, and suppression throttles batch pods while the agent
lives. Pods start and end at once, and no API server or kubelet takes part.
"""

import csv
import gzip
import json
import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from itertools import count, islice

from msgspec.structs import replace

from berthd.decide.batch.pressure import pressure_on
from berthd.decide.eviction.budgets import Disruptions
from berthd.decide.fit import fit_for
from berthd.decide.relief import relieve
from berthd.explain.moves import plan_moves
from berthd.explain.plan import apply_batch_figures, finish, place_pending
from berthd.explain.preemptions import plan_preemptions
from berthd.model.batch.usage import NODE_METRICS, NewestSample, NodeUsage, summed
from berthd.model.formats.quantity import NANOS
from berthd.model.node import NODES, read_node
from berthd.model.pod import PODS, Pod, read_pod
from berthd.model.policy.load import parse_policy
from berthd.state.cache import Cache
from berthd.state.holds import Holds
from berthd.state.session import Session
from berthd.state.views import Memo
from tests.support.objects import SHARED, node, pod
from tests.support.usage import GI, batch_pod, executor

TRACE = SHARED / "traces/usage/google-2011-jobs.csv.gz"
POLICY = """
[batch]
enable = true

[relief]
enable = true
suppress_cpu_percent = 65

[load_aware]
enable = true

[[rescheduling.policies]]
name = "cool"
strategy = "hot-nodes"
threshold = 0.7
min_replicas = 1
owner_kinds = ["ReplicaSet", "Pod"]
"""
GENEROUS_POLICY = POLICY.replace(
    "[batch]\n", "[batch]\ncpu_reclaim_threshold_percent = 100\nmemory_reclaim_threshold_percent = 95\n"
).replace("[load_aware]\n", "[load_aware]\ncpu_threshold_percent = 100\nmemory_threshold_percent = 100\n")
"""Offers more than relief allows, so that only the fit check stands between placement and eviction."""

_START, _STEP_SECONDS, _WINDOW_STEPS = 1_800_000_000.0, 60, 5
_CAPACITY, _SYSTEM = (32_000, 128 * GI), (1000, 2 * GI)
_SERVICES_PER_NODE, _SERVICE_REQUEST = 6, (4000, 16 * GI)
_HOT_SHARE, _SILENT_SECONDS, _NOISE_SHARE = 0.7, 180, 0.01


@dataclass
class Running:
    """A pod, and what it would use if nothing held it back."""

    pod: Pod
    demand: tuple[int, int] = (0, 0)
    recent: deque = field(default_factory=lambda: deque(maxlen=_WINDOW_STEPS))
    job: "Job | None" = None
    series: list | None = None
    surge: tuple[int, int, int] = (0, 0, 0)
    """Millicores, bytes, and the step at which it ends."""
    least_of_services: tuple[int, int] = (0, 0)
    """The least that its node's services have used in any report from the last one before its placement on."""


@dataclass
class Job:
    work_left: float
    """In executor-minutes at full speed."""
    pods: set = field(default_factory=set)


def read_series(wanted):
    """One-day series of (CPU, memory) as shares of a request."""
    series = defaultdict(list)
    with gzip.open(TRACE, "rt") as file:
        for row in islice(csv.DictReader(file), wanted * 288):
            series[row["job"], row["day"]].append((float(row["cpu_pct"]) / 100, float(row["mem_pct"]) / 100))
    return list(series.values())


def _template(made):
    return read_pod(json.dumps(made).encode())


class Day:
    """`run` fills `counts`. Those whose names start with `harm` must stay at zero."""

    def __init__(self, nodes, seed, policy=POLICY):
        self.random, self.policy, self.counts = random.Random(seed), parse_policy(policy), Counter()
        self.cache, self.holds, self.memo = Cache(keeps_recent_use=True), Holds(), Memo()
        self.names, self.step, self.serial = [f"n{number:03}" for number in range(nodes)], 0, count()
        self.pods, self.jobs, self.pressures = {}, [], {}
        self.on_node = {name: {} for name in self.names}
        self.services_use = dict.fromkeys(self.names, _SYSTEM)
        self.services_when_reported = dict(self.services_use)
        self.dead_until, self.reported_at = {}, {}
        self.templates = {
            "web": _template(pod("web", 4, "16Gi", owner="web", priority=1000)),
            "driver": _template(batch_pod("driver", 1000, "4Gi", meta={"labels": {"spark-role": "driver"}})),
            "executor": _template(executor("executor", 2000, "8Gi")),
        }
        for name in self.names:
            self.cache.put(NODES, name, read_node(json.dumps(node(name, 32, "128Gi")).encode()))
        for position, series in enumerate(read_series(nodes * _SERVICES_PER_NODE)):
            self.bind(self.create("web", series=series), self.names[position % nodes])

    @property
    def now(self):
        return _START + self.step * _STEP_SECONDS

    def create(self, role, **state):
        key = f"default/{role}-{next(self.serial)}"
        made = self.pods[key] = Running(replace(self.templates[role], key=key, uid=key, created_at=self.now), **state)
        self.cache.put(PODS, key, made.pod)
        if made.job:
            made.job.pods.add(key)
        return made

    def bind(self, running, name):
        running.pod = replace(running.pod, node=name, phase="Running", ready=True, started_at=self.now)
        running.least_of_services = self.services_when_reported[name]
        self.on_node[name][running.pod.key] = running
        self.cache.put(PODS, running.pod.key, running.pod)

    def delete(self, key):
        running = self.pods.pop(key)
        self.on_node.get(running.pod.node, {}).pop(key, None)
        self.cache.put(PODS, key, None)
        if running.job:
            running.job.pods.discard(key)
        return running

    def lose(self, key):
        """Remove a pod, and do what its controller would. Returns the replacement."""
        if key not in self.pods:  # it went with its driver
            return None
        gone = self.delete(key)
        if gone.series:
            return self.create("web", series=gone.series, surge=gone.surge)
        if "driver" not in key:
            return self.create("executor", job=gone.job)
        self.counts["jobs lost with their driver"] += 1
        self.end(gone.job)
        return None

    def end(self, job):
        self.jobs.remove(job)
        for key in sorted(job.pods):
            self.delete(key)

    def session(self):
        return Session(self.holds.publish(self.cache.publish(self.now), self.now), self.policy, self.now, self.memo)

    def run(self, minutes):
        for self.step in range(minutes):
            self.churn()
            for name in self.names:
                self.run_node(name)
            self.relieve()
            self.place()
            if self.step % 10 == 9:
                self.reschedule()
        return self.counts

    def churn(self):
        chance, nodes = self.random.random, len(self.names)
        for job in [job for job in self.jobs if job.work_left <= 0]:
            self.counts["jobs finished"] += 1
            self.end(job)
        # There is always more batch work than room, so that every node is as full as berthd allows.
        while sum(1 for running in self.pods.values() if running.job and not running.pod.node) < nodes // 2:
            executors = self.random.randint(2, 12)
            self.jobs.append(job := Job(executors * self.random.uniform(15, 90)))
            for role in ("driver", *["executor"] * executors):
                self.create(role, job=job)
        for name in self.names:
            services = [running for running in self.on_node[name].values() if running.series]
            if chance() < 1 / 1500:
                self.dead_until[name] = self.step + self.random.randint(10, 120)
                self.counts["agent deaths"] += 1
            if services and chance() < 1 / 240:
                size = self.random.uniform(0.25, 0.5)
                surge = (int(_CAPACITY[0] * size), 0) if chance() < 0.5 else (0, int(_CAPACITY[1] * size))
                self.random.choice(services).surge = (*surge, self.step + self.random.randint(10, 60))
                self.counts["service surges"] += 1
            if services and chance() < 1 / 120:
                self.lose(self.random.choice(services).pod.key)

    def run_node(self, name):
        """Let a minute pass on one node, and push its report if its agent lives."""
        pods, is_alive = self.on_node[name], self.step >= self.dead_until.get(name, 0)
        batch = [running for running in pods.values() if running.job]
        for running in pods.values():
            if running.series:
                cpu_share, memory_share = running.series[self.step // 5 % len(running.series)]
                cpu, memory = running.surge[:2] if self.step < running.surge[2] else (0, 0)
                running.demand = (
                    int(cpu_share * _SERVICE_REQUEST[0]) + cpu,
                    int(memory_share * _SERVICE_REQUEST[1]) + memory,
                )
            else:
                running.demand = (200, 3 * GI) if "driver" in running.pod.key else (2000, 8 * GI)
        services = self.services_use[name] = summed([_SYSTEM, *(one.demand for one in pods.values() if one.series)])
        wanted = summed(running.demand for running in batch)
        percent = (self.policy.relief_pools.top.suppress_cpu_percent if is_alive else None) or 100
        speed = min(max(_CAPACITY[0] * percent / 100 - services[0], 10 * len(batch)) / max(wanted[0], 1), 1)
        for running in pods.values():
            cpu, memory = running.demand
            running.recent.append((int(cpu * speed) if running.job else cpu, memory))
            if running.job and "executor" in running.pod.key:
                running.job.work_left -= speed
        self.counts["batch CPU-minutes"] += wanted[0] * speed / 1000
        if not is_alive:
            if batch and services[1] + wanted[1] > _CAPACITY[1]:
                self.counts["minutes out of memory under a dead agent"] += 1
            return
        means = {key: _mean_nanos(running.recent) for key, running in pods.items()}
        system = _SYSTEM[0] * 10**6, _SYSTEM[1] * NANOS
        newest = NewestSample(_SYSTEM[1], {key: running.demand[1] for key, running in pods.items()}, services[0])
        total, batch_keys = summed([system, *means.values()]), tuple(running.pod.key for running in batch)
        usage = NodeUsage(name, self.now, system, total, system, pods=means, batch_pods=batch_keys)
        self.cache.push(NODE_METRICS, replace(usage, enforces=True, newest_sample=newest))
        self.reported_at[name], self.services_when_reported[name] = self.now, services
        for running in batch:
            running.least_of_services = tuple(map(min, running.least_of_services, services))

    def relieve(self):
        session = self.session()
        budgets = Disruptions(session)
        for state in session.states:
            name = state.node.name
            if self.reported_at.get(name) != self.now:
                continue
            pressure = self.pressures[name] = pressure_on(state, self.pressures.get(name), self.policy, self.now)
            for eviction in relieve(session, state, pressure, budgets).evictions if pressure else ():
                self.counts[f"evictions for {eviction.cause.event_reason}"] += 1
                if victim := self.pods.get(eviction.pod.key):
                    self.count_eviction(victim, for_cpu="cpu" in eviction.why)
                    self.lose(eviction.pod.key)
            left = [running.demand[1] for running in self.on_node[name].values() if running.job]
            if left and self.services_use[name][1] + sum(left) > _CAPACITY[1]:
                self.counts["harm: minutes out of memory beside batch pods"] += 1

    def count_eviction(self, victim, for_cpu):
        if victim.series:
            self.counts["harm: services evicted"] += 1
            return
        # A loop: the pod is evicted soon after its placement, for a resource whose use by services has hardly risen
        # at any time since.
        before, after = victim.least_of_services, self.services_use[victim.pod.node]
        line = 0 if for_cpu else 1
        has_grown = after[line] - before[line] > _CAPACITY[line] * _NOISE_SHARE
        if self.now - victim.pod.started_at <= 600 and not has_grown:
            self.counts["harm: evicted under the load that it was placed under"] += 1

    def place(self):
        session = self.session()
        finish(apply_batch_figures(session))
        placed, refused = finish(place_pending(session))
        for made in placed:
            running = self.pods[made.key]
            self.counts["batch pods placed" if running.job else "services placed"] += 1
            if running.job and self.now - self.reported_at.get(made.node, 0) > _SILENT_SECONDS:
                self.counts["harm: batch pods placed on silent nodes"] += 1
            self.bind(running, made.node)
        for waiting in refused:
            if self.pods[waiting.pod.key].series:
                self.counts["minutes of a service pending"] += 1
                if fit_for(_without_batch(session, self.pods), waiting.pod).fitting():
                    self.counts["harm: minutes of a service pending because of batch"] += 1
        for preemption in finish(plan_preemptions(session, refused))[0]:
            for key in preemption.victims:
                self.counts["preemptions"] += 1
                self.count_eviction(self.pods[key], for_cpu=False)
                self.lose(key)

    def reschedule(self):
        session = self.session()
        finish(apply_batch_figures(session))
        for move in finish(plan_moves(session, [])).moves:
            usage, is_service = session.state(move.source).usage, bool(self.pods[move.pod].series)
            self.counts["services moved" if is_service else "batch pods moved"] += 1
            of_services = summed([usage.system, *(use for key, use in usage.pods.items() if "web" in key)])
            shares = of_services[0] / 10**6 / _CAPACITY[0], of_services[1] / NANOS / _CAPACITY[1]
            if is_service and max(shares) <= _HOT_SHARE:
                self.counts["harm: services moved because of batch"] += 1
            self.bind(self.lose(move.pod), move.to)


def _mean_nanos(recent):
    cpu, memory = summed(recent)
    return cpu * 10**6 // len(recent), memory * NANOS // len(recent)


def _without_batch(session, pods):
    """The same cluster if there were no batch work, with reports to match."""
    other = session.fork()
    for row, state in enumerate(session.states):
        if usage := state.usage:
            kept = {key: use for key, use in usage.pods.items() if "web" in key}
            state = replace(state, usage=replace(usage, pods=kept, total=summed([usage.system, *kept.values()])))
        other.put(row, state.with_node(state.node))
        for charged in state.pods.values():
            if pods[charged.key].job:
                other.remove(charged)
    return other
