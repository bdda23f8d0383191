"""The rescheduler."""

from berthd.actors.hub import Hub


async def run_rescheduler(hub: Hub) -> None:
    return
