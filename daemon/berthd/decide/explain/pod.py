"""One pod: what it waits for, where it is, or why it is gone."""

from collections.abc import Generator, Sequence

from berthd.decide.explain.answer import Answer, not_found, time_or_none
from berthd.decide.explain.events import Event
from berthd.decide.explain.fitting import RefusalGroup, ScoredNode, fitting
from berthd.decide.explain.node import requests_of
from berthd.decide.filters.numa import predicted_cpusets
from berthd.decide.outlook import apply_batch_figures, outlook
from berthd.model.colocation_node import asks_for_batch
from berthd.model.pod import PODS, Pod
from berthd.state.session import Session


class PodExplanation(Answer, frozen=True, kw_only=True):
    pod: str
    state: str
    """`pending`, `placeable`, `preempting`, `binding`, `bound`, `evicting`, `terminating`, `finished` or `gone`."""
    why: str
    """The answer in a sentence."""
    node: str = ""
    """Where it is, or would go."""
    uid: str = ""
    scheduler: str = ""
    priority: int = 0
    qos: str = ""
    owner: str = ""
    created_at: str | None = None
    requests: dict[str, int] = {}
    cpusets: dict[str, str] = {}
    fits: list[str] = []
    """The nodes that pass every filter with nothing else placed, whatever the pod's scheduler or queue."""
    best: list[ScoredNode] = []
    refused: list[RefusalGroup] = []
    events: list[Event] = []


def explain_pod(
    session: Session, key: str, events: Sequence[Event], listed_nodes: int | None = None
) -> Generator[None, None, PodExplanation]:
    """`events` are those about pods of this name, oldest first. The session is used up."""
    pod = session.snapshot.pod(key)
    if pod is None:
        if not events:
            raise not_found("pod", key, session.snapshot.objects(PODS))
        evictions = [each for each in events if each.evicts and each.uid == events[-1].uid]
        why = evictions[-1].note if evictions else "no eviction by berthd is on record"
        return PodExplanation(pod=key, state="gone", why=why, uid=events[-1].uid, events=list(events))
    if asks_for_batch(pod):
        yield from apply_batch_figures(session)
    found = yield from fitting(session, pod, listed_nodes)
    state, node, why, cpusets = yield from _standing(session, pod, events)
    return PodExplanation(
        pod=key,
        state=state,
        why=why,
        node=node,
        uid=pod.uid,
        scheduler=pod.shape.scheduler,
        priority=pod.shape.priority,
        qos=pod.shape.qos,
        owner=f"{pod.owner.kind}/{pod.owner.name}" if pod.owner else "",
        created_at=time_or_none(pod.created_at),
        requests=requests_of(pod),
        cpusets=cpusets,
        fits=found.fits,
        best=found.best,
        refused=found.refused,
        events=list(events),
    )


def _standing(
    session: Session, pod: Pod, events: Sequence[Event]
) -> Generator[None, None, tuple[str, str, str, dict[str, str]]]:
    if pod.node or pod.finished or pod.terminating:
        return "bound", pod.node, f"it is on {pod.node}", predicted_cpusets(pod)
    plan = yield from outlook(session)
    for placement in plan.placements:
        if placement.pod == pod.key:
            return "placeable", placement.node, f"it would go to {placement.node}", dict(placement.cpusets)
    why = next((each.why for each in plan.pending if each.pod == pod.key), f"it is for {pod.shape.scheduler}")
    return "pending", "", why, {}
