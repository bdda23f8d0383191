"""What other schedulers' pods do to a node of berthd's."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from berthd.model.formats.quantity import BATCH_CPU, BATCH_MEMORY, format_amount
from berthd.model.pod import Pod
from berthd.model.policy.root import Policy
from berthd.state.node_state import NodeState

_ON_EVERY_NODE = ("DaemonSet", "Node")
"""Their pods' owners; a static pod is owned by its Node."""


class Excess(Struct, frozen=True, gc=False):
    resource: str
    requested: int
    allocatable: int

    def __str__(self) -> str:
        requested, allocatable = (format_amount(self.resource, each) for each in (self.requested, self.allocatable))
        return f"{self.resource}: {requested} requested of {allocatable}"


def other_schedulers(state: NodeState, policy: Policy) -> Counter[str]:
    """How many pods each of them has on the node."""
    return Counter(
        pod.shape.scheduler
        for pod in state.pods.values()
        if not (policy.schedules(pod) or pod.reserved_for or (pod.owner and pod.owner.kind in _ON_EVERY_NODE))
    )


def _excesses(state: NodeState, without: Iterable[Pod]) -> list[Excess]:
    """Return what is requested beyond what the node has.

    Batch resources are left out, since their offer may shrink below what is in use. So are the devices of claims, which
    a driver withdraws while it restarts.
    """
    allocatable = state.node.advertised
    over = {name: amount for name, amount in state.requested.items() if amount > allocatable.get(name, 0)}
    for pod in state.pods.values() if over else ():
        over = {name: amount for name, amount in over.items() if name not in pod.shape.device_requests}
    for pod in without if over else ():
        over = {name: amount - pod.shape.requests.get(name, 0) for name, amount in over.items()}
    found = (Excess(name, amount, allocatable.get(name, 0)) for name, amount in sorted(over.items()))
    return [
        each for each in found if each.requested > each.allocatable and each.resource not in (BATCH_CPU, BATCH_MEMORY)
    ]


def overfill(state: NodeState) -> list[Excess]:
    """What the pods that are bound to the node ask beyond what it has."""
    return _excesses(state, (pod for pod in state.pods.values() if pod.binding or pod.reserved_for))


def missing_for(state: NodeState, held: Pod) -> list[Excess]:
    """What the node lacks of the room that was held there. A reservation counts on the pods that are leaving."""
    pods = state.pods.values()
    ignored = (pod for pod in pods if (pod.leaving if held.reserved_for else pod.reserved_for))
    return [each for each in _excesses(state, ignored) if each.resource in held.shape.requests]


def stolen_from(state: NodeState) -> list[Pod]:
    """The stand-ins whose room is no longer there."""
    return [pod for pod in state.pods.values() if pod.reserved_for and missing_for(state, pod)]


def shared_with(state: NodeState, policy: Policy) -> str:
    """A sentence to append to a note about the node, or nothing."""
    others = other_schedulers(state, policy)
    return f" The node is shared with {', '.join(sorted(others))}." if others else ""
