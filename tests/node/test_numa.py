"""berthd's NUMA model and its ledger against the real kubelet."""

import json
import random
from collections import Counter

import pytest

from tests.node import pods
from tests.node.machine import NODE, LabNode, scheduling_refusal, until
from tests.support.numa_world import parsed

PLACEMENTS = 50
"""For each of the kubelet's four configurations."""
FORCED = 3
ALLOCATABLE_MILLI = 7000
REJECTIONS = ("TopologyAffinityError", "SMTAlignmentError", "UnexpectedAdmissionError")
_NEVER_MOUNTS = {"name": "absent", "configMap": {"name": "absent"}}


class Churn:
    """Seeded arrivals and departures.

    Starting containers is most of the cost under emulation, so two pods in three wait for a volume that never comes.
    The kubelet admits those and assigns their CPUs like any other; its checkpoint then stands for their cpusets.
    """

    def __init__(self, cluster, node, seed, whole_cores):
        self.cluster, self.node, self.random = cluster, node, random.Random(seed)
        self.sizes = (2, 2, 2, 2, 2, 4, 1) if whole_cores else (1, 1, 1, 1, 2, 2, 3)
        self.counts, self.live = Counter(), {}

    def container(self, name, cpus, work=pods.IDLE):
        memory = self.random.choice(("64Mi", "64Mi", "200Mi", "200Mi", "700Mi", "1500Mi"))
        return pods.container(name, {"limits": {"cpu": str(cpus), "memory": memory}}, work)

    def new_pod(self, cpus=None):
        self.counts["made"] += 1
        init, kind = [], "plain" if cpus else self.random.choice(("plain", "plain", "plain", "init", "sidecar", "both"))
        cpus = cpus or self.random.choice(self.sizes)
        if kind in ("sidecar", "both"):
            init.append(
                self.container("side", self.random.choice(("100m", self.sizes[0]))) | {"restartPolicy": "Always"}
            )
        if kind in ("init", "both"):
            init.append(self.container("init", self.random.choice(self.sizes), "true"))
        made = pods.pod(f"p{self.counts['made']}", self.container("c0", cpus), initContainers=init)
        if self.random.random() < 2 / 3:
            made["spec"]["volumes"] = [_NEVER_MOUNTS]
            made["spec"]["containers"][0]["volumeMounts"] = [{"name": "absent", "mountPath": "/absent"}]
        return made

    def settled(self):
        """Returns the pods once none is on its way in or out."""
        found = self.cluster.pods()
        for name, pod in found.items():
            assert pod["status"].get("reason") not in REJECTIONS, f"the kubelet rejected {name}: {pod}"
        return [found] if all(map(_is_at_rest, found.values())) else None

    def round(self):
        leaving = [name for name in self.live if self.random.random() < 0.75]
        for name in leaving:
            self.cluster.delete("pods", name, grace=None)
            del self.live[name]
        self.counts["departures"] += len(leaving)
        if self.random.random() < 0.6:  # otherwise the arrivals race with the departures
            until(self.settled, "departures")
        self.cluster.create_all([self.new_pod() for _ in range(self.random.choice((1, 1, 2, 3, 4, 5)))])
        self.absorb()

    def absorb(self):
        """Checks the pods that were placed and deletes the others. Returns why those were refused."""
        refusals = []
        while True:
            (found,) = until(self.settled, "the pods to be admitted or refused")
            waiting = [pod for pod in found.values() if "nodeName" not in pod["spec"]]
            for name in sorted(found.keys() - self.live.keys()):
                if "nodeName" in found[name]["spec"]:
                    self.check_cpusets(found[name])
                    self.live[name] = found[name]
            if not waiting:
                return refusals
            for pod in waiting:
                refusals.append(scheduling_refusal(pod)["message"])
                self.cluster.delete("pods", pod["metadata"]["name"], grace=None)

    def check_cpusets(self, pod):
        name, predicted = pod["metadata"]["name"], pods.prediction_of(pod)["cpusets"]
        if "volumes" in pod["spec"]:
            entries = json.loads(self.node.run("cat /var/lib/kubelet/cpu_manager_state"))["entries"]
            real = entries[pod["metadata"]["uid"]]
        else:
            real = {part: until(lambda part=part: self.cluster.logs(name, part), "a log").strip() for part in predicted}
            self.counts["ran"] += 1
        self.counts["placements"] += 1
        self.counts["as predicted"] += real == predicted

        def is_uncertain():
            return pods.prediction_of(self.cluster.get("pods", name)).get("uncertain")

        if real != predicted:
            until(is_uncertain, f"{name}, which got {real} and not {predicted}, to be marked uncertain", 60)
        if not is_uncertain():
            self.counts["certain"] += 1

    def force_a_refused_pod(self):
        """On a node at rest, a pod that berthd refuses for its zones is rejected by the kubelet, for that reason."""
        requested_milli = sum(parsed(pod).shape.requests["cpu"] for pod in self.live.values())
        cpus = (ALLOCATABLE_MILLI - requested_milli) // 1000  # all that is left, which seldom lies in one zone
        if cpus < 2:
            return
        self.cluster.create(probe := self.new_pod(cpus))
        reasons = [reason for message in self.absorb() for reason in REJECTIONS if reason in message]
        if reasons:
            probe["metadata"]["name"], probe["spec"]["nodeName"] = "forced", NODE
            self.cluster.create(probe)
            status = until(
                lambda: "startTime" in (now := self.cluster.get("pods", "forced")["status"]) and now, "forced"
            )
            assert (status["phase"], status.get("reason")) == ("Failed", reasons[0]), probe
            self.cluster.delete("pods", "forced")
            self.counts["forced"] += 1


def _is_at_rest(pod):
    if "deletionTimestamp" in pod["metadata"]:
        return False
    if "nodeName" not in pod["spec"]:
        return (scheduling_refusal(pod) or {}).get("reason") == "Unschedulable"
    return "startTime" in pod["status"] if "volumes" in pod["spec"] else pod["status"]["phase"] == "Running"


@pytest.fixture(scope="module")
def kubelet_is_restored():
    yield
    LabNode().configure_kubelet()


@pytest.mark.parametrize(
    ("policy", "scope", "whole_cores"),
    [
        ("single-numa-node", "container", False),
        ("single-numa-node", "pod", True),
        ("restricted", "container", True),
        ("restricted", "pod", False),
    ],
)
def test_the_kubelet_rejects_no_placed_pod_and_every_refused_one(
    kubelet_is_restored, cluster, node, figure, policy, scope, whole_cores
):
    options = {"full-pcpus-only": "true"} if whole_cores else {}
    node.configure_kubelet(topologyManagerPolicy=policy, topologyManagerScope=scope, cpuManagerPolicyOptions=options)
    node.wait_reported(policy, scope)
    churn = Churn(cluster, node, f"{policy} {scope}", whole_cores)
    while churn.counts["placements"] < PLACEMENTS or churn.counts["forced"] < FORCED:
        churn.round()
        if churn.counts["forced"] < FORCED * churn.counts["placements"] / PLACEMENTS:
            churn.force_a_refused_pod()
    figure(f"{policy}, scope {scope}, {options}: {dict(churn.counts)}")
    assert churn.counts["certain"], "no prediction was put to the test"
