"""Collects what one scheduling session has decided."""

from dataclasses import dataclass, field

from berthd.decide.placement.cycle import Placed, Waiting
from berthd.decide.steps import Transaction
from berthd.model.pod import Pod


@dataclass(slots=True)
class Decisions:
    transactions: list[Transaction] = field(default_factory=list)
    placed: list[Pod] = field(default_factory=list)
    left_out: list[Pod] = field(default_factory=list)
    """Members of the gangs that were placed, whose last refusal no longer holds."""
    refused: list[Waiting] = field(default_factory=list)
    retrying_seconds: float = 0.0
    """The time spent on pods that had been refused before, and were refused again."""

    def __len__(self) -> int:
        return len(self.transactions) + len(self.refused)

    def add(self, decision: Placed | Waiting) -> None:
        if isinstance(decision, Waiting):
            self.refused.append(decision)
        else:
            self.transactions.append(decision.transaction)
            self.placed += decision.pods
            self.left_out += decision.left_out
