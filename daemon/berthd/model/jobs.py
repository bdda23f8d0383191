"""Reads Jobs for how many pods they run at once, and for when those pods will have ended at the latest."""

from collections.abc import Mapping
from math import inf

from msgspec import Struct, field

from berthd.model.formats.times import parse_time
from berthd.model.formats.wire import ObjectMeta, Wire, decode
from berthd.model.kinds import Change, Kind
from berthd.model.pod import Pod

_MAX_EXEC_TIME = "kueue.x-k8s.io/max-exec-time-seconds"


class JobLimits(Struct, frozen=True, gc=False):
    uid: str
    parallel_pods: int
    """How many pods the Job controller now keeps."""
    run_seconds: float
    """The limit on its time, counted from `started_at`; infinite if it has none."""
    started_at: float | None


class _JobSpec(Wire):
    parallelism: int = 1
    completions: int | None = None
    active_deadline_seconds: int | None = None


class _JobStatus(Wire):
    start_time: str | None = None
    succeeded: int = 0


class _JobJson(Wire):
    metadata: ObjectMeta
    spec: _JobSpec = field(default_factory=_JobSpec)
    status: _JobStatus = field(default_factory=_JobStatus)


def _max_exec_seconds(labels: Mapping[str, str]) -> float:
    text = labels.get(_MAX_EXEC_TIME, "")
    return (int(text) or inf) if text.isascii() and text.isdigit() and len(text) <= 10 else inf


def read_job(raw: bytes) -> JobLimits:
    wire = decode(raw, _JobJson)
    meta, spec, status = wire.metadata, wire.spec, wire.status
    unfinished = spec.parallelism if spec.completions is None else spec.completions - status.succeeded
    run_seconds = min(spec.active_deadline_seconds or inf, _max_exec_seconds(meta.labels))
    started_at = parse_time(status.start_time) if status.start_time else None
    return JobLimits(meta.uid, max(0, min(spec.parallelism, unfinished)), run_seconds, started_at)


# Custom, so that a ClusterRole without `jobs` costs their deadlines and nothing else.
JOBS = Kind("Job", "batch", ("v1",), "jobs", True, read_job, Change.GROUPS, custom=True)


def job_of(pod: Pod, jobs: Mapping[str, JobLimits]) -> JobLimits | None:
    job = jobs.get(f"{pod.namespace}/{pod.owner.name}") if pod.owner and pod.owner.kind == "Job" else None
    return job if job and pod.owner and job.uid in ("", pod.owner.uid) else None


def may_have_deadline(pod: Pod) -> bool:
    is_in_job = pod.owner is not None and pod.owner.kind == "Job"
    return is_in_job or bool(pod.shape.active_deadline_seconds) or _MAX_EXEC_TIME in pod.labels


def latest_end(pod: Pod, jobs: Mapping[str, JobLimits], starts_at: float) -> float:
    """Return when the pod will have left its node, grace period included; infinity if nothing limits it.

    `starts_at` counts for a pod or a Job that has not started yet.
    """
    own_seconds = min(pod.shape.active_deadline_seconds or inf, _max_exec_seconds(pod.labels))
    ends_at = (pod.started_at or starts_at) + own_seconds
    if job := job_of(pod, jobs):
        ends_at = min(ends_at, (job.started_at or starts_at) + job.run_seconds)
    return ends_at + pod.shape.grace_seconds
