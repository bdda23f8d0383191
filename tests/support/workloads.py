"""Workloads for kube-controller-manager's controllers, as plain dictionaries."""

from tests.support.objects import pod


def workload(kind, name, replicas, template=None, claims=()):
    """A Deployment, StatefulSet or Job whose pods are like `template`. `name` may be `namespace/name`."""
    namespace, _, name = name.rpartition("/")
    template = template or pod("")
    labels = {"app": name, **template["metadata"].get("labels", {})}
    spec = {"template": {"metadata": {"labels": labels}, "spec": dict(template["spec"])}}
    if kind == "Job":
        spec |= {"parallelism": replicas, "completions": replicas}
        spec["template"]["spec"]["restartPolicy"] = "Never"
    else:
        spec |= {"replicas": replicas, "selector": {"matchLabels": {"app": name}}}
    if claims:
        spec |= {"volumeClaimTemplates": list(claims), "podManagementPolicy": "Parallel"}
    metadata = {"name": name, "namespace": namespace or "default"}
    return {"apiVersion": "batch/v1" if kind == "Job" else "apps/v1", "kind": kind, "metadata": metadata, "spec": spec}


def running_pods(cluster, namespace=""):
    """By name."""
    pods = cluster.list("pods", namespace, fieldSelector="status.phase=Running")
    return {each["metadata"]["name"]: each for each in pods}


def limit_range(name="limits", namespace="default", **item):
    metadata, spec = {"name": name, "namespace": namespace}, {"limits": [{"type": "Container", **item}]}
    return {"apiVersion": "v1", "kind": "LimitRange", "metadata": metadata, "spec": spec}


def quota(hard, namespace="default", **spec):
    metadata = {"name": "quota", "namespace": namespace}
    return {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": hard, **spec}}
