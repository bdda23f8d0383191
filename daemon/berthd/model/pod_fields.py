"""Finds the fields of a pod's spec that berthd has never heard of, and so might have to honour to schedule it.

A field is known if `pod_json.py` reads it, or if it is listed here as having no bearing on placement. The lists are
those of Kubernetes 1.34.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

from msgspec import inspect

from berthd.model.formats.selectors import NodeSelector, NodeTerm
from berthd.model.pausing import checkpoint
from berthd.model.pod_json import (
    AffinityJson,
    ContainerJson,
    NodeAffinityJson,
    PodAffinityJson,
    PodTermJson,
    PortJson,
    PreferredNodeTerm,
    Requirements,
    SpecJson,
    SpreadJson,
    Toleration,
    VolumeJson,
    WeightedPodTermJson,
)

UNREAD_FIELDS: dict[type, str] = {
    SpecJson: """activeDeadlineSeconds automountServiceAccountToken dnsConfig dnsPolicy enableServiceLinks
        ephemeralContainers hostAliases hostIPC hostPID hostUsers hostname hostnameOverride imagePullSecrets os
        readinessGates restartPolicy runtimeClassName securityContext serviceAccount serviceAccountName
        setHostnameAsFQDN shareProcessNamespace subdomain terminationGracePeriodSeconds""",
    ContainerJson: """args command env envFrom image imagePullPolicy lifecycle livenessProbe readinessProbe resizePolicy
        restartPolicyRules securityContext startupProbe stdin stdinOnce terminationMessagePath terminationMessagePolicy
        tty volumeDevices volumeMounts workingDir""",
    VolumeJson: """azureDisk azureFile cephfs cinder configMap csi downwardAPI fc flexVolume flocker gitRepo glusterfs
        image nfs photonPersistentDisk portworxVolume projected quobyte scaleIO secret storageos vsphereVolume""",
    Requirements: "claims",
    PortJson: "name",
    Toleration: "tolerationSeconds",
    **dict.fromkeys((AffinityJson, NodeAffinityJson, NodeSelector, NodeTerm, PreferredNodeTerm), ""),
    **dict.fromkeys((PodAffinityJson, WeightedPodTermJson, PodTermJson, SpreadJson), ""),
}
"""The parts of a spec that are searched, each with the fields that berthd does not need to read."""

_KNOWN_VALUES: dict[tuple[type, str], tuple[str, ...]] = {
    (SpecJson, "preemptionPolicy"): ("PreemptLowerPriority", "Never"),
    (ContainerJson, "restartPolicy"): ("Always", "OnFailure", "Never"),
    (Toleration, "operator"): ("Equal", "Exists", "Gt", "Lt"),
    (SpreadJson, "whenUnsatisfiable"): ("DoNotSchedule", "ScheduleAnyway"),
    (SpreadJson, "nodeAffinityPolicy"): ("Honor", "Ignore"),
    (SpreadJson, "nodeTaintsPolicy"): ("Honor", "Ignore"),
}


@cache
def known_fields(part: type) -> dict[str, type | None]:
    """Return a part's fields, each with the part that it holds if that is searched too."""
    described = inspect.type_info(part)
    assert isinstance(described, inspect.StructType)
    read = {field.encode_name: _searched_part(field.type) for field in described.fields}
    return dict.fromkeys(UNREAD_FIELDS[part].split()) | read


def _searched_part(shape: inspect.Type) -> type | None:
    if isinstance(shape, inspect.CollectionType):
        return _searched_part(shape.item_type)
    if isinstance(shape, inspect.UnionType):
        return next(filter(None, map(_searched_part, shape.types)), None)
    return shape.cls if isinstance(shape, inspect.StructType) and shape.cls in UNREAD_FIELDS else None


def unknown_fields(value: Any, part: type = SpecJson, path: str = "spec") -> Iterator[str]:
    """Yield the path of each unknown field in a spec's JSON, or `path=value` for an unknown value of an enum."""
    fields = known_fields(part)
    for item in value if isinstance(value, list) else [value]:
        for name, given in item.items() if isinstance(item, dict) else ():
            checkpoint()
            if given in (None, "", []):
                continue
            if name not in fields:
                yield f"{path}.{name}"
            elif inner := fields[name]:
                yield from unknown_fields(given, inner, f"{path}.{name}")
            elif (part, name) in _KNOWN_VALUES and given not in _KNOWN_VALUES[part, name]:
                yield f"{path}.{name}={given}"
