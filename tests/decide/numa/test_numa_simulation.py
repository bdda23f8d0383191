"""Arrivals, departures, restarts, and late, lost or repeated reports, against stand-in kubelets.

The stand-in shares berthd's admission model, so this tests the ledger; the kubelet's own answers test the model.
Pods in flight are admitted in any order. Only what no scheduler could foresee is left out: once a pod is bound, its
kubelet sees it before a deletion, or another scheduler's pod, that comes later.
"""

import json
import random
from collections import Counter

from berthd.decide.fit import fit_for
from berthd.model.formats.cpuset import format_cpuset
from berthd.model.formats.times import format_time
from berthd.model.pod import Pod
from tests.support.admitting import SimulatedKubelet
from tests.support.numa_world import World, parsed
from tests.support.objects import node
from tests.support.topology import GPU, cpus_of, node_topology, numatopology, pod_of

ZONES = [
    {"id": zone, "resources": {"memory": {"allocatable": "16Gi", "free": "16Gi"}, GPU: {"allocatable": 2, "free": 2}}}
    for zone in range(4)
]


def with_allocations(kubelet, now):
    return kubelet.node_topology(now)


def with_uids(kubelet, now):
    report = kubelet.node_topology(now)
    del report["spec"]["podAllocations"]
    return report


def unlisted(kubelet, now):
    report = with_uids(kubelet, now)
    del report["spec"]["podUids"]
    return report


def volcano(kubelet, now):
    allocations = [
        {"uid": uid, "containerAllocations": [{"name": "app", "allocations": {"cpu": format_cpuset(holding.cpus)}}]}
        for uid, holding in kubelet.holdings.items()
        if holding.cpus
    ]
    free = format_cpuset(kubelet.free.cpus | kubelet.machine.reserved)
    cpus = cpus_of(len(kubelet.machine.zone_ids), 12)
    return numatopology(kubelet.node, free, cpus=cpus, resReserved={"cpu": "2"}, podAllocations=allocations)


def fingerprinted(kubelet, now):
    return kubelet.counts()


def bare_counts(kubelet, now):
    report = kubelet.counts()
    del report["attributes"][-1]
    report["metadata"]["managedFields"] = [{"manager": "exporter", "time": format_time(now)}]
    return report


NODES = {
    # name: (report, zones, policy, scope, with memory and GPUs, takes pods of any shape)
    "a": (with_allocations, 2, "single-numa-node", "container", True, True),
    "b": (with_allocations, 4, "restricted", "pod", True, True),
    "c": (with_allocations, 2, "best-effort", "container", True, True),
    "d": (with_allocations, 4, "restricted", "container", False, True),
    "e": (with_uids, 2, "single-numa-node", "pod", True, False),
    "f": (unlisted, 2, "single-numa-node", "container", False, False),
    "g": (volcano, 2, "single-numa-node", "container", False, False),
    "h": (fingerprinted, 2, "single-numa-node", "container", True, False),
    "i": (bare_counts, 2, "single-numa-node", "container", False, False),
}


