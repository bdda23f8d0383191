"""Defines `[admission]`: what the webhook does to new pods."""

import re
from collections.abc import Mapping
from typing import Annotated

from berthd.model.batch.colocation_node import CLASS_LABEL, QOS_LABEL
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.policy.base import Section, doc

BATCH_LABELS = {QOS_LABEL: "BE", CLASS_LABEL: "koord-batch"}

_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_DNS_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_LABEL_KEY = re.compile(rf"({_DNS_LABEL}(\.{_DNS_LABEL})*/)?{_NAME}")
_LABEL_VALUE = re.compile(f"({_NAME})?")


class BatchProfile(Section, frozen=True):
    """Pods that run on batch capacity. A pod must meet every condition that is given."""

    selector: Annotated[dict[str, str], doc("Labels that the pod must have.")] = {}
    namespace_selector: Annotated[dict[str, str], doc("Labels that its namespace must have.")] = {}
    owner_kinds: Annotated[tuple[str, ...], doc("Kinds of which its controller must be one, such as `Job`.")] = ()
    labels: Annotated[dict[str, str], doc("More labels to give it, such as its queue. Its own are kept.")] = {}

    def __post_init__(self) -> None:
        # The API server would refuse every pod that got such a label.
        for key, value in self.labels.items():
            if not (_LABEL_KEY.fullmatch(key) and _LABEL_VALUE.fullmatch(value)):
                raise BadInput(f"labels: {quoted(key)} = {quoted(value)} is not a valid Kubernetes label")
            if value != BATCH_LABELS.get(key, value):
                raise BadInput(
                    f"labels: a profile makes batch pods, whose {key} is {BATCH_LABELS[key]} and not {value};"
                    " for another class, use a ClusterColocationProfile"
                )
        for kind, maker in (("Deployment", "ReplicaSet"), ("CronJob", "Job")):
            if kind in self.owner_kinds:
                raise BadInput(f"owner_kinds: a {kind} owns no pods itself; write {maker}")

    def covers(self, namespace_labels: Mapping[str, str]) -> bool:
        return self.namespace_selector.items() <= namespace_labels.items()

    def selects(self, labels: Mapping[str, str], owner_kind: str) -> bool:
        return self.selector.items() <= labels.items() and (not self.owner_kinds or owner_kind in self.owner_kinds)


class AdmissionSection(Section, frozen=True):
    """The mutating webhook. It is called only for namespaces that opt in."""

    profiles: Annotated[
        tuple[BatchProfile, ...], doc("The first profile that selects a pod turns it into a batch pod.")
    ] = ()
