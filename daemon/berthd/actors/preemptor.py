"""The preemptor."""

from berthd.actors.hub import Hub


async def run_preemptor(hub: Hub) -> None:
    return
