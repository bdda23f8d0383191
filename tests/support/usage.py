"""Usage reports and batch pods, for tests."""

import json
import time
from datetime import UTC, datetime

from tests.support.objects import pod

BATCH_CPU, BATCH_MEMORY = "kubernetes.io/batch-cpu", "kubernetes.io/batch-memory"
MID_CPU, MID_MEMORY = "kubernetes.io/mid-cpu", "kubernetes.io/mid-memory"
GI = 1 << 30


def node_metric(node, pods=None, system=("1", "1Gi"), total=None, at=None, **status):
    """`pods` maps `name` or `namespace/name` to (cpu, memory). `at` is the real clock's time unless given."""

    def use(cpu, memory):
        return {"resources": {"cpu": str(cpu), "memory": str(memory)}}

    entries = [
        {"namespace": key.rpartition("/")[0] or "default", "name": key.rpartition("/")[2], "podUsage": use(*figures)}
        for key, figures in (pods or {}).items()
    ]
    measured = {name: use(*each) for name, each in (("systemUsage", system), ("nodeUsage", total)) if each}
    written = datetime.fromtimestamp(time.time() if at is None else at, UTC).isoformat()
    return {
        "apiVersion": "slo.koordinator.sh/v1alpha1",
        "kind": "NodeMetric",
        "metadata": {"name": node},
        "status": {"updateTime": written, "nodeMetric": measured, "podsMetric": entries, **status},
    }


def batch_pod(name, cpu_milli=1000, memory="1Gi", **options):
    return pod(name, None, None, resources={BATCH_CPU: str(cpu_milli), BATCH_MEMORY: memory}, **options)


def mid_pod(name, cpu_milli=1000, memory="1Gi", **options):
    return pod(name, None, None, resources={MID_CPU: str(cpu_milli), MID_MEMORY: memory}, **options)


def executor(name, cpu_milli=4000, memory="8Gi", **options):
    """A Spark executor, which its driver owns."""
    driver = {"apiVersion": "v1", "kind": "Pod", "name": "driver", "uid": "default/driver", "controller": True}
    meta = {"labels": {"spark-role": "executor"}, "ownerReferences": [driver]} | options.pop("meta", {})
    return batch_pod(name, cpu_milli, memory, meta=meta, **options)


def from_agent(report, enforces=True, newest=None, service_cpus=0, huge_pages=0):
    """The report as berthd's agent sends it. `newest` maps pods' names, and "" for the system, to Gi."""
    annotations = {"berthd.io/agent-enforces": json.dumps(enforces), "berthd.io/huge-pages-left-out": str(huge_pages)}
    if newest:
        pods = {f"default/{name}": int(size * GI) for name, size in newest.items() if name}
        sample = {"outsidePodsBytes": newest.get("", 0) * GI, "podBytes": pods, "serviceCpuMilli": service_cpus * 1000}
        annotations["berthd.io/newest-sample"] = json.dumps(sample)
    report["metadata"]["annotations"] = annotations
    return report


def zones_report(node, *zones):
    """A NodeResourceTopology; each zone is (cpu, memory)."""

    def listed(name, amount):
        return {"name": name} | dict.fromkeys(("capacity", "allocatable", "available"), str(amount))

    return {
        "apiVersion": "topology.node.k8s.io/v1alpha1",
        "kind": "NodeResourceTopology",
        "metadata": {"name": node},
        "topologyPolicies": ["None"],
        "zones": [
            {"name": f"node-{i}", "type": "Node", "resources": [listed("cpu", cpu), listed("memory", memory)]}
            for i, (cpu, memory) in enumerate(zones)
        ],
    }
