"""Pods that really run on the lab's node. Their one image is busybox."""

import json

from tests.support.usage import BATCH_CPU, BATCH_MEMORY

IDLE, SPIN = "sleep inf", "while :; do :; done"

BATCH_POLICY = """
[batch]
enable = true
cpu_reclaim_threshold_percent = 100
memory_reclaim_threshold_percent = 90
metric_report_interval_seconds = 10
metric_aggregate_duration_seconds = 30
"""


def container(name, resources, work=IDLE, on_term="exit 0"):
    """The first line of its log is its cpuset, as its own first process sees it."""
    script = f"trap '{on_term}' TERM; sed -n 's/^Cpus_allowed_list:.//p' /proc/self/status; {{ {work}; }} & wait $!"
    return {"name": name, "image": "lab.invalid/busybox:1", "command": ["sh", "-c", script], "resources": resources}


def pod(name, *containers, labels=None, **spec):
    """It has the node's network and no token, which makes it much cheaper to start."""
    defaults = {
        "schedulerName": "berthd",
        "restartPolicy": "Never",
        "hostNetwork": True,
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 5,
    }
    metadata = {"name": name, "namespace": "default", "labels": labels or {}}
    spec = defaults | {"containers": list(containers)} | spec
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def guaranteed(name, cpus, memory="64Mi", work=IDLE, on_term="exit 0", **options):
    return pod(name, container("c0", {"limits": {"cpu": str(cpus), "memory": memory}}, work, on_term), **options)


def service(name, cpu="100m", memory="64Mi", work=IDLE, **options):
    """A Burstable pod with no limits."""
    return pod(name, container("c0", {"requests": {"cpu": cpu, "memory": memory}}, work), **options)


def batch(name, cpu_milli=100, memory="100Mi", work=IDLE, **options):
    return pod(name, container("c0", {"limits": {BATCH_CPU: str(cpu_milli), BATCH_MEMORY: memory}}, work), **options)


def hold_memory(mebibytes):
    """Work that touches this much memory and keeps it: dd waits with a full buffer for a reader that never reads."""
    return f"dd if=/dev/zero bs={mebibytes}M count=1 | sleep inf"


def prediction_of(pod):
    return json.loads(pod["metadata"].get("annotations", {}).get("berthd.io/numa-prediction", "{}"))
