"""The agent and the simulated kubelet against a recording of a real kubelet; see tests/data/kubelet/README.md."""

import json
from base64 import b64decode
from collections import Counter

import pytest

from berthd.agent.files import Roots
from berthd.agent.node import UNTIL_TOLD, LocalNode
from berthd.model.formats.cpuset import ids_of, parse_cpuset
from tests.support import pod_resources
from tests.support.admitting import SimulatedKubelet, rejected_at_restart
from tests.support.node_tree import write
from tests.support.numa_world import parsed
from tests.support.objects import DATA

RECORDING = DATA / "kubelet/node.json"


@pytest.fixture
def recording():
    return json.loads(RECORDING.read_text())


def reports_of(recording, root):
    for path, text in recording["files"].items():
        write(root / path, text)
    for name in recording["logDirectories"]:
        (root / "var/log/pods" / name).mkdir(parents=True, exist_ok=True)
    node = LocalNode("n", Roots(str(root), f"{root}/proc", f"{root}/sys", f"{root}/sys/fs/cgroup"))
    for now in (0, 1):
        node.refresh(now)
        node.measure(now, UNTIL_TOLD)
    assert node.lacks == []
    return json.loads(node.report(True, 0))["items"]


def holdings_of(spec, recording):
    """By pod name: its CPUs, and its memory by zone."""
    names = {pod["metadata"]["uid"]: pod["metadata"]["name"] for pod in recording["pods"]}
    return {
        names[held["uid"]]: (
            set(ids_of(parse_cpuset(held["cpus"]))),
            Counter({zone.get("id", 0): int(zone["resources"]["memory"]) for zone in held["zones"]}),
        )
        for held in spec["podAllocations"]
    }


def test_the_agent_reports_what_the_pod_resources_api_does(recording, tmp_path):
    metric, topology = reports_of(recording, tmp_path)
    spec, answers = topology["spec"], recording["podResources"]
    cpus, memory = pod_resources.allocatable(b64decode(answers["GetAllocatableResources"]))
    assert {cpu["id"] for cpu in spec["cpus"]} - set(ids_of(parse_cpuset(spec["reservedCpus"]))) == cpus
    assert {zone.get("id", 0): int(zone["resources"]["memory"]["allocatable"]) for zone in spec["zones"]} == memory

    assigned, held = pod_resources.assigned(b64decode(answers["List"])), holdings_of(spec, recording)
    assert sorted(held) == ["plain", "staged"], "the checkpoint still has the pod that ended"
    assert held["plain"] == assigned["plain"]
    # The API leaves out the CPU that only the init container had, although the kubelet gives it to nobody else.
    assert held["staged"][0] > assigned["staged"][0] and held["staged"][1] == assigned["staged"][1]
    assert [entry["name"] for entry in metric["status"]["podsMetric"]] == [
        "newer",
        "older",
        "plain",
        "shared",
        "staged",
    ]


def test_the_simulated_kubelet_assigns_what_the_real_one_did(recording, tmp_path):
    _, real = reports_of(recording, tmp_path)
    empty = json.loads(json.dumps(real))
    empty["spec"] |= {"freeCpus": "1-7", "podUids": [], "podAllocations": []}
    for zone in empty["spec"]["zones"]:
        zone.pop("memoryGroup", None)
        zone["resources"]["memory"]["free"] = zone["resources"]["memory"]["allocatable"]
    kubelet = SimulatedKubelet(json.dumps(empty).encode())
    for pod in recording["pods"]:
        assert kubelet.admit(parsed(pod)) is None
        kubelet.start(pod["metadata"]["uid"])
        if pod["status"]["phase"] == "Succeeded":
            kubelet.release(pod["metadata"]["uid"])
    simulated = kubelet.node_topology()["spec"]
    assert holdings_of(simulated, recording) == holdings_of(real["spec"], recording)
    assert simulated["freeCpus"] == real["spec"]["freeCpus"]


def test_the_simulated_kubelet_restarts_as_the_real_one_did(recording):
    """A killed pod that exits with 0 ends as Succeeded with no reason, so only its changed phase shows it."""
    restart, before = recording["restart"], list(map(parsed, recording["pods"]))
    killed = [pod.key for pod in before if restart["statuses"][pod.name]["phase"] != pod.phase]
    assert list(rejected_at_restart(before, restart["allocatable"])) == killed == ["default/newer"]
