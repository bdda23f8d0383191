"""Counts work as function calls, which unlike time is the same on a busy machine."""

import asyncio
import sys
from contextlib import asynccontextmanager, contextmanager


class Work:
    calls = 0
    longest_turn = 0
    """The most calls in one turn of the event loop."""


@contextmanager
def counting():
    work = Work()

    def count(frame, event, argument):
        if event in ("call", "c_call"):
            work.calls += 1

    sys.setprofile(count)
    try:
        yield work
    finally:
        sys.setprofile(None)


@asynccontextmanager
async def counting_turns():
    async def watch():
        while True:
            before = work.calls
            await asyncio.sleep(0.001)
            work.longest_turn = max(work.longest_turn, work.calls - before)

    with counting() as work:
        watching = asyncio.create_task(watch())
        await asyncio.sleep(0)
        try:
            yield work
            await asyncio.sleep(0.002)
        finally:
            watching.cancel()
