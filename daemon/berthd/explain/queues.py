"""The queue tree and a pod's place in it, for people."""

from collections import Counter

from msgspec import Struct

from berthd.decide.gangs.members import gang_of
from berthd.decide.queues.membership import membership, queue_of
from berthd.decide.queues.usage import QueueAmounts, usage_of
from berthd.model.pod import Pod
from berthd.model.queues.tree import Queue, application_of
from berthd.model.replies.pods import GangReport
from berthd.model.replies.queues import QueueReport
from berthd.model.shape import Shape
from berthd.state.session import Session


class MembershipReport(Struct, frozen=True):
    queue: str | None
    application: str
    gang: GangReport | None


def _by_path(amounts: QueueAmounts) -> dict[str, dict[str, int]]:
    by_path: dict[str, dict[str, int]] = {}
    for (path, resource), amount in sorted(amounts.items()):
        if amount:
            by_path.setdefault(path, {})[resource] = amount
    return by_path


def describe_queues(session: Session) -> list[QueueReport]:
    """Parents first. A queue that a rule created is listed while it has pods."""
    tree = session.queues
    if tree is None:
        return []
    members, usage, waiting = membership(session), usage_of(session), QueueAmounts()
    asks: Counter[tuple[Queue | None, Shape]] = Counter(
        (members.of(pod), pod.shape) for pod in session.snapshot.unplaced.values()
    )
    for (leaf, shape), count in asks.items():
        waiting.add(leaf, shape.requests, count)
    leaves = [*usage.leaves, *(leaf for leaf, _ in asks if leaf)]
    used, pending = _by_path(usage.charged), _by_path(waiting)
    reports = []
    for queue in {*tree.queues.values(), *(each for leaf in leaves for each in leaf.lineage)}:
        guaranteed, asked = queue.settings.guaranteed, pending.get(queue.path, {})
        reports.append(
            QueueReport(
                queue.path,
                queue.is_leaf,
                queue.is_dynamic,
                used.get(queue.path, {}),
                dict(guaranteed),
                dict(queue.settings.maximum),
                asked,
                asked.get("pods", 0),
                any(usage.charged.of(queue, name) < amount for name, amount in guaranteed.items()),
            )
        )
    return sorted(reports, key=lambda report: report.path.split("."))


def describe_membership(session: Session, pod: Pod) -> MembershipReport:
    queue, gang, report = queue_of(session, pod), gang_of(session, pod), None
    if gang:
        group, pending = gang.group, len(gang.pending(session))
        report = GangReport(group.key, gang.name[0].id, len(gang.placed), pending, group.min_member, group.phase)
    return MembershipReport(queue.path if queue else None, application_of(pod), report)
