"""Lists berthd's pending pods, grouped by the reason that they wait."""

from collections.abc import Generator, Iterable

from berthd.decide.placement.cycle import Waiting
from berthd.decide.queues.membership import queue_of
from berthd.explain.answer import time_or_none
from berthd.explain.node import requests_of
from berthd.explain.plan import apply_batch_figures, place_pending
from berthd.explain.query import Query
from berthd.model.batch.colocation_node import asks_for_batch
from berthd.model.pod import Pod
from berthd.model.replies.pods import PendingList, PendingPod, PendingReason
from berthd.state.session import Session


def rehearse(session: Session) -> Generator[None, None, tuple[list[Pod], list[Waiting]]]:
    """Work out what the scheduler would place and refuse now, where none is running. Modifies `session`."""
    if any(map(asks_for_batch, session.snapshot.unplaced.values())):
        yield from apply_batch_figures(session)
    return (yield from place_pending(session))


def list_pending(
    session: Session, waiting: Iterable[Waiting] | None, query: Query, reason: str = "", limit: int | None = None
) -> Generator[None, None, PendingList]:
    """List at most `limit` pending pods for each reason. `waiting` is the running scheduler's, if there is one."""
    if waiting is None:
        _, waiting = yield from rehearse(session.fork())
    summaries: dict[int, str] = {}  # replicas share one refusal object
    groups: dict[str, list[Waiting]] = {}
    for entry in waiting:
        if entry.pod.uid in session.snapshot.unplaced and query.wants(entry.pod.key, entry.pod.labels):
            if id(entry.refusal) not in summaries:
                summaries[id(entry.refusal)] = entry.refusal.summary()
            if reason in ("", summaries[id(entry.refusal)]):
                groups.setdefault(summaries[id(entry.refusal)], []).append(entry)
        yield
    reasons, items = [], []
    for summary, members in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0])):
        reasons.append(PendingReason(summary, len(members)))
        for entry in (
            sorted(members, key=lambda entry: (entry.pod.created_at, entry.pod.key))[:limit] if limit != 0 else ()
        ):
            items.append(_pending_pod(session, entry, summary))
            yield
    return PendingList(sum(counted.count for counted in reasons), reasons, items)


def _pending_pod(session: Session, waiting: Waiting, reason: str) -> PendingPod:
    pod, queue = waiting.pod, queue_of(session, waiting.pod)
    path = queue.path if queue else None
    return PendingPod(
        pod.key, time_or_none(pod.created_at), pod.shape.priority, path, requests_of(pod), reason, str(waiting.refusal)
    )
