"""The list of pending pods, and the explanation of one pod."""

from berthd.model.replies import Answer
from berthd.model.replies.events import Event, MoveRecord, Preemption
from berthd.model.replies.plans import SparedPod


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
    oldest: str = ""
    """The pod that has waited longest for this reason."""


class EmptyGroup(Answer, frozen=True):
    """A Volcano PodGroup that has no pods yet."""

    group: str
    created_at: str | None
    queue: str
    min_resources: dict[str, int]
    admitted: bool
    why: str


class SearchResult(Answer, frozen=True):
    nodes: list[str]
    node_count: int
    pods: list[str]
    pod_count: int


class PendingList(Answer, frozen=True):
    total: int
    reasons: list[PendingReason]
    """The most common first."""
    items: list[PendingPod]
    """In the order of their reasons, then oldest first."""
    groups: list[EmptyGroup] = []


class ZoneRoom(Answer, frozen=True):
    id: int
    free: dict[str, int]
    """In whole CPUs, bytes or devices, as the failing container finds it."""


class NumaRefusal(Answer, frozen=True):
    policy: str
    scope: str
    container: str
    """Empty for the pod as a whole."""
    asked: dict[str, int]
    zones: list[ZoneRoom]
    unmodelled_options: tuple[str, ...]


class RefusingNode(Answer, frozen=True):
    node: str
    figures: str
    also: list[str]
    """The refusals of further filters on this node."""
    curable: bool
    """Whether evicting pods could resolve all of these refusals."""
    numa: NumaRefusal | None


class RefusalGroup(Answer, frozen=True):
    reason: str
    count: int
    nodes: list[RefusingNode]
    """Nodes where evictions could help come first. The list may be cut short."""


class ScoredNode(Answer, frozen=True):
    node: str
    total: float
    points: dict[str, float]
    last_resort: bool = False
    """The node was just emptied, so every other comes first, whatever the scores."""


class VictimReport(Answer, frozen=True):
    pod: str
    node: str
    queue: str | None
    priority: int


class PreemptionReport(Answer, frozen=True):
    node: str | None
    victims: list[VictimReport]
    """For a gang's member, those of the whole gang."""
    spared: list[SparedPod]
    """On its node and a few others."""
    why: str
    """Why it preempts nobody; empty if it does."""


class GangReport(Answer, frozen=True):
    name: str
    kind: str
    placed: int
    pending: int
    min_member: int
    phase: str


class PodExplanation(Answer, frozen=True, kw_only=True):
    pod: str
    state: str = ""
    """`pending`, `placeable`, `preempting`, `binding`, `bound`, `evicting`, `terminating`, `finished` or `gone`."""
    why: str = ""
    """The answer in a sentence."""
    node: str = ""
    """Where it is, or would go."""
    uid: str = ""
    scheduler: str = ""
    priority: int = 0
    qos: str = ""
    owner: str = ""
    queue: str | None = None
    gang: GangReport | None = None
    created_at: str | None = None
    requests: dict[str, int] = {}
    cpusets: dict[str, str] = {}
    fits: list[str] = []
    """The nodes that pass every filter with nothing else placed, whatever the pod's scheduler or queue."""
    best: list[ScoredNode] = []
    refused: list[RefusalGroup] = []
    preemption: PreemptionReport | None = None
    rescheduling: list[str] = []
    """For each rescheduling policy, where the pod is to move or why it stays."""
    moves: list[MoveRecord] = []
    preemptions: list[Preemption] = []
    """Those that made room for it, newest first."""
    events: list[Event] = []
