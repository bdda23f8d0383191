"""The objects that the control plane benchmark submits. Every scheduler gets the same ones."""

import csv
import random
from dataclasses import dataclass, field
from typing import Any

from berthd.model.formats.cpuset import format_cpuset
from tests.support.devices import claim, device_class, request, resource_slice, using
from tests.support.objects import SHARED, node, pod

Manifest = dict[str, Any]

OPENB = SHARED / "traces/openb"
_ZONE = "topology.kubernetes.io/zone"
_REPLICAS = 50


@dataclass
class Load:
    cluster: list[Manifest]
    pods: list[Manifest] = field(default_factory=list)
    deployments: list[Manifest] = field(default_factory=list)

    @property
    def pod_count(self) -> int:
        return len(self.pods) + _REPLICAS * len(self.deployments)


def plain_nodes(count: int) -> list[Manifest]:
    return [node(f"node-{i}", cpu=64, memory="256Gi", labels={_ZONE: f"zone-{i % 5}"}) for i in range(count)]


def openb(scheduler: str, keep_one_in: int) -> Load:
    """All of the trace's pods at once, by their cpu and memory."""

    def rows(name: str) -> list[dict[str, str]]:
        with (OPENB / name).open() as file:
            return list(csv.DictReader(file))[::keep_one_in]

    nodes, pods = rows("openb_node_list_all_node.csv"), rows("openb_pod_list_default.csv")
    return Load(
        [node(row["sn"], f"{row['cpu_milli']}m", f"{row['memory_mib']}Mi") for row in nodes],
        [pod(row["name"], f"{row['cpu_milli']}m", f"{row['memory_mib']}Mi", schedulerName=scheduler) for row in pods],
    )


def deployments(scheduler: str, node_count: int, each: int) -> Load:
    """`each` Deployments with the default spread, as many with anti-affinity, and as many with spread constraints."""
    made = []
    for index in range(3 * each):
        labels = {"app": f"app-{index}"}
        selector = {"matchLabels": labels}
        apart = [{"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}]
        even = [{"labelSelector": selector, "topologyKey": _ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]
        rules: list[Manifest] = [
            {},
            {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}}},
            {"topologySpreadConstraints": even},
        ]
        template = {
            "metadata": {"labels": labels},
            "spec": pod("", schedulerName=scheduler, **rules[index % 3])["spec"],
        }
        spec = {"replicas": _REPLICAS, "selector": selector, "template": template}
        made.append({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": labels["app"]}, "spec": spec})
    return Load(plain_nodes(node_count), deployments=made)


def _container(name: str, cpu_milli: int, memory_mebibytes: int, variable_count: int) -> Manifest:
    probe = {"httpGet": {"path": "/healthz", "port": 8080}, "periodSeconds": 10}
    return {
        "name": name,
        "image": f"registry.example.com/team/{name}:1.42.0",
        "args": [f"--option-{number}=value-{number}" for number in range(6)],
        "env": [{"name": f"SETTING_{n}", "value": f"a-value-for-{name}-{n}"} for n in range(variable_count)],
        "resources": {
            "requests": {"cpu": f"{cpu_milli}m", "memory": f"{memory_mebibytes}Mi"},
            "limits": {"memory": f"{2 * memory_mebibytes}Mi"},
        },
        "volumeMounts": [{"name": volume, "mountPath": f"/var/{volume}"} for volume in ("config", "tls", "scratch")],
        "livenessProbe": probe,
        "readinessProbe": probe,
    }


def operator_pods(scheduler: str, node_count: int) -> Load:
    """Four large pods for each node. No two have the same requests or labels."""
    chance, pods = random.Random(1), []
    for index in range(4 * node_count):
        made = pod(f"pod-{index}", schedulerName=scheduler)
        made["metadata"] |= {
            "labels": {"app": f"app-{index}", "team": f"team-{index % 40}", "revision": f"{chance.getrandbits(40):x}"},
            "annotations": {f"example.com/note-{number}": f"{chance.getrandbits(256):x}" for number in range(6)},
        }
        main = _container("app", 500 + index, chance.randint(256, 8192), 20)
        made["spec"] |= {
            "initContainers": [_container("proxy", 100, 128, 8) | {"restartPolicy": "Always"}],
            "containers": [main, _container("logs", 50, 64, 4)],
            "volumes": [
                {"name": "config", "configMap": {"name": f"config-{index}"}},
                {"name": "tls", "secret": {"secretName": f"tls-{index}"}},
                {"name": "scratch", "emptyDir": {}},
            ],
        }
        pods.append(made)
    return Load(plain_nodes(node_count), pods)


def few_pods(scheduler: str) -> Load:
    return Load(plain_nodes(100), [pod(f"pod-{index}", schedulerName=scheduler) for index in range(450)])


def numa(aligned: bool, node_count: int, pod_count: int) -> Load:
    """Made-up two-socket nodes, each with other cores taken. Aligned pods differ from plain ones only by limits."""
    chance = random.Random(1)
    cpus = [{"id": cpu, "core": cpu % 32, "socket": cpu % 32 // 16, "zone": cpu % 32 // 16} for cpu in range(64)]
    kubelet = {"topologyPolicy": "single-numa-node", "topologyScope": "container", "cpuPolicy": "static"}
    nodes, reports = plain_nodes(node_count), []
    for made in nodes:
        free_cores = chance.sample(range(1, 32), chance.randint(20, 31))
        free = format_cpuset(sum(1 << core | 1 << core + 32 for core in free_cores))
        spec = {"kubelet": kubelet, "cpus": cpus, "reservedCpus": "0,32", "freeCpus": free, "podUids": []}
        metadata = {"name": made["metadata"]["name"]}
        reports.append({"apiVersion": "berthd.io/v1alpha1", "kind": "NodeTopology", "metadata": metadata, "spec": spec})
    pods = [pod(f"pod-{i}", cpu=chance.choice((2, 4, 6, 8)), guaranteed=aligned) for i in range(pod_count)]
    return Load(nodes + reports, pods)


def with_claims(scheduler: str, node_count: int) -> Load:
    """Four pods for each node of 8 GPUs, with claims on 1, 1, 2 and 2 of them."""
    nodes, pods = plain_nodes(node_count), range(4 * node_count)
    slices = [resource_slice(made["metadata"]["name"], 8) for made in nodes]
    claims = [claim(f"claim-{index}", request(count=1 + index % 2)) for index in pods]
    users = [pod(f"pod-{index}", schedulerName=scheduler, **using(f"claim-{index}")) for index in pods]
    return Load([*nodes, device_class(), *slices, *claims], users)
