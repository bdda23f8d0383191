"""PodGroup status."""

from berthd.actors.hub import Hub


async def run_gangs(hub: Hub) -> None:
    return
