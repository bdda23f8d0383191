"""One stage of a run: an overlay of the snapshot and a set of checkers, on which moves are tried and taken back."""

from collections.abc import Callable, Generator, Iterable, Sequence

import numpy as np
from msgspec.structs import replace

from berthd.decide.filters.base import Scores
from berthd.decide.fit import Fit, fit_for
from berthd.decide.moves import checkers
from berthd.decide.moves.checkers import Checker, SameTopology
from berthd.decide.moves.protection import node_opt_out
from berthd.decide.moves.utilization import Heat
from berthd.decide.moves.values import Blame, Move, MoveRefusal, PlanInputs
from berthd.decide.placeholders import placeholder_for
from berthd.decide.steps import Reserve
from berthd.model.formats.selectors import selector_for
from berthd.model.groups import POD_GROUP_KINDS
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
    """Why no pod is moved off the node; empty if one may be."""
    if not session.policy.manages(node) or not policy.node_selector.items() <= node.labels.items():
        return "it is outside the policy's nodes"
    if not node.ready:
        return "it is not ready"
    annotation = node_opt_out(node)
    return f"it has the annotation {annotation}" if annotation else ""


def _wanted_checkers(session: Session, policy: MovePolicy) -> list[type[Checker]]:
    has_work: dict[type[Checker], bool] = {
        checkers.PodThrottle: bool(policy.throttles),
        checkers.GroupThrottle: bool(policy.throttles),
        checkers.PendingPods: policy.max_pending_pods is not None or bool(policy.max_pending_pods_in),
        checkers.FullerTarget: policy.strategy == "bin-packing",
        SameTopology: any(session.snapshot.objects(kind) for kind in POD_GROUP_KINDS),
    }
    optional = [each for each, wanted in has_work.items() if wanted and each.name in policy.checkers]
    return [checkers.Backoff, checkers.Limits, *optional]


class MoveSimulation:
    def __init__(self, base: Session, policy: MovePolicy, inputs: PlanInputs) -> None:
        session = self.session = base.fork()
        self.policy, self.inputs = policy, inputs
        self.protection = checkers.Protection(base, policy, inputs)  # no move changes its verdicts
        self.heat = Heat(session, policy, inputs)
        self.budgets = checkers.Budgets(session, policy, inputs)
        self._minds_heat = any(each.strategy == "hot-nodes" for each in session.policy.rescheduling.policies)
        # Budgets come last, so that a pod is said to wait for one only when nothing else is in its way.
        self._checkers: list[Checker] = [self.protection]
        self._checkers += [each(session, policy, inputs) for each in _wanted_checkers(session, policy)]
        self._checkers += [self.heat, self.budgets] if self._minds_heat else [self.budgets]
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
        if self._minds_heat:
            yield from self.heat.read(rows)

    def check_pod(self, pod: Pod) -> MoveRefusal | None:
        for checker in self._checkers:
            if objection := checker.check_pod(pod):
                return objection
        return None

    def check_together(self, pods: Sequence[Pod]) -> tuple[Pod, MoveRefusal] | None:
        """The first pod that could not move after those before it, whatever the targets. Far cheaper than trying."""
        rows, counted, found = self.session.table.rows, [], None
        for pod in pods:
            if objection := self.check_pod(pod):
                found = pod, objection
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
        if objection := self.check_pod(pod):
            return objection
        row = self.session.table.rows.get(node)
        if row is None or not self.receivers[row]:
            return MoveRefusal(
                "fit", Blame.TARGET, f"{node} is gone, cordoned, not ready or outside the policy's nodes"
            )
        mark = self.session.mark()
        placeholder, fit = self._lift(pod)
        if objection := self._against_target(pod, fit, row):
            self.session.undo(mark)
            return objection
        self._land(pod, placeholder, fit, row, mark)
        return None

    def move_to_best(self, pod: Pod, merit: Callable[[Pod], Scores]) -> MoveRefusal | None:
        """Move the pod to the receiver with the most merit that it fits, or change nothing and say why there is none.

        Merit is from 0 to 100, like a score of weight 1, so that what the pod itself prefers counts for more.
        """
        if objection := self.check_pod(pod):
            return objection
        session = self.session
        mark = session.mark()
        placeholder, fit = self._lift(pod)
        offered = self.receivers.copy()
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
                    self._land(pod, placeholder, fit, row, mark)
                    return None
                points[best] = -np.inf
            offered = mask
        objection = self._no_target(pod, fit, offered, merits)
        session.undo(mark)
        return objection

    def _lift(self, pod: Pod) -> tuple[Pod, Fit]:
        assert pod.owner
        self.session.remove(pod)
        placeholder = placeholder_for(pod, move_hold_id(pod.uid), pod.owner.uid)
        return placeholder, fit_for(self.session, placeholder)

    def _land(self, pod: Pod, placeholder: Pod, fit: Fit, row: int, mark: int) -> None:
        node = self.session.table.names[row]
        self.session.add(replace(placeholder.placed_on(node, fit.annotations(row)), binding=False))
        self._made.append((Move(pod, node, self.budgets.awaited(pod)), mark))
        self._count(pod, row, 1)

    def _with_preferences(self, merits: Scores, pod: Pod, fit: Fit, candidates: Mask) -> Scores:
        """The scheduler's default spread is left out: packing exists to undo it."""
        shape = pod.shape
        softly_spread = any(not each.required for each in shape.spreads)
        names: Sequence[str] = (*_OWN_PREFERENCES, "spread") if softly_spread else _OWN_PREFERENCES
        if not (
            softly_spread
            or self._has_soft_taints
            or shape.preferred_nodes
            or any(each.weight for each in shape.pod_terms)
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
