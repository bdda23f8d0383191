"""Checks one pod against every node: where it fits, how those nodes score, and why each other node refuses it."""

from collections.abc import Generator

import numpy as np

from berthd.decide.fit import Fit, fit_for
from berthd.decide.numa.refusals import NotAdmitted
from berthd.decide.placeholders import reservations_for
from berthd.decide.refusal import Refusal
from berthd.model.pod import Pod
from berthd.model.replies import Answer
from berthd.model.replies.pods import NumaRefusal, RefusalGroup, RefusingNode, ScoredNode, ZoneRoom
from berthd.state.session import Session

_BEST_NODES = 5


class Fitting(Answer, frozen=True):
    fits: list[str]
    best: list[ScoredNode]
    refused: list[RefusalGroup]


def fitting(session: Session, pod: Pod, listed_nodes: int | None) -> Generator[None, None, Fitting]:
    """Check the pod as if it were pending and first in line. Each reason lists at most `listed_nodes` nodes."""
    session = session.fork()
    if hold := session.snapshot.holds.get(pod.uid):
        session.remove(hold.pod)
    for own in (pod, *reservations_for(session, pod)):
        session.remove(own)
    fit, names = fit_for(session, pod), session.table.names
    if fit.blocked:
        return Fitting([], [], [])
    fits: list[int] = []
    groups: dict[str, list[tuple[bool, str, list[Refusal]]]] = {}
    for row, name in enumerate(names):
        if refusals := fit.refusals(row):
            is_hopeless = not all(refusal.resolvable_by_preemption for refusal in refusals)
            groups.setdefault(refusals[0].summary(), []).append((is_hopeless, name, refusals))
        else:
            fits.append(row)
        yield
    refused = []
    for nodes in groups.values():
        nodes.sort(key=lambda node: node[:2])
    # The nearest misses say most: a node that only lacks room, before all those of another pool.
    for reason, nodes in sorted(groups.items(), key=lambda group: (group[1][0][0], -len(group[1]), group[0])):
        listed = []
        for _, name, refusals in nodes[:listed_nodes]:
            listed.append(_refusing(name, refusals))
            yield
        refused.append(RefusalGroup(reason, len(nodes), listed))
    return Fitting(sorted(names[row] for row in fits), _best(session, fit, fits), refused)


def _best(session: Session, fit: Fit, rows: list[int]) -> list[ScoredNode]:
    if not rows:
        return []
    scores = fit.scores(fit.candidates())
    ranks = np.sum(list(scores.values()), axis=0)
    bonus = scores.pop("emptied", None)  # It outweighs all other scores, so it is shown as a flag and not in points.
    return [
        ScoredNode(
            session.table.names[row],
            round(float(sum(points[row] for points in scores.values())), 1),
            {name: round(float(points[row]), 1) for name, points in scores.items()},
            last_resort=bonus is not None and not bonus[row],
        )
        for row in sorted(rows, key=lambda row: -ranks[row])[:_BEST_NODES]
    ]


def _refusing(node: str, refusals: list[Refusal]) -> RefusingNode:
    first, *others = refusals
    numa = next((_numa(refusal) for refusal in refusals if isinstance(refusal, NotAdmitted)), None)
    return RefusingNode(
        node,
        first.figures(),
        list(map(str, others)),
        all(refusal.resolvable_by_preemption for refusal in refusals),
        numa,
    )


def _numa(refusal: NotAdmitted) -> NumaRefusal:
    machine, rejected = refusal.machine, refusal.rejected
    free = {resource: machine.by_zone(rejected.free, resource) for resource in sorted(machine.aligned)}
    return NumaRefusal(
        machine.policy.value,
        "pod" if machine.pod_scope else "container",
        refusal.container,
        dict(rejected.asked),
        [ZoneRoom(zone, {resource: row[zone] for resource, row in free.items()}) for zone in machine.zone_ids],
        machine.unmodelled,
    )
