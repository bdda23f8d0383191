"""Packs a gang's members onto nodes by arithmetic alone. The caller confirms the result with the fit check.

Terms. A *class* is a set of equal members. A *pattern* says how many members of each class one node takes. A *bound* is
a weighted count of the members that no solution can exceed: "members of 3 GPUs or more" is one, since an 8-GPU node
holds two of them, and "GPUs asked by the members that only rack a may take" is another.

`fill` places one class after another with a running sum, which is exact for a single class. Where that fails, `search`
gives one node after another a pattern, and backtracks. It tries only patterns to which no member can be added, since
moving a member to an earlier node never spoils a solution. It drops a branch as soon as the nodes still to come break a
bound, and remembers the dead ends by (node, members left), so equal nodes are never tried in both orders.

Example: members of 4, 3, 3, 2, 2 and 2 GPUs, and two nodes of 8. `fill` puts 4+3 on the first node and is left with a
2. `search` refuses the pattern 4+3, because the 9 GPUs left exceed the other node's 8, and finds 4+2+2 and 3+3+2.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]
Pattern = tuple[int, ...]

_PATTERNS_COMPARED = 48
_SPARE_NODE_VISITS = 32
_MOST_BOUNDS = 256
_ROUNDING = 1 + 1e-9


class SearchSteps:
    """The work that one gang's search may still do, in steps of about ten microseconds."""

    def __init__(self, steps: int) -> None:
        self.allowed = self.left = steps

    @property
    def is_spent(self) -> bool:
        return self.left <= 0


@dataclass(frozen=True, slots=True)
class Problem:
    sizes: Counts
    """By class and resource: what one member requests."""
    counts: Counts
    """By class: how many members to place."""
    free: Counts
    """By node and resource. The nodes come in order of preference."""
    limits: Counts
    """By node and class: the most members that the node may take; 0 where the class may not go."""


