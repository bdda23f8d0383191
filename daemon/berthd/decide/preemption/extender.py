"""Applies the table of protections to the victims that another scheduler has picked."""

from collections.abc import Collection, Iterable, Sequence

from berthd.decide.eviction.protections import PROTECTIONS, Eviction, Spared, eviction_refusal, why_protected
from berthd.decide.preemption.selection import Selection
from berthd.decide.preemption.victim_policy import VictimPolicy
from berthd.decide.queues.usage import QueueAmounts, broken_guarantee, usage_of
from berthd.decide.refusal import Refusal
from berthd.decide.steps import Cause
from berthd.model.pod import Pod, is_system_critical
from berthd.model.queues.tree import Queue
from berthd.state.session import Session


class _ExtenderVictimPolicy(VictimPolicy):
    """The preemptor is in no queue, so it stands at the root, and is entitled if its own scheduler says so."""

    def __init__(self, session: Session, preemptor: Pod) -> None:
        super().__init__(session, preemptor, _cause_of(preemptor))
        self._used = usage_of(session).staying if session.queues else QueueAmounts()

    def why_out_of_reach(self, queue: Queue | None, priority: int) -> Spared | None:
        for ancestor in queue.lineage if queue else ():
            priority = ancestor.priority_from_above(priority)
        return Spared.PRIORITY if priority > self.preemptor.shape.priority else None

    def objection(self, victim: Pod, change: QueueAmounts, short: Collection[str]) -> Spared | None:
        queue = self.members.of(victim) if Spared.GUARANTEE in PROTECTIONS[self.cause] else None
        return Spared.GUARANTEE if queue and broken_guarantee(queue, self._used, change, short) else None


def _cause_of(preemptor: Pod) -> Cause:
    return Cause.EXTENDER_SYSTEM_CRITICAL if is_system_critical(preemptor) else Cause.EXTENDER


def allowed_victims(session: Session, preemptor: Pod, candidates: Iterable[Pod]) -> list[Pod]:
    """Return the candidates that may go, in the order given. The protections hold even if all of them do."""
    preemptor = session.snapshot.pod(preemptor.key, preemptor.uid) or preemptor  # this has its PodGroup's priority
    policy = _ExtenderVictimPolicy(session, preemptor)
    selection, allowed = Selection(session, policy), []
    selection.restart(preemptor.shape.requests)
    for candidate in candidates:
        pod = session.charged(candidate) or candidate
        if pod.uid in selection.pods or why_protected(session, policy.cause, pod):
            continue
        if not policy.why_out_of_reach(policy.members.of(pod), pod.shape.priority) and not selection.add((pod,)):
            allowed.append(candidate)
    return allowed


def victims_refusal(session: Session, preemptor: Pod, node: str, victims: Sequence[Pod]) -> Refusal | None:
    """Return why another scheduler may not evict exactly these pods to make room on the node."""
    staying = [victim for victim in victims if not victim.leaving]
    return eviction_refusal(session, Eviction(_cause_of(preemptor), staying, [(preemptor, node)]))
