"""Makes the objects of the demo's made-up cluster."""

import time
from collections.abc import Mapping
from typing import Any

from berthd.model.formats.times import format_micro_time, format_time

Manifest = dict[str, Any]


def _manifest(api_version: str, kind: str, key: str, labels: Mapping[str, str] | None = None, **body: Any) -> Manifest:
    namespace, _, name = key.rpartition("/")
    metadata = {"name": name, "uid": f"uid-{name}", "creationTimestamp": format_time(time.time()), "labels": labels}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata | {"namespace": namespace}, **body}


def node(name: str, cpus: int) -> Manifest:
    """Make a Node. Its pool is its name up to the dash."""
    amounts = {"cpu": str(cpus), "memory": f"{4 * cpus}Gi", "pods": "110"}
    labels = {"kubernetes.io/hostname": name, "pool": name.partition("-")[0]}
    return _manifest("v1", "Node", name, labels, status={"capacity": amounts, "allocatable": amounts})


def two_zones(name: str) -> Manifest:
    """Make a NodeTopology of two zones, each with 8 cores of 2 threads, one of them reserved."""
    spec = {
        "kubelet": {"topologyPolicy": "single-numa-node", "topologyScope": "container", "cpuPolicy": "static"},
        "cpus": [{"id": cpu, "core": cpu // 2, "socket": cpu // 16, "zone": cpu // 16} for cpu in range(32)],
        "reservedCpus": "0-1,16-17",
        "freeCpus": "2-15,18-31",
        "podUids": [],
    }
    return _manifest("berthd.io/v1alpha1", "NodeTopology", name, spec=spec)


def pod(key: str, pool: str, resources: Mapping[str, Any], on: str = "", queue: str = "") -> Manifest:
    """Make a Pod. Its ReplicaSet is its name up to the last dash."""
    app = key.partition("/")[2].rpartition("-")[0]
    spec = {
        "schedulerName": "berthd",
        "nodeName": on,
        "nodeSelector": {"pool": pool},
        "containers": [{"name": "app", "resources": resources}],
    }
    status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]} if on else {}
    labels = {"app": app, "applicationId": app} | ({"queue": queue} if queue else {})
    made = _manifest("v1", "Pod", key, labels, spec=spec, status=status)
    made["metadata"]["ownerReferences"] = [{"kind": "ReplicaSet", "name": app, "uid": f"uid-{app}", "controller": True}]
    return made


def job_pod(key: str, cpus: int, on: str = "", deadline_seconds: int | None = None, gang: str = "") -> Manifest:
    """A pod of the training pool, which runs to its end and is not replaced."""
    made = pod(key, "train", requests(cpus), on)
    made["metadata"] |= {"ownerReferences": [], "annotations": {"scheduling.k8s.io/group-name": gang} if gang else {}}
    made["spec"] |= {"activeDeadlineSeconds": deadline_seconds, "priority": 10}
    made["status"] |= {"startTime": format_time(time.time())} if on else {}
    return made


def succeeded(key: str, cpus: int, on: str) -> Manifest:
    return job_pod(key, cpus, on) | {"status": {"phase": "Succeeded"}}


def pod_group(key: str, min_member: int) -> Manifest:
    return _manifest("scheduling.volcano.sh/v1beta1", "PodGroup", key, spec={"minMember": min_member})


def requests(cpus: int) -> Manifest:
    return {"requests": {"cpu": str(cpus), "memory": f"{2 * cpus}Gi"}}


def exclusive(cpus: int) -> Manifest:
    return {"limits": requests(cpus)["requests"]}


def batch(cpus: int) -> Manifest:
    return {"limits": {"kubernetes.io/batch-cpu": str(cpus * 1000), "kubernetes.io/batch-memory": f"{2 * cpus}Gi"}}


def replica_set_with_budget(key: str, replicas: int) -> list[Manifest]:
    selector = {"matchLabels": {"app": key.partition("/")[2]}}
    return [
        _manifest("apps/v1", "ReplicaSet", key, spec={"replicas": replicas, "selector": selector}),
        _manifest(
            "policy/v1", "PodDisruptionBudget", key, spec={"selector": selector}, status={"disruptionsAllowed": 1}
        ),
    ]


def usage(name: str, cpus_by_pod: Mapping[str, int]) -> Manifest:
    """Make a usage report in which the system uses one CPU, and everything uses 2Gi for each CPU."""

    def use(cpus: int) -> Manifest:
        return {"resources": requests(cpus)["requests"]}

    pods = [
        {"namespace": key.partition("/")[0], "name": key.partition("/")[2], "podUsage": use(cpus)}
        for key, cpus in cpus_by_pod.items()
    ]
    status = {
        "updateTime": format_micro_time(time.time()),
        "nodeMetric": {"nodeUsage": use(1 + sum(cpus_by_pod.values())), "systemUsage": use(1)},
        "podsMetric": pods,
    }
    return _manifest("slo.koordinator.sh/v1alpha1", "NodeMetric", name, status=status)


def shareable_gpus(node_name: str, count: int) -> list[Manifest]:
    """Make a DeviceClass, and a ResourceSlice of GPUs whose 80Gi of memory pods may share."""
    gpu = {"allowMultipleAllocations": True, "capacity": {"memory": {"value": "80Gi"}}}
    pool = {"name": node_name, "generation": 1, "resourceSliceCount": 1}
    devices = [{"name": f"gpu-{number}", **gpu} for number in range(count)]
    spec = {"driver": "gpu.example.com", "nodeName": node_name, "pool": pool, "devices": devices}
    return [
        _manifest("resource.k8s.io/v1", "DeviceClass", "gpu", spec={}),
        _manifest("resource.k8s.io/v1", "ResourceSlice", node_name, spec=spec),
    ]


def gpu_pod(key: str, memory: str) -> list[Manifest]:
    """Make a ResourceClaim on that much of one GPU's memory, and its Pod."""
    wanted = {"name": "gpu", "exactly": {"deviceClassName": "gpu", "capacity": {"requests": {"memory": memory}}}}
    made = pod(key, "gpu", requests(1))
    made["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": key.partition("/")[2]}]
    return [_manifest("resource.k8s.io/v1", "ResourceClaim", key, spec={"devices": {"requests": [wanted]}}), made]
