"""What queues allow."""

from berthd.decide.refusal import Refusal
from berthd.decide.steps import Group
from berthd.state.session import Session


def queue_refusal(session: Session, group: Group) -> Refusal | None:
    """Why the queues forbid the group. The session does not show any of its steps yet."""
    return None
