"""Runs the planners once over a session, for `berthd plan` and `/v1/plan`."""

from collections.abc import Generator
from typing import Any, TypeVar

from berthd.decide.batch import figures, with_figures
from berthd.decide.batch.calibration import recalibrated
from berthd.decide.filters.numa import predicted_cpusets
from berthd.decide.granting import Granted, grant
from berthd.decide.placement.cycle import Placed, Waiting, schedule
from berthd.decide.placement.recovery import standing_reservations
from berthd.decide.queues.order import urgency
from berthd.explain.moves import plan_moves
from berthd.explain.preemptions import plan_preemptions
from berthd.explain.relief import plan_relief
from berthd.model.pod import Pod
from berthd.model.policy.root import Policy
from berthd.model.replies.plans import (
    BatchEntry,
    ClusterPlan,
    PendingEntry,
    PlacementEntry,
    ZoneEntry,
)
from berthd.state.cache import Facts
from berthd.state.holds import Holds
from berthd.state.session import Session

T = TypeVar("T")


def finish(work: Generator[Any, None, T]) -> T:
    """Run a long decision to its end, where nothing else needs the time."""
    try:
        while True:
            next(work)
    except StopIteration as end:
        result: T = end.value
        return result


def offline_session(facts: Facts, policy: Policy, now: float) -> Session:
    """Return the session that a daemon would have just after taking the lead on these facts."""
    holds = Holds()
    session = Session(holds.publish(facts, now), policy, now)
    for group in standing_reservations(session):
        if isinstance(granted := grant(session, group), Granted):
            for _, hold in granted.holds:
                holds.take(hold)
    session = Session(holds.publish(facts, now), policy, now, session.memo)
    for row, history in list(recalibrated(session.states, policy)):
        session.put(row, session.states[row].with_history(history))
    return session


def apply_batch_figures(session: Session) -> Generator[None, None, dict[str, BatchEntry]]:
    """Give each node the figures that the calculator would publish now."""
    entries = {}
    for row, state in enumerate(session.states):
        verdict = figures(state, session.policy, session.now)
        zones = {name: ZoneEntry(zone.cpu_milli, zone.memory_bytes) for name, zone in verdict.zones.items()}
        entries[state.node.name] = BatchEntry(verdict.degraded, verdict.cpu_milli, verdict.memory_bytes, zones)
        if (node := with_figures(state.node, verdict, session.policy.colocation)) is not state.node:
            session.put(row, state.with_node(node))
        yield
    return entries


def place_pending(session: Session) -> Generator[None, None, tuple[list[Pod], list[Waiting]]]:
    """Try all of berthd's pending pods, charging the session. Returns those placed or binding, and those refused."""
    snapshot, policy = session.snapshot, session.policy
    placed: list[Pod] = [
        hold.pod for hold in snapshot.holds.values() if hold.pod.binding and policy.schedules(hold.pod)
    ]
    waiting = sorted(filter(policy.schedules, snapshot.unplaced.values()), key=urgency)
    refused: list[Waiting] = []
    # The daemon tries a pod again when another arrives, since that may be the companion that it waits for.
    while waiting:
        placed_before, refused = len(placed), []
        for decision in schedule(session, waiting):
            if isinstance(decision, Placed):
                placed += decision.pods
            else:
                refused.append(decision)
            yield
        waiting = sorted((entry.pod for entry in refused), key=urgency) if len(placed) > placed_before else []
    return placed, refused


def simulate(session: Session) -> Generator[None, None, ClusterPlan]:
    """Plan batch figures, relief, placements, preemptions and moves, each on what the one before leaves."""
    snapshot, policy = session.snapshot, session.policy
    batch = yield from apply_batch_figures(session)
    relief = yield from plan_relief(session)
    placed, refused = yield from place_pending(session)
    preemptions, no_preemption = yield from plan_preemptions(session, refused)
    preempting = {entry.pod for entry in preemptions}
    refused = [entry for entry in refused if entry.pod.key not in preempting]
    moves = yield from plan_moves(session, refused)
    pending = [
        PendingEntry(entry.pod.key, ". ".join(filter(None, (str(entry.refusal), no_preemption.get(entry.pod.uid)))))
        for entry in refused
    ]
    deleted = (pod for pod in snapshot.facts.pending.values() if pod.terminating and policy.schedules(pod))
    pending += [PendingEntry(key, "it is being deleted") for key in sorted(pod.key for pod in deleted)]
    placements = [PlacementEntry(pod.key, pod.node, predicted_cpusets(pod)) for pod in placed]
    return ClusterPlan(placements, pending, preemptions, moves.moves, batch, moves.policies, relief)
