"""A made-up load that keeps a small cluster over-subscribed, and an audit of everything that happens to it.

Four pools of nodes each stress one limit: `plain` the nodes' room, `numa` their zones, `capped` a queue's maximum, and
`guarded` a disruption budget that stands in the way of preemption. There are always more pods than fit. So a limit that
berthd loses track of shows as over-commitment, and a hold that it leaks shows as room that is never filled.
"""

import random
import threading
from collections import Counter
from contextlib import suppress
from http.client import HTTPException
from itertools import count

from tests.support.api import ApiError
from tests.support.checks import overcommitted, requests_of, takes_room
from tests.support.objects import node, pod
from tests.support.waiting import eventually

POLICY = '[queues]\nfile = "queues.yaml"\n'
FILES = {
    "queues.yaml": """
partitions:
- name: default
  queues:
  - name: root
    submitacl: "*"
    queues:
    - {name: capped, resources: {max: {vcore: "5"}}}
    - {name: default, properties: {preemption.delay: 1s}}
    - {name: owed, resources: {guaranteed: {vcore: "8"}}, properties: {preemption.delay: 1s}}
"""
}

_NODE_CPUS = {"plain": 8, "numa": 16, "capped": 16, "guarded": 4}
_NODES = {"plain": 8, "numa": 3, "capped": 1, "guarded": 2}
_PODS_PER_ZONE = 3
_QUEUE_MAXIMUM_CPUS = 5
_GUARDED, _MUST_STAY, _CLAIMANTS = 8, 5, 5
ROOM = {"plain": 8 * 8, "numa": 3 * 2 * _PODS_PER_ZONE, "capped": _QUEUE_MAXIMUM_CPUS}
"""Pods that fit, by role. A NUMA node has 14 CPUs for pods of 2, but each of its zones holds only three."""


