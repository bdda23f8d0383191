"""The table of workloads that `plan` can turn into pods: where each kind has its pod templates and their counts.

A path is keys joined by dots, and `*` stands for each item of a list or a map. To add a kind, add a row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from berthd.explain.spark import with_spark_templates

Json = dict[str, Any]


class CountAt(Protocol):
    def __call__(self, path: str, default: int = 1) -> int:
        """Return the count at a path in the pod set, or, if the path starts with `/`, in the workload's spec."""


class PodSetRule(NamedTuple):
    """Where a workload's spec has sets of like pods."""

    path: str = ""
    count: Callable[[CountAt], int] = lambda at: at("replicas")
    templates: tuple[str, ...] = ("template",)
    """Paths in the pod set. The first that exists is used."""
    name: str = ""
    """By default, the pod set's own name or key."""


class WorkloadKind(NamedTuple):
    pod_sets: tuple[PodSetRule, ...]
    name_label: str = ""
    """The label in which its controller gives the workload's name to its pods. Affinities often select it."""
    gang: str | None = None
    """The path of its `minAvailable`, `queue` and priority class. None if its pods start one by one."""
    prepare: Callable[[Json], Json] = lambda spec: spec
    """Adds the defaults and templates that its controller would make up."""


def _job_pods(at: CountAt, spec: str = "") -> int:
    parallelism = at(f"{spec}parallelism")
    return min(parallelism, at(f"{spec}completions", parallelism))


def _ray_workers(at: CountAt) -> int:
    replicas = max(at("replicas", 0), at("minReplicas", 0))
    return min(replicas, at("maxReplicas", replicas)) * at("numOfHosts")


def _ray(cluster: str) -> WorkloadKind:
    head = PodSetRule(f"{cluster}headGroupSpec", lambda at: 1, name="head")
    return WorkloadKind((head, PodSetRule(f"{cluster}workerGroupSpecs.*", _ray_workers)), "ray.io/cluster", "")


def _kubeflow(framework: str) -> WorkloadKind:
    replicas = PodSetRule(f"{framework}ReplicaSpecs.*")
    return WorkloadKind((replicas,), "training.kubeflow.org/job-name", "runPolicy.schedulingPolicy")


_VOLCANO_TASKS = PodSetRule("tasks.*", lambda at: at("replicas", 0))
_REPLICATED_JOBS = PodSetRule(
    "replicatedJobs.*", lambda at: at("replicas") * _job_pods(at, "template.spec."), ("template.spec.template",)
)
_LEADERS_AND_WORKERS = (
    PodSetRule("leaderWorkerTemplate", lambda at: at("/replicas"), ("leaderTemplate", "workerTemplate"), "leader"),
    PodSetRule("leaderWorkerTemplate", lambda at: at("/replicas") * (at("size") - 1), ("workerTemplate",), "worker"),
)
_SPARK_ROLES = (PodSetRule("driver", lambda at: 1), PodSetRule("executor", lambda at: at("instances")))

WORKLOAD_KINDS: dict[tuple[str, str], WorkloadKind] = {
    ("apps", "Deployment"): WorkloadKind((PodSetRule(),)),
    ("apps", "StatefulSet"): WorkloadKind((PodSetRule(),)),
    ("batch", "Job"): WorkloadKind((PodSetRule(count=_job_pods),), "job-name"),
    ("batch.volcano.sh", "Job"): WorkloadKind(
        (_VOLCANO_TASKS,), "volcano.sh/job-name", "", lambda spec: {"schedulerName": "volcano"} | spec
    ),
    ("kubeflow.org", "PyTorchJob"): _kubeflow("pytorch"),
    ("kubeflow.org", "TFJob"): _kubeflow("tf"),
    ("kubeflow.org", "MPIJob"): _kubeflow("mpi"),
    ("kubeflow.org", "XGBoostJob"): _kubeflow("xgb"),
    ("kubeflow.org", "PaddleJob"): _kubeflow("paddle"),
    ("kubeflow.org", "JAXJob"): _kubeflow("jax"),
    ("kubeflow.org", "MXJob"): _kubeflow("mx"),
    ("jobset.x-k8s.io", "JobSet"): WorkloadKind((_REPLICATED_JOBS,), "jobset.sigs.k8s.io/jobset-name", ""),
    ("ray.io", "RayCluster"): _ray(""),
    ("ray.io", "RayJob"): _ray("rayClusterSpec."),
    ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"): WorkloadKind(
        _LEADERS_AND_WORKERS, "leaderworkerset.sigs.k8s.io/name", ""
    ),
    ("sparkoperator.k8s.io", "SparkApplication"): WorkloadKind(
        _SPARK_ROLES, "sparkoperator.k8s.io/app-name", "batchSchedulerOptions", with_spark_templates
    ),
}
"""By API group and kind."""
