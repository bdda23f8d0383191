"""Decides when batch figures are written to a Node and to its zones, and builds the patches that write or remove them.

A kubelet that restarts admits its pods again, and kills those that the Node has no room for. So a Node never advertises
less of a resource than its pods hold. Where the figure is lower, the Node shows what is held, and the figure goes into
an annotation from which `Node.allocatable` is read: with a figure of 2Gi and 3Gi held, the kubelet sees 3Gi and the fit
check sees 2Gi.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from berthd.decide.batch.calculator import Degraded, Figures, ZoneFigures
from berthd.decide.batch.mid import MID_OWNER_ANNOTATION
from berthd.model.batch.colocation import Colocation
from berthd.model.batch.colocation_node import RECLAIMED_RESOURCES, TopologyZone
from berthd.model.batch.config_layers import json_object
from berthd.model.batch.history import HISTORY_ANNOTATION
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import BATCH_CPU, BATCH_MEMORY, MAX_AMOUNT, MID_CPU, MID_MEMORY, NANOS, Resources
from berthd.model.node import OFFERED_ANNOTATION, Node, OfferedJson
from berthd.model.pod import Pod

ORIGIN_ANNOTATION = "node.koordinator.sh/originExtendedAllocatable"
OWNER_ANNOTATION = "berthd.io/batch-figures"
"""Marks the figures on a Node as berthd's, so that it never removes anybody else's. Its value names the Lease."""

BATCH_RESOURCES = (BATCH_CPU, BATCH_MEMORY)

Patch = dict[str, Any]


def differs(old: float | None, new: float | None, threshold: float) -> bool:
    """Return whether a figure appeared, disappeared or left the band around its old value."""
    if old is None or new is None:
        return (old is None) != (new is None)
    return abs(new - old) > old * threshold


def _resources_to_write(node: Node, verdict: Figures | None) -> tuple[str, ...]:
    has_mid = (verdict is not None and verdict.mid is not None) or MID_OWNER_ANNOTATION in node.annotations
    return RECLAIMED_RESOURCES if has_mid else BATCH_RESOURCES


def needs_sync(node: Node, verdict: Figures) -> bool:
    """Return whether the Node's figures are too far from the verdict's to wait for a timed write."""
    threshold, amounts = verdict.strategy.strategy.resource_diff_threshold, _amounts(verdict)
    names = _resources_to_write(node, verdict)
    return any(differs(node.allocatable.get(name), amounts.get(name), threshold) for name in names)


def held_by(pods: Iterable[Pod]) -> dict[str, int]:
    """Sum the batch and Mid resources that the kubelet charges these pods of one node, terminating ones included."""
    held: dict[str, int] = {}
    for pod in pods:
        for name in RECLAIMED_RESOURCES:
            if name in pod.shape.requests and not (pod.reserved_for or pod.finished):
                held[name] = min(held.get(name, 0) + pod.shape.requests[name], MAX_AMOUNT)
    return held


def padding_for(offered: Resources, held: Resources) -> dict[str, int]:
    """Return what is held of each resource whose figure is lower than that, or absent."""
    return {name: amount for name, amount in held.items() if amount > offered.get(name, 0)}


def is_urgent(node: Node, verdict: Figures, owner: str, held: Resources) -> bool:
    """Return whether a difference between the Node and the verdict is more than noise."""
    advertised, names = node.advertised, _resources_to_write(node, verdict)
    uneven = any(node.capacity.get(name) != advertised.get(name) for name in names)
    if node.padded != padding_for(node.allocatable, {name: held[name] for name in names if name in held}):
        return True
    return verdict.degraded or uneven or node.annotations.get(OWNER_ANNOTATION) != owner or needs_sync(node, verdict)


def has_moved(old: Figures | None, new: Figures | None) -> bool:
    """Return whether two verdicts differ by more than noise. None stands for a node that is to be cleaned."""
    if old is None or new is None:
        return old is not new
    threshold = new.strategy.strategy.resource_diff_threshold
    before, after = _amounts(old), _amounts(new)
    return any(differs(before.get(name), after.get(name), threshold) for name in RECLAIMED_RESOURCES)


def is_ours(node: Node, colocation: Colocation) -> bool:
    """Return whether berthd decides this node's figures."""
    return colocation.governs or OWNER_ANNOTATION in node.annotations


def _amounts(verdict: Figures | ZoneFigures | None) -> dict[str, int]:
    if verdict is None or verdict.cpu_milli is None or verdict.memory_bytes is None:
        return {}
    amounts = {BATCH_CPU: verdict.cpu_milli, BATCH_MEMORY: verdict.memory_bytes}
    if isinstance(verdict, Figures) and verdict.mid:
        amounts |= {MID_CPU: verdict.mid[0].published, MID_MEMORY: verdict.mid[1].published}
    return amounts


