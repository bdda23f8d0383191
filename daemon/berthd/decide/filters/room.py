"""Filters nodes by the resources and host ports that a pod requests, and scores how full they would then be."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import ClassVar

import numpy as np

from berthd.decide.filters.base import TOP_SCORE, Filter, Scorer, Scores
from berthd.decide.refusal import Refusal
from berthd.decide.usage import measured_use
from berthd.model.formats.quantity import (
    BATCH_CPU,
    BATCH_MEMORY,
    CPU,
    MAX_AMOUNT,
    MEMORY,
    MID_CPU,
    MID_MEMORY,
    POD_COUNT,
    added,
    format_amount,
)
from berthd.model.formats.selectors import REMEMBERED_WORKLOADS, signature_of
from berthd.model.kinds import Change
from berthd.model.pausing import checkpoint
from berthd.model.pod import Pod
from berthd.model.shape import HostPort
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.table import Mask
from berthd.state.views import View


class Insufficient(Refusal, frozen=True):
    resource: str
    wanted: int
    requested: int
    allocatable: int
    used: int | None = None
    """As measured, where there is a recent report."""

    @property
    def resolvable_by_preemption(self) -> bool:
        return self.wanted <= self.allocatable

    def retry_on(self) -> Change:
        return Change.NODES | Change.POD_LEFT

    def summary(self) -> str:
        return "too many pods" if self.resource == POD_COUNT else f"insufficient {self.resource}"

    def figures(self) -> str:
        amounts = (self.wanted, max(0, self.allocatable - self.requested), self.requested, self.allocatable)
        wanted, free, requested, allocatable = (format_amount(self.resource, amount) for amount in amounts)
        used = "" if self.used is None else f", {format_amount(self.resource, self.used)} measured in use"
        return f"asks {wanted}, {free} free: {requested} of {allocatable} requested{used}"


class PortTaken(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.POD_LEFT
    port: HostPort
    holder: str

    @property
    def resolvable_by_preemption(self) -> bool:
        return True

    def summary(self) -> str:
        return f"host port {self.port.port}/{self.port.protocol} is taken"

    def figures(self) -> str:
        return f"by {self.holder}"


class Room(View):
    """How much of one resource is free on every node."""

    ignores_use = True

    def __init__(self, resource: str) -> None:
        self._resource = resource
        self.rebuild(())

    def rebuild(self, states: Sequence[NodeState]) -> None:
        self.free = np.zeros(len(states), np.int64)
        self.free_share = np.zeros(len(states))
        self.share_per_unit = np.zeros(len(states))
        """1 / allocatable, and 0 on a node that has none."""
        self.update(range(len(states)), states)

    def update(self, rows: Iterable[int], states: Sequence[NodeState]) -> None:
        resource = self._resource
        for row in rows:
            checkpoint()
            state = states[row]
            allocatable = state.node.allocatable.get(resource, 0)
            free = self.free[row] = max(allocatable - state.requested.get(resource, 0), -MAX_AMOUNT)
            per_unit = self.share_per_unit[row] = 1 / allocatable if allocatable else 0.0
            self.free_share[row] = free * per_unit


def room(session: Session, resource: str) -> Room:
    return session.view((Room, resource), lambda: Room(resource))


def extremes(session: Session, resource: str) -> tuple[int, float]:
    """Return the most that any node has free, and about the most that any has at all."""
    key = extremes, resource, session.version
    if key not in session.scratch:
        column = room(session, resource)
        least_share = column.share_per_unit.min(initial=np.inf, where=column.share_per_unit > 0)
        session.scratch[key] = int(column.free.max(initial=0)), (1 + 1e-9) / float(least_share)
    found: tuple[int, float] = session.scratch[key]
    return found


class _Enough(Filter):
    def __init__(self, session: Session, resource: str, wanted: int) -> None:
        self._session, self._resource, self._wanted = session, resource, wanted

    def mask(self) -> Mask:
        return room(self._session, self._resource).free >= self._wanted

    def check(self, row: int) -> Refusal | None:
        state, resource = self._session.states[row], self._resource
        allocatable, requested = state.node.allocatable.get(resource, 0), state.requested.get(resource, 0)
        if self._wanted <= allocatable - requested:
            return None
        used = measured_use(state, resource, self._session.policy.load_aware, self._session.now)
        return Insufficient(resource, self._wanted, requested, allocatable, used)

    def nearest(self, refused: Mask) -> int:
        """Return the emptiest node that is large enough, so that the example shows whether preemption could help."""
        column = room(self._session, self._resource)
        large_enough = refused & (column.share_per_unit > 0) & (column.share_per_unit <= 1 / self._wanted)
        return int(np.where(large_enough if large_enough.any() else refused, column.free, -MAX_AMOUNT - 1).argmax())


class _PortsFree(Filter):
    def __init__(self, session: Session, ports: tuple[HostPort, ...]) -> None:
        self._session, self._wanted = session, _wanted_ports(ports)

    def mask(self) -> Mask:
        wanted = self._wanted
        return ~self._session.column(
            wanted, lambda state: wanted.conflict_on(state) is not None, np.bool_, ignores_use=True
        )

    def check(self, row: int) -> Refusal | None:
        return self._wanted.conflict_on(self._session.states[row])


class _WantedPorts:
    """A pod's host ports, by number."""

    def __init__(self, ports: tuple[HostPort, ...]) -> None:
        self._by_number: dict[int, list[HostPort]] = {}
        self._any_signature = 0
        for port in ports:
            self._by_number.setdefault(port.port, []).append(port)
            self._any_signature |= signature_of(port.port)

    def conflict_on(self, state: NodeState) -> PortTaken | None:
        for pod in state.pods.values() if state.signature & self._any_signature else ():
            for taken in pod.shape.host_ports:
                checkpoint()
                for port in self._by_number.get(taken.port, ()):
                    if port.collides_with(taken):
                        return PortTaken(port, pod.key)
        return None


