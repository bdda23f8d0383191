"""Places pods by measured use, with a filter and a score. Both are off unless `[load_aware]` enables them.

The filter judges a service by the use of services alone, since batch pods are throttled or evicted to make way for it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import ClassVar

import numpy as np

from berthd.decide.filters.base import TOP_SCORE, Filter, Scorer, Scores
from berthd.decide.refusal import Refusal
from berthd.decide.usage import MEASURED, estimate, expected_use
from berthd.model.batch.colocation_node import is_batch_pod
from berthd.model.formats.quantity import format_amount
from berthd.model.kinds import Change
from berthd.model.pausing import shared_checkpoint
from berthd.model.pod import Pod
from berthd.model.policy.batch import LoadSection
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.table import Mask
from berthd.state.views import View


class TooBusy(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.NODES | Change.USAGE | Change.POD_LEFT | Change.TIME
    resource: str
    measured: int
    unmeasured: int
    """The estimate for pods that the report does not show yet."""
    wanted: int
    limit: int
    requested: int
    allocatable: int

    def summary(self) -> str:
        return f"measured {self.resource} use is too high"

    def figures(self) -> str:
        amounts = (self.measured, self.unmeasured, self.wanted, self.limit, self.requested, self.allocatable)
        measured, unmeasured, wanted, limit, requested, whole = (format_amount(self.resource, n) for n in amounts)
        return (
            f"{measured} measured + {unmeasured} estimated for new pods + {wanted} for this one is over the limit of "
            f"{limit}; {requested} of {whole} requested"
        )


class _Load(View):
    """Each array but `recent_until` has a line for CPU and one for memory."""

    def __init__(self, section: LoadSection) -> None:
        self._section = section
        self.rebuild(())

    def rebuild(self, states: Sequence[NodeState]) -> None:
        self.recent_until = np.zeros(len(states))
        self.measured, self.unmeasured, self.requested, self.allocatable = np.zeros((4, 2, len(states)))
        self.services_measured, self.services_unmeasured = np.zeros((2, 2, len(states)))
        self.update(range(len(states)), states)

    def update(self, rows: Iterable[int], states: Sequence[NodeState]) -> None:
        for row in rows:
            shared_checkpoint()
            state = states[row]
            use = expected_use(state, self._section)
            self.recent_until[row] = use.recent_until if use else -math.inf
            for line, resource in enumerate(MEASURED):
                self.measured[line, row] = use.measured[line] if use else 0
                self.unmeasured[line, row] = use.unmeasured[line] if use else 0
                of_batch = use.batch_measured[line] + use.batch_departed[line] if use else 0
                self.services_measured[line, row] = max(use.measured[line] - of_batch, 0) if use else 0
                self.services_unmeasured[line, row] = use.unmeasured[line] - use.batch_unmeasured[line] if use else 0
                self.requested[line, row] = state.requested.get(resource, 0)
                self.allocatable[line, row] = state.node.advertised.get(resource, 0)


def _load(session: Session) -> _Load:
    section = session.policy.load_aware
    return session.view((_Load, section), lambda: _Load(section))


class _NotTooBusy(Filter):
    def __init__(self, session: Session, line: int, wanted: int, threshold_percent: int, is_batch: bool) -> None:
        self._session, self._line, self._wanted, self._threshold_percent = session, line, wanted, threshold_percent
        self._is_batch = is_batch

    def _counted(self, load: _Load) -> tuple[Scores, Scores]:
        """Return the measured and the estimated use that count against this pod."""
        if self._is_batch:
            return load.measured[self._line], load.unmeasured[self._line]
        return load.services_measured[self._line], load.services_unmeasured[self._line]

    def _overshoot(self, rows: slice) -> Scores:
        """In hundredths of a unit; not above 0 where the node passes."""
        load, line = _load(self._session), self._line
        measured, unmeasured = self._counted(load)
        expected = measured[rows] + unmeasured[rows] + self._wanted
        over = expected * 100 - load.allocatable[line, rows] * self._threshold_percent
        return np.where(load.recent_until[rows] >= self._session.now, over, 0.0)

    def mask(self) -> Mask:
        return self._overshoot(slice(None)) <= 0

    def check(self, row: int) -> Refusal | None:
        if self._overshoot(slice(row, row + 1))[0] <= 0:
            return None
        load, at = _load(self._session), (self._line, row)
        allocatable, (measured, unmeasured) = int(load.allocatable[at]), self._counted(load)
        return TooBusy(
            MEASURED[self._line],
            int(measured[row]),
            int(unmeasured[row]),
            self._wanted,
            allocatable * self._threshold_percent // 100,
            int(load.requested[at]),
            allocatable,
        )

    def nearest(self, refused: Mask) -> int:
        return int(np.where(refused, self._overshoot(slice(None)), np.inf).argmin())


def load_filter(session: Session, pod: Pod) -> list[Filter] | None:
    section = session.policy.load_aware
    if not section.enable or (pod.owner and pod.owner.kind == "DaemonSet"):  # it has no other node to go to
        return None
    cpu, memory = estimate(pod, section)
    return [
        _NotTooBusy(session, 0, cpu, section.cpu_threshold_percent, is_batch_pod(pod)),
        _NotTooBusy(session, 1, memory, section.memory_threshold_percent, is_batch_pod(pod)),
    ]


def load_score(session: Session, pod: Pod) -> Scorer | None:
    """The mean share of CPU and memory that stays idle. Without a recent report, requests stand in for use."""
    section = session.policy.load_aware
    if not section.enable or not section.weight:
        return None
    wanted = np.array(estimate(pod, section), np.float64)[:, np.newaxis]

    def score(candidates: Mask) -> Scores:
        load = _load(session)
        used = np.where(load.recent_until >= session.now, load.measured + load.unmeasured, load.requested) + wanted
        idle_share = np.maximum(load.allocatable - used, 0) / np.maximum(load.allocatable, 1)
        points: Scores = idle_share.sum(axis=0) * (TOP_SCORE * section.weight / 2)
        return points

    return score
