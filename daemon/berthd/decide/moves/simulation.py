"""Tries moves and takes them back, on an overlay of the snapshot with a set of checkers of its own."""

from collections.abc import Callable, Generator, Iterable, Sequence

import numpy as np
from msgspec.structs import replace

from berthd.decide.filters.base import Scores
from berthd.decide.fit import Fit, fit_for
from berthd.decide.gangs.members import placed_members
from berthd.decide.moves import checkers
from berthd.decide.moves.checkers import Checker, SameTopology
from berthd.decide.moves.protection import node_opt_out
from berthd.decide.moves.utilization import MeasuredUse
from berthd.decide.moves.values import Blame, Move, MoveRefusal, PlanInputs
from berthd.decide.placeholders import placeholder_for
from berthd.decide.steps import Reserve
from berthd.model.formats.selectors import selector_for
from berthd.model.node import Node
from berthd.model.pod import Pod
from berthd.model.policy.rescheduling import MovePolicy
from berthd.state.session import Session
from berthd.state.table import Mask

_EXACT_TRIES = 32
"""Targets that pass every mask and may still fail an exact check, as on NUMA zones, before a pod is given up."""
_OWN_PREFERENCES = ("taints", "node affinity", "pod affinity")


def reservation(move: Move, expires_at: float) -> Reserve:
    return Reserve(move.pod.key, move.pod.uid, move.to, expires_at, for_owner=True)


def move_hold_id(pod_uid: str) -> str:
    return Reserve("", pod_uid, "", 0.0, for_owner=True).hold_id


def why_out_of_reach(session: Session, policy: MovePolicy, node: Node) -> str:
    """Return why no pod is moved off the node, or "" if one may be."""
    if not session.policy.manages(node) or not policy.node_selector.items() <= node.labels.items():
        return "it is outside the policy's nodes"
    if not node.ready:
        return "it is not ready"
    annotation = node_opt_out(node)
    return f"it has the annotation {annotation}" if annotation else ""


def _wanted_checkers(session: Session, policy: MovePolicy, own: Sequence[type[Checker]]) -> list[type[Checker]]:
    wanted: list[type[Checker]] = [checkers.Backoff, checkers.Limits]
    if policy.throttles:
        wanted += [checkers.PodThrottle, checkers.GroupThrottle]
    if policy.max_pending_pods is not None or policy.max_pending_pods_in:
        wanted.append(checkers.PendingPods)
    wanted += own
    if placed_members(session):
        wanted.append(SameTopology)
    return [checker for checker in wanted if not checker.optional or checker.name in policy.checkers]


