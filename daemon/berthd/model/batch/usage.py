"""Reads a node's usage report, which is Koordinator's NodeMetric, down to the figures that decisions use."""

from collections.abc import Iterable
from typing import Literal, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from berthd.model.batch.push import Amount
from berthd.model.formats.errors import BadInput, printable, quoted
from berthd.model.formats.quantity import CPU, MEMORY, NANOS, Quantity, nanos_to_amount, parse_resource_nanos
from berthd.model.formats.times import format_duration, format_time, parse_time
from berthd.model.formats.wire import Wire, decode
from berthd.model.kinds import Change, Kind
from berthd.model.node import Node

T = TypeVar("T")

MAX_FUTURE_SECONDS = 3600.0
"""A report from further ahead would stay fresh, and shadow newer ones, long after its sender had died."""

LACKS_ANNOTATION = "berthd.io/agent-lacks"
ENFORCES_ANNOTATION = "berthd.io/agent-enforces"
NEWEST_SAMPLE_ANNOTATION = "berthd.io/newest-sample"
HUGE_PAGES_ANNOTATION = "berthd.io/huge-pages-left-out"
"""The bytes of huge pages that berthd's agent has left out of the node's memory use."""

BATCH_CLASSES = ("koord-batch", "koord-free")
SERVICE_CLASSES = ("koord-prod", "koord-mid")

Nanos = tuple[int, int]
"""CPU and memory, in billionths of a core and of a byte."""

_NANOS_PER_SUFFIX = {"": NANOS, "n": 1, "u": 10**3, "m": 10**6, "Ki": NANOS << 10, "Mi": NANOS << 20}
_MAX_PLAIN_DIGITS = 30
_MAX_LACKS, _MAX_LACK_CHARACTERS = 10, 300


class NewestSample(Struct, frozen=True, gc=False, rename="camel"):
    """The agent's last sample. The rest of a report is means over minutes."""

    outside_pods_bytes: Amount
    pod_bytes: dict[str, Amount]
    """Memory use, by `namespace/name`."""
    service_cpu_milli: Amount = 0
    """The CPU use of everything but batch pods."""


class NodeUsage(Struct, frozen=True, gc=False):
    node: str
    updated_at: float | None
    system: Nanos | None = None
    """What runs outside pods and host applications. None when the report has no `nodeMetric`."""
    total: Nanos | None = None
    """Everything on the node: `nodeUsage`, or else the sum of the parts. None when the report gives neither."""
    outside_pods: Nanos | None = None
    """The system and all host applications, or else the total less the pods. None when `total` is."""
    host_services: Nanos = (0, 0)
    """The host applications of class prod or mid."""
    pods: dict[str, Nanos] = {}
    """By `namespace/name`."""
    batch_pods: tuple[str, ...] = ()
    """The pods that the report itself puts in class batch or free."""
    lacks: tuple[str, ...] = ()
    """What berthd's agent says it could not read."""
    enforces: bool | None = None
    """Whether berthd's agent limits batch pods on the node. None for any other sender."""
    newest_sample: NewestSample | None = None
    host_prod: Nanos = (0, 0)
    """The host applications of class prod."""
    prod_reclaimable: Nanos | None = None
    """What a koordlet predicts that services will leave of their requests."""
    report_interval_seconds: int = 0
    """How often the NodeMetric's spec tells a koordlet to report."""

    def huge_pages_counted(self, node: Node) -> int:
        """Return how many bytes of the memory in use are the node's pool of huge pages, idle or not.

        The kernel counts the pool as used. A report that shows less than the pool outside pods has left it out.
        """
        pool_bytes = node.huge_pages_bytes
        return pool_bytes if self.outside_pods and self.outside_pods[1] >= pool_bytes * NANOS else 0


class _Resources(Wire):
    cpu: Quantity | None = None
    memory: Quantity | None = None


class _Use(Struct, frozen=True, gc=False):
    resources: _Resources | None = None

    @property
    def is_complete(self) -> bool:
        return self.resources is not None and self.resources.cpu is not None and self.resources.memory is not None


class _PodMetric(Wire):
    name: str = ""
    namespace: str = ""
    priority: str = ""
    pod_usage: _Use = _Use()


class _HostApplication(Wire):
    name: str = ""
    priority: str = ""
    usage: _Use = _Use()


class _NodeMetric(Wire):
    node_usage: _Use = _Use()
    system_usage: _Use = _Use()


class _Reclaimable(Wire):
    resource: _Use = _Use()


class _Status(Wire):
    update_time: str | None = None
    node_metric: _NodeMetric | None = None
    pods_metric: tuple[_PodMetric, ...] = ()
    host_application_metric: tuple[_HostApplication, ...] = ()
    prod_reclaimable_metric: _Reclaimable = field(default_factory=_Reclaimable)


class _CollectPolicy(Wire):
    report_interval_seconds: int = 0


class _Spec(Wire):
    metric_collect_policy: _CollectPolicy = field(default_factory=_CollectPolicy)


class _Annotations(Struct, frozen=True, gc=False):
    lacks: str = field(default="", name=LACKS_ANNOTATION)
    enforces: Literal["true", "false"] | None = field(default=None, name=ENFORCES_ANNOTATION)
    newest_sample: str = field(default="", name=NEWEST_SAMPLE_ANNOTATION)
    huge_pages: str = field(default="0", name=HUGE_PAGES_ANNOTATION)


class _Named(Wire):
    name: str = ""
    annotations: _Annotations = _Annotations()