class Churn:
    """Use it in a `with`, and start berthd with `POLICY` and `FILES`."""

    def __init__(self, cluster, kubelet, pods_per_second=20):
        self.cluster, self.kubelet, self.pause_seconds = cluster, kubelet, 1 / pods_per_second
        self.violations = []
        self.binds = 0
        """How many pods have been seen to get a node."""
        self._pods, self._lock = {}, threading.Lock()
        self._expected, self._owed = set(), []
        self._numbers, self._chance = count(), random.Random(1)
        self._paused, self._closed, self._hang_up = threading.Event(), threading.Event(), lambda: None
        self._auditor, self._churner = threading.Thread(target=self._audit, daemon=True), None

    def __enter__(self):
        self.cluster.start_controllers("disruption")
        self.nodes = {pool: [self._add_node(pool) for _ in range(number)] for pool, number in _NODES.items()}
        budget = {"minAvailable": _MUST_STAY, "selector": {"matchLabels": {"role": "guarded"}}}
        header = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "guard"}}
        self.cluster.create({**header, "spec": budget})
        self.cluster.create_all([self._pod("guarded", on=self.nodes["guarded"][i % 2]) for i in range(_GUARDED)])
        self._auditor.start()
        return self

    def __exit__(self, *_):
        self._pause()
        self._closed.set()
        while self._auditor.is_alive():
            self._hang_up()
            self._auditor.join(0.1)

    def start(self):
        """Submit a burst, and from then on replace one running pod after another."""
        burst = [self._pod(role) for role, room in ROOM.items() for _ in range(room + 4)]
        self._expected |= {made["metadata"]["name"] for made in self.cluster.create_all(burst)}
        self.resume()

    def resume(self):
        self._paused.clear()
        self._churner = threading.Thread(target=self._churn, daemon=True)
        self._churner.start()

    def wait_for_binds(self, more=10, timeout=90):
        target = self.binds + more
        eventually(lambda: self.binds >= target, f"{more} more binds", timeout)

    def claim(self):
        """Submit pods that are entitled to more of the guarded pool than its budget can give."""
        self.cluster.create_all([self._pod("claimant") for _ in range(_CLAIMANTS)])

    def withdraw_claim(self):
        self.cluster.call("DELETE", "/api/v1/namespaces/default/pods?labelSelector=role=claimant&gracePeriodSeconds=0")
        evicted = _GUARDED - len(self.cluster.list("pods", labelSelector="role=guarded"))
        self.cluster.create_all([self._pod("guarded") for _ in range(evicted)])
        eventually(lambda: len(self.cluster.bound(labelSelector="role=guarded")) == _GUARDED, "the evicted to return")

    def replace_node(self):
        """Its pods stay behind for a while, as they do until the pod garbage collector gets to them."""
        self.cluster.delete("nodes", self.nodes["plain"].pop(0))
        self.nodes["plain"].append(self._add_node("plain"))

    def check(self, leader):
        """After `claim`: see the leader bind, stop churning, wait for the one right outcome, and fail on any fault."""
        eventually(lambda: leader.status()["leader"], "it to lead")
        self.wait_for_binds()
        self._pause()
        self._create_owed()
        eventually(lambda: self.violations or self._is_settled(leader), "every pool to be exactly full")
        assert self.violations == [], self.violations
        eventually(lambda: not any(holds_of(leader).values()), "the last hold to end")
        assert self._auditor.is_alive(), "the audit failed"
        faults = self.violations + overcommitted(self.cluster)
        assert faults == [], faults
        announced = Counter(event["regarding"]["uid"] for event in self.cluster.events(reason="Scheduled"))
        assert [uid for uid, times in announced.items() if times > 1] == [], "pods were bound twice"

    def _is_settled(self, leader):
        pods = self.cluster.list("pods")
        nodes = {name for names in self.nodes.values() for name in names}
        for orphan in [each for each in pods if takes_room(each) and each["spec"]["nodeName"] not in nodes]:
            self._replace(orphan, grace=0)
            raise AssertionError("a pod outlived its node")
        assert self._expected <= {each["metadata"]["name"] for each in pods}, "pods were lost"
        assert not any("deletionTimestamp" in each["metadata"] for each in pods), "pods are still terminating"
        running = Counter(_role(each) for each in pods if each["status"]["phase"] == "Running")
        assert running == Counter(**ROOM, guarded=_MUST_STAY, claimant=_GUARDED - _MUST_STAY), (
            f"{dict(running)} run; berthd holds {holds_of(leader)} and says {leader.status()['pending']}"
        )
        silent = [each["metadata"]["name"] for each in pods if not each["status"].get("conditions")]
        assert silent == [], f"{silent} wait with no reason given"
        return True

    # The load.

    def _add_node(self, pool):
        name = f"{pool}-{next(self._numbers)}"
        if pool == "numa":
            spec = {
                "kubelet": {"topologyPolicy": "single-numa-node", "topologyScope": "container", "cpuPolicy": "static"},
                "cpus": [{"id": cpu, "core": cpu, "socket": cpu // 8, "zone": cpu // 8} for cpu in range(16)],
                "reservedCpus": "0,8",
                "freeCpus": "1-7,9-15",
                "podUids": [],
            }
            header = {"apiVersion": "berthd.io/v1alpha1", "kind": "NodeTopology", "metadata": {"name": name}}
            self.kubelet.enforce({**header, "spec": spec})
        self.cluster.create(node(name, cpu=_NODE_CPUS[pool], memory="256Gi", labels={"pool": pool}))
        return name

    def _pod(self, role, on=None):
        number, aligned = next(self._numbers), role == "numa"
        queue = {"capped": "root.capped", "claimant": "root.owed"}.get(role, "root.default")
        application = f"{role}-{number // 20}"  # Ever new names and shapes, for any cache that never forgets.
        return pod(
            f"{role}-{number}",
            cpu=2 if aligned else 1,
            memory=f"{100 + number // 20 % 1000}Mi",
            on=on,
            guaranteed=aligned,
            owner=application,
            meta={"labels": {"role": role, "queue": queue, "applicationId": application}},
            nodeSelector={"pool": "guarded" if role == "claimant" else role},
        )

    def _churn(self):
        while not self._paused.wait(self.pause_seconds):
            with self._lock:
                running = [each for each in self._pods.values() if each["status"]["phase"] == "Running"]
            running = [each for each in running if each["metadata"]["name"] in self._expected]
            with suppress(ApiError):  # The API server may be down.
                self._create_owed()
                if running:
                    self._replace(self._chance.choice(running), grace=self._chance.choice((0, 30)))

    def _replace(self, old, grace):
        self._expected.discard(old["metadata"]["name"])
        self._owed.append(self._pod(_role(old)))
        self.cluster.delete("pods", old["metadata"]["name"], grace)
        self._create_owed()

    def _create_owed(self):
        while self._owed:
            if not self.cluster.get("pods", self._owed[0]["metadata"]["name"]):
                self.cluster.create(self._owed[0])
            self._expected.add(self._owed.pop(0)["metadata"]["name"])

    def _pause(self):
        self._paused.set()
        if self._churner is not None:
            self._churner.join()

    # The audit. A watch shows every state that the pods went through, in the order of etcd.

    def _audit(self):
        while not self._closed.is_set():
            try:
                listing = self.cluster.call("GET", "/api/v1/pods")
                with self._lock:
                    self._pods = {each["metadata"]["uid"]: each for each in listing["items"]}
                for each in filter(takes_room, listing["items"]):
                    self._check_bind(each)
                with self.cluster.watch("pods", resourceVersion=listing["metadata"]["resourceVersion"]) as opened:
                    events, self._hang_up = opened
                    for event in events:
                        if event["type"] != "ERROR":
                            self._observe(event["object"], event["type"] == "DELETED")
            except (ApiError, OSError, HTTPException):
                self._closed.wait(0.2)

    def _observe(self, changed, gone):
        uid = changed["metadata"]["uid"]
        with self._lock:
            before = self._pods.pop(uid, None)
            if not gone:
                self._pods[uid] = changed
        if not gone and takes_room(changed) and not (before and takes_room(before)):
            self.binds += 1
            self._check_bind(changed)
        # A pod that is being deleted ends as Failed too, but with no reason.
        if changed["status"]["phase"] == "Failed" and "reason" in changed["status"] and not gone:
            self.violations.append(f"the kubelet refused {changed['metadata']['name']}: {changed['status']}")
        if _role(changed) == "guarded" and (gone or "deletionTimestamp" in changed["metadata"]):
            left = [each for each in self._pods.values() if _role(each) == "guarded" and takes_room(each)]
            if sum("deletionTimestamp" not in each["metadata"] for each in left) < _MUST_STAY:
                self.violations.append(f"evicting {changed['metadata']['name']} broke the budget")

    def _check_bind(self, bound):
        name, where = bound["metadata"]["name"], bound["spec"]["nodeName"]
        placed = list(filter(takes_room, self._pods.values()))
        beside = [each for each in placed if each["spec"]["nodeName"] == where]
        if sum(requests_of(each)["cpu"] for each in beside) > _NODE_CPUS.get(where.partition("-")[0], 1):
            self.violations.append(f"{name} over-committed the node {where}")
        if sum(_role(each) == "capped" for each in placed) > _QUEUE_MAXIMUM_CPUS:
            self.violations.append(f"{name} found the queue over its maximum")
        if _role(bound) == "numa" and len(beside) > 2 * _PODS_PER_ZONE:
            self.violations.append(f"{name} over-committed a zone of {where}")


def holds_of(daemon):
    return {kind: daemon.status()["holds"][kind] for kind in ("binds", "evictions", "reservations")}


def _role(of):
    return of["metadata"]["labels"]["role"]
