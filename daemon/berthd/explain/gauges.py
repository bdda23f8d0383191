"""Works out the gauges of queues, gangs and devices for Prometheus.

Tenants choose the names of queues and resources, so both are limited. A queue that is left out still counts in its
ancestors' figures.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from berthd.decide.fit import NoFit
from berthd.decide.gangs.members import gang_named, gang_names
from berthd.decide.gangs.refusals import GangDoesNotFit
from berthd.decide.placement.cycle import Waiting
from berthd.decide.queues.membership import membership
from berthd.decide.refusal import Refusal
from berthd.explain.devices import count_devices, is_device, offering_nodes
from berthd.explain.queues import QueueSurvey
from berthd.model.formats.quantity import BATCH_CPU, CPU, MEMORY, MID_CPU, POD_COUNT
from berthd.model.pausing import checkpoint
from berthd.model.pod import Pod
from berthd.model.queues.tree import Queue
from berthd.model.replies.queues import QueueReport
from berthd.state.session import Session

MAX_QUEUES, MAX_RESOURCES = 256, 16
NO_QUEUE = "(none)"
"""The `queue` label of berthd's pods that are in no queue."""

GAUGES: dict[str, tuple[str, tuple[str, ...]]] = {
    "queue_used": ("What the queue's placed pods request. CPU is in cores.", ("queue", "resource")),
    "queue_pending": ("What the queue's pending pods request.", ("queue", "resource")),
    "queue_share": ("What the queue may preempt for, and be preempted down to.", ("queue", "resource")),
    "queue_guaranteed": ("The queue's guarantee.", ("queue", "resource")),
    "queue_maximum": ("The queue's maximum.", ("queue", "resource")),
    "queue_pending_pods": ("The queue's pending pods.", ("queue",)),
    "queue_oldest_pending_seconds": ("The age of the queue's oldest pending pod.", ("queue",)),
    "queue_refused_pods": ("Pending pods, by why they were last refused.", ("queue", "reason", "resource")),
    "queue_waiting_gangs": ("Gangs that need pending members to run.", ("queue",)),
    "queue_oldest_gang_seconds": ("The age of the oldest pending member of a waiting gang.", ("queue",)),
    "queues_left_out": ("Queues beyond the limit, which have no series of their own.", ()),
    "devices_allocatable": ("GPUs and other devices on the managed nodes.", ("resource",)),
    "devices_requested": ("Devices that pods have, or that are held for them.", ("resource",)),
    "devices_idle": ("Devices that no pod has.", ("resource",)),
    "devices_stranded": ("Idle devices that no kind of pod in the cluster could use.", ("resource",)),
}
"""The meaning and the labels of each gauge, by its name after `berthd_`."""

Samples = dict[str, dict[tuple[str, ...], float]]
"""By a gauge's name, then by the values of its labels."""


def gauges_of(session: Session, waiting: Mapping[str, Waiting]) -> Samples:
    """`waiting` has the scheduler's last refusals, by uid."""
    gauges = _Gauges(session)
    gauges.add_amounts()
    gauges.add_pending_pods(waiting)
    gauges.add_gangs()
    gauges.add_devices()
    return gauges.samples