_wanted_ports = lru_cache(maxsize=REMEMBERED_WORKLOADS)(_WantedPorts)


def room_filters(session: Session, pod: Pod) -> list[Filter]:
    shape = pod.shape
    # For the devices of claims, requests are only a bound, and the device filter has the verdict.
    own = added(shape.requests, shape.device_requests, -1) if shape.device_requests else shape.requests
    # The scarce kinds come first, so that a pod short of GPUs and CPUs is told about the GPUs.
    requests = sorted(own.items(), key=lambda item: (item[0] in (CPU, MEMORY, POD_COUNT), item[0]))
    ports: list[Filter] = [_PortsFree(session, pod.shape.host_ports)] if pod.shape.host_ports else []
    return ports + [_Enough(session, resource, wanted) for resource, wanted in requests]


def fullness_score(session: Session, pod: Pod) -> Scorer:
    """Score the mean share that stays free (`spread`) or else is used, plus how evenly CPU and memory are used."""
    requests = pod.shape.requests
    pair = (BATCH_CPU, BATCH_MEMORY) if BATCH_CPU in requests or BATCH_MEMORY in requests else (CPU, MEMORY)
    if MID_CPU in requests or MID_MEMORY in requests:
        pair = MID_CPU, MID_MEMORY
    packs = session.policy.scheduler.strategy != "spread"
    devices = [resource for resource in requests if "/" in resource and resource not in pair]

    def free_after(resource: str) -> Scores:
        column = room(session, resource)
        return column.free_share - column.share_per_unit * float(requests.get(resource, 0))

    def score(candidates: Mask) -> Scores:
        if requests.keys().isdisjoint(pair) and not devices:
            free = free_after(POD_COUNT)
            return (1 - free if packs else free) * TOP_SCORE
        cpu, memory = free_after(pair[0]), free_after(pair[1])
        if packs:
            return (1 - sum(map(free_after, devices), cpu + memory) / (2 + len(devices))) * TOP_SCORE
        # The mean less half the difference, as kube-scheduler's two resource scores add up, is the lesser share.
        return np.minimum(cpu, memory) * TOP_SCORE

    return score
