"""Runs the planners once over a session, for `berthd plan` and `/v1/plan`."""

from collections.abc import Generator, Hashable
from typing import Any, TypeVar

from msgspec.structs import replace

from berthd.decide.batch import figures, with_figures
from berthd.decide.batch.calibration import recalibrated
from berthd.decide.filters.numa import predicted_cpusets
from berthd.decide.granting import Granted, grant
from berthd.decide.placement.cycle import Placed, Waiting, schedule
from berthd.decide.placement.recovery import standing_reservations
from berthd.decide.placement.reservations import Patience, plan_reservation
from berthd.decide.queues.membership import queue_of
from berthd.decide.queues.order import urgency
from berthd.explain.answer import time_or_none
from berthd.explain.claims import devices_of_pod
from berthd.explain.moves import plan_moves
from berthd.explain.preemptions import plan_preemptions
from berthd.explain.relief import plan_relief
from berthd.model.formats.times import format_time
from berthd.model.groups import group_named_by
from berthd.model.pod import Pod
from berthd.model.policy.root import Policy
from berthd.model.replies.plans import BatchEntry, ClusterPlan, PendingEntry, PlacementEntry, ZoneEntry
from berthd.model.replies.pod_groups import ReservationEntry
from berthd.state.cache import Facts
from berthd.state.holds import Holds
from berthd.state.session import Session
from berthd.state.snapshot import LentRoom

T = TypeVar("T")

_RESERVATIONS_TRIED = 4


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


def reservation_entry(lent: LentRoom) -> ReservationEntry:
    start, end = time_or_none(lent.starts_at), format_time(lent.expires_at)
    return ReservationEntry(lent.placeholders[0].key, len(lent.placeholders), lent.nodes, start, end)


def _reserve(session: Session, pod: Pod, patience: Patience, tried: set[Hashable]) -> Generator[None, None, None]:
    """Give the pod or its gang the reservation, if nobody has it and the pod has waited long enough."""
    section, kind = session.policy.queues, (pod.shape, group_named_by(pod))
    if session.lent or not section.starvation_hold or session.now < pod.created_at + section.starvation_after:
        return
    if kind not in tried and len(tried) < _RESERVATIONS_TRIED and pod.uid not in session.snapshot.reservations:
        tried.add(kind)
        if transaction := (yield from plan_reservation(session, pod, patience, section.starvation_hold)):
            grant(session, transaction)


def place_pending(session: Session) -> Generator[None, None, tuple[list[Pod], list[Waiting]]]:
    """Try all of berthd's pending pods, charging the session. Returns those placed or binding, and those refused."""
    snapshot, policy = session.snapshot, session.policy
    placed: list[Pod] = [
        hold.pod for hold in snapshot.holds.values() if hold.pod.binding and policy.schedules(hold.pod)
    ]
    waiting = sorted(filter(policy.schedules, snapshot.unplaced.values()), key=urgency)
    refused: list[Waiting] = []
    tried: set[Hashable] = set()
    for pod in waiting:
        if pod.has_reservation:
            yield from _reserve(session, pod, Patience.SERVICES, tried)
    # The daemon tries a pod again when another arrives, since that may be the companion that it waits for.
    while waiting:
        placed_before, refused = len(placed), []
        for decision in schedule(session, waiting):
            if isinstance(decision, Placed):
                placed += decision.pods
            else:
                refused.append(decision)
                # Waiting for pods without deadlines depends on a history that only a daemon has.
                if decision.refusal.resolvable_by_preemption:
                    yield from _reserve(session, decision.pod, Patience.DEADLINES, tried)
            yield
        waiting = sorted((entry.pod for entry in refused), key=urgency) if len(placed) > placed_before else []
    return placed, refused


def _after_its_delay(session: Session, waiting: Waiting) -> Waiting:
    queue, pod = queue_of(session, waiting.pod), waiting.pod
    created_at = min(pod.created_at, session.now - queue.delay_seconds) if queue else pod.created_at
    return Waiting(replace(pod, created_at=created_at), waiting.refusal)


def simulate(session: Session, skips_delays: bool = False) -> Generator[None, None, ClusterPlan]:
    """Plan batch figures, relief, placements, preemptions and moves, each on what the one before leaves.

    With `skips_delays` it also shows the preemptions that pods are still too young for.
    """
    snapshot, policy = session.snapshot, session.policy
    batch = yield from apply_batch_figures(session)
    relief = yield from plan_relief(session)
    placed, refused = yield from place_pending(session)
    preemptions, no_preemption = yield from plan_preemptions(
        session, [_after_its_delay(session, entry) for entry in refused] if skips_delays else refused
    )
    preempting = {entry.pod for entry in preemptions}
    refused = [entry for entry in refused if entry.pod.key not in preempting]
    moves = yield from plan_moves(session, refused)
    pending = [
        PendingEntry(entry.pod.key, ". ".join(filter(None, (str(entry.refusal), no_preemption.get(entry.pod.uid)))))
        for entry in refused
    ]
    deleted = (pod for pod in snapshot.facts.pending.values() if pod.terminating and policy.schedules(pod))
    pending += [PendingEntry(key, "it is being deleted") for key in sorted(pod.key for pod in deleted)]
    placements = [PlacementEntry(pod.key, pod.node, predicted_cpusets(pod), devices_of_pod(pod)) for pod in placed]
    reservations = [reservation_entry(session.lent)] if session.lent else []
    return ClusterPlan(
        placements, pending, preemptions, moves.moves, batch, moves.policies, relief, reservations=reservations
    )
