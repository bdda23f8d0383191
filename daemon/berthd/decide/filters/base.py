"""Defines what a filter and a score are.

Each is made once in a session for all pods with one `equivalence_key`, and reads the session as it is at each call. A
maker returns None when its rule does not concern the pod, so that plain pods pay for little.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from berthd.decide.refusal import Refusal
from berthd.model.assignments import Assignment
from berthd.model.pod import Pod
from berthd.state.session import Session
from berthd.state.table import Mask


class Filter(ABC):
    exact = True
    """Whether `mask` is the verdict. If not it is a bound, and `check` runs on the best nodes until one passes."""

    @abstractmethod
    def mask(self) -> Mask:
        """Return a mask with at least every node that `check` would pass. The caller does not write to it."""

    @abstractmethod
    def check(self, row: int) -> Refusal | None:
        """Return why the node is refused, or None if it passes."""

    def unsure(self) -> Mask | bool:
        """Return the nodes where a pass in `mask` is not yet the verdict."""
        return not self.exact

    def nearest(self, refused: Mask) -> int:
        """Return the refused row whose figures best show what is missing."""
        return int(refused.argmax())

    def assign(self, pod: Pod, row: int, earlier: Sequence[Assignment]) -> Assignment | None:
        """Return what the pod gets on a node that passes, given what the filters before this one have chosen."""
        return None


FilterMaker = Callable[[Session, Pod], Filter | list[Filter] | Refusal | None]
"""A `Refusal` stands for every node: something about the pod itself is in the way."""

Scores = NDArray[np.float64]
Scorer = Callable[[Mask], Scores | None]
"""Given the candidates (never none), points for each row: 0 to 100 times a weight. None means no preference."""

ScorerMaker = Callable[[Session, Pod], Scorer | None]

TOP_SCORE = 100.0


def stretched(raw: NDArray[Any], candidates: Mask, points: float) -> Scores:
    """Scale `raw` so that the lowest candidate gets nothing and the highest all the points."""
    among = raw[candidates]
    lowest, highest = float(among.min()), float(among.max())
    scores: Scores = (raw - lowest) * (points / (highest - lowest) if highest > lowest else 0.0)
    return scores
