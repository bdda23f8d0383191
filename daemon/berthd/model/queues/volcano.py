"""Volcano's Queue objects, and the part of volcano-scheduler.conf that decides what they mean."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct, field
from msgspec.structs import replace

from berthd.model.annotations import pod_annotation
from berthd.model.formats.errors import BadInput, quoted, suggestion
from berthd.model.formats.quantity import CPU, MEMORY, Quantity
from berthd.model.formats.wire import ObjectMeta, Wire, decode
from berthd.model.kinds import Change, Kind
from berthd.model.queues.config_map import only_document
from berthd.model.queues.objects import (
    Arrangement,
    ObjectSource,
    QueueDefinition,
    QueueObject,
    amounts_in,
    excess_of,
    reported_amounts,
)
from berthd.model.queues.tree import ANY_RESOURCE, ROOT, QueueSettings

QUEUE_ANNOTATION = pod_annotation("scheduling.volcano.sh/queue-name")
DEFAULT_QUEUE = "default"

_MAX_WEIGHT = 65535
_ACTIONS = ("enqueue", "allocate", "backfill", "preempt", "reclaim", "shuffle", "gangpreempt", "gangreclaim")
_UNREAD_QUEUE_PLUGINS = ("nodegroup", "resourcequota", "tdm", "cdp")


class _Guarantee(Wire):
    resource: dict[str, Quantity] = {}


class _NodeGroups(Wire):
    required_during_scheduling_ignored_during_execution: tuple[str, ...] = ()


class _QueueAffinity(Wire):
    node_group_affinity: _NodeGroups = field(default_factory=_NodeGroups)
    node_group_anti_affinity: _NodeGroups = field(default_factory=_NodeGroups)


class _QueueSpec(Wire):
    weight: int = 1
    deserved: dict[str, Quantity] = {}
    capability: dict[str, Quantity] = {}
    guarantee: _Guarantee = field(default_factory=_Guarantee)
    parent: str = ""
    reclaimable: bool = True
    priority: int = 0
    affinity: _QueueAffinity = field(default_factory=_QueueAffinity)


class _QueueStatus(Wire):
    state: str = ""
    allocated: dict[str, Quantity] = {}


class _QueueJson(Wire):
    metadata: ObjectMeta
    spec: Raw = Raw(b"{}")
    status: _QueueStatus = field(default_factory=_QueueStatus)


class VolcanoDefinition(QueueDefinition, frozen=True):
    requires_node_groups: bool = False


def read_volcano_queue(raw: bytes) -> QueueObject:
    """Read both `weight` and `deserved`. Which of them counts is for `arrange_volcano_queues` to say."""
    wire = decode(raw, _QueueJson)
    meta = wire.metadata
    definition = VolcanoDefinition(meta.name, QueueSettings(), key=meta.name)
    try:
        spec = _QueueSpec() if bytes(wire.spec) == b"null" else decode(wire.spec, _QueueSpec)
        rules = spec.affinity.node_group_affinity, spec.affinity.node_group_anti_affinity
        definition = replace(
            definition,
            parent="" if spec.parent == ROOT else spec.parent,
            requires_node_groups=any(rule.required_during_scheduling_ignored_during_execution for rule in rules),
        )
        definition = replace(definition, settings=_settings(spec, wire.status.state))
    except BadInput as error:
        definition = replace(definition, problem=str(error))
    return QueueObject(definition, meta.uid, reported_amounts(wire.status.allocated))


def _settings(spec: _QueueSpec, state: str) -> QueueSettings:
    if not 0 <= spec.weight <= _MAX_WEIGHT:
        raise BadInput(f"spec.weight {spec.weight} is not between 1 and {_MAX_WEIGHT}")
    capability = amounts_in("spec.capability", spec.capability)
    maximum = {resource: most for resource, most in capability.items() if most or resource not in (CPU, MEMORY)}
    guaranteed = amounts_in("spec.guarantee", spec.guarantee.resource)
    if problem := excess_of(guaranteed, maximum, "spec.guarantee", "spec.capability"):
        raise BadInput(problem)
    return QueueSettings(
        guaranteed={resource: amount for resource, amount in guaranteed.items() if amount},
        base=amounts_in("spec.deserved", spec.deserved),
        weights={ANY_RESOURCE: spec.weight or 1},
        maximum=maximum,
        lends=not guaranteed,
        rank=spec.priority,
        # A Queue has no state until Volcano's controller has seen it, and in a manifest.
        closed="" if state in ("", "Open") else f"is {state}",
        reclaimable=spec.reclaimable,
        reclaims_any_priority=True,
    )


class VolcanoConfig(Struct, frozen=True):
    """What berthd takes from volcano-scheduler.conf. The defaults are Volcano's."""

    plugin: str = "proportion"
    """`proportion`, `capacity`, or empty for neither."""
    hierarchy: bool = False
    preempts: bool = False
    reclaims: bool = False
    node_groups: bool = False


