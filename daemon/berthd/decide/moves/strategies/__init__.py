"""The rescheduling strategies. Each is in the module that `STRATEGY_SETTINGS` names for it."""

from functools import cache
from importlib import import_module

from berthd.decide.moves.strategies.base import Strategy
from berthd.model.policy.rescheduling import MovePolicy


def strategy_of(policy: MovePolicy) -> type[Strategy]:
    return _load(policy.settings.implementation)


@cache
def _load(implementation: str) -> type[Strategy]:
    module, _, name = implementation.partition(".")
    strategy: type[Strategy] = getattr(import_module(f"{__name__}.{module}"), name)
    return strategy
