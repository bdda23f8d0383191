"""Sums a subset of the victim index by node. Preemptors that may evict the same pods share these sums."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


class Evictable:
    """What the pods have of one resource, by row."""

    def __init__(self, rows: NDArray[np.intp], amounts: NDArray[np.float64], size: int) -> None:
        self._rows, self._amounts = rows, amounts
        self.total = np.bincount(rows, amounts, size)

    @cached_property
    def largest(self) -> NDArray[np.float64]:
        """By row, the most that any one pod has, and at least 1."""
        largest = np.ones(len(self.total))
        np.maximum.at(largest, self._rows, self._amounts)
        return largest


class Subset:
    """Valid until the index changes. `codes`, `created_at` and `requests` are its whole columns."""

    def __init__(
        self,
        slots: NDArray[np.intp],
        rows: NDArray[np.intp],
        size: int,
        codes: NDArray[np.intp],
        created_at: NDArray[np.float64],
        requests: Callable[[str], NDArray[np.float64]],
    ) -> None:
        self._slots, self._rows, self._size = slots, rows, size
        self._codes, self._created_at, self._requests = codes, created_at, requests
        self._evictable: dict[str, tuple[bytes, Evictable]] = {}

    @cached_property
    def newest(self) -> NDArray[np.float64]:
        """By row, when its newest pod was created."""
        newest = np.full(self._size, -np.inf)
        np.maximum.at(newest, self._rows, self._created_at[self._slots])
        return newest

    def evictable(self, resource: str, most_by_class: NDArray[np.float64] | None = None) -> Evictable:
        """Sum the resource by node, leaving out each pod that has more than the most given for its class."""
        key = b"" if most_by_class is None else most_by_class.tobytes()
        known = self._evictable.get(resource)
        if known is None or known[0] != key:
            amounts = self._requests(resource)[self._slots]
            if most_by_class is not None:
                amounts *= amounts <= most_by_class[self._codes[self._slots] >> 1]
            known = self._evictable[resource] = key, Evictable(self._rows, amounts, self._size)
        return known[1]
