"""Room set aside for one starving pod, so that smaller pods do not take it piece by piece as it comes free.

A claim is a stand-in that overfills one node, and its queue, in the scheduler's sessions alone. Nobody is evicted for
it, and pods that have a better right than the claimant pass it.
"""

from collections.abc import Generator, Hashable
from typing import ClassVar

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from berthd.decide.filters.room import room
from berthd.decide.fit import fit_for
from berthd.decide.placeholders import reservations_for
from berthd.decide.queues.membership import queue_of
from berthd.decide.queues.order import standing
from berthd.decide.queues.quota import quota_refusal
from berthd.decide.refusal import Refusal
from berthd.model.kinds import Change
from berthd.model.pod import Pod, requires_its_node
from berthd.state.session import Session


class Reservation(Struct, frozen=True):
    pod: Pod
    node: str

    def placeholder(self) -> Pod:
        return replace(self.pod, uid=f"claim/{self.pod.uid}", node=self.node, reserved_for=self.pod.uid)

    def stops(self, session: Session, pod: Pod) -> bool:
        if pod.uid == self.pod.uid or reservations_for(session, pod) or requires_its_node(pod):
            return False
        # Judged once in a session for pods of one kind: a claim must not slow every placement.
        verdicts: dict[Hashable, bool] = session.scratch.setdefault((Reservation, self.pod.uid), {})
        key = queue_of(session, pod), pod.shape
        if key not in verdicts:
            verdicts[key] = self._has_better_right_than(session, pod)
        return verdicts[key]

    def _has_better_right_than(self, session: Session, pod: Pod) -> bool:
        ours, theirs = (standing(session, queue_of(session, each), each) for each in (self.pod, pod))
        if theirs[0] < 1 <= ours[0]:
            return False
        return ours[0] < 1 <= theirs[0] or theirs[1] >= ours[1]


class BehindStarvingPod(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.POD_LEFT | Change.TOPOLOGY
    pod: str
    node: str

    def summary(self) -> str:
        return "the room that it would fit is set aside for a pod that has waited longer"

    def figures(self) -> str:
        return f"{self.pod}, on {self.node}"


def choose_reservation(session: Session, pod: Pod, tried: set[str]) -> Generator[None, None, Reservation | None]:
    """The node that lacks least, of those where the pod would fit if their pods ended. Tried nodes come last."""
    refusal = quota_refusal(session, [pod])
    if refusal and not refusal.resolvable_by_preemption:
        return None
    lack = np.zeros(len(session.table))
    for resource, amount in pod.shape.requests.items():
        lack = np.maximum(lack, 1 - room(session, resource).free / amount)
    lack[[session.table.rows[node] for node in tried if node in session.table.rows]] += lack.max(initial=0) + 1
    fit = fit_for(session, pod)
    for row in np.argsort(lack, kind="stable").tolist():
        refusal = fit.check(row)
        if refusal and refusal.resolvable_by_preemption:
            with session.trial():
                for other in session.states[row].pods.values():
                    if not requires_its_node(other):
                        session.remove(other)
                refusal = fit.check(row)
        if refusal is None:
            return Reservation(pod, session.table.names[row])
        yield
    return None
