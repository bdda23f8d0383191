"""Facts plus holds, as one immutable value that sessions pin."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from berthd.model.devices.claims import ClaimAssignment
from berthd.model.formats.quantity import added
from berthd.model.kinds import Change, Kind
from berthd.model.pod import PODS, Pod
from berthd.state.cache import Facts
from berthd.state.node_state import NodeState
from berthd.state.store import EMPTY, Version
from berthd.state.table import NodeTable

T = TypeVar("T")


LENT_ROOM = "lent"
"""The id under which the reservation whose room is lent is released. There is one at a time."""


class Loan(Struct, frozen=True, gc=False):
    """Says that reserved room is not needed yet. Its placeholder is not charged, so others may use it meanwhile."""

    starts_at: float | None
    """When the beneficiary is expected to start; None if the pods in its way have no deadlines."""


class Hold(Struct, frozen=True, gc=False):
    """Room that the allocator has promised, or an eviction that it has granted."""

    pod: Pod
    """As its node is charged: `binding`, `evicting`, or a stand-in that is `reserved_for` somebody."""
    expires_at: float = float("inf")
    uses: "Hold | None" = None
    """The reservation that this bind took over; it comes back if the bind fails."""
    loan: Loan | None = None
    leaves: "Hold | None" = None
    """What stays held of that reservation, where several pods share it."""


class LentRoom:
    """The holds that have a loan, which together are one pod's or gang's reservation against starvation."""

    def __init__(self, holds: Sequence[Hold]) -> None:
        assert holds[0].loan
        self.starts_at, self.expires_at = holds[0].loan.starts_at, holds[0].expires_at
        self.placeholders = tuple(hold.pod for hold in holds)
        """The first stands for the pod that waited."""
        self.beneficiaries = frozenset(pod.reserved_for for pod in self.placeholders)
        self.nodes = sorted({pod.node for pod in self.placeholders})
        self.requests: dict[str, int] = {}
        kinds: dict[Hashable, tuple[Pod, list[str]]] = {}
        for pod in self.placeholders:
            self.requests = added(self.requests, pod.shape.requests)
            kinds.setdefault(pod.equivalence_key, (pod, []))[1].append(pod.node)
        self.nodes_by_kind = list(kinds.values())
        """One of each set of equal placeholders, with the nodes of all."""


HOLD_KINDS = ("bind", "eviction", "reservation")


def kind_of_hold(hold: Hold) -> str:
    if hold.pod.reserved_for:
        return "reservation"
    return "eviction" if hold.pod.evicting else "bind"


class BindFailure(Struct, frozen=True, gc=False):
    node: str
    message: str
    attempts: int
    retry_at: float


class Snapshot(Struct, frozen=True):
    facts: Facts = field(default_factory=Facts)
    table: NodeTable = field(default_factory=lambda: NodeTable(()))
    states: Sequence[NodeState] = ()
    """By row, with holds applied."""
    stamps: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    unplaced: Version[Pod] = EMPTY
    """By uid: the pending pods of every scheduler, less those being bound or deleted."""
    holds: Mapping[str, Hold] = {}
    """By the uid of the hold's pod."""
    reservations: Mapping[str, tuple[Pod, ...]] = {}
    """The stand-ins of held room, by `reserved_for`."""
    bind_failures: Mapping[str, BindFailure] = {}
    epochs: Mapping[Change, int] = {}
    denied_binds: Mapping[str, Mapping[str, float]] = {}
    """By namespace, then by node: when the API server last denied a bind there, oldest first."""
    lent: LentRoom | None = None
    assumed_claims: Mapping[str, ClaimAssignment] = {}
    """By key: the allocations that berthd may have written, whose holds have ended, and that the facts do not show."""

    def objects(self, kind: Kind[T]) -> Version[T]:
        """By `namespace/name`, or by name for a cluster-scoped kind."""
        return self.facts.objects.get(kind.id, EMPTY)

    def pod(self, key: str, uid: str | None = None) -> Pod | None:
        """The observed pod of that `namespace/name`, if it has that uid."""
        pod = self.objects(PODS).get(key)
        return pod if pod and uid in (None, pod.uid) else None

    def state(self, node: str) -> NodeState | None:
        row = self.table.rows.get(node)
        return None if row is None else self.states[row]

    def changes_since(self, older: "Snapshot") -> Change:
        changes = Change.NOTHING
        for change, epoch in self.epochs.items():
            if older.epochs.get(change, 0) != epoch:
                changes |= change
        return changes
