"""The parts of `/v1/status` that `berthd status` shows."""

from berthd.model.replies import Answer


class PolicyStatus(Answer, frozen=True):
    path: str
    warnings: tuple[str, ...] = ()


class ElectionStatus(Answer, frozen=True):
    holder: str | None = None


class DegradedNode(Answer, frozen=True):
    node: str
    why: str


class BatchOverview(Answer, frozen=True):
    degraded_nodes: tuple[DegradedNode, ...] = ()


class Status(Answer, frozen=True):
    """Each actor adds a key of its own."""

    version: str
    started_at: str
    cluster: str
    ready: bool
    leader: bool
    dry_run: bool
    nodes: int
    problems: list[str]
    policy: PolicyStatus


class DetailedStatus(Status, frozen=True):
    """The status with what `berthd status` reads of the actors' own keys."""

    election: ElectionStatus = ElectionStatus()
    batch: BatchOverview = BatchOverview()
