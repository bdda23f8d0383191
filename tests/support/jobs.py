"""Manifests of the kinds of job that people submit, as plain dictionaries."""

from tests.support.objects import pod


def template(cpu=1, **spec):
    return {"spec": pod("x", cpu, **spec)["spec"]}


def job(api_version, kind, spec, **metadata):
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata or {"name": "j"}, "spec": spec}


def pytorch(workers, cpu=1, **policy):
    replicas = {"Master": {"template": template(cpu)}, "Worker": {"replicas": workers, "template": template(cpu)}}
    return job(
        "kubeflow.org/v1", "PyTorchJob", {"pytorchReplicaSpecs": replicas, "runPolicy": {"schedulingPolicy": policy}}
    )


def spark(kind="Scala", conf=None, **executor):
    spec = {"type": kind, "sparkConf": conf, "driver": {"cores": 1, "memory": "512m"}, "executor": executor}
    return job("sparkoperator.k8s.io/v1beta2", "SparkApplication", spec)


RAY = {
    "headGroupSpec": {"template": template()},
    "workerGroupSpecs": [
        {"groupName": "tpu", "replicas": 1, "numOfHosts": 2, "template": template()},
        {"groupName": "cpu", "minReplicas": 1, "maxReplicas": 9, "template": template()},
    ],
}

TASKS = [{"name": "ps", "replicas": 1, "template": template()}, {"name": "w", "replicas": 2, "template": template()}]

REPLICATED = [
    {"name": "w", "replicas": 2, "template": {"spec": {"parallelism": 3, "completions": 2, "template": template()}}}
]

GROUPS = {"replicas": 2, "leaderWorkerTemplate": {"size": 2, "workerTemplate": template()}}
