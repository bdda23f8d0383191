"""Lists berthd's pending pods, grouped by the reason that they wait."""

from collections.abc import Generator, Iterable
from heapq import nsmallest
from operator import attrgetter

from msgspec import Struct

from berthd.decide.gangs.members import observed_members
from berthd.decide.placement.cycle import Waiting
from berthd.decide.placement.space import allocatable
from berthd.decide.pod_group_status import INQUEUE, PENDING, status_changes
from berthd.decide.queues.admission import is_ours_to_admit
from berthd.decide.queues.membership import membership, queue_of
from berthd.explain.answer import time_or_none
from berthd.explain.node import requests_of
from berthd.explain.plan import apply_batch_figures, place_pending
from berthd.explain.query import Query
from berthd.model.batch.colocation_node import asks_for_batch
from berthd.model.formats.quantity import format_amount
from berthd.model.formats.selectors import selector_for
from berthd.model.groups import VOLCANO_GROUPS, PodGroup
from berthd.model.groups.pod_group import GroupStatus
from berthd.model.pod import Pod
from berthd.model.queues.tree import Queue
from berthd.model.replies.pods import EmptyGroup, PendingList, PendingPod, PendingReason
from berthd.state.session import Session


def rehearse(session: Session) -> Generator[None, None, tuple[list[Pod], list[Waiting]]]:
    """Work out what the scheduler would place and refuse now, where none is running. Modifies `session`."""
    if any(map(asks_for_batch, session.snapshot.unplaced.values())):
        yield from apply_batch_figures(session)
    return (yield from place_pending(session))


class PendingFilter(Struct, frozen=True):
    queue: str = ""
    """Only this queue and those below it."""
    reason: str = ""
    like: str = ""
    """Only the reason that this pod waits for, if it still waits."""


_EVERY_POD = PendingFilter()


def list_pending(
    session: Session,
    waiting: Iterable[Waiting] | None,
    query: Query,
    only: PendingFilter = _EVERY_POD,
    limit: int | None = None,
) -> Generator[None, None, PendingList]:
    """List at most `limit` pending pods for each reason. `waiting` is the running scheduler's, if there is one."""
    if waiting is None:
        _, waiting = yield from rehearse(session.fork())
    summaries: dict[int, str] = {}  # replicas share one refusal object
    by_reason: dict[str, list[Waiting]] = {}
    wanted = only.reason
    for entry in waiting:
        pod = entry.pod
        if (
            pod.uid in session.snapshot.unplaced
            and query.wants(pod.key, pod.labels)
            and (not only.queue or _is_within(queue_of(session, pod), only.queue))
        ):
            if id(entry.refusal) not in summaries:
                summaries[id(entry.refusal)] = entry.refusal.summary()
            by_reason.setdefault(summaries[id(entry.refusal)], []).append(entry)
            if pod.key == only.like:
                wanted = summaries[id(entry.refusal)]
        yield
    reasons, items = [], []
    for summary, members in sorted(by_reason.items(), key=lambda group: (-len(group[1]), group[0])):
        if wanted not in ("", summary):
            continue
        oldest_first = nsmallest(len(members) if limit is None else limit or 1, members, key=_age_order)
        reasons.append(PendingReason(summary, len(members), oldest_first[0].pod.key))
        for entry in oldest_first[:limit]:
            items.append(_pending_pod(session, entry, summary))
            yield
    groups = yield from _empty_groups(session, query, only.queue)
    return PendingList(sum(counted.count for counted in reasons), reasons, items, groups)


def _age_order(entry: Waiting) -> tuple[float, str]:
    return entry.pod.created_at, entry.pod.key


def _is_within(queue: Queue | None, path: str) -> bool:
    return queue is not None and any(level.path == path for level in queue.lineage)


def _empty_groups(session: Session, query: Query, queue_path: str) -> Generator[None, None, list[EmptyGroup]]:
    """List the PodGroups whose controllers have made no pod yet, which would otherwise show nowhere."""
    empty = []
    for group in session.snapshot.objects(VOLCANO_GROUPS).values() if not query.selector.requirements else ():
        if (
            group.phase in ("", PENDING, INQUEUE)
            and query.wants_key(group.key)
            and not observed_members(session, (VOLCANO_GROUPS, group.key))
            and is_ours_to_admit(session, group)
            and (not queue_path or _is_within(membership(session).of_group(group), queue_path))
        ):
            empty.append(group)
        yield
    # A standby, a dry run and `plan` write no status, so it is worked out here.
    changes = (yield from status_changes(session, {})) if empty else []
    statuses = {change.group.key: change.status for change in changes if change.name[0] is VOLCANO_GROUPS}
    return [
        _empty_group(session, group, statuses.get(group.key, group.status))
        for group in sorted(empty, key=attrgetter("key"))
    ]


def _empty_group(session: Session, group: PodGroup, status: GroupStatus) -> EmptyGroup:
    is_admitted, queue = status.phase == INQUEUE, membership(session).of_group(group)
    why = "it is admitted, and its controller has made no pod yet" if is_admitted else "it is not admitted"
    why += f": {status.unschedulable}" if status.unschedulable else ""
    pool = session.table.selected(selector_for(session.policy.cluster.node_selector))
    for resource, amount in group.min_resources.items():
        if amount > (total := int(allocatable(session, resource)[pool].sum(dtype=float))):
            needed, present = format_amount(resource, amount), format_amount(resource, total)
            why += f"; it needs {needed} {resource}, and all nodes together have {present}"
    path = queue.path if queue else group.queue
    return EmptyGroup(group.key, time_or_none(group.created_at), path, dict(group.min_resources), is_admitted, why)


def _pending_pod(session: Session, waiting: Waiting, reason: str) -> PendingPod:
    pod, queue = waiting.pod, queue_of(session, waiting.pod)
    path = queue.path if queue else None
    return PendingPod(
        pod.key, time_or_none(pod.created_at), pod.shape.priority, path, requests_of(pod), reason, str(waiting.refusal)
    )
