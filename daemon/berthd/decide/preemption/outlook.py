"""What `plan` shows of preemption."""

from collections.abc import Generator

from msgspec import Struct

from berthd.decide.scheduling import Waiting
from berthd.state.session import Session


class PreemptionEntry(Struct, frozen=True):
    pod: str
    node: str
    victims: list[str]


def plan_preemptions(
    session: Session, waiting: list[Waiting]
) -> Generator[None, None, tuple[list[PreemptionEntry], dict[str, str]]]:
    """The preemptions, applied to the session; and by uid, why other waiting pods preempt nobody."""
    yield
    return [], {}
