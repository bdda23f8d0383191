"""Makes the pods that a workload's controller would create from its manifest."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct, field

from berthd.explain.workload_kinds import WORKLOAD_KINDS, Json, PodSetRule, WorkloadKind
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.manifests import Manifest
from berthd.model.formats.misspellings import misspelt_fields
from berthd.model.formats.selectors import LabelSelector
from berthd.model.formats.times import format_time
from berthd.model.formats.wire import ObjectMeta, Wire, decode, without_nulls
from berthd.model.groups import VOLCANO_GROUPS, group_named_by
from berthd.model.jobs import JOBS
from berthd.model.kinds import Kind
from berthd.model.pod import PODS
from berthd.model.workloads import CONTROLLERS
from berthd.state.cache import Facts
from berthd.state.store import EMPTY

MAX_REPLICAS = 20_000


class _WorkloadJson(Wire):
    metadata: ObjectMeta
    spec: Json = {}
    status: Json = {}


class _TemplateJson(Wire):
    metadata: ObjectMeta = field(default_factory=ObjectMeta)
    spec: Json = {}


class _CountsJson(Wire):
    """The keys beside a template that bear on a count, or only look so. Misspellings of them are reported."""

    replicas: Any = None
    parallelism: Any = None
    completions: Any = None
    template: Any = None
    min_replicas: Any = None
    max_replicas: Any = None
    completion_mode: Any = None
    labels: Any = None
    resources: Any = None


class _GangJson(Wire):
    min_available: int | None = None
    queue: str = ""
    priority_class: str = ""
    priority_class_name: str = ""
    scheduler_name: str = ""
    network_topology: Json | None = None


class TemplatePods(Struct, frozen=True):
    """What stands for one workload in a plan."""

    workload: str
    """Its kind and `namespace/name`."""
    pods: list[Manifest]
    needed: int
    """How many of the pods it needs in order to run."""
    others: list[Manifest]
    """The objects that steer its pods: a controller, by which they are spread, or a PodGroup."""
    mistakes: list[str]


def workload_kind(manifest: Manifest) -> WorkloadKind | None:
    """Return the table's row for the manifest. One without `apiVersion` is matched by its kind alone."""
    group = manifest.api_version.rpartition("/")[0]
    rows = (row for key, row in WORKLOAD_KINDS.items() if key[1] == manifest.kind_name and group in ("", key[0]))
    return next(rows, None)


