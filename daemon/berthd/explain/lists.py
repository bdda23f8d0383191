"""Queues, and the record of preemptions and moves."""

from collections.abc import Generator, Iterable

from berthd.decide.moves.history import recorded_moves
from berthd.explain.query import Query
from berthd.explain.queues import describe_queues
from berthd.model.replies.events import Preemption, ReliefRecord, Timeline
from berthd.model.replies.queues import QueueList
from berthd.state.session import Session


def list_queues(session: Session) -> Generator[None, None, QueueList]:
    yield
    return QueueList(describe_queues(session))


def timeline(
    session: Session,
    preemptions: Iterable[Preemption],
    query: Query,
    limit: int | None = None,
    relieved: Iterable[ReliefRecord] = (),
) -> Generator[None, None, Timeline]:
    """List recent preemptions, moves and relief. A preemption belongs to its pod's and its victims' namespaces."""
    wanted = [
        preemption for preemption in preemptions if any(map(query.wants_key, (preemption.pod, *preemption.victims)))
    ]
    yield
    moves = [move for move in recorded_moves(session.snapshot) if query.wants_key(move.pod)]
    relief = [record for record in relieved if query.wants_key(record.pod)]
    return Timeline(wanted[:limit], moves[:limit], relief[:limit])