class _Gauges:
    def __init__(self, session: Session) -> None:
        self._session, self._members = session, membership(session)
        self.samples: Samples = {name: defaultdict(float) for name in GAUGES}
        nodes = offering_nodes(session)
        first = (CPU, MEMORY, POD_COUNT)
        ranked = sorted(nodes, key=lambda name: (name not in first, not is_device(name), -nodes[name], name))
        self._resources = ranked[:MAX_RESOURCES]
        reports = sorted(_reports(session), key=_importance)
        self._reports = {report.path: report for report in reports[:MAX_QUEUES]}
        self.samples["queues_left_out"][()] = len(reports) - len(self._reports)
        for name, (_, labels) in GAUGES.items():
            if labels == ("queue",):
                self.samples[name].update({(path,): 0 for path in (*self._reports, NO_QUEUE)})

    def add_amounts(self) -> None:
        for path, report in self._reports.items():
            checkpoint()
            limits = {"share": report.share, "guaranteed": report.guaranteed, "maximum": report.maximum}
            for resource in self._resources:
                amounts = {name: limit[resource] for name, limit in limits.items() if resource in limit}
                if amounts or resource in report.used or resource in report.pending:
                    amounts |= {"used": report.used.get(resource, 0), "pending": report.pending.get(resource, 0)}
                per_unit = 1000 if resource in (CPU, BATCH_CPU, MID_CPU) else 1
                for name, amount in amounts.items():
                    self.samples[f"queue_{name}"][path, resource] = amount / per_unit

    def add_pending_pods(self, waiting: Mapping[str, Waiting]) -> None:
        counts: Counter[tuple[Queue | None, tuple[str, str] | None]] = Counter()
        oldest_seconds: defaultdict[Queue | None, float] = defaultdict(float)
        for pod in filter(self._session.policy.schedules, self._session.snapshot.unplaced.values()):
            checkpoint()
            leaf, tried = self._members.of(pod), waiting.get(pod.uid)
            counts[leaf, self._cause(tried.refusal) if tried else None] += 1
            oldest_seconds[leaf] = max(oldest_seconds[leaf], self._age_seconds(pod))
        for (leaf, cause), count in counts.items():
            for path in self._paths(leaf):
                self.samples["queue_pending_pods"][path,] += count
                self._raise_to("queue_oldest_pending_seconds", path, oldest_seconds[leaf])
                if cause:
                    self.samples["queue_refused_pods"][path, *cause] += count

    def add_gangs(self) -> None:
        session = self._session
        for name in gang_names(session):
            checkpoint()
            gang = gang_named(session, name)
            # The gangs of a gang group count once, under the name of its first.
            if gang and gang.name == name and (pending := gang.pending(session)):
                has_started = gang.placed and gang.is_complete(session)
                for path in () if has_started else self._paths(self._members.of(pending[0])):
                    self.samples["queue_waiting_gangs"][path,] += 1
                    self._raise_to("queue_oldest_gang_seconds", path, max(map(self._age_seconds, pending)))

    def add_devices(self) -> None:
        for resource, counts in count_devices(self._session, list(filter(is_device, self._resources))).items():
            for state in counts.__struct_fields__:
                self.samples[f"devices_{state}"][resource,] = getattr(counts, state)

    def _paths(self, leaf: Queue | None) -> list[str]:
        return [queue.path for queue in leaf.lineage if queue.path in self._reports] if leaf else [NO_QUEUE]

    def _age_seconds(self, pod: Pod) -> float:
        return max(0.0, self._session.now - pod.created_at) if pod.created_at else 0.0

    def _raise_to(self, name: str, path: str, value: float) -> None:
        self.samples[name][path,] = max(self.samples[name][path,], value)

    def _cause(self, refusal: Refusal) -> tuple[str, str]:
        """Return the reason of the pod's `PodScheduled` condition, and the resource that is short, if one is."""
        inner = refusal.refusal if isinstance(refusal, GangDoesNotFit) else refusal
        if isinstance(inner, NoFit) and inner.refused:
            inner = inner.refused[-1].example  # of the nodes that came nearest to fitting
        resource = getattr(inner, "resource", "")
        return refusal.condition_reason, resource if resource in self._resources else ""


def _reports(session: Session) -> Iterator[QueueReport]:
    if session.queues:
        survey = QueueSurvey(session)
        for queue in survey.queues.values():
            checkpoint()
            yield survey.report(queue)


def _importance(report: QueueReport) -> tuple[bool, bool, int, str]:
    """Put queues with pods first, and then the configured ones. A parent always comes before its children."""
    return not (report.used or report.pending), report.dynamic, report.path.count("."), report.path
