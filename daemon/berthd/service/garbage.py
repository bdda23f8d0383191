"""Runs Python's cycle collector by the clock, so that its pauses stay short.

Left alone it counts objects made less objects freed. Reports replace one another, so that count hardly moves while tens
of thousands of young objects pile up, and each collection then stops the loop for tens of milliseconds.
"""

import gc
import sys
from itertools import count

import anyio

from berthd.actors.hub import Hub

_YOUNG_OBJECTS = 50_000
"""Python's 700 has the collector run many times within one page of a listing."""
_YOUNG_SECONDS = 0.1
_YOUNG_COLLECTIONS_PER_LOOK = 100
_GROWTH_WORTH_A_FULL_COLLECTION = 1.1
"""A full one holds the loop for 0.2 s at 5,000 nodes, and finds next to nothing unless the heap has grown."""


async def collect_garbage(hub: Hub) -> None:
    gc.set_threshold(_YOUNG_OBJECTS)
    gc.freeze()
    gc.enable()
    await hub.synced.wait()
    # What exists now mostly stays, so later collections need not walk it again.
    gc.collect()
    gc.freeze()
    least_blocks = sys.getallocatedblocks()
    for number in count(1):
        await anyio.sleep(_YOUNG_SECONDS)
        gc.collect(1)
        if number % _YOUNG_COLLECTIONS_PER_LOOK == 0:
            least_blocks = min(least_blocks, blocks := sys.getallocatedblocks())
            if blocks >= least_blocks * _GROWTH_WORTH_A_FULL_COLLECTION:
                gc.collect()
                least_blocks = sys.getallocatedblocks()
