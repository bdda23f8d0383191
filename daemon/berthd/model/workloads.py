"""Reads controllers and Services, whose selectors say which pods belong together, and PodDisruptionBudgets."""

from functools import partial

from msgspec import Struct, field

from berthd.model.formats.selectors import LabelSelector, Selector, read_selector, selector_for
from berthd.model.formats.wire import ObjectMeta, Wire, decode
from berthd.model.kinds import Change, Kind


class Workload(Struct, frozen=True, gc=False):
    kind: str
    namespace: str
    name: str
    uid: str
    labels: dict[str, str]
    selector: Selector
    replicas: int
    pod_labels: dict[str, str]


class _Template(Wire):
    metadata: ObjectMeta = field(default_factory=ObjectMeta)


class _SetSpec(Wire):
    selector: LabelSelector | None = None
    replicas: int = 1
    template: _Template = field(default_factory=_Template)


class _MapSpec(Wire):
    selector: dict[str, str] = {}
    replicas: int = 1
    template: _Template = field(default_factory=_Template)


class _SetJson(Wire):
    metadata: ObjectMeta
    spec: _SetSpec = field(default_factory=_SetSpec)


class _MapJson(Wire):
    metadata: ObjectMeta
    spec: _MapSpec = field(default_factory=_MapSpec)


def _read_workload(kind: str, raw: bytes) -> Workload:
    wire = decode(raw, _MapJson) if kind in ("Service", "ReplicationController") else decode(raw, _SetJson)
    meta, spec = wire.metadata, wire.spec
    selector = selector_for(spec.selector) if isinstance(spec, _MapSpec) else read_selector(spec.selector)
    namespace = meta.namespace or "default"
    return Workload(
        kind, namespace, meta.name, meta.uid, meta.labels, selector, spec.replicas, spec.template.metadata.labels
    )


def _workload_kind(name: str, group: str) -> Kind[Workload]:
    return Kind(name, group, ("v1",), f"{name.lower()}s", True, partial(_read_workload, name))


SERVICES = _workload_kind("Service", "")
CONTROLLERS = {
    "ReplicaSet": _workload_kind("ReplicaSet", "apps"),
    "StatefulSet": _workload_kind("StatefulSet", "apps"),
    "ReplicationController": _workload_kind("ReplicationController", ""),
}


class Budget(Struct, frozen=True, gc=False):
    """A PodDisruptionBudget."""

    key: str
    namespace: str
    selector: Selector
    disruptions_allowed: int
    """0 while the status lags the spec, as the Eviction API has it."""
    disrupted_pods: frozenset[str]
    """Names of the pods whose eviction `disruptions_allowed` already counts."""
    unready_pods_are_free: bool
    """Whether the Eviction API would now let a pod that is not ready go without drawing on the budget."""
    always_allows_unready: bool
    """Its `unhealthyPodEvictionPolicy` is `AlwaysAllow`."""


class _BudgetSpec(Wire):
    selector: LabelSelector | None = None
    unhealthy_pod_eviction_policy: str = ""


class _BudgetStatus(Wire):
    observed_generation: int | None = None
    disruptions_allowed: int = 0
    disrupted_pods: dict[str, str] = {}
    current_healthy: int = 0
    desired_healthy: int = 0


class _BudgetJson(Wire):
    metadata: ObjectMeta
    spec: _BudgetSpec = field(default_factory=_BudgetSpec)
    status: _BudgetStatus = field(default_factory=_BudgetStatus)


def read_budget(raw: bytes) -> Budget:
    wire = decode(raw, _BudgetJson)
    status = wire.status
    lags = status.observed_generation is not None and status.observed_generation < wire.metadata.generation
    always_allows = wire.spec.unhealthy_pod_eviction_policy == "AlwaysAllow"
    return Budget(
        key=wire.metadata.key,
        namespace=wire.metadata.namespace or "default",
        selector=read_selector(wire.spec.selector),
        disruptions_allowed=0 if lags else status.disruptions_allowed,
        disrupted_pods=frozenset(status.disrupted_pods),
        unready_pods_are_free=always_allows or status.current_healthy >= status.desired_healthy > 0,
        always_allows_unready=always_allows,
    )


BUDGETS = Kind("PodDisruptionBudget", "policy", ("v1",), "poddisruptionbudgets", True, read_budget, Change.BUDGETS)
