"""The reasons why a node's NUMA zones do not take a pod."""

from typing import ClassVar

from berthd.decide.numa.interleavings import Race
from berthd.decide.refusal import Refusal
from berthd.kubelet.machine import Machine
from berthd.kubelet.verdicts import Reason, Rejected
from berthd.model.formats.cpuset import format_cpuset
from berthd.model.formats.quantity import CPU, format_amount
from berthd.model.formats.times import format_time
from berthd.model.kinds import Change
from berthd.model.topology.report import is_memory


def format_aligned(resource: str, amount: int) -> str:
    """Aligned CPUs are counted whole."""
    return str(amount) if resource == CPU else format_amount(resource, amount)


class NotAdmitted(Refusal, frozen=True):
    """The kubelet would reject the pod."""

    requeue_events: ClassVar[Change] = Change.NODES | Change.TOPOLOGY | Change.POD_LEFT
    machine: Machine
    rejected: Rejected
    container: str
    """Empty for the pod as a whole."""
    fits_when_empty: bool

    @property
    def resolvable_by_preemption(self) -> bool:
        return self.fits_when_empty

    def summary(self) -> str:
        reason, resources = self.rejected.reason, " and ".join(name for name, _ in self.rejected.asked)
        if reason is None:
            return "too many NUMA zones to predict the kubelet's choice"
        if reason is Reason.SMT_ALIGNMENT:
            return f"the kubelet hands out whole cores only: {reason.value}"
        if reason is Reason.TOPOLOGY_AFFINITY:
            return f"NUMA zones cannot align {resources}: {reason.value}"
        return f"NUMA zones have too little free {resources}: {reason.value}"

    def figures(self) -> str:
        machine, rejected = self.machine, self.rejected
        asked = " and ".join(f"{format_aligned(name, amount)} {name}" for name, amount in rejected.asked)
        where = {0: "", 1: " in one zone"}.get(rejected.width, f" in {rejected.width} zones")
        if rejected.reason is Reason.TOPOLOGY_AFFINITY and not rejected.width:
            where = ", which need different numbers of zones"
        parts = [f"{f'container {self.container}' if self.container else 'the pod'} asks {asked}{where}"]
        if rejected.reason is Reason.SMT_ALIGNMENT:
            parts.append(f"cores have {machine.threads_per_core} threads")
        for name, _ in rejected.asked:
            free = machine.by_zone(rejected.free, name)
            zones = ", ".join(f"zone {zone}: {format_aligned(name, free[zone])}" for zone in machine.zone_ids)
            parts.append(f"free {name} in {zones}")
        if any(is_memory(name) for name, _ in rejected.asked) and (groups := set(rejected.free.groups) - {0}):
            parts.append(f"memory is pinned in groups {' '.join(f'[{format_cpuset(g)}]' for g in sorted(groups))}")
        parts.append(f"policy {machine.policy.value}, scope {'pod' if machine.pod_scope else 'container'}")
        return "; ".join(parts)


class Unsettled(Refusal, frozen=True):
    """The pod is expected to fit, but not in every state that the node may be in."""

    requeue_events: ClassVar[Change] = Change.NODES | Change.TOPOLOGY | Change.POD_LEFT | Change.POD_ARRIVED
    race: Race
    arriving: int
    leaving: int
    unreported: int

    @property
    def resolvable_by_preemption(self) -> bool:
        """Waiting settles pods in flight. It does not make room, nor show which zone a pod has left."""
        return self.race is Race.HELD_ROOM or not self.arriving

    @property
    def is_transient(self) -> bool:
        return self.race is not Race.HELD_ROOM

    @property
    def condition_reason(self) -> str:
        return "TopologyUnsettled" if self.is_transient else "Unschedulable"

    def summary(self) -> str:
        if self.race is Race.HELD_ROOM:
            return "the room in its NUMA zones is held for another pod"
        if self.race is Race.REFUSAL and self.arriving:
            return "waiting for the kubelet to admit earlier pods, as NUMA admission depends on their order"
        return "waiting for a topology report to show which NUMA zones are free"

    def figures(self) -> str:
        return f"{self.arriving} in flight, {self.leaving} leaving, {self.unreported} changes since the last report"


class NoUsableReport(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.TOPOLOGY
    problem: str
    """Empty if there is no report at all."""

    @property
    def condition_reason(self) -> str:
        return "TopologyUnknown"

    def summary(self) -> str:
        return "unusable NUMA topology report" if self.problem else "no NUMA topology report yet"

    def figures(self) -> str:
        return self.problem


class OtherPolicy(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.TOPOLOGY
    wanted: str
    found: str

    def summary(self) -> str:
        return f"the pod asks for NUMA topology policy {self.wanted} with exclusive CPUs"

    def figures(self) -> str:
        return f"the node has {self.found}"


class RejectedBefore(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.TOPOLOGY | Change.TIME
    reason: str
    count: int
    until: float

    def summary(self) -> str:
        return f"the kubelet rejected a pod of this shape with {self.reason}"

    def figures(self) -> str:
        times = "once" if self.count == 1 else f"{self.count} times"
        return f"{times}; it stays off the node until the topology report changes or until {format_time(self.until)}"
