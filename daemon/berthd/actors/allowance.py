"""A rate limit: a minute's worth may be used at once, and comes back evenly."""


class Allowance:
    def __init__(self) -> None:
        self._spent = self._spent_at = 0.0

    def take(self, count: int, per_minute: int, now: float) -> bool:
        """More than a minute's worth is given when nothing is spent, and takes that much longer to come back."""
        self._spent = max(0.0, self._spent - max(0.0, now - self._spent_at) * per_minute / 60)
        self._spent_at = now
        if count and self._spent and self._spent + count > per_minute:
            return False
        self._spent += count
        return True

    def give_back(self, count: int) -> None:
        self._spent = max(0.0, self._spent - count)
