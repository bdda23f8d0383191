"""Runs one pass of preemption over the waiting pods, in the order in which they would be placed."""

from collections.abc import Callable, Generator, Hashable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from berthd.decide.granting import grant
from berthd.decide.placement.cycle import Waiting
from berthd.decide.preemption.deadlock import break_deadlock
from berthd.decide.preemption.justification import reasons_for
from berthd.decide.preemption.planning import (
    Restraints,
    holding,
    not_worth_trying,
    preempt,
    sharing_its_fate,
    too_young,
)
from berthd.decide.preemption.verdicts import PreemptionPlan, TooYoung
from berthd.decide.queues.order import in_turn, lanes_of, urgency
from berthd.decide.refusal import Refusal, SetAside
from berthd.model.groups import group_named_by
from berthd.model.pod import Pod
from berthd.state.session import Session


class Verdict(Struct, frozen=True):
    pods: list[Pod]
    """One pod, or a gang's pending members."""
    outcome: PreemptionPlan | Refusal


def preemption_round(
    session: Session,
    waiting: list[Waiting],
    restraints_for: Callable[[Pod], Restraints | Refusal] = lambda _: Restraints(),
    nodes_explained: int = 0,
) -> Iterator[Verdict | None]:
    """Decide about each pod, applying each plan to the session. None is a chance to pause, or to stop early.

    `restraints_for` is asked about a pod that has no room held, or whose held room will not be enough.
    """
    refusals = {entry.pod.uid: entry.refusal for entry in waiting}
    hopeless: dict[Hashable, Refusal] = {}
    decided: set[str] = set()

    def decide(pod: Pod) -> Generator[None, None, PreemptionPlan | Refusal]:
        is_holder = pod.uid in session.snapshot.reservations
        if (is_holder or (group_named_by(pod) and session.snapshot.reservations)) and (held := holding(session, pod)):
            return held
        restraints = restraints_for(pod)
        if isinstance(restraints, Refusal):
            return restraints
        if refusal := not_worth_trying(refusals[pod.uid]):
            return refusal
        if not is_holder and not restraints.avoided and (known := hopeless.get(pod.equivalence_key)):
            return too_young(session, pod) or known
        outcome = yield from preempt(session, pod, restraints, nodes_explained)
        if isinstance(outcome, Refusal) and group_named_by(pod):
            outcome = (yield from break_deadlock(session, pod, restraints.barred)) or outcome
        if isinstance(outcome, Refusal):
            if not is_holder and not restraints.avoided and not isinstance(outcome, TooYoung):
                hopeless[pod.equivalence_key] = outcome
            return outcome
        outcome = replace(outcome, reasons=reasons_for(session, outcome))
        granted = grant(session, outcome.transaction)
        return granted if isinstance(granted, Refusal) else outcome

    for pod in in_turn(session, lanes_of(session, sorted((entry.pod for entry in waiting), key=urgency))):
        if pod.uid in decided:
            continue
        pods = [pod]
        with session.isolated("preempting for", pod.key) as isolation:
            pods = sharing_its_fate(session, pod)
            outcome = yield from decide(pod)
        if isolation.fault:
            outcome = SetAside(isolation.fault)
        decided.update(member.uid for member in pods)
        yield Verdict(pods, outcome)
