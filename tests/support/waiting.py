"""Waiting for conditions, instead of for a while."""

import time


def eventually(condition, what="", timeout=60.0):
    """The first true value of `condition()`. An `AssertionError` from it counts as false, and is shown on a timeout."""
    __tracebackhide__ = True
    deadline, pause = time.monotonic() + timeout, 0.01
    while True:
        try:
            if outcome := condition():
                return outcome
        except AssertionError as error:
            outcome = error
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g}s for {what or 'a condition'}; last saw {outcome!r}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)


def stays(condition, what="", seconds=1.0):
    """Fail if `condition()` is ever false within that time."""
    __tracebackhide__ = True
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        outcome = condition()
        assert outcome, f"{what or 'a condition'} stopped holding; saw {outcome!r}"
        time.sleep(0.1)
