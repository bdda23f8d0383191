"""Explains one pod: what it waits for, where it is, or why it is gone."""

import re
from collections.abc import Generator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from berthd.decide.filters.numa import predicted_cpusets
from berthd.decide.moves.history import recorded_moves
from berthd.decide.refusal import Refusal
from berthd.explain.answer import not_found, time_or_none
from berthd.explain.fitting import fitting
from berthd.explain.moves import why_pod_stays
from berthd.explain.node import requests_of
from berthd.explain.pending import rehearse
from berthd.explain.plan import apply_batch_figures, simulate
from berthd.explain.preemptions import explain_preemption
from berthd.explain.queues import describe_membership
from berthd.explain.relief import relief_of_pod
from berthd.model.batch.colocation_node import asks_for_batch
from berthd.model.pod import PODS, Pod
from berthd.model.replies.events import Event, Preemption
from berthd.model.replies.pods import PodExplanation, PreemptionReport
from berthd.state.session import Session

_PREEMPTED = re.compile(r"Preempted by (\S+) (from application .*)", re.DOTALL)
_EVICTED_FOR = re.compile(r"Evicted for pod (\S+) on ([^\s,]+)(?:, because (.*))?", re.DOTALL)


class Recalled(Struct, frozen=True):
    """What the daemon knows of a pod besides the snapshot. A field that is None is worked out from the snapshot."""

    events: Sequence[Event] = ()
    """About pods of this name, oldest first."""
    refusal: Refusal | None = None
    rescheduling: list[str] | None = None
    declined: Refusal | None = None
    """Why the preemptor last held back, which may be for its rate limit or for earlier attempts."""
    preemptions: Sequence[Preemption] = ()
    """Those that were made for the pod."""


def explain_pod(
    session: Session, key: str, recalled: Recalled, listed_nodes: int | None = None
) -> Generator[None, None, PodExplanation]:
    """Explain why a pod is pending, placed or gone. Modifies `session`; do not reuse it."""
    pod = session.snapshot.pod(key)
    explanation = PodExplanation(pod=key, events=list(recalled.events), moves=recorded_moves(session.snapshot, pod=key))
    if pod is None:
        if not explanation.events and not explanation.moves:
            raise not_found("pod", key, session.snapshot.objects(PODS))
        uid = explanation.events[-1].uid if explanation.events else ""
        cause = _eviction(explanation, uid)
        return replace(explanation, state="gone", uid=uid, why=cause or "no eviction by berthd is on record")
    if asks_for_batch(pod):
        yield from apply_batch_figures(session)
    found = yield from fitting(session, pod, listed_nodes)
    membership = describe_membership(session, pod)
    explanation = replace(
        explanation,
        node=pod.node,
        uid=pod.uid,
        scheduler=pod.shape.scheduler,
        priority=pod.shape.priority,
        qos=pod.shape.qos,
        owner=f"{pod.owner.kind}/{pod.owner.name}" if pod.owner else "",
        queue=membership.queue,
        gang=membership.gang,
        created_at=time_or_none(pod.created_at),
        requests=requests_of(pod),
        cpusets=predicted_cpusets(pod),
        fits=found.fits,
        best=found.best,
        refused=found.refused,
        preemptions=list(recalled.preemptions),
    )
    hold = session.snapshot.holds.get(pod.uid)
    if pod.finished or pod.terminating or (hold and hold.pod.evicting):
        cause = _eviction(explanation, pod.uid)
        return _leaving(explanation, pod, cause)
    if pod.node:
        return (yield from _bound(session, explanation, pod, recalled))
    if hold and hold.pod.binding:
        return _placed(explanation, "binding", "berthd is binding it to", hold.pod)
    if not session.policy.schedules(pod):
        said = f", which says: {pod.unscheduled[1].rstrip('.')}" if pod.unscheduled and pod.unscheduled[1] else ""
        return replace(explanation, state="pending", why=f"it waits for {pod.shape.scheduler}, not for berthd{said}")
    return (yield from _waiting(session, explanation, pod, recalled))


