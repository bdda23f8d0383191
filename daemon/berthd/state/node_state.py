"""Holds one node with everything on it, as an immutable value."""

from collections.abc import Mapping
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from berthd.model.batch.history import UsageHistory
from berthd.model.batch.usage import NodeUsage
from berthd.model.devices.inventory import NodeDevices
from berthd.model.formats.quantity import Resources, added
from berthd.model.node import Node
from berthd.model.pod import Pod
from berthd.model.topology import Report
from berthd.state.numa.ledger import Ledger

USE_BITS = 28
"""A change in a node's measured use changes only this many low bits of its stamp. Any other changes the high ones."""
next_stamp = count(1 << USE_BITS, 1 << USE_BITS).__next__
_next_use = count(1).__next__


def signature_of_pods(pods: Mapping[str, Pod]) -> int:
    bits = 0
    for pod in pods.values():
        bits |= pod.signature
    return bits


class NodeState(Struct, frozen=True, gc=False, eq=False):
    node: Node
    pods: Mapping[str, Pod]
    """By uid: every pod that takes room, terminating ones and held room included."""
    requested: Resources
    signature: int
    """Has at least the bits of every pod's signature."""
    reports: Mapping[str, Report]
    """By `Resource.id`."""
    ledger: Ledger | None
    usage: NodeUsage | None
    stamp: int
    """Unique to this value, so that a column of stamps shows which rows changed."""
    recent_use: bytes | None = None
    """The totals of the last reports, as `recent_use.py` packs them. None outside the daemon."""
    history: UsageHistory | None = None
    """The forecaster's, for a node whose batch capacity is offered at a risk. Read it through `history_of`."""
    devices: NodeDevices | None = None

    def free(self, resource: str) -> int:
        return self.node.allocatable.get(resource, 0) - self.requested.get(resource, 0)

    def with_pod(self, pod: Pod) -> "NodeState":
        """Return a copy with the pod added, or put in place of the one with its uid."""
        requested = added(self.requested, pod.shape.requests)
        if old := self.pods.get(pod.uid):
            requested = added(requested, old.shape.requests, -1)
        pods = {**self.pods, pod.uid: pod}
        signature = self.signature | pod.signature
        return replace(self, pods=pods, requested=requested, signature=signature, stamp=next_stamp())

    def without_pod(self, uid: str) -> "NodeState":
        pods = dict(self.pods)
        requested = added(self.requested, pods.pop(uid).shape.requests, -1)
        return replace(self, pods=pods, requested=requested, stamp=next_stamp())

    def with_history(self, history: UsageHistory | None) -> "NodeState":
        return replace(self, history=history, stamp=self._stamp_with_other_use())

    def with_usage(self, usage: NodeUsage | None, recent_use: bytes | None) -> "NodeState":
        return replace(self, usage=usage, recent_use=recent_use, stamp=self._stamp_with_other_use())

    def with_node(self, node: Node) -> "NodeState":
        return replace(self, node=node, stamp=next_stamp())

    def _stamp_with_other_use(self) -> int:
        return self.stamp >> USE_BITS << USE_BITS | _next_use() % (1 << USE_BITS)
