"""berthd's protections, for a scheduler that picks its own victims."""

from collections.abc import Collection, Iterable

from berthd.decide.preemption.laws import Laws
from berthd.decide.preemption.selection import Selection
from berthd.decide.preemption.tenants import immunity
from berthd.decide.preemption.verdicts import Spared
from berthd.decide.queues.usage import Amounts, broken_guarantee, usage_of
from berthd.model.pod import Pod
from berthd.model.queues import Queue
from berthd.state.session import Session


class _OutsiderLaws(Laws):
    """The evictor is in no queue, so it stands at the root, and is entitled if its own scheduler says so."""

    def __init__(self, session: Session, ask: Pod) -> None:
        super().__init__(session, ask)
        self._used = usage_of(session).staying if session.policy.queue_tree else Amounts()

    def spares(self, queue: Queue | None, priority: int) -> Spared | None:
        for each in queue.lineage if queue else ():
            priority = each.priority_from_above(priority)
        if queue and queue.is_shielded:
            return Spared.DISABLED
        return Spared.PRIORITY if priority > self.ask.shape.priority else None

    def objection(self, victim: Pod, change: Amounts, short: Collection[str]) -> Spared | None:
        queue = self.members.of(victim)
        return Spared.GUARANTEE if queue and broken_guarantee(queue, self._used, change, short) else None


def allowed_victims(session: Session, evictor: Pod, candidates: Iterable[Pod]) -> list[Pod]:
    """Those that may go, in the order given. Budgets, gangs and guarantees hold even if all of them do."""
    laws = _OutsiderLaws(session, evictor)
    selection, allowed = Selection(session, laws), []
    selection.restart(evictor.shape.requests)
    for candidate in candidates:
        pod = session.charged(candidate) or candidate
        if pod.uid in selection.pods or immunity(pod) or laws.spares(laws.members.of(pod), pod.shape.priority):
            continue
        if selection.take((pod,)) is None:
            allowed.append(candidate)
    return allowed
