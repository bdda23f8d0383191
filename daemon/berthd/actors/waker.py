"""Wakes other schedulers' pods."""

from berthd.actors.hub import Hub


async def run_waker(hub: Hub) -> None:
    return