def with_figures(node: Node, verdict: Figures, colocation: Colocation) -> Node:
    """Return the Node as it would be with the verdict written to it."""
    if not is_ours(node, colocation):
        return node
    names = _resources_to_write(node, verdict)

    def applied(resources: Mapping[str, int]) -> dict[str, int]:
        return {name: amount for name, amount in resources.items() if name not in names} | _amounts(verdict)

    return replace(node, capacity=applied(node.capacity), allocatable=applied(node.allocatable))


def _origins(annotation: str | None) -> dict[str, Any]:
    try:
        resources = json_object(annotation or "{}").get("resources")
    except BadInput:
        return {}
    return resources if isinstance(resources, dict) else {}


def _origin_annotation(old: str | None, origins: Mapping[str, int]) -> str | None:
    """Return the annotation with these batch figures and its other resources kept, or None if that is empty."""
    kept = {name: value for name, value in _origins(old).items() if name not in BATCH_RESOURCES}
    kept |= {name: str(amount) for name, amount in origins.items()}
    return msgspec.json.encode({"resources": kept}, order="sorted").decode() if kept else None


def _is_handed_back(node: Node) -> bool:
    """Return whether Koordinator has written figures of its own since berthd withdrew, leaving only what was held."""
    if not any(name in node.padded and name not in node.allocatable for name in BATCH_RESOURCES):
        return False
    origins = _origins(node.annotations.get(ORIGIN_ANNOTATION))
    return any(origins.get(name, "0") != "0" for name in BATCH_RESOURCES)


def node_patch(node: Node, verdict: Figures | None, held: Resources, owner: str = "berthd") -> Patch | None:
    """Return a merge patch for `nodes/status`, or None if the Node is right as it is.

    Without a verdict, or for a node outside the policy, it removes every trace, once nothing is held.
    """
    amounts, origins = _amounts(verdict), {}
    if verdict is not None and verdict.terms is not None:
        origins = {BATCH_CPU: verdict.terms[0].origin, BATCH_MEMORY: verdict.terms[1].origin}
    elif verdict is not None and verdict.cause is not Degraded.NOT_ENABLED:
        origins = dict.fromkeys(BATCH_RESOURCES, 0)
    if not origins and _is_handed_back(node):
        return {
            "metadata": {"annotations": dict.fromkeys((OWNER_ANNOTATION, MID_OWNER_ANNOTATION, OFFERED_ANNOTATION))}
        }
    names = _resources_to_write(node, verdict)
    padding = padding_for(amounts, {name: held[name] for name in names if name in held})
    offered = OfferedJson(1, {name: amounts.get(name) for name in sorted(padding)})
    annotations = {
        ORIGIN_ANNOTATION: _origin_annotation(node.annotations.get(ORIGIN_ANNOTATION), origins),
        OWNER_ANNOTATION: owner if origins or padding else None,
        OFFERED_ANNOTATION: msgspec.json.encode(offered).decode() if padding else None,
    }
    if not origins and HISTORY_ANNOTATION in node.annotations:
        annotations[HISTORY_ANNOTATION] = None
    amounts, advertised = amounts | padding, node.advertised
    if MID_CPU in names:
        annotations[MID_OWNER_ANNOTATION] = owner if MID_CPU in amounts or MID_MEMORY in amounts else None
    shown = all(node.capacity.get(name) == advertised.get(name) == amounts.get(name) for name in names)
    if shown and all(node.annotations.get(name) == value for name, value in annotations.items()):
        return None
    quantities = {name: str(amounts[name]) if name in amounts else None for name in names}
    return {"metadata": {"annotations": annotations}, "status": {"capacity": quantities, "allocatable": quantities}}


def topology_patch(raw: bytes, zones: tuple[TopologyZone, ...], verdict: Figures | None) -> Patch | None:
    """Return a merge patch for the NodeResourceTopology with this JSON and zones, or None if it is near enough."""
    threshold = verdict.strategy.strategy.resource_diff_threshold if verdict else 0.0
    changes: dict[tuple[int, str], int | None] = {}
    for position, zone in enumerate(zones):
        wanted = _amounts(verdict.zones.get(zone.name) if verdict else None)
        for name in BATCH_RESOURCES:
            if differs(zone.batch[name] / NANOS if name in zone.batch else None, wanted.get(name), threshold):
                changes[position, name] = wanted.get(name)
    if not changes:
        return None
    document = msgspec.json.decode(raw)
    listed = [zone for zone in document["zones"] if zone is not None]
    for (position, name), amount in changes.items():
        resources = [item for item in listed[position].get("resources") or () if item is not None]
        entry = {"name": name} | dict.fromkeys(("capacity", "allocatable", "available"), str(amount))
        if amount is None:
            resources = [item for item in resources if item.get("name") != name]
        elif name in zones[position].batch:
            resources = [entry if item.get("name") == name else item for item in resources]
        else:
            resources = sorted([*resources, entry], key=lambda item: item.get("name") or "")
        listed[position]["resources"] = resources
    # A merge patch replaces the whole list, so the version keeps it from undoing a newer report.
    version = document.get("metadata", {}).get("resourceVersion")
    return {"metadata": {"resourceVersion": version} if version else {}, "zones": listed}
