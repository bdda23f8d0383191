"""Describes preemptions, for `plan` and for `explain pod`."""

from collections import defaultdict
from collections.abc import Generator

from berthd.decide.placement.cycle import Waiting, schedule
from berthd.decide.preemption.rounds import preemption_round
from berthd.decide.preemption.verdicts import FITS, Declined, NoVictims, PreemptionPlan, RoomIsHeld
from berthd.decide.queues.membership import queue_of
from berthd.decide.refusal import Refusal
from berthd.model.pod import Pod
from berthd.model.replies.plans import PreemptionEntry
from berthd.model.replies.pods import PreemptionReport, VictimReport
from berthd.state.session import Session


def plan_preemptions(
    session: Session, waiting: list[Waiting]
) -> Generator[None, None, tuple[list[PreemptionEntry], dict[str, str]]]:
    """Apply the preemptions to the session. Return them and, by uid, why other waiting pods preempt nobody."""
    entries, notes = [], dict[str, str]()
    for verdict in preemption_round(session, waiting, nodes_explained=1):
        yield
        if verdict is None:
            continue
        outcome = verdict.outcome
        if isinstance(outcome, PreemptionPlan) and outcome.victims:
            victims, spared = defaultdict(list), defaultdict(list)
            for victim, preemptor in outcome.victims:
                victims[preemptor.uid].append(victim.key)
            for other in outcome.spared:
                spared[other.node].append(other)
            for pod, node in outcome.preemptors:
                entries.append(
                    PreemptionEntry(pod.key, node, sorted(victims[pod.uid]), outcome.cause.value, spared[node])
                )
        elif isinstance(outcome, PreemptionPlan):
            notes |= {pod.uid: f"It waits for the pods that are leaving {node}" for pod, node in outcome.preemptors}
        else:
            notes |= dict.fromkeys((pod.uid for pod in verdict.pods), _note(outcome))
    return entries, notes


def _note(refusal: Refusal) -> str:
    if isinstance(refusal, Declined) and refusal.is_routine:
        return ""
    return f"No {'further ' if isinstance(refusal, RoomIsHeld) else ''}preemption: {refusal}"


_NODES_EXPLAINED = 5


def explain_preemption(session: Session, pod: Pod) -> Generator[None, None, PreemptionReport]:
    """Explain what the pod would preempt if it were the next in turn. The session is not changed."""
    if not session.policy.schedules(pod) or pod.uid not in session.snapshot.unplaced:
        return PreemptionReport(None, [], [], "it is not one of berthd's pending pods")
    decisions = schedule(session.fork(), [pod])
    waiting = [decision for decision in decisions if isinstance(decision, Waiting) and decision.pod.uid == pod.uid]
    outcome: PreemptionPlan | Refusal = FITS
    for verdict in preemption_round(session.fork(), waiting, nodes_explained=_NODES_EXPLAINED):
        outcome = verdict.outcome if verdict else outcome
        yield
    if isinstance(outcome, NoVictims):
        return PreemptionReport(None, [], list(outcome.spared), outcome.summary())
    if isinstance(outcome, Refusal):
        return PreemptionReport(outcome.node if isinstance(outcome, RoomIsHeld) else None, [], [], str(outcome))
    victims = [
        VictimReport(
            victim.key, victim.node, queue.path if (queue := queue_of(session, victim)) else None, victim.shape.priority
        )
        for victim, _ in outcome.victims
    ]
    node = next((node for preemptor, node in outcome.preemptors if preemptor.uid == pod.uid), None)
    why = "" if victims else "the pods that are leaving already will make room"
    return PreemptionReport(node, victims, list(outcome.spared), why)
