import json
import random

import pytest

from berthd.model.formats.errors import BadInput
from berthd.model.topology import REPORT_KINDS
from berthd.model.topology.node_resource import fingerprint_of
from berthd.model.topology.report import Supply, TopologyPolicy
from tests.support.objects import node
from tests.support.planning import plan_of
from tests.support.topology import GPU, aligned, cpus_of, node_topology, numatopology, zone_counts

COUNTS = {"cpu": [(8, 7, 7), (8, 8, 8)]}
KATALYST = {
    "apiVersion": "node.katalyst.kubewharf.io/v1alpha1",
    "kind": "CustomNodeResource",
    "metadata": {"name": "n"},
    "status": {
        "topologyPolicy": "RestrictedPodLevel",
        "topologyZone": [
            {
                "type": "Numa",
                "name": "0",
                "resources": {"allocatable": {"cpu": "7"}, "capacity": {"cpu": "8"}},
                "allocations": [{"consumer": "a/b/uid", "requests": {"cpu": "1500m"}}],
                "children": [{"type": "GPU", "name": n, "resources": {"allocatable": {GPU: "1"}}} for n in "xy"],
            }
        ],
    },
}


def kind_of(report):
    return next(kind for kind in REPORT_KINDS if kind.name == report["kind"])


def read(report):
    return kind_of(report).read(json.dumps(report).encode())


def test_fingerprints_equal_the_exporters():
    assert fingerprint_of(["ns3/n2", "ns1/n1", "ns1/n2", "ns2/n1", "ns3/n1"]) == "pfp0v001b92008c14168b3a6"
    assert fingerprint_of([]) == "pfp0v001ef46db3751d8e999"


@pytest.mark.parametrize(
    ("legacy", "attribute", "policy", "pod_scope"),
    [
        ("SingleNUMANodePodLevel", "", "single-numa-node", True),
        ("BestEffortContainerLevel", "", "best-effort", False),
        ("Restricted", "", "restricted", None),
        ("SingleNUMANodePodLevel", "restricted", "restricted", True),
        ("Unheard", "restricted", "restricted", None),
    ],
)
def test_legacy_policies(legacy, attribute, policy, pod_scope):
    report = zone_counts("n", COUNTS, topologyManagerPolicy=attribute) | {"topologyPolicies": [legacy, "None"]}
    settings = read(report).figures.settings
    assert (settings.policy, settings.pod_scope) == (TopologyPolicy(policy), pod_scope)


def test_katalysts_tree():
    report = read(KATALYST)
    assert report.figures.supplies == {"cpu": {0: Supply(8, 7, 5)}, GPU: {0: Supply(2, 2, 2)}}
    assert (report.listed, report.figures.settings.pod_scope) == ({"uid"}, True)


@pytest.mark.parametrize(
    ("report", "problem"),
    [
        (node_topology("n", "0-16"), "freeCpus names CPUs that the machine lacks: '16'"),
        (node_topology("n", "0-99999"), "names CPUs that the machine lacks"),
        (node_topology("n", "0-3", reservedCpus="0"), "CPUs 0 are both free and reserved"),
        (node_topology("n", policy="strictest"), "topologyPolicy 'strictest' is not one of none, best-effort"),
        (node_topology("n", "", cpus=cpus_of() * 2), "CPU 0 is listed twice"),
        (node_topology("n", zones=[{"id": 64}]), "zone id 64 is not between 0 and 63"),
        (node_topology("n", zones=[{"id": 0, "memoryGroup": [1]}]), "memoryGroup of zone 0"),
        (numatopology("n", "0-20"), "numares.cpu.allocatable names CPUs"),
        (zone_counts("n", {"memory": [("2Gi", "1Gi", "2Gi")]}), "zone 0 has 2Gi memory free but 1Gi allocatable"),
        (zone_counts("n", {"cpu": [(8, 8, -1)]}), "zone 0: cpu: available is negative"),
        (zone_counts("n", {"cpu": [("1E", 8, 8)]}), "more than 8192 CPUs"),
    ],
)
def test_a_contradiction_is_a_problem_of_that_node(report, problem):
    found = read(report)
    assert problem in found.problem
    assert bool(found.raw) == (report["kind"] == "NodeResourceTopology")


@pytest.mark.parametrize(
    ("report", "message"),
    [
        (node_topology("n", "zero"), "freeCpus: 'zero' is not a CPU list"),
        (node_topology("n", zones=[{"id": "one"}]), r"\$.spec.zones"),
        (zone_counts("n", {"cpu": [(8, 8, "lots")]}), "zone 0: cpu: available: 'lots' is not a quantity"),
    ],
)
def test_a_malformed_report_is_bad_input_and_can_be_salvaged(report, message):
    with pytest.raises(BadInput, match=message) as error:
        read(report)
    salvaged = kind_of(report).salvage(json.dumps(report).encode(), str(error.value))
    assert (salvaged.node, str(error.value) in salvaged.problem) == ("n", True)


def test_mangled_reports_never_crash_a_plan():
    rng = random.Random(3)
    memory = {"memory": {"allocatable": "2Gi", "free": "1Gi"}, GPU: {"allocatable": 1, "free": 1}}
    zones = [{"id": zone, "memoryGroup": [zone], "resources": memory, "distances": [10, 20]} for zone in (0, 1)]
    held = [{"uid": "uid-r", "cpus": "0", "zones": [{"id": 0, "resources": {"memory": "1Gi"}}]}]
    own = node_topology("n", "1-3", cpus=cpus_of(2, 2), policy="best-effort", zones=zones, podAllocations=held)
    sound = [own, numatopology("n", "0-3", cpus=cpus_of(2, 2)), zone_counts("n", COUNTS), KATALYST]
    odd = [None, -1, 0, 1, 63, 2**70, "", "0", "7", "x", [], {}, True]

    def mangled(value):
        if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
            return rng.choice(odd)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mangled(value[key])
        return value

    planned = 0
    for _ in range(600):
        reports = json.loads(json.dumps(rng.sample(sound, rng.randint(1, 2))))
        part = rng.choice([key for key in reports[0] if key not in ("apiVersion", "kind", "metadata")])
        reports[0][part] = mangled(reports[0][part])
        try:
            plan = plan_of([node("n"), *reports, aligned("r", 1, on="n"), aligned("p", 1), aligned("q", 2)])
        except BadInput:
            continue
        planned += 1
        assert "internal error" not in json.dumps(plan), reports
    assert planned > 150
