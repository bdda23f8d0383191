"""Counts the GPUs and other devices of the managed nodes, and finds the idle ones that no pod could use.

An idle device is *stranded* if its node is cordoned or not ready, or if it would be left over when the node was filled
with copies of any one kind of pod that now runs or waits for such devices. A kind counts for a node if it selects the
node, tolerates its taints and would fit it empty. Where no kind counts, nothing is known to be stranded.

Example: a node has 3 GPUs and 10 CPUs free. Pods of 2 GPUs and 4 CPUs would use 2 of the GPUs, and pods of 1 GPU and
8 CPUs only 1, so 1 GPU is stranded.
"""

from collections import Counter, defaultdict
from itertools import chain

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from berthd.decide.filters.nodes import tolerated
from berthd.decide.filters.room import room
from berthd.model.devices.classes import IMPLICIT_RESOURCE_PREFIX
from berthd.model.pausing import checkpoint
from berthd.model.shape import Shape
from berthd.state.session import Session

_KINDS_OF_POD_TRIED = 64
"""For each resource, the most numerous ones."""


class DeviceCounts(Struct, frozen=True):
    allocatable: int
    requested: int
    idle: int
    stranded: int
    """A part of `idle`."""


def is_device(resource: str) -> bool:
    """Return whether this is an extended resource, or the name under which a DeviceClass's devices are counted."""
    domain, slash, _ = resource.partition("/")
    return bool(slash) and domain != "kubernetes.io" and not resource.startswith(IMPLICIT_RESOURCE_PREFIX)


def offering_nodes(session: Session) -> Counter[str]:
    """Return, for each resource, how many managed nodes offer it."""
    counts: Counter[str] = Counter()
    for state in session.states:
        checkpoint()
        if session.policy.manages(state.node):
            counts.update(resource for resource, amount in state.node.allocatable.items() if amount)
    return counts


def count_devices(session: Session, resources: list[str]) -> dict[str, DeviceCounts]:
    if not resources:
        return {}
    nodes, shapes = [state.node for state in session.states], _shapes_by_resource(session, resources)
    is_managed = np.array([session.policy.manages(node) for node in nodes], np.bool_)
    takes_pods = np.array([node.ready and not node.unschedulable for node in nodes], np.bool_)
    counts = {}
    for resource in resources:
        allocatable, free = _allocatable(session, resource), room(session, resource).free
        idle = free.clip(min=0)
        usable = _usable(session, resource, shapes[resource], idle) * takes_pods
        columns = allocatable, allocatable - free, idle, idle - usable
        counts[resource] = DeviceCounts(*(sum(column[is_managed].tolist()) for column in columns))
    return counts


def _allocatable(session: Session, resource: str) -> NDArray[np.int64]:
    return session.column((_allocatable, resource), lambda state: state.node.allocatable.get(resource, 0))


def _shapes_by_resource(session: Session, resources: list[str]) -> dict[str, Counter[Shape]]:
    pods: Counter[Shape] = Counter()
    with_devices = (state for state in session.states if not state.node.allocatable.keys().isdisjoint(resources))
    for pod in chain(session.snapshot.unplaced.values(), *(state.pods.values() for state in with_devices)):
        checkpoint()
        pods[pod.shape] += 1
    shapes: defaultdict[str, Counter[Shape]] = defaultdict(Counter)
    for shape, count in pods.items():
        checkpoint()
        for resource in shape.requests.keys() & resources:
            shapes[resource][shape] = count
    return shapes


def _usable(session: Session, resource: str, shapes: Counter[Shape], idle: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return, for each node, the most of its idle devices that pods of one kind could use."""
    table, most = session.table, np.zeros_like(idle)
    is_judged = ~table.everywhere()
    for shape, _ in shapes.most_common(_KINDS_OF_POD_TRIED):
        suits, copies = table.matching(shape.node_rule) & tolerated(table, shape.tolerations), idle
        for requested, amount in shape.requests.items():
            checkpoint()
            if not (suits := suits & (_allocatable(session, requested) >= amount)).any():
                break
            copies = np.minimum(copies, room(session, requested).free.clip(min=0) // amount)
        most = np.maximum(most, np.where(suits, copies, 0) * shape.requests[resource])
        is_judged |= suits
    return np.where(is_judged, most, idle)
