"""Says why each victim of a preemption had to go, with the figures of the moment before it."""

from berthd.decide.preemption.verdicts import PreemptionPlan
from berthd.decide.queues.membership import queue_of
from berthd.decide.queues.shares import shares_of
from berthd.decide.queues.usage import usage_of
from berthd.decide.steps import Cause
from berthd.model.formats.quantity import format_amount
from berthd.model.pausing import checkpoint
from berthd.model.pod import Pod
from berthd.model.queues.tree import Queue
from berthd.state.session import Session

_SPECIAL_PREEMPTORS = {
    Cause.DAEMON_SET: "the preemptor belongs to a DaemonSet and can run on no other node",
    Cause.SYSTEM_CRITICAL: "the preemptor is a system-critical pod",
}


def reasons_for(session: Session, plan: PreemptionPlan) -> dict[str, str]:
    """Return a clause for each victim, by key. The session must not show the plan yet."""
    reasons = {}
    for victim, preemptor in plan.victims:
        checkpoint()
        reasons[victim.key] = _reason(session, plan.cause, victim, preemptor)
    return reasons


def _reason(session: Session, cause: Cause, victim: Pod, preemptor: Pod) -> str:
    if cause is Cause.GANG_DEADLOCK:
        return "its gang and the preemptor's were both incomplete, and blocked each other"
    priorities = f"its priority was {victim.shape.priority:,}, and the preemptor's {preemptor.shape.priority:,}"
    if cause in _SPECIAL_PREEMPTORS:
        return f"{_SPECIAL_PREEMPTORS[cause]}; {priorities}"
    gaining, losing = queue_of(session, preemptor), queue_of(session, victim)
    if cause is not Cause.QUEUE or gaining is None or losing is None:
        return priorities
    if gaining == losing:
        return f"{priorities}, both in queue {losing.path}"
    below, above = (
        _standing(session, gaining, preemptor, is_over=False),
        _standing(session, losing, preemptor, is_over=True),
    )
    return f"{above}, while {below}"


def _standing(session: Session, leaf: Queue, preemptor: Pod, is_over: bool) -> str:
    """Compare a queue's use with its share, in the requested resource of which it has used the most."""
    shares, used = shares_of(session), usage_of(session).staying
    judged = [
        (used.of(queue, resource) / max(amount, 1), queue, resource, amount)
        for queue in leaf.lineage
        for resource, amount in shares.of(queue).items()
        if resource in preemptor.shape.requests
    ]
    if not judged:
        return f"queue {leaf.path} was guaranteed nothing that the preemptor asked for"
    # The nearest level that is on the expected side decided. An ancestor's share includes the leaf's siblings.
    on_that_side = [entry for entry in judged if (entry[0] > 1 if is_over else entry[0] < 1)] or judged
    nearest = [entry for entry in on_that_side if entry[1] == on_that_side[0][1]]
    _, queue, resource, amount = max(nearest, key=lambda entry: entry[0])
    word = "guarantee" if amount == queue.settings.guaranteed.get(resource) else "share"
    in_use = used.of(queue, resource)
    side = "above" if in_use > amount else "below" if in_use < amount else "at"
    figures = f"{format_amount(resource, in_use)} {resource}, {side} its {word} of {format_amount(resource, amount)}"
    return f"queue {queue.path} used {figures}"
