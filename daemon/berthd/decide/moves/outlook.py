"""What `plan` shows of rescheduling."""

from collections.abc import Generator

from msgspec import Struct, field

from berthd.decide.scheduling import Waiting
from berthd.state.session import Session


class MoveEntry(Struct, frozen=True):
    pod: str
    source: str = field(name="from")
    to: str


class MovesOutlook(Struct, frozen=True):
    moves: list[MoveEntry]
    policies: list[object]
    """For each policy, what it gains and why each other pod stays."""


def plan_moves(session: Session, waiting: list[Waiting]) -> Generator[None, None, MovesOutlook]:
    """Run every policy once. The session shows the pass's placements and preemptions."""
    yield
    return MovesOutlook([], [])
