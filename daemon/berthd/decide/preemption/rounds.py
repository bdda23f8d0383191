"""One pass of preemption over waiting pods, in the order in which they would be placed."""

import logging
from collections.abc import Callable, Generator, Hashable, Iterator

from msgspec import Struct

from berthd.decide.granting import grant
from berthd.decide.placement.cycle import Waiting
from berthd.decide.preemption.planning import Restraints, companions, holding, not_worth_trying, preempt, too_young
from berthd.decide.preemption.verdicts import PreemptionPlan, TooYoung
from berthd.decide.queues.order import in_turn, lanes_of, urgency
from berthd.decide.refusal import Refusal, SetAside
from berthd.model.groups import group_named_by
from berthd.model.pod import Pod
from berthd.state.session import Session

log = logging.getLogger(__name__)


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
    """Each preemption is applied to the session. None is a chance to pause, and the caller may stop early.

    `restraints_for` is asked about a pod that has no room held, or whose held room will not be enough.
    """
    refusals = {each.pod.uid: each.refusal for each in waiting}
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
        if isinstance(outcome, Refusal):
            if not is_holder and not restraints.avoided and not isinstance(outcome, TooYoung):
                hopeless[pod.equivalence_key] = outcome
            return outcome
        granted = grant(session, outcome.group)
        return granted if isinstance(granted, Refusal) else outcome

    for pod in in_turn(session, lanes_of(session, sorted((each.pod for each in waiting), key=urgency))):
        if pod.uid in decided:
            continue
        mark, pods = session.mark(), [pod]
        try:
            pods = companions(session, pod)
            outcome = yield from decide(pod)
        except Exception as error:  # one odd pod must not stop the others
            log.exception("preempting for %s failed", pod.key)
            session.undo(mark)
            session.memo.clear()  # a view may be half updated
            outcome = SetAside(repr(error))
        decided.update(each.uid for each in pods)
        yield Verdict(pods, outcome)
