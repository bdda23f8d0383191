"""What happened: events, preemptions and moves."""

from msgspec import field

from berthd.model.replies import Answer


class Event(Answer, frozen=True):
    at: str
    kind: str
    subject: str
    """`namespace/name`, or the name of a node."""
    uid: str
    reason: str
    note: str
    warning: bool
    evicts: bool
    """It says why its pod was evicted."""


class EventList(Answer, frozen=True):
    items: list[Event]
    """Oldest first."""
    cursor: str = ""
    """Pass it as `after` to get only what came later."""


class Preemption(Answer, frozen=True):
    at: str
    pod: str
    uid: str
    node: str
    queue: str | None
    victims: tuple[str, ...]
    dry_run: bool
    cause: str = ""
    """`priority`, `queue`, `daemonSet`, `systemCritical` or `gangDeadlock`."""
    reasons: dict[str, str] = {}
    """Why each victim had to go, with the figures of that moment."""


class MoveRecord(Answer, frozen=True):
    """A Movement, as the read API shows it."""

    name: str
    policy: str
    pod: str
    source: str = field(name="from")
    to: str
    phase: str
    reason: str
    message: str
    replacement: str | None
    landed_on: str | None
    started_at: str
    finished_at: str | None


class ReliefRecord(Answer, frozen=True):
    """A batch pod that relief evicted."""

    at: str
    pod: str
    node: str
    reason: str
    """`PressureRelief` or `BatchStarved`."""
    why: str
    dry_run: bool


class Timeline(Answer, frozen=True):
    """Each list is newest first."""

    preemptions: list[Preemption]
    moves: list[MoveRecord]
    relief: list[ReliefRecord] = []