class MoveSimulation:
    def __init__(
        self, base: Session, policy: MovePolicy, inputs: PlanInputs, own_checkers: Sequence[type[Checker]]
    ) -> None:
        session = self.session = base.fork()
        self.policy, self.inputs = policy, inputs
        self.protection = checkers.Protection(base, policy, inputs)  # no move changes its verdicts
        self.measured_use = MeasuredUse(session, policy, inputs)
        self.budgets = checkers.Budgets(session, policy, inputs)
        self._limits_measured_use = any(
            other.settings.limits_measured_use for other in session.policy.rescheduling.policies
        )
        # Budgets come last, so that a pod is said to wait for one only when nothing else is in its way.
        self._checkers: list[Checker] = [self.protection]
        self._checkers += [make(session, policy, inputs) for make in _wanted_checkers(session, policy, own_checkers)]
        self._checkers += [self.measured_use, self.budgets] if self._limits_measured_use else [self.budgets]
        self._made: list[tuple[Move, int]] = []
        """Each with the session's mark before it."""
        table = session.table
        self.receivers = (
            table.selected(selector_for(session.policy.cluster.node_selector))
            & table.selected(selector_for(policy.node_selector))
            & session.column("ready", lambda state: state.node.ready, np.bool_)
            & ~table.cordoned()
        )
        """The rows that may be targets. A strategy clears those that it has other plans for."""
        self.receivers[[table.rows[goal.node] for goal in inputs.earlier]] = False
        self._has_soft_taints = any(taint.effect == "PreferNoSchedule" for taint in table.tainted())

    def read_use(self, rows: Iterable[int]) -> Generator[None, None, None]:
        if self._limits_measured_use:
            yield from self.measured_use.read(rows)

    def check_pod(self, pod: Pod) -> MoveRefusal | None:
        for checker in self._checkers:
            if refusal := checker.check_pod(pod):
                return refusal
        return None

    def check_together(self, pods: Sequence[Pod]) -> tuple[Pod, MoveRefusal] | None:
        """Return the first pod that could not move after those before it, whatever the targets."""
        rows, counted, found = self.session.table.rows, [], None
        for pod in pods:
            if refusal := self.check_pod(pod):
                found = pod, refusal
                break
            self._count(pod, rows[pod.node], 1)
            counted.append(pod)
        for pod in counted:
            self._count(pod, rows[pod.node], -1)
        return found

    def _count(self, pod: Pod, row: int, times: int) -> None:
        for checker in self._checkers:
            checker.count(pod, row, times)

    def mark(self) -> int:
        return len(self._made)

    def made_since(self, mark: int) -> tuple[Move, ...]:
        return tuple(move for move, _ in self._made[mark:])

    def undo(self, mark: int) -> None:
        while len(self._made) > mark:
            move, session_mark = self._made.pop()
            self.session.undo(session_mark)
            self._count(move.pod, self.session.table.rows[move.to], -1)

    def move_to(self, pod: Pod, node: str) -> MoveRefusal | None:
        """Make this very move, or change nothing and say what is against it."""
        if refusal := self.check_pod(pod):
            return refusal
        row = self.session.table.rows.get(node)
        if row is None or not self.receivers[row]:
            return MoveRefusal(
                "fit", Blame.TARGET, f"{node} is gone, cordoned, not ready or outside the policy's nodes"
            )
        mark = self.session.mark()
        fit = self._remove(pod)
        if refusal := self._against_target(pod, fit, row):
            self.session.undo(mark)
            return refusal
        self._place(pod, fit, row, mark)
        return None

    def move_to_best(self, pod: Pod, merit: Callable[[Pod], Scores], within: Mask | bool = True) -> MoveRefusal | None:
        """Move the pod to the receiver with the most merit that it fits, or change nothing and say why there is none.

        Merit is from 0 to 100, like a score of weight 1, so that what the pod itself prefers counts for more.
        """
        if refusal := self.check_pod(pod):
            return refusal
        session = self.session
        mark = session.mark()
        fit = self._remove(pod)
        offered = self.receivers & within
        offered[session.table.rows[pod.node]] = False
        mask = offered & fit.candidates()
        for checker in self._checkers:
            if (passing := checker.targets(pod)) is not None:
                mask &= passing
        merits = merit(pod)
        if mask.any():
            rows = mask.nonzero()[0]
            points = self._with_preferences(merits, pod, fit, mask)[rows]
            for _ in range(min(_EXACT_TRIES, len(rows))):
                best = points.argmax()
                if fit.check(row := int(rows[best])) is None:
                    self._place(pod, fit, row, mark)
                    return None
                points[best] = -np.inf
            offered = mask
        refusal = self._no_target(pod, fit, offered, merits)
        session.undo(mark)
        return refusal

    def _remove(self, pod: Pod) -> Fit:
        assert pod.owner
        self.session.remove(pod)
        placeholder = placeholder_for(pod, move_hold_id(pod.uid), pod.owner.uid)
        return fit_for(self.session, placeholder)

    def _place(self, pod: Pod, fit: Fit, row: int, mark: int) -> None:
        node = self.session.table.names[row]
        self.session.add(replace(fit.placed(row), binding=False))
        self._made.append((Move(pod, node, self.budgets.awaited(pod)), mark))
        self._count(pod, row, 1)

    def _with_preferences(self, merits: Scores, pod: Pod, fit: Fit, candidates: Mask) -> Scores:
        """Add the pod's own preferences. The scheduler's default spread is left out: packing exists to undo it."""
        shape = pod.shape
        softly_spread = any(not spread.required for spread in shape.spreads)
        names: Sequence[str] = (*_OWN_PREFERENCES, "spread") if softly_spread else _OWN_PREFERENCES
        if not (
            softly_spread
            or self._has_soft_taints
            or shape.preferred_nodes
            or any(term.weight for term in shape.pod_terms)
        ):
            return merits
        return sum((points for name, points in fit.scores(candidates).items() if name in names), merits)

    def _against_target(self, pod: Pod, fit: Fit, row: int) -> MoveRefusal | None:
        node = self.session.table.names[row]
        if refusal := fit.check(row):
            return MoveRefusal("fit", Blame.TARGET, f"{node}: {refusal}")
        for checker in self._checkers:
            if (passing := checker.targets(pod)) is not None and not passing[row]:
                return MoveRefusal(checker.name, Blame.TARGET, f"{node}: {checker.why_not(pod, row)}")
        return None

    def _no_target(self, pod: Pod, fit: Fit, offered: Mask, merits: Scores) -> MoveRefusal:
        if not offered.any():
            return MoveRefusal("fit", Blame.TARGET, "there is no other node that may take it")
        roomy = offered & fit.candidates()
        example = self._against_target(
            pod, fit, int(np.where(roomy if roomy.any() else offered, merits, -np.inf).argmax())
        )
        checker, detail = (example.checker, f", such as {example.why}") if example else ("fit", "")
        return MoveRefusal(checker, Blame.TARGET, f"no other node can take it{detail}")
