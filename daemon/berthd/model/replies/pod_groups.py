"""Gangs, and the reservation of one that has waited."""

from berthd.model.replies import Answer


class ReservationEntry(Answer, frozen=True):
    pod: str
    """The pod that waited; for a gang, one of its members."""
    pods: int
    nodes: list[str]
    expected_start: str | None
    """None if the pods in its way have no deadlines."""
    expires_at: str


class PodGroupRow(Answer, frozen=True):
    name: str
    kind: str
    """What declares it, such as `podgroups.scheduling.volcano.sh`."""
    state: str
    """`running`, `broken`, `placeable`, `preempting`, `reserved`, `waiting`, `finished` or `no pods`."""
    phase: str
    """As in the PodGroup's status."""
    min_member: int
    placed: int
    pending: int
    queue: str | None
    created_at: str | None
    why: str
    expected_start: str | None


class PodGroupList(Answer, frozen=True):
    items: list[PodGroupRow]
    """Those that do not run come first."""
    total: int


class MemberRow(Answer, frozen=True):
    pod: str
    task: str
    state: str
    """The pod's phase, or `Terminating`."""
    node: str
    """Where it runs, or where it is to go."""
    requests: dict[str, int]


class DomainRow(Answer, frozen=True):
    domain: str
    fitting: int
    """The most members that its free room could hold."""
    lacks: str


class PodGroupExplanation(Answer, frozen=True):
    group: PodGroupRow
    min_resources: dict[str, int]
    topology: str
    domain: str
    """The domain that its placed members are in."""
    members: list[MemberRow]
    domains: list[DomainRow]
    """The domains that come nearest to holding it."""
    domains_tried: int
    can_never_run: bool
    reservation: ReservationEntry | None
    earliest_start: str | None
    """For a gang without the reservation: when the deadlines of running pods would make room, if nobody else came."""


class GangDifference(Answer, frozen=True):
    gang: str
    before: str
    after: str
    is_broken: bool
    """After the change it holds room, and has fewer members than it needs."""
