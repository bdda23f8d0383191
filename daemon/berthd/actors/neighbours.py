"""Shared nodes."""

from berthd.actors.hub import Hub


async def run_neighbours(hub: Hub) -> None:
    return
