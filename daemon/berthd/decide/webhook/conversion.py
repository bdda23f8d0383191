"""Turns a pod's cpu and memory into batch or Mid resources, unless its namespace's limits forbid that.

Where a LimitRange or a ResourceQuota wants cpu and memory named, the converted pod names them as 0. That stops the
defaults, satisfies the quota, and leaves the pod BestEffort.
"""

from collections.abc import Iterator, Mapping

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from berthd.decide.webhook.patches import Json, with_metadata
from berthd.model.formats.quantity import (
    BATCH_CPU,
    BATCH_MEMORY,
    CPU,
    MEMORY,
    MID_CPU,
    MID_MEMORY,
    POD_COUNT,
    Quantity,
    format_amount,
    parse_amount,
)
from berthd.model.namespace_limits import LIMIT_RANGES, QUOTAS, Limit, LimitRange, Quota
from berthd.model.node import NAMESPACES
from berthd.model.pausing import checkpoint
from berthd.model.review import DraftContainer, DraftSpec, ResourcesJson
from berthd.state.snapshot import Snapshot

ResourceNames = Mapping[str, str]
"""What `cpu` and `memory` become."""
BATCH_NAMES: ResourceNames = {CPU: BATCH_CPU, MEMORY: BATCH_MEMORY}
MID_NAMES: ResourceNames = {CPU: MID_CPU, MEMORY: MID_MEMORY}

_BATCH_AMOUNTS_ANNOTATION = "node.koordinator.sh/extended-resource-spec"


class NamespaceRules(Struct, frozen=True):
    labels: Mapping[str, str]
    ranges: tuple[LimitRange, ...]
    quotas: tuple[Quota, ...]


def rules_of(snapshot: Snapshot, namespace: str) -> NamespaceRules:
    known = snapshot.objects(NAMESPACES).get(namespace)
    ranges = (limits for limits in snapshot.objects(LIMIT_RANGES).values() if limits.namespace == namespace)
    quotas = (quota for quota in snapshot.objects(QUOTAS).values() if quota.namespace == namespace)
    labels = known.labels if known else {"kubernetes.io/metadata.name": namespace}
    return NamespaceRules(labels, tuple(ranges), tuple(quotas))


def requests_batch(spec: DraftSpec) -> bool:
    return any(_batch_amounts(container.resources) for container in (*spec.init_containers, *spec.containers))


def convert(pod: Json, spec: DraftSpec, names: ResourceNames, rules: NamespaceRules) -> Json:
    """Return the pod with its containers' resources converted, and with the annotation that a koordlet reads."""
    new_spec, must_name, amounts = dict(pod["spec"]), _must_be_named(rules), {}
    for key, containers in (("initContainers", spec.init_containers), ("containers", spec.containers)):
        if containers:
            new_spec[key] = [given for given in new_spec[key] if given is not None]
        for position, container in enumerate(containers):
            checkpoint()
            converted = _converted(container.resources, names, must_name)
            if converted != container.resources:
                new_spec[key][position] = new_spec[key][position] | {"resources": msgspec.to_builtins(converted)}
            if key == "containers" and (own := _batch_amounts(converted)):
                amounts[container.name] = own
    recorded = {_BATCH_AMOUNTS_ANNOTATION: msgspec.json.encode({"containers": amounts}).decode()}
    return with_metadata(pod | {"spec": new_spec}, annotations=recorded) if amounts else pod | {"spec": new_spec}


def _batch_amounts(resources: ResourcesJson) -> dict[str, dict[str, Quantity]]:
    sides = (("limits", resources.limits), ("requests", resources.requests))
    amounts = {side: {name: given[name] for name in BATCH_NAMES.values() if name in given} for side, given in sides}
    return {side: named for side, named in amounts.items() if named}


def _converted(resources: ResourcesJson, names: ResourceNames, must_name: set[str]) -> ResourcesJson:
    requests, limits = dict(resources.requests), dict(resources.limits)
    has_huge_pages = any(name.startswith("hugepages-") for name in requests | limits)
    for name, new_name in names.items():
        # Beside an amount that is already converted, an ordinary one is a LimitRange's default.
        is_converted = new_name in requests or new_name in limits
        for side in (requests, limits):
            given = side.pop(name, 0)
            if (amount := parse_amount(name, given)) and not is_converted:
                side[new_name] = str(amount if name == CPU else given)
            if name in must_name or has_huge_pages:  # Huge pages are valid only beside cpu or memory.
                side[name] = "0"
        if new_name in limits:
            requests.setdefault(new_name, limits[new_name])
    return replace(resources, requests=requests, limits=limits)


