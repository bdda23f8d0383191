"""The ElasticQuotas of Koordinator and of scheduler-plugins. They share a schema, and little of its meaning."""

from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, field
from msgspec.structs import replace

from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import Quantity, Resources, added
from berthd.model.formats.wire import ObjectMeta, Wire, decode
from berthd.model.kinds import Change, Kind
from berthd.model.pod import Pod
from berthd.model.queues.objects import (
    Arrangement,
    ObjectSource,
    QueueDefinition,
    QueueObject,
    amounts_in,
    excess_of,
    reported_amounts,
)
from berthd.model.queues.tree import QueueSettings

T = TypeVar("T")

_PREFIX = "quota.scheduling.koordinator.sh/"
QUOTA_LABEL, PREEMPTIBLE_LABEL = f"{_PREFIX}name", f"{_PREFIX}preemptible"

_RUNTIME = f"{_PREFIX}runtime"
_KOORDINATOR_ROOT, _KOORDINATOR_DEFAULT = "koordinator-root-quota", "koordinator-default-quota"
_KOORDINATOR_BUILT_IN = (_KOORDINATOR_DEFAULT, "koordinator-system-quota")
_UNLIMITED = 2**60
"""Koordinator gives its own quotas a fifth of the largest 64-bit number."""
_ALL_QUOTAS, _NO_QUOTA = "@quotas@", "@unlimited@"
_OUTSIDE = QueueSettings(outside_shares=True, reclaimable=False, preempts_within=True)
"""For pods that no quota with a share governs. They preempt one another by priority, and nobody else."""


class _QuotaSpec(Wire):
    min: dict[str, Quantity] = {}
    max: dict[str, Quantity] = {}


class _QuotaStatus(Wire):
    used: dict[str, Quantity] = {}


class _QuotaJson(Wire):
    metadata: ObjectMeta
    spec: Raw = Raw(b"{}")
    status: _QuotaStatus = field(default_factory=_QuotaStatus)


def _min_and_max(wire: _QuotaJson) -> tuple[Resources, Resources]:
    spec = _QuotaSpec() if bytes(wire.spec) == b"null" else decode(wire.spec, _QuotaSpec)
    minimum, maximum = amounts_in("spec.min", spec.min), amounts_in("spec.max", spec.max)
    if problem := excess_of(minimum, maximum, "spec.min", "spec.max"):
        raise BadInput(problem)
    return minimum, maximum


def _annotation(meta: ObjectMeta, name: str, shape: type[T], absent: str) -> T:
    try:
        return decode(meta.annotations.get(_PREFIX + name) or absent, shape)
    except BadInput as error:
        raise BadInput(f"annotation {_PREFIX}{name}: {error}") from None


def read_koordinator_quota(raw: bytes) -> QueueObject:
    wire = decode(raw, _QuotaJson)
    meta = wire.metadata
    parent = meta.labels.get(f"{_PREFIX}parent", "")
    definition = QueueDefinition(
        meta.name,
        QueueSettings(),
        parent="" if parent == _KOORDINATOR_ROOT else parent,
        key=meta.key,
        created_at=meta.created_at,
        namespaces=(meta.name,) if meta.key == f"{meta.name}/{meta.name}" else (),
        is_parent=meta.labels.get(f"{_PREFIX}is-parent") == "true",
    )
    try:
        listed = _annotation(meta, "namespaces", tuple[str, ...], "[]")
        definition = replace(definition, namespaces=definition.namespaces + listed)
        definition = replace(definition, settings=_koordinator_settings(wire))
    except BadInput as error:
        definition = replace(definition, problem=str(error))
    try:
        runtime = reported_amounts(_annotation(meta, "runtime", dict[str, Quantity], "{}"))
    except BadInput:
        runtime = {}
    return QueueObject(definition, meta.uid, reported_amounts(wire.status.used), runtime)


