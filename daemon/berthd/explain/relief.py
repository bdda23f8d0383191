"""Shows what pressure relief would evict, for `berthd plan` and `berthd explain pod`."""

from collections.abc import Generator

from berthd.decide.batch.pressure import pressure_on
from berthd.decide.eviction.budgets import Disruptions
from berthd.decide.relief import Relief, relieve
from berthd.model.batch.colocation_node import is_batch_pod
from berthd.model.formats.times import format_duration
from berthd.model.pod import Pod
from berthd.model.replies.plans import ReliefEntry
from berthd.state.node_state import NodeState
from berthd.state.session import Session


def _relief_on(session: Session, state: NodeState, budgets: Disruptions) -> Relief:
    policy = session.policy
    pressure = pressure_on(state, None, policy, session.now) if policy.manages(state.node) else None
    return relieve(session, state, pressure, budgets, look_ahead=True) if pressure else Relief()


def plan_relief(session: Session) -> Generator[None, None, list[ReliefEntry]]:
    """List relief's evictions on every node, and mark in the session those that are due at once."""
    if not session.policy.relief_pools.evicts_anywhere:
        return []
    budgets, entries = Disruptions(session), []
    for state in list(session.states):
        for eviction in _relief_on(session, state, budgets).evictions:
            pod = eviction.pod
            entries.append(
                ReliefEntry(pod.key, pod.node, eviction.cause.event_reason, eviction.why, eviction.after_seconds)
            )
            if not eviction.after_seconds:
                session.add(pod.marked_evicting())
        yield
    return entries


def relief_of_pod(session: Session, pod: Pod) -> str:
    """Say what relief is about to do to a running batch pod, or why it stays on a node in trouble. Often empty."""
    state = session.state(pod.node)
    if state is None or not is_batch_pod(pod):
        return ""
    relief = _relief_on(session, state, Disruptions(session))
    for eviction in relief.evictions:
        if eviction.pod.uid == pod.uid:
            wait = eviction.after_seconds
            when = f"if this lasts for {format_duration(wait)} in all" if wait else "now"
            return f"Relief would evict it {when}: {eviction.why}"
    if relief.evictions:
        return f"Relief spares it, and would evict {', '.join(eviction.pod.key for eviction in relief.evictions)}"
    return f"Relief spares it, although {relief.unresolved}" if relief.unresolved else ""
