"""berthd's protections, for a scheduler that picks its own victims."""

from collections.abc import Collection, Iterable

from berthd.decide.eviction.protections import Spared
from berthd.decide.eviction.victim_index import protection
from berthd.decide.preemption.selection import Selection
from berthd.decide.preemption.victim_policy import VictimPolicy
from berthd.decide.queues.usage import QueueAmounts, broken_guarantee, usage_of
from berthd.model.pod import Pod
from berthd.model.queues.tree import Queue
from berthd.state.session import Session


class _ExtenderVictimPolicy(VictimPolicy):
    """The evictor is in no queue, so it stands at the root, and is entitled if its own scheduler says so."""

    def __init__(self, session: Session, preemptor: Pod) -> None:
        super().__init__(session, preemptor)
        self._used = usage_of(session).staying if session.queues else QueueAmounts()

    def why_protected(self, queue: Queue | None, priority: int) -> Spared | None:
        for each in queue.lineage if queue else ():
            priority = each.priority_from_above(priority)
        if queue and queue.is_shielded:
            return Spared.DISABLED
        return Spared.PRIORITY if priority > self.preemptor.shape.priority else None

    def objection(self, victim: Pod, change: QueueAmounts, short: Collection[str]) -> Spared | None:
        queue = self.members.of(victim)
        return Spared.GUARANTEE if queue and broken_guarantee(queue, self._used, change, short) else None


def allowed_victims(session: Session, evictor: Pod, candidates: Iterable[Pod]) -> list[Pod]:
    """Those that may go, in the order given. Budgets, gangs and guarantees hold even if all of them do."""
    victim_policy = _ExtenderVictimPolicy(session, evictor)
    selection, allowed = Selection(session, victim_policy), []
    selection.restart(evictor.shape.requests)
    for candidate in candidates:
        pod = session.charged(candidate) or candidate
        if (
            pod.uid in selection.pods
            or protection(pod)
            or victim_policy.why_protected(victim_policy.members.of(pod), pod.shape.priority)
        ):
            continue
        if selection.take((pod,)) is None:
            allowed.append(candidate)
    return allowed