def _koordinator_settings(wire: _QuotaJson) -> QueueSettings:
    meta = wire.metadata
    minimum, maximum = _min_and_max(wire)
    if meta.name in _KOORDINATOR_BUILT_IN:
        return replace(_OUTSIDE, maximum={name: most for name, most in maximum.items() if most < _UNLIMITED})
    if meta.labels.get(f"{_PREFIX}tree-id"):
        raise BadInput(f"berthd has one quota tree, and cannot evaluate the label {_PREFIX}tree-id")
    given = amounts_in(f"{_PREFIX}shared-weight", _annotation(meta, "shared-weight", dict[str, Quantity], "{}"))
    weights = given if any(given.values()) else {}
    return QueueSettings(
        guaranteed=minimum,
        base=minimum,
        weights={resource: weights.get(resource, most) for resource, most in maximum.items()},
        maximum=maximum,
        capped=True,
        lends=meta.labels.get(f"{_PREFIX}allow-lent-resource") != "false",
        preempts_within=True,
        bounds_non_preemptible=True,
    )


def arrange_koordinator_quotas(definitions: Iterable[QueueDefinition]) -> Arrangement:
    """A quota that is in a namespace and named after it comes before those that only list the namespace."""
    quotas = [definition for definition in definitions if definition.name != _KOORDINATOR_ROOT]
    homes = {quota.name for quota in quotas if quota.key == f"{quota.name}/{quota.name}"}
    quotas = [
        replace(quota, namespaces=tuple(name for name in quota.namespaces if name == quota.name or name not in homes))
        for quota in sorted(quotas, key=lambda quota: (quota.created_at, quota.key))
    ]
    return Arrangement(
        [*quotas, *(QueueDefinition(name, _OUTSIDE) for name in _KOORDINATOR_BUILT_IN)], _KOORDINATOR_DEFAULT
    )


def read_scheduler_plugins_quota(raw: bytes) -> QueueObject:
    """The queue is named after the quota's namespace, since a namespace has only one."""
    wire = decode(raw, _QuotaJson)
    meta = wire.metadata
    namespace = meta.namespace or "default"
    definition = QueueDefinition(namespace, QueueSettings(), _ALL_QUOTAS, meta.key, meta.created_at, (namespace,))
    try:
        minimum, maximum = _min_and_max(wire)
        settings = QueueSettings(minimum, minimum, maximum=maximum, preempts_within=True, reclaims_any_priority=True)
        definition = replace(definition, settings=settings)
    except BadInput as error:
        definition = replace(definition, problem=str(error))
    return QueueObject(definition, meta.uid, reported_amounts(wire.status.used))


def arrange_scheduler_plugins_quotas(definitions: Iterable[QueueDefinition]) -> Arrangement:
    """All quotas go under one parent, whose maximum is the sum of their mins."""
    quotas = sorted(definitions, key=lambda quota: (quota.created_at, quota.key), reverse=True)
    sum_of_mins: Resources = {}
    for oldest in {quota.name: quota for quota in quotas}.values():
        sum_of_mins = added(sum_of_mins, oldest.settings.guaranteed)
    # An invalid quota's min is unknown, so its pods must not use up the others' sum.
    quotas = [replace(quota, parent="") if quota.problem else quota for quota in quotas]
    parent = QueueDefinition(_ALL_QUOTAS, QueueSettings(maximum=sum_of_mins), is_parent=True)
    return Arrangement([*quotas, parent, QueueDefinition(_NO_QUOTA, _OUTSIDE)], _NO_QUOTA)


def _quota_label(pod: Pod | None, _: str) -> str:
    return pod.labels.get(QUOTA_LABEL, "") if pod else ""


def _koordinator_patch(used: dict[str, str | None], share: dict[str, str]) -> dict[str, Any]:
    return {"metadata": {"annotations": {_RUNTIME: msgspec.json.encode(share).decode()}}, "status": {"used": used}}


def _quota_kind(group: str, read: Any) -> Kind[QueueObject]:
    return Kind("ElasticQuota", group, ("v1alpha1",), "elasticquotas", True, read, Change.GROUPS, custom=True)


KOORDINATOR_QUOTAS = _quota_kind("scheduling.sigs.k8s.io", read_koordinator_quota)
SCHEDULER_PLUGINS_QUOTAS = _quota_kind("scheduling.x-k8s.io", read_scheduler_plugins_quota)
KOORDINATOR = ObjectSource("koordinator", KOORDINATOR_QUOTAS, _quota_label, _koordinator_patch, "", reports_share=True)
SCHEDULER_PLUGINS = ObjectSource(
    "scheduler-plugins", SCHEDULER_PLUGINS_QUOTAS, lambda *_: "", lambda used, _: {"status": {"used": used}}, "status"
)
