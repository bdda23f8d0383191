"""The interface of a strategy. One is made for each run, and `planning` drives it."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import ClassVar

from berthd.decide.moves.checkers import Checker
from berthd.decide.moves.companions import KeepsCompanions
from berthd.decide.moves.simulation import MoveSimulation
from berthd.decide.moves.values import Goal, MoveRefusal, Stay
from berthd.state.table import Mask


class Strategy(ABC):
    gain: ClassVar[str]
    """What a plan achieves, with `{}` for its number of nodes."""
    checkers: ClassVar[tuple[type[Checker], ...]] = (KeepsCompanions,)
    """Those that it needs beside the ones that every strategy has."""

    def __init__(self) -> None:
        self.stays: dict[str, Stay] = {}
        """By node."""

    @staticmethod
    def empties_source(goal: Goal) -> bool:
        """Return whether the goal leaves its node empty, so that new pods should keep off it for a while."""
        return False

    @abstractmethod
    def detect(self, simulation: MoveSimulation) -> Generator[None, None, list[int]]:
        """Return what is worth an attempt, best first, as numbers that only the strategy reads. Fill in `stays`."""

    def allowed_targets(self) -> Mask | bool:
        """Return the nodes that may receive pods. It is asked after `detect`."""
        return True

    @abstractmethod
    def attempt(self, simulation: MoveSimulation, found: int) -> Generator[None, None, tuple[str, Goal | Stay]]:
        """Make the moves of one goal, or leave the simulation as it was. Return the node and its result."""

    @staticmethod
    @abstractmethod
    def still_gains(simulation: MoveSimulation, goal: Goal, begun: bool) -> MoveRefusal | None:
        """Return why the goal's remaining moves, which the simulation has just made, are no longer worth it."""
