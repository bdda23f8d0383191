"""Declares the fields of a Pod's JSON that berthd reads."""

import re

from msgspec import Struct, field

from berthd.model.disks import DiskSourcesJson
from berthd.model.formats.quantity import Quantity
from berthd.model.formats.selectors import LabelSelector, NodeSelector, NodeTerm
from berthd.model.formats.wire import Condition, ObjectMeta, Wire
from berthd.model.node import Taint

_INTEGER = re.compile("0|-?[1-9][0-9]{0,18}")
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def _is_int64(text: str) -> bool:
    """Return whether Kubernetes compares the text as a number. It allows no plus sign and no leading zero."""
    return _INTEGER.fullmatch(text) is not None and -(2**63) <= int(text) < 2**63


class Toleration(Struct, frozen=True, gc=False):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        if self.effect not in ("", taint.effect) or self.key not in ("", taint.key):
            return False
        if self.operator in ("Gt", "Lt"):
            if not (_is_int64(self.value) and _is_int64(taint.value)):
                return False
            return int(taint.value) > int(self.value) if self.operator == "Gt" else int(taint.value) < int(self.value)
        return self.operator == "Exists" or (self.operator in ("", "Equal") and self.value == taint.value)


class PreferredNodeTerm(Struct, frozen=True, gc=False):
    weight: int
    preference: NodeTerm


class Present(Wire):
    """An object of which only the presence matters."""


class Named(Wire):
    name: str = ""


class ResourceClaimRefJson(Wire):
    """An entry of `resourceClaims` or of `resourceClaimStatuses`, or the `extendedResourceClaimStatus`."""

    name: str = ""
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class Requirements(Wire):
    requests: dict[str, Quantity] = {}
    limits: dict[str, Quantity] = {}


class PortJson(Wire):
    container_port: int = 0
    host_port: int = 0
    protocol: str = "TCP"
    host_ip: str = field(default="", name="hostIP")


class RestartRuleJson(Wire):
    action: str = ""


class MountJson(Wire):
    bind_mount_options: tuple[str, ...] = ()


class ContainerJson(Wire):
    name: str = ""
    resources: Requirements = field(default_factory=Requirements)
    ports: tuple[PortJson, ...] = ()
    restart_policy: str = ""
    restart_policy_rules: tuple[RestartRuleJson, ...] = ()
    volume_mounts: tuple[MountJson, ...] = ()


class PodTermJson(Wire):
    topology_key: str = ""
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()


class WeightedPodTermJson(Wire):
    weight: int
    pod_affinity_term: PodTermJson


class PodAffinityJson(Wire):
    required: tuple[PodTermJson, ...] = field(default=(), name=_REQUIRED)
    preferred: tuple[WeightedPodTermJson, ...] = field(default=(), name=_PREFERRED)


class NodeAffinityJson(Wire):
    required: NodeSelector | None = field(default=None, name=_REQUIRED)
    preferred: tuple[PreferredNodeTerm, ...] = field(default=(), name=_PREFERRED)


class AffinityJson(Wire):
    node_affinity: NodeAffinityJson = field(default_factory=NodeAffinityJson)
    pod_affinity: PodAffinityJson = field(default_factory=PodAffinityJson)
    pod_anti_affinity: PodAffinityJson = field(default_factory=PodAffinityJson)


class SpreadJson(Wire):
    max_skew: int = 1
    topology_key: str = ""
    when_unsatisfiable: str = "DoNotSchedule"
    label_selector: LabelSelector | None = None
    min_domains: int = 1
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"
    match_label_keys: tuple[str, ...] = ()


class ClaimSourceJson(Wire):
    claim_name: str = ""


class VolumeJson(DiskSourcesJson):
    name: str = ""
    persistent_volume_claim: ClaimSourceJson | None = None
    ephemeral: Present | None = None
    empty_dir: Present | None = None
    host_path: Present | None = None


class GroupRefJson(Wire):
    """`schedulingGroup` from Kubernetes 1.36 on, or `workloadRef` in 1.35."""

    pod_group_name: str = ""
    name: str = ""
    pod_group: str = ""
    pod_group_replica_key: str = ""


class SpecJson(Wire):
    containers: tuple[ContainerJson, ...] = ()
    init_containers: tuple[ContainerJson, ...] = ()
    resources: Requirements | None = None
    overhead: dict[str, Quantity] = {}
    node_name: str = ""
    scheduler_name: str = ""
    priority: int = 0
    priority_class_name: str = ""
    preemption_policy: str = ""
    host_network: bool = False
    host_users: bool = True
    node_selector: dict[str, str] = {}
    affinity: AffinityJson | None = None
    tolerations: tuple[Toleration, ...] = ()
    topology_spread_constraints: tuple[SpreadJson, ...] = ()
    scheduling_gates: tuple[Named, ...] = ()
    resource_claims: tuple[ResourceClaimRefJson, ...] = ()
    volumes: tuple[VolumeJson, ...] = ()
    scheduling_group: GroupRefJson | None = None
    workload_ref: GroupRefJson | None = None
    termination_grace_period_seconds: int = 30
    active_deadline_seconds: int | None = None


class ContainerStatusJson(Wire):
    name: str = ""
    restart_count: int = 0
    resources: Requirements | None = None
    allocated_resources: dict[str, Quantity] = {}


class StatusJson(Wire):
    phase: str = ""
    reason: str = ""
    qos_class: str = ""
    nominated_node_name: str = ""
    start_time: str | None = None
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatusJson, ...] = ()
    init_container_statuses: tuple[ContainerStatusJson, ...] = ()
    resource_claim_statuses: tuple[ResourceClaimRefJson, ...] = ()
    extended_resource_claim_status: ResourceClaimRefJson | None = None
    resources: Requirements | None = None
    allocated_resources: dict[str, Quantity] = {}


class PodJson(Wire):
    metadata: ObjectMeta
    spec: SpecJson = field(default_factory=SpecJson)
    status: StatusJson = field(default_factory=StatusJson)
