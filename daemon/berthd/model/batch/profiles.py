"""Reads Koordinator's ClusterColocationProfiles, which say how the webhook changes new pods."""

import re
from typing import Any

from msgspec import Struct, field

from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.selectors import LabelSelector, Selector, read_selector
from berthd.model.formats.wire import ObjectMeta, Wire, decode
from berthd.model.kinds import Kind

_KEEPS_RESOURCES = "config.koordinator.sh/skip-update-resources"


class ProfileSpec(Wire):
    namespace_selector: LabelSelector = field(default_factory=LabelSelector)
    selector: LabelSelector = field(default_factory=LabelSelector)
    probability: int | str = 100
    qos_class: str = ""
    priority_class_name: str = ""
    koordinator_priority: int | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    label_keys_mapping: dict[str, str] = {}
    annotation_keys_mapping: dict[str, str] = {}
    label_suffixes: dict[str, str] = {}
    scheduler_name: str = ""
    patch: dict[str, Any] = {}
    """A strategic merge patch of the pod."""


class _ProfileJson(Wire):
    metadata: ObjectMeta
    spec: ProfileSpec = field(default_factory=ProfileSpec)


class ColocationProfile(Struct, frozen=True, gc=False):
    name: str
    namespaces: Selector
    pods: Selector
    percent: int
    """The share of the selected pods that it applies to."""
    keeps_resources: bool
    spec: ProfileSpec


def read_profile(raw: bytes) -> ColocationProfile:
    wire = decode(raw, _ProfileJson)
    spec = wire.spec
    if not (percent := re.fullmatch(r"([0-9]{1,9})%?", str(spec.probability))):
        raise BadInput(f"probability: {quoted(spec.probability)} is not a percentage such as 20 or 20%")
    namespaces, pods = read_selector(spec.namespace_selector), read_selector(spec.selector)
    keeps_resources = _KEEPS_RESOURCES in wire.metadata.annotations
    return ColocationProfile(wire.metadata.name, namespaces, pods, int(percent[1]), keeps_resources, spec)


COLOCATION_PROFILES = Kind(
    "ClusterColocationProfile",
    "config.koordinator.sh",
    ("v1alpha1",),
    "clustercolocationprofiles",
    False,
    read_profile,
    custom=True,
)
