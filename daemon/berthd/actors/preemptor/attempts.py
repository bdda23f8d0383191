"""Remembers how earlier preemptions ended, so that one which keeps failing is not repeated for ever."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from berthd.actors.messages import Failure
from berthd.actors.preemptor.refused_victims import RefusedVictims
from berthd.decide.preemption.planning import Restraints
from berthd.decide.preemption.verdicts import PreemptionPlan
from berthd.decide.refusal import Refusal
from berthd.model.groups import group_named_by
from berthd.model.pod import Pod
from berthd.state.session import Session

_HOLDS_PER_NODE = 3
"""A victim with a long grace period is waited for this many holds; after that its node counts as stuck."""


class GaveUp(Refusal, frozen=True):
    losses: int

    def summary(self) -> str:
        return "its workload has stopped preempting, since the room that it freed never came to it"

    def figures(self) -> str:
        return f"lost {self.losses} times in a row"


@dataclass(slots=True)
class _Attempt:
    pod: Pod
    node: str
    losses_before: int
    timeouts_before: int
    evicted: bool
    is_interrupted: bool
    """An eviction was refused, so the room is short through nobody else's doing."""


@dataclass(slots=True)
class _Workload:
    losses: int = 0
    timeouts: Counter[str] = field(default_factory=Counter)
    """By node."""


def workload_of(pod: Pod) -> Hashable:
    return group_named_by(pod) or (pod.owner.uid if pod.owner else pod.uid)


class Attempts:
    """Attempts that a workload's pods make side by side count as one."""

    def __init__(self) -> None:
        self._open: dict[str, _Attempt] = {}
        self._workloads: dict[Hashable, _Workload] = {}
        self.refused = RefusedVictims()

    def record(self, preemption: PreemptionPlan, failures: Sequence[Failure], now: float) -> None:
        """Record a granted preemption, and those of its evictions that did not happen. The first stopped the rest."""
        undone = len(failures)
        for victim, _ in preemption.victims:
            if not failures:
                self.refused.record_evicted(victim)
            elif victim.uid == failures[0].uid:
                self.refused.record_refused(victim, failures[0].is_denial, now)
        for pod, node in preemption.preemptors:
            known, evicted = self._workloads.get(workload_of(pod), _Workload()), undone < len(preemption.victims)
            earlier = self._open.get(pod.uid)
            evicted |= earlier is not None and earlier.evicted
            self._open[pod.uid] = _Attempt(pod, node, known.losses, known.timeouts[node], evicted, undone > 0)

    def sync(self, session: Session) -> list[str]:
        """Close the attempts that have ended. Return the uids of the pods whose held room timed out."""
        snapshot, timed_out = session.snapshot, []
        self.refused.sync(session.now)
        for uid, attempt in list(self._open.items()):
            if uid not in snapshot.facts.pending:
                del self._open[uid]
                if snapshot.pod(attempt.pod.key, uid):
                    self._workloads.pop(workload_of(attempt.pod), None)
            elif uid not in snapshot.holds:
                timeouts = self._workloads.setdefault(workload_of(attempt.pod), _Workload()).timeouts
                timeouts[attempt.node] = max(timeouts[attempt.node], attempt.timeouts_before + 1)
                state = snapshot.state(attempt.node)
                if state and any(pod.terminating for pod in state.pods.values()):
                    attempt.evicted = timeouts[attempt.node] >= _HOLDS_PER_NODE
                self.lose(uid)
                timed_out.append(uid)
        return timed_out

    def lose(self, uid: str) -> None:
        attempt = self._open.pop(uid, None)
        if attempt and attempt.evicted:
            workload = self._workloads.setdefault(workload_of(attempt.pod), _Workload())
            workload.losses = max(workload.losses, attempt.losses_before + 1)

    def restraints_for(self, pod: Pod, most_losses: int) -> Restraints | Refusal:
        """Return the victims and nodes that a pod without enough held room must avoid, or why it may not preempt."""
        if (attempt := self._open.get(pod.uid)) and not attempt.is_interrupted:
            self.lose(pod.uid)
        workload = self._workloads.get(workload_of(pod)) if self._workloads else None
        if workload and workload.losses >= most_losses:
            return GaveUp(workload.losses)
        stuck = [node for node, count in workload.timeouts.items() if count >= _HOLDS_PER_NODE] if workload else []
        return Restraints(self.refused, stuck)

    def forget_all_but(self, waiting: Iterable[Pod]) -> None:
        if self._workloads:
            kept = set(map(workload_of, waiting))
            self._workloads = {key: workload for key, workload in self._workloads.items() if key in kept}
