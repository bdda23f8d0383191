"""A rate limit that holds in any span of a minute."""

from collections import deque


class Allowance:
    def __init__(self) -> None:
        self._returns_at: deque[float] = deque()
        """For each unit that is spent, oldest first."""

    def take(self, count: int, per_minute: int, now: float) -> bool:
        """More than a minute's worth is given when nothing is spent, and takes that much longer to come back."""
        while self._returns_at and self._returns_at[0] <= now:
            self._returns_at.popleft()
        if count and self._returns_at and len(self._returns_at) + count > per_minute:
            return False
        self._returns_at += [now + 60 * max(1, count / per_minute)] * count
        return True

    def give_back(self, count: int) -> None:
        for _ in range(min(count, len(self._returns_at))):
            self._returns_at.pop()