class Simulation:
    def __init__(self, seed, names=tuple(NODES)):
        self.random, self.world, self.counts = random.Random(seed), World(), Counter()
        self.kubelets, self.rejected = {}, []
        self.in_flight, self.unannounced, self.running, self.terminating, self.released, self.on_the_way = (
            {name: [] for name in names} for _ in range(6)
        )
        for name in names:
            _, zones, policy, scope, more, _ = NODES[name]
            settings = {"policy": policy, "scope": scope, "zones": ZONES[:zones] if more else []}
            first = node_topology(name, cpus=cpus_of(zones, 12), reservedCpus="0-1", **settings)
            self.kubelets[name] = SimulatedKubelet(json.dumps(first).encode())
            self.world.put(node(name, 512, "1Ti", resources={GPU: "64"}), self.report(name))

    def report(self, name):
        return NODES[name][0](self.kubelets[name], self.world.now)

    def new_pod(self, name):
        choose, any_shape = self.random.choice, NODES[name][5]
        containers = [{"name": "app", "cpu": choose([1, 2, 2, 3, 4, 4, 6, 8, 14]), "memory": choose(["1Gi", "6Gi"])}]
        if self.random.random() < 0.2:
            containers[0]["extra"] = {GPU: choose("12")}
        if any_shape and self.random.random() < 0.3:
            role = choose([{"init": True}, {"init": True, "sidecar": True}, {}])
            containers.insert(0, {"name": "first", "cpu": choose([1, 2, 6, "500m"]), **role})
        self.counts["made"] += 1
        made = pod_of(f"p{self.counts['made']}", containers)
        made["spec"]["nodeSelector"] = {"kubernetes.io/hostname": name}
        return made

    def arrive(self, name):
        for verdict in self.world.schedule(*(self.new_pod(name) for _ in range(self.random.choice([1, 1, 3])))):
            self.counts["placed" if isinstance(verdict, Pod) else "refused"] += 1
            if isinstance(verdict, Pod):
                self.in_flight[name].append(verdict)

    def arrive_from_elsewhere(self, name):
        if NODES[name][0] in (unlisted, bare_counts):
            return  # after a restart, nothing would tell whether the report includes it
        while self.in_flight[name]:
            self.admit(name)
        made = self.new_pod(name)
        made["spec"] |= {"nodeName": name, "schedulerName": "other"}
        self.world.put(made)
        self.in_flight[name].append(parsed(made))

    def admit(self, name):
        if pod := self._any(self.in_flight[name]):
            reason = self.kubelets[name].admit(pod)
            self.unannounced[name].append((pod.name, reason))
            if reason and pod.shape.scheduler == "berthd":
                self.rejected.append((name, pod.name, reason))

    def announce(self, name):
        if status := self._any(self.unannounced[name]):
            if status[1]:
                self.world.update(status[0], phase="Failed", status_reason=status[1])
                self.world.delete(status[0])
            else:
                self.world.start(status[0])
                self.running[name].append(status[0])

    def delete(self, name):
        if pod := self._any(self.running[name]):
            self.world.update(pod, deleted_at=self.world.now + 30)
            self.terminating[name].append((pod, {each.uid for each in self.in_flight[name]}))

    def release(self, name):
        if leaving := self._any(self.terminating[name]):
            while any(each.uid in leaving[1] for each in self.in_flight[name]):
                self.admit(name)
            self.kubelets[name].release(f"uid-{leaving[0]}")
            self.released[name].append(leaving[0])

    def remove(self, name):
        if pod := self._any(self.released[name]):
            self.world.delete(pod)

    def write_report(self, name):
        self.on_the_way[name].append(self.report(name))

    def deliver_report(self, name):
        """Those that it overtakes are lost, and it may come again."""
        if waiting := self.on_the_way[name]:
            del waiting[: self.random.randrange(len(waiting))]
            self.world.put(waiting[0] if self.random.random() < 0.3 else waiting.pop(0))

    def restart(self, _):
        self.world.restart()

    def run(self, steps):
        weights = {self.arrive: 16, self.arrive_from_elsewhere: 2, self.admit: 18, self.announce: 18, self.delete: 10}
        weights |= {self.release: 12, self.remove: 12, self.write_report: 6, self.deliver_report: 6, self.restart: 0.3}
        for step in self.random.choices(list(weights), list(weights.values()), k=steps):
            step(self.random.choice(list(self.kubelets)))

    def settle(self):
        for name in self.kubelets:
            stages = (self.in_flight, self.unannounced, self.terminating, self.released)
            for waiting, step in zip(stages, (self.admit, self.announce, self.release, self.remove), strict=True):
                while waiting[name]:
                    step(name)
            self.world.now += 1  # the API server dates a report in whole seconds
            self.world.put(self.report(name))

    def compare_columns_with_verdicts(self):
        session = self.world.session()
        for cpus in (1, 4, 6, 14):
            fit = fit_for(session, parsed(pod_of("probe", [{"name": "app", "cpu": cpus, "memory": "1Gi"}])))
            for row, (sure, candidate) in enumerate(zip(fit.sure(), fit.candidates(), strict=True)):
                assert sure <= (fit.check(row) is None) <= candidate, (session.table.names[row], cpus)
                self.counts["sure"] += sure

    def _any(self, waiting):
        return waiting.pop(self.random.randrange(len(waiting))) if waiting else None


def test_no_placed_pod_is_rejected_and_the_ledger_ends_exact():
    simulation = Simulation(seed=1)
    for _ in range(10):
        for _ in range(10):
            simulation.run(100)
            simulation.compare_columns_with_verdicts()
        simulation.settle()
        for name, kubelet in simulation.kubelets.items():
            for resource in kubelet.machine.aligned:
                truth = list(kubelet.machine.by_zone(kubelet.free, resource))
                assert simulation.world.free(name, resource) == truth, (name, resource)
    assert simulation.rejected == []
    assert min(simulation.counts["placed"], simulation.counts["refused"], simulation.counts["sure"]) > 500
