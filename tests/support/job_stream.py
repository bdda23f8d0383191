"""A stream of gangs and small jobs on a simulated clock, through the daemon's cache, planners and granting."""

import heapq
import json
import random
from dataclasses import dataclass

from msgspec.structs import replace

from berthd.actors.scheduler.starvation import Starvation
from berthd.decide.granting import Granted, grant
from berthd.decide.placement.cycle import Placed, schedule
from berthd.decide.queues.order import urgency
from berthd.decide.steps import Release
from berthd.explain.plan import finish
from berthd.model.formats.manifests import manifests_in
from berthd.model.pod import PODS
from berthd.model.policy.load import parse_policy
from berthd.state.cache import Cache
from berthd.state.holds import Holds
from berthd.state.session import Session
from berthd.state.views import Memo
from tests.support.gangs import GPU
from tests.support.objects import node
from tests.support.planning import NOW
from tests.support.queues import member, pod_group, tenant

GPUS_PER_NODE = 8


@dataclass
class Job:
    name: str
    pods: int
    gpus_per_pod: int
    arrives_at: float
    seconds: int
    deadline_seconds: int
    started_at: float | None = None
    promised_at: float | None = None
    """The expected start of its first reservation."""

    @property
    def gpu_seconds(self):
        return self.pods * self.gpus_per_pod * self.seconds

    def objects(self):
        spec = {"resources": {GPU: self.gpus_per_pod}, "age": NOW - self.arrives_at}
        spec |= {"activeDeadlineSeconds": self.deadline_seconds, "terminationGracePeriodSeconds": 0}
        if self.pods == 1:
            return [tenant(f"{self.name}-0", **spec)]
        return [
            pod_group(self.name, self.pods),
            *(member(f"{self.name}-{n}", self.name, **spec) for n in range(self.pods)),
        ]


def jobs(seed, count, nodes, load=1.1):
    """One job in six is a gang of whole nodes. Jobs run for 50 to 100% of their deadlines, and arrive at `load`."""
    rng, made = random.Random(seed), []
    for number in range(count):
        is_gang = rng.random() < 1 / 6
        pods, gpus = (rng.randint(2, nodes * 3 // 4), 8) if is_gang else (1, rng.choice((1, 1, 2, 4, 8)))
        seconds = rng.randint(600, 3600) if is_gang else rng.randint(120, 3600)
        made.append(Job(f"job{number}", pods, gpus, 0, seconds, int(seconds / rng.uniform(0.5, 1))))
    mean_gap, at = sum(job.gpu_seconds for job in made) / (nodes * GPUS_PER_NODE * load * count), NOW
    for job in made:
        job.arrives_at = at = at + 1 + int(rng.expovariate(1 / mean_gap))
    return made


class Simulation:
    """`in_order` is strict first-in first-out: only the oldest waiting job is ever tried."""

    def __init__(self, stream, nodes, policy="", in_order=False):
        self.jobs, self.nodes, self.now = {job.name: job for job in stream}, nodes, NOW
        self._policy, self._in_order = parse_policy(f'[scheduler]\nstrategy = "pack"\n{policy}'), in_order
        self._cache, self._holds, self._memo, self._starvation = Cache(), Holds(), Memo(), Starvation()
        self._events = [(job.arrives_at, job.name) for job in stream]
        self._put([node(f"n{n:03}", 64, resources={GPU: GPUS_PER_NODE}) for n in range(nodes)])

    def run(self):
        heapq.heapify(self._events)
        while self._events:
            self.now, name = heapq.heappop(self._events)
            job = self.jobs[name]
            if job.started_at is None:
                self._put(job.objects())
            for number in range(job.pods if job.started_at is not None else 0):
                self._cache.put(PODS, f"default/{name}-{number}", None)
            while self._pass():
                pass
        return self

    def utilization(self):
        """Return the share of the GPUs that was in use up to the last arrival, while work was always waiting."""
        end = max(job.arrives_at for job in self.jobs.values())
        busy = sum(job.gpu_seconds * min(max((end - job.started_at) / job.seconds, 0), 1) for job in self.jobs.values())
        return busy / ((end - NOW) * self.nodes * GPUS_PER_NODE)

    def _put(self, objects):
        for manifest in manifests_in(json.dumps(objects), "stream"):
            self._cache.put(manifest.kind, manifest.key, manifest.read())

    def _session(self):
        return Session(self._holds.publish(self._cache.publish(self.now), self.now), self._policy, self.now, self._memo)

    def _grant(self, transaction):
        granted = grant(self._session(), transaction)
        assert isinstance(granted, Granted), granted
        for step in transaction:
            if isinstance(step, Release):
                self._holds.release_reservation(step.hold_id)
        for _, hold in granted.holds:
            self._holds.take(hold)

    def _job_of(self, pod):
        return self.jobs[pod.name.rpartition("-")[0]]

    def _pass(self):
        if not self._in_order and (transaction := finish(self._starvation.reconcile(self._session()))):
            self._grant(transaction)
        session = self._session()
        if session.lent and (job := self._job_of(session.lent.placeholders[0])).promised_at is None:
            job.promised_at = session.lent.starts_at
        waiting = sorted(session.snapshot.unplaced.values(), key=urgency)
        decisions = list(schedule(session, waiting[:1] if self._in_order else waiting))
        for decision in decisions:
            if isinstance(decision, Placed):
                self._start(session, decision)
            else:
                self._starvation.record_waiting(session, decision)
        return any(isinstance(decision, Placed) for decision in decisions)

    def _start(self, session, decision):
        self._grant(decision.transaction)
        self._starvation.record_placed(session, list(decision.pods))
        for pod in decision.pods:
            self._cache.put(PODS, pod.key, replace(pod, binding=False, phase="Running", started_at=self.now))
        job = self._job_of(decision.pods[0])
        job.started_at = self.now
        heapq.heappush(self._events, (self.now + job.seconds, job.name))
