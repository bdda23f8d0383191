"""What each node is worth keeping, when the aim is to keep few."""

from collections import Counter
from collections.abc import Generator, Sequence

import numpy as np

from berthd.decide.filters.base import Scores
from berthd.state.node_state import NodeState

_ROUNDS = 24
_FIRST_STEP = 3.0


def worth_of(states: Sequence[NodeState]) -> Generator[None, None, Scores]:
    """For each of these nodes, the share of all their pods' requests that it could hold, with scarce resources dearest.

    Whatever the prices, the worthiest nodes whose worth adds up to 1 are a lower bound on the nodes needed. The prices
    that give the highest bound are sought by raising, round by round, those of the resources that such nodes lack. So
    a GPU node outranks one with more CPUs exactly when GPUs are what runs out.
    """
    demand: Counter[str] = Counter()
    for state in states:
        demand.update(state.requested)
        yield
    lines = []
    for resource, amount in sorted(demand.items()):
        capacities = np.array([state.node.allocatable.get(resource, 0) for state in states], np.float64)
        if capacities.any():
            lines.append(np.minimum(capacities / amount, 1.0))
        yield
    if not lines:
        return np.ones(len(states))
    shares, prices = np.array(lines), np.full(len(lines), 1 / len(lines))
    best: Scores = prices @ shares
    best_bound = 0
    for done in range(_ROUNDS):
        worth = prices @ shares
        order = np.argsort(-worth, kind="stable")
        bound = int(np.searchsorted(worth[order].cumsum(), 1 - 1e-9)) + 1
        if bound > best_bound:
            best_bound, best = bound, worth
        lacking = np.maximum(1 - shares[:, order[:bound]].sum(axis=1), -1)
        prices = prices * np.exp(lacking * _FIRST_STEP / (1 + done / 4))
        prices /= prices.sum()
        yield
    return best
