"""Room held for the Movements that a restart finds."""

from berthd.decide.steps import Group
from berthd.state.session import Session


def movement_reservations(session: Session) -> list[Group]:
    return []
