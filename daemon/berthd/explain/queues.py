"""Reports on the queues, and on a pod's place in them."""

from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from berthd.decide.gangs.members import gang_of
from berthd.decide.queues.membership import membership, queue_of
from berthd.decide.queues.shares import shares_of
from berthd.decide.queues.usage import QueueAmounts, usage_of
from berthd.model.formats.quantity import POD_COUNT
from berthd.model.pausing import checkpoint
from berthd.model.pod import Pod
from berthd.model.queues.tree import ANY_RESOURCE, Queue, application_of
from berthd.model.replies.pods import GangReport
from berthd.model.replies.queues import QueueReport
from berthd.model.shape import Shape
from berthd.state.session import Session


class MembershipReport(Struct, frozen=True):
    queue: str | None
    application: str
    gang: GangReport | None


class QueueSurvey:
    """Sums up every queue's pods once. A queue that a rule created is included while it has pods."""

    def __init__(self, session: Session) -> None:
        members, usage = membership(session), usage_of(session)
        pending, demand = QueueAmounts(), QueueAmounts()
        demand.update(usage.staying)
        held = (placeholder for held in session.snapshot.reservations.values() for placeholder in held)
        demand.add_pods(members, held, -1)  # their pods are counted as pending
        counts: Counter[tuple[Queue | None, Shape]] = Counter()
        for pod in session.snapshot.unplaced.values():
            checkpoint()
            counts[members.of(pod), pod.shape] += 1
        for (leaf, shape), count in counts.items():
            pending.add(leaf, shape.requests, count)
            if leaf and not (shape.gates or leaf.closed_by):
                demand.add(leaf, shape.requests, count)
        self._used, self._pending, self._demand = usage.charged.by_path(), pending.by_path(), demand.by_path()
        self._shares = shares_of(session)
        leaves = [*usage.leaves.values(), *(leaf for leaf, _ in counts if leaf)]
        self.queues = {queue.path: queue for leaf in leaves for queue in leaf.lineage}
        self.queues |= session.queues.queues if session.queues else {}

    def report(self, queue: Queue) -> QueueReport:
        settings, used, pending = queue.settings, self._used.get(queue.path, {}), self._pending.get(queue.path, {})
        report = QueueReport(
            queue.path,
            queue.is_leaf,
            queue.is_dynamic,
            used,
            dict(settings.guaranteed),
            dict(settings.maximum),
            pending,
            pending.get(POD_COUNT, 0),
            below_guarantee=any(used.get(resource, 0) < amount for resource, amount in settings.guaranteed.items()),
            demand=self._demand.get(queue.path, {}),
            share=dict(self._shares.of(queue)),
            weight=settings.weights.get(ANY_RESOURCE),
            closed=f"queue {queue.closed_by.path} {queue.closed_by.settings.closed}" if queue.closed_by else "",
        )
        return replace(report, state=_state(queue, report))


def _state(queue: Queue, report: QueueReport) -> str:
    if queue.closed_by:
        return "invalid" if queue.closed_by.settings.closed.startswith("is invalid") else "closed"
    if report.below_guarantee and report.pending_pods:
        return "below guarantee"
    over = {resource: report.used.get(resource, 0) - amount for resource, amount in report.share.items()}
    if any(amount > 0 for amount in over.values()):
        return "above share"
    awaited = [amount for resource, amount in over.items() if resource in report.pending]
    return "below share" if awaited and max(awaited) < 0 else ""


def describe_queues(session: Session) -> list[QueueReport]:
    """Report on every queue, parents first."""
    if session.queues is None:
        return []
    survey, reports = QueueSurvey(session), []
    for path in sorted(survey.queues, key=lambda path: path.split(".")):
        checkpoint()
        reports.append(survey.report(survey.queues[path]))
    return reports


def describe_membership(session: Session, pod: Pod) -> MembershipReport:
    queue, gang, report = queue_of(session, pod), gang_of(session, pod), None
    if gang:
        group, pending = gang.group, len(gang.pending(session))
        report = GangReport(group.key, gang.name[0].id, len(gang.placed), pending, group.min_member, group.phase)
    return MembershipReport(queue.path if queue else None, application_of(pod), report)
