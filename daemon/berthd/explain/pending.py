"""The pods that wait for berthd, by reason."""

from collections.abc import Generator, Iterable

from berthd.decide.placement.cycle import Waiting
from berthd.decide.queues.membership import queue_of
from berthd.explain.answer import Answer, time_or_none
from berthd.explain.node import requests_of
from berthd.explain.plan import apply_batch_figures, place_pending
from berthd.explain.query import Query
from berthd.model.batch.colocation_node import asks_for_batch
from berthd.model.pod import Pod
from berthd.state.session import Session


class PendingPod(Answer, frozen=True):
    pod: str
    created_at: str | None
    priority: int
    queue: str | None
    requests: dict[str, int]
    reason: str
    """Without figures, so that pods can be grouped by it."""
    why: str


class PendingReason(Answer, frozen=True):
    reason: str
    count: int


class PendingList(Answer, frozen=True):
    total: int
    reasons: list[PendingReason]
    """The most common first."""
    items: list[PendingPod]
    """In the order of their reasons, then oldest first."""


def rehearse(session: Session) -> Generator[None, None, tuple[list[Pod], list[Waiting]]]:
    """What the scheduler would place and refuse now, for where none runs. The session is charged."""
    if any(map(asks_for_batch, session.snapshot.unplaced.values())):
        yield from apply_batch_figures(session)
    return (yield from place_pending(session))


def list_pending(
    session: Session, waiting: Iterable[Waiting] | None, query: Query, reason: str = "", limit: int | None = None
) -> Generator[None, None, PendingList]:
    """`waiting` is the running scheduler's, if there is one. At most `limit` pods are listed for each reason."""
    if waiting is None:
        _, waiting = yield from rehearse(session.fork())
    summaries: dict[int, str] = {}  # like pods share their refusal
    groups: dict[str, list[Waiting]] = {}
    for each in waiting:
        if each.pod.uid in session.snapshot.unplaced and query.wants(each.pod.key, each.pod.labels):
            if id(each.refusal) not in summaries:
                summaries[id(each.refusal)] = each.refusal.summary()
            if reason in ("", summaries[id(each.refusal)]):
                groups.setdefault(summaries[id(each.refusal)], []).append(each)
        yield
    reasons, items = [], []
    for summary, members in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0])):
        reasons.append(PendingReason(summary, len(members)))
        for each in sorted(members, key=lambda each: (each.pod.created_at, each.pod.key))[:limit] if limit != 0 else ():
            items.append(_pending_pod(session, each, summary))
            yield
    return PendingList(sum(each.count for each in reasons), reasons, items)


def _pending_pod(session: Session, waiting: Waiting, reason: str) -> PendingPod:
    pod, queue = waiting.pod, queue_of(session, waiting.pod)
    path = queue.path if queue else None
    return PendingPod(
        pod.key, time_or_none(pod.created_at), pod.shape.priority, path, requests_of(pod), reason, str(waiting.refusal)
    )
