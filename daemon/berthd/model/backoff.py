"""Exponential back-off, for everything that is tried again."""

_MAX_DOUBLINGS = 40


def backoff(failures: int, first_seconds: float, longest_seconds: float) -> float:
    """Return the wait after this many failures in a row: `first_seconds` after one, then doubling up to the longest."""
    return min(first_seconds * (1 << min(max(failures - 1, 0), _MAX_DOUBLINGS)), longest_seconds)