class _NodeMetricJson(Wire):
    metadata: _Named
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)


def summed(uses: Iterable[Nanos]) -> Nanos:
    cpu = memory = 0
    for use in uses:
        cpu += use[0]
        memory += use[1]
    return cpu, memory


def amounts_of(use: Nanos) -> tuple[int, int]:
    """Convert CPU and memory from billionths to millicores and bytes."""
    return nanos_to_amount(CPU, use[0]), nanos_to_amount(MEMORY, use[1])


def _nanos(resource: str, quantity: Quantity | None) -> int:
    """Parse a measured figure. These never repeat, so the forms that agents write skip the general parser's cache."""
    if type(quantity) is str:
        digits = quantity.rstrip("numKMi")
        scale = _NANOS_PER_SUFFIX.get(quantity[len(digits) :])
        if scale and digits.isdigit() and digits.isascii() and len(digits) <= _MAX_PLAIN_DIGITS:
            return int(digits) * scale
    return 0 if quantity is None else parse_resource_nanos(resource, quantity)


def _pair(use: _Use, place: str, name: str = "") -> Nanos:
    resources = use.resources
    if resources is None:
        return 0, 0
    try:
        return _nanos(CPU, resources.cpu), _nanos(MEMORY, resources.memory)
    except BadInput as error:
        raise BadInput(f"status.{place}{f' of {quoted(name)}' if name else ''}: {error}") from None


def _lacks(annotation: str) -> tuple[str, ...]:
    try:
        sentences = decode(annotation, tuple[str, ...]) if annotation else ()
    except BadInput:
        sentences = (annotation,)
    return tuple(printable(sentence[:_MAX_LACK_CHARACTERS]) for sentence in sentences[:_MAX_LACKS])


def _decoded(annotation: str, text: str, wanted: type[T]) -> T:
    try:
        return decode(text, wanted)
    except BadInput as error:
        raise BadInput(f"annotation {annotation}: {error}") from None


def read_usage(raw: bytes) -> NodeUsage:
    wire = decode(raw, _NodeMetricJson)
    status, measured = wire.status, wire.status.node_metric
    if not wire.metadata.name:
        raise BadInput("metadata.name is missing; a NodeMetric is named after its node")
    try:
        updated_at = parse_time(status.update_time) if status.update_time else None
    except BadInput as error:
        raise BadInput(f"status.updateTime: {error}") from None
    pods: dict[str, Nanos] = {}
    batch_pods: dict[str, None] = {}
    for entry in status.pods_metric:
        key = f"{entry.namespace or 'default'}/{entry.name}"
        pods[key] = _pair(entry.pod_usage, "podsMetric", key)
        if entry.priority in BATCH_CLASSES:
            batch_pods[key] = None
        elif batch_pods:
            batch_pods.pop(key, None)
    hosted = [(app, _pair(app.usage, "hostApplicationMetric", app.name)) for app in status.host_application_metric]
    host_services = summed(use for app, use in hosted if app.priority in SERVICE_CLASSES)
    annotations, predicted = wire.metadata.annotations, status.prod_reclaimable_metric.resource
    # The batch formula takes use from the node's capacity, which includes huge pages, as a koordlet's figures do.
    huge_pages_bytes = max(_decoded(HUGE_PAGES_ANNOTATION, annotations.huge_pages, int), 0)
    newest = None
    if annotations.newest_sample:
        sample = _decoded(NEWEST_SAMPLE_ANNOTATION, annotations.newest_sample, NewestSample)
        newest = replace(sample, outside_pods_bytes=sample.outside_pods_bytes + huge_pages_bytes)
    system = total = outside_pods = None
    if measured is not None:
        system = summed([_pair(measured.system_usage, "nodeMetric.systemUsage"), (0, huge_pages_bytes * NANOS)])
        node = summed([_pair(measured.node_usage, "nodeMetric.nodeUsage"), (0, huge_pages_bytes * NANOS)])
        if measured.system_usage.is_complete:
            outside_pods = summed([system, *(use for _, use in hosted)])
            total = node if measured.node_usage.is_complete else summed([outside_pods, *pods.values()])
        elif measured.node_usage.is_complete:
            in_pods = summed(pods.values())
            total, outside_pods = node, (max(node[0] - in_pods[0], 0), max(node[1] - in_pods[1], 0))
    return NodeUsage(
        wire.metadata.name,
        updated_at,
        system,
        total,
        outside_pods,
        host_services,
        pods,
        tuple(batch_pods),
        _lacks(annotations.lacks),
        enforces=None if annotations.enforces is None else annotations.enforces == "true",
        newest_sample=newest,
        host_prod=summed(use for app, use in hosted if app.priority == "koord-prod"),
        prod_reclaimable=_pair(predicted, "prodReclaimableMetric") if predicted.resources else None,
        report_interval_seconds=wire.spec.metric_collect_policy.report_interval_seconds,
    )


def check_usage(usage: NodeUsage, now: float) -> None:
    """Refuse a report from too far in the future."""
    if usage.updated_at is not None and usage.updated_at > now + MAX_FUTURE_SECONDS:
        raise BadInput(
            f"status.updateTime: {format_time(usage.updated_at)} is {format_duration(usage.updated_at - now)} in the "
            f"future, and at most {format_duration(MAX_FUTURE_SECONDS)} is accepted; check the node's clock"
        )


NODE_METRICS = Kind(
    "NodeMetric", "slo.koordinator.sh", ("v1alpha1",), "nodemetrics", False, read_usage, Change.USAGE, custom=True
)
