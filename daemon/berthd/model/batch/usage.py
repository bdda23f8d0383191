"""Reads a node's usage report, which is Koordinator's NodeMetric, down to the figures that decisions use."""

from collections.abc import Iterable

from msgspec import Struct, field

from berthd.model.formats.errors import BadInput, printable, quoted
from berthd.model.formats.quantity import CPU, MEMORY, NANOS, Quantity, nanos_to_amount, parse_resource_nanos
from berthd.model.formats.times import format_duration, format_time, parse_time
from berthd.model.formats.wire import Wire, decode
from berthd.model.kinds import Change, Kind

MAX_FUTURE_SECONDS = 3600.0
"""A report from further ahead would stay fresh, and shadow newer ones, long after its sender had died."""

LACKS_ANNOTATION = "berthd.io/agent-lacks"
ENFORCES_ANNOTATION = "berthd.io/agent-enforces"

BATCH_CLASSES = ("koord-batch", "koord-free")
SERVICE_CLASSES = ("koord-prod", "koord-mid")

Nanos = tuple[int, int]
"""CPU and memory, in billionths of a core and of a byte."""

_NANOS_PER_SUFFIX = {"": NANOS, "n": 1, "u": 10**3, "m": 10**6, "Ki": NANOS << 10, "Mi": NANOS << 20}
_MAX_PLAIN_DIGITS = 30
_MAX_LACKS, _MAX_LACK_CHARACTERS = 10, 300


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


class _Status(Wire):
    update_time: str | None = None
    node_metric: _NodeMetric | None = None
    pods_metric: tuple[_PodMetric, ...] = ()
    host_application_metric: tuple[_HostApplication, ...] = ()


class _Annotations(Struct, frozen=True, gc=False):
    lacks: str = field(default="", name=LACKS_ANNOTATION)


class _Named(Wire):
    name: str = ""
    annotations: _Annotations = _Annotations()


class _NodeMetricJson(Wire):
    metadata: _Named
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
    system = total = outside_pods = None
    if measured is not None:
        system = _pair(measured.system_usage, "nodeMetric.systemUsage")
        node = _pair(measured.node_usage, "nodeMetric.nodeUsage")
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
        _lacks(wire.metadata.annotations.lacks),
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
