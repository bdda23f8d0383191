"""The list of queues, and the explanation of one."""

from berthd.model.replies import Answer
from berthd.model.replies.pods import PreemptionReport, VictimReport


class QueueReport(Answer, frozen=True):
    """Amounts are millicores for `cpu`, and whole units for the rest."""

    path: str
    leaf: bool
    dynamic: bool
    used: dict[str, int]
    guaranteed: dict[str, int]
    maximum: dict[str, int]
    pending: dict[str, int]
    pending_pods: int
    below_guarantee: bool
    demand: dict[str, int] = {}
    """What its placed pods request, and those pending ones that could be placed."""
    share: dict[str, int] = {}
    """What it may preempt for, and be preempted down to. A resource that is missing is not judged."""
    weight: float | None = None
    """Null if it has none, or a different one for each resource."""
    closed: str = ""
    """Why it takes no new pods."""
    state: str = ""
    """`closed`, `invalid`, `below guarantee`, `below share` (both with pods pending), `above share`, or empty."""


class QueueList(Answer, frozen=True):
    items: list[QueueReport]
    """Parents first; empty without queues."""


class ResourceShare(Answer, frozen=True):
    """How a queue's share of one resource comes about. Null stands for a figure that is not set."""

    resource: str
    used: int
    demand: int
    guaranteed: int | None
    base: int | None
    """What it gets before weights divide the rest."""
    weight: float | None
    past_use: int | None
    """Its average use, with the policy's half-life."""
    maximum: int | None
    ceiling: int | None
    """What is left for it beside the guarantees that other queues do not lend."""
    pool: int | None
    """The share of its parent, which it divides with its siblings."""
    share: int | None
    why: str


class QueueLoan(Answer, frozen=True):
    """Room that one queue is entitled to and does not use, and another uses beyond its own."""

    resource: str
    amount: int
    lender: str
    borrower: str


class QueueExplanation(Answer, frozen=True):
    queue: QueueReport
    rules: list[str]
    resources: list[ResourceShare]
    loans: list[QueueLoan]
    """Those that it gives or takes."""
    first_victims: list[VictimReport]
    """The borrowers' pods that come first in the order of victims."""
    next_pod: str
    """Its pending pod that is tried first, if it has one."""
    preemption: PreemptionReport | None
    """What that pod would preempt now."""