def _found(value: Any, path: str, place: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value at the path, with its own path."""
    if not path:
        yield place, value
        return
    step, _, rest = path.partition(".")
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        if step in ("*", key):
            yield from _found(child, rest, f"{place}.{key}")


def _at(value: Any, path: str) -> Any:
    return next(_found(value, path), ("", None))[1]


def _count(rule: PodSetRule, spec: Json, pod_set: Any) -> int:
    def count_at(path: str, default: int = 1) -> int:
        count = _at(spec, path[1:]) if path.startswith("/") else _at(pod_set, path)
        if count is not None and (type(count) is not int or count < 0):
            raise BadInput(f"{path.removeprefix('/')}: {quoted(count)} is not a count")
        return default if count is None else count

    return max(rule.count(count_at), 0)


def is_unapplied(manifest: Manifest, facts: Facts) -> bool:
    """Return whether no cluster has seen this workload yet. If one has, its pods are objects of their own."""
    try:
        workload = decode(manifest.raw, _WorkloadJson)
    except BadInput as error:
        raise BadInput(f"{manifest.place}: {manifest.kind_name} {manifest.key}: {error}") from None
    meta, labels = workload.metadata, _at(workload.spec, "template.metadata.labels")
    is_whole = b'"containers"' in manifest.raw or "executor" in workload.spec
    if meta.uid or workload.status or not is_whole:
        return False
    return not any(
        pod.key.startswith(f"{meta.key}-")
        or (
            pod.namespace == (meta.namespace or "default")
            and isinstance(labels, dict)
            and labels
            and labels.items() <= pod.labels.items()
        )
        for pod in facts.objects.get(PODS.id, EMPTY).values()
    )


def template_pods(manifest: Manifest, kind: WorkloadKind, now: float) -> TemplatePods:
    """Return the pods that the workload's controller would create at once."""
    try:
        return _Expansion(manifest, kind, now).result()
    except RecursionError:
        raise BadInput(f"{manifest.place}: JSON is nested too deeply") from None
    except BadInput as error:
        raise BadInput(f"{manifest.place}: {manifest.kind_name} {manifest.key}: {error}") from None


class _Expansion:
    def __init__(self, manifest: Manifest, kind: WorkloadKind, now: float) -> None:
        workload = decode(manifest.raw, _WorkloadJson)
        self._manifest, self._kind, self._meta = manifest, kind, workload.metadata
        self._spec = kind.prepare(without_nulls(workload.spec))
        settings = {} if kind.gang is None else _at(self._spec, kind.gang) or {}
        self._gang = decode(msgspec.json.encode(settings), _GangJson)
        self._namespace, self._name = self._meta.namespace or "default", f"{self._meta.name}-new"
        self._shared = {"namespace": self._namespace, "creationTimestamp": format_time(now)}
        self._identity = {"name": self._name, "uid": f"{self._namespace}/{self._name}"}
        self._is_replicated = not kind.name_label
        self._pods: list[Manifest] = []
        self._mistakes: list[str] = []
        self._joins_own_gang = False

    def result(self) -> TemplatePods:
        if not self._meta.name:
            raise BadInput("it needs metadata.name or metadata.generateName")
        found = [(rule, *pod_set) for rule in self._kind.pod_sets for pod_set in _found(self._spec, rule.path, "spec")]
        if not found:
            raise BadInput(f"it needs spec.{self._kind.pod_sets[0].path.removesuffix('.*')}")
        counts = [_count(rule, self._spec, pod_set) for rule, _, pod_set in found]
        if sum(counts) > MAX_REPLICAS:
            raise BadInput(f"it has {sum(counts)} pods (valid: 0 to {MAX_REPLICAS})")
        for (rule, path, pod_set), count in zip(found, counts, strict=True):
            self._add_pods(rule, path, pod_set, count)
        needed = self._gang.min_available or len(self._pods)
        title = f"{self._manifest.kind_name} {self._meta.key}"
        return TemplatePods(title, self._pods, needed, self._others(needed), self._mistakes)

    def _object(self, kind: Kind[Any], metadata: Json, spec: Json) -> Manifest:
        raw = msgspec.json.encode({"metadata": self._shared | metadata, "spec": spec})
        place = f"{self._manifest.place}: {self._manifest.kind_name} {self._meta.name}"
        return Manifest(kind.name, kind, f"{self._namespace}/{metadata['name']}", raw, place)

    def _add_pods(self, rule: PodSetRule, path: str, pod_set: Any, count: int) -> None:
        key = next((key for key in rule.templates if _at(pod_set, key)), rule.templates[-1])
        written = msgspec.json.encode(_at(pod_set, key) or {})
        template = decode(written, _TemplateJson)
        if not template.spec.get("containers"):
            raise BadInput(f"it needs {path}.{key}.spec.containers")
        beside = misspelt_fields(msgspec.json.encode(pod_set), lambda raw: decode(raw, _CountsJson), path)
        self._mistakes += beside + misspelt_fields(written, PODS.read, f"{path}.{key}")

        own_name = _at(pod_set, "name") or _at(pod_set, "groupName") or path.rpartition(".")[2]
        set_name = str(rule.name or own_name).lower() if rule.path else ""
        added = {"pod-template-hash": "new"} if self._is_replicated else {self._kind.name_label: self._meta.name}
        owner = self._identity | {"kind": "ReplicaSet" if self._is_replicated else self._manifest.kind_name}
        metadata: Json = {
            "labels": template.metadata.labels | added,
            "annotations": template.metadata.annotations,
            "ownerReferences": [owner | {"controller": True}],
        }
        gang = self._gang
        defaults = {
            "schedulerName": gang.scheduler_name,
            "priorityClassName": gang.priority_class_name or gang.priority_class,
        }
        spec = defaults | template.spec
        if self._kind.gang is not None:
            sample = self._object(PODS, metadata | {"name": self._name}, spec)
            if group_named_by(PODS.read(sample.raw)):
                self._joins_own_gang = True
            else:
                metadata["annotations"] |= {
                    "scheduling.k8s.io/group-name": self._name,
                    "volcano.sh/task-spec": set_name,
                }
        prefix = f"{self._name}-{set_name}".removesuffix("-")
        for number in range(1, count + 1):
            self._pods.append(self._object(PODS, metadata | {"name": f"{prefix}-{number:0{len(str(count))}}"}, spec))

    def _others(self, needed: int) -> list[Manifest]:
        if self._is_replicated:
            labels = (_at(self._spec, "template.metadata.labels") or {}) | {"pod-template-hash": "new"}
            selector = self._spec.get("selector") or LabelSelector(labels)
            return [self._object(CONTROLLERS["ReplicaSet"], self._identity, {"selector": selector})]
        if self._kind.gang is None:
            return [self._object(JOBS, self._identity | {"labels": self._meta.labels}, self._spec)]
        if self._joins_own_gang:
            return []
        marks = self._meta.annotations | self._meta.labels
        queue = self._gang.queue or marks.get("scheduling.volcano.sh/queue-name") or marks.get("volcano.sh/queue-name")
        spec = {"minMember": needed, "queue": queue, "networkTopology": self._gang.network_topology}
        return [self._object(VOLCANO_GROUPS, self._identity, spec)]
