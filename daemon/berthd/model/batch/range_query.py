"""Reads the answers of Prometheus's `query_range` into a recording, whether they were saved or just fetched."""

import math
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from berthd.model.batch.recording import Recording
from berthd.model.formats.errors import BadInput, printable, quoted
from berthd.model.formats.quantity import CPU, MEMORY, NANOS
from berthd.model.formats.wire import decode

_NODE_LABELS = ("node", "kubernetes_io_hostname", "instance")
_WHOLE_POD_CONTAINERS = ("", "POD")
"""cAdvisor's series for the pod's own cgroup, which repeats its containers' use, and for the pause container."""
_MOST_CORES = 10_000
_LARGEST_VALUE = 1e18
_LAST_UNIX_SECOND = 1e11


class RangeSeries(Struct, gc=False):
    metric: dict[str, str] = {}
    values: list[tuple[float, str]] = []

    @property
    def node(self) -> str:
        for label in _NODE_LABELS:
            if name := self.metric.get(label):
                return name
        raise BadInput(f"the series {quoted(self.metric)} has no node label; keep it, with `sum by (node, ...)`")

    @property
    def pod(self) -> str:
        """`namespace/name`, or nothing for what runs outside pods."""
        namespace, name = self.metric.get("namespace"), self.metric.get("pod", "")
        return f"{namespace}/{name}" if namespace and name else name

    def points(self) -> Iterator[tuple[float, int | None]]:
        """Yield each time with its value in billionths, or None where Prometheus has NaN or an infinity."""
        for time, text in self.values:
            try:
                value = float(text)
            except ValueError:
                raise BadInput(f"{quoted(text)} in the series {quoted(self.metric)} is not a number") from None
            if not 0 <= time <= _LAST_UNIX_SECOND:
                raise BadInput(f"the time {time:g} in the series {quoted(self.metric)} is not in Unix seconds")
            if math.isfinite(value) and not 0 <= value <= _LARGEST_VALUE:
                raise BadInput(f"{quoted(text)} in the series {quoted(self.metric)} is negative or too large")
            yield time, round(value * NANOS) if math.isfinite(value) else None


class _ResultKind(Struct, rename="camel"):
    result_type: str = ""


class _AnswerStatus(Struct):
    status: str
    data: _ResultKind | None = None
    error: str = ""


class _Matrix(Struct):
    result: list[RangeSeries]


class RangeAnswer(Struct):
    data: _Matrix
    warnings: list[str] = []


def read_answer(raw: bytes | str) -> RangeAnswer:
    """Decode an answer. Raises `BadInput` for Prometheus's own error, and for anything but a range query's result."""
    try:
        envelope = decode(raw, _AnswerStatus)
    except BadInput as error:
        raise BadInput(f"not an answer from Prometheus: {error}") from None
    if envelope.status != "success" or envelope.data is None:
        cause = printable(envelope.error[:300]) or f"status {quoted(envelope.status)}, and no result"
        raise BadInput(f"Prometheus answered with an error: {cause}")
    if envelope.data.result_type != "matrix":
        raise BadInput(f"the result is a {quoted(envelope.data.result_type)}; save the answer of /api/v1/query_range")
    return decode(raw, RangeAnswer)


def _named_resource(labels: Mapping[str, str]) -> str | None:
    name = labels.get("__name__", "")
    if name.endswith("_total"):
        raise BadInput(f"{quoted(name)} is a counter; query its rate()")
    return next((resource for resource in (CPU, MEMORY) if resource in labels.get("resource", name)), None)


def by_resource(answer: RangeAnswer) -> tuple[dict[str, list[RangeSeries]], str]:
    """Sort a saved answer's series into CPU and memory. Also return the resource that had to be told by its size.

    `sum` and `rate` drop a metric's name. But no pod uses ten thousand cores, and all but the emptiest use more bytes.
    """
    groups: dict[str | None, list[RangeSeries]] = {}
    for series in answer.data.result:
        groups.setdefault(_named_resource(series.metric), []).append(series)
    named = {resource: series for resource, series in groups.items() if resource}
    if None not in groups:
        return named, ""
    largest = max((value or 0 for series in groups[None] for _, value in series.points()), default=0)
    guessed = MEMORY if largest > _MOST_CORES * NANOS else CPU
    if guessed in named:
        raise BadInput(f"some series are labelled as {guessed}, and others look like it; give all a `resource` label")
    return named | {guessed: groups[None]}, guessed


class RangeRecording:
    """Collects series of CPU in cores and of memory in bytes, and joins them into samples."""

    def __init__(self) -> None:
        self._values: dict[str, dict[str, dict[float, dict[str, int | None]]]] = {}
        """By resource, node, time and pod."""

    def add(self, resource: str, all_series: Iterable[RangeSeries]) -> None:
        """Add one answer's series. A pod's containers are summed. Where two answers overlap, the later counts."""
        by_pod: dict[tuple[str, str], list[RangeSeries]] = {}
        for series in all_series:
            by_pod.setdefault((series.node, series.pod), []).append(series)
        for (node, pod), parts in by_pod.items():
            by_time = self._values.setdefault(resource, {}).setdefault(node, {})
            for time, value in _sum_of_containers(parts).items():
                by_time.setdefault(time, {})[pod] = value

    def recording(self) -> Recording:
        """Join the resources. A pod that has only one of them at a time is a gap, unless it is starting or ending."""
        recording = Recording(recorded=(CPU in self._values, MEMORY in self._values))
        cpu_nodes, memory_nodes = self._values.get(CPU, {}), self._values.get(MEMORY, {})
        both = all(recording.recorded)
        for node in sorted(cpu_nodes.keys() | memory_nodes.keys()):
            cpu_times, memory_times = cpu_nodes.get(node, {}), memory_nodes.get(node, {})
            if both and cpu_times and memory_times and cpu_times.keys().isdisjoint(memory_times):
                raise BadInput("CPU and memory have no time in common; query both with the same start and step")
            for time in cpu_times.keys() | memory_times.keys():
                cpu_pods, memory_pods = cpu_times.pop(time, {}), memory_times.pop(time, {})
                for pod in cpu_pods.keys() | memory_pods.keys():
                    cpu, memory = cpu_pods.get(pod, 0), memory_pods.get(pod, 0)
                    if cpu is None or memory is None or (both and not (cpu_pods and memory_pods)):
                        recording.add(node, time, pod, None)
                    elif not both or (pod in cpu_pods and pod in memory_pods):
                        recording.add(node, time, pod, (cpu, memory))
        return recording


def _sum_of_containers(parts: list[RangeSeries]) -> dict[float, int | None]:
    containers = [series for series in parts if series.metric.get("container", "") not in _WHOLE_POD_CONTAINERS]
    if not containers and len(parts) > 1 and not parts[0].pod:
        raise BadInput(
            f"{quoted(parts[0].node)} has several series with no pod label; query `sum by (node, namespace, pod)`"
        )
    # Series of one container are copies, from a second scrape or from before a restart, so the highest counts.
    by_container: dict[tuple[str, float], int | None] = {}
    for series in containers or parts:
        container = series.metric["container"] if containers else ""
        for time, value in series.points():
            known = by_container.get((container, time))
            by_container[container, time] = value if known is None else max(known, value or 0)
    totals: dict[float, int | None] = {}
    for (_, time), value in by_container.items():
        total = totals.get(time, 0)
        totals[time] = None if total is None or value is None else total + value
    return totals
