"""Holds what the agent knows of its node. It reads files, but is told the time."""

from collections.abc import Mapping

from msgspec.structs import replace

from berthd.agent.cgroups import PodCgroup
from berthd.agent.files import Roots, read
from berthd.agent.kernel import parse_memory
from berthd.agent.kubelet import Kubelet
from berthd.agent.report import PodName, encode_list, node_object, read_pod_names, sample_annotations, usage_status
from berthd.agent.sample import Interval, Sample, take_sample, use_between
from berthd.agent.topology import TopologyReader
from berthd.agent.window import Window
from berthd.model.batch.push import NodeOrders
from berthd.model.batch.usage import NODE_METRICS
from berthd.model.formats.errors import BadInput
from berthd.model.formats.times import format_micro_time
from berthd.model.topology import NODE_TOPOLOGIES

UNTIL_TOLD = NodeOrders(report_interval_seconds=10, window_seconds=300)


class LocalNode:
    def __init__(self, name: str, roots: Roots) -> None:
        self._name = name
        self._roots = roots
        self._topology = TopologyReader(roots)
        self._refreshed_at = 0.0
        self._window = Window()
        self._sample: Sample | None = None
        self._names: dict[str, PodName] = {}
        self._batch_uids: set[str] = set()
        self._pod_lacks: list[str] = []
        self._usage_lacks: list[str] = []
        self.kubelet = Kubelet(roots)
        self.pods: Mapping[str, PodCgroup] | None = None
        """None while they cannot be listed."""
        self.latest: Interval | None = None
        self.failed_limits: list[str] = []
        self.failed_bursts: list[str] = []
        self.sends_newest_sample = False
        self.enforces: bool | None = None
        """Whether a new batch pod would get its limits. None in a report that is only printed."""

    @property
    def lacks(self) -> list[str]:
        """A sentence for each thing that could not be read or set."""
        lacks = [*self._pod_lacks, *self._usage_lacks, *self._topology.lacks]
        if self.failed_limits:
            lacks.append(f"{len(self.failed_limits)} of the batch pods' limits: {min(self.failed_limits)}")
        if self.failed_bursts:
            lacks.append(f"{len(self.failed_bursts)} of the services' CPU bursts: {min(self.failed_bursts)}")
        return lacks

    def refresh(self, now: float) -> bool:
        """Read the pods and the topology, which is cheap, and return whether either has changed."""
        self._refreshed_at = now
        self.kubelet.refresh(now)
        before = self.pods, self._topology.spec
        try:
            self.pods, self._pod_lacks = self.kubelet.pods(), []
        except BadInput as error:
            self.pods, self._pod_lacks = None, [f"the pods, whose use counts as the system's: {error}"]
        self._topology.refresh(self.kubelet, self.pods, now)
        return before != (self.pods, self._topology.spec)

    def memory_in_use(self) -> int | None:
        """Read the node's memory use alone, which is cheap enough for every step. `measure` reports any failure."""
        try:
            return read(f"{self._roots.proc}/meminfo", parse_memory).working_set_bytes
        except BadInput:
            return None

    def measure(self, now: float, orders: NodeOrders, with_memory: bool = True) -> None:
        """Sample the use of the node, and of the pods that `refresh` found."""
        earlier = self._sample
        recent = None if with_memory else earlier
        self._sample = take_sample(self._roots.proc, self.kubelet.cgroups, self.pods or {}, now, recent)
        if earlier is None:
            return
        self.latest = use_between(earlier, self._sample)
        self._usage_lacks = list(self.latest.lacks)
        self._batch_uids = {pod.uid for pod in orders.batch_pods}
        names = self._names | {pod.uid: (pod.namespace, pod.name) for pod in orders.batch_pods}
        why = f"not in {self.kubelet.pod_logs}"
        try:
            names |= read_pod_names(self.kubelet.pod_logs)
        except BadInput as error:
            why = str(error)
        self._names = {uid: names[uid] for uid in self.pods or () if uid in names}
        # A pod has a cgroup before it has a log directory, but until then it uses nothing.
        unnamed = sum(1 for uid, use in self.latest.pods.items() if uid not in names and use.cpu_milli)
        if unnamed:
            self._usage_lacks.append(f"the names of {unnamed} of the pods, whose use counts as the system's: {why}")
        self._window.add(self.latest, self._names, orders.window_seconds)

    def _service_cpu_milli(self) -> int:
        """Return what everything but batch pods used between the last two samples, or 0 if that is unknown."""
        if self.latest is None:
            return 0
        of_batch = sum(use.cpu_milli or 0 for uid, use in self.latest.pods.items() if uid in self._batch_uids)
        return max(round((self.latest.node.cpu_milli or 0) - of_batch), 0)

    def report(self, with_usage: bool, wall_offset_seconds: float) -> bytes:
        """Return the reports as a JSON List. `wall_offset_seconds` turns the monotonic clock into the time of day."""
        items = []
        if with_usage or self._topology.spec is None:
            status = usage_status(self._window.averages(), self._names, self._batch_uids, wall_offset_seconds)
            sampled = sample_annotations(
                self._sample, self._names, self._service_cpu_milli() if self.sends_newest_sample else None
            )
            items.append(node_object(NODE_METRICS, self._name, self.lacks, self.enforces, sampled, status=status))
        if self._topology.spec is not None:
            spec = replace(self._topology.spec, observed_at=format_micro_time(self._refreshed_at + wall_offset_seconds))
            items.append(node_object(NODE_TOPOLOGIES, self._name, self._topology.lacks, spec=spec))
        return encode_list(items)
