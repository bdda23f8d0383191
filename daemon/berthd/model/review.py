"""Declares the fields of an AdmissionReview, and of the pod or workload in it, that the webhook reads."""

from typing import Any

import msgspec
from msgspec import field

from berthd.model.formats.quantity import Quantity
from berthd.model.formats.wire import ObjectMeta, Wire, decode


class ResourcesJson(Wire):
    """A container's whole `resources`, since the webhook writes it back."""

    requests: dict[str, Quantity] = {}
    limits: dict[str, Quantity] = {}
    claims: tuple[Any, ...] = ()


class _ResourceField(Wire):
    resource: str = ""


class _ValueSource(Wire):
    resource_field_ref: _ResourceField | None = None


class _Variable(Wire):
    name: str = ""
    value_from: _ValueSource | None = None


class DraftContainer(Wire):
    name: str = ""
    resources: ResourcesJson = field(default_factory=ResourcesJson)
    restart_policy: str = ""
    env: tuple[_Variable, ...] = ()

    def variables_from(self, resources: tuple[str, ...]) -> list[str]:
        """Return the environment variables that the downward API fills from a request or limit of these resources."""
        fields = {entry.name: entry.value_from.resource_field_ref for entry in self.env if entry.value_from}
        return [name for name, ref in fields.items() if ref and ref.resource.partition(".")[2] in resources]


class DraftSpec(Wire):
    containers: tuple[DraftContainer, ...]
    init_containers: tuple[DraftContainer, ...] = ()
    resources: ResourcesJson = field(default_factory=ResourcesJson)
    scheduler_name: str = ""
    node_name: str = ""
    priority: int = 0
    priority_class_name: str = ""
    active_deadline_seconds: int | None = None


class Draft(Wire):
    """A pod that is about to be created, or the template of such pods."""

    metadata: ObjectMeta
    spec: DraftSpec

    @property
    def owner_kind(self) -> str:
        return next((owner.kind for owner in self.metadata.owner_references if owner.controller), "")


class _WorkloadSpec(Wire):
    template: dict[str, Any]


class _Workload(Wire):
    spec: _WorkloadSpec


class _CronSpec(Wire):
    job_template: _Workload


class _CronJob(Wire):
    spec: _CronSpec


POD_OWNERS = {"Job": "Job", "CronJob": "Job", "Deployment": "ReplicaSet", "StatefulSet": "StatefulSet"}
"""From the kind of a workload to that of its pods' controller."""


def pod_in(kind: str, raw: msgspec.Raw) -> dict[str, Any]:
    """Return the JSON of a pod, or of the pods that a workload would make."""
    if kind == "Pod":
        return decode(raw, dict[str, Any])
    workload = decode(raw, _CronJob).spec.job_template if kind == "CronJob" else decode(raw, _Workload)
    return workload.spec.template | {"metadata": workload.spec.template.get("metadata") or {}}


class _KindJson(Wire):
    kind: str


class ReviewRequest(Wire):
    kind: _KindJson
    operation: str
    namespace: str = ""
    sub_resource: str = ""
    object: msgspec.Raw = msgspec.Raw(b"null")


class Review(Wire):
    request: ReviewRequest


class _Identity(Wire):
    uid: str


class ReviewEnvelope(Wire):
    """The least that an answer needs."""

    request: _Identity
