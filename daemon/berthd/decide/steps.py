"""The steps that a plan is made of. A plan is a list of transactions, and each is granted whole or not at all."""

from enum import Enum

from msgspec import Struct

from berthd.state.snapshot import LENT_ROOM, Loan


class Step(Struct, frozen=True, gc=False, tag=True, array_like=True):
    """A step names its pod by `namespace/name` and uid, and the allocator looks it up in its own, newest state."""


class Bind(Step, frozen=True):
    pod: str
    uid: str
    node: str
    for_extender: bool = False
    """Another scheduler chose the node, and has judged volumes and resource claims."""


class Cause(Enum):
    """Why a pod is evicted. `eviction/protections.py` says which pods each cause must leave alone."""

    PRIORITY = "priority"
    QUEUE = "queue"
    DAEMON_SET = "daemonSet"
    SYSTEM_CRITICAL = "systemCritical"
    GANG_DEADLOCK = "gangDeadlock"
    RESCHEDULING = "rescheduling"
    PRESSURE = "pressure"
    BATCH_STARVED = "batchStarved"
    EXTENDER = "extender"
    """Another scheduler preempts, and asks berthd about its victims."""
    EXTENDER_SYSTEM_CRITICAL = "extenderSystemCritical"

    @property
    def event_reason(self) -> str:
        """The reason of the Event on the victim, which is also the `cause` label of `berthd_evictions_total`."""
        return _EVENT_REASONS.get(self, "Preempted")


_EVENT_REASONS = {
    Cause.GANG_DEADLOCK: "GangDeadlock",
    Cause.RESCHEDULING: "Rescheduling",
    Cause.PRESSURE: "PressureRelief",
    Cause.BATCH_STARVED: "BatchStarved",
}


class Preempted(Struct, frozen=True, gc=False):
    """Whom a victim makes room for, as YuniKorn's event records name it."""

    preemptor_uid: str
    preemptor_application: str
    preemptor_queue: str
    victim_application: str


class Evict(Step, frozen=True):
    """Evict a pod through the Eviction API."""

    pod: str
    uid: str
    cause: Cause
    announcement: Preempted | str
    """What the victim is told before it goes: a record of its preemption, or the note of an Event."""


class Reserve(Step, frozen=True):
    """Hold room like this pod's on a node, counting on the departure of the pods that are leaving.

    This is the one kind of reservation. Its beneficiary is the pod, the pod's owner, or whatever `beneficiary` names.
    """

    pod: str
    uid: str
    node: str
    expires_at: float
    for_owner: bool = False
    """The pod runs elsewhere and is to be moved: its owner's next pod may use the room."""
    nominate: bool = False
    """Write the node to the pod's `nominatedNodeName`, before any eviction of the transaction."""
    for_extender: bool = False
    manifest: bytes = b""
    """The pod's JSON, used if the cache does not have the pod."""
    beneficiary: str = ""
    """A key that `beneficiaries_of` gives for each pod that may take the room over. `manifest` describes the room."""
    checked: bool = True
    """Whether the room must pass the fit check. It need not if the cluster says that it is reserved already."""
    loan: Loan | None = None
    """Who may use the room meanwhile: with no loan, nobody. A transaction with loans first releases `LENT_ROOM`."""

    @property
    def hold_id(self) -> str:
        """The uid of the placeholder. Reserving again under the same one replaces the hold."""
        if self.loan:
            return f"{LENT_ROOM}/{self.uid}"
        return f"move/{self.uid}" if self.for_owner else self.uid


class Release(Step, frozen=True):
    """End a reservation, if it still exists."""

    hold_id: str


Transaction = tuple[Bind | Evict | Reserve | Release, ...]