def slots(free: Counts, size: Counts) -> Counts:
    """Return how many members of this size each node has room for."""
    requested = size > 0
    fitting: Counts = (np.maximum(free[:, requested], 0) // size[requested]).min(axis=1)
    return fitting


def take_first(available: Counts, wanted: int) -> Counts:
    """Return how much to take of each entry, from the first on, to reach `wanted` or run out."""
    taken: Counts = np.clip(wanted - (np.cumsum(available) - available), 0, available)
    return taken


def fill(problem: Problem, layers: list[Counts]) -> Counts | None:
    """Place the classes in turn, the most constrained first. Returns members by node and class, or None.

    `layers` are growing amounts of free room that end with `problem.free`. A class uses up one before the next.
    """
    placed, used = np.zeros_like(problem.limits), np.zeros_like(problem.free)
    for index in np.argsort(-_pressure(problem), kind="stable").tolist():
        size, wanted = problem.sizes[index], int(problem.counts[index])
        for free in layers:
            taken = take_first(
                np.minimum(slots(free - used, size), problem.limits[:, index] - placed[:, index]), wanted
            )
            placed[:, index] += taken
            used += taken[:, None] * size
            wanted -= int(taken.sum())
        if wanted:
            return None
    return placed


def search(problem: Problem, budget: SearchSteps) -> Generator[None, None, Counts | None]:
    """Return members by node and class. None proves that there is no solution, unless the budget is spent."""
    limits = np.minimum(problem.limits, problem.counts)
    for index, size in enumerate(problem.sizes):
        limits[:, index] = np.minimum(limits[:, index], slots(problem.free, size))
    # A class that has a node to itself for each member, wherever the others go, can wait until the end.
    counts = problem.counts.copy()
    while (easy := (counts > 0) & (np.count_nonzero(limits, axis=0) >= counts.sum())).any():
        counts[easy] = 0
    placed: Counts = np.zeros_like(limits)
    if counts.any():
        hard_limits = limits * (counts > 0)
        rows = np.flatnonzero(hard_limits.any(axis=1))
        # Nodes that few classes may use come first: they have the fewest choices.
        rows = rows[np.argsort((problem.limits[rows] > 0).sum(axis=1), kind="stable")]
        patterns = yield from _Search(
            Problem(problem.sizes, counts, problem.free[rows], hard_limits[rows]), budget
        ).run()
        if patterns is None:
            return None
        placed[rows[: len(patterns)]] = patterns
    free: Counts = problem.free - placed @ problem.sizes
    for index in _easiest_last(problem.counts - counts, limits):
        room = np.minimum(slots(free, problem.sizes[index]), limits[:, index])
        placed[:, index] = take_first(room, int(problem.counts[index]))
        free -= placed[:, index, None] * problem.sizes[index]
    return placed


def _easiest_last(counts: Counts, limits: Counts) -> list[int]:
    return [index for index in np.argsort(np.count_nonzero(limits, axis=0), kind="stable").tolist() if counts[index]]


def _pressure(problem: Problem) -> NDArray[np.float64]:
    """Return the share of the room open to each class that one of its members takes."""
    room = [
        np.minimum(slots(problem.free, size), limit).sum()
        for size, limit in zip(problem.sizes, problem.limits.T, strict=True)
    ]
    return 1 / np.maximum(np.array(room, np.float64), 1)


def _bounds(problem: Problem) -> Generator[None, None, tuple[NDArray[np.float64], NDArray[np.float64]]]:
    """Return the bounds' weights by class, and by node what that node and all later ones can take of each bound."""
    sizes, limits, free = problem.sizes, problem.limits, np.maximum(problem.free, 0)
    allowed, wanted = limits > 0, problem.counts > 0
    families = {wanted.tobytes(): wanted}
    for column in allowed.T[:_MOST_BOUNDS]:
        confined = wanted & ~allowed[~column].any(axis=0)
        families[confined.tobytes()] = confined
        yield
    found: dict[bytes, tuple[NDArray[np.float64], NDArray[np.float64]]] = {}
    for weights, per_node in islice(_candidate_bounds(sizes, free, list(families.values())), _MOST_BOUNDS):
        capacity = np.minimum(per_node, limits @ weights)
        if (earlier := found.get(weights.tobytes())) is not None:
            capacity = np.minimum(capacity, earlier[1])
        found[weights.tobytes()] = weights, capacity
        yield
    all_weights = np.column_stack([np.eye(len(sizes)), *(weights for weights, _ in found.values())])
    capacities = np.column_stack([limits, *(capacity for _, capacity in found.values())])
    from_here_on = np.cumsum(capacities[::-1], axis=0)[::-1] * _ROUNDING
    return all_weights, np.vstack([from_here_on, np.zeros(all_weights.shape[1])])


def _candidate_bounds(
    sizes: Counts, free: Counts, families: list[NDArray[np.bool_]]
) -> Iterator[tuple[NDArray[np.float64], NDArray[np.float64]]]:
    asked = [(size * family, room) for family in families for size, room in zip(sizes.T, free.T, strict=True)]
    asked = [(size, room) for size, room in asked if size.any()]
    for size, room in asked:
        unit = np.gcd.reduce(size)
        yield (size // unit).astype(np.float64), (room // unit).astype(np.float64)
    for size, room in asked:
        for unit in np.unique(size[size > 0]):
            yield (size // unit).astype(np.float64), (room // unit).astype(np.float64)


class _Search:
    """Dives again and again. Each dive may backtrack further, and favours the classes that the last one left over."""

    def __init__(self, problem: Problem, budget: SearchSteps) -> None:
        self._problem, self._budget = problem, budget
        # A resource of which every node has enough for all that it may take decides nothing.
        scarce = (problem.limits.astype(np.float64) @ problem.sizes > problem.free).any(axis=0)
        self._sizes: list[list[int]] = problem.sizes[:, scarce].tolist()
        self._free: list[list[int]] = np.maximum(problem.free[:, scarce], 0).tolist()
        self._limits: list[list[int]] = problem.limits.tolist()
        supply = np.maximum(problem.free[:, scarce], 0).sum(axis=0, dtype=np.float64) + 1
        demand = problem.counts.astype(np.float64) @ problem.sizes[:, scarce]
        self._worth = problem.sizes[:, scarce] @ ((demand / supply) ** 2 / supply) + 1e-12
        """By class: how much of the scarce resources a member takes."""
        self._favour = np.ones(len(problem.counts))
        self._dead_ends: set[tuple[int, Pattern]] = set()
        self._left_over: Pattern = ()
        self._weights = self._capacity = np.zeros((0, 0))

    def run(self) -> Generator[None, None, list[Pattern] | None]:
        problem, visits = self._problem, len(self._free) + _SPARE_NODE_VISITS
        self._weights, self._capacity = yield from _bounds(problem)
        if (problem.counts @ self._weights > self._capacity[0]).any():
            return None
        start: Pattern = tuple(problem.counts.tolist())
        while not self._budget.is_spent and (0, start) not in self._dead_ends:
            if patterns := (yield from self._dive(start, visits)):
                return patterns
            left_over = np.array(self._left_over) / np.maximum(problem.counts, 1)
            self._favour *= 1 + 0.2 * left_over / left_over.max()
            self._favour /= self._favour.mean()
            visits += visits // 16
        return None

    def _dive(self, start: Pattern, visits: int) -> Generator[None, None, list[Pattern] | None]:
        path = [(start, self._choices(0, start))]
        deepest, self._left_over = 0, start
        while path and visits and not self._budget.is_spent:
            left, choices = path[-1]
            after = next(choices, None)
            if after is None:
                path.pop()
                self._dead_ends.add((len(path), left))
            elif not after:
                yield
            elif not any(after):
                states = np.array([*(state for state, _ in path), after])
                return [tuple(pattern) for pattern in (states[:-1] - states[1:]).tolist()]
            elif (len(path), after) not in self._dead_ends:
                if len(path) > deepest:
                    deepest, self._left_over = len(path), after
                path.append((after, self._choices(len(path), after)))
                visits -= 1
        return None

    def _choices(self, node: int, left: Pattern) -> Iterator[Pattern]:
        """Yield the members left after each of the node's patterns, best first. An empty tuple is a chance to pause."""
        remaining = np.array(left)
        urgency = remaining / np.maximum(self._capacity[node, : len(left)], 1)
        density = self._favour * (1 + urgency)
        order = [index for index in np.argsort(-density * self._worth**0.25, kind="stable").tolist() if left[index]]
        patterns = self._patterns(node, left, order)
        while batch := list(islice(patterns, _PATTERNS_COMPARED)):
            self._budget.left -= 4 + len(batch)
            if full := [pattern for pattern in batch if pattern]:
                taken = np.array(full)
                taken = taken[((remaining - taken) @ self._weights <= self._capacity[node + 1]).all(axis=1)]
                yield from map(tuple, (remaining - taken[np.argsort(-taken @ (density * self._worth))]).tolist())
            yield ()

    def _patterns(self, node: int, left: Pattern, order: list[int]) -> Iterator[Pattern]:
        """Yield each pattern to which no member can be added, and an empty tuple for each other one that was tried."""
        most = [min(pair) for pair in zip(left, self._limits[node], strict=True)]
        order = [index for index in order if most[index]]
        taken, free, position = [0] * len(left), list(self._free[node]), 0
        while True:
            for index in order[position:]:
                size = self._sizes[index]
                count = min([most[index], *(room // one for room, one in zip(free, size, strict=True) if one)])
                if count:
                    taken[index] = count
                    free = [room - count * one for room, one in zip(free, size, strict=True)]
            has_room = any(
                taken[index] < most[index] and all(map(int.__le__, self._sizes[index], free))
                for index in order[:position]
            )
            yield () if has_room else tuple(taken)
            # Count down like an odometer. One fewer of the last class alone would only leave room for it.
            position = len(order)
            while position and (position == len(order) or not taken[order[position - 1]]):
                position -= 1
                index = order[position]
                free = [room + taken[index] * one for room, one in zip(free, self._sizes[index], strict=True)]
                taken[index] = 0
            if not position:
                return
            index = order[position - 1]
            taken[index] -= 1
            free = [room + one for room, one in zip(free, self._sizes[index], strict=True)]
