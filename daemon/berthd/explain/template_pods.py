"""The pods that a Deployment, StatefulSet or Job manifest stands for."""

from typing import Any

import msgspec
from msgspec import field

from berthd.model.formats.errors import BadInput
from berthd.model.formats.manifests import Manifest
from berthd.model.formats.selectors import LabelSelector
from berthd.model.formats.times import format_time
from berthd.model.formats.wire import ObjectMeta, Wire, decode
from berthd.model.pod import PODS
from berthd.model.workloads import CONTROLLERS
from berthd.state.cache import Facts
from berthd.state.store import EMPTY

WORKLOAD_KINDS = ("Deployment", "StatefulSet", "Job")
MAX_REPLICAS = 20_000


class Template(Wire):
    metadata: ObjectMeta = field(default_factory=ObjectMeta)
    spec: dict[str, Any] = {}


class _Spec(Wire):
    replicas: int = 1
    parallelism: int = 1
    completions: int | None = None
    selector: LabelSelector | None = None
    template: Template | None = None


class WorkloadJson(Wire):
    metadata: ObjectMeta
    api_version: str = ""
    spec: _Spec = field(default_factory=_Spec)
    status: dict[str, Any] = {}

    @property
    def scheduler(self) -> str:
        return str((self.spec.template.spec.get("schedulerName") if self.spec.template else "") or "default-scheduler")


def read_workload(manifest: Manifest) -> WorkloadJson | None:
    """Read a Deployment, StatefulSet or Job. Returns None for any other kind, Volcano's Job included."""
    if manifest.kind_name not in WORKLOAD_KINDS:
        return None
    try:
        workload = decode(manifest.raw, WorkloadJson)
    except BadInput as error:
        raise BadInput(f"{manifest.place}: {manifest.kind_name} {manifest.key}: {error}") from None
    return workload if workload.api_version.rpartition("/")[0] in ("apps", "batch", "") else None


def is_unapplied(workload: WorkloadJson, facts: Facts) -> bool:
    """Return whether no cluster has seen this manifest yet. If one has, its pods are objects of their own."""
    meta, template = workload.metadata, workload.spec.template
    if meta.uid or workload.status or template is None or not template.spec.get("containers"):
        return False
    labels, prefix = template.metadata.labels.items(), f"{meta.key}-"
    return not any(
        pod.key.startswith(prefix)
        or (labels and pod.namespace == (meta.namespace or "default") and labels <= pod.labels.items())
        for pod in facts.objects.get(PODS.id, EMPTY).values()
    )


def stand_ins(manifest: Manifest, workload: WorkloadJson, now: float) -> list[Manifest]:
    """Return the pods that its controller would make at once, and the ReplicaSet by which they are spread."""
    spec, meta, is_job = workload.spec, workload.metadata, manifest.kind_name == "Job"
    place = f"{manifest.place}: {manifest.kind_name} {meta.name}"
    count = spec.replicas
    if is_job:
        count = spec.parallelism if spec.completions is None else min(spec.parallelism, spec.completions)
    if not meta.name or spec.template is None or not spec.template.spec.get("containers"):
        raise BadInput(f"{place}: it needs metadata.name and spec.template.spec.containers")
    if not 0 <= count <= MAX_REPLICAS:
        raise BadInput(f"{place}: it asks for {count} pods (valid: 0 to {MAX_REPLICAS})")
    name, namespace = f"{meta.name}-new", meta.namespace or "default"
    owner = {"kind": "Job" if is_job else "ReplicaSet", "name": name, "uid": f"{namespace}/{name}", "controller": True}
    labels = spec.template.metadata.labels | ({"job-name": meta.name} if is_job else {"pod-template-hash": "new"})
    shared = {
        "namespace": namespace,
        "labels": labels,
        "annotations": spec.template.metadata.annotations,
        "creationTimestamp": format_time(now),
        "ownerReferences": [owner],
    }
    made = []
    for number in range(1, count + 1):
        pod = {"metadata": {"name": f"{name}-{number:0{len(str(count))}}", **shared}, "spec": spec.template.spec}
        made.append(Manifest("Pod", PODS, f"{namespace}/{pod['metadata']['name']}", msgspec.json.encode(pod), place))
    if not is_job:
        identity = {"name": name, "namespace": namespace, "uid": owner["uid"]}
        replica_set = {"metadata": identity, "spec": {"selector": spec.selector or {"matchLabels": labels}}}
        raw = msgspec.json.encode(replica_set)
        made.append(Manifest("ReplicaSet", CONTROLLERS["ReplicaSet"], f"{namespace}/{name}", raw, place))
    return made