class _Plugin(Wire):
    name: str
    enable_hierarchy: bool = False


class _Tier(Wire):
    plugins: tuple[_Plugin, ...] = ()


class _ConfigJson(Wire):
    actions: str
    tiers: tuple[_Tier, ...] = ()


def parse_volcano_config(text: str, source: str) -> tuple[VolcanoConfig, list[str]]:
    """Read the file, bare or inside its ConfigMap, and return it with warnings."""
    document, source = only_document(text, source, "volcano-scheduler.conf", literal=False)
    try:
        wire = decode(msgspec.json.encode(document), _ConfigJson)
    except (BadInput, TypeError, ValueError, OverflowError) as error:
        raise BadInput(f"{source}: {error}") from None
    actions = [action.strip() for action in wire.actions.split(",") if action.strip()]
    if unknown := next((action for action in actions if action not in _ACTIONS), None):
        raise BadInput(f"{source}: actions: unknown action {quoted(unknown)}{suggestion(unknown, _ACTIONS)}")
    plugins = {plugin.name: plugin for tier in wire.tiers for plugin in tier.plugins}
    sharing = [name for name in ("proportion", "capacity") if name in plugins]
    if len(sharing) > 1:
        raise BadInput(f"{source}: the plugins proportion and capacity exclude each other")
    warnings = [f"{source}: the plugin {name} is not enforced" for name in _UNREAD_QUEUE_PLUGINS if name in plugins]
    if not sharing:
        warnings.append(f"{source}: neither proportion nor capacity is listed, so weight and deserved do not count")
    config = VolcanoConfig(
        plugin=sharing[0] if sharing else "",
        hierarchy="capacity" in plugins and plugins["capacity"].enable_hierarchy,
        preempts="preempt" in actions or "gangpreempt" in actions,
        reclaims="reclaim" in actions or "gangreclaim" in actions,
        node_groups="nodegroup" in plugins,
    )
    return config, warnings


def arrange_volcano_queues(definitions: Sequence[QueueDefinition], config: VolcanoConfig) -> Arrangement:
    """Keep what the configured plugin reads. `default` exists without an object, as Volcano's scheduler makes one."""
    default = QueueDefinition(DEFAULT_QUEUE, _settings(_QueueSpec(), ""))
    queues = [definition for definition in (*definitions, default) if definition.name != ROOT]
    parents = {definition.parent for definition in queues} if config.hierarchy else set()
    root_key = next((definition.key for definition in definitions if definition.name == ROOT), "")
    arranged = [_configured(definition, config, definition.name in parents) for definition in queues]
    return Arrangement(
        arranged,
        DEFAULT_QUEUE,
        config.preempts or config.reclaims,
        config.reclaims,
        sorts_by_priority=False,
        root_key=root_key,
    )


def _configured(definition: QueueDefinition, config: VolcanoConfig, is_parent: bool) -> QueueDefinition:
    settings, problem = definition.settings, definition.problem
    settings = replace(
        settings,
        base=settings.base if config.plugin == "capacity" else {},
        weights=settings.weights if config.plugin == "proportion" else {},
        capped=config.plugin == "proportion",
        preempts_within=config.preempts,
        sorts_by_priority=not is_parent,
    )
    problem = problem or excess_of(settings.base, settings.maximum, "spec.deserved", "spec.capability")
    if config.node_groups and isinstance(definition, VolcanoDefinition) and definition.requires_node_groups:
        problem = problem or "berthd cannot evaluate the required node groups in spec.affinity"
    return replace(definition, settings=settings, problem=problem, parent=definition.parent if config.hierarchy else "")


def _status_patch(used: dict[str, str | None], _: dict[str, str]) -> dict[str, Any]:
    return {"status": {"allocated": used}}


VOLCANO_QUEUES = Kind(
    "Queue", "scheduling.volcano.sh", ("v1beta1",), "queues", False, read_volcano_queue, Change.GROUPS, custom=True
)
VOLCANO = ObjectSource("volcano", VOLCANO_QUEUES, lambda _, volcano_queue: volcano_queue, _status_patch, "status")
