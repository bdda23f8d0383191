"""Judges and scores nodes for the pods of other schedulers, on behalf of both extenders."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from berthd.decide.filters.base import TOP_SCORE, Scores
from berthd.decide.fit import EXTENDER_FILTERS, Fit, fit_for
from berthd.decide.placeholders import reservations_for, take_over_reservation
from berthd.decide.refusal import Refusal
from berthd.model.node import NODES, Node
from berthd.model.pod import PODS, Pod
from berthd.model.topology import REPORT_KINDS
from berthd.state.cache import Cache
from berthd.state.holds import Holds
from berthd.state.session import Session
from berthd.state.table import Mask

HELD_ROOM_POINTS = 100 * TOP_SCORE
"""For the node where room is held for the pod: more than all other scores together."""


def extender_fit(session: Session, pod: Pod) -> Fit:
    return fit_for(session, pod, EXTENDER_FILTERS)


@contextmanager
def _with_own_room(session: Session, pod: Pod, node: str) -> Iterator[None]:
    """Take the pod itself and the room held for it off the node, for the length of the block."""
    with session.trial():
        take_over_reservation(session, pod, node)
        if (state := session.state(node)) and pod.uid in state.pods:
            session.remove(state.pods[pod.uid])
        yield


def verdict_on(session: Session, pod: Pod, node: str, without: Iterable[Pod] = ()) -> Refusal | None:
    """Return why the pod does not fit the node once the pods in `without` are gone, or None if it fits."""
    row = session.table.rows[node]
    if not without and not session.snapshot.reservations and pod.uid not in session.states[row].pods:
        return _worst_refusal(extender_fit(session, pod), row)
    with _with_own_room(session, pod, node):
        for other in without:
            session.remove(other)
        return _worst_refusal(extender_fit(session, pod), row)


def _worst_refusal(fit: Fit, row: int) -> Refusal | None:
    """Return a refusal that preemption cannot resolve if there is one, so that the caller does not try in vain."""
    refusals = fit.refusals(row)
    return next((why for why in refusals if not why.resolvable_by_preemption), refusals[0] if refusals else None)


def sure_nodes(session: Session, pod: Pod) -> Mask:
    """Return a fresh mask of nodes that the pod fits. Any other needs `verdict_on`."""
    return ~session.table.all_rows if reservations_for(session, pod) else extender_fit(session, pod).sure()


def refusals_among(session: Session, pod: Pod, nodes: Sequence[str]) -> Generator[None, None, dict[str, Refusal]]:
    """Return the refusal of each node that the pod does not fit. One that the session lacks is not judged."""
    doubtful, refusals = session.table.named(nodes) & ~sure_nodes(session, pod), {}
    for row in doubtful.nonzero()[0].tolist():
        if refusal := verdict_on(session, pod, node := session.table.names[row]):
            refusals[node] = refusal
        yield
    return refusals


def points_among(session: Session, pod: Pod, nodes: Sequence[str]) -> Scores:
    """Return berthd's own scores, never negative, for nodes that the caller has found to fit, in their order."""
    table, fit = session.table, extender_fit(session, pod)
    rows, points = table.rows_of(nodes), np.zeros(len(table) + 1)
    candidates = table.at(rows) & fit.candidates()
    if np.count_nonzero(candidates) and (scores := fit.scores(candidates)):
        first, *others = scores.values()
        totals = sum(others, first)[candidates]
        points[:-1][candidates] = totals - min(0.0, totals.min())
    for held in reservations_for(session, pod):
        points[table.rows[held.node]] += HELD_ROOM_POINTS
    return points[rows]


def charge(session: Session, pod: Pod, node: str) -> Pod:
    """Charge a node of the session for another scheduler's placement, whether or not berthd agrees with it."""
    take_over_reservation(session, pod, node)
    fit, row = extender_fit(session, pod), session.table.rows[node]
    if pod.node != node:
        pod = pod.placed_on(node) if fit.check(row) else fit.placed(row)
    session.add(pod)
    return pod


def session_for_unseen(session: Session, node: Node, pods: Iterable[Pod]) -> Session:
    """Return a session of one node that berthd has not seen, as the caller describes it, with its reports."""
    cache = Cache()
    cache.put(NODES, node.name, node)
    for pod in pods:
        cache.put(PODS, pod.key, pod)
    reports = session.snapshot.facts.unknown_nodes.get(node.name) or {}
    for kind in REPORT_KINDS:
        cache.put(kind, node.name, reports.get(kind.id))
    return Session(Holds().publish(cache.publish(session.now), session.now), session.policy, session.now)
