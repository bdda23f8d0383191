"""Explains one node: its room, its pods, its NUMA zones, and every term of its batch figures."""

from berthd.decide.batch import describe_degraded, figures, is_ours, itemize
from berthd.decide.batch.calculator import Figures, silent_after_seconds
from berthd.decide.batch.mid import MidTerms
from berthd.decide.batch.terms import Terms
from berthd.decide.batch.wording import describe_silence, itemize_mid
from berthd.decide.filters.numa import predicted_cpusets
from berthd.decide.numa.description import describe
from berthd.explain.answer import not_found, time_or_none
from berthd.explain.claims import describe_devices, shown_resources
from berthd.explain.forecast import describe_forecasts
from berthd.explain.nodes import node_row
from berthd.model.batch.colocation_node import asks_for_batch
from berthd.model.batch.usage import amounts_of
from berthd.model.formats.quantity import BATCH_CPU, BATCH_MEMORY, CPU, MEMORY, POD_COUNT
from berthd.model.pod import Pod
from berthd.model.replies.events import Event
from berthd.model.replies.nodes import BatchFigure, NodeBatch, NodeExplanation, PodOnNode, ResourceRoom, ZoneBatch
from berthd.state.node_state import NodeState
from berthd.state.session import Session


def explain_node(session: Session, name: str, events: list[Event]) -> NodeExplanation:
    state = session.state(name)
    if state is None:
        raise not_found("node", name, session.table.names)
    node = state.node
    resources = sorted(shown_resources(state), key=lambda resource: (resource not in (CPU, MEMORY), resource))
    return NodeExplanation(
        name,
        node_row(state, session.policy, session.now),
        dict(sorted(node.labels.items())),
        list(map(str, node.taints)),
        {
            resource: ResourceRoom(node.allocatable.get(resource, 0), state.requested.get(resource, 0))
            for resource in resources
        },
        _batch(session, state),
        time_or_none(state.usage.updated_at if state.usage else None),
        describe(state, session.policy.numa),
        sorted((_pod(state, pod) for pod in state.pods.values()), key=lambda entry: entry.pod),
        events,
        describe_devices(session, state),
    )


def _figure(terms: Terms) -> BatchFigure:
    return BatchFigure(terms.published, terms.policy, itemize(terms))


def _mid_figure(terms: MidTerms) -> BatchFigure:
    return BatchFigure(terms.published, "mid", itemize_mid(terms))


def _silence(session: Session, state: NodeState, verdict: Figures) -> list[str]:
    """Warn of an agent that has been silent for too long to take new pods, but not yet to withdraw the figures."""
    age_seconds = session.now - (verdict.reported_at or session.now)
    limit_seconds = silent_after_seconds(state.usage, verdict.strategy.strategy)
    if verdict.degraded or age_seconds <= limit_seconds:
        return []
    return [f"it takes no new batch pod: {describe_silence(age_seconds, limit_seconds)}"]


def _batch(session: Session, state: NodeState) -> NodeBatch:
    verdict, advertised = figures(state, session.policy, session.now), state.node.advertised
    return NodeBatch(
        verdict.degraded,
        describe_degraded(verdict, session.now),
        is_ours(state.node, session.policy.colocation),
        _figure(verdict.terms[0]) if verdict.terms else None,
        _figure(verdict.terms[1]) if verdict.terms else None,
        {name: advertised[name] for name in (BATCH_CPU, BATCH_MEMORY) if name in advertised},
        dict(state.node.padded),
        {name: ZoneBatch(_figure(zone.terms[0]), _figure(zone.terms[1])) for name, zone in verdict.zones.items()},
        verdict.strategy.layers,
        (*verdict.warnings, *_silence(session, state, verdict)),
        ZoneBatch(*map(_mid_figure, verdict.mid)) if verdict.mid else None,
        forecasts=describe_forecasts(state, verdict),
    )


def requests_of(pod: Pod) -> dict[str, int]:
    return {resource: amount for resource, amount in pod.shape.requests.items() if resource != POD_COUNT}


def _pod(state: NodeState, pod: Pod) -> PodOnNode:
    marks = {"Held": pod.reserved_for, "Terminating": pod.terminating, "Evicting": pod.evicting, "Binding": pod.binding}
    used = state.usage.pods.get(pod.key) if state.usage and not pod.reserved_for else None
    return PodOnNode(
        pod.key,
        next((name for name, marked in marks.items() if marked), pod.phase),
        pod.shape.qos,
        pod.shape.priority,
        asks_for_batch(pod),
        requests_of(pod),
        dict(zip((CPU, MEMORY), amounts_of(used), strict=True)) if used else {},
        predicted_cpusets(pod),
    )
