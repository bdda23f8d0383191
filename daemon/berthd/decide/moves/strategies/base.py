"""What a strategy is. One is made for each run, and `planning` drives it."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import ClassVar

from berthd.decide.moves.simulation import MoveSimulation
from berthd.decide.moves.values import Goal, MoveRefusal, Stay


class Strategy(ABC):
    gain: ClassVar[str]
    """What a plan achieves, with `{}` for its number of nodes."""

    def __init__(self) -> None:
        self.stays: dict[str, Stay] = {}
        """By node."""

    @abstractmethod
    def detect(self, simulation: MoveSimulation) -> Generator[None, None, list[int]]:
        """What is worth an attempt, best first, as numbers that only the strategy reads. It notes why the rest stay."""

    @abstractmethod
    def prepare(self, simulation: MoveSimulation) -> None:
        """Narrow the planning stage's receivers."""

    @abstractmethod
    def attempt(self, simulation: MoveSimulation, found: int) -> Generator[None, None, tuple[str, Goal | Stay]]:
        """Make the moves of one goal on the stage, or leave it as it was. Names the node that the answer is about."""

    @staticmethod
    @abstractmethod
    def still_gains(simulation: MoveSimulation, goal: Goal, begun: bool) -> MoveRefusal | None:
        """Given a stage on which the goal's remaining moves were just made, whether they were worth it."""
