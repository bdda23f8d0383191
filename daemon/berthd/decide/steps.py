"""What a plan is made of. A plan is a list of groups, and a group is granted whole or not at all."""

from msgspec import Struct


class Step(Struct, frozen=True, gc=False, tag=True, array_like=True):
    """Pods go by `namespace/name` and uid; the allocator looks them up in its own, newest state."""


class Bind(Step, frozen=True):
    pod: str
    uid: str
    node: str
    for_extender: bool = False
    """Another scheduler chose the node, and has judged volumes and resource claims."""


class Preempted(Struct, frozen=True, gc=False, tag=True):
    """The cause of an eviction that makes room for a pending pod, the ask."""

    preemptor_uid: str
    """The ask's allocation key, which is its uid."""
    preemptor_application: str
    preemptor_queue: str
    victim_application: str


class Displaced(Struct, frozen=True, gc=False, tag=True):
    """Any other cause, as the reason and note of the Event on the pod."""

    reason: str
    note: str


class Evict(Step, frozen=True):
    pod: str
    uid: str
    cause: Preempted | Displaced


class Reserve(Step, frozen=True):
    """Hold room like this pod's on a node, counting on the departure of the pods that are leaving."""

    pod: str
    uid: str
    node: str
    expires_at: float
    for_owner: bool = False
    """The pod runs elsewhere and is to be moved: its owner's next pod may use the room."""
    nominate: bool = False
    """Write the node to the pod's `nominatedNodeName`, before any eviction of the group."""
    for_extender: bool = False
    manifest: bytes = b""
    """The pod's JSON, used if the cache does not have the pod."""

    @property
    def hold_id(self) -> str:
        """The uid of the stand-in. Reserving again under the same one replaces the hold."""
        return f"move/{self.uid}" if self.for_owner else self.uid


class Release(Step, frozen=True):
    """End a reservation, if it still exists."""

    hold_id: str


Transaction = tuple[Bind | Evict | Reserve | Release, ...]
