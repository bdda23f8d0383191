"""Queues, and the record of preemptions and moves."""

from collections.abc import Generator, Iterable

from berthd.decide.moves.history import MoveRecord, recorded_moves
from berthd.explain.answer import Answer
from berthd.explain.query import Query
from berthd.explain.queues import QueueReport, describe_queues
from berthd.state.session import Session


class QueueList(Answer, frozen=True):
    items: list[QueueReport]
    """Parents first; empty without a queues file."""


class Preemption(Answer, frozen=True):
    at: str
    pod: str
    uid: str
    node: str
    queue: str | None
    victims: tuple[str, ...]
    dry_run: bool


class Timeline(Answer, frozen=True):
    """Each list is newest first."""

    preemptions: list[Preemption]
    moves: list[MoveRecord]


def list_queues(session: Session) -> Generator[None, None, QueueList]:
    yield
    return QueueList(describe_queues(session))


def timeline(
    session: Session, preemptions: Iterable[Preemption], query: Query, limit: int | None = None
) -> Generator[None, None, Timeline]:
    """List recent preemptions and moves. A preemption belongs to the namespaces of its pod and of its victims."""
    wanted = [
        preemption for preemption in preemptions if any(map(query.wants_key, (preemption.pod, *preemption.victims)))
    ]
    yield
    moves = [move for move in recorded_moves(session.snapshot) if query.wants_key(move.pod)]
    return Timeline(wanted[:limit], moves[:limit])
