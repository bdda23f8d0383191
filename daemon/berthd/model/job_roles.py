"""Recognizes the pod that a job cannot lose: Spark's driver, Ray's head, Flink's job manager, an MPI launcher."""

from collections.abc import Iterable

from berthd.model.pod import Pod

_DRIVER_LABELS = {
    ("spark-role", "driver"),
    ("ray.io/node-type", "head"),
    ("component", "jobmanager"),
    ("training.kubeflow.org/job-role", "master"),
    ("training.kubeflow.org/job-role", "launcher"),
    ("dask.org/component", "scheduler"),
}


def has_driver_label(pod: Pod) -> bool:
    return not _DRIVER_LABELS.isdisjoint(pod.labels.items())


def driver_uids(pods: Iterable[Pod]) -> set[str]:
    """Return the uids of those pods that are labelled as a job's driver, or that own another of the pods."""
    pods = list(pods)
    owners = {(pod.namespace, pod.owner.name) for pod in pods if pod.owner and pod.owner.kind == "Pod"}
    return {pod.uid for pod in pods if (pod.namespace, pod.name) in owners or has_driver_label(pod)}
