"""What the webhook makes of a new pod: berthd's name and, if a profile selects it, batch resources.

Applied to its own result it changes nothing. Where a LimitRange or a quota wants cpu and memory named, a batch pod
names them as 0: that stops the defaults, satisfies the quota, and leaves the pod BestEffort.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from berthd.model.batch.colocation_node import CLASS_LABEL, QOS_LABEL
from berthd.model.formats.quantity import (
    BATCH_CPU,
    BATCH_MEMORY,
    CPU,
    MEMORY,
    POD_COUNT,
    Quantity,
    format_amount,
    parse_amount,
)
from berthd.model.namespace_limits import LIMIT_RANGES, QUOTAS, Limit, LimitRange, Quota
from berthd.model.node import NAMESPACES
from berthd.model.policy.admission import BatchProfile
from berthd.model.policy.root import Policy
from berthd.model.review import Draft, DraftContainer, DraftSpec, ResourcesJson
from berthd.state.snapshot import Snapshot

NOT_BATCH = "berthd.io/not-batch"
"""On a pod that a profile selected and that was left as it is: why."""
_FIGURES = "node.koordinator.sh/extended-resource-spec"
_MARKS = {QOS_LABEL: "BE", CLASS_LABEL: "koord-batch"}
_BATCH_NAMES = {CPU: BATCH_CPU, MEMORY: BATCH_MEMORY}

Operation = dict[str, Any]


class Surroundings(Struct, frozen=True):
    """A namespace, as far as admission goes."""

    labels: Mapping[str, str]
    ranges: tuple[LimitRange, ...]
    quotas: tuple[Quota, ...]


class Mutation(Struct, frozen=True):
    patch: tuple[Operation, ...] = ()
    """A JSON Patch."""
    warnings: tuple[str, ...] = ()


def surroundings_of(snapshot: Snapshot, namespace: str) -> Surroundings:
    known = snapshot.objects(NAMESPACES).get(namespace)
    ranges = (each for each in snapshot.objects(LIMIT_RANGES).values() if each.namespace == namespace)
    quotas = (each for each in snapshot.objects(QUOTAS).values() if each.namespace == namespace)
    labels = known.labels if known else {"kubernetes.io/metadata.name": namespace}
    return Surroundings(labels, tuple(ranges), tuple(quotas))


def admit(draft: Draft, owner_kind: str, surroundings: Surroundings, policy: Policy) -> Mutation:
    spec, meta, names = draft.spec, draft.metadata, policy.scheduler.names
    # A DaemonSet's pods must also reach nodes outside berthd's pool.
    if not names or spec.node_name or owner_kind == "DaemonSet":
        return Mutation()
    if spec.scheduler_name not in ("", "default-scheduler", *names):
        return Mutation()
    patch = [] if spec.scheduler_name in names else [_set("/spec/schedulerName", names[0])]
    profiles = (each for each in policy.admission.profiles if each.covers(surroundings.labels))
    profile = next((each for each in profiles if each.selects(meta.labels, owner_kind)), None)
    asks_for_batch = any(_batch_figures(container.resources) for _, container in _containers(spec))
    if profile is None and not asks_for_batch:
        return Mutation(tuple(patch))
    if obstacle := next(_obstacles(draft, surroundings), None):
        patch += _merge("/metadata/annotations", meta.annotations, {NOT_BATCH: obstacle})
        return Mutation(tuple(patch), (f"not turned into a batch pod: {obstacle}",))
    patch += _batch_patch(draft, profile or BatchProfile(), surroundings)
    return Mutation(tuple(patch), tuple(_side_effects(spec, surroundings)))


def _set(path: str, value: Any) -> Operation:
    return {"op": "add", "path": path, "value": value}


def _merge(path: str, present: Mapping[str, str], wanted: Mapping[str, str]) -> list[Operation]:
    return [] if wanted.items() <= present.items() else [_set(path, {**present, **wanted})]


def _containers(spec: DraftSpec) -> Iterator[tuple[str, DraftContainer]]:
    for key, containers in (("initContainers", spec.init_containers), ("containers", spec.containers)):
        for position, container in enumerate(containers):
            yield f"/spec/{key}/{position}/resources", container


def _batch_figures(resources: ResourcesJson) -> dict[str, dict[str, Quantity]]:
    sides = (("limits", resources.limits), ("requests", resources.requests))
    figures = {side: {name: given[name] for name in _BATCH_NAMES.values() if name in given} for side, given in sides}
    return {side: amounts for side, amounts in figures.items() if amounts}


def _batch_patch(draft: Draft, profile: BatchProfile, surroundings: Surroundings) -> list[Operation]:
    # A label that the pod has is never changed: its controller may select by it.
    patch = _merge("/metadata/labels", draft.metadata.labels, profile.labels | _MARKS | draft.metadata.labels)
    must_name, figures = _must_be_named(surroundings), {}
    for path, container in _containers(draft.spec):
        converted = _converted(container.resources, must_name)
        if converted != container.resources:
            patch.append(_set(path, converted))
        if path.startswith("/spec/containers") and (own := _batch_figures(converted)):
            figures[container.name] = own
    recorded = {_FIGURES: msgspec.json.encode({"containers": figures}).decode()} if figures else {}
    return patch + _merge("/metadata/annotations", draft.metadata.annotations, recorded)


def _converted(resources: ResourcesJson, must_name: set[str]) -> ResourcesJson:
    requests, limits = dict(resources.requests), dict(resources.limits)
    has_huge_pages = any(name.startswith("hugepages-") for name in requests | limits)
    for name, batch_name in _BATCH_NAMES.items():
        # Beside a batch figure, an ordinary one is a LimitRange's default.
        is_converted = batch_name in requests or batch_name in limits
        for side in (requests, limits):
            given = side.pop(name, 0)
            if (amount := parse_amount(name, given)) and not is_converted:
                side[batch_name] = str(amount if name == CPU else given)
            if name in must_name or has_huge_pages:  # huge pages are valid only beside cpu or memory
                side[name] = "0"
        if batch_name in limits:
            requests.setdefault(batch_name, limits[batch_name])
    return replace(resources, requests=requests, limits=limits)


def _must_be_named(surroundings: Surroundings) -> set[str]:
    limits = [limit for each in surroundings.ranges for limit in each.limits]
    named = {name for limit in limits for name in (*limit.least, *limit.most, *limit.defaulted)}
    return named | {name for quota in surroundings.quotas for name in _limited_by(quota)}


def _limited_by(quota: Quota) -> set[str]:
    return {key.removeprefix("requests.").removeprefix("limits.") for key in quota.hard}


def _scopes(spec: DraftSpec, qos_scope: str) -> dict[str, str]:
    scopes = {qos_scope: "", "NotTerminating" if spec.active_deadline_seconds is None else "Terminating": ""}
    return scopes | ({"PriorityClass": spec.priority_class_name} if spec.priority_class_name else {})


def _obstacles(draft: Draft, surroundings: Surroundings) -> Iterator[str]:
    """Why the API server would refuse the pod as a batch pod, or why it should not become one."""
    spec = draft.spec
    for key, value in _MARKS.items():
        if (own := draft.metadata.labels.get(key, value)) != value:
            yield f"it has the label {key}={own}"
    if spec.resources.requests or spec.resources.limits:
        yield "it has pod-level resources, which cannot be batch resources"
    for limit_range in surroundings.ranges:
        yield from range_obstacles(limit_range)
        for limit in limit_range.limits:
            # Converting it would carry it past the limit; left alone, it is refused as it always was.
            for name in _BATCH_NAMES:
                if name in limit.most and _largest(spec, name, limit) > limit.most[name]:
                    most = format_amount(name, limit.most[name])
                    yield f"it asks for more {name} than the {most} that LimitRange {limit_range.name} allows"
    for quota in surroundings.quotas:
        if quota.scopes.matches(_scopes(spec, "BestEffort")):
            yield from quota_obstacles(quota)


def _largest(spec: DraftSpec, name: str, limit: Limit) -> int:
    """What the limit's maximum is compared with."""
    running, before = [0], [0]
    for containers, are_init in ((spec.init_containers, True), (spec.containers, False)):
        for each in containers:
            amount = max(
                parse_amount(name, side.get(name, 0)) for side in (each.resources.requests, each.resources.limits)
            )
            if are_init and each.restart_policy != "Always":
                before.append(amount + (sum(running) if limit.per_pod else 0))
            else:
                running.append(amount)
    return max(*before, sum(running) if limit.per_pod else max(running))


