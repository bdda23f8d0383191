"""The list of nodes, their totals, and the explanation of one node."""

from berthd.model.replies import Answer
from berthd.model.replies.events import Event


class Amounts(Answer, frozen=True, gc=False):
    allocatable: int
    requested: int
    used: int | None
    """Measured; null without a fresh usage report."""
    batch_offered: int | None
    batch_requested: int


class ResourceRoom(Answer, frozen=True):
    allocatable: int
    requested: int


class NodeRow(Answer, frozen=True, gc=False, omit_defaults=True):
    name: str
    status: str
    """`Ready`, `NotReady`, `Cordoned`, or `Unmanaged` outside this berthd's pool."""
    pods: int
    cpu_milli: Amounts
    memory_bytes: Amounts
    batch: str
    """`offered`, or why not: `not-enabled`, `no-report`, `stale` and so on."""
    numa_zones: int = 0
    group: str = ""
    """The value of the label that the list is grouped by."""
    devices: dict[str, ResourceRoom] = {}
    """Extended resources by name, and the devices of ResourceSlices by driver."""


class NodeList(Answer, frozen=True):
    items: list[NodeRow]


class Totals(Answer, frozen=True):
    nodes: int
    by_status: dict[str, int]
    by_batch: dict[str, int]
    measured_nodes: int
    pods: int
    cpu_milli: Amounts
    memory_bytes: Amounts
    devices: dict[str, ResourceRoom]


class Term(Answer, frozen=True):
    name: str
    amount: int
    """In millicores or bytes; negative for what is taken away."""
    note: str = ""


class BatchFigure(Answer, frozen=True):
    amount: int
    policy: str
    terms: list[Term]
    """They add up to `amount`."""


class ZoneBatch(Answer, frozen=True):
    cpu_milli: BatchFigure
    memory_bytes: BatchFigure


class ForecastStep(Answer, frozen=True):
    """Amounts are rounded up to half a percent of the node's capacity."""

    at: str
    used: int
    """The highest use of everything but batch pods in the step."""
    predicted_peak: int | None
    offered: int


class NodeForecast(Answer, frozen=True):
    resource: str
    risk_percent: float
    why_unused: str
    """Why the reclaim threshold applies for now. The four amounts after `capacity` are then 0."""
    capacity: int
    peak: int
    allowance: int
    """What new pods request and do not use yet."""
    margin: int
    predicted_peak: int
    """The sum of the three above."""
    history: list[ForecastStep]
    """The last 288 steps that this daemon has seen, oldest first."""


class NodeBatch(Answer, frozen=True):
    degraded: bool
    why: str
    """For a degraded node, the input that is missing or old."""
    governed: bool
    """Whether berthd sets this node's batch figures."""
    cpu_milli: BatchFigure | None
    memory_bytes: BatchFigure | None
    on_node: dict[str, int]
    """The figures on the Node object. They follow only when the change exceeds the sync threshold."""
    padded: dict[str, int]
    """Those of `on_node` that are above the figure, to cover what running pods hold. No new pod gets that room."""
    zones: dict[str, ZoneBatch]
    layers: tuple[str, ...]
    """The pools, annotations and labels that override the policy's top level here."""
    warnings: tuple[str, ...]
    mid: ZoneBatch | None = None
    """The Mid figures, where berthd offers them."""
    forecasts: list[NodeForecast] = []
    """One for each resource that is offered at a stated risk."""


class DeviceHolder(Answer, frozen=True):
    claim: str
    pods: list[str]
    consumed: dict[str, str]
    """For a share of the device, the quantity of each capacity."""


class DeviceOnNode(Answer, frozen=True):
    driver: str
    pool: str
    device: str
    numa_zone: int | None
    pcie_root: str | None
    holders: list[DeviceHolder]
    problem: str
    """Its taints, or why berthd cannot read it."""


class PodOnNode(Answer, frozen=True):
    pod: str
    state: str
    """Its phase, or `Binding`, `Evicting`, `Terminating`, or `Held` for room that is held for it."""
    qos: str
    priority: int
    batch: bool
    requests: dict[str, int]
    used: dict[str, int]
    cpusets: dict[str, str]


class ZoneAmount(Answer, frozen=True):
    """One resource of a zone, in whole CPUs, bytes or devices."""

    allocatable: int
    free: int


class CpuOwner(Answer, frozen=True):
    owner: str
    """A pod's `namespace/name`, or `free`, `reserved` or `unknown`."""
    count: int
    cpus: str
    """Empty where the report gives only counts."""
    reported: bool = True
    """False for a pod that is charged by prediction."""


class ZoneDescription(Answer, frozen=True):
    id: int
    resources: dict[str, ZoneAmount]
    memory_group: tuple[int, ...]
    cpu_owners: tuple[CpuOwner, ...]
    cores: tuple[tuple[int, ...], ...]
    """The CPU ids of each core."""


class TopologyDescription(Answer, frozen=True):
    reports: tuple[str, ...]
    """The kinds of report in use, best first."""
    problem: str = ""
    """Why the node takes no aligned pod; the fields below are then empty."""
    policy: str = ""
    scope: str = ""
    options: tuple[str, ...] = ()
    unmodelled_options: tuple[str, ...] = ()
    """With any of these, predictions are uncertain."""
    zones: tuple[ZoneDescription, ...] = ()
    unreported_pods: tuple[str, ...] = ()
    """Charged on top of the reports."""
    held_for: tuple[str, ...] = ()
    """Pods that must still fit in what is free."""


class NodeExplanation(Answer, frozen=True):
    node: str
    summary: NodeRow
    labels: dict[str, str]
    taints: list[str]
    resources: dict[str, ResourceRoom]
    batch: NodeBatch
    usage_reported_at: str | None
    topology: TopologyDescription | None
    pods: list[PodOnNode]
    events: list[Event]
    devices: list[DeviceOnNode] = []
