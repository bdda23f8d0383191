"""What `plan` shows of preemption."""

from collections.abc import Generator

from msgspec import Struct

from berthd.decide.preemption.rounds import preemption_round
from berthd.decide.preemption.verdicts import Declined, Holding, Preemption, SparedPod
from berthd.decide.refusal import Refusal
from berthd.decide.scheduling import Waiting
from berthd.state.session import Session


class PreemptionEntry(Struct, frozen=True):
    pod: str
    node: str
    victims: list[str]
    spared: list[SparedPod] = []
    """The other pods on the node."""


def plan_preemptions(
    session: Session, waiting: list[Waiting]
) -> Generator[None, None, tuple[list[PreemptionEntry], dict[str, str]]]:
    """The preemptions, applied to the session; and by uid, why other waiting pods preempt nobody."""
    entries, notes = [], dict[str, str]()
    for verdict in preemption_round(session, waiting, nodes_explained=1):
        yield
        if verdict is None:
            continue
        outcome = verdict.outcome
        if isinstance(outcome, Preemption) and outcome.victims:
            for pod, node in outcome.asks:
                victims = sorted(victim.key for victim, ask in outcome.victims if ask is pod)
                entries.append(PreemptionEntry(pod.key, node, victims, [e for e in outcome.spared if e.node == node]))
        elif isinstance(outcome, Preemption):
            notes |= {pod.uid: f"It waits for the pods that are leaving {node}" for pod, node in outcome.asks}
        else:
            notes |= dict.fromkeys((pod.uid for pod in verdict.pods), _note(outcome))
    return entries, notes


def _note(refusal: Refusal) -> str:
    if isinstance(refusal, Declined) and refusal.is_routine:
        return ""
    return f"No {'further ' if isinstance(refusal, Holding) else ''}preemption: {refusal}"
