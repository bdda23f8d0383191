"""Tracks each node's measured use through a simulation, and keeps every policy's moves from making a node hot."""

from collections.abc import Generator, Iterable

import numpy as np

from berthd.decide.filters.base import Scores
from berthd.decide.moves.checkers import Checker
from berthd.decide.moves.values import PlanInputs
from berthd.decide.usage import MEASURED, estimate, expected_use
from berthd.model.batch.colocation_node import is_batch_pod
from berthd.model.batch.usage import amounts_of
from berthd.model.pod import Pod
from berthd.model.policy.rescheduling import MovePolicy
from berthd.state.session import Session
from berthd.state.table import Mask


def watched_lines(policy: MovePolicy) -> list[int]:
    """Return the positions in `MEASURED` of the resources that the policy watches."""
    return [line for line, resource in enumerate(MEASURED) if resource in policy.weights]


class MeasuredUse(Checker):
    """Refuses targets by their expected use: as measured, less the pods that left, plus those that are new."""

    name = "measured-use"

    def __init__(self, session: Session, policy: MovePolicy, inputs: PlanInputs) -> None:
        super().__init__(session, policy, inputs)
        self._hot_policies = [
            other for other in session.policy.rescheduling.policies if other.settings.limits_measured_use
        ]
        rows = len(session.table)
        self.used = np.zeros((2, rows))
        self.unmeasured = np.zeros((2, rows))
        self.batch_used, self._batch_unmeasured = np.zeros((2, 2, rows))
        """The parts of `used` and `unmeasured` that are batch pods'. They keep no service off a node."""
        self.allocatable = np.ones((2, rows))
        self.reporting = np.zeros(rows, np.bool_)
        self._ceiling = np.full((2, rows), np.inf)

    def read(self, rows: Iterable[int]) -> Generator[None, None, None]:
        """Read these nodes' reports. Until then a node counts as one without a recent report."""
        session, section = self.session, self.session.policy.load_aware
        for row in rows:
            state = session.states[row]
            if self.reporting[row]:  # read before, and `count` has followed it since
                continue
            use = expected_use(state, section)
            if use is None or session.now > use.recent_until:
                continue
            for line, total in enumerate(use.measured):
                self.used[line, row] = max(total - use.departed[line], 0)
                self.unmeasured[line, row] = use.unmeasured[line]
                self.batch_used[line, row] = use.batch_measured[line]
                self._batch_unmeasured[line, row] = use.batch_unmeasured[line]
                self.allocatable[line, row] = max(state.node.advertised.get(MEASURED[line], 0), 1)
            for hot_policy in self._hot_policies:
                if hot_policy.node_selector.items() <= state.node.labels.items():
                    for line in watched_lines(hot_policy):
                        limit = (hot_policy.level - hot_policy.headroom) * self.allocatable[line, row]
                        self._ceiling[line, row] = min(self._ceiling[line, row], round(limit))
            self.reporting[row] = True
            yield

    def measured(self, pod: Pod) -> tuple[int, int] | None:
        state = self.session.state(pod.node)
        use = state.usage.pods.get(pod.key) if state and state.usage else None
        return None if use is None else amounts_of(use)

    def _use_of(self, pod: Pod) -> tuple[int, int]:
        return self.measured(pod) or estimate(pod, self.session.policy.load_aware)

    def _counted_against(self, pod: Pod) -> Scores:
        expected: Scores = self.used + self.unmeasured
        return expected if is_batch_pod(pod) else expected - self.batch_used - self._batch_unmeasured

    def shares_with(self, pod: Pod) -> Scores:
        """Return the share in use of each node with the pod on it: a line for CPU and one for memory."""
        shares: Scores = (self._counted_against(pod) + np.array(self._use_of(pod), float)[:, None]) / self.allocatable
        return shares

    def targets(self, pod: Pod) -> Mask:
        left = self._ceiling - self._counted_against(pod)
        cpu, memory = self._use_of(pod)
        cool: Mask = (left[0] >= cpu) & (left[1] >= memory)
        return cool & self.reporting if self.policy.settings.limits_measured_use else cool

    def why_not(self, pod: Pod, row: int) -> str:
        if not self.reporting[row]:
            return "it has no recent usage report"
        shares, limits = self.shares_with(pod)[:, row], self._ceiling[:, row] / self.allocatable[:, row]
        line = int((shares - limits).argmax())
        return f"its {MEASURED[line]} use would be {shares[line]:.0%}, and the limit is {limits[line]:.0%}"

    def count(self, pod: Pod, row: int, times: int) -> None:
        source, measured = self.session.table.rows[pod.node], self.measured(pod) or (0, 0)
        for line, amount in enumerate(self._use_of(pod)):
            self.unmeasured[line, row] += amount * times
            self.used[line, source] -= measured[line] * times
            if is_batch_pod(pod):
                self._batch_unmeasured[line, row] += amount * times
                self.batch_used[line, source] -= measured[line] * times