def range_obstacles(limit_range: LimitRange) -> Iterator[str]:
    for limit in limit_range.limits:
        for name in _BATCH_NAMES:
            if limit.least.get(name):
                yield f"LimitRange {limit_range.name} sets a minimum for {name}, and a batch pod asks for none"
            if name in limit.has_ratio:
                yield f"LimitRange {limit_range.name} sets a limit ratio for {name}, and a batch pod asks for none"


def quota_obstacles(quota: Quota) -> Iterator[str]:
    if _is_for_best_effort(quota) and 0 in (quota.hard.get(POD_COUNT), quota.hard.get("count/pods")):
        yield f"ResourceQuota {quota.name} allows no BestEffort pods, and a batch pod is one"


def _is_for_best_effort(quota: Quota) -> bool:
    return any(scope.key == "BestEffort" for scope in quota.scopes.requirements)


def quota_effects(quota: Quota) -> Iterator[str]:
    if not _limited_by(quota).isdisjoint({*_BATCH_NAMES, *_BATCH_NAMES.values()}):
        yield f"ResourceQuota {quota.name} does not limit the cpu and memory of batch pods; a queue's maximum can"
    if _is_for_best_effort(quota):
        yield f"ResourceQuota {quota.name} counts batch pods, as they are BestEffort"


def _side_effects(spec: DraftSpec, surroundings: Surroundings) -> Iterator[str]:
    for quota in surroundings.quotas:
        if any(quota.scopes.matches(_scopes(spec, qos)) for qos in ("BestEffort", "NotBestEffort")):
            yield from quota_effects(quota)
    for _, container in _containers(spec):
        if variables := container.variables_from((CPU, MEMORY)):
            yield (
                f"in a batch pod, {', '.join(variables)} of container {container.name} will hold the node's whole "
                "cpu or memory for a limit, and 0 for a request"
            )
