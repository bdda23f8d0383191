"""Some of the tenants, summed by node. Asks that may take the same pods share these sums."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


class Offer:
    """What the pods have of one resource, by row."""

    def __init__(self, rows: NDArray[np.intp], amounts: NDArray[np.float64], size: int) -> None:
        self._rows, self._amounts = rows, amounts
        self.total = np.bincount(rows, amounts, size)

    @cached_property
    def largest(self) -> NDArray[np.float64]:
        """Of any one pod, and at least 1."""
        largest = np.ones(len(self.total))
        np.maximum.at(largest, self._rows, self._amounts)
        return largest


class Subset:
    """Valid until the tenants change. `codes`, `created_at` and `requests` are their whole columns."""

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
        self._offers: dict[str, tuple[bytes, Offer]] = {}

    @cached_property
    def newest(self) -> NDArray[np.float64]:
        """By row, when its newest pod was created."""
        newest = np.full(self._size, -np.inf)
        np.maximum.at(newest, self._rows, self._created_at[self._slots])
        return newest

    def offer(self, resource: str, most_by_cohort: NDArray[np.float64] | None = None) -> Offer:
        """A pod that has more than its cohort's most is left out."""
        key = b"" if most_by_cohort is None else most_by_cohort.tobytes()
        known = self._offers.get(resource)
        if known is None or known[0] != key:
            amounts = self._requests(resource)[self._slots]
            if most_by_cohort is not None:
                amounts *= amounts <= most_by_cohort[self._codes[self._slots] >> 1]
            known = self._offers[resource] = key, Offer(self._rows, amounts, self._size)
        return known[1]