def _must_be_named(rules: NamespaceRules) -> set[str]:
    limits = [limit for limit_range in rules.ranges for limit in limit_range.limits]
    named = {name for limit in limits for name in (*limit.least, *limit.most, *limit.defaulted)}
    return named | {name for quota in rules.quotas for name in _limited_by(quota)}


def _limited_by(quota: Quota) -> set[str]:
    return {key.removeprefix("requests.").removeprefix("limits.") for key in quota.hard}


def _scopes(spec: DraftSpec, qos_scope: str) -> dict[str, str]:
    scopes = {qos_scope: "", "NotTerminating" if spec.active_deadline_seconds is None else "Terminating": ""}
    return scopes | ({"PriorityClass": spec.priority_class_name} if spec.priority_class_name else {})


def namespace_obstacles(spec: DraftSpec, rules: NamespaceRules) -> Iterator[str]:
    """Yield why the API server would refuse the converted pod, or would admit one that it should refuse."""
    for limit_range in rules.ranges:
        yield from range_obstacles(limit_range)
        for limit in limit_range.limits:
            # Converting the pod would carry it past the maximum. Left alone, it is refused as it always was.
            for name in (CPU, MEMORY):
                if name in limit.most and _largest(spec, name, limit) > limit.most[name]:
                    most = format_amount(name, limit.most[name])
                    yield f"it asks for more {name} than the {most} that LimitRange {limit_range.name} allows"
    for quota in rules.quotas:
        if quota.scopes.matches(_scopes(spec, "BestEffort")):
            yield from quota_obstacles(quota)


def _largest(spec: DraftSpec, name: str, limit: Limit) -> int:
    """Return the amount that the limit's maximum is compared with."""

    def amount_of(container: DraftContainer) -> int:
        resources = container.resources
        return max(parse_amount(name, side.get(name, 0)) for side in (resources.requests, resources.limits))

    running_total = peak = 0
    steps = [(init, init.restart_policy == "Always") for init in spec.init_containers]
    for container, keeps_running in (*steps, *((container, True) for container in spec.containers)):
        amount = amount_of(container)
        peak = max(peak, amount + (running_total if limit.per_pod else 0))
        if keeps_running:
            running_total += amount
    return peak


def range_obstacles(limit_range: LimitRange) -> Iterator[str]:
    for limit in limit_range.limits:
        for name in (CPU, MEMORY):
            if limit.least.get(name):
                yield f"LimitRange {limit_range.name} sets a minimum for {name}, and a batch pod asks for none"
            if name in limit.has_ratio:
                yield f"LimitRange {limit_range.name} sets a limit ratio for {name}, and a batch pod asks for none"


def quota_obstacles(quota: Quota) -> Iterator[str]:
    if _is_for_best_effort(quota) and 0 in (quota.hard.get(POD_COUNT), quota.hard.get("count/pods")):
        yield f"ResourceQuota {quota.name} allows no BestEffort pods, and a batch pod is one"


def _is_for_best_effort(quota: Quota) -> bool:
    return any(scope.key == "BestEffort" for scope in quota.scopes.requirements)


def quota_effects(quota: Quota, names: ResourceNames = BATCH_NAMES) -> Iterator[str]:
    limited = _limited_by(quota)
    if escaped := [name for name, new_name in names.items() if name in limited and new_name not in limited]:
        keys = " and ".join(f"requests.{names[name]}" for name in escaped)
        yield f"ResourceQuota {quota.name} does not limit the {' and '.join(escaped)} of batch pods; add {keys} to it"
    if _is_for_best_effort(quota):
        yield f"ResourceQuota {quota.name} counts batch pods, as they are BestEffort"


def namespace_effects(spec: DraftSpec, names: ResourceNames, rules: NamespaceRules) -> Iterator[str]:
    """Yield how the namespace's quotas will treat the converted pod differently."""
    for quota in rules.quotas:
        if any(quota.scopes.matches(_scopes(spec, qos)) for qos in ("BestEffort", "NotBestEffort")):
            yield from quota_effects(quota, names)


def container_effects(spec: DraftSpec) -> Iterator[str]:
    for container in (*spec.init_containers, *spec.containers):
        if variables := container.variables_from((CPU, MEMORY)):
            yield (
                f"in a batch pod, {', '.join(variables)} of container {container.name} will hold the node's whole "
                "cpu or memory for a limit, and 0 for a request"
            )