def _placed(explanation: PodExplanation, state: str, words: str, placed: Pod) -> PodExplanation:
    return replace(
        explanation, state=state, why=f"{words} {placed.node}", node=placed.node, cpusets=predicted_cpusets(placed)
    )


def _leaving(explanation: PodExplanation, pod: Pod, cause: str) -> PodExplanation:
    if pod.finished:
        ending = f"it {pod.phase.lower()}" + (f" with the reason {pod.status_reason}" if pod.status_reason else "")
        return replace(explanation, state="finished", why=cause or ending)
    if pod.terminating:
        return replace(explanation, state="terminating", why=cause or "it is being deleted")
    return replace(explanation, state="evicting", why=cause or "berthd has granted its eviction")


def _bound(
    session: Session, explanation: PodExplanation, pod: Pod, recalled: Recalled
) -> Generator[None, None, PodExplanation]:
    lines, relief = recalled.rescheduling, relief_of_pod(session, pod)
    if lines is None and session.policy.rescheduling.policies:
        lines = why_pod_stays((yield from simulate(session)).rescheduling, pod)
    why = ". ".join(filter(None, (f"it is {pod.phase} on {pod.node}", relief)))
    if earlier := [event for event in explanation.events if event.evicts and event.uid != pod.uid]:
        cause = _eviction(explanation, earlier[-1].uid)
        why += f". An earlier pod of this name is gone: {cause}"
    return replace(explanation, state="bound", why=why, rescheduling=lines or [])


def _waiting(
    session: Session, explanation: PodExplanation, pod: Pod, recalled: Recalled
) -> Generator[None, None, PodExplanation]:
    refusal = recalled.refusal
    if refusal is None:
        placed, refused = yield from rehearse(session)
        if own := next((placed_pod for placed_pod in placed if placed_pod.uid == pod.uid), None):
            return _placed(explanation, "placeable", "the next pass would put it on", own)
        refusal = next((entry.refusal for entry in refused if entry.pod.uid == pod.uid), None)
    preemption = yield from explain_preemption(session, pod)
    if preemption.victims and recalled.declined:
        preemption = PreemptionReport(None, [], [], str(recalled.declined))
    if preemption.node is None:
        return replace(
            explanation, state="pending", why=str(refusal or "it has not been tried yet"), preemption=preemption
        )
    victims = ", ".join(victim.pod for victim in preemption.victims)
    why = preemption.why or f"evicting {victims} makes room for it on {preemption.node}"
    return replace(explanation, state="preempting", why=why, node=preemption.node, preemption=preemption)


def _eviction(explanation: PodExplanation, uid: str) -> str:
    """Say why berthd evicted the pod with this uid, or return nothing if it did not."""
    notes = [event.note for event in explanation.events if event.evicts and event.uid == uid]
    by_uid = next(filter(None, map(_PREEMPTED.fullmatch, reversed(notes))), None)
    by_name = next(filter(None, map(_EVICTED_FOR.fullmatch, reversed(notes))), None)
    if by_name:
        preempted = f"it was preempted on {by_name[2]} by {by_name[1]}" + (f", {by_uid[2]}" if by_uid else "")
        return preempted + (f", because {by_name[3]}" if by_name[3] else "")
    if by_uid:
        return f"it was preempted by the pod with the uid {by_uid[1]}, {by_uid[2]}"
    move = next(
        (record for record in explanation.moves if record.pod == explanation.pod and record.phase != "Cancelled"), None
    )
    # A StatefulSet's next pod has the same name, and may have left for another reason.
    is_later_pod = (
        move
        and any(event.uid == uid for event in explanation.events)
        and move.replacement == explanation.pod
        and not notes
    )
    if move and not is_later_pod:
        successor = f"; {move.replacement} took its place" if move.replacement else ""
        landing = f" on {move.landed_on}" if move.replacement and move.landed_on else ""
        return f"the policy {move.policy} moved it off {move.source} ({move.reason}){successor}{landing}"
    return f"berthd evicted it: {notes[-1]}" if notes else ""
